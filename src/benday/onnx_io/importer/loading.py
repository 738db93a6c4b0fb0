"""A whole model as one `Ir`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from benday import ops
from benday.errors import Error, InputError, ShapeError, UnsupportedError
from benday.ir.dimensions import Dim, pin, substitute
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import STRING, Array, is_float
from benday.onnx_io.file.constants import held_in
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.file.tensors import declared_shape, element_type
from benday.onnx_io.importer.control import CONTROL
from benday.onnx_io.importer.importer import Importer, Operand, only_tensors
from benday.onnx_io.importer.main_scope import MainScope
from benday.onnx_io.importer.measuring import Measurements, Text
from benday.onnx_io.importer.registry import NeedsPython, NeedsText, NeedsValue, Unmeasured
from benday.onnx_io.importer.resolver import Custom, Resolver
from benday.onnx_io.lowerings.sequences import OpenLength
from benday.onnx_io.objects import is_text

_ONLY_IN_A_SESSION = "an InferenceSession runs such a model, but it cannot be loaded or trained"
_MEND = "end the graph before this node, or restate the node with fixed shapes and a mask"


def load(
    model: Any,
    shapes: Mapping[str, Sequence[Dim | str]] | None = None,
    lowerings: Custom | None = None,
    training: bool = False,
    *,
    outputs: Sequence[str] | None = None,
    examples: Mapping[str, Array] | None = None,
    variables: Collection[str] | None = None,
    dropout: bool | None = None,
    live_statistics: bool | None = None,
    random_key: Callable[[Graph], Tensor] | None = None,
    wide: bool = True,
) -> Ir:
    """An ONNX model as an `Ir`, in whose main graph every tensor keeps its name.

    `shapes` replaces the shapes of inputs; a string in one names a size that may change. `examples`
    are arrays for inputs: their axes that the file leaves open stay open, and the `Ir` serves all
    shapes that lower as these do. `lowerings` adds operators.

    With `training` the float initializers are variables, or else exactly the initializers and
    float Constant nodes in `variables`.
    With `outputs` these tensors are the outputs, and only the nodes that they need are lowered.
    `dropout` makes Dropout drop, and `live_statistics` makes BatchNormalization use and store the
    batch's statistics; False stops them, and None leaves it to the model. `random_key(main_graph)`
    gives the int64 scalar that random operators draw from; by default it counts the runs, and
    follows the seed of the session that runs the `Ir`.
    Half-precision values stay float32 between nodes; without `wide`, each op rounds its result.
    """
    importer = Importer(
        Resolver(model if isinstance(model, Model) else Model(model), lowerings),
        CONTROL,
        dropout=dropout,
        live_statistics=live_statistics,
        random_key=random_key,
        wide=wide,
    )
    return lower_model(importer, shapes or {}, outputs, examples or {}, variables, training)


def lower_model(
    importer: Importer,
    shapes: Mapping[str, Sequence[Dim | str]],
    outputs: Sequence[str] | None,
    examples: Mapping[str, Array],
    variables: Collection[str] | None,
    training: bool = False,
    measured: Mapping[str, Array] | None = None,
) -> Ir:
    """As `load`. With `measured`, sizes may depend on data.

    A size or a host op's result that it lacks raises `Unmeasured`, with the probe for it.
    """
    operators, model, source = importer.operators, importer.model, importer.model.graph
    wanted = source.outputs if outputs is None else tuple(outputs)
    # A sequence is no tensor, and one whose rows are read in place could not be lowered.
    named = [name for name, x in source.producers.items() if x.operator != "SplitToSequence"]
    nodes = source.needed([*wanted, *named] if outputs is None else wanted)
    operators.check(nodes)
    ir = importer.ir
    scope = _NamedScope(importer, source, _missing)
    scope.results = frozenset(wanted)
    scope.measurements = None if measured is None else Measurements(ir.main, measured)
    read = {*wanted, *(name for node in nodes for name in node.reads)}
    scope.used = source.producers if outputs is None else read
    for name in shapes.keys() - set(source.inputs):
        raise InputError(f"the model has no input {name!r}", f"it has {list(source.inputs)}")
    held = dict(source.initializers)
    if others := [name for name in variables or () if name not in held]:
        in_nodes = held_in(model.proto.graph)
        for name in sorted(others):
            if name not in in_nodes:
                raise InputError(f"the model has no initializer or float Constant node {name!r}")
            held[name] = in_nodes[name]
        nodes = [node for node in nodes if held.keys().isdisjoint(node.outputs)]
    for name in source.inputs:
        if measured is not None and name in examples and _is_text(examples[name]):
            scope.texts[name] = Text(name)
        elif name in shapes or name in examples or name not in source.initializers:
            tensor = scope.values[name] = _input(scope, name, shapes.get(name), examples.get(name))
            # The guards of an `Ir` can hold whole numbers only.
            if name in examples and not is_float(tensor.dtype):
                scope.examples[tensor] = examples[name]
    for name, proto in held.items():
        if name not in scope.values:
            type, data = model.stored(proto)
            if type.dtype == STRING:
                continue
            varies = training and is_float(type.dtype) if variables is None else name in variables
            scope.values[name] = ir.main.stored(type, data, name if varies else None).named(name)
    try:
        for node in nodes:
            scope.require(node)
    except Unmeasured as need:
        scope.finish(need.tensors)
        raise
    results = []
    for name in wanted:
        try:
            results.append(scope.find(name))
        except NeedsText:
            raise UnsupportedError(
                f"output {name!r} holds strings or maps",
                f"{_ONLY_IN_A_SESSION}; ask only for tensors of numbers",
            ) from None
    for name, result in zip(wanted, results):
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"output {name!r} is a sequence", _ONLY_IN_A_SESSION)
    return scope.finish(only_tensors(results))


class _NamedScope(MainScope):
    results: frozenset[str]
    """The names that a tensor must bear as its own, not only answer to."""

    def define(self, name: str, value: Operand) -> None:
        if name in self.results and isinstance(value, Tensor) and not value.name.startswith("%"):
            value = ops.identity(value)
        super().define(name, value)

    def require(self, node: ModelNode) -> None:
        """Lower the node, or say why no single graph can hold it."""
        if isinstance(need := self.advance(node), OpenLength):
            substitute(need.size, lambda symbol: pin(symbol.dim))
            need = self.advance(node)
        if need:
            raise _no_single_graph(node, need)

    def finish(self, outputs: Sequence[Tensor]) -> Ir:
        for name, value in self.exact.items():
            self.graph[name].dims = value.astype(np.int64).astype(object)
        return self.importer.finish(outputs)


def _no_single_graph(node: ModelNode, need: NeedsPython | NeedsValue) -> Error:
    if isinstance(need, NeedsValue):
        reason = f"a shape depends on the value of {need.tensor.describe()}"
    elif need.cause is not None and not isinstance(need.cause, ShapeError):
        return type(need.cause)(f"{node.describe()}: {need.cause.message}", need.cause.hint)
    elif need.culprit in (None, node.describe()):
        reason = need.reason
    else:
        reason = f"{need.culprit}: {need.reason}"
    mend = need.mend if isinstance(need, NeedsPython) else None
    return UnsupportedError(
        f"{node.describe()} cannot be part of a single graph: {reason}",
        f"{mend or _MEND}; an InferenceSession runs the model as it is",
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, dict) or is_text(value)


def _missing(name: str) -> Tensor:
    raise InputError(f"the model has no tensor named {name!r}")


def _input(
    scope: MainScope, name: str, shape: Sequence[Dim | str] | None, example: Array | None
) -> Tensor:
    declared = scope.source.declared[name]
    if not declared.HasField("tensor_type"):
        raise UnsupportedError(f"input {name!r} is no tensor", _ONLY_IN_A_SESSION)
    if element_type(declared.tensor_type.elem_type) == STRING:
        raise UnsupportedError(f"input {name!r} holds strings", _ONLY_IN_A_SESSION)
    labels = declared_shape(declared.tensor_type)
    if shape is None and example is not None:
        shape = scope.open_sizes(name, example.shape, labels or ())
    if shape is None:
        if labels is None:
            raise InputError(f"the model gives no shape for input {name!r}", "give it in shapes=")
        shape = [f"{name}[{axis}]" if x is None else x for axis, x in enumerate(labels)]
    return scope.graph.input(name, element_type(declared.tensor_type.elem_type), shape)
