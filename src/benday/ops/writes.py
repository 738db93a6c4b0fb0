"""In-place writes, turned into new values as they are made.

A write never changes what an existing op reads. The written tensor's old value moves to a twin,
which takes its place in those ops, and the user's tensor becomes the result of a new op. Its
aliases go stale, and each replays its view when it is next used.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import pin
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind, Primitive, primitive
from benday.ir.types import Array, TensorType
from benday.ops.apply import apply, map_dimensions, same_shape
from benday.ops.folding import evaluate


@primitive("Version", Kind.VIEW)
def VERSION(x: Tensor) -> TensorType:
    """The value of a written tensor. Simplification always removes it."""
    return x.type


VERSION.meaning(lambda x: x)
VERSION.gradient(lambda gradient, result, x: (gradient,))


@dataclass
class _Alias:
    view: Primitive | None = None
    sources: list[Tensor] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    dependents: list[Tensor] = field(default_factory=list)
    """The aliases made from this tensor that are not stale."""
    original: Tensor | None = None
    """For a written input or variable, the tensor that holds its first value."""


def _record(tensor: Tensor) -> _Alias:
    if tensor._alias is None:
        tensor._alias = _Alias()
    record: _Alias = tensor._alias
    return record


def original(tensor: Tensor) -> Tensor:
    """An input or variable as it was before any write; any other tensor as it is now."""
    return (tensor._alias and tensor._alias.original) or tensor._current()


def view(primitive: Primitive, *sources: Tensor, inplace: bool, **attributes: Any) -> Tensor:
    result = apply(primitive, *sources, **attributes)
    return _alias(result, primitive, list(sources), attributes) if inplace else result


def _alias(
    tensor: Tensor, primitive: Primitive, sources: list[Tensor], attributes: dict[str, Any]
) -> Tensor:
    tensor._alias = _Alias(primitive, [tensor.graph.capture(each) for each in sources], attributes)
    for source in tensor._alias.sources:
        _record(source).dependents.append(tensor)
    return tensor


def written(target: Tensor, value: Tensor, inplace: bool = True) -> Tensor:
    """`value`. With `inplace` it is written to `target`, and the result is an alias of that."""
    if not inplace:
        return value
    if not isinstance(target, Tensor):
        raise ModelError("an in-place op writes to its first operand, which must be a tensor")
    if value.dtype != target.dtype or not same_shape(value.shape, target.shape):
        raise ShapeError(
            f"cannot write {value.type} in place to {target.describe()}",
            hint="the result must have the first operand's type and shape",
        )
    if _record(target).view is VERSION:
        # Otherwise a series of writes, each to the last one's result, would make a long chain.
        target = _record(target).sources[0]
    roots, shared = _roots(target)
    if target.graph is not value.graph or set(roots) & set(value.graph.captures.values()):
        raise ModelError(
            f"graph {value.graph.name!r} cannot write to {target.describe()}, which it captures",
            hint="pass it as an input and return the new value",
        )
    with target.graph:
        (_write_by_position if shared else _write_through)(target, value, roots)
        return _alias(apply(VERSION, value), VERSION, [target], {})


def _roots(target: Tensor) -> tuple[list[Tensor], bool]:
    """The tensors that own the target's storage, and whether it reaches one along two ways."""
    reached, roots, shared = {target: None}, [], False
    pending = [target]
    for tensor in pending:
        record = _record(tensor)
        if record.view is None:
            roots.append(tensor)
        shared |= record.view is PRIMITIVES["Broadcast"]
        for source in record.sources:
            shared |= source in reached
            if source not in reached:
                reached[source] = None
                pending.append(source)
    return roots, shared


def _write_through(target: Tensor, value: Tensor, roots: list[Tensor]) -> None:
    from benday.ops import indexing, views

    pending = [(target, value)]
    for tensor, new in pending:
        record = _record(tensor)
        if record.view is None:
            continue
        source, attributes = record.sources[0]._current(), record.attributes
        if record.view is views.CONCAT:
            sizes = [piece.shape[attributes["axis"]] for piece in record.sources]
            pieces = views.split(new, sizes, attributes["axis"])
            pending += zip(record.sources, pieces, strict=True)
            continue
        if record.view is views.SLICE:
            new = indexing.update_slice(source, new, attributes["starts"], attributes["steps"])
        elif record.view is views.TRANSPOSE:
            new = views.transpose(new, np.argsort(attributes["order"]))
        elif record.view is views.RESHAPE:
            new = views.reshape(new, source.shape)
        pending.append((source, new))
    owners = set(roots)
    _rebind([(tensor, new) for tensor, new in pending if tensor in owners])


