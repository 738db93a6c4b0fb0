"""What follows a step's gradients: their checks, sums and clipping, and the optimizer's update.

A step is all or nothing. The planner writes no variable before the last check has passed, so the
gradients are checked as they are made and wait in the arena; only then do the updates run, in
place. Those cannot fail: where their arithmetic overflows, an element keeps the value that it had.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from benday import ops
from benday.autodiff.sums import Gradient
from benday.errors import InputError
from benday.ir.graph import Ir, Tensor
from benday.ir.types import FLOAT64, DType, TensorType, compute_dtype, largest_finite
from benday.onnx_io.importer.importer import mixed
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.views import after
from benday.training import state
from benday.training.graphs import NUMBERS, counter, rounding_key, variable
from benday.training.optimizers import Numbers, Optimizer
from benday.training.parallel.shares import ShareOps
from benday.training.updates.gradients import (
    Summed,
    accumulated,
    alone,
    clipped,
    faults,
    finite_part,
    is_finite,
    joint_norm,
    required_finite,
)
from benday.training.updates.numbers import OwnNumbers
from benday.training.updates.rounding import rounded_at_random
from benday.training.updates.tables import Lookups, by_rows

_NOT_FINITE = (
    "is not finite (NaN or infinite), so this step changed nothing; check the feeds for such "
    "values, and the model for a place with no finite slope, such as a square root at 0"
)

Gradients: TypeAlias = Mapping[str, Tensor]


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
    across: ShareOps | None
    """If only this rank's share of each weight is updated."""

    def __post_init__(self) -> None:
        self.main = self.ir.main
        self._summed = self.across.summed if self.across else alone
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
        type = state.wide(self.weights[name])
        type = self.across.shares.type(type) if self.across else type
        return variable(self.main, state.slot(kind, name), type)

    def summed(self, kind: str, name: str) -> Tensor:
        """The staged or pending gradient that an update takes."""
        return self._part(state.slot(kind, name), state.wide(self.weights[name]))

    def _part(self, name: str, whole: TensorType) -> Tensor:
        """What the update sees of a variable that every rank has whole."""
        if self.across is None:
            return variable(self.main, name, whole)
        return variable(self.main, state.slot(state.SHARE, name), self.across.shares.type(whole))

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
        for condition, message in self._demands(name, gradient):
            gradient = ops.require(gradient, condition, message)
        return gradient

    def _checked_on_all(self, x: Tensor, gradients: Gradients) -> Tensor:
        """`x`. A step that uses it fails on every rank, unless the shares of all are fit."""
        demands = [each for item in gradients.items() for each in self._demands(*item)]
        counts = ops.concat([ops.reshape(faults([condition]), [1]) for condition, _ in demands])
        # A kernel may report any of its checks that fail, so only the first fault is left to fail.
        positions, none = ops.iota(self.main, len(demands)), len(demands)
        first = ops.reduce_min(ops.where(self._summed(counts) > 0, positions, none))
        x = ops.where(first < none, 0, x)
        for position, (_, message) in enumerate(demands):
            x = ops.require(x, ~ops.equal(first, position), message)
        return x

    def _demands(self, name: str, gradient: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield is_finite(gradient), f"the gradient of {name!r} {_NOT_FINITE}"
        if not (self.clips or self.optimizer._normalizes):
            (_, numbers), dtype = self._settings(name), self.weights[name].dtype
            yield (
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
        if self.across is None:
            # Fused into the kernel that checks its gradient, an update could not be in place.
            numbers = self.main[NUMBERS]
            gradients = {name: after(x, numbers) for name, x in self.checked(gradients).items()}
        elif gradients and not self.clips:
            updates = counter(self.main, state.UPDATES)
            ops.assign(updates, self._checked_on_all(updates, gradients))
        norm = self._norm(gradients) if self.clips and gradients else None
        spans = self.across and self.optimizer._takes_norms and gradients
        totals = self._norms_of_shares(gradients, norm) if spans else {}
        for name, gradient in gradients.items():
            with self.ir.origin(f"update of {name}"):
                rows, total = lookups.get(name), totals.get(name)
                summed = alone if total is None else functools.partial(_instead, total)
                gradient = self._scaled(rows.spread(gradient) if rows else gradient, norm)
                self._update(name, gradient, rows, summed)

    def _scaled(self, gradient: Tensor, norm: Tensor | None) -> Tensor:
        mean = self._averaged(gradient)
        return mean if norm is None else clipped(mean, norm, self._own[FLOAT64]["clip_norm"])

    def _norms_of_shares(self, gradients: Gradients, norm: Tensor | None) -> dict[str, Tensor]:
        """The sums that each weight's update will ask for, from a rehearsal and one exchange."""
        terms: list[Tensor] = []

        def note(term: Tensor) -> Tensor:
            terms.append(term)
            return term

        for name, gradient in gradients.items():
            self._update(
                name, self._scaled(self._apart(gradient), norm), None, note, rehearses=True
            )
        joined = self._summed(ops.concat([ops.cast(term, FLOAT64) for term in terms]))
        totals = ops.split(joined, [term.size for term in terms])
        return {name: ops.cast(x, like.dtype) for name, x, like in zip(gradients, totals, terms)}

    def _apart(self, x: Tensor) -> Tensor:
        """Whatever a rehearsal had in common with the update would be stored until that."""
        return after(x, self.main[NUMBERS])

    def _update(
        self,
        name: str,
        gradient: Tensor,
        rows: Lookups | None,
        summed: Summed,
        rehearses: bool = False,
    ) -> None:
        weight = self._part(name, self.weights[name])
        (optimizer, numbers), is_small = self._settings(name), weight.dtype != gradient.dtype
        master = self.slot(state.MASTER, name) if is_small and not self.rounds_at_random else weight
        storages = {kind: self.slot(kind, name) for kind in optimizer._slots()}
        old = {x: rows.take(x) if rows else x for x in (master, *storages.values())}
        old = {x: self._apart(x) for x in old} if rehearses else old
        write = rows.put if rows else ops.assign
        before = to_compute_type(old[master])
        read = self.main.constant(True)
        if rows:
            numbers, read = optimizer._for_tables(numbers), rows.read or read
        elif optimizer._is_lazy() and name in self.tables:
            # A sum over steps or ranks no longer says which rows were read, but by its zeros.
            numbers = optimizer._for_tables(numbers)
            read = self._is_nonzero(name, gradient, self.tables[name])
        if self.skips_idle:
            read = read & self._is_nonzero(name, gradient)
        slots, usual = {kind: old[storage] for kind, storage in storages.items()}, read
        if optimizer.maximize:
            gradient = -gradient
        if optimizer._normalizes:
            # Its step is the same for any huge gradient. One whose square overflows stays out of
            # the running averages, which it would swamp for good.
            root = math.sqrt(largest_finite(gradient.dtype)) / 2
            modest = abs(gradient) < root
            usual, gradient = usual & modest, ops.where(modest, gradient, ops.sign(gradient) * root)
        new = optimizer._update_part(finite_part(before), gradient, slots, numbers, summed)
        if rehearses:
            return
        for kind, storage in storages.items():
            write(storage, ops.where(usual & is_finite(slots[kind]), slots[kind], old[storage]))
        changes = read & is_finite(before) & _fits(new, weight.dtype)
        if is_small and self.rounds_at_random:
            key = rounding_key(self.main)
            key = mixed(key, str(self.across.shares.rank)) if self.across else key
            new = rounded_at_random(new, weight.dtype, key, self._streams[name])
        new = ops.where(changes, new, before)
        write(master, converted(new, master.dtype))
        if master is not weight:
            write(weight, ops.cast(new, weight.dtype))

    def _is_nonzero(self, name: str, gradient: Tensor, kept: int | None = None) -> Tensor:
        """Whether any element is: of the whole gradient, or of each slice along the axis `kept`."""
        whole = self.weights[name]
        axes = [axis for axis in range(len(whole.shape)) if axis != kept]
        if self.across is None:
            return ops.reduce_max(abs(gradient), axes, keepdims=True) > 0
        if kept is None:
            return self._summed(ops.reduce_max(abs(gradient))) > 0
        return self.across.anywhere(abs(gradient) > 0, whole, axes)

    def _averaged(self, total: Tensor) -> Tensor:
        return total * self._own[total.dtype]["mean"] if self.averages else total

    def _norm(self, gradients: Gradients) -> Tensor:
        """With the margin of PyTorch's `clip_grad_norm_`."""
        norm = self._averaged(joint_norm(gradients.values(), self._summed))
        norm = self._checked_on_all(norm, gradients) if self.across else norm
        message = "the gradient's norm is not finite, so this step changed nothing"
        return required_finite(norm, message) + 1e-6


def _instead(total: Tensor, term: Tensor) -> Tensor:
    return total


def _fits(tensor: Tensor, dtype: DType) -> Tensor:
    return ops.less_equal(abs(tensor), largest_finite(dtype))
