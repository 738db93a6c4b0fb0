"""For each operator, the axes along which it treats every position alone. Rows may lie on those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from benday.onnx_io.builder.batching.rows import Batch
from benday.onnx_io.builder.editing import attribute, operand, qualified


class Parallel(NamedTuple):
    """One such axis, by its number in each tensor. An input that is not listed serves all of it."""

    inputs: Mapping[int, int]
    """By position. A negative number says that the input is broadcast."""
    outputs: int | Sequence[int]


Rule: TypeAlias = Callable[[onnx.NodeProto, Batch], Iterable[Parallel]]
RULES: dict[str, Rule] = {}
"""By qualified name."""


def names(standard: str = "", microsoft: str = "", ml: str = "") -> list[str]:
    listed = {"": standard, "com.microsoft.": microsoft, "ai.onnx.ml.": ml}
    return [domain + name for domain, text in listed.items() for name in text.split()]


def _rule(operators: Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def rank_of(node: onnx.NodeProto, batch: Batch, position: int = 0) -> int:
    return len(batch.shape(node.input[position]))


def listed(node: onnx.NodeProto, batch: Batch, name: str, position: int) -> list[int] | None:
    """Whole numbers that one opset has as an attribute, and another as an input."""
    given = attribute(node, name)
    if given is None and operand(node, position):
        given = batch.integers(node.input[position])
    return None if given is None else np.ravel(given).astype(int).tolist()


def _all_but(rank: int, axes: Iterable[int], inputs: Sequence[int] = (0,)) -> list[Parallel]:
    along = {axis % rank for axis in axes}
    return [Parallel(dict.fromkeys(inputs, i), i) for i in range(rank) if i not in along]


def _broadcast(rank: int, inputs: Iterable[int], trailing: int = 0) -> list[Parallel]:
    """The axes of a result of `rank`, without its `trailing` ones."""
    positions = list(inputs)
    return [Parallel(dict.fromkeys(positions, i - rank), i) for i in range(rank - trailing)]


ELEMENTWISE = names(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitCast BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Expm1 Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu RandomNormalLike RandomUniformLike
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan
    Tanh ThresholdedRelu Where Xor""",
    """BiasGelu FastGelu Gelu QuickGelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid
    QLinearWhere""",
)
_SCALARS_FROM = {"Clip": 1, "Dropout": 1}


