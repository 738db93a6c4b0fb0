"""The verifier, which runs after every stage of every test, notices planted faults."""

import dataclasses

import numpy as np
import pytest

import benday
from benday import compiler, ops
from benday.cpu import jit
from benday.ops.folding import evaluate
from benday.ops.prepared import PACK, PANEL_CONV, PANEL_MATMUL
from benday.passes.verifier import faults


def packed_product(state):
    (op,) = state.ir.ops_of_type("MatMul")
    assert op.primitive is PANEL_MATMUL
    return op


def widen_the_product(state):
    packed_product(state).attributes["columns"] += 64


def restride(**changes):
    def plant(state):
        result = packed_product(state).result
        result.strided = dataclasses.replace(result.strided, **changes)

    return plant


def store_nothing(state):
    next(x for x in state.groups[state.ir.main] if packed_product(state) in x.ops).results = []


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (widen_the_product, "is not a 8 x 69 matrix in panels"),
        (restride(offset=1), "reaches outside"),
        (restride(strides=(1, 1)), "two of its indices are one element"),
        (store_nothing, "which no earlier group stores"),
        (lambda state: state.groups[state.ir.main].reverse(), "which no earlier group stores"),
        (lambda state: state.groups[state.ir.main].pop(), "do not hold each of its ops once"),
    ],
)
def test_a_planted_fault_is_noticed(plant, fault, monkeypatch):
    class Planted(Exception):
        pass

    def observe(stage, state):
        if stage == "schedule":
            assert faults(stage, state) == []
            plant(state)
            raise Planted(faults(stage, state))

    ir = benday.Ir()
    product = ir.main.input("x", "float32", ["n", 8]) @ ir.main.constant(np.eye(8, 5), "float32")
    ir.main.outputs = [ops.softmax(product, -1)]
    monkeypatch.setattr(compiler, "observers", [observe])
    with pytest.raises(Planted, match=fault):
        compiler.prepare(ir, benday.Options(), jit.host_target())


def test_products_by_panels_mean_the_plain_ones():
    random, packing = np.random.default_rng(0), {"panel": 4, "dtype": np.dtype(np.float64)}
    left, right = random.standard_normal((2, 3, 7)), random.standard_normal((1, 7, 6))
    product = evaluate(PANEL_MATMUL, [left, evaluate(PACK, [right], packing)], {"columns": 6})
    np.testing.assert_allclose(product, left @ right)

    x, filters = random.standard_normal((1, 4, 9)), random.standard_normal((2, 5, 2, 3))
    panels = evaluate(PACK, [filters.transpose(0, 3, 2, 1).reshape(2, 6, 5)], packing)
    geometry = {"strides": (1,), "dilations": (1,), "pads": ((0, 0),), "groups": 2}
    convolved = evaluate(PANEL_CONV, [x, panels], {"columns": 5, "sizes": (3,), **geometry})
    windows = np.lib.stride_tricks.sliding_window_view(x.reshape(2, 2, 9), 3, -1)
    expected = np.einsum("gcpt,goct->gop", windows, filters).reshape(1, 10, 7)
    np.testing.assert_allclose(convolved, expected)