def _write_by_position(target: Tensor, value: Tensor, roots: list[Tensor]) -> None:
    """Number every element of the roots, see where the view sends the numbers, and scatter."""
    from benday.ops import indexing, views

    numbers: dict[Tensor, Array] = {}
    total = 0
    for root in roots:
        shape = [pin(extent) for extent in root.shape]
        numbers[root] = total + np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
        total += numbers[root].size
    pending = [target]
    while pending:
        record = _record(pending[-1])
        missing = [source for source in record.sources if source not in numbers]
        if missing:
            pending += missing
        elif record.view is not None:
            arrays = [numbers[source] for source in record.sources]
            attributes = map_dimensions(record.attributes, pin)
            numbers[pending.pop()] = evaluate(record.view, arrays, attributes)
    reached = numbers[target].ravel()
    if np.unique(reached).size != reached.size:
        raise ModelError(
            f"cannot write to {target.describe()}: two of its indices are one element",
            hint="make the view with inplace=False, so that it has storage of its own",
        )
    flat, constant, values = views.reshape(value, [-1]), target.graph.constant, []
    for root in roots:
        (mine,) = np.nonzero(np.isin(reached, numbers[root]))
        if mine.size:
            places = constant(reached[mine] - numbers[root].flat[0])
            updates = indexing.take(flat, constant(mine), checked=False)
            new = indexing.scatter(views.reshape(root, [-1]), updates, [places], checked=False)
            values.append((root, views.reshape(new, root.shape)))
    _rebind(values)


def _rebind(values: list[tuple[Tensor, Tensor]]) -> None:
    ops = [Op(VERSION, [value._current()], [], {}) for _, value in values]
    stale = [root for root, _ in values]
    for (root, _), op in zip(values, ops, strict=True):
        _detach(root)
        op.outputs, root.producer = [root], op
        root.graph.ops.append(op)
    for tensor in stale:
        record = _record(tensor)
        for dependent in record.dependents:
            if dependent._refresh is None:
                _detach(dependent)
                dependent._refresh = functools.partial(_replay, dependent)
                stale.append(dependent)
        record.dependents = []


def _detach(tensor: Tensor) -> None:
    """Move the tensor's present value to a twin."""
    graph = tensor.graph
    twin = Tensor(graph, tensor.type, tensor.role)
    twin.data, twin.dims, twin.producer, twin.uses = (
        tensor.data,
        tensor.dims,
        tensor.producer,
        tensor.uses,
    )
    lists = [op.inputs for op in twin.uses]
    lists.append(twin.producer.outputs if twin.producer else graph.inputs)
    for tensors in lists:
        tensors[:] = [twin if each is tensor else each for each in tensors]
    if tensor.role in ("input", "variable"):
        twin.name, _record(tensor).original = tensor.name, twin
    if tensor.role == "variable":
        graph.variables[tensor.name], graph.updates[tensor.name] = twin, tensor
    tensor.role, tensor.uses = "result", []
    tensor.data = tensor.dims = tensor.producer = None


def _replay(target: Tensor) -> None:
    pending = [target]
    while pending:
        tensor = pending[-1]
        record = _record(tensor)
        stale = [source for source in record.sources if source._refresh is not None]
        if stale:
            pending += stale
            continue
        pending.pop()
        if tensor._refresh is not None:
            assert record.view is not None
            tensor._refresh = None
            tensor.graph.ops.append(Op(record.view, record.sources, [tensor], record.attributes))
            for source in record.sources:
                _record(source).dependents.append(tensor)


def assign(target: Tensor, value: Tensor) -> Tensor:
    """Write `value` to `target`. A write to a variable of the main graph lasts across runs."""
    from benday.ops.apply import as_tensors
    from benday.ops.views import broadcast

    _, value = as_tensors(target, value)
    if value.shape != target.shape:
        value = broadcast(value, target.shape)
    return written(target, apply(VERSION, value))
