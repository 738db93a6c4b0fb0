"""What follows a step's gradients: their checks, sums and clipping, and the optimizer's update.

A step is all or nothing. The planner writes no variable before the last check has passed, so the
gradients are checked as they are made and wait in the arena; only then do the updates run, in
place. Those cannot fail: where their arithmetic overflows, an element keeps the value that it had.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from benday import ops
from benday.autodiff.sums import Gradient
from benday.errors import InputError
from benday.ir.graph import Ir, Tensor
from benday.ir.types import FLOAT64, DType, TensorType, compute_dtype, largest_finite
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.views import after
from benday.training import state
from benday.training.gradients import (
    accumulated,
    clipped,
    finite_part,
    is_finite,
    joint_norm,
    required_finite,
)
from benday.training.graphs import NUMBERS, counter, rounding_key, variable
from benday.training.optimizers import Numbers, Optimizer
from benday.training.rounding import rounded_at_random
from benday.training.tables import Lookups, by_rows

_NOT_FINITE = (
    "is not finite (NaN or infinite), so this step changed nothing; check the feeds for such "
    "values, and the model for a place with no finite slope, such as a square root at 0"
)

Gradients: TypeAlias = Mapping[str, Tensor]


class OwnNumbers(NamedTuple):
    """The scalars of a step that come before the optimizer's."""

    share: float
    """The factor on this rank's loss."""
    total: float
    """The divisor of the mean of the pending gradients, with this step's."""
    mean: float
    """The factor on their sum."""
    clip_norm: float


def is_overflow(error: Exception) -> bool:
    """Whether a step was refused for a gradient that a smaller loss scale might keep finite."""
    return isinstance(error, InputError) and _NOT_FINITE in error.message


