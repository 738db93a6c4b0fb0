"""The emulator and the compiler, on sources that are written by hand."""

import ml_dtypes
import numpy as np
import pytest

from benday.cuda.devices import Dispatch
from benday.cuda.emulator import the_emulator
from benday.cuda.kernel import Source
from benday.cuda.memory import DeviceMemory
from gpus import TARGETS, compiled

HEADER = "import triton\nimport triton.language as tl\n@triton.jit\n"
SCALE = """def scale(x, y, count):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + at, at < count, 0.0)
    tl.store(y + at, values / values.sum(0) + tl.zeros([16], tl.float32), at < count)
"""
SQUARE = """def square(x, y):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    values = tl.load(x + at).to(tl.bfloat16)
    tl.store(y + at, tl.dot(values, values))
"""
scale = Source("scale", HEADER + SCALE, ("*fp32", "*fp32", "i32"), (0, 1), 1, 1)
square = Source("square", HEADER + SQUARE, ("*fp32", "*fp32"), (0, 1), 4, 1)


def launched(source, blocks, x, *integers, shift=0):
    memory = DeviceMemory(the_emulator())
    given, result = memory.allocate(x.nbytes, "x"), memory.allocate(x.nbytes, "y")
    memory.write(given, x.reshape(-1).view(np.uint8))
    arguments = np.array([given.address + shift, result.address, *integers])
    memory.stream.launch(Dispatch(source, blocks, arguments))
    return memory.read(result).view(x.dtype).reshape(x.shape)


def test_one_process_interprets_and_compiles():
    x = np.arange(1, 21, dtype=np.float32)
    expected = np.r_[x[:16] / x[:16].sum(), x[16:] / x[16:].sum()]
    np.testing.assert_array_equal(launched(scale, 2, x, 20), expected)
    for target in TARGETS:
        scaling, squaring = compiled([scale, square], target)
        assert f".target sm_{target.architecture}" in scaling.ptx
        assert "mma" in squaring.ptx and "mma" not in scaling.ptx
        assert (scaling.threads, squaring.threads) == (32, 128)
        assert squaring.registers > scaling.registers > 0 == squaring.spills
    np.testing.assert_array_equal(launched(scale, 2, x, 20), expected)


def test_bfloat16_is_rounded_and_multiplied_as_on_a_gpu():
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    rounded = x.astype(ml_dtypes.bfloat16).astype(np.float64)
    np.testing.assert_allclose(launched(square, 1, x), rounded @ rounded, atol=1e-4)


def test_what_would_fault_on_a_gpu_is_caught():
    x = np.ones(20, np.float32)
    with pytest.raises(AssertionError, match="outside"):
        launched(scale, 2, x, 21)
    with pytest.raises(AssertionError, match="argument 0 is not aligned"):
        launched(scale, 1, x, 4, shift=4)
