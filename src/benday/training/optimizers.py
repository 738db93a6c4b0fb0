"""Optimizers, with the formulas and defaults of `torch.optim`.

An optimizer is a record of settings. Python turns those into a few numbers for each update, which
the compiled program takes as an input, so changing one needs no new compilation.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Tensor
from benday.training import schedules
from benday.training.arguments import number
from benday.training.updates.gradients import Summed, alone, trust_ratio

Numbers: TypeAlias = Mapping[str, Tensor]
State: TypeAlias = dict[str, Tensor]

_SWITCHES = ("nesterov", "amsgrad", "centered", "maximize", "lazy")


@dataclass
class Optimizer(abc.ABC):
    lr: schedules.Rate = 1e-3
    """A number, or a function of the number of updates made so far."""
    _: KW_ONLY
    maximize: bool = False
    groups: dict[str, dict[str, Any]] | None = None
    """Other settings, and `lr_scale`, for the weights that a pattern is the first to match."""

    _normalizes: ClassVar[bool] = True
    """Whether it divides by the gradient's magnitude, so that the rate bounds its steps."""
    _takes_norms: ClassVar[bool] = False
    """Whether `_update_part` completes a sum over the ranks, once."""

    def __post_init__(self) -> None:
        self._members()

    def __setattr__(self, name: str, value: Any) -> None:
        kind, settings = type(self).__name__, [field.name for field in fields(self)]
        if name not in settings:
            raise InputError(f"{kind} has no setting {name!r}", f"it has {', '.join(settings)}")
        if name in _SWITCHES:
            value = bool(value)
        elif name == "groups":
            value = _copied_groups(value)
        elif name == "betas":
            if not (isinstance(value, tuple | list) and len(value) == 2):
                raise InputError(f"betas of {kind} must be two numbers, not {value!r}")
            value = tuple(number(f"each of the betas of {kind}", beta, 1) for beta in value)
        elif not (name == "lr" and callable(value)):
            value = number(f"{name} of {kind}", value)
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), groups=_copied_groups(self.groups))
        return other

    def _members(self) -> list[tuple[Optimizer, float]]:
        """The settings and the rate's factor for weights of no group, and then for each group.

        Users may change a group in place, so it is checked each time.
        """
        members: list[tuple[Optimizer, float]] = [(self, 1.0)]
        for pattern, settings in (self.groups or {}).items():
            member = copy.copy(self)
            try:
                scale = number("lr_scale", settings.get("lr_scale", 1))
                for name, value in settings.items():
                    if name == "groups":
                        raise InputError(
                            "it cannot have groups of its own", "list them all at once"
                        )
                    if name != "lr_scale":
                        setattr(member, name, value)
            except InputError as error:
                raise InputError(f"in the group {pattern!r}: {error.message}", error.hint) from None
            members.append((member, scale))
        return members

    def _scalars(self, updates: int, stateful_updates: int) -> list[float]:
        """The numbers of all members, for the update that follows so many."""
        rates = [schedules.value_of(member.lr, updates) for member, _ in self._members()]
        return self._scalars_at(rates, stateful_updates)

    def _scalars_at(self, rates: Sequence[Any], stateful_updates: Any) -> list[Any]:
        """With a rate for each member. For an exported step, these are float64 tensors."""
        return [
            value
            for (member, scale), rate in zip(self._members(), rates, strict=True)
            for value in member._numbers(rate * scale, stateful_updates + 1).values()
        ]

    def _stored(self) -> dict[str, Any]:
        """The settings as plain data."""
        groups = {
            pattern: {
                name: scale if name == "lr_scale" else schedules.stored(getattr(member, name))
                for name in given
            }
            for (pattern, given), (member, scale) in zip(
                (self.groups or {}).items(), self._members()[1:], strict=True
            )
        }
        return {**vars(self), "lr": schedules.stored(self.lr), "groups": groups or None}

    def _restored(self, stored: Mapping[str, Any]) -> Self:
        """A copy with these settings. The functions that they lack are this one's."""

        def with_rate(settings: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
            return {x: schedules.restored(value, present.get(x)) for x, value in settings.items()}

        settings = with_rate({x: stored[x] for x in stored if x != "groups"}, vars(self))
        if "groups" in stored:
            own, groups = self.groups or {}, stored["groups"]
            settings["groups"] = groups and {
                x: with_rate(groups[x], own.get(x, {})) for x in groups
            }
        return replace(self, **settings)

    def _slots(self) -> dict[str, float]:
        """The state that each weight has, with its first value."""
        return {}

    def _is_lazy(self) -> bool:
        """Whether it leaves a table's unread rows alone, though its formula would change them."""
        return False

    def _skips_rows(self) -> bool:
        """Whether a table's rows, and their state, stay as they are unless a batch reads them."""
        return self._is_lazy()

    def _for_tables(self, given: Numbers) -> Numbers:
        """The scalars for such a table."""
        return given

    def _form(self) -> tuple[Any, ...]:
        """Everything that the update's ops depend on."""
        forms = (
            (*x._slots(), *(getattr(x, name, False) for name in _SWITCHES), x._skips_rows())
            for x, _ in self._members()
        )
        return (type(self).__name__, *(self.groups or ()), *forms)

    @abc.abstractmethod
    def _numbers(self, rate: float, update: int) -> dict[str, float]:
        """The scalars for an update, counted from 1 since the optimizer has had a state.

        Use arithmetic operators alone: `export` gives tensors.
        """

    @abc.abstractmethod
    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        """The new weight. The entries of `state` are replaced by their new values."""

    def _update_part(
        self, weight: Tensor, gradient: Tensor, state: State, given: Numbers, summed: Summed
    ) -> Tensor:
        """As `_update`, where other ranks may have the rest of the weight."""
        return self._update(weight, gradient, state, given)


def _copied_groups(groups: Any) -> dict[str, dict[str, Any]] | None:
    if groups is None:
        return None
    if not isinstance(groups, Mapping) or not all(
        isinstance(pattern, str) and isinstance(settings, Mapping)
        for pattern, settings in groups.items()
    ):
        raise InputError(
            f"groups cannot be {groups!r:.80}", 'give a dict such as {"*bias": {"weight_decay": 0}}'
        )
    return {pattern: dict(settings) for pattern, settings in groups.items()}


def _averaged(state: State, slot: str, value: Tensor, share: Tensor) -> Tensor:
    """A moving average, in the form that needs no second rounded constant."""
    state[slot] = state[slot] + (value - state[slot]) * share
    return state[slot]


@dataclass
class SGD(Optimizer):
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    dampening: float = 0.0

    _normalizes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum and no dampening", "set momentum=0.9")

    def _slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0} if self.momentum else {}

    def _skips_rows(self) -> bool:
        return not (self.momentum or self.weight_decay)

    def _numbers(self, rate: float, update: int) -> dict[str, float]:
        # The first velocity is the gradient. Only for that update is this power 1.
        later = 1 - 0.0 ** (update - 1)
        kept, fresh = self.momentum * later, 1 - self.dampening * later
        return {
            "lr": rate,
            "decay": self.weight_decay,
            "momentum": self.momentum,
            "kept": kept,
            "fresh": fresh,
        }

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        direction = gradient + weight * given["decay"]
        if self.momentum:
            velocity = state["momentum_buffer"] * given["kept"] + direction * given["fresh"]
            state["momentum_buffer"] = velocity
            direction = direction + velocity * given["momentum"] if self.nesterov else velocity
        return weight - direction * given["lr"]


