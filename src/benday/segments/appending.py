"""The inputs and results of a program that appends to a state's tensors in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from benday import ops
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import INT64
from benday.onnx_io.file.tensors import element_type
from benday.onnx_io.importer.main_scope import Labels, MainScope
from benday.onnx_io.pairs import LENGTH, CannotAppend, Pair
from benday.ops.apply import apply, same_shape
from benday.ops.caches import Cache, cache_of
from benday.ops.products import MATMUL
from benday.ops.views import IDENTITY


class Appender:
    """Each pair's input is fed with all its room, and the model sees the rows that are in use."""

    def __init__(self, scope: MainScope, pairs: Sequence[Pair], values: Mapping[str, Any]) -> None:
        self._scope, self._values = scope, values
        self.pairs = {pair.input: pair for pair in pairs}
        self._caches: dict[str, Cache] = {}
        count = scope.graph.input(LENGTH, INT64, ())
        scope.examples[count] = values[LENGTH]
        scope.give_dims(count, ("rows so far + 1",))
        assert count.dims is not None
        self._length: Dim = count.dims.item() - 1
        self.conditions = {
            x.inputs[0] for x in scope.source.nodes if x.kind == ("", "If") and x.inputs
        }
        """Inputs to take as constants, as a merged decoder's branches differ in their shapes."""

    def past(self, name: str, labels: Labels) -> Tensor:
        scope, value, pair = self._scope, self._values[name], self.pairs[name]
        axis, fixed = pair.axis, pair.fixed
        assert axis is not None
        if not fixed:
            labels = (*labels[:axis], "the state's capacity", *labels[axis + 1 :])
        room = scope.graph.input(name, value.dtype, scope.open_sizes(name, value.shape, labels))
        self._caches[name] = cache = Cache(name, room, axis, self._length)
        dtype = element_type(scope.source.declared[name].tensor_type.elem_type)
        return cache.first_rows(room.shape[axis] if fixed else self._length, dtype)

    def finish(self) -> Tensor:
        """Make each output the new value of its input. The result is their length."""
        main, lengths = self._scope.graph, []
        for name, pair in self.pairs.items():
            present, before = self._scope.values.get(pair.output), self._caches[name]
            if not isinstance(present, Tensor):
                raise CannotAppend
            after = cache_of(present) or self._first_rows(before, present)
            if after.name != name:
                raise CannotAppend
            main.updates[name] = after.room
            if main.ir.trace:
                past = self._scope.tensor(name)
                main.ir.trace.succeeded([(past, before.room), (present, after.room)])
            lengths.append(after.length)
        sizes = [length for length in lengths if not isinstance(length, Tensor)]
        if not sizes:
            assert isinstance(lengths[0], Tensor)
            return lengths[0]
        if len(sizes) < len(lengths) or not all(guard(size, "==", sizes[0]) for size in sizes):
            raise CannotAppend
        return ops.dimensions(main, sizes[0])

    def _first_rows(self, cache: Cache, present: Tensor) -> Cache:
        """A branch for the first run ignores the past, which is empty."""
        others = [
            [n for axis, n in enumerate(x.shape) if axis != cache.axis]
            for x in (cache.room, present)
        ]
        ignored = not self._scope.tensor(cache.name).uses and not self.pairs[cache.name].fixed
        if not (ignored and guard(self._length, "==", 0) and same_shape(*others)):
            raise CannotAppend
        return cache.appended(present)


def at_last_position(x: Tensor) -> Tensor:
    """`x[:, -1:]`. The product that `x` comes from takes that row alone."""
    op, steps = x.producer, []
    while op is not None and (op.kind is Kind.ELEMENTWISE or op.primitive is IDENTITY):
        varying = [operand for operand in op.inputs if operand.role != "constant"]
        others = (operand for operand in op.inputs if operand.role == "constant")
        if len(varying) != 1 or any(
            each.size != each.shape[-1:][0] for each in others if each.rank
        ):
            break
        steps.append((op, varying[0]))
        op = varying[0].producer
    if (
        op is None
        or op.primitive is not MATMUL
        or any(each.rank != 3 for each in (x, op.inputs[0]))
    ):
        return ops.narrow(x, 1, x.shape[1] - 1, 1)
    result = _again(op, [ops.narrow(op.inputs[0], 1, x.shape[1] - 1, 1), op.inputs[1]])
    for step, replaced in reversed(steps):
        result = _again(step, [result if each is replaced else each for each in step.inputs])
    return result


def _again(op: Op, operands: Sequence[Tensor]) -> Tensor:
    ir = op.result.graph.ir
    with ir.origin(*op.nodes):
        result = apply(op.primitive, *operands, **op.attributes)
    if ir.trace:
        ir.trace.succeeded([(op.result, result)])
    return result
