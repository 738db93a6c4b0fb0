"""What an exporter's names and metadata say about where a constant or a node came from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from benday.onnx_io.file import protos
from benday.onnx_io.file.structure import ModelNode

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"

# PyTorch writes "PARAMETER target='w'", and once wrote "<InputKind.PARAMETER: 2>, ... target='w'".
_SIGNED = re.compile(r"\b(PARAMETER|BUFFER|CONSTANT_TENSOR)\b[^\n]{0,999}?target='([^']*)'")
_QUOTED = re.compile(r"'([^']*)'")
_LITERAL = re.compile(r"(.*/)?Constant(_\d+)?_output_0_*")
_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*|\d+(\.\w+)+")
_PARAMETER = re.compile(r".*[._](weight|bias)|weight|bias|.*\.[wb]_\d+")
# Without a gain, what Keras' batch normalization multiplies by is made of the variance alone.
_STATISTIC = re.compile(r"(.*\.)?running_(mean|var)|.*/batchnorm/Rsqrt:0")
_GAIN_OR_BIAS_NODE = re.compile(r"/(BiasAdd|batchnorm/(add|mul))(_\d+)?$")
_FOLDED_BY_TF2ONNX = re.compile(r"const_fold_opt__\d+")
_ZEROS = re.compile(r".*/zeros(_like)?(_\d+)?:0")
_PREPROCESSING = re.compile(r"(^|/)(rescaling|normalization)(_\d+)*/")


class Provenance:
    def __init__(self, model: protos.ModelProto) -> None:
        graph = model.graph
        signature = _property(graph.metadata_props, _SIGNATURE)
        self._kinds = {target: kind for kind, target in _SIGNED.findall(signature)}
        self._sources = {
            value.name: _QUOTED.findall(text)
            for value in (*graph.initializer, *graph.value_info)
            if self._kinds and (text := _property(value.metadata_props, _FOLDED_FROM))
        }
        self._scopes = {
            output: text
            for node in graph.node
            if (text := _property(node.metadata_props, _SCOPES))
            for output in node.output
        }
        self.from_pytorch = model.producer_name == "pytorch"
        self._state = set() if signature or self._scopes else _traced_state(model)

    def parameters(self, name: str) -> list[str]:
        """The source model's parameters of which the exporter says that it made this constant."""
        if name in self._kinds:
            return [name] if self._kinds[name] == "PARAMETER" else []
        # Batch normalization, folded into a filter, adds a bias that is named after the filter.
        sources = [name.removesuffix("_bias"), *self._sources.get(name, ())]
        return [x for x in dict.fromkeys(sources) if self._kinds.get(x) == "PARAMETER"]

    def lost_parameters(self, constants: Iterable[str]) -> list[str]:
        """The listed parameters that none of these constants is known to come from."""
        kept = {x for name in constants for x in self.parameters(name)}
        return [x for x, kind in self._kinds.items() if kind == "PARAMETER" and x not in kept]

    def denial(self, name: str) -> str | None:
        """Why, by the exporter's metadata, a constant without `parameters` is no weight."""
        if name in self._kinds:
            kind = "a buffer" if self._kinds[name] == "BUFFER" else "a plain tensor"
            return f"the exporter says that it is {kind} of the source model, not a parameter"
        if name in self._sources:
            return "the exporter computed it from no parameter of the source model"
        return None

    def accounts_for(self, readers: Iterable[ModelNode]) -> bool:
        """Whether a parameter that only these nodes read would be marked as one."""
        return bool(self._sources) and all(self._scope_text(node) for node in readers)

    def is_state(self, name: str) -> bool:
        """Whether TorchScript's exporter made it from a parameter or a persistent buffer."""
        return name in self._state

    def modules(self, node: ModelNode) -> list[str]:
        """The paths of the modules around a node of the main graph, the innermost last."""
        if text := self._scope_text(node):
            # The last one names the operation.
            path = ["", *_QUOTED.findall(text)[:-1]][-1]
        else:
            path = _module_in(node.name)
        return list(itertools.accumulate(path.split("."), "{}.{}".format)) if path else []

    def _scope_text(self, node: ModelNode) -> str:
        return next((self._scopes[x] for x in node.outputs if x in self._scopes), "")


def _traced_state(model: protos.ModelProto) -> set[str]:
    """The initializers that TorchScript's exporter made from parameters and persistent buffers."""
    names = [tensor.name for tensor in model.graph.initializer]
    outputs = [name for node in model.graph.node for name in node.output]
    # Quantizers sign as the producer, but keep the exporter's Constant nodes.
    has_literals = any(name.startswith("/") and is_literal(name) for name in outputs)
    if not has_literals and model.producer_name != "pytorch":
        return set()
    if has_literals:
        return {name for name in names if _PATH.fullmatch(name) or "::" in name}
    # An optimizer turns literals into initializers, under plain names too, and adds its domains.
    optimized = len(model.opset_import) > 1 or any("/" in name for name in names)
    # It also drops the newer exporter's metadata. Only TorchScript's names tensors by their scopes.
    if optimized and not any(name.startswith("/") for name in outputs):
        return set()
    return {name for name in names if _PATH.fullmatch(name) and ("." in name or not optimized)}


def is_literal(name: str) -> bool:
    """Whether TorchScript's exporter or `Builder` named it, as a number or array in the code."""
    return bool(_LITERAL.fullmatch(name))


def is_named_after_a_node(name: str) -> bool:
    """As exporters and adapters name the numbers that they add. TensorFlow's names end in ":0"."""
    return is_literal(name) or ("/" in name and ":" not in name)


def is_named_as_parameter(name: str) -> bool:
    """By the habits of PyTorch and Paddle."""
    return bool(_PARAMETER.fullmatch(name))


def is_named_as_statistic(name: str) -> bool:
    return bool(_STATISTIC.fullmatch(name))


def is_named_as_zeros(name: str) -> bool:
    """After TensorFlow's operation. A variable is named after the operation that reads it."""
    return bool(_ZEROS.fullmatch(name))


def is_named_as_preprocessing(name: str) -> bool:
    """After one of Keras' layers that prepare an input."""
    return bool(_PREPROCESSING.search(name))


def applies_a_keras_weight(node: ModelNode) -> bool:
    """Whether TensorFlow named it as adding a layer's bias, or as a step of a normalization."""
    return bool(_GAIN_OR_BIAS_NODE.search(node.name))


def is_folded_by_tf2onnx(name: str) -> bool:
    return bool(_FOLDED_BY_TF2ONNX.fullmatch(name))


def _module_in(node_name: str) -> str:
    """ "/body/stage/stage.0/conv/Conv" is in "body.stage.0.conv"."""
    parts: list[str] = []
    for scope in filter(None, node_name.split("/")[:-1]):
        # A numbered child repeats the name of its parent.
        if parts and re.fullmatch(re.escape(parts[-1]) + r"(\.\d+)+", scope):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _property(entries: Iterable[protos.StringStringEntryProto], key: str) -> str:
    return next((str(entry.value) for entry in entries if entry.key == key), "")
