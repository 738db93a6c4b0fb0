"""One launch's source: its parameters, and its reads and writes of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benday.codegen.formats import register
from benday.codegen.indices import Index, dot, source_index, unpadded_index
from benday.codegen.operands import checks, first_byte, immediate, traffic
from benday.cuda.codegen import formats
from benday.cuda.codegen.indices import IndexWriter, Mask, is_narrow
from benday.cuda.codegen.values import Value, constant, literal, triton_type
from benday.cuda.kernel import DIGITS, CudaKernel, Launch, Source
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, maximum, product
from benday.ir.graph import Op, Tensor
from benday.ir.strides import placement
from benday.ir.types import INT32, INT64, DType, is_half
from benday.memory.placement import KernelSummary
from benday.ops import views
from benday.ops.groups import Group

_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def _tensors(group: Group) -> list[Tensor]:
    """All that it computes or reads, and the views on the way."""
    found = [*(op.result for op in group.ops), *group.operands]
    seen = set(found)
    for tensor in found:
        if tensor.strided is None and tensor.producer is not None:
            fresh = [x for x in dict.fromkeys(views.sources(tensor.producer)) if x not in seen]
            seen.update(fresh)
            found += fresh
    return found


def _sizes(group: Group) -> Iterator[Dim]:
    yield product(group.shape)
    for tensor in _tensors(group):
        yield tensor.size
        if tensor.strided is not None:
            yield tensor.strided.root.size


def kernel_of(
    group: Group, kind: str, launches: Sequence[Launch], scratch: Dim = 0, operations: Dim = 0
) -> CudaKernel:
    stored = [tensor for tensor in _tensors(group) if tensor.strided is not None]
    made = {op.result for op in group.ops}.difference(group.results)
    moved = traffic(group, (tensor for tensor in stored if tensor not in made))
    summary = KernelSummary(kind, operations, moved, checks(group))
    return CudaKernel([launch for launch in launches if launch.blocks != 0], scratch, summary)


class KernelBuilder(IndexWriter):
    """`sizes` are those that it indexes besides the group's tensors, such as that of scratch."""

    def __init__(self, group: Group, target: CudaTarget, sizes: Sequence[Dim] = ()) -> None:
        narrow = all(map(is_narrow, dict.fromkeys([*_sizes(group), *sizes])))
        super().__init__(INT32 if narrow else INT64)
        self.group, self.target = group, target
        self._pointers: dict[Tensor, str] = {}

    def pointer(self, tensor: Tensor) -> str:
        """The parameter that points to its first element."""
        if tensor not in self._pointers:
            role = "result" if tensor in self.group.results else "operand"
            self._pointers[tensor] = self.name(role)
        return self._pointers[tensor]

    def scratch(self, dtype: DType, start: Dim = 0, hint: str = "room") -> str:
        """A pointer to a plain type, so many bytes into the scratch memory."""
        place = "scratch" if start == 0 else f"(scratch + {self.value(start, INT64)})"
        return self.let(f"{place}.to(tl.pointer_type({triton_type(dtype)}))", hint)

    def constant(self, number: Any, dtype: DType, shape: tuple[int, ...] = ()) -> Value:
        """In the type of arithmetic on `dtype`."""
        return constant(self, number, register(dtype), shape)

    def _stored_constant(self, number: Any, dtype: DType) -> Value:
        if register(dtype) == dtype or number != 0 or not is_half(dtype):
            return formats.encode(self.constant(number, dtype), dtype)
        return constant(self, number, dtype)

    def _address(self, pointer: str, offset: Dim) -> str:
        return pointer if offset == 0 else f"{pointer} + ({self.text(offset)})"

    def _concerning(self, address: str, mask: Mask) -> Mask:
        """The conditions that keep this address in bounds. The rest would only widen the block."""
        ranges, kept = self.ranges(address), list[Value | str]()
        while True:
            found = [x for x in mask if not (own := self.ranges(str(x))) or own & ranges]
            if len(found) == len(kept):
                return kept
            kept, ranges = found, ranges.union(*(self.ranges(str(x)) for x in found))

    def load_at(
        self,
        pointer: str,
        dtype: DType,
        offset: Dim,
        mask: Mask,
        other: Value | float | None = None,
    ) -> Value:
        """Lanes outside the mask hold `other`, if that is given."""
        address = self._address(pointer, offset)
        needed, options = self._concerning(address, mask), ""
        if needed:
            options = f", mask={self.all(needed)}"
            if other is not None:
                options += f", other={other if isinstance(other, Value) else literal(other, dtype)}"
        value = Value(self, self.let(f"tl.load({address}{options})", "loaded"), dtype)
        return (
            value if other is None or len(needed) == len(mask) else self.masked(mask, value, other)
        )

    def store_at(self, pointer: str, offset: Dim, mask: Mask, value: Value) -> None:
        address, options = self._address(pointer, offset), ""
        if mask:
            inside = self.all(mask)
            options = f", mask={inside}"
            if not self.ranges(inside.name) <= self.ranges(address):
                address = self.let(f"tl.broadcast({address}, {inside})[0]", "places")
        if self.ranges(value.name) and not self.ranges(address):
            address = self.let(f"tl.broadcast({address}, {value})[0]", "places")
        self.line(f"tl.store({address}, {value}{options})")

    def load(self, tensor: Tensor, index: Index, mask: Mask, other: float | None = None) -> Value:
        """The elements as they are stored, through any view. The block may need broadcasting."""
        dtype = tensor.dtype
        if tensor.size == 0:
            return self._stored_constant(other or 0, dtype)
        if tensor.strided is None:
            assert tensor.producer is not None
            return self.load_through(tensor.producer, index, mask, other)
        filler: Value | float | None = other
        if other is not None and not (other == 0 and formats.storage(dtype) == dtype):
            filler = self._stored_constant(other, dtype)
        offset = dot(index, tensor.strided.strides)
        return self.load_at(self.pointer(tensor), formats.storage(dtype), offset, mask, filler)

    def load_through(self, view: Op, index: Index, mask: Mask, other: float | None = None) -> Value:
        if view.primitive is views.CONCAT:
            value = self._load_pieces(view.inputs, view.attributes["axis"], index, mask)
        elif view.primitive is views.PAD:
            (inner, limits), filler = unpadded_index(view, index), view.attributes["value"]
            value = self.load(view.inputs[0], inner, [*mask, *self.conditions(limits)], filler)
            other = None if other == filler else other
        else:
            return self.load(view.inputs[0], source_index(view, index), mask, other)
        if other is None:
            return value
        return self.masked(mask, value, self._stored_constant(other, view.result.dtype))

    def _load_pieces(self, pieces: Sequence[Tensor], axis: int, index: Index, mask: Mask) -> Value:
        """`load` of tensors that lie side by side."""
        position, value = index[axis], None
        for piece in (piece for piece in pieces if piece.size != 0):
            inside = self.within(position, piece.shape[axis])
            own = self.load(piece, [*index[:axis], position, *index[axis + 1 :]], [*mask, *inside])
            value = own if value is None else self.masked(inside, own, value)
            position -= piece.shape[axis]
        return self._stored_constant(0, pieces[0].dtype) if value is None else value

    def read(self, tensor: Tensor, index: Index, mask: Mask, other: float | None = None) -> Value:
        """`load`, in the type of arithmetic. `index` is in range wherever the mask holds."""
        number = None if tensor.strided is None or tensor.size == 0 else immediate(tensor)
        if number is None:
            return formats.decode(self.load(tensor, index, mask, other), tensor.dtype)
        value = self.constant(number, tensor.dtype)
        return value if other is None else self.masked(mask, value, other)

    def store(self, tensor: Tensor, index: Index, mask: Mask, raw: Value) -> None:
        if tensor.size != 0:
            self.store_at(self.pointer(tensor), dot(index, placement(tensor).strides), mask, raw)

    def write(self, tensor: Tensor, index: Index, mask: Mask, value: Value) -> None:
        """`store`, from the type of arithmetic."""
        self.store(tensor, index, mask, formats.encode(value, tensor.dtype))

    def check(
        self, op: Op, wrong: Value, mask: Mask, index: Value | None = None, extent: Dim = 0
    ) -> None:
        """Record a failure of `op` if a lane that counts is `wrong`, unless one is on record."""
        wrong = self.all([wrong, *mask])
        with self.block(f"if {self.any(wrong)}"):
            culprit = self.constant(0, INT64)
            if index is not None:
                culprit = wrong.select(index.to(INT64), np.iinfo(INT64).min)
                if self.ranges(culprit.name):
                    culprit = Value(self, self.scalar(f"tl.max({culprit})", "culprit"), INT64)
            claim = f"{self.constant(0, INT64)}, step.to(tl.int64) + 1"
            with self.block(f"if {self.let(f'tl.atomic_cas(failure, {claim})', 'earlier')} == 0"):
                position = self.constant(checks(self.group).index(op), INT64)
                for word, value in enumerate(
                    [position, culprit, self.value(maximum(extent, 0), INT64)]
                ):
                    self.store_at("failure", word + 1, [], value)

    def launch(self, kind: str, blocks: Dim, *, warps: int = 4, stages: int = 1) -> Launch:
        pointers = list(map(first_byte, self._pointers))
        names = [*self._pointers.values(), "scratch", "failure", "step", *self.sizes.values()]
        types = [formats.pointer_type(tensor.dtype) for tensor in self._pointers]
        types += ["*u8", "*i64", "i32", *(f"i{8 * dtype.itemsize}" for _, dtype in self.sizes)]
        aligned = [n for n, (_, start) in enumerate(pointers) if start % 16 == 0]
        name = f"{kind}_{'0' * DIGITS}"
        function = f"@triton.jit\ndef {name}({', '.join(names)}):\n{self.body()}"
        text = "\n\n".join([_IMPORTS, *self.helpers, function])
        source = Source(name, text, tuple(types), (*aligned, len(pointers)), warps, stages)
        return Launch(source.changed(), pointers, [dim for dim, _ in self.sizes], blocks)
