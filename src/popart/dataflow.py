"""Which tensors a run returns, and from which micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from popart.enums import AnchorReturnTypeId
from popart.errors import popart_exception

_KINDS = {kind.name.lower(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    """All, Final, Sum, or EveryN with a period. Where the copy runs on an IPU is ignored."""

    def __init__(
        self, artString: str = "All", returnPeriod: Any = None, *_: Any, **placement: Any
    ) -> None:
        if placement.keys() - {"tileSet", "exchangeStrategy"}:
            raise TypeError(f"AnchorReturnType takes no {sorted(placement)}")
        if artString.lower() not in _KINDS:
            raise popart_exception(
                f"invalid anchor return type {artString!r}; use All, Final, Sum or EveryN"
            )
        self._kind = _KINDS[artString.lower()]
        # A TileSet may stand in the period's place.
        self._period = None if hasattr(returnPeriod, "name") else returnPeriod
        if self._kind is not AnchorReturnTypeId.EveryN and self._period is not None:
            raise popart_exception("only the anchor return type EveryN takes a return period")
        if self._kind is AnchorReturnTypeId.EveryN and (self._period is None or self._period <= 0):
            raise popart_exception("the anchor return type EveryN needs a return period above 0")

    def id(self) -> AnchorReturnTypeId:
        return self._kind

    def rp(self) -> int:
        if self._period is None:
            raise popart_exception("only the anchor return type EveryN has a return period")
        return int(self._period)

    def __repr__(self) -> str:
        return f"AnchorReturnType({self._kind.name!r}{f', {self._period}' if self._period else ''})"


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if batchesPerStep <= 0:
            raise popart_exception(f"batchesPerStep must be above 0, not {batchesPerStep}")
        if isinstance(anchorTensors, str):
            raise TypeError(f"the anchors are a dict or a list; write [{anchorTensors!r}]")
        self._batches = int(batchesPerStep)
        self._anchors = dict.fromkeys(
            [*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType()
        )
        self._anchors.update(anchorTensors if isinstance(anchorTensors, Mapping) else {})
        for name, kind in self._anchors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise TypeError(
                    f"an anchor is an id and an AnchorReturnType, not {name!r}, {kind!r}"
                )
            if kind.id() is AnchorReturnTypeId.EveryN and batchesPerStep % kind.rp():
                raise popart_exception(
                    f"the return period of {name!r}, {kind.rp()}, must divide batchesPerStep, "
                    f"{batchesPerStep}"
                )

    def anchors(self) -> list[str]:
        return sorted(self._anchors)

    def art(self, anchorId: str) -> AnchorReturnType:
        if anchorId not in self._anchors:
            raise popart_exception(f"{anchorId!r} is not an anchor")
        return self._anchors[anchorId]

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def nAnchors(self) -> int:
        return len(self._anchors)

    def batchesPerStep(self) -> int:
        return self._batches


@dataclass(frozen=True)
class Factors:
    """One run makes `batches` updates, each from `accumulation` micro-batches on each replica."""

    batches: int = 1
    accumulation: int = 1
    replicas: int = 1

    @property
    def micro_batches(self) -> int:
        return self.batches * self.accumulation

    def leading_shape(self, anchor: AnchorReturnType) -> list[int]:
        factors = [self.replicas]
        if anchor.id() is AnchorReturnTypeId.All:
            factors = [self.batches, self.accumulation, self.replicas]
        elif anchor.id() is AnchorReturnTypeId.EveryN:
            factors = [self.batches // anchor.rp(), self.accumulation, self.replicas]
        return [factor for factor in factors if factor > 1]

    def period(self, anchor: AnchorReturnType) -> int:
        """The number of micro-batches from one value that the host receives to the next."""
        if anchor.id() is AnchorReturnTypeId.EveryN:
            return anchor.rp()
        return 1 if anchor.id() is AnchorReturnTypeId.All else self.micro_batches
