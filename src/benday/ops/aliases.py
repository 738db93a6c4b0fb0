"""Aliases, and in-place writes to them, which become new values as they are made.

A write never changes what an existing op reads. The written tensor's old value moves to a twin,
which takes its place in those ops, and the user's tensor becomes the result of a new op. Its
aliases go stale, and each replays its view when it is next used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from benday.errors import ModelError, ShapeError
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind, Primitive, primitive
from benday.ir.types import TensorType
from benday.ops.apply import apply, same_shape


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


def alias_record(tensor: Tensor) -> _Alias:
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
        alias_record(source).dependents.append(tensor)
    return tensor


WriteBack: TypeAlias = Callable[[Tensor, Tensor, list[Tensor], bool], list[tuple[Tensor, Tensor]]]
_write_back: list[WriteBack] = []


def writes_back(rule: WriteBack) -> WriteBack:
    """Register what gives the roots' new values. It is made of ops that call `written`."""
    _write_back.append(rule)
    return rule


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
    if alias_record(target).view is VERSION:
        # Otherwise a series of writes, each to the last one's result, would make a long chain.
        target = alias_record(target).sources[0]
    roots, shared = _roots(target)
    if target.graph is not value.graph or set(roots) & set(value.graph.captures.values()):
        raise ModelError(
            f"graph {value.graph.name!r} cannot write to {target.describe()}, which it captures",
            hint="pass it as an input and return the new value",
        )
    with target.graph:
        _rebind(_write_back[0](target, value, roots, shared))
        return _alias(apply(VERSION, value), VERSION, [target], {})


def _roots(target: Tensor) -> tuple[list[Tensor], bool]:
    """The tensors that own the target's storage, and whether it reaches one along two ways."""
    reached, roots, shared = {target: None}, [], False
    pending = [target]
    for tensor in pending:
        record = alias_record(tensor)
        if record.view is None:
            roots.append(tensor)
        shared |= record.view is PRIMITIVES["Broadcast"]
        for source in record.sources:
            shared |= source in reached
            if source not in reached:
                reached[source] = None
                pending.append(source)
    return roots, shared


def _rebind(values: list[tuple[Tensor, Tensor]]) -> None:
    ops = [Op(VERSION, [value._current()], [], {}) for _, value in values]
    stale = [root for root, _ in values]
    for (root, _), op in zip(values, ops, strict=True):
        _detach(root)
        op.outputs, root.producer = [root], op
        root.graph.ops.append(op)
    for tensor in stale:
        record = alias_record(tensor)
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
    twin.data, twin.dims = tensor.data, tensor.dims
    twin.producer, twin.uses = tensor.producer, tensor.uses
    lists = [op.inputs for op in twin.uses]
    lists.append(twin.producer.outputs if twin.producer else graph.inputs)
    for tensors in lists:
        tensors[:] = [twin if each is tensor else each for each in tensors]
    if tensor.role in ("input", "variable"):
        twin.name, alias_record(tensor).original = tensor.name, twin
    if tensor.role == "variable":
        graph.variables[tensor.name], graph.updates[tensor.name] = twin, tensor
    tensor.role, tensor.uses = "result", []
    tensor.data = tensor.dims = tensor.producer = None


def _replay(target: Tensor) -> None:
    pending = [target]
    while pending:
        tensor = pending[-1]
        record = alias_record(tensor)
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
                alias_record(source).dependents.append(tensor)
