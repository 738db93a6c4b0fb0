"""Small records of settings. Assigning an attribute that one lacks raises AttributeError."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any

from popart import enums
from popart.errors import popart_exception


@dataclass(slots=True)
class CommGroup:
    type: enums.CommGroupType = enums.CommGroupType.All
    replicaGroupSize: int = 0
    size: InitVar[int | None] = None

    def __post_init__(self, size: int | None) -> None:
        self.replicaGroupSize = self.replicaGroupSize if size is None else size

    def _groups(self, replicas: int) -> list[list[int]]:
        """The replicas of each group."""
        kind, size = enums.CommGroupType(self.type).name, self.replicaGroupSize
        size = {"All": replicas, "Ungrouped": 1}.get(kind, size)
        if size < 1 or replicas % size:
            raise popart_exception(f"{replicas} replicas do not form groups of {size}")
        count = replicas // size
        if kind == "Orthogonal":
            return [list(range(first, replicas, count)) for first in range(count)]
        return [list(range(first, first + size)) for first in range(0, replicas, size)]


@dataclass(slots=True)
class VariableSettings:
    sharedVariableDomain: Any = field(default_factory=CommGroup)
    retrievalMode: enums.VariableRetrievalMode = enums.VariableRetrievalMode.OnePerGroup

    def __post_init__(self) -> None:
        if isinstance(self.sharedVariableDomain, enums.VariableRetrievalMode):
            self.sharedVariableDomain, self.retrievalMode = CommGroup(), self.sharedVariableDomain

    def getSharedVariableDomain(self) -> Any:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> enums.VariableRetrievalMode:
        return self.retrievalMode

    def groups(self, replicaCount: int) -> list[list[int]]:
        domain: CommGroup = self.sharedVariableDomain if replicaCount > 1 else CommGroup()
        return domain._groups(replicaCount)

    def getGroupCount(self, replicaCount: int) -> int:
        return len(self.groups(replicaCount))

    def getRealGroupSize(self, replicaCount: int) -> int:
        return replicaCount // self.getGroupCount(replicaCount)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        every = self.retrievalMode == enums.VariableRetrievalMode.AllReplicas
        return replicaCount if every else self.getGroupCount(replicaCount)

    def shapeOnHost(self, replica_shape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.numReplicasReturningVariable(replicaCount)
        return [count, *replica_shape] if count > 1 else list(replica_shape)

    def shapeOnReplica(
        self, full_shape: Sequence[int], replicaCount: int, name: str = ""
    ) -> list[int]:
        """`full_shape` is the initializer's."""
        count = self.getGroupCount(replicaCount)
        if count > 1 and list(full_shape[:1]) != [count]:
            raise popart_exception(
                f"the VariableSettings of {name!r} make {count} groups of {replicaCount} replicas, "
                f"so its initializer needs a first axis of {count}, but is {list(full_shape)}"
            )
        return list(full_shape[count > 1 :])


@dataclass(slots=True)
class InputSettings:
    tileSet: Any = enums.TileSet.Compute
    exchangeStrategy: enums.ExchangeStrategy = enums.ExchangeStrategy.JustInTime
    replicatedStreamMode: enums.ReplicatedStreamMode = enums.ReplicatedStreamMode.Replicate

    def __post_init__(self) -> None:
        if isinstance(self.tileSet, enums.ReplicatedStreamMode):
            self.tileSet, self.replicatedStreamMode = enums.TileSet.Compute, self.tileSet


@dataclass(slots=True)
class DebugContext:
    name: str = ""

    def __str__(self) -> str:
        return self.name


@dataclass(slots=True)
class TensorLocation:
    storage: Any = enums.TensorStorage.OnChip
    loadTileSet: Any = enums.TileSet.Compute
    storageTileSet: Any = enums.TileSet.Compute
    replicatedTensorSharding: enums.ReplicatedTensorSharding = enums.ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = field(default_factory=CommGroup)

    def __post_init__(self) -> None:
        """The sharding, and then its domain, may also come first or straight after the storage."""
        if isinstance(self.storage, enums.ReplicatedTensorSharding):
            self.storageTileSet, self.loadTileSet = self.loadTileSet, self.storage
            self.storage = enums.TensorStorage.OnChip
        if isinstance(self.loadTileSet, enums.ReplicatedTensorSharding):
            self.replicatedTensorSharding = self.loadTileSet
            if isinstance(self.storageTileSet, CommGroup):
                self.shardingDomain = self.storageTileSet
            self.loadTileSet = self.storageTileSet = enums.TileSet.Compute


@dataclass(slots=True)
class TensorLocationSettings:
    location: Any = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        if isinstance(self.location, enums.TensorStorage):
            self.location = TensorLocation(self.location)


@dataclass(slots=True)
class AutomaticLossScalingSettings:
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.ConvAndMatmulGradients
    )


@dataclass(slots=True)
class BatchSerializationSettings:
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = (
        enums.BatchSerializationTransformContext.Fwd
    )
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = (
        enums.BatchSerializationBatchSchedule.Isomorphic
    )


@dataclass(slots=True)
class ExecutionPhaseSettings:
    phases: int = 0
    stages: int = 2
    weightIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: enums.ExecutionPhaseIOSchedule = (
        enums.ExecutionPhaseIOSchedule.OnDemand
    )
    accumulatorIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


@dataclass(slots=True)
class AccumulateOuterFragmentSettings:
    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass(slots=True)
class AutodiffSettings:
    stitchStrategy: enums.AutodiffStitchStrategy = (
        enums.AutodiffStitchStrategy.RecomputeAllNonInputs
    )


@dataclass(slots=True)
class ExperimentalSettings:
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False
