"""Every thread of a run follows the caller's floating-point mode."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, where the mode that the pool starts under can be chosen.
SCRIPT = """
import ctypes, sys
import numpy as np
import benday

libc = ctypes.CDLL(None)
WORD, BITS = int(sys.argv[2]), int(sys.argv[3])

def flush(on):
    environment = (ctypes.c_uint32 * 16)()
    libc.fegetenv(environment)
    environment[WORD] = environment[WORD] | BITS if on else environment[WORD] & ~BITS
    libc.fesetenv(environment)

ir = benday.Ir()
x = ir.main.input("x", "float32", [1 << 21])
ir.main.outputs = [x * x]
session = benday.InferenceSession(ir, threads=4)
session.compile()
x = np.full(1 << 21, 1e-20, np.float32)
first = sys.argv[1] == "True"
for on in (first, not first, first):
    flush(on)
    expected = (x * x).view(np.int32)
    assert expected.any() != on
    for _ in range(20):
        assert (session.run(None, {"x": x})[0].view(np.int32) == expected).all(), on
"""
# The word of the C library's fenv_t that holds MXCSR or FPCR, and its bits for flushing.
FLUSHING = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}


@pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in FLUSHING, reason="fenv_t is unknown"
)
@pytest.mark.parametrize("at_first", [True, False])
def test_subnormal_numbers_are_flushed_by_all_threads_or_none(at_first):
    arguments = map(str, (at_first, *FLUSHING[platform.machine()]))
    child = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
