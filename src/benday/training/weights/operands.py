"""What each input of an operator is for."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import NamedTuple

from benday.onnx_io.file import protos
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.schemas import newest_opset, schema_of

_END = 2**31

VIEWS = {
    *("Cast", "CastLike", "DequantizeLinear", "Expand", "Flatten", "Identity", "QuantizeLinear"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
"""They pass on the elements of their first input."""

ARITHMETIC = {"Add", "Div", "Mul", "Sub"}

MATRICES: dict[str, Container[int]] = {
    **dict.fromkeys(["Einsum", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"], (0, 1)),
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "DeformConv", "FusedConv"], (1,)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (1, 2)),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulBnb4", "MatMulNBits"], (1,)),
    **dict.fromkeys(["MatMulInteger", "MatMulIntegerToFloat", "TransposeMatMul"], (0, 1)),
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], (3,)),
}
"""For each product, where its matrix or filter may be."""

GAINS = {
    "PRelu": 1,
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], 1),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], 1),
}

BIASES = {
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], 2),
    **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "FusedGemm", "Gemm"], 2),
    **dict.fromkeys(["DeformConv", "GRU", "LSTM", "RNN"], 3),
    "LayerNormalization": 2,
}

FIRST_STATES: dict[str, Container[int]] = dict.fromkeys(["GRU", "LSTM", "RNN"], (5, 6))

_SCALES: dict[str, Container[int]] = {
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], (1, 2)),
    **dict.fromkeys(["ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger"], (2, 3)),
    **dict.fromkeys(["GatherBlockQuantized", "MatMulBnb4", "MatMulNBits"], (2, 3)),
    **dict.fromkeys(["QLinearAdd", "QLinearConv", "QLinearMatMul"], (1, 2, 4, 5, 6, 7)),
    **dict.fromkeys(["QLinearAveragePool", "QLinearGlobalAveragePool"], range(1, 5)),
    **dict.fromkeys(["QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"], range(1, 5)),
    "DynamicQuantizeLSTM": range(8, 12),
    "GroupQueryAttention": (12, 13),
    "MatMulIntegerToFloat": range(2, 6),
    "QAttention": (3, 4, 6, 7),
    "QEmbedLayerNormalization": range(8, 18),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "QLinearMul": (1, 2, 4, 5, 6, 7),
    "QLinearWhere": (2, 3, 5, 6, 7, 8),
}
"""The scales and zero points. Gradients pass straight through the other inputs, integers too."""

_ROTARY_TABLES = {
    ("", "RotaryEmbedding"): (1, 2),
    ("com.microsoft", "RotaryEmbedding"): (2, 3),
    ("com.microsoft", "GroupQueryAttention"): (7, 8),
}

_FIRST_WITHOUT_GRADIENT = {
    "BatchNormalization": 3,
    **dict.fromkeys(["CastLike", "Dropout", "Resize", "Tile", "Upsample"], 1),
    **dict.fromkeys(["ArgMax", "ArgMin", "Bernoulli", "BitCast", "Ceil", "Equal", "EyeLike"], 0),
    **dict.fromkeys(["Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less"], 0),
    **dict.fromkeys(["LessOrEqual", "MelWeightMatrix", "Multinomial", "NonMaxSuppression"], 0),
    **dict.fromkeys(["NonZero", "OneHot", "RandomNormalLike", "RandomUniformLike", "Range"], 0),
    **dict.fromkeys(["Round", "Shape", "Sign", "Size"], 0),
}
"""A schema's marks cannot say this: they also deny the gradient of a grid or a DFT's signal."""

SCALE = "it is a scale or a zero point of {}"


def why_no_gradient(node: ModelNode, position: int) -> str | None:
    if node.domain or node.operator in _SCALES:
        return None
    if node.operator == "BatchNormalization" and position >= 3:
        return f"it is a running statistic of {node.describe()}"
    formal = _formal(node.operator, position)
    if position >= _FIRST_WITHOUT_GRADIENT.get(node.operator, _END) or not formal.takes_floats:
        return f"no gradient reaches it through {node.describe()}"
    if node.operator == "Cast" and (to := node.attributes.get("to")) and to.i in _WHOLE_TYPES:
        return f"no gradient reaches it through {node.describe()}"
    return None


def why_setting(node: ModelNode, position: int) -> str | None:
    """Why a constant at this input says how the node works, and is no weight."""
    if node.operator in _SCALES and position in _SCALES[node.operator]:
        return SCALE.format(node.describe())
    if node.operator == "QLinearConcat" and position % 3 != 2:
        return SCALE.format(node.describe())
    if position in _ROTARY_TABLES.get(node.kind, ()):
        return f"it is a table of positions for {node.describe()}"
    if node.domain or node.operator in _SCALES or position in FIRST_STATES.get(node.operator, ()):
        return None
    if (formal := _formal(node.operator, position)).is_setting:
        return (
            f"it is the input {formal.name!r} of {node.describe()}, for which ONNX has no gradient"
        )
    return None


_WHOLE_TYPES = {
    number
    for name, number in protos.TensorProto.DataType.items()
    if "INT" in name or name == "BOOL"
}


class _Formal(NamedTuple):
    name: str = ""
    takes_floats: bool = True
    is_setting: bool = False


@functools.lru_cache(1024)
def _formal(operator: str, position: int) -> _Formal:
    """From the newest schema, since those of old opsets mark nothing."""
    schema = schema_of("", operator, newest_opset())
    if schema is None or not schema.inputs:
        return _Formal()
    formal = schema.inputs[min(position, len(schema.inputs) - 1)]
    marked = formal.differentiation_category == schema.DifferentiationCategory.NonDifferentiable
    return _Formal(formal.name, any("float" in type for type in formal.types), marked)
