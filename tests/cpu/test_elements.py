import itertools

import numpy as np
import pytest

from benday import ops
from benday.cpu import jit
from benday.cpu.codegen.elements import combine, compute, cost
from benday.cpu.target import CpuTarget
from benday.ir.graph import Ir
from benday.ir.primitive import PRIMITIVES
from element_cases import TYPES, assert_meaning, awkward, operands_of, ops_on
from lanes import assert_same, mapped, mapping

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def all_of(cases):
    return lambda *values: [compute(op, [values[at] for at in places]) for op, places in cases]


def run(cases, arrays, lanes):
    return mapped(all_of(cases), arrays, [op.result.dtype for op, _ in cases], lanes)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_primitive_matches_its_meaning_as_scalar_and_vector(dtype):
    cases, arrays = list(ops_on(dtype)), operands_of(dtype)
    results = zip(cases, run(cases, arrays, 1), run(cases, arrays, 4), strict=True)
    for (op, positions), scalar, vector in results:
        assert_same(vector, scalar, op.type)
        assert_meaning(op, [arrays[at] for at in positions], vector)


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
