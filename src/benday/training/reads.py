"""Which of the model's tensors a loss reads. That decides which constants are weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benday.autodiff.activity import Activity
from benday.errors import InputError, suggestion
from benday.ir.types import Array
from benday.runtime.ports import Port
from benday.training import decoders
from benday.training.arguments import strings
from benday.training.forward import AnyLoss, Forward, added_inputs
from benday.training.losses.function import Loss, MisuseError
from benday.training.sources import Source

_TRIAL_SIZES = (32, 224, 1)
"""For all open axes. No tensor of these sizes is ever computed."""


class Reads(NamedTuple):
    predictions: tuple[str, ...]
    """The tensors from which the loss's gradient flows back."""
    targets: tuple[str, ...] = ()
    """The others."""
    is_guess: bool = False
    """Whether these only stand for what a function reads, since it needs real data to run."""

    @property
    def names(self) -> list[str]:
        return [*self.predictions, *self.targets]


def require_known(names: Iterable[str], source: Source) -> None:
    for name in names:
        if name not in source.names:
            hint = suggestion(name, list(source.names))
            raise InputError(f"the model's main graph has no tensor named {name!r}", hint)


def stopped_tensors(stop_gradient: Any, results: Sequence[str], source: Source) -> list[str]:
    """The tensors at which the gradients of `results` stop."""
    require_known(names := strings("stop_gradient", stop_gradient), source)
    found = source.on_the_way(names, results)
    for name in names:
        if name not in found:
            message = f"{name!r} in stop_gradient has no effect: the loss does not depend on it"
            warnings.warn(message, UserWarning, stacklevel=4)
    return [found.get(name, name) for name in names]


def reads_of(loss: AnyLoss, source: Source) -> Reads:
    if isinstance(loss, Loss):
        return _of_function(loss, source)
    if isinstance(loss, str):
        reads = Reads((loss,))
    else:
        reads = Reads((loss.prediction,), tuple(x for x in loss._targets if x in source.names))
    require_known(reads.predictions, source)
    return reads


def _of_function(loss: Loss, source: Source) -> Reads:
    """Found by building the loss for feeds that fit what the model declares."""
    for name in loss.targets:
        if name in source.names and name not in source.interface.ports:
            raise InputError(
                f"the target {name!r} has the name of a tensor of the model",
                hint="rename it; the function reads the model's tensors without any target",
            )
    asked: list[str] = []
    for size in _TRIAL_SIZES:
        try:
            forward = Forward(source, _stand_ins(loss, source, size))
            lowered, tensors, result = forward.traced(loss, asked)
        except MisuseError:
            raise
        except Exception:
            # If the sizes are not the cause, the first step meets the same error, and raises it.
            continue
        given = {name: x for name, x in tensors.asked.items() if name in source.names}
        marks = {x: 1 << at for at, x in enumerate(given.values())}
        reached = Activity().spread(lowered.main.ops, dict(marks)).get(result, 0)
        predictions = tuple(name for name, x in given.items() if reached & marks[x])
        return Reads(predictions, tuple(x for x in given if x not in predictions))
    outputs = [port.name for port in source.interface.outputs]
    return Reads(tuple(dict.fromkeys([*asked, *outputs])), is_guess=True)


def _stand_ins(loss: Loss, source: Source, size: int) -> dict[str, Array]:
    def ones(ports: Sequence[Port]) -> dict[str, Array]:
        return {
            port.name: np.broadcast_to(
                np.ones((), port.dtype), [n if isinstance(n, int) else size for n in port.shape]
            )
            for port in ports
            if port.shape is not None
        }

    interface, values = source.interface, ones(source.interface.inputs)
    for name in list(values):
        values |= decoders.left_out(interface, {name: values[name]})
    return values | ones(added_inputs(loss, source))