@_rule(ELEMENTWISE)
def _elementwise(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    inputs = range(_SCALARS_FROM.get(node.op_type, len(node.input)))
    if node.op_type.startswith("QLinear"):
        inputs = range(0, len(node.input) - 2, 3)
    positions = (0, 1, 4) if node.op_type == "QLinearWhere" else inputs
    return _broadcast(len(batch.shape(node.output[0])), positions)


@_rule(names("Expand CastLike"))
def _first_broadcast(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _broadcast(len(batch.shape(node.output[0])), [0])


@_rule(names("QuantizeLinear DequantizeLinear", "QuantizeLinear DequantizeLinear"))
def _quantization(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    if attribute(node, "block_size", 0):
        return []
    per_axis = set(batch.shape(node.input[1])) - {1}
    return _all_but(rank_of(node, batch), [attribute(node, "axis", 1)] if per_axis else [])


@_rule(
    names(
        """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
        GlobalLpPool GlobalMaxPool GroupNormalization ImageScaler InstanceNormalization LpPool LRN
        Multinomial QLinearConv SpaceToDepth STFT""",
        "NhwcMaxPool QLinearAveragePool QLinearConv QLinearGlobalAveragePool",
    )
)
def _first_axis(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [Parallel({0: 0}, 0)]


@_rule(
    names(
        ml="""Binarizer Imputer LinearClassifier LinearRegressor Normalizer OneHotEncoder Scaler
        SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
        ArrayFeatureExtractor"""
    )
)
def _table(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    """A vector is one row of features."""
    return [Parallel({0: 0}, 0)] if rank_of(node, batch) > 1 else []


@_rule(["MaxPool"])
def _max_pool(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    """Its indices count the elements of all rows."""
    return [] if any(node.output[1:]) else [Parallel({0: 0}, 0)]


@_rule(names("GridSample", "GridSample"))
def _grid_sample(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [Parallel({0: 0, 1: 0}, 0)]


@_rule(names(microsoft="FusedConv"))
def _fused_conv(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [Parallel({0: 0, 3: 0}, 0)]


@_rule(["BatchNormalization"])
def _batch_normalization(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    trains = attribute(node, "training_mode", 0) or any(node.output[1:])
    return [] if trains else [Parallel({0: 0}, 0)]


@_rule(
    names(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        "SimplifiedLayerNormalization",
    )
)
def _layer_normalization(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank = rank_of(node, batch)
    leading = range(attribute(node, "axis", -1) % rank)
    return [Parallel({0: i, 1: i - rank, 2: i - rank}, i) for i in leading]


@_rule(names(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_normalization(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [Parallel({0: 0, 1: -rank_of(node, batch)}, 0)]


@_rule(names("Softmax LogSoftmax Hardmax", "QLinearSoftmax"))
def _softmax(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank = rank_of(node, batch)
    if attribute(node, "opset", batch.emitter.opset) >= 13:
        return _all_but(rank, [attribute(node, "axis", -1)])
    return _all_but(rank, range(attribute(node, "axis", -1 if node.domain else 1) % rank, rank))


@_rule(names("LpNormalization TopK"))
def _along_last(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), [attribute(node, "axis", -1)])


@_rule(names("CumSum CumProd"))
def _running(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), batch.integers(node.input[1]))


@_rule(["DFT"])
def _fourier(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    default = [-2 if batch.emitter.opset >= 20 else 1]
    return _all_but(rank_of(node, batch), [*(listed(node, batch, "axis", 2) or default), -1])


@_rule(["MeanVarianceNormalization"])
def _standardization(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), attribute(node, "axes", [0, 2, 3]))


@_rule(names("Trilu", "Trilu"))
def _triangle(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), [-2, -1])


@_rule(["ReverseSequence"])
def _reverse_sequence(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    axis = attribute(node, "batch_axis", 1)
    return [Parallel({0: axis, 1: 0}, axis)]


def _without(rank: int, axes: Iterable[int]) -> list[Parallel]:
    """Where the result lacks these axes."""
    return [each._replace(outputs=i) for i, each in enumerate(_all_but(rank, axes))]


REDUCTIONS = names(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)


@_rule([*REDUCTIONS, "ArgMax", "ArgMin"])
def _reduction(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank = rank_of(node, batch)
    if node.op_type.startswith("Arg"):
        axes = [attribute(node, "axis", 0)]
    else:
        default = [] if attribute(node, "noop_with_empty_axes", 0) else list(range(rank))
        axes = listed(node, batch, "axes", 1) or default
    return (_all_but if attribute(node, "keepdims", 1) else _without)(rank, axes)


@_rule(["Squeeze"])
def _squeeze(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _without(rank_of(node, batch), listed(node, batch, "axes", 1) or ())


@_rule(names("Unsqueeze OneHot"))
def _with_new_axes(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    new = [attribute(node, "axis", -1)]
    if node.op_type == "Unsqueeze":
        new = listed(node, batch, "axes", 1) or []
    old = _all_but(len(batch.shape(node.output[0])), new)
    return [each._replace(inputs={0: i}) for i, each in enumerate(old)]


@_rule(["Transpose"])
def _transpose(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    order = attribute(node, "perm", range(rank_of(node, batch))[::-1])
    return [Parallel({0: source}, i) for i, source in enumerate(order)]


@_rule(names("Concat", "QLinearConcat"))
def _concat(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    pieces = range(2, len(node.input), 3) if node.domain else range(len(node.input))
    return _all_but(len(batch.shape(node.output[0])), [attribute(node, "axis")], pieces)


@_rule(names("Split SplitToSequence"))
def _split(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    keeps = attribute(node, "keepdims", 1) or operand(node, 1)
    return (_all_but if keeps else _without)(rank_of(node, batch), [attribute(node, "axis", 0)])


def sliced_axes(node: onnx.NodeProto, batch: Batch) -> list[int]:
    axes = listed(node, batch, "axes", 3)
    count = len(attribute(node, "starts", ())) or int(batch.shape(node.input[1])[0])
    return [axis % rank_of(node, batch) for axis in (range(count) if axes is None else axes)]


@_rule(["Slice"])
def _slice(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), sliced_axes(node, batch))


@_rule(["Pad"])
def _pad(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank = rank_of(node, batch)
    axes = listed(node, batch, "axes", 3) or range(rank)
    pads = attribute(node, "pads") or batch.lowered.sizes(node.input[1]) or []
    padded = [axis for axis, pad in zip([*axes, *axes], pads) if pad != 0]
    return _all_but(rank, padded) if pads else []


@_rule(names("Resize Upsample"))
def _resize(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    before, after = batch.shape(node.input[0]), batch.shape(node.output[0])
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    if crops or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return _all_but(len(before), axes)
    scales = attribute(node, "scales", [])
    if name := operand(node, 1 if batch.emitter.opset < 11 else 2):
        scales = batch.lowered.example(name)
    changed = [axis for axis, scale in zip(axes, scales) if scale != 1]
    return _all_but(len(before), changed + [x for x in axes if before[x] != after[x]])


def _product(left: int, right: int, position: int, flips: Sequence[int] = (0, 0)) -> list[Parallel]:
    """Of operands of these ranks, the second at `position`, each transposed where `flips` says."""
    stacked = max(left, right, 2) - 2
    axes = []
    for i in range(stacked):
        stacks = [place for place, rank in ((0, left), (position, right)) if rank > 1]
        axes.append(Parallel(dict.fromkeys(stacks, i - stacked - 2), i))
    if left > 1:
        axes.append(Parallel({0: left - 2 + flips[0]}, len(axes)))
    if right > 1:
        axes.append(Parallel({position: right - 1 - flips[1]}, len(axes)))
    return axes


@_rule(names("MatMul", "FusedMatMul TransposeMatMul"))
def _matmul(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0):
        return []
    flips = [attribute(node, name, 0) for name in ("transA", "transB")]
    return _product(rank_of(node, batch), rank_of(node, batch, 1), 1, flips)


@_rule(names("MatMulInteger QLinearMatMul", "MatMulIntegerToFloat"))
def _integer_matmul(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    position = 3 if node.op_type == "QLinearMatMul" else 1
    return _product(rank_of(node, batch), rank_of(node, batch, position), position)


@_rule(names(microsoft="MatMulNBits MatMulBnb4"))
def _packed_matmul(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), [-1])


@_rule(names("Gemm", "FusedGemm QGemm"))
def _gemm(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    right, addend = (3, 6) if node.op_type == "QGemm" else (1, 2)
    flips = [attribute(node, name, 0) for name in ("transA", "transB")]
    axes = _product(2, 2, right, flips)
    return [Parallel({**each.inputs, addend: i - 2}, i) for i, each in enumerate(axes)]


@_rule(["Einsum"])
def _einsum(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." * ("..." in given) + "".join(once)

    def labels(term: str, name: str) -> list[str | int]:
        """The axes of an ellipsis are numbered from its end."""
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - len(batch.shape(name)), 0), *after]

    terms = list(map(labels, given.split(","), node.input))
    return [
        Parallel({i: term.index(label) for i, term in enumerate(terms) if label in term}, axis)
        for axis, label in enumerate(labels(result, node.output[0]))
        if all(term.count(label) < 2 for term in terms)
    ]


@_rule(names("Gather", "GatherBlockQuantized"))
def _gather(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank, depth = rank_of(node, batch), rank_of(node, batch, 1)
    axis = attribute(node, "gather_axis" if node.domain else "axis", 0) % rank
    return [
        *(Parallel({0: i}, i if i < axis else i + depth - 1) for i in range(rank) if i != axis),
        *(Parallel({1: i}, axis + i) for i in range(depth)),
    ]


@_rule(["GatherElements"])
def _gather_elements(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    rank = rank_of(node, batch)
    axis = attribute(node, "axis", 0) % rank
    return [*_all_but(rank, [axis], (0, 1)), Parallel({1: axis}, axis)]


@_rule(names("ScatterElements Scatter"))
def _scatter_elements(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return _all_but(rank_of(node, batch), [attribute(node, "axis", 0)], (0, 1, 2))


@_rule(["GatherND"])
def _gather_nd(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    *places, depth = batch.shape(node.input[1])
    shared = attribute(node, "batch_dims", 0)
    whole = range(shared + int(depth), rank_of(node, batch))
    return [
        *(Parallel({0: i, 1: i} if i < shared else {1: i}, i) for i in range(len(places))),
        *(Parallel({0: axis}, len(places) + i) for i, axis in enumerate(whole)),
    ]


@_rule(["ScatterND"])
def _scatter_nd(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    *places, depth = batch.shape(node.input[1])
    whole = range(int(depth), rank_of(node, batch))
    return [Parallel({0: axis, 2: len(places) + i}, axis) for i, axis in enumerate(whole)]


@_rule(names("RNN GRU LSTM"))
def _recurrence(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    if attribute(node, "layout", 0):
        return [Parallel({0: 0, 4: 0, 5: 0, 6: 0}, 0)]
    return [Parallel({0: 1, 4: 0, 5: 1, 6: 1}, (2, 1, 1))]


@_rule(names("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"))
def _loss(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [Parallel({0: 0, 1: 0}, 0)] if attribute(node, "reduction") == "none" else []


@_rule(names("RotaryEmbedding", "RotaryEmbedding"))
def _rotary_embedding(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    if node.domain:
        # A vector of positions is one offset for all rows.
        return [Parallel({0: 0, 1: 0} if rank_of(node, batch, 1) == 2 else {0: 0}, 0)]
    return [Parallel({0: 0, 3: 0} if operand(node, 3) else {0: 0, 1: 0, 2: 0}, 0)]


_FUSED = {
    "Attention": Parallel({0: 0, 1: 0, 2: 0, 3: -4, 4: 0, 5: 0, 6: 0}, 0),
    "com.microsoft.Attention": Parallel({0: 0, 3: 0, 4: 1, 5: -4}, (0, 1)),
    "com.microsoft.MultiHeadAttention": Parallel({0: 0, 1: 0, 2: 0, 4: 0, 5: -4, 6: 0, 7: 0}, 0),
    "com.microsoft.GroupQueryAttention": Parallel({**dict.fromkeys(range(6), 0), 9: 0, 10: -4}, 0),
    "com.microsoft.EmbedLayerNormalization": Parallel({0: 0, 1: 0, 7: 0, 8: -2}, 0),
}


@_rule(_FUSED)
def _fused(node: onnx.NodeProto, batch: Batch) -> list[Parallel]:
    return [_FUSED[qualified(node)]]
