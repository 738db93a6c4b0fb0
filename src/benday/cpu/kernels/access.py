"""Reads and writes of tensors inside a kernel, through any view, some lanes at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from benday.codegen.indices import Index, Limits, dot, source_index, unpadded_index
from benday.codegen.operands import immediate
from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.maths import any_lane
from benday.cpu.codegen.values import POINTER, Value
from benday.ir.dimensions import (
    LARGEST_SYMBOL,
    Dim,
    bounds,
    from_terms,
    maximum,
    symbols_of,
    terms_of,
)
from benday.ir.graph import Op, Tensor
from benday.ir.strides import placement
from benday.ir.types import BOOL, INT32, INT64, DType
from benday.ops import views

if TYPE_CHECKING:
    from benday.cpu.kernels.signature import KernelSignature


@dataclass(frozen=True)
class Lanes:
    """The elements that are worked on at once. `offset` stands for 0, 1, ... in an index.

    Lanes outside `mask` must not touch memory. At least one lane is inside.
    """

    count: int = 1
    offset: Dim = 0
    mask: Value | None = None


class TensorAccess:
    """Reads and writes tensors from inside a kernel, in the types of arithmetic."""

    def __init__(
        self,
        signature: KernelSignature,
        code: Code,
        arguments: Value,
        scratch: Value,
        failure: Value,
    ) -> None:
        self.signature, self.code, self.scratch, self._failure = signature, code, scratch, failure
        self.pointers = {x: code.load(arguments, POINTER, n) for x, n in signature.stored.items()}
        for position, symbol in enumerate(signature.symbols, len(signature.stored)):
            code.bind(symbol, code.load(arguments, INT64, position))

    def lanes(self, count: int, active: Dim | None = None) -> Lanes:
        """`count` lanes, of which only the first `active` are used."""
        code = self.code
        if count == 1:
            return Lanes()
        if active is None:
            mask = None
        elif isinstance(active, int):
            mask = code.vector([lane < active for lane in range(count)], BOOL)
        else:
            mask = code.vector(range(count), INT32) < code.index(active).to(INT32)
        return Lanes(count, code.lane_offsets(count), mask)

    def vector_loop(
        self,
        extent: Dim,
        width: int,
        body: Callable[[Dim, Lanes], None],
        *,
        tail: Dim | None = None,
    ) -> None:
        """Call `body(start, lanes)` for whole vectors, then for a masked one if any is left.

        `tail` is `extent % width`, where the caller knows it better than the expression shows.
        """
        code, whole = self.code, extent // width
        if whole != 0:
            with code.loop(whole) as step:
                body(step * width, self.lanes(width))
        left = extent - whole * width
        if width == 1 or tail == 0 or left == 0:
            return
        if isinstance(left, int):
            body(whole * width, self.lanes(width, left))
            return
        with code.when(code.index(left) > 0):
            body(whole * width, self.lanes(width, left if tail is None else tail))

    def _step(self, offset: Dim, lanes: Lanes) -> Dim | None:
        """How far the offset moves from one lane to the next, if that is always the same."""
        (lane,) = symbols_of(lanes.offset)
        terms = terms_of(offset).items()
        step = from_terms({tuple(a for a in m if a is not lane): n for m, n in terms if lane in m})
        even = self.code.lanes_of(offset - step * lanes.offset) == self.code.lanes_of(step) == 1
        return step if even else None

    def _load(self, pointer: Value, dtype: DType, offset: Dim, lanes: Lanes) -> Value:
        code = self.code
        if code.lanes_of(offset) == 1:
            return code.load(pointer, dtype, offset)
        step = self._step(offset, lanes)
        if step is None or (step != 1 and lanes.mask is not None):
            return code.load(pointer, dtype, offset, mask=lanes.mask)
        start = offset - step * lanes.offset
        if step == 1:
            return code.load(pointer, dtype, start, lanes.count, lanes.mask)
        if step == -1:
            backwards = code.load(pointer, dtype, start - (lanes.count - 1), lanes.count)
            return backwards.shuffle(reversed(range(lanes.count)))
        first, value = code.address(pointer, dtype, start), code.constant(0, dtype, lanes.count)
        for lane in range(lanes.count):
            value = value.with_lane(lane, code.load(first, dtype, step * lane))
        return value

    def address(self, tensor: Tensor, index: Index) -> Value:
        offset = dot(index, placement(tensor).strides)
        return self.code.address(self.pointers[tensor], formats.storage(tensor.dtype), offset)

    def write(self, tensor: Tensor, index: Index, lanes: Lanes, value: Value) -> None:
        code, pointer = self.code, self.pointers[tensor]
        raw, offset = formats.encode(value, tensor.dtype), dot(index, placement(tensor).strides)
        if code.lanes_of(offset) == 1:
            code.store(pointer, raw.lane(0), offset)
            return
        raw, step = raw.splat(lanes.count), self._step(offset, lanes)
        if step == 1:
            code.store(pointer, raw, offset - lanes.offset, lanes.mask)
        elif step is None or lanes.mask is not None:
            code.store(pointer, raw, offset, lanes.mask)
        else:
            first = code.address(pointer, raw.dtype, offset - step * lanes.offset)
            for lane in range(lanes.count):
                code.store(first, raw.lane(lane), step * lane)

    def read(self, tensor: Tensor, index: Index, lanes: Lanes) -> Value:
        """The elements at `index`, which is in range for every active lane."""
        if tensor.size == 0:
            return self.constant(0, tensor.dtype)
        if tensor.strided is None:
            assert tensor.producer is not None
            return self.read_through(tensor.producer, index, lanes)
        number = immediate(tensor)
        if number is not None:
            return self.constant(number, tensor.dtype)
        offset = dot(index, tensor.strided.strides)
        raw = self._load(self.pointers[tensor], formats.storage(tensor.dtype), offset, lanes)
        return formats.decode(raw, tensor.dtype)

    def constant(self, number: Any, dtype: DType) -> Value:
        return self.code.constant(number, formats.register(dtype))

    def read_through(self, view: Op, index: Index, lanes: Lanes) -> Value:
        if view.primitive is views.CONCAT:
            return self._read_pieces(view, index, lanes)
        if view.primitive is views.PAD:
            return self._read_padded(view, index, lanes)
        return self.read(view.inputs[0], source_index(view, index), lanes)

    def within(self, position: Dim, extent: Dim) -> list[Value]:
        """The conditions, if any are needed, under which 0 <= position < extent."""
        if bounds(position)[0] >= 0 and bounds(extent - position)[0] > 0:
            return []
        code = self.code
        narrow = code.lanes_of(position) > 1 and bounds(extent)[1] <= LARGEST_SYMBOL
        if narrow and all(abs(bound) < 2**31 for bound in bounds(position)):
            return [code.index(position).to("uint32") < code.index(extent).to("uint32")]
        return [code.index(position).to("uint64") < code.index(extent).to("uint64")]

    def provided(
        self,
        conditions: Sequence[Value],
        lanes: Lanes,
        otherwise: Value,
        read: Callable[[Lanes], Value],
    ) -> Value:
        """`read(lanes)` in the lanes where all conditions hold, and `otherwise` in the rest."""
        if not conditions:
            return read(lanes)
        holds = conditions[0]
        for condition in conditions[1:]:
            holds = holds & condition
        result = Variable(otherwise.splat(lanes.count))
        if holds.lanes == 1:
            with self.code.when(holds):
                result.set(read(lanes))
        else:
            mask = holds if lanes.mask is None else holds & lanes.mask
            with self.code.when(any_lane(mask)):
                result.set(mask.select(read(replace(lanes, mask=mask)), otherwise))
        return result.get()

    def _read_pieces(self, concat: Op, index: Index, lanes: Lanes) -> Value:
        axis, value = concat.attributes["axis"], self.constant(0, concat.result.dtype)
        position = index[axis]
        for piece in concat.inputs:
            inner = [*index[:axis], position, *index[axis + 1 :]]
            conditions = self.within(position, piece.shape[axis])
            value = self.provided(conditions, lanes, value, self.reader(piece, inner))
            position -= piece.shape[axis]
        return value

    def reader(self, tensor: Tensor, index: Index) -> Callable[[Lanes], Value]:
        return lambda lanes: self.read(tensor, index, lanes)

    def _read_padded(self, pad: Op, index: Index, lanes: Lanes) -> Value:
        x, (inner, limits) = pad.inputs[0], unpadded_index(pad, index)
        filler = formats.rounded(self.constant(pad.attributes["value"], x.dtype), x.dtype)
        return self.provided(self.conditions(limits), lanes, filler, self.reader(x, inner))

    def conditions(self, limits: Limits) -> list[Value]:
        inside = [each for pair in limits.inside for each in self.within(*pair)]
        return inside + [self.code.index(rest).equals(0) for rest in limits.zeros]

    def check(self, op: Op, wrong: Value, lanes: Lanes, index: Dim | Value, extent: Dim) -> None:
        """Record a failure of `op` if any active lane is `wrong`."""
        code = self.code
        if wrong.lanes > 1 and lanes.mask is not None:
            wrong = wrong & lanes.mask
        with code.when(any_lane(wrong)):
            culprit = wrong.select(code.index(index), -(2**63)).across(Value.maximum)
            words: list[Dim | Value] = [
                self.signature.checks.index(op) + 1,
                culprit,
                maximum(extent, 0),
            ]
            for position, word in enumerate(map(code.index, words)):
                code.store(self._failure, word, position)
