"""Sessions, and their loop over micro-batches."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import onnx

import benday
from benday.training.parallel.replicas import Replicas
from popart import ids, models
from popart.dataflow import DataFlow, Factors
from popart.devices import DeviceInfo, thread_count
from popart.enums import AnchorReturnTypeId, DeviceType, IrSerializationFormat, SyntheticDataMode
from popart.errors import popart_exception, popart_runtime_error, translated
from popart.forward import Forward
from popart.host_weights import HostWeights
from popart.lowerings.table import sizes
from popart.model_program import ModelProgram
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.program import Program
from popart.seeds import Seed
from popart.serialization import serialize
from popart.stepio import IStepIO, PyWeightsIO, SyntheticIO
from popart.tensors import Array, InputShapeInfo, TensorInfo, is_float
from popart.updates import MICRO_BATCH
from popart.variables import Layout


class Session:
    _trains = False
    _synthetic: SyntheticIO | None = None
    """It takes the place of the caller's step IO."""

    def _from_model(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None,
        patterns: Patterns | None,
        userOptions: SessionOptions | None,
        loss: str = "",
        optimizer: Optimizer | None = None,
    ) -> None:
        if deviceInfo is None:
            raise popart_exception(
                "a session needs a device; use DeviceManager().createCpuDevice()"
            )
        patterns, options = patterns or Patterns(), userOptions or SessionOptions()
        patterns._check()
        options._check(training=self._trains)
        model, shapes = models.read_model(fnModel), inputShapeInfo or InputShapeInfo()
        with translated():
            given = copy.deepcopy(model), dataFlow, shapes, patterns, options, loss, optimizer
            self._open(ModelProgram(Forward(*given)), deviceInfo, model)
        if (mode := SyntheticDataMode(options.syntheticDataMode)) is not SyntheticDataMode.Off:
            self._synthetic = SyntheticIO(mode)
        self._frozen = not self._trains and options.constantWeights
        self._stale = self._trains and bool(model.graph.initializer)

    def _open(self, program: Program, device: DeviceInfo, model: onnx.ModelProto | None) -> None:
        self._program, self._device, self._processes = program, device, program.replicas.processes
        threads = thread_count(self._processes.sharers)
        self._native = benday.InferenceSession(program.ir, threads=threads, options=program.options)
        self._seed = Seed(self._native, program.seeded)
        self._streams = program.streams()
        self._host = HostWeights(program, self._native, model)
        self._prepared = self._has_run = self._frozen = self._stale = False

    @property
    def dataFlow(self) -> DataFlow:
        return self._program.dataFlow

    @property
    def replicationFactor(self) -> int:
        return self._program.factors.replicas

    @property
    def accumulationFactor(self) -> int:
        return self._program.factors.accumulation

    def prepareDevice(self, loadEngine: bool = True) -> None:
        self._compiled()
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._check_ready("loadEngineAndConnectStreams")

    def initAnchorArrays(self) -> dict[str, Array]:
        leading = self._program.factors.leading_shape
        return {
            name: np.zeros([*leading(self.dataFlow.art(name)), *stream.shape], stream.dtype)
            for name, stream in self._streams.anchors.items()
        }

    def getInfo(self, id: str) -> TensorInfo:
        if anchor := self._streams.anchors.get(id):
            return TensorInfo(anchor.dtype, anchor.shape)
        tensor = self._program.tensor(id.removeprefix(ids.GRADIENT) if self._trains else id)
        return TensorInfo(tensor.dtype, sizes(tensor))

    def hasInfo(self, id: str) -> bool:
        try:
            self.getInfo(id)
        except popart_exception:
            return False
        return True

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        self._check_ready("run")
        self._seed.draw()
        with translated(popart_runtime_error):
            if self._processes.size > 1:
                self._agree()
            self._processes.together("run", lambda: self._run(self._synthetic or stepio))

    def _agree(self) -> None:
        """Weights stay the same everywhere only if all processes update and round them alike."""
        own = {"batchesPerStep": self.dataFlow.batchesPerStep(), **self._hyperparameters()}
        reports = self._processes.together("the start of a run", lambda: (own, self._seed.unshared))
        self._processes.require_equal([settings for settings, _ in reports])
        self._seed.agree([seed for _, seed in reports])

    def _hyperparameters(self) -> dict[str, float]:
        return {}

    def _run(self, stepio: IStepIO) -> None:
        if self._stale:
            raise popart_runtime_error("the device lacks the host's weights; call weightsFromHost")
        program, main, inputs = self._program, self._program.ir.main, self._streams.inputs
        stepio._begin(self._streams, first_run=not self._has_run)
        self._has_run = self._device.isAttached = True
        read = {copy: stream for name, stream in inputs.items() for copy in program.feeds[name]}
        feeds = {x.name: np.zeros(x.shape, x.dtype) for x in main.inputs if x.name not in read}
        sums: dict[int, Array] = {}
        for index in range(program.factors.micro_batches):
            for name, stream in read.items():
                feeds[name] = stepio._read(stream)
            if MICRO_BATCH in feeds:
                feeds[MICRO_BATCH][...] = index % program.factors.accumulation
            self._deliver(stepio, index, self._native.run(None, feeds), sums)

    def _deliver(
        self, stepio: IStepIO, index: int, results: Sequence[Array], sums: dict[int, Array]
    ) -> None:
        for name, stream in self._streams.anchors.items():
            kind = self.dataFlow.art(name)
            for position in self._program.fetches[name]:
                value = results[position]
                if kind.id() is AnchorReturnTypeId.Sum:
                    value = value.astype(np.float64) if is_float(value.dtype) else value
                    value = sums[position] = sums[position] + value if index else value
                if (index + 1) % self._program.factors.period(kind) == 0:
                    stepio._write(stream, value)

    def weightsFromHost(self) -> None:
        self._check_ready("weightsFromHost")
        self._host.upload()
        self._stale = False

    def weightsToHost(self) -> None:
        self._check_ready("weightsToHost")
        self._host.download()

    def readWeights(self, io: PyWeightsIO) -> None:
        self._host.read(io)

    def writeWeights(self, io: PyWeightsIO) -> None:
        self._check_changeable("writeWeights")
        self._host.write(io)

    def resetHostWeights(
        self,
        modelProtoOrFilename: Any,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        self._check_changeable("resetHostWeights")
        tensors = models.read_model(modelProtoOrFilename).graph.initializer
        self._host.reset(tensors, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._stale = self._trains and bool(self._host.values)

    def modelToHost(self, path: Any) -> None:
        model = self._host.as_model(refresh=self._prepared)
        with translated():
            benday.save(model, path)

    def setRandomSeed(self, seedValue: int) -> None:
        self._check_ready("setRandomSeed")
        self._seed.give(int(seedValue))

    def getRandomSeed(self) -> int:
        """The seed that would repeat the next run."""
        self._check_ready("getRandomSeed")
        return self._seed.value()

    def getRNGState(self) -> list[int]:
        return list(divmod(self.getRandomSeed(), 2**32))

    def setRNGState(self, stateValue: Sequence[int]) -> None:
        if len(stateValue) != 2:
            raise popart_runtime_error("the generator's state is what getRNGState returns")
        self.setRandomSeed(int(stateValue[0]) * 2**32 + int(stateValue[1]))

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        self._check_ready("getSummaryReport")
        compiled = self._compiled()
        return f"{len(compiled.kernels)} kernels\n{compiled.memory}\n{compiled.ir}"

    def getReport(self) -> NoReturn:
        raise popart_exception("there is no IPU profile; use getSummaryReport, or `benday report`")

    def getCycleCount(self, id: str = "") -> NoReturn:
        raise popart_runtime_error(
            "there is no IPU cycle counter; time `run`, or use `benday bench`"
        )

    def compileAndExport(self, filename: Any) -> NoReturn:
        raise popart_exception("there is no IPU binary to export; Benday caches its own code")

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        return serialize(self._compiled().ir, self._program)

    def _compiled(self) -> Any:
        with translated():
            return self._native.compile()

    def _check_ready(self, action: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"call prepareDevice before {action}")
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error(f"an offline device only compiles, so it cannot do {action}")

    def _check_changeable(self, action: str) -> None:
        if self._frozen:
            raise popart_runtime_error(f"{action} needs SessionOptions.constantWeights = False")


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        self._from_model(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions)

    @classmethod
    def fromIr(cls, ir: benday.Ir, deviceInfo: DeviceInfo, name: str = "fromIr") -> Self:
        """Run a `benday.Ir` of static shapes once a step, with its outputs as the anchors."""
        if not isinstance(ir, benday.Ir) or deviceInfo is None:
            raise popart_exception("fromIr takes a benday.Ir and a device")
        if not all(isinstance(extent, int) for x in ir.main.inputs for extent in x.shape):
            raise popart_exception("fromIr needs inputs of static shapes")
        session = cls.__new__(cls)
        flow = DataFlow(1, [tensor.name for tensor in ir.main.outputs])
        program = Program(ir, flow, Factors(), Layout(Replicas(1)))
        with translated():
            session._open(program, deviceInfo, None)
        return session


class TrainingSession(Session):
    _trains = True

    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise popart_exception("a TrainingSession needs an optimizer, such as ConstSGD(0.01)")
        self._optimizer = copy.deepcopy(optimizer)
        given = fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions
        self._from_model(*given, loss, self._optimizer)

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        self._optimizer._check_replacement(optimizer)
        self._optimizer = copy.deepcopy(optimizer)
        values = {name: np.float64(value) for name, value in self._hyperparameters().items()}
        with translated(popart_runtime_error):
            self._native.set_variables(values)

    def _hyperparameters(self) -> dict[str, float]:
        settings = self._program.settings.items()
        return {name: self._optimizer._of(weight)[key].value for name, (weight, key) in settings}
