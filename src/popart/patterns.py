"""PopART's patterns, as switches for Benday's rewrites."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import benday
from popart.enums import PatternsLevel
from popart.errors import popart_exception

_GRADIENTS = (
    "Abs Atan2Arg0 Atan2Arg1 ConvFlipWeights Cos DivArg0 DivArg1 Exp Expm1 FmodArg0 Log Log1p "
    "MatMulLhs MatMulRhs MulArg PowArg0 PowArg1 Reciprocal Sin Sqrt SubtractArg1"
)
_OTHER_MANDATORY = (
    "AllReduceToIdentity ConvDataGrad ConvTranspose CoshOp LoopScanOut MatMulOp ScanToLoop "
    "RandomNormalLikeOpPattern RandomUniformLikeOpPattern ZerosLikeOpPattern"
)
_ADDED_BY_DEFAULT = (
    "InPlace PreUniRepl PostNRepl OpToIdentity SoftmaxGradDirect NlllWithSoftmaxGradDirect "
    "ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InitAccumulate "
    "LambSerialisedWeight NegativeOneScale PackedDataBlock PadSum RemoveUnnecessaryLossGradCast "
    "SplitGradOpToConcat SplitOp SumToAdd TransposeToIdentityOrReshapePattern UpsampleToResize"
)
_ADDED_BY_ALL = "LSTMOp Slice2SliceSubsample SplitGather TiedGather TiedGatherAccumulate"

_MANDATORY = {f"{name}GradOp" for name in _GRADIENTS.split()} | set(_OTHER_MANDATORY.split())
_DEFAULT = _MANDATORY | set(_ADDED_BY_DEFAULT.split())
_ALL = _DEFAULT | set(_ADDED_BY_ALL.split())
_KNOWN = _ALL | {"UpdateInplacePrioritiesForIpu"}
_LEVELS = dict(zip(PatternsLevel, (set(), _MANDATORY, _DEFAULT, _ALL)))

_REWRITES = {
    "remove_identity": ("PreUniRepl", "PostNRepl"),
    "idle_views": ("OpToIdentity",),
    "idle_reductions": ("OpToIdentity",),
    "neutral_operands": ("OpToIdentity",),
    "merge_casts": ("RemoveUnnecessaryLossGradCast",),
    "inline_calls": (),
}
"""The patterns that switch each rewrite on. Benday's other rewrites come with the default ones."""
_BRINGING_THE_REST = _DEFAULT - _MANDATORY - {"InPlace"} - set().union(*_REWRITES.values())


def _switch(name: str) -> Any:
    return property(
        lambda self: self.isPatternEnabled(name), lambda self, on: self.enablePattern(name, on)
    )


def _known(name: str) -> str:
    if name not in _KNOWN:
        raise popart_exception(f"unknown pattern {name!r}; the patterns are {sorted(_KNOWN)}")
    return name


class Patterns:
    """A level, or exactly the patterns that a list names."""

    InPlace = _switch("InPlace")
    PreUniRepl = _switch("PreUniRepl")
    PostNRepl = _switch("PostNRepl")
    OpToIdentity = _switch("OpToIdentity")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")

    __slots__ = ("_asserts", "_enabled")

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        *,
        patterns: Iterable[str] | None = None,
    ) -> None:
        given = level if patterns is None else patterns
        names = _LEVELS[given] if isinstance(given, PatternsLevel) else given
        self._enabled, self._asserts = set(map(_known, names)), True

    def enablePattern(self, name: str, on: bool) -> Self:
        if not on and self._asserts and name in _MANDATORY:
            raise popart_exception(
                f"pattern {name!r} is mandatory; call enableRuntimeAsserts(False) to disable it"
            )
        (self._enabled.add if on else self._enabled.discard)(_known(name))
        return self

    def enableRuntimeAsserts(self, on: bool) -> Self:
        self._asserts = on
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return _known(name) in self._enabled

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))

    def _check(self) -> None:
        if self._asserts and (missing := _MANDATORY - self._enabled):
            raise popart_exception(
                f"the mandatory patterns {sorted(missing)} are not enabled; "
                "enable them, or call enableRuntimeAsserts(False)"
            )

    def _rewrites(self) -> list[str]:
        rest = self._enabled >= _BRINGING_THE_REST
        return [
            name
            for name in benday.rewrite_names()
            if (not self._enabled.isdisjoint(_REWRITES[name]) if name in _REWRITES else rest)
        ]