@dataclass
class _Moments(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _slots(self) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}

    def _numbers(self, rate: float, update: int) -> dict[str, float]:
        first, second = self.betas
        # Both bias corrections move into one factor and eps, which saves work for each element.
        root = (1 - second**update) ** 0.5
        correction = root / (1 - first**update)
        return {
            "lr": rate,
            "first": 1 - first,
            "second": 1 - second,
            "eps": self.eps * root,
            "plain eps": self.eps,
            "correction": correction,
            "step": rate * correction,
            "decay": self.weight_decay,
            "shrink": 1 - rate * self.weight_decay,
        }

    def _direction(self, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        mean = _averaged(state, "exp_avg", gradient, given["first"])
        square = _averaged(state, "exp_avg_sq", gradient * gradient, given["second"])
        if "max_exp_avg_sq" in state:
            square = state["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], square)
        return mean / (ops.sqrt(square) + given["eps"])


@dataclass
class Adam(_Moments):
    amsgrad: bool = False
    _: KW_ONLY
    lazy: bool = False
    """A table that is only looked up changes in the rows that a batch read."""

    def _slots(self) -> dict[str, float]:
        return super()._slots() | ({"max_exp_avg_sq": 0} if self.amsgrad else {})

    def _is_lazy(self) -> bool:
        return self.lazy

    def _for_tables(self, given: Numbers) -> Numbers:
        # SparseAdam adds eps before the bias correction, and Adam after it.
        return {**given, "eps": given["plain eps"]}

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        decayed = gradient + weight * given["decay"]
        return weight - self._direction(decayed, state, given) * given["step"]


@dataclass
class AdamW(Adam):
    """Adam, with the decay applied to the weight itself."""

    weight_decay: float = 1e-2

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        return weight * given["shrink"] - self._direction(gradient, state, given) * given["step"]


@dataclass
class Lamb(_Moments):
    """AdamW's direction, scaled for each weight to `lr` times that weight's norm."""

    eps: float = 1e-6

    _takes_norms: ClassVar[bool] = True

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        return self._update_part(weight, gradient, state, given, alone)

    def _update_part(
        self, weight: Tensor, gradient: Tensor, state: State, given: Numbers, summed: Summed
    ) -> Tensor:
        direction = self._direction(gradient, state, given) * given["correction"]
        direction = direction + weight * given["decay"]
        return weight - direction * (trust_ratio(weight, direction, summed=summed) * given["lr"])


@dataclass
class RMSprop(Optimizer):
    lr: schedules.Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def _slots(self) -> dict[str, float]:
        used = {"square_avg": True, "momentum_buffer": self.momentum, "grad_avg": self.centered}
        return {slot: 0 for slot, wanted in used.items() if wanted}

    def _numbers(self, rate: float, update: int) -> dict[str, float]:
        shared = {"lr": rate, "eps": self.eps, "decay": self.weight_decay}
        return {**shared, "share": 1 - self.alpha, "momentum": self.momentum}

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        gradient = gradient + weight * given["decay"]
        spread = _averaged(state, "square_avg", gradient * gradient, given["share"])
        if self.centered:
            mean = _averaged(state, "grad_avg", gradient, given["share"])
            # Rounding can take the variance of a steady gradient below zero.
            spread = ops.relu(spread - mean * mean)
        direction = gradient / (ops.sqrt(spread) + given["eps"])
        if self.momentum:
            direction = state["momentum_buffer"] * given["momentum"] + direction
            state["momentum_buffer"] = direction
        return weight - direction * given["lr"]


@dataclass
class Adagrad(Optimizer):
    lr: schedules.Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _skips_rows(self) -> bool:
        return not self.weight_decay

    def _numbers(self, rate: float, update: int) -> dict[str, float]:
        decayed = rate / (1 + (update - 1) * self.lr_decay)
        return {"lr": decayed, "eps": self.eps, "decay": self.weight_decay}

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        gradient = gradient + weight * given["decay"]
        state["sum"] = state["sum"] + gradient * gradient
        return weight - gradient / (ops.sqrt(state["sum"]) + given["eps"]) * given["lr"]
