"""The settings of the optimisers. `popart.updates.formulas` holds their formulas."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from popart.enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart.errors import popart_exception

Given = Mapping[str, Any]

_POSITIVE = ("eps", "velocityScaling", "lossScaling")
_WITHOUT_PREFIX = ("lossScaling", "nesterov")


class OptimizerValue(NamedTuple):
    value: float = 0.0
    constant: bool = True

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.constant


@dataclass
class ClipNormSettings:
    """Scales a group down to a joint norm of `maxNorm`. Without ids, the group is all weights."""

    weightIds: Sequence[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        self.weightIds = None if self.weightIds is None else list(self.weightIds)

    @staticmethod
    def clipWeights(weightIds: Sequence[str], maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(None, maxNorm)


class _ValueMap(NamedTuple):
    optimizer: Optimizer
    key: str

    def getDefault(self) -> OptimizerValue:
        return self.optimizer._values[self.key]

    def get(self, weightId: str) -> OptimizerValue:
        return self.optimizer._of(weightId)[self.key]


def _getter(key: str) -> Callable[[Any], _ValueMap]:
    return lambda optimizer: _ValueMap(optimizer, key)


def _value_of(key: str, pair: Any) -> OptimizerValue:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(pair, tuple) and len(pair) == 2:
            return OptimizerValue(float(pair[0]), bool(pair[1]))
    raise popart_exception(f"{key} must be a tuple (value, isConst), not {pair!r}")


class Optimizer:
    _DEFAULTS: ClassVar[dict[str, float]]

    learningRates, weightDecays = _getter("learningRate"), _getter("weightDecay")

    def __init__(self, given: Given | None, clipping: Iterable[ClipNormSettings], **form: Any):
        keys = {
            key if key in _WITHOUT_PREFIX else f"default{key[0].upper()}{key[1:]}": key
            for key in self._DEFAULTS
        }
        defaults = {key: OptimizerValue(value) for key, value in self._DEFAULTS.items()}
        self._form = form
        """What shapes the program, and so cannot be changed in a session."""
        self._values = self._merged(defaults, given or {}, keys)
        self._specifics: dict[str, dict[str, OptimizerValue]] = {}
        self._clipping = list(clipping)
        if len(self._clipping) > 1 and any(each.weightIds is None for each in self._clipping):
            raise popart_exception("clipAllWeights must be the only group of clip_norm_settings")
        if any(not each.maxNorm > 0 for each in self._clipping):
            raise popart_exception("the maxNorm of clip_norm_settings must be above 0")

    def insertSpecific(self, weightId: str, values: Given) -> None:
        """Other values for one weight."""
        if weightId in self._specifics:
            raise popart_exception(f"weight {weightId!r} already has specific optimizer values")
        keys = {key: key for key in self._DEFAULTS if key != "lossScaling"}
        self._specifics[weightId] = self._merged(self._values, values, keys)

    def getLossScalingVal(self) -> float:
        return self._values["lossScaling"].value

    def lossScaling(self) -> OptimizerValue:
        return self._values["lossScaling"]

    def _of(self, weight: str | None) -> dict[str, OptimizerValue]:
        return self._specifics.get(weight or "", self._values)

    def _merged(
        self, base: Mapping[str, OptimizerValue], given: Given, keys: Mapping[str, str]
    ) -> dict[str, OptimizerValue]:
        values = dict(base)
        for key, pair in given.items():
            if key not in keys:
                raise popart_exception(f"unknown optimizer value {key!r}; use {list(keys)}")
            values[keys[key]] = _value_of(key, pair)
        for key, (value, _) in values.items():
            if not (value > 0 if key in _POSITIVE else value >= 0):
                bound = "above" if key in _POSITIVE else "at least"
                raise popart_exception(f"{key} must be {bound} 0, not {value}")
        if values["learningRate"] == (0, True):
            raise popart_exception("a constant learningRate of 0 would never change a weight")
        if values.get("nesterov", (0,))[0] and values["dampening"].value:
            raise popart_exception("Nesterov momentum needs a dampening of 0")
        return values

    def _check_replacement(self, other: Optimizer) -> None:
        def refuse(what: str) -> popart_exception:
            return popart_exception(f"the new optimizer cannot replace the session's: {what}")

        if other._DEFAULTS is not self._DEFAULTS:
            raise refuse(f"{type(other).__name__} is no {type(self).__name__}")
        for name, value in self._form.items():
            if other._form[name] != value:
                raise refuse(f"its {name} differs")
        if other._clipping != self._clipping:
            raise refuse("its clip_norm_settings differ")
        if other._specifics.keys() != self._specifics.keys():
            raise refuse("other weights have specific values")
        for weight in (None, *self._specifics):
            for key, old in self._of(weight).items():
                new = other._of(weight)[key]
                if new.constant != old.constant or (old.constant and new != old):
                    raise refuse(f"{key} was {tuple(old)} and is {tuple(new)}")


class SGD(Optimizer):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
        "lossScaling": 1,
    }

    momentums, dampenings = _getter("momentum"), _getter("dampening")
    velocityScalings, nesterovs = _getter("velocityScaling"), _getter("nesterov")

    def __init__(
        self,
        pyd: Given | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
    ) -> None:
        super().__init__(
            pyd,
            clip_norm_settings,
            mode=accumulatorAndMomentum,
            accum_type=accumType,
            accl1_type=accl1Type,
        )


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0,
        loss_scaling: float = 1,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
        "lossScaling": 1,
    }

    beta1s, beta2s = _getter("beta1"), _getter("beta2")
    epss, maxWeightNorms = _getter("eps"), _getter("maxWeightNorm")

    def __init__(
        self,
        values: Given | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        super().__init__(
            values,
            clip_norm_settings,
            mode=AdamMode(mode),
            weight_decay_mode=WeightDecayMode(weight_decay_mode),
            accum_type=accum_type,
            accl1_type=accl1_type,
            accl2_type=accl2_type,
            scaled_optimizer_state=scaled_optimizer_state,
        )

    def _merged(
        self, base: Mapping[str, OptimizerValue], given: Given, keys: Mapping[str, str]
    ) -> dict[str, OptimizerValue]:
        values, mode = super()._merged(base, given, keys), self._form["mode"]
        for key in ("beta1",) if mode is AdamMode.AdaMax else ("beta1", "beta2"):
            if values[key].value == 1 and "NoBias" not in mode.name:
                raise popart_exception(f"{key} must be below 1, or its bias correction is infinite")
        return values


class Adaptive(Optimizer):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0,
        "alpha": 0.99,
        "momentum": 0,
        "eps": 1e-6,
        "lossScaling": 1,
    }

    alphas, momentums, epss = _getter("alpha"), _getter("momentum"), _getter("eps")

    def __init__(
        self,
        values: Given | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
    ) -> None:
        if rmsprop_tf_variant and "RMSProp" not in AdaptiveMode(mode).name:
            raise popart_exception("rmsprop_tf_variant needs the mode RMSProp or CenteredRMSProp")
        super().__init__(
            values,
            (),
            mode=AdaptiveMode(mode),
            weight_decay_mode=WeightDecayMode(weight_decay_mode),
            accum_type=accum_type,
            accl1_type=accl1_type,
            accl2_type=accl2_type,
            accl3_type=accl3_type,
            rmsprop_tf_variant=rmsprop_tf_variant,
        )
