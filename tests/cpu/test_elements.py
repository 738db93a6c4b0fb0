import itertools

import ml_dtypes
import numpy as np
import pytest

from benday import ops
from benday.cpu import jit
from benday.cpu.codegen.elements import combine, compute, cost
from benday.cpu.target import CpuTarget
from benday.errors import ModelError
from benday.ir.graph import Ir
from benday.ir.primitive import PRIMITIVES, Kind
from benday.ir.types import extreme, is_float
from benday.ops.apply import apply
from lanes import assert_same, mapped, mapping

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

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


def all_of(cases):
    return lambda *values: [compute(op, [values[at] for at in places]) for op, places in cases]


def run(cases, arrays, lanes):
    return mapped(all_of(cases), arrays, [op.result.dtype for op, _ in cases], lanes)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_primitive_matches_its_meaning_as_scalar_and_vector(dtype):
    cases, arrays = list(ops_on(dtype)), operands_of(dtype)
    results = zip(cases, run(cases, arrays, 1), run(cases, arrays, 4), strict=True)
    for (op, positions), scalar, vector in results:
        name, kind = f"{op.type} {op.attributes}", op.result.dtype
        expected = op.primitive.meaning_rule(*(arrays[at] for at in positions), **op.attributes)
        assert_same(vector, scalar, name)
        if op.type in APPROXIMATE and is_float(kind):
            limits = ml_dtypes.finfo(kind)
            steps = 8 if kind.itemsize >= 4 else 1
            np.testing.assert_allclose(
                vector.astype(np.float64),
                expected.astype(np.float64),
                rtol=steps * float(limits.eps),
                atol=float(limits.smallest_subnormal),
                err_msg=name,
            )
        else:
            assert_same(vector, expected, name, op.type not in ("Max", "Min", "Relu", "Sign"))


def test_costs_rank_arithmetic_as_processors_do():
    main = Ir().main
    x, wide, whole = (main.input(name, name, [8]) for name in ("float32", "float64", "int32"))
    ranked = [x + x, x / x, ops.exp(x), ops.mod(whole, 3), ops.exp(wide)]
    assert all(a < b for a, b in itertools.pairwise(cost(each.producer) for each in ranked))


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float32", [1, 32, 1]), ("float32", [2, 1, 2]), ("int32", [1, 8, 1])]
)
def test_scalars_meet_vectors(dtype, lanes):
    cases, step = list(ops_on(dtype)), max(lanes)
    arrays = [
        np.repeat(array, step) if width == 1 else np.tile(array, step)
        for array, width in zip(operands_of(dtype), lanes, strict=True)
    ]
    for case, mixed, scalar in zip(
        cases, run(cases, arrays, lanes), run(cases, arrays, 1), strict=True
    ):
        assert_same(mixed, scalar, case[0].type)


@pytest.mark.parametrize(("name", "bound"), list(itertools.product(["Max", "Min"], [6, np.nan])))
def test_a_constant_bound_keeps_nan(name, bound):
    x = awkward(np.dtype(np.float32))

    def bounded(value):
        limit = value.code.constant(bound, value.dtype)
        return [combine(name, value, limit), combine(name, limit, value)]

    for result in mapped(bounded, [x], [x.dtype] * 2):
        assert_same(result, PRIMITIVES[name].meaning_rule(x, np.float32(bound)))


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_every_primitive_compiles_for_arm(dtype):
    cases = list(ops_on(dtype))
    sources = [array.dtype for array in operands_of(dtype)]
    routine = mapping(all_of(cases), sources, [op.result.dtype for op, _ in cases], [4] * 3)
    text = jit.assembly(routine, CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32))
    called = {line.split()[1] for line in text.splitlines() if line.strip().startswith("bl\t")}
    assert called <= set(jit.C_FUNCTIONS)
