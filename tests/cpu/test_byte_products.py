"""The 8-bit product is exact on every instruction set, at the ends of the operands' ranges."""

import dataclasses
import itertools

import numpy as np
import pytest

import benday
from benday.compiler import prepare
from benday.cpu import jit
from benday.cpu.kernels.tile import tile_routine
from benday.cpu.target import CpuTarget
from benday.ir.types import INT32
from benday.ops.integers import byte_matmul
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from lanes import plain_target
from single_nodes import run_node
from specialist_cases import codes

AVX2 = CpuTarget("x86_64-unknown-linux-gnu", "", "+sse2,+ssse3,+avx2", 8, 16)


def product_with(weights):
    ir = benday.Ir()
    left = ir.main.input("left", "uint8", [7, len(weights)])
    ir.main.outputs = [byte_matmul(left, ir.main.constant(weights))]
    return ir


@pytest.mark.parametrize("target", [jit.host_target(), plain_target()], ids=["host", "plain"])
@pytest.mark.parametrize("ends", [(-64, 64), (-65, 64), (-64, 65), (-128, 127)], ids=str)
def test_sums_never_saturate(ends, target):
    weights, left = np.tile(np.int8(ends), (301, 10)), np.full((7, 301), 255, np.uint8)
    program = compile_program(product_with(weights), benday.Options(), memory_for(target, 1))
    [result] = program.run(program.bind([left]), [left])
    np.testing.assert_array_equal(result, left.astype(int) @ weights)


@pytest.mark.parametrize(
    ("features", "largest", "terms", "instruction"),
    [
        ("", 127, 2, "vpmaddwd"),
        ("", 64, 4, "vpmaddubsw"),
        (",+avxvnni", 127, 4, "vpdpbusd"),
        (",+avx512bw", 64, 4, "vpmaddubsw"),
        (",+avx512bw,+avx512vl,+avx512vnni", 127, 4, "vpdpbusd"),
    ],
)
def test_each_processor_gets_its_instruction_and_bytes_stay_bytes(
    features, largest, terms, instruction
):
    lanes = 16 if "avx512" in features else 8
    target = dataclasses.replace(
        AVX2, features=AVX2.features + features, lanes=lanes, registers=2 * lanes
    )
    weights = codes("int8", 64, 64, limit=(-largest, largest))
    [op] = prepare(product_with(weights), benday.Options(), target).ir.ops_of_type(
        "PackedInt8MatMul"
    )
    packed = op.inputs[1]
    assert (op.attributes["terms"], packed.size * packed.dtype.itemsize) == (terms, weights.size)
    assert instruction in jit.assembly(tile_routine(INT32, terms=terms), target)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["int8", "uint8"], repeat=2)))
def test_zero_points_for_each_row_and_column(first, second):
    left, right = codes(first, 2, 5, 67), codes(second, 67, 21)
    rows, columns = codes(first, 2, 5, 1), codes(second, 21)
    result = run_node("MatMulInteger", 10, left, right, rows, columns, constant=(1,))
    np.testing.assert_array_equal(result, (left.astype(int) - rows) @ (right.astype(int) - columns))


def test_vectors_and_empty_matrices():
    vector, matrix = codes("int8", 5), codes("uint8", 5, 3)
    result = run_node("MatMulInteger", 10, vector, matrix)
    np.testing.assert_array_equal(result, (vector.astype(int) @ matrix).astype(INT32), strict=True)
    empty = run_node("MatMulInteger", 10, matrix[:, :0], matrix[:0], np.array(3, np.uint8))
    np.testing.assert_array_equal(empty, np.zeros((5, 3), INT32), strict=True)
