"""Optimizers, with the formulas and defaults of `torch.optim`.

An optimizer is a record of settings. Python turns those into a few numbers for each update, which
the compiled program takes as an input, so changing one needs no new compilation.
"""

from __future__ import annotations

import abc
import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, TypeAlias

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Tensor

Numbers: TypeAlias = Mapping[str, Tensor]
State: TypeAlias = dict[str, Tensor]

_SWITCHES = ("nesterov", "amsgrad", "centered", "maximize", "lazy")


@dataclass
class Optimizer(abc.ABC):
    lr: float = 1e-3
    _: KW_ONLY
    maximize: bool = False

    _normalizes: ClassVar[bool] = True
    """Whether it divides by the gradient's magnitude, so that the rate bounds its steps."""

    def __setattr__(self, name: str, value: Any) -> None:
        kind, settings = type(self).__name__, [field.name for field in fields(self)]
        if name not in settings:
            raise InputError(f"{kind} has no setting {name!r}", f"it has {', '.join(settings)}")
        if name in _SWITCHES:
            value = bool(value)
        elif name == "betas":
            if not (isinstance(value, tuple | list) and len(value) == 2):
                raise InputError(f"betas of {kind} must be two numbers, not {value!r}")
            value = tuple(_number(f"each of the betas of {kind}", beta, 1) for beta in value)
        else:
            value = _number(f"{name} of {kind}", value, math.inf)
        super().__setattr__(name, value)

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
        switches = (getattr(self, name, False) for name in _SWITCHES)
        return (type(self).__name__, *self._slots(), *switches, self._skips_rows())

    @abc.abstractmethod
    def _numbers(self, update: int) -> dict[str, float]:
        """The scalars for an update, counted from 1 since the optimizer has had a state."""

    @abc.abstractmethod
    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        """The new weight. The entries of `state` are replaced by their new values."""


def _number(what: str, value: Any, beyond: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < beyond):
        limit = "" if beyond == math.inf else f" and below {beyond}"
        raise InputError(f"{what} must be a finite number of at least 0{limit}, not {value!r}")
    return float(value)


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
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum and no dampening", "set momentum=0.9")

    def _slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0} if self.momentum else {}

    def _skips_rows(self) -> bool:
        return not (self.momentum or self.weight_decay)

    def _numbers(self, update: int) -> dict[str, float]:
        kept, fresh = (0, 1) if update == 1 else (self.momentum, 1 - self.dampening)
        return {
            "lr": self.lr,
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

    def _numbers(self, update: int) -> dict[str, float]:
        first, second = self.betas
        # Both bias corrections move into one factor and eps, which saves work for each element.
        root = math.sqrt(1 - second**update)
        correction = root / (1 - first**update)
        return {
            "lr": self.lr,
            "first": 1 - first,
            "second": 1 - second,
            "eps": self.eps * root,
            "plain eps": self.eps,
            "correction": correction,
            "step": self.lr * correction,
            "decay": self.weight_decay,
            "shrink": 1 - self.lr * self.weight_decay,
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

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        direction = self._direction(gradient, state, given) * given["correction"]
        direction = direction + weight * given["decay"]
        own, other = (ops.sqrt(ops.reduce_sum(x * x, keepdims=True)) for x in (weight, direction))
        ratio = own / other
        trust = ops.where((ratio > 0) & (ratio < math.inf), ratio, 1)
        return weight - direction * (trust * given["lr"])


@dataclass
class RMSprop(Optimizer):
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def _slots(self) -> dict[str, float]:
        used = {"square_avg": True, "momentum_buffer": self.momentum, "grad_avg": self.centered}
        return {slot: 0 for slot, wanted in used.items() if wanted}

    def _numbers(self, update: int) -> dict[str, float]:
        shared = {"lr": self.lr, "eps": self.eps, "decay": self.weight_decay}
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
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _skips_rows(self) -> bool:
        return not self.weight_decay

    def _numbers(self, update: int) -> dict[str, float]:
        rate = self.lr / (1 + (update - 1) * self.lr_decay)
        return {"lr": rate, "eps": self.eps, "decay": self.weight_decay}

    def _update(self, weight: Tensor, gradient: Tensor, state: State, given: Numbers) -> Tensor:
        gradient = gradient + weight * given["decay"]
        state["sum"] = state["sum"] + gradient * gradient
        return weight - gradient / (ops.sqrt(state["sum"]) + given["eps"]) * given["lr"]
