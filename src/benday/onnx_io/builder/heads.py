"""`Builder.replace_head`: a fresh last product, with another number of classes.

The *head* is the last product with a constant weight. Its *tail* is the chain of nodes from there
to an output. Of the tail, what pools or rearranges the scores stays, and the rest goes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benday.errors import ModelError, UnsupportedError
from benday.ir.dimensions import Shape, product
from benday.ir.types import Array, DType
from benday.onnx_io.builder import editing
from benday.onnx_io.builder.editing import Emitter, attribute, describe, operand
from benday.onnx_io.builder.lowered import Lowered
from benday.onnx_io.file.declarations import Declared
from benday.onnx_io.file.tensors import declared_shape, element_type


@dataclass(frozen=True)
class _Product:
    plain: str
    """The operator that does the same in floats."""
    weight: int = 1
    takes: str = "floats"
    """Or "scaled" for bytes with their scale and zero point, or "bytes" for bytes alone."""


_PRODUCTS = {
    "MatMul": _Product("MatMul"),
    "Gemm": _Product("Gemm"),
    "Conv": _Product("Conv"),
    "MatMulNBits": _Product("MatMul"),
    "MatMulBnb4": _Product("MatMul"),
    "DynamicQuantizeMatMul": _Product("MatMul"),
    "QLinearMatMul": _Product("MatMul", 3, "scaled"),
    "QGemm": _Product("Gemm", 3, "scaled"),
    "QLinearConv": _Product("Conv", 3, "scaled"),
    "MatMulInteger": _Product("MatMul", 1, "bytes"),
    "MatMulIntegerToFloat": _Product("MatMul", 1, "bytes"),
    "ConvInteger": _Product("Conv", 1, "bytes"),
}
_CLOSING = {"Softmax", "LogSoftmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
_DROPPED = {*_CLOSING, "QuantizeLinear", "DequantizeLinear", "Identity", "Dropout", "Cast"}
_SCALING = {"Add": 1, "Sub": 1, "Mul": 1, "Div": 1, "QLinearAdd": 3}
"""A bias or a scale is part of the old head. The number is the second operand's position."""
_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "QLinearGlobalAveragePool"}
_POOLS |= {"ReduceMean", "ReduceMax"}
_REARRANGING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice"}
_REARRANGING |= {"GatherND", "Resize", "Upsample"}
_SHAPE_OPERAND = {"Reshape": 1, "Resize": 3}
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}
_SEED = 0
_BY_HAND = "end the model at its features with keep([name]), and add a product with builder.op"


@dataclass(frozen=True)
class _Head:
    product: onnx.NodeProto
    tail: list[onnx.NodeProto]
    output: str

    @property
    def form(self) -> _Product:
        return _PRODUCTS[self.product.op_type]

    @property
    def kept(self) -> list[onnx.NodeProto]:
        return [x for x in self.tail if x.op_type not in _DROPPED and x.op_type not in _SCALING]


def replace_head(model: onnx.ModelProto, types: Mapping[str, onnx.TypeProto], classes: int) -> str:
    """`types` are those that are known of the model's tensors."""
    graph, nodes = model.graph, editing.in_order(model)
    producers = {name: node for node in nodes for name in node.output}
    head = _find(graph, nodes, producers)
    weight = head.product.input[head.form.weight]
    emitter = Emitter.of(model, "head")
    features, typed = _features(head, producers, emitter)
    around = [name for node in head.kept for name in (*node.input, node.output[0])]
    known = types[typed].tensor_type.elem_type
    lowered = Lowered(model, [weight, *around, *([] if known else [typed])])
    width, old_classes = _sizes(head, lowered.shape(weight))
    dtype = element_type(known) if known else lowered.dtype(typed)

    # The old weights may bear the new ones' names, which are thus given once the old ones are gone.
    stand_ins = emitter.fresh("weight"), emitter.fresh("bias")
    scores = _emit_product(head, emitter, features, *stand_ins)
    output = next(info for info in graph.output if info.name == head.output)
    successors, shape = _emit_tail(head, emitter, lowered, scores, output, old_classes, classes)
    scores, code = successors[head.output], helper.np_dtype_to_tensor_dtype(dtype)
    if output.type.tensor_type.elem_type in _FLOATS - {code}:
        code = output.type.tensor_type.elem_type
        scores = emitter.add("Cast", scores, to=code)

    stale = editing.computed_from(nodes, head.product.output)
    ends = editing.ends(model) - stale
    others = [node for node in nodes if successors.keys().isdisjoint(node.output)]
    # A Reshape in the tail may take its sizes from the scores.
    editing.rename(others, successors)
    editing.replace(graph.node, others + emitter.nodes)
    editing.replace(graph.node, editing.in_order(model))
    editing.retain(graph.value_info, lambda info: info.name not in stale)
    editing.prune(model, {*ends, scores})

    taken, prefix = set(editing.names_defined(graph)), "head"
    while not taken.isdisjoint(names := (f"{prefix}.weight", f"{prefix}.bias")):
        prefix = f"new_{prefix}"
    logits = head.output
    if any(node.op_type in _CLOSING for node in head.tail):
        logits = emitter.fresh("logits") if "logits" in taken else "logits"
    editing.rename(graph.node, {scores: logits, **dict(zip(stand_ins, names))})
    values = _fresh_values(head, width, classes, dtype, lowered.shape(weight)[2:])
    graph.initializer.extend(map(numpy_helper.from_array, values, names))
    output.CopyFrom(helper.make_tensor_value_info(logits, code, shape))
    editing.retain(graph.output, lambda info: info.name == logits or info.name not in stale)
    return logits


