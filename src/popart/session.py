"""Sessions: the loop over micro-batches, and the host's copy of the weights."""

from __future__ import annotations

import copy
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import onnx
from onnx import numpy_helper

import benday
from benday.training.parallel.replicas import Replicas
from popart import ids, models
from popart.dataflow import DataFlow, Factors
from popart.devices import DeviceInfo
from popart.enums import AnchorReturnTypeId, DeviceType, IrSerializationFormat, SyntheticDataMode
from popart.errors import popart_exception, popart_runtime_error, translated
from popart.lowerings.table import sizes
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.program import SEED, ModelProgram, Program
from popart.serialization import serialize
from popart.stepio import IStepIO, PyWeightsIO, Stream
from popart.tensors import Array, InputShapeInfo, TensorInfo, encode, is_float
from popart.updates import MICRO_BATCH


def _synthetic(stream: Stream, mode: SyntheticDataMode) -> Array:
    random = np.random.default_rng()
    if mode == SyntheticDataMode.RandomNormal and is_float(stream.dtype):
        return random.normal(size=stream.shape).astype(stream.dtype)
    if mode == SyntheticDataMode.RandomUniform and is_float(stream.dtype):
        return random.uniform(-1, 1, stream.shape).astype(stream.dtype)
    return np.zeros(stream.shape, stream.dtype)


