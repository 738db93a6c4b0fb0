"""Arm's dot and matrix products: in portable form on any processor, and as they are on Arm."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import benday
from benday.compiler import prepare
from benday.cpu import jit
from benday.cpu.kernels import generate
from benday.cpu.target import CpuTarget
from benday.memory.plan import Launch
from benday.ops.integers import byte_conv, byte_matmul
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from quantized_models import in_blocks
from reference import interpret
from test_bfloat16 import Problem, convolutions
from test_small_weights import POISON, assert_product, rounded

HOST = jit.host_target()
N1, V1 = ("dotprod",), ("dotprod", "i8mm", "bf16")
on_both = pytest.mark.parametrize("extensions", [N1, V1], ids=["dotprod", "i8mm"])


def runnable(extensions):
    """An Arm processor uses the instructions that it has."""
    return dataclasses.replace(HOST, lanes=4, registers=32, bfloat16=True, emulated=extensions)


def runner(ir, extensions):
    program = compile_program(ir, POISON, memory_for(runnable(extensions), 2))
    return lambda x: program.run(program.bind([x]), [x])[0]


def arm(extensions, cpu="generic"):
    features = ",".join(f"+{name}" for name in ("neon", *extensions))
    return CpuTarget.with_features("aarch64-unknown-linux-gnu", cpu, features, 1 << 20)


def assembly(ir, target, **options):
    steps = prepare(ir, benday.Options(**options), target).steps
    kernels = [generate(x.group, target).routine for x in steps if isinstance(x, Launch)]
    return "".join(jit.assembly(x, target) for kernel in kernels for x in (kernel, *kernel.needs))


def byte_product(weights):
    ir = benday.Ir()
    left = ir.main.input("left", "uint8", [ir.symbols.new("rows", 9), len(weights)])
    ir.main.outputs = [byte_matmul(left, ir.main.constant(weights))]
    return ir


@on_both
def test_byte_products_are_exact_in_tiles_of_every_height(extensions):
    random = np.random.default_rng(0)
    weights = random.integers(-128, 128, (301, 43), np.int8)
    weights[:, :2] = -128, 127
    run = runner(byte_product(weights), extensions)
    for rows in (*range(1, 12), 150):
        left = random.integers(0, 256, (rows, 301), np.uint8)
        left[0], left[3:4] = 255, 0
        np.testing.assert_array_equal(run(left), left.astype(int) @ weights)


@on_both
def test_a_byte_convolution_is_exact_in_its_padding(extensions):
    random, ir = np.random.default_rng(0), benday.Ir()
    x = random.integers(0, 256, (1, 22, 7, 5), np.uint8)
    filters = ir.main.constant(random.integers(-128, 128, (19, 22, 3, 3), np.int8))
    geometry = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 2)), "groups": 1}
    image = ir.main.input("x", "uint8", x.shape)
    ir.main.outputs = [byte_conv(image, filters, padding=200, **geometry)]
    np.testing.assert_array_equal(runner(ir, extensions)(x), interpret(ir, {"x": x})[0])


@on_both
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, None), (2, 16, "packed"), (8, 16, None), (8, 32, "packed")]
)
def test_small_weights_give_a_row_the_same_bits_alone(bits, block, zeros, extensions):
    model, weights = in_blocks(bits, block, zeros, 4)
    run = runner(benday.load(model), extensions)
    assert_product(run, weights, lambda x: rounded(x, block))
    x = np.random.default_rng(0).standard_normal((7, len(weights)), np.float32)
    np.testing.assert_array_equal(run(x), np.concatenate([run(row[None]) for row in x]))


def test_a_row_in_bfloat16_has_the_same_bits_in_a_tile_of_any_height():
    ours, theirs = Problem(symbolic=True), Problem(symbolic=True, rounds=True)
    for p in ours, theirs:
        p.ir.main.outputs = [p.input(p.size(11), 45) @ p.weight(45, 43)]
    [whole], [expected] = ours.run(runnable(V1)), interpret(theirs.ir, theirs.feeds)
    np.testing.assert_allclose(whole, expected, 0, 1e-5 * abs(expected).max())
    for rows in range(1, 11):
        part = [ours.feeds["x0"][-rows:]]
        [result] = ours.program.run(ours.program.bind(part), part)
        np.testing.assert_array_equal(result, whole[-rows:])


def test_a_convolution_in_bfloat16():
    ours, theirs = Problem(), Problem(rounds=True)
    ours.ir.main.outputs, theirs.ir.main.outputs = convolutions(ours)[:1], convolutions(theirs)[:1]
    [result], [expected] = ours.run(runnable(V1)), interpret(theirs.ir, theirs.feeds)
    np.testing.assert_allclose(result, expected, 0, 1e-5 * abs(expected).max())


def products_in(text):
    """LLVM may swap the operands of usdot, and then writes sudot."""
    return set(re.findall(r"\b[a-z]+(?:dot|mmla)\b", text.replace("sudot", "usdot")))


@pytest.mark.parametrize(
    ("extensions", "expected"), [((), set()), (N1, {"sdot"}), (V1, {"usdot", "usmmla"})]
)
def test_the_byte_tile_has_the_processors_instructions(extensions, expected):
    ir = byte_product(np.eye(64, dtype=np.int8))
    assert products_in(assembly(ir, arm(extensions))) == expected


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("extensions", "expected"), [(N1, {"sdot"}), (V1, {"usdot", "usmmla"})])
def test_small_weights_have_the_processors_instructions(extensions, expected, bits):
    ir = benday.load(in_blocks(bits, 32, None, 4)[0])
    assert products_in(assembly(ir, arm(extensions))) == expected


@pytest.mark.parametrize(("extensions", "expected"), [(N1, set()), (V1, {"bfdot", "bfmmla"})])
def test_bfloat16_has_the_processors_instructions(extensions, expected):
    p = Problem()
    p.ir.main.outputs = [p.computed(9, 64) @ p.weight(64, 32)]
    text = assembly(p.ir, arm(extensions), precision="bfloat16")
    assert products_in(text) == expected
    assert ("bfcvtn" in text) == bool(expected)


def test_a_processors_name_does_not_bring_sve():
    ir = benday.Ir()
    x = ir.main.input("x", "int64", [64])
    ir.main.outputs = [x * x]
    target = arm(V1, "neoverse-v1")
    with_sve = dataclasses.replace(target, features="+sve")
    uses = [bool(re.search(r"\bz\d+\.", assembly(ir, each))) for each in (target, with_sve)]
    assert uses == [False, True]


@pytest.mark.skipif(HOST.triple != "aarch64-unknown-linux-gnu", reason="it is not Linux on Arm")
def test_the_host_has_the_extensions_that_linux_lists():
    listed = Path("/proc/cpuinfo").read_text().split()
    names = {"asimdhp": "fullfp16", "asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
    assert [HOST.has(name) for name in names.values()] == [name in listed for name in names]
