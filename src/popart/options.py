"""The options of a session."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from popart import enums, settings
from popart.errors import popart_exception


@dataclass(slots=True)
class SessionOptions:
    # These change results or shapes.
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: enums.ReductionType = enums.ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: enums.MeanReductionStrategy = (
        enums.MeanReductionStrategy.Post
    )
    constantWeights: bool = True
    syntheticDataMode: enums.SyntheticDataMode = enums.SyntheticDataMode.Off
    groupNormStridedChannelGrouping: bool = False
    automaticLossScalingSettings: settings.AutomaticLossScalingSettings = field(
        default_factory=settings.AutomaticLossScalingSettings
    )
    enableStochasticRounding: bool = False
    partialsTypeMatMuls: str = ""
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    # These drive Benday's compiler.
    autoRecomputation: enums.RecomputationType = enums.RecomputationType.NoRecompute
    aliasZeroCopy: bool = False
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False

    # The rest concern only an IPU's memory, schedule or tools.
    enableOutlining: bool = True
    outlineThreshold: float = 1.0
    outlineSequenceBreakCost: float = 10000.0
    enableOutliningCopyCostPruning: bool = True
    subgraphCopyingStrategy: enums.SubgraphCopyingStrategy = (
        enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    explicitRecomputation: bool = False
    useHostCopyOps: bool = False
    enableExplicitMainLoops: bool = False
    batchSerializationSettings: settings.BatchSerializationSettings = field(
        default_factory=settings.BatchSerializationSettings
    )
    enableEngineCaching: bool = False
    enableVariablesCaching: bool = True
    cachePath: str = "session_cache"
    logDir: str = ""
    dotChecks: set[str] = field(default_factory=set)
    dotOpNames: bool = False
    firstDotOp: int = 0
    finalDotOp: int = 10000
    separateCallOpPdfs: bool = True
    virtualGraphMode: enums.VirtualGraphMode = enums.VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    enablePipelining: bool = False
    executionPhaseSettings: settings.ExecutionPhaseSettings = field(
        default_factory=settings.ExecutionPhaseSettings
    )
    accumulateOuterFragmentSettings: settings.AccumulateOuterFragmentSettings = field(
        default_factory=settings.AccumulateOuterFragmentSettings
    )
    autodiffSettings: settings.AutodiffSettings = field(default_factory=settings.AutodiffSettings)
    experimentalSettings: settings.ExperimentalSettings = field(
        default_factory=settings.ExperimentalSettings
    )
    numIOTiles: int = 0
    engineOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    lstmOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    weightTensorLocationSettings: settings.TensorLocationSettings = field(
        default_factory=settings.TensorLocationSettings
    )
    activationTensorLocationSettings: settings.TensorLocationSettings = field(
        default_factory=settings.TensorLocationSettings
    )
    optimizerStateTensorLocationSettings: settings.TensorLocationSettings = field(
        default_factory=settings.TensorLocationSettings
    )
    accumulatorTensorLocationSettings: settings.TensorLocationSettings = field(
        default_factory=settings.TensorLocationSettings
    )
    tensorLocationSettingsOverride: dict[str, settings.TensorLocation] = field(default_factory=dict)
    enablePrefetchDatastreams: bool = True
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 1
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    prefetchBufferingDepthMap: dict[str, int] = field(default_factory=dict)
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    groupHostSync: bool = False
    enableMergeExchange: bool = True
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    instrumentWithHardwareCycleCounter: bool = False
    hardwareInstrumentations: set[enums.Instrumentation] = field(default_factory=set)
    enableLoadAndOffloadRNGState: bool = False
    updatableNamedBuffers: list[str] = field(default_factory=list)
    mergeVarUpdate: enums.MergeVarUpdateType = enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    looseThresholdAtPeak: int = 8000
    delayVarUpdates: bool = True
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    decomposeGradSum: bool = False
    enableSerializedMatmuls: bool = True
    enableFullyConnectedPass: bool = True
    enableStableNorm: bool = False
    enableNonStableSoftmax: bool = False
    enableFloatingPointChecks: bool = False
    enableSupportedDataTypeCasting: bool = True
    enableInplaceAmbiguityChecking: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True
    strictOpVersions: bool = True
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableEfficientOverlapIOTopoCons: bool = False
    stashAllTensorsInferencePipeline: bool = False
    useLoopCandidateCreator: bool = False
    compileEngine: bool = True
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    timeLimitScheduler: float = 1e9
    swapLimitScheduler: int = 10**9
    transitiveClosureOptimizationThreshold: int = 100000
    kahnTieBreaker: str = "greedy"
    serializedPoprithmsShiftGraphsDir: str = ""
    compilationProgressLogger: Any = None
    compilationProgressTotal: int = 100

    def enableExplicitIR(self, on: bool) -> None:
        self.explicitRecomputation = self.useHostCopyOps = self.enableExplicitMainLoops = on

    def getAccumulationFactor(self) -> int:
        return int(self.accumulationFactor) if self.enableGradientAccumulation else 1

    def getGlobalReplicationFactor(self) -> int:
        everywhere = (
            int(self.globalReplicationFactor) if self.enableDistributedReplicatedGraphs else 0
        )
        return max(everywhere, self._local_replicas())

    def _local_replicas(self) -> int:
        return int(self.replicatedGraphCount) if self.enableReplicatedGraphs else 1

    def _check(self, training: bool) -> None:
        for each in fields(self):
            kind, value = type(each.default), getattr(self, each.name)
            if issubclass(kind, IntEnum) and value not in list(kind):
                raise popart_exception(f"{each.name} must be a {kind.__name__}, not {value!r}")
        scaling = self.automaticLossScalingSettings
        faults = {
            "accumulationFactor and replicatedGraphCount must be at least 1": (
                min(self.getAccumulationFactor(), self._local_replicas()) < 1
            ),
            "an accumulationFactor above 1 needs enableGradientAccumulation": (
                self.accumulationFactor > 1 and not self.enableGradientAccumulation
            ),
            "a replicatedGraphCount above 1 needs enableReplicatedGraphs": (
                self.replicatedGraphCount > 1 and not self.enableReplicatedGraphs
            ),
            "gradient accumulation needs a TrainingSession": (
                self.enableGradientAccumulation and not training
            ),
            "accumulationAndReplicationReductionType must be Sum or Mean": (
                self.accumulationAndReplicationReductionType == enums.ReductionType.NoReduction
            ),
            'partialsTypeMatMuls must be "float" or "half"': (
                self.partialsTypeMatMuls.lower() not in ("", "float", "half")
            ),
            "aliasZeroCopy needs explicitRecomputation": (
                self.aliasZeroCopy and not self.explicitRecomputation
            ),
            "a globalReplicaOffset needs a globalReplicationFactor above replicatedGraphCount": (
                self.enableDistributedReplicatedGraphs
                and self.globalReplicaOffset != 0
                and self.globalReplicationFactor <= self._local_replicas()
            ),
            "automatic loss scaling needs a TrainingSession": scaling.enabled and not training,
            "automatic loss scaling needs a binEdgeLocation and a thresholdUpperCountProportion "
            "from 0 to 1, and an updatePeriod of at least 1": scaling.enabled
            and not (
                0 <= scaling.binEdgeLocation <= 1
                and 0 <= scaling.thresholdUpperCountProportion <= 1
                and scaling.updatePeriod >= 1
            ),
        }
        for message, found in faults.items():
            if found:
                raise popart_exception(message)