def _find(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], producers: dict[str, onnx.NodeProto]
) -> _Head:
    """That of the output "logits", or else of the first output that has one."""
    fed = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    varying = editing.computed_from(nodes, fed)
    obstacles = []
    for output in sorted((info.name for info in graph.output), key=lambda name: name != "logits"):
        tail: list[onnx.NodeProto] = []
        node = producers.get(output)
        while node is not None and (earlier := _scores_read(node, tail, varying, producers)):
            tail.insert(0, node)
            node = producers.get(earlier)
        form = None if node is None else _PRODUCTS.get(node.op_type)
        if node is not None and form and operand(node, form.weight) not in {*varying, ""}:
            return _Head(node, tail, output)
        obstacles.append(f"{output!r} comes from {describe(node) if node else 'no node'}")
    raise ModelError(
        "the model ends in no product with a constant weight: "
        + (", and ".join(obstacles[:3]) or "it has no output"),
        hint=_BY_HAND,
    )


def _scores_read(
    node: onnx.NodeProto,
    later: list[onnx.NodeProto],
    varying: set[str],
    producers: dict[str, onnx.NodeProto],
) -> str | None:
    """The input that holds the scores, if the node can be part of a tail."""

    def source(name: str) -> onnx.NodeProto:
        return producers.get(name, onnx.NodeProto())

    if node.op_type in _SCALING:
        pair = [operand(node, 0), operand(node, _SCALING[node.op_type])]
        # Dynamic quantization scales a product of integers by a number that changes.
        casts = [name for name in pair if source(name).op_type == "Cast"]
        scaled = [x for x in casts if source(source(x).input[0]).op_type.endswith("Integer")]
        found = scaled or [name for name in pair if name in varying]
        return found[0] if len(found) == 1 else None
    # SqueezeNet's head is a convolution, a Relu and a pool.
    is_pooled = node.op_type == "Relu" and any(each.op_type in _POOLS for each in later)
    if is_pooled and set(attribute(source(node.input[0]), "kernel_shape", [1])) == {1}:
        return operand(node, 0)
    return operand(node, 0) if node.op_type in _DROPPED | _POOLS | _REARRANGING else None


def _features(
    head: _Head, producers: dict[str, onnx.NodeProto], emitter: Emitter
) -> tuple[str, str]:
    """What the head reads, in floats; and a tensor of the model that has their type."""
    node = head.product
    if head.form.takes == "scaled":
        return emitter.add("DequantizeLinear", *node.input[:3]), node.input[1]
    if head.form.takes == "floats":
        return node.input[0], node.input[0]
    quantizer = producers.get(node.input[0])
    if quantizer is None or not quantizer.op_type.endswith("QuantizeLinear"):
        raise UnsupportedError(
            f"{describe(node)} reads integers that no node before it has quantized", _BY_HAND
        )
    return quantizer.input[0], quantizer.input[0]


def _sizes(head: _Head, weight: Shape) -> tuple[int, int]:
    """The numbers of features and of classes."""
    node = head.product
    if attribute(node, "K") is not None:
        return attribute(node, "K"), attribute(node, "N")
    if head.form.plain == "Conv":
        return int(weight[1]) * attribute(node, "group", 1), int(weight[0])
    if len(weight) != 2:
        raise UnsupportedError(f"the weight of {describe(node)} is no matrix", _BY_HAND)
    width, classes = weight[::-1] if attribute(node, "transB", 0) else weight
    return int(width), int(classes)


def _fresh_values(
    head: _Head, width: int, classes: int, dtype: DType, kernel: Shape
) -> list[Array]:
    """The weight is drawn as PyTorch draws a layer's, and the bias is zero."""
    window = tuple(map(int, kernel)) if head.form.plain == "Conv" else ()
    bound = (width * math.prod(window)) ** -0.5
    weight = np.random.default_rng(_SEED).uniform(-bound, bound, (classes, width, *window))
    weight = weight.T if head.form.plain == "MatMul" else weight
    return [weight.astype(dtype), np.zeros(classes, dtype)]