@dataclass
class Updater:
    """Adds its ops to the main graph of `ir`."""

    ir: Ir
    weights: Mapping[str, TensorType]
    tables: Mapping[str, int]
    """The weights whose rows are only looked up."""
    optimizer: Optimizer
    groups: Mapping[str, int]
    """For each weight, which of the optimizer's members has its settings."""
    clips: bool
    averages: bool
    """Whether the gradients are sums over several steps."""
    at_once: bool
    """Whether the gradients go straight to the update, with no sum over steps or ranks."""
    rounds_at_random: bool
    """Whether small floats are updated so, and have no float32 copy."""
    skips_idle: bool
    """Whether a weight rests if its gradient is all zero, as the loss may not depend on it."""

    def __post_init__(self) -> None:
        self.main = self.ir.main
        self._members = [member for member, _ in self.optimizer._members()]
        self._streams = {name: at for at, name in enumerate(self.weights)}
        names = [OwnNumbers._fields, *(member._numbers(0, 1) for member in self._members)]
        vector = self.main.input(NUMBERS, FLOAT64, (sum(map(len, names)),))
        self._own: dict[DType, Numbers] = {}
        self._given: dict[DType, Sequence[Numbers]] = {}
        dtypes = {compute_dtype(type.dtype) for type in self.weights.values()}
        for dtype in sorted(dtypes | {FLOAT64}, key=str):
            cast, position = ops.cast(vector, dtype), itertools.count()
            self._own[dtype], *self._given[dtype] = (
                {name: ops.reshape(ops.narrow(cast, 0, next(position), 1), ()) for name in each}
                for each in names
            )

    def _settings(self, name: str) -> tuple[Optimizer, Numbers]:
        group, dtype = self.groups[name], compute_dtype(self.weights[name].dtype)
        return self._members[group], self._given[dtype][group]

    def share(self, loss: Tensor) -> Tensor:
        return ops.cast(self._own[FLOAT64]["share"], loss.dtype)

    def slot(self, kind: str, name: str) -> Tensor:
        return variable(self.main, state.slot(kind, name), state.wide(self.weights[name]))

    def as_rows(self, gradient: Gradient) -> tuple[Tensor, Lookups] | None:
        """The gradient by the rows that were read, if the update needs no others."""
        optimizer, _ = self._settings(gradient.like.name)
        if not (self.at_once and optimizer._skips_rows()):
            return None
        return by_rows(gradient, always=optimizer._is_lazy())

    def with_pending(self, gradients: Gradients) -> Gradients:
        begun = counter(self.main, state.PHASE) > 0
        return {
            name: accumulated(ops.where(begun, self.slot(state.PENDING, name), 0), gradient)
            for name, gradient in gradients.items()
        }

    def checked(self, gradients: Gradients) -> Gradients:
        """The same gradients. A step that uses them fails unless they are fit for an update.

        Pending sums pass the same checks, so that a batch cannot spoil the steps after it.
        """
        return {name: self._checked(name, gradient) for name, gradient in gradients.items()}

    def _checked(self, name: str, gradient: Tensor) -> Tensor:
        checked = required_finite(
            gradient,
            f"the gradient of {name!r} {_NOT_FINITE}",
        )
        if self.clips or self.optimizer._normalizes:
            return checked
        (_, numbers), dtype = self._settings(name), self.weights[name].dtype
        return ops.require(
            checked,
            _fits(gradient * self._averaged(numbers["lr"]), dtype),
            f"the update of {name!r} is beyond the range of {dtype}, so this step changed "
            "nothing; lower the learning rate, or set clip_norm",
        )

    def check_statistics(self, names: Sequence[str]) -> None:
        for name in (name for name in names if name in self.main.updates):
            self.main.updates[name] = required_finite(
                self.main.updates[name],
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
        if not updated:
            total = self._own[FLOAT64]["total"]
            ops.assign(variable(self.main, state.PENDING_WEIGHT, total.type), total)
        elif any(self._settings(name)[0]._slots() for name in self.weights):
            stateful = counter(self.main, state.STATEFUL_UPDATES)
            ops.assign(stateful, stateful + 1)

    def update(self, gradients: Gradients, lookups: Mapping[str, Lookups | None]) -> None:
        # Fused into the kernel that checks its gradient, an update could not be in place.
        numbers = self.main[NUMBERS]
        gradients = {name: after(x, numbers) for name, x in self.checked(gradients).items()}
        norm = self._norm(gradients) if self.clips and gradients else None
        for name, gradient in gradients.items():
            with self.ir.origin(f"update of {name}"):
                rows = lookups.get(name)
                gradient = self._averaged(rows.spread(gradient) if rows else gradient)
                if norm is not None:
                    gradient = clipped(gradient, norm, self._own[FLOAT64]["clip_norm"])
                self._update(name, gradient, rows)

    def _update(self, name: str, gradient: Tensor, rows: Lookups | None) -> None:
        weight = variable(self.main, name, self.weights[name])
        (optimizer, numbers), is_small = self._settings(name), weight.dtype != gradient.dtype
        master = self.slot(state.MASTER, name) if is_small and not self.rounds_at_random else weight
        storages = {kind: self.slot(kind, name) for kind in optimizer._slots()}
        old = {x: rows.take(x) if rows else x for x in (master, *storages.values())}
        write = rows.put if rows else ops.assign
        before = to_compute_type(old[master])
        read = self.main.constant(True)
        if rows:
            numbers, read = optimizer._for_tables(numbers), rows.read or read
        elif optimizer._is_lazy() and name in self.tables:
            # A sum over steps or ranks no longer says which rows were read, but by its zeros.
            others = [axis for axis in range(gradient.rank) if axis != self.tables[name]]
            largest = ops.reduce_max(abs(gradient), others, keepdims=True)
            numbers, read = optimizer._for_tables(numbers), largest > 0
        if self.skips_idle:
            read = read & (ops.reduce_max(abs(gradient), keepdims=True) > 0)
        slots, usual = {kind: old[storage] for kind, storage in storages.items()}, read
        if optimizer.maximize:
            gradient = -gradient
        if optimizer._normalizes:
            # Its step is the same for any huge gradient. One whose square overflows stays out of
            # the running averages, which it would swamp for good.
            root = math.sqrt(largest_finite(gradient.dtype)) / 2
            modest = abs(gradient) < root
            usual, gradient = usual & modest, ops.where(modest, gradient, ops.sign(gradient) * root)
        new = optimizer._update(finite_part(before), gradient, slots, numbers)
        for kind, storage in storages.items():
            write(storage, ops.where(usual & is_finite(slots[kind]), slots[kind], old[storage]))
        changes = read & is_finite(before) & _fits(new, weight.dtype)
        if is_small and self.rounds_at_random:
            new = rounded_at_random(new, weight.dtype, rounding_key(self.main), self._streams[name])
        new = ops.where(changes, new, before)
        write(master, converted(new, master.dtype))
        if master is not weight:
            write(weight, ops.cast(new, weight.dtype))

    def _averaged(self, total: Tensor) -> Tensor:
        return total * self._own[total.dtype]["mean"] if self.averages else total

    def _norm(self, gradients: Gradients) -> Tensor:
        """With the margin of PyTorch's `clip_grad_norm_`."""
        norm = self._averaged(joint_norm(gradients.values()))
        message = "the gradient's norm is not finite, so this step changed nothing"
        return required_finite(norm, message) + 1e-6


def _fits(tensor: Tensor, dtype: DType) -> Tensor:
    return ops.less_equal(abs(tensor), largest_finite(dtype))