class Session:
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
        options._check(training=optimizer is not None)
        model, shapes = models.read_model(fnModel), inputShapeInfo or InputShapeInfo()
        with translated():
            given = copy.deepcopy(model), dataFlow, shapes, patterns, options, loss, optimizer
            self._open(ModelProgram(*given), deviceInfo, model)
        self._synthetic = SyntheticDataMode(options.syntheticDataMode)
        self._frozen = optimizer is None and options.constantWeights
        self._stale = optimizer is not None and bool(model.graph.initializer)

    def _open(self, program: Program, device: DeviceInfo, model: onnx.ModelProto | None) -> None:
        self._program, self._device, self._model = program, device, model
        self._native = benday.InferenceSession(program.ir, options=program.options)
        self._processes = program.replicas.processes
        self._seed_is_given = False
        self._new_seed: int | None = None
        """A seed that the other processes have not heard of."""
        self._seeded_process: int | None = None
        self._inputs, self._anchors = program.input_streams(), program.anchor_streams()
        self._host = self._on_device()
        self._synthetic = SyntheticDataMode.Off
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
            for name, stream in self._anchors.items()
        }

    def getInfo(self, id: str) -> TensorInfo:
        if id in self._anchors:
            return TensorInfo(self._anchors[id].dtype, self._anchors[id].shape)
        trains = isinstance(self, TrainingSession)
        tensor = self._program.tensor(id.removeprefix(ids.GRADIENT) if trains else id)
        return TensorInfo(tensor.dtype, sizes(tensor))

    def hasInfo(self, id: str) -> bool:
        try:
            self.getInfo(id)
        except popart_exception:
            return False
        return True

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        self._check_ready("run")
        self._draw_seed()
        with translated(popart_runtime_error):
            if self._processes.size > 1:
                self._agree()
            self._processes.together("run", lambda: self._run(stepio))

    def _agree(self) -> None:
        """Weights stay the same everywhere only if all processes update and round them alike."""
        own = {"batchesPerStep": self.dataFlow.batchesPerStep(), **self._hyperparameters()}
        reports = self._processes.together("the start of a run", lambda: (own, self._new_seed))
        self._processes.require_equal([settings for settings, _ in reports])
        if seeds := [seed for _, seed in reports if seed is not None]:
            self._set_seed(seeds[0])
        self._new_seed = None

    def _hyperparameters(self) -> dict[str, float]:
        return {}

    def _run(self, stepio: IStepIO) -> None:
        if self._stale:
            raise popart_runtime_error("the device lacks the host's weights; call weightsFromHost")
        program, main = self._program, self._program.ir.main
        streamed = self._synthetic is SyntheticDataMode.Off
        if streamed:
            ignored = program.feeds, program.initializers
            stepio._begin(self._inputs, self._anchors, *ignored, not self._has_run)
        self._has_run = self._device.isAttached = True
        read = {copy for name in self._inputs for copy in program.feeds[name]}
        feeds = {x.name: np.zeros(x.shape, x.dtype) for x in main.inputs if x.name not in read}
        sums: dict[int, Array] = {}
        for index in range(program.factors.micro_batches):
            for name, stream in self._inputs.items():
                for each in program.feeds[name]:
                    value = (
                        stepio._read(stream) if streamed else _synthetic(stream, self._synthetic)
                    )
                    feeds[each] = value
            if MICRO_BATCH in feeds:
                feeds[MICRO_BATCH][...] = index % program.factors.accumulation
            results = self._native.run(None, feeds)
            if streamed:
                self._deliver(stepio, index, results, sums)

    def _deliver(
        self, stepio: IStepIO, index: int, results: Sequence[Array], sums: dict[int, Array]
    ) -> None:
        for name, stream in self._anchors.items():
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
        if self._processes.size > 1:
            self._take_weights_of_rank_0()
        spread = (self._program.variables[name].on_replicas(x) for name, x in self._host.items())
        self._set({copy: value for each in spread for copy, value in each.items()})
        self._stale = False

    def _take_weights_of_rank_0(self) -> None:
        own = {repr(name): repr(TensorInfo(value)) for name, value in self._host.items()}
        with translated(popart_runtime_error):
            self._processes.require_equal(self._processes.together("weightsFromHost", lambda: own))
        self._host = {name: value.copy() for name, value in self._host.items()}
        self._processes.broadcast(self._host[name] for name in sorted(self._host))

    def weightsToHost(self) -> None:
        self._check_ready("weightsToHost")
        self._host = self._on_device()

    def readWeights(self, io: PyWeightsIO) -> None:
        tensors = self._model.graph.initializer if self._model is not None else ()
        wanted = io._arrays.keys() - self._host.keys()
        constants = {x.name: self._program.constant(x) for x in tensors if x.name in wanted}
        host = constants | self._host
        for name, array in io._pairs(host).items():
            array[...] = host[name]

    def writeWeights(self, io: PyWeightsIO) -> None:
        self._check_changeable("writeWeights")
        variables = self._program.variables
        # A weight that is read from every replica may also be written as it was initialized.
        stored = {x: variables[x].stored(self._host[x]) for x in io._arrays.keys() & self._host}
        stored = {name: x for name, x in stored.items() if x.size == io._arrays[name].size}
        for name, array in io._pairs(self._host | stored).items():
            self._host[name] = (variables[name].restored(array) if name in stored else array).copy()

    def resetHostWeights(
        self,
        modelProtoOrFilename: Any,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        self._check_changeable("resetHostWeights")
        tensors = models.read_model(modelProtoOrFilename).graph.initializer
        own = {x.name for x in self._model.graph.initializer} if self._model is not None else set()
        values = {}
        for tensor in tensors:
            if tensor.name in self._host:
                variable = self._program.variables[tensor.name]
                old, new = variable.stored(self._host[tensor.name]), numpy_helper.to_array(tensor)
                if TensorInfo(old) != TensorInfo(new):
                    raise popart_runtime_error(
                        f"weight {tensor.name!r} is {TensorInfo(old)}, not {TensorInfo(new)}"
                    )
                values[tensor.name] = variable.restored(new)
            elif tensor.name not in own and not ignoreWeightsInModelWithoutCorrespondingHostWeight:
                raise popart_runtime_error(
                    f"the session has no weight {tensor.name!r}; to skip it, pass "
                    "ignoreWeightsInModelWithoutCorrespondingHostWeight=True"
                )
        self._host |= values
        self._stale = isinstance(self, TrainingSession) and bool(self._host)

    def modelToHost(self, path: Any) -> None:
        if self._model is None:
            raise popart_exception("a session made from an Ir has no ONNX model to save")
        if self._prepared:
            self._host = self._on_device()
        model, variables = copy.deepcopy(self._model), self._program.variables
        remaining = {name: variables[name].stored(value) for name, value in self._host.items()}
        for tensor in model.graph.initializer:
            if tensor.name in remaining:
                tensor.CopyFrom(encode(remaining.pop(tensor.name), tensor.name))
        model.graph.initializer.extend(encode(value, name) for name, value in remaining.items())
        with translated():
            benday.save(model, path)

    def setRandomSeed(self, seedValue: int) -> None:
        self._check_ready("setRandomSeed")
        self._set_seed(int(seedValue))
        self._seed_is_given = True

    def _draw_seed(self) -> None:
        """Until the user gives a seed, each process has its own, a forked one too."""
        if not self._seed_is_given and self._seeded_process != os.getpid():
            self._set_seed(secrets.randbits(64))
            self._seeded_process = os.getpid()

    def _set_seed(self, seed: int) -> None:
        if self._program.seeded:
            self._new_seed = seed
            self._set({SEED: np.array(seed % 2**64, np.uint64).view(np.int64)})

    def getRandomSeed(self) -> int:
        """The seed that would repeat the next run."""
        self._check_ready("getRandomSeed")
        self._draw_seed()
        return int(self._native.variables()[SEED]) % 2**64 if self._program.seeded else 0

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

    def _on_device(self) -> dict[str, Array]:
        values = self._native.variables()
        # The state of the random operators in a loaded `Ir` is hidden, and no weight.
        held = {name: x for name, x in self._program.variables.items() if x.copies[0] in values}
        own = {name: [values[copy] for copy in x.copies] for name, x in held.items()}
        if spread := {name: own[name] for name, x in held.items() if x.is_global}:
            with translated(popart_runtime_error):
                parts = self._processes.together("reading the weights", lambda: spread)
            own |= {name: [value for part in parts for value in part[name]] for name in spread}
        return {name: held[name].retrieved(each) for name, each in own.items()}

    def _set(self, values: Mapping[str, Any]) -> None:
        with translated(popart_runtime_error):
            self._native.set_variables(values)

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
        program = Program(ir, flow, Factors(), Replicas(1))
        with translated():
            session._open(program, deviceInfo, None)
        return session


class TrainingSession(Session):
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
        self._set({name: np.float64(value) for name, value in self._hyperparameters().items()})

    def _hyperparameters(self) -> dict[str, float]:
        settings = self._program.settings.items()
        return {name: self._optimizer._of(weight)[key].value for name, (weight, key) in settings}
