"""PopART's `Builder`: its ids and conventions, around `benday.Builder`."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

import benday
from popart import models
from popart.annotations import EXCLUDED_PATTERNS, RECOMPUTE, Annotating
from popart.dialect import BROADCAST
from popart.enums import CommGroupType, DataType, RecomputeType, ReplicatedStreamMode
from popart.errors import popart_exception, translated
from popart.external import ExternalData
from popart.graphcore import AiGraphcoreOpset1
from popart.models import GRAPHCORE
from popart.opsets import OPSETS, Opset
from popart.settings import InputSettings, VariableSettings
from popart.tensors import TensorInfo, data_type, encode, numpy_type
from popart.type_inference import infer_types
from popart.variables import GROUPED, note_for

defaultAiOnnxOpset = models.DEFAULT_OPSET
defaultAiGraphcoreOpset = 1

Settings = TypeVar("Settings", InputSettings, VariableSettings)

_graph_numbers = itertools.count()


def _fixing(version: int) -> Any:
    return property(lambda self: self._opset(version))


def _settings_and_name(
    kind: type[Settings], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Settings, str]:
    """The optional settings and the optional name that end the arguments of an input."""
    known = {"settings", "variableSettings", "debugContext", "debugPrefix"}
    given = [*arguments, *keywords.values()]
    settings = [each for each in given if isinstance(each, InputSettings | VariableSettings)]
    names = [each for each in given if each not in settings]
    chosen = next(iter(settings), kind())
    surplus = keywords.keys() - known or settings[1:] or names[1:]
    if surplus or not isinstance(chosen, kind):
        raise TypeError(f"this input takes {kind.__name__} and a debugContext, and nothing more")
    return chosen, str(next(iter(names), ""))


class Builder(Annotating):
    def __init__(
        self, modelProtoOrFilename: Any = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        model = None if modelProtoOrFilename is None else models.read_model(modelProtoOrFilename)
        version = None if model is None else models.standard_opset(model)
        if opsets is not None:
            if not opsets.keys() >= {"ai.onnx", GRAPHCORE} or opsets[GRAPHCORE] != 1:
                raise popart_exception('opsets needs a version of "ai.onnx", and "ai.graphcore": 1')
            if version not in (None, opsets["ai.onnx"]):
                raise popart_exception(f"the model has opset {version}, not {opsets['ai.onnx']}")
            version = opsets["ai.onnx"]
        if version is not None and version not in OPSETS:
            raise popart_exception(
                f"ai.onnx opset {version} is not one of 6 to 11; benday.Builder takes any opset"
            )
        with translated():
            self._begin(benday.Builder(model, opset=version or defaultAiOnnxOpset), None)
        self._version = version
        if model is not None:
            graph = self._inner.graph
            graph.name = model.graph.name
            self._producers.update({name: node for node in graph.node for name in node.output})
            self._notes = {entry.key: entry.value for entry in model.metadata_props}
            self._own.update(models.defined(graph))
            self._below.update(*map(models.defined, models.graphs(graph)))

    def _begin(self, inner: benday.Builder, parent: Builder | None) -> None:
        super().__init__()
        self._inner, self._version = inner, None
        self._lineage: list[Builder] = [self, *(parent._lineage if parent else ())]
        self._own: set[str] = set()
        self._below: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._notes = {}
        self._external: ExternalData = parent._external if parent else ExternalData()
        inner.graph.name = f"BuilderGraph_{next(_graph_numbers)}"

    aiOnnxOpset6, aiOnnxOpset7, aiOnnxOpset8 = _fixing(6), _fixing(7), _fixing(8)
    aiOnnxOpset9, aiOnnxOpset10, aiOnnxOpset11 = _fixing(9), _fixing(10), _fixing(11)

    @property
    def aiOnnx(self) -> Opset:
        return self._opset(self._version or defaultAiOnnxOpset)

    @property
    def aiGraphcore(self) -> AiGraphcoreOpset1:
        return AiGraphcoreOpset1(self)

    aiGraphcoreOpset1 = aiGraphcore

    def _opset(self, version: int) -> Opset:
        if self._version not in (None, version):
            raise RuntimeError(
                f"this builder uses ai.onnx opset {self._version}, so it cannot use {version} too"
            )
        root = self._lineage[-1]
        # The main graph's choice is the model's. Until it makes one, a subgraph's stands in.
        if self._version is None and (self is root or root._version is None):
            self._inner.use_domain("", version)
        self._version = version
        return Opset(self, version)

    def addInputTensor(self, *arguments: Any, **keywords: Any) -> str:
        """`(tensorInfo, settings, debugContext)` or `(dataType, shape, settings, debugContext)`."""
        leading = [keywords.pop(x) for x in ("tensorInfo", "dataType", "shape") if x in keywords]
        given = [*arguments, *leading]
        if given and isinstance(given[0], TensorInfo):
            info, rest = given[0], given[1:]
        else:
            info, rest = TensorInfo(*given[:2]), given[2:]
        settings, stem = _settings_and_name(InputSettings, rest, keywords)
        name = self._new_id(stem or "input")
        with translated():
            sizes = [None if extent < 0 else extent for extent in info.shape()]
            self._inner.input(name, numpy_type(info.dataType()), sizes)
        if settings.replicatedStreamMode is ReplicatedStreamMode.Broadcast:
            self._notes[BROADCAST + name] = "1"
        return name

    def addInitializedInputTensor(self, initVal: Any, *arguments: Any, **keywords: Any) -> str:
        """Also from a subgraph, the initializer goes to the main graph."""
        array, root = np.asarray(initVal), self._lineage[-1]
        settings, stem = _settings_and_name(VariableSettings, arguments, keywords)
        if array.dtype == np.float64:
            raise popart_exception("an initializer cannot be float64; convert it to float32")
        tensor = encode(array)
        name = root._new_id(stem or "init_input", self._scope)
        tensor.name = name
        grouped = settings.sharedVariableDomain.type != CommGroupType.All
        with translated():
            # Nodes see one group's value. Only a session can tell if there is just one group.
            if grouped and array.shape[:1] > (1,):
                root._inner.input(name, array.dtype, array.shape[1:])
                root._inner.graph.initializer.append(tensor)
                del root._inner.graph.input[-1]
            else:
                root._inner.weight(name, tensor)
        type = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        root._inner.graph.input.add(name=name, type=type)
        if settings != VariableSettings():
            root._notes[GROUPED + name] = note_for(settings)
        return name

    def addUntypedInputTensor(self, debugContext: Any = "") -> str:
        if len(self._lineage) == 1:
            raise popart_exception("only a subgraph can have an input without a type")
        return self._inner.input(self._new_id(str(debugContext) or "input"), None, None)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if not any(tensorId in ancestor._own for ancestor in self._lineage[1:]):
            raise popart_exception(f"no graph around this one has a tensor {tensorId!r}")
        with translated():
            self._inner.input(tensorId, self._inner.dtype(tensorId), self._inner.shape(tensorId))
        self._own.add(tensorId)

    def addOutputTensor(self, outputName: str) -> None:
        if outputName in self._own or outputName not in self._inner:
            with translated():
                self._inner.output(outputName)
        else:
            self._inner.graph.output.add(name=outputName)

    def createSubgraphBuilder(self) -> Builder:
        child = object.__new__(Builder)
        child._begin(self._inner.subgraph(""), self)
        return child

    def setGraphName(self, name: str) -> None:
        self._inner.graph.name = name

    def reshape_const(
        self, aiOnnx: Opset, args: Sequence[str], shape: Sequence[int], debugContext: Any = ""
    ) -> str:
        sizes = aiOnnx.constant(np.array(shape, np.int64), debugContext=f"{debugContext}_const")
        return str(aiOnnx.reshape([*args, sizes], debugContext))

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        tags = {RECOMPUTE: RecomputeType.Checkpoint, EXCLUDED_PATTERNS: ["PreUniRepl", "PostNRepl"]}
        names = self._operands("checkpointOutput", nodeOutputNames, 0, 2**31)
        return [self._add("", "Identity", [name], 1, tags, "")[0] for name in names]

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: Any = "",
    ) -> list[str]:
        """A node of any kind. A session runs only those of ai.onnx and ai.graphcore."""
        domain = "" if domain == "ai.onnx" else domain
        if domain:
            self._inner.use_domain(domain, opVersion)
        operands = self._operands(opName, inputs, 0, 2**31)
        return self._add(domain, opName, operands, numOutputs, attributes, name)

    def getModelProto(self) -> bytes:
        model = self._model()
        self._external.refer(model)
        return bytes(model.SerializeToString())

    def saveModelProto(self, filename: Any) -> None:
        self._external.save(self._model(), filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: Any) -> None:
        self._external.move(self._lineage[-1]._inner.graph, ids, filename)

    def getTensorShape(self, id: str) -> list[int]:
        with translated():
            shape = self._inner.shape(id) or ()
        return [extent if isinstance(extent, int) else -1 for extent in shape]

    def getTensorDtypeString(self, id: str) -> str:
        with translated():
            dtype = self._inner.dtype(id)
        if dtype is None:
            raise popart_exception(f"the type of {id!r} could not be inferred")
        return str(dtype.name)

    def getTensorDataType(self, id: str) -> DataType:
        return data_type(self.getTensorDtypeString(id))

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._inner.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._inner.graph.output]

    def getValueTensorIds(self) -> list[str]:
        return list(self._producers)

    def isInitializer(self, id: str) -> bool:
        return any(each.name == id for each in self._lineage[-1]._inner.graph.initializer)

    def _model(self) -> onnx.ModelProto:
        model = self._lineage[-1]._inner.model
        if len(self._lineage) > 1:
            model.graph.CopyFrom(self._inner.graph)
        used = {node.domain or "ai.onnx" for node in models.all_nodes(model.graph)}
        imports = [each for each in model.opset_import if (each.domain or "ai.onnx") in used]
        models.replace(model.opset_import, imports)
        model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_9_19)
        helper.set_model_props(model, self._notes)
        return model

    def _new_id(self, stem: str, scope: str | None = None) -> str:
        base = (self._scope if scope is None else scope) + stem
        while True:
            suffix = self._suffixes.get(base, 0)
            self._suffixes[base] = suffix + 1
            name = f"{base}/{suffix}" if suffix else base
            if name not in self._below and not any(name in each._own for each in self._lineage):
                break
        self._own.add(name)
        for ancestor in self._lineage[1:]:
            ancestor._below.add(name)
        return name

    def _operands(self, op_type: str, args: Iterable[str], least: int, most: int) -> list[str]:
        if isinstance(args, str):
            raise TypeError(f"the inputs of {op_type} are a list; write [{args!r}]")
        names = list(args)
        if not least <= len(names) <= most:
            bound = f"at least {least}" if len(names) < least else f"at most {most}"
            raise popart_exception(f"{op_type} has {len(names)} inputs, but takes {bound}")
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"an input of {op_type} is an id, not a {type(name).__name__}")
            if name and name not in self._inner:
                raise popart_exception(f"{op_type} has the unknown input {name!r}")
        return names

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[str],
        count: int,
        attributes: Mapping[str, Any],
        debugContext: Any,
    ) -> list[str]:
        """Add a node. What does not fit together is left for the session to report."""
        outputs = [self._new_id(f"{op_type}:{index}") for index in range(count)]
        written = {key: value for key, value in attributes.items() if value is not None}
        name = self._scope + str(debugContext) if str(debugContext) else ""
        inner = self._inner
        with translated():
            inner.node(
                op_type,
                inputs,
                outputs,
                self._tags | written,
                domain=domain,
                name=name,
                check=False,
            )
        node = inner.graph.node[-1]
        self._producers.update(dict.fromkeys(outputs, node))
        shapes = [inner.shape(output) for output in outputs]
        if any(isinstance(n, int) and n < 0 for shape in shapes for n in shape or ()):
            raise popart_exception(f"{op_type} would give a negative dimension: {shapes}")
        producers = ChainMap(*(each._producers for each in self._lineage))
        infer_types(inner, node, producers, self._lineage[-1]._inner.graph.initializer)
        return outputs
