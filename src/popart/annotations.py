"""The half of `Builder` that reads and writes the attributes of nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper

from popart.enums import RecomputeType
from popart.errors import popart_exception

Outputs: TypeAlias = str | Iterable[str]

VIRTUAL_GRAPH, PIPELINE_STAGE = "__ipu_number", "__pipeline_stage"
EXECUTION_PHASE = "__execution_phase"
RECOMPUTE, EXCLUDED_PATTERNS = "__recompute_output_in_backward_pass", "__exclude_patterns"
INPLACE_NAMES, INPLACE_PRIORITIES = "__inplace_op_names", "__inplace_op_priorities"


def _typed_getter(kind: int) -> Callable[..., Any]:
    def get(self: Annotating, attributeName: str, nodeOutputNames: Outputs) -> Any:
        attribute = self._attribute(attributeName, nodeOutputNames)
        if attribute.type != kind:
            names = [AttributeProto.AttributeType.Name(each) for each in (attribute.type, kind)]
            raise popart_exception(f"attribute {attributeName!r} is {names[0]}, not {names[1]}")
        return _value(attribute)

    return get


def _value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode() for text in attribute.strings]
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _tagger(name: str) -> Callable[..., Any]:
    """A method that tags one node, or with a value alone all nodes made in a `with` block."""

    def tag(self: Annotating, nodeOutputNames: Any = None, value: Any = 0) -> Any:
        if isinstance(nodeOutputNames, str | Iterable):
            return self.addNodeAttribute(name, int(value), nodeOutputNames)
        return self._tagging({name: int(value if nodeOutputNames is None else nodeOutputNames)})

    return tag


def _reader(name: str) -> Callable[..., Any]:
    """A method that reads a node's tag, or without a node the current block's."""

    def read(self: Annotating, nodeOutputNames: Outputs | None = None) -> Any:
        if nodeOutputNames is not None:
            return _value(self._attribute(name, nodeOutputNames))
        if name not in self._tags:
            raise popart_exception(f"no enclosing `with` block sets {name}")
        return self._tags[name]

    return read


def _asker(name: str) -> Callable[[Any], bool]:
    return lambda self: name in self._tags


class _Block(contextlib.ContextDecorator):
    """Unlike a generator's context, this can be entered again and again."""

    def __init__(self, enter: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._enter = enter
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._open.append(self._enter())
        self._open[-1].__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._open.pop().__exit__(*raised)


class Annotating:
    def __init__(self) -> None:
        self._producers: dict[str, onnx.NodeProto] = {}
        self._tags: dict[str, Any] = {}
        self._scope = ""

    getInt64NodeAttribute = _typed_getter(AttributeProto.INT)
    getInt64VectorNodeAttribute = _typed_getter(AttributeProto.INTS)
    getFloatNodeAttribute = _typed_getter(AttributeProto.FLOAT)
    getFloatVectorNodeAttribute = _typed_getter(AttributeProto.FLOATS)
    getStringNodeAttribute = _typed_getter(AttributeProto.STRING)
    getStringVectorNodeAttribute = _typed_getter(AttributeProto.STRINGS)

    virtualGraph, getVirtualGraph = _tagger(VIRTUAL_GRAPH), _reader(VIRTUAL_GRAPH)
    pipelineStage, getPipelineStage = _tagger(PIPELINE_STAGE), _reader(PIPELINE_STAGE)
    executionPhase, getExecutionPhase = _tagger(EXECUTION_PHASE), _reader(EXECUTION_PHASE)
    hasVirtualGraph, hasPipelineStage = _asker(VIRTUAL_GRAPH), _asker(PIPELINE_STAGE)
    hasExecutionPhase = _asker(EXECUTION_PHASE)
    recomputeOutput = _tagger(RECOMPUTE)
    schedulePriority = _tagger("__schedule_priority")

    def nameScope(self, name: str) -> _Block:
        return _Block(lambda: self._changed("_scope", f"{self._scope}{name}/"))

    def getNameScope(self, name: str = "") -> str:
        return self._scope + name

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node already has the attribute {attributeName!r}")
        value = np.asarray(attributeValue)
        plain = (value.astype(np.int64) if value.dtype == bool else value).tolist()
        kind = AttributeProto.INTS if plain == [] else None
        attribute = helper.make_attribute(attributeName, plain, attr_type=kind)
        self._node(nodeOutputNames).attribute.append(attribute)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        attribute = self._attribute(attributeName, nodeOutputNames)
        self._node(nodeOutputNames).attribute.remove(attribute)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [attribute.name for attribute in self._node(nodeOutputNames).attribute]

    def recomputeOutputInBackwardPass(
        self, nodeOutputNames: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        self.addNodeAttribute(RECOMPUTE, int(value), nodeOutputNames)

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        return bool(self._attribute(RECOMPUTE, nodeOutputNames).i == RecomputeType.Recompute)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        names = sorted(prefs)
        self.addNodeAttribute(INPLACE_NAMES, names, nodeOutputName)
        self.addNodeAttribute(INPLACE_PRIORITIES, [float(prefs[x]) for x in names], nodeOutputName)

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        self.addNodeAttribute(EXCLUDED_PATTERNS, list(patternNames), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        if mode not in ("input_channels", "reducing_dim", "output_channels", "none"):
            raise popart_exception(f"{mode!r} is no way to serialize a MatMul")
        if mode != "none":
            self.addNodeAttribute("__serialize_matmul_mode", mode, nodeOutputName)
            self.addNodeAttribute("__serialize_matmul_factor", factor, nodeOutputName)
            self.addNodeAttribute("__serialize_matmul_precision", keep_precision, nodeOutputName)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self.addNodeAttribute("__partials_type", partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        if not self.nodeHasAttribute("__partials_type", nodeOutputName):
            return "FLOAT"
        return str(_value(self._attribute("__partials_type", nodeOutputName)))

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        share = float(availableMemoryProportion)
        if not 0 < share <= 1:
            raise popart_exception(f"availableMemoryProportion must be in (0, 1], not {share}")
        self.addNodeAttribute("__available_memory_proportion", share, nodeOutputName)

    def outputTensorLocation(self, nodeOutputNames: Any = None, value: Any = None) -> _Block | None:
        """Where an IPU keeps a tensor. One argument gives a `with` block."""
        return self._tagging({}) if value is None or nodeOutputNames is None else None

    def setEnableConvDithering(self, nodeOutputName: Outputs, value: int) -> None:
        self.addNodeAttribute("__enable_conv_dithering", int(value), nodeOutputName)

    def _tagging(self, tags: Mapping[str, Any]) -> _Block:
        return _Block(lambda: self._changed("_tags", {**self._tags, **tags}))

    @contextlib.contextmanager
    def _changed(self, field: str, value: Any) -> Iterator[None]:
        before = getattr(self, field)
        setattr(self, field, value)
        try:
            yield
        finally:
            setattr(self, field, before)

    def _node(self, outputs: Outputs) -> onnx.NodeProto:
        """The node that has the one id among its outputs, or exactly the set as its outputs."""
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._producers.get(min(names, default=""))
        if node is None or not (isinstance(outputs, str) or names == set(node.output)):
            raise popart_exception(f"no node has exactly the outputs {sorted(names)}")
        return node

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        found: list[AttributeProto] = [
            each for each in self._node(outputs).attribute if each.name == name
        ]
        if not found:
            raise popart_exception(f"the node has no attribute {name!r}")
        return found[0]
