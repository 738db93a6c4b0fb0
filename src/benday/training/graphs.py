"""The graphs that a training session compiles, all made of `grad`, `assign` and ordinary ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benday import ops
from benday.autodiff.bodies import Bodies
from benday.autodiff.editing import prune, widened
from benday.autodiff.recompute import recompute_cheap, recompute_segments, stored_bytes
from benday.autodiff.sweep import sweep
from benday.errors import InputError
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import FLOAT64, INT64, TensorType, compute_dtype, is_float
from benday.onnx_io.importer import mixed
from benday.ops.writes import original
from benday.training import state
from benday.training.optimizers import Optimizer

NUMBERS = f"{state.PREFIX}numbers"
"""The input that holds a step's scalars: those named here, then the optimizer's."""
OWN_NUMBERS = ("share", "mean", "clip_norm")
"""The factor on this rank's loss, 1 / the number of accumulated steps, and the largest norm."""


def variable(main: Graph, name: str, type: TensorType) -> Tensor:
    """A variable whose value the session has already put in its store."""
    if name in main:
        return main[name]
    return main.stored(type, state.filled(type, 0), name)


def counter(main: Graph, name: str) -> Tensor:
    return variable(main, name, TensorType(INT64, ()))


def random_key(main: Graph, rank: int) -> Tensor:
    return mixed(mixed(counter(main, state.SEED), counter(main, state.STEPS)), str(rank))


def total(tensor: Tensor) -> Tensor:
    """A named loss as a scalar."""
    if not is_float(tensor.dtype):
        raise InputError(f"the loss {tensor.describe()} is no float tensor")
    return ops.reduce_sum(widened(tensor))


def finite(tensor: Tensor, message: str) -> Tensor:
    return ops.require(tensor, abs(tensor) < np.inf, message)


def checked(loss: Tensor) -> Tensor:
    return finite(
        loss,
        "the loss is not finite (NaN or infinite), so this step changed nothing; "
        "if earlier steps went well, the learning rate may be too high",
    )


def backward(
    loss: Tensor, wrt: Sequence[Tensor], segment_bytes: int | None, seed: Tensor | None = None
) -> tuple[list[Tensor], int]:
    """The gradients, as float32 at least, and how many bytes they read without any segments."""
    main = loss.graph
    seed = seed or main.constant(1, loss.dtype)
    sources = [original(tensor) for tensor in wrt]
    first = len(main.ops)
    found = sweep(main, [(loss, seed)], sources, Bodies())
    # A gradient may be a forward value itself; a reader keeps it in view of the recomputation.
    gradients = [ops.identity(gradient) for gradient in found]
    prune(main, gradients, first)
    recompute_cheap(main, first, loss)
    stored = sum(stored_bytes(main, first))
    if segment_bytes is not None:
        recompute_segments(main, first, loss, segment_bytes)
    return gradients, stored


@dataclass
class Updater:
    """Adds what follows the gradients to the main graph of `ir`."""

    ir: Ir
    weights: Mapping[str, TensorType]
    optimizer: Optimizer
    clips: bool

    def __post_init__(self) -> None:
        self.main = self.ir.main
        names = [*OWN_NUMBERS, *self.optimizer._numbers(1)]
        vector = self.main.input(NUMBERS, FLOAT64, (len(names),))
        dtypes = {compute_dtype(type.dtype) for type in self.weights.values()}
        self.numbers = {
            dtype: {
                name: ops.reshape(ops.narrow(cast, 0, position, 1), ())
                for position, name in enumerate(names)
            }
            for dtype in sorted(dtypes | {FLOAT64}, key=str)
            for cast in [ops.cast(vector, dtype)]
        }

    def share(self, loss: Tensor) -> Tensor:
        return ops.cast(self.numbers[FLOAT64]["share"], loss.dtype)

    def slot(self, kind: str, name: str) -> Tensor:
        return variable(self.main, state.slot(kind, name), state.wide(self.weights[name]))

    def with_pending(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        begun = counter(self.main, state.PHASE) > 0
        return {
            name: gradient + ops.where(begun, self.slot(state.PENDING, name), 0)
            for name, gradient in gradients.items()
        }

    def keep(self, kind: str, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            ops.assign(self.slot(kind, name), gradient)

    def stage_statistics(self, names: Sequence[str]) -> None:
        """Send the forward pass's writes to variables of their own."""
        for name in names:
            value = self.main.updates.pop(name, None) or self.main[name]
            ops.assign(variable(self.main, state.slot(state.STAGED, name), value.type), value)

    def count(self, *, updated: bool) -> None:
        steps, updates, phase = (
            counter(self.main, name) for name in (state.STEPS, state.UPDATES, state.PHASE)
        )
        ops.assign(steps, steps + 1)
        ops.assign(updates, updates + int(updated))
        ops.assign(phase, phase * 0 if updated else phase + 1)

    def update(self, gradients: Mapping[str, Tensor], *, averages: bool) -> None:
        if averages:
            gradients = {name: x * self.numbers[x.dtype]["mean"] for name, x in gradients.items()}
        if self.clips and gradients:
            gradients = self._clipped(gradients)
        for name, gradient in gradients.items():
            weight = variable(self.main, name, self.weights[name])
            master = weight if weight.dtype == gradient.dtype else self.slot(state.MASTER, name)
            homes = {kind: self.slot(kind, name) for kind in self.optimizer._slots()}
            values = dict(homes)
            if self.optimizer.maximize:
                gradient = -gradient
            with self.ir.origin(f"update of {name}"):
                new = self.optimizer._update(master, gradient, values, self.numbers[master.dtype])
                for kind, home in homes.items():
                    ops.assign(home, values[kind])
                ops.assign(master, new)
                if master is not weight:
                    ops.assign(weight, ops.cast(new, weight.dtype))

    def _clipped(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        squares = [ops.cast(ops.reduce_sum(x * x), FLOAT64) for x in gradients.values()]
        norm = ops.sqrt(sum(squares[1:], squares[0]))
        norm = finite(norm, "the gradient's norm is not finite, so this step changed nothing")
        factor = ops.minimum(self.numbers[FLOAT64]["clip_norm"] / (norm + 1e-6), 1)
        return {name: x * ops.cast(factor, x.dtype) for name, x in gradients.items()}