def _emit_product(head: _Head, emitter: Emitter, features: str, weight: str, bias: str) -> str:
    old = head.product
    # Before opset 7, a bias is broadcast only on request.
    broadcast: dict[str, Any] = {"broadcast": 1} if emitter.opset < 7 else {}
    if head.form.plain == "MatMul":
        return emitter.add("Add", emitter.add("MatMul", features, weight), bias, **broadcast)
    if head.form.plain == "Gemm":
        transposed = attribute(old, "transA", 0)
        return emitter.add("Gemm", features, weight, bias, transA=transposed, transB=1, **broadcast)
    if attribute(old, "channels_last", 0):
        raise UnsupportedError(f"{describe(old)} takes its channels last", _BY_HAND)
    window = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
    given = {x.name: attribute(old, x.name) for x in old.attribute if x.name in window}
    return emitter.add("Conv", features, weight, bias, **given)


def _emit_tail(
    head: _Head,
    emitter: Emitter,
    lowered: Lowered,
    scores: str,
    output: onnx.ValueInfoProto,
    old_classes: int,
    classes: int,
) -> tuple[dict[str, str], Declared | None]:
    """Gives the tensor that succeeds each of the old head and its tail, and the logits' shape."""
    successors = {head.product.output[0]: scores}
    axis, shape = 1 if head.form.plain == "Conv" else -1, declared_shape(output.type.tensor_type)
    for old in head.tail:
        if old in head.kept:
            before, after = lowered.shape(old.input[0]), lowered.shape(old.output[0])
            followed = _class_axis(old, axis % len(before), lowered)
            if followed is None and old_classes == 1:
                # The file squeezes its one score, and now there are several.
                successors[head.output] = scores
                shape = tuple(size if isinstance(size, int) else None for size in before)
                break
            if followed is None:
                raise UnsupportedError(
                    f"{describe(old)} rearranges the head's {old_classes} classes, "
                    f"from the shape {list(before)} to {list(after)}",
                    hint=f"end the model before that node, with keep([{old.input[0]!r}])",
                )
            axis = followed
            scores = _emit_again(old, emitter, lowered, scores, axis, classes)
        successors[old.output[0]] = scores
    if not shape or axis >= len(shape):
        return successors, None
    return successors, (*shape[:axis], classes, *shape[axis % len(shape) + 1 :])


def _emit_again(
    old: onnx.NodeProto, emitter: Emitter, lowered: Lowered, scores: str, axis: int, classes: int
) -> str:
    """A node of the tail, on new scores. `axis` is that of the classes in its result."""
    if old.op_type == "QLinearGlobalAveragePool":
        return emitter.add("GlobalAveragePool", scores)
    node = copy.deepcopy(old)
    node.input[0], node.output[0] = scores, emitter.fresh(f"head/{node.op_type}_output_0")
    position, rank = _SHAPE_OPERAND.get(node.op_type), len(lowered.shape(old.output[0]))
    if position and (sizes := operand(node, position)) and lowered.shape(sizes) != (0,):
        is_classes = np.array(attribute(node, "axes", range(rank))) % rank == axis
        if (known := lowered.constant(sizes)) is not None:
            node.input[position] = emitter.constant(np.where(is_classes, classes, known))
        else:
            node.input[position] = emitter.add("Where", is_classes, classes, sizes)
    emitter.nodes.append(node)
    return str(node.output[0])


def _class_axis(node: onnx.NodeProto, axis: int, lowered: Lowered) -> int | None:
    before, after = lowered.shape(node.input[0]), lowered.shape(node.output[0])
    if node.op_type == "Gather" and axis < attribute(node, "axis", 0) % len(before):
        return axis
    if node.op_type in ("Gather", "GatherND"):
        if node.op_type == "Gather":
            indexed = attribute(node, "axis", 0) % len(before) + 1
        else:
            indexed = attribute(node, "batch_dims", 0) + int(lowered.shape(node.input[1])[-1])
        return axis + len(after) - len(before) if axis >= indexed else None
    if node.op_type == "Transpose":
        return list(attribute(node, "perm", range(len(before))[::-1])).index(axis)
    if node.op_type != "Reshape" and len(before) == len(after):
        return axis if before[axis] == after[axis] else None
    fitting = [each for each, size in enumerate(after) if size == before[axis]]
    if node.op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        fitting = [x for x in fitting if product(after[x + 1 :]) == product(before[axis + 1 :])]
    # Where sizes of 1 leave a choice, the first axis is the batch's.
    fitting = [each for each in fitting if each or before[axis] != 1]
    if not fitting:
        return None
    return fitting[-1] if axis == len(before) - 1 or axis not in fitting else axis
