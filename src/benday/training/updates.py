"""What follows a step's gradients: their checks, sums and clipping, and the optimizer's update.

A step is all or nothing. The planner writes no variable before the last check has passed, so the
gradients are checked as they are made and wait in the arena; only then do the updates run, in
place. Those cannot fail: where their arithmetic overflows, an element keeps the value that it had.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from benday import ops
from benday.autodiff.sums import Gradient
from benday.ir.graph import Ir, Tensor
from benday.ir.types import FLOAT64, DType, TensorType, compute_dtype, largest_finite
from benday.ops.views import after
from benday.training import state
from benday.training.graphs import NUMBERS, counter, is_finite, variable
from benday.training.optimizers import Numbers, Optimizer
from benday.training.tables import Lookups, by_rows

OWN_NUMBERS = ("share", "mean", "clip_norm")
"""The factor on this rank's loss, 1 / the number of accumulated steps, and the largest norm."""

Gradients: TypeAlias = Mapping[str, Tensor]


@dataclass
class Updater:
    """Adds its ops to the main graph of `ir`."""

    ir: Ir
    weights: Mapping[str, TensorType]
    tables: Mapping[str, int]
    """The weights whose rows are only looked up."""
    optimizer: Optimizer
    clips: bool
    averages: bool
    """Whether the gradients are sums over several steps."""
    at_once: bool
    """Whether the gradients go straight to the update, with no sum over steps or ranks."""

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

    def as_rows(self, gradient: Gradient) -> tuple[Tensor, Lookups] | None:
        """The gradient by the rows that were read, if the update needs no others."""
        if not (self.at_once and self.optimizer._skips_rows()):
            return None
        return by_rows(gradient, always=self.optimizer._is_lazy())

    def with_pending(self, gradients: Gradients) -> Gradients:
        begun = counter(self.main, state.PHASE) > 0
        return {
            name: gradient + ops.where(begun, self.slot(state.PENDING, name), 0)
            for name, gradient in gradients.items()
        }

    def checked(self, gradients: Gradients) -> Gradients:
        """The same gradients. A step that uses them fails unless they are fit for an update.

        Pending sums pass the same checks, so that a batch cannot spoil the steps after it.
        """
        return {name: self._checked(name, gradient) for name, gradient in gradients.items()}

    def _checked(self, name: str, gradient: Tensor) -> Tensor:
        checked = ops.require(
            gradient,
            is_finite(gradient),
            f"the gradient of {name!r} is not finite (NaN or infinite), so this step changed "
            "nothing; check the feeds for such values, and the model for a place with no "
            "finite slope, such as a square root at 0",
        )
        if self.clips or self.optimizer._normalizes:
            return checked
        numbers, dtype = self.numbers[gradient.dtype], self.weights[name].dtype
        return ops.require(
            checked,
            _fits(gradient * self._averaged(numbers["lr"]), dtype),
            f"the update of {name!r} is beyond the range of {dtype}, so this step changed "
            "nothing; lower the learning rate, or set clip_norm",
        )

    def check_statistics(self, names: Sequence[str]) -> None:
        for name in (name for name in names if name in self.main.updates):
            new = self.main.updates[name]
            self.main.updates[name] = ops.require(
                new,
                is_finite(new),
                f"the batch would make the statistic {name!r} NaN or infinite, so this step "
                "changed nothing; check the feeds for such values, and for huge ones",
            )

    def keep(self, kind: str, gradients: Gradients) -> None:
        for name, gradient in gradients.items():
            ops.assign(self.slot(kind, name), gradient)

    def stage_statistics(self, names: Sequence[str]) -> None:
        """Send the forward pass's writes to variables of their own."""
        for name in names:
            value = self.main.updates.pop(name, None) or self.main[name]
            ops.assign(variable(self.main, state.slot(state.STAGED, name), value.type), value)

    def count(self, *, updated: bool, stepped: bool = True) -> None:
        steps, updates, phase = (
            counter(self.main, name) for name in (state.STEPS, state.UPDATES, state.PHASE)
        )
        ops.assign(steps, steps + int(stepped))
        ops.assign(updates, updates + int(updated))
        ops.assign(phase, phase * 0 if updated else phase + 1)
        if updated and self.optimizer._slots():
            stateful = counter(self.main, state.STATEFUL_UPDATES)
            ops.assign(stateful, stateful + 1)

    def update(self, gradients: Gradients, lookups: Mapping[str, Lookups | None]) -> None:
        # Fused into the kernel that checks its gradient, an update could not be in place.
        numbers = self.main[NUMBERS]
        gradients = {name: after(x, numbers) for name, x in self.checked(gradients).items()}
        factor = self._clip_factor(gradients) if self.clips and gradients else None
        for name, gradient in gradients.items():
            with self.ir.origin(f"update of {name}"):
                rows = lookups.get(name)
                gradient = self._averaged(rows.spread(gradient) if rows else gradient)
                if factor is not None:
                    gradient = gradient * ops.cast(factor, gradient.dtype)
                self._update(name, gradient, rows)

    def _update(self, name: str, gradient: Tensor, rows: Lookups | None) -> None:
        weight = variable(self.main, name, self.weights[name])
        master = weight if weight.dtype == gradient.dtype else self.slot(state.MASTER, name)
        storages = {kind: self.slot(kind, name) for kind in self.optimizer._slots()}
        old = {x: rows.take(x) if rows else x for x in (master, *storages.values())}
        write = rows.put if rows else ops.assign
        numbers: Numbers = self.numbers[master.dtype]
        read = self.main.constant(True)
        if rows:
            numbers, read = self.optimizer._for_tables(numbers), rows.read or read
        elif self.optimizer._is_lazy() and name in self.tables:
            # A sum over steps or ranks no longer says which rows were read, but by its zeros.
            others = [axis for axis in range(gradient.rank) if axis != self.tables[name]]
            largest = ops.reduce_max(abs(gradient), others, keepdims=True)
            numbers, read = self.optimizer._for_tables(numbers), largest > 0
        slots, usual = {kind: old[storage] for kind, storage in storages.items()}, read
        if self.optimizer.maximize:
            gradient = -gradient
        if self.optimizer._normalizes:
            # Its step is the same for any huge gradient. One whose square overflows stays out of
            # the running averages, which it would swamp for good.
            root = math.sqrt(largest_finite(gradient.dtype)) / 2
            modest = abs(gradient) < root
            usual, gradient = usual & modest, ops.where(modest, gradient, ops.sign(gradient) * root)
        # A bias may hold minus infinity as a mask. That stays, with no part in a decay or a norm.
        finite = is_finite(old[master])
        new = self.optimizer._update(ops.where(finite, old[master], 0), gradient, slots, numbers)
        for kind, storage in storages.items():
            write(storage, ops.where(usual & is_finite(slots[kind]), slots[kind], old[storage]))
        new = ops.where(read & finite & _fits(new, weight.dtype), new, old[master])
        write(master, new)
        if master is not weight:
            write(weight, ops.cast(new, weight.dtype))

    def _averaged(self, total: Tensor) -> Tensor:
        return total * self.numbers[total.dtype]["mean"] if self.averages else total

    def _clip_factor(self, gradients: Gradients) -> Tensor:
        # In float64 the squares of finite float32 gradients cannot overflow.
        wide = [ops.cast(x, FLOAT64) for x in gradients.values()]
        squares = [ops.reduce_sum(x * x) for x in wide]
        norm = self._averaged(ops.sqrt(sum(squares[1:], squares[0])))
        message = "the gradient's norm is not finite, so this step changed nothing"
        norm = ops.require(norm, is_finite(norm), message)
        return ops.minimum(self.numbers[FLOAT64]["clip_norm"] / (norm + 1e-6), 1)


def _fits(tensor: Tensor, dtype: DType) -> Tensor:
    return ops.less_equal(abs(tensor), largest_finite(dtype))
