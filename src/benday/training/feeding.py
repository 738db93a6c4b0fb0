"""A training session's feeds: their checks, and how much a batch counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from benday.device import Accelerator
from benday.errors import InputError
from benday.ir.types import FLOAT32, FLOAT64, Array, is_float
from benday.runtime import device_arrays
from benday.runtime.device_arrays import DeviceArray
from benday.runtime.feeds import Interface, require_fed
from benday.runtime.ports import Port
from benday.training import decoders, graphs
from benday.training.batches import Batch, Feeds, rows_of
from benday.training.forward import added_inputs
from benday.training.losses import Comparison, CrossEntropy
from benday.training.sources import OnnxSource
from benday.training.step_builder import StepBuilder

Prepared: TypeAlias = tuple[dict[str, Array] | None, float]
"""A rank's checked feeds, or None if it has no rows, and their weight in the mean."""


def targets(builder: StepBuilder) -> list[str]:
    """The inputs that the loss adds to the model's, in order."""
    return [port.name for port in added_inputs(builder.loss, builder.source)]


def classifies(builder: StepBuilder) -> bool:
    """Whether the loss has class labels that are fed."""
    loss, source = builder.loss, builder.source
    if not isinstance(loss, CrossEntropy) or loss.soft:
        return False
    return loss.target in source.interface.ports or loss.target not in source.names


def interface_of(builder: StepBuilder) -> Interface:
    own, added = builder.source.interface, added_inputs(builder.loss, builder.source)
    return Interface([*own.inputs, *added], own.outputs, own.overridable)


def stand_ins(builder: StepBuilder, shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    """Arrays of these shapes. Targets may be left out."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes cannot be {shapes!r:.60}", "give a dict of the inputs' shapes")
    added = {port.name: port for port in added_inputs(builder.loss, builder.source)}
    values = builder.source.interface.stand_ins({x: shapes[x] for x in shapes if x not in added})
    given = [x._replace(dtype=x.dtype or FLOAT32) for x in added.values() if x.name in shapes]
    return values | Interface(given, []).stand_ins({x.name: shapes[x.name] for x in given})


def checked(
    builder: StepBuilder, interface: Interface, feeds: Feeds, complete: bool = False
) -> dict[str, Array]:
    loss, added = builder.loss, interface.inputs[len(builder.source.interface.inputs) :]
    is_labelled = isinstance(loss, CrossEntropy) and added and not loss.soft
    if is_labelled and isinstance(feeds, Mapping) and added[0].name in feeds:
        _require_labels(cast(CrossEntropy, loss), feeds[added[0].name])
    values = device_arrays.checked(interface, feeds, complete=False)
    if complete:
        require_fed([port.name for port in added], values)
        for port in added:
            if port.dtype is None and not is_float(values[port.name].dtype):
                values[port.name] = values[port.name].astype(FLOAT64)
        if isinstance(builder.source, OnnxSource):
            decoders.require_right_padding(builder.source.model.graph, values)
    for name in (port.name for port in interface.overridable if port.name in values):
        if name in builder.weights or name in builder.ties:
            raise InputError(f"{name!r} is trained, so it cannot be fed", "use set_weights")
    may_predict = not isinstance(loss, CrossEntropy) or loss.shift != 0
    return values | decoders.left_out(builder.source.interface, values, may_predict)


def placed(builder: StepBuilder, accelerator: Accelerator[Any], feeds: Feeds, stay: bool) -> Feeds:
    """Of those on the device, the model's floats may `stay`. Python reads targets and masks."""
    if not isinstance(feeds := device_arrays.adopted(accelerator, feeds), Mapping):
        return feeds
    read = {getattr(builder.loss, "target", None), decoders.MASK}
    free = builder.source.interface.ports.keys() - read if stay else set()
    kept = {
        name: x
        for name, x in feeds.items()
        if name in free and isinstance(x, DeviceArray) and is_float(x.dtype)
    }
    return device_arrays.on_host({**feeds, **dict.fromkeys(kept)}) | kept


def _require_labels(loss: CrossEntropy, labels: Any) -> None:
    """The feeds' usual hint, to cast, would turn soft labels into zeros."""
    given = Port(loss.target, None, None).converted(labels)
    if is_float(given.dtype) and not (isinstance(labels, list | tuple) and (given % 1 == 0).all()):
        raise loss._not_integers(given.dtype)


def prepared(builder: StepBuilder, interface: Interface, batch: Batch, by_rows: bool) -> Prepared:
    """Without `by_rows`, a loss that is given by name weighs every batch alike."""
    if batch.rows == 0:
        return None, 0
    values, loss = checked(builder, interface, batch.feeds, complete=True), builder.loss
    counted = without_fillers(values, batch)
    if batch.rows is not None:
        values[graphs.COUNTED] = np.arange(rows_of(values)) < batch.rows
    if isinstance(loss, Comparison) and loss.reduction == "sum":
        return values, 1
    if isinstance(loss, Comparison) and loss.target in counted:
        return values, loss._count(counted[loss.target])
    return values, rows_of(counted) if by_rows or not isinstance(loss, str) else 1


def without_fillers(values: Mapping[str, Array], batch: Batch) -> dict[str, Array]:
    if batch.rows is None:
        return dict(values)
    return {name: x[: batch.rows] if x.ndim else x for name, x in values.items()}
