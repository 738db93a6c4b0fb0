"""Writing through views: from an alias's new value to those of the tensors that own its storage."""

from __future__ import annotations

import numpy as np

from benday.errors import ModelError
from benday.ir.dimensions import map_dimensions, pin
from benday.ir.graph import Tensor
from benday.ir.types import Array
from benday.ops import indexing, views
from benday.ops.aliases import VERSION, alias_record, writes_back, written
from benday.ops.apply import apply, as_tensors
from benday.ops.folding import evaluate

_NewValues = list[tuple[Tensor, Tensor]]


def assign(target: Tensor, value: Tensor) -> Tensor:
    """Write `value` to `target`. A write to a variable of the main graph lasts across runs."""
    _, value = as_tensors(target, value)
    if value.shape != target.shape:
        value = views.broadcast(value, target.shape)
    return written(target, apply(VERSION, value))


@writes_back
def _new_roots(target: Tensor, value: Tensor, roots: list[Tensor], shared: bool) -> _NewValues:
    return (_write_by_position if shared else _write_through)(target, value, roots)


def _write_through(target: Tensor, value: Tensor, roots: list[Tensor]) -> _NewValues:
    pending = [(target, value)]
    for tensor, new in pending:
        record = alias_record(tensor)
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
    return [(tensor, new) for tensor, new in pending if tensor in owners]


def _write_by_position(target: Tensor, value: Tensor, roots: list[Tensor]) -> _NewValues:
    """Number every element of the roots, see where the view sends the numbers, and scatter."""
    numbers: dict[Tensor, Array] = {}
    total = 0
    for root in roots:
        shape = [pin(extent) for extent in root.shape]
        numbers[root] = total + np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
        total += numbers[root].size
    pending = [target]
    while pending:
        record = alias_record(pending[-1])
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
    return values
