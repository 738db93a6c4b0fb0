"""Products in bfloat16 against NumPy on rounded operands, with and without the instructions."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16

import benday
from benday import ops
from benday.compiler import prepare
from benday.cpu import jit
from benday.cpu.kernels import generate
from benday.cpu.kernels.tile import tile_routine
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import example
from benday.ir.types import FLOAT32
from benday.memory.plan import Launch
from benday.ops.products import swap_last
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from reference import interpret
from sampling import sampled

BFLOAT16 = benday.Options(precision="bfloat16", poison=True)
HOST = dataclasses.replace(jit.host_target(), bfloat16=True)
EMULATED = dataclasses.replace(
    HOST, features=HOST.features.replace("+avx512bf16", "-avx512bf16"), lanes=8, registers=16
)
on_both = pytest.mark.parametrize("target", [HOST, EMULATED], ids=["host", "emulated"])


def rounded(array):
    return array.astype(bfloat16).astype(np.float32)


class Problem:
    """A graph on random numbers. With `rounds`, they are those that bfloat16 makes of them."""

    def __init__(self, symbolic=False, rounds=False):
        self.ir, self.feeds, self.random = benday.Ir(), {}, np.random.default_rng(0)
        self.symbolic, self.rounds = symbolic, rounds

    def size(self, value):
        return self.ir.symbols.new("n", value) if self.symbolic else value

    def array(self, shape):
        values = self.random.standard_normal([example(n) for n in shape], np.float32)
        return rounded(values) if self.rounds else values

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.array(shape)
        return self.ir.main.input(name, "float32", shape)

    def computed(self, *shape):
        return ops.relu(self.input(*shape))

    def weight(self, *shape):
        return self.ir.main.constant(self.array(shape))

    def run(self, target, options=BFLOAT16):
        self.program = compile_program(self.ir, options, memory_for(target, 2))
        arrays = list(self.feeds.values())
        return self.program.run(self.program.bind(arrays), arrays)


def matrices(p):
    results = []
    for rows, depth, columns in [(1, 64, 130), (37, 33, 70), (300, 3101, 17)]:
        rows, open_depth = p.size(rows), p.size(depth)
        results += [
            p.input(rows, depth) @ p.weight(depth, columns),
            p.computed(2, rows, depth) @ p.weight(depth, columns),
            p.computed(rows, open_depth) @ swap_last(p.input(columns, open_depth)),
            swap_last(p.computed(open_depth, rows)) @ p.computed(open_depth, columns),
        ]
    return results


def long_sums(p):
    depth = p.size(20001)
    return [swap_last(p.input(depth, 9)) @ p.computed(depth, 40)]


def convolutions(p):
    side, pads = p.size(11), [(1, 1), (1, 2)]
    joined = ops.concat([p.computed(1, 5, side, 6), p.computed(1, 13, side, 6)], 1)
    return [
        ops.conv(p.input(2, 3, side, 13), p.weight(20, 3, 5, 5), pads=pads, strides=[2, 2]),
        ops.conv(p.computed(1, 40, side, 9), p.weight(50, 40, 3, 2), pads=pads),
        ops.conv(p.computed(1, 15, side, 9), p.weight(21, 5, 2, 3), pads=pads, groups=3),
        ops.conv(p.computed(1, 7, side, 9), p.input(35, 7, 3, 3), pads=pads),
        ops.conv(joined, p.weight(8, 18, 1, 1)),
    ]


@on_both
@pytest.mark.parametrize("symbolic", sampled([False, True], 3), ids=["fixed", "open"])
@pytest.mark.parametrize("build", [matrices, long_sums, convolutions])
def test_products_round_their_operands_and_nothing_else(build, symbolic, target):
    ours, theirs = Problem(symbolic), Problem(symbolic, rounds=True)
    ours.ir.main.outputs, theirs.ir.main.outputs = build(ours), build(theirs)
    for result, expected in zip(ours.run(target), interpret(theirs.ir, theirs.feeds), strict=True):
        np.testing.assert_allclose(result, expected, 0, 1e-5 * abs(expected).max(), strict=True)


@on_both
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize(("keys", "width"), [(128, 32), (77, 33), (19, 64)])
@pytest.mark.parametrize("operand", [Problem.input, Problem.computed])
def test_attention(operand, keys, width, symbolic, target):
    p = Problem(symbolic)
    keys = p.size(keys)
    query, key, value = (operand(p, 2, n, width) for n in (p.size(30), keys, keys))
    p.ir.main.outputs = [ops.softmax(query @ swap_last(key) * 0.25, -1) @ value]
    [result] = p.run(target)
    assert [kernel.kind for kernel in p.program.kernels].count("attention") == 1

    arrays = (np.maximum(x, 0) if operand is Problem.computed else x for x in p.feeds.values())
    query, key, value = (rounded(x).astype(float) for x in arrays)
    weights = np.exp(query @ key.swapaxes(1, 2) * 0.25)
    expected = weights / weights.sum(-1, keepdims=True) @ value
    # Each weight is rounded once more, by at most one part in 256.
    np.testing.assert_allclose(result, expected, 0, abs(value).max() / 256)


@on_both
def test_an_odd_row_does_not_reach_into_the_next(target):
    p = Problem()
    p.ir.main.outputs = [p.computed(4, 17) @ p.weight(17, 8)]
    p.feeds["x0"][2, 0] = np.inf
    [result] = p.run(target)
    assert np.isfinite(result).all(1).tolist() == [True, True, False, True]


@on_both
def test_a_loop_packs_a_matrix_that_changes(target):
    def build(p):
        matrix, rows, body = p.input(33, 40), p.input(5, 2, 33), p.ir.create_graph("body")
        with body:
            trip, going = body.input("trip", "int64", []), body.input("going", "bool", [])
            largest = body.input("largest", "float32", [2, 40])
            body.outputs = [going, ops.maximum(largest, ops.take(rows, trip) @ matrix)]
        p.ir.main.outputs = ops.loop(body, [p.input(2, 40) * 0], 5)
        return p

    # Without rewrites, the product stays in the loop.
    options, theirs = dataclasses.replace(BFLOAT16, rewrites=[]), build(Problem(rounds=True))
    [result] = build(Problem()).run(target, options)
    np.testing.assert_allclose(result, interpret(theirs.ir, theirs.feeds)[0], 1e-5, 1e-5)


def two_layers():
    p = Problem()
    hidden = ops.relu(p.input(64, 256) @ p.weight(256, 512))
    p.ir.main.outputs = [hidden @ p.weight(512, 256)]
    return p


def test_weights_and_activations_take_two_bytes():
    plan = prepare(two_layers().ir, BFLOAT16, HOST)
    between = [x for x, buffer in plan.buffers.items() if buffer.place in ("arena", "weight")]
    assert sorted((x.dtype.name, x.size) for x in between) == [
        ("bfloat16", 64 * 512),
        *[("bfloat16", 256 * 512)] * 2,
    ]


def test_a_processor_without_the_instructions_stays_in_float32():
    target = dataclasses.replace(HOST, bfloat16=False)
    np.testing.assert_array_equal(
        two_layers().run(target), two_layers().run(target, benday.Options())
    )


def test_geometry_masks_transforms_and_what_is_floored_stay_in_float32():
    p = Problem()
    p.ir.main.outputs = [
        p.input(50, 1) @ p.input(1, 32),
        p.input(3, 40) @ p.ir.main.constant(np.tri(40, dtype=np.float32)),
        p.input(3, 40) @ np.float32(np.cos(np.outer(range(40), range(40)) * np.pi / 20)),
        ops.floor(p.input(30, 40) @ p.weight(40, 30) * 10),
    ]
    for result, expected in zip(p.run(HOST), p.run(HOST, benday.Options()), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_the_inner_loop_has_the_instruction():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512bf16"
    target = CpuTarget("x86_64-unknown-linux-gnu", "", features, 16, 32, bfloat16=True)
    text = jit.assembly(tile_routine(FLOAT32, terms=2), target)
    assert "vdpbf16ps" in text and "vfmadd" not in text


def test_the_portable_form_compiles_for_aarch64():
    target, p = CpuTarget("aarch64-unknown-linux-gnu", "", "+neon", 4, 32, True), two_layers()
    steps = prepare(p.ir, BFLOAT16, target).steps
    routines = [generate(step.group, target).routine for step in steps if isinstance(step, Launch)]
    objects = jit.compile_routines(routines, target).values()
    assert {int.from_bytes(code[18:20], "little") for code in objects} == {183}


def test_an_unknown_precision_is_refused():
    with pytest.raises(benday.InputError, match=r"(?s)'bf16'.*float32, tf32, bfloat16"):
        benday.Options(precision="bf16")
