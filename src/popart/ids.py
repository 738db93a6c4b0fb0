"""The ids of tensors that PopART derives from a model's."""

from __future__ import annotations

from collections.abc import Callable

GRADIENT, ACCUM, ACCL, STEP = "Gradient___", "Accum___", "Accl___", "Step___"
ACCL1, ACCL2, ACCL3 = "Accl1___", "Accl2___", "Accl3___"
UPDATED, RESTORED, STASHED, REMOTE = "UpdatedVar___", "Restored___", "Stashed___", "RemoteArg___"
LOSS_SCALING = "lossScaling_"
SCALED_RATE = "scaledLearningRate0___default___"
DECAY_FACTOR = "weightDecayScaleFactor0___default___"
STATE = (ACCUM, ACCL, ACCL1, ACCL2, ACCL3, STEP)
RESERVED = (GRADIENT, *STATE, UPDATED, RESTORED, STASHED, REMOTE)

HIDDEN = "popart___"
"""Starts the names of the tensors that this package adds for its own purposes."""


def _returning(prefix: str) -> Callable[[], str]:
    return lambda: prefix


reservedGradientPrefix = _returning(GRADIENT)
reservedAccumPrefix = _returning(ACCUM)
reservedAcclPrefix = _returning(ACCL)
reservedAccl1Prefix = _returning(ACCL1)
reservedAccl2Prefix = _returning(ACCL2)
reservedAccl3Prefix = _returning(ACCL3)
reservedStepPrefix = _returning(STEP)
reservedUpdatedVarPrefix = _returning(UPDATED)
reservedLossScalingPrefix = _returning(LOSS_SCALING)
reservedDefaultScaledLearningRate0Prefix = _returning(SCALED_RATE)
reservedDefaultWeightDecayScaleFactor0Prefix = _returning(DECAY_FACTOR)
reservedRestoredPrefix = _returning(RESTORED)
reservedStashedPrefix = _returning(STASHED)
reservedRemoteArgPrefix = _returning(REMOTE)


def reservedOptimizerStatePrefixes() -> list[str]:
    return [prefix for prefix in STATE if prefix != ACCUM]


def of_replica(name: str, replica: int, replicas: int) -> str:
    return name if replicas == 1 else f"{name}@{replica}"
