"""Every element-wise primitive in every type, at awkward values, for any back end."""

import ml_dtypes
import numpy as np

from benday.errors import ModelError
from benday.ir.graph import Ir
from benday.ir.primitive import PRIMITIVES, Kind
from benday.ir.types import extreme, is_float
from benday.ops.apply import apply
from lanes import assert_same

FLOATS = [
    *("float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
]
INTEGERS = ["int4", "uint4", "int2", "uint2"]


def every_code(name):
    size = np.dtype(name).itemsize
    return np.arange(256**size).astype(f"u{size}").view(name)


TYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("int4", "uint4", "float16", "bfloat16", "float8_e5m2", "float32", "float64"),
]
APPROXIMATE = {
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Tanh",
    "Sigmoid",
    "Erf",
    "Sin",
    "Cos",
    "Atan2",
    "Pow",
}


def awkward(dtype):
    if is_float(dtype):
        sizes = np.array([0, 1e-40, 0.3, 0.5, 1, 1.5, 2, 2.5, 7, 200, 7e4, 2**31, 2.0**63, np.inf])
        return np.array([np.nan, *sizes, *-sizes]).astype(dtype)
    low, high = extreme(dtype, highest=False), extreme(dtype, highest=True)
    numbers = [low, high, high - 1, -9, -2, -1, 0, 1, 2, 3, 7, 8, 9, 16, 31, 32, 63, 64]
    return np.array([number for number in numbers if low <= number <= high], dtype)


def operands_of(dtype):
    values = awkward(np.dtype(dtype))
    left, right = np.repeat(values, len(values)), np.tile(values, len(values))
    return [left, right, np.arange(len(left)) % 3 == 0]


def ops_on(dtype):
    """Every element-wise op that accepts the type, with the positions of its operands."""
    ir = Ir()
    tensors = [ir.main.input(None, kind, [1]) for kind in (dtype, dtype, "bool")]
    same_size = [
        x for x in TYPES[:9] + TYPES[11:] if np.dtype(x).itemsize == np.dtype(dtype).itemsize
    ]
    variants = {
        "Cast": [{"dtype": np.dtype(name)} for name in TYPES],
        "Bitcast": [{"dtype": np.dtype(name)} for name in same_size if name != "bool"],
        "Scale": [{"factor": 0.3}],
    }
    for name, primitive in PRIMITIVES.items():
        if primitive.kind is not Kind.ELEMENTWISE or name in ("Require", "Narrow"):
            continue
        positions = (2, 0, 1) if name == "Where" else (0, 1) if name in BINARY else (0,)
        for attributes in variants.get(name, [{}]):
            try:
                result = apply(primitive, *(tensors[at] for at in positions), **attributes)
            except ModelError:
                continue
            yield result.producer, positions


BINARY = {
    *("Add", "AddBias", "Sub", "Mul", "Div", "Mod", "Fmod", "Pow", "Max", "Min", "Atan2"),
    *("And", "Or", "Xor", "ShiftLeft", "ShiftRight", "Equal", "Less", "LessEqual"),
}


def assert_meaning(op, operands, found):
    name, kind = f"{op.type} {op.attributes}", op.result.dtype
    expected = op.primitive.meaning_rule(*operands, **op.attributes)
    if op.type in APPROXIMATE and is_float(kind):
        limits = ml_dtypes.finfo(kind)
        steps = 8 if kind.itemsize >= 4 else 1
        np.testing.assert_allclose(
            found.astype(np.float64),
            expected.astype(np.float64),
            rtol=steps * float(limits.eps),
            atol=float(limits.smallest_subnormal),
            err_msg=name,
        )
    else:
        assert_same(found, expected, name, op.type not in ("Max", "Min", "Relu", "Sign"))
