"""The device that the tests of the CUDA back end run on, and its kernels as compiled code."""

import os

from benday.cuda.cubins import compile_sources
from benday.cuda.target import A100, H100

DEVICE = os.environ.get("BENDAY_TEST_DEVICE", "cuda-emulator")
"""`make gpu` sets it to "cuda"."""

TARGETS = A100, H100


def sources_of(program):
    """Each of its distinct kernels."""
    return program._executable.code.sources


def compiled(sources, target):
    """Their cubins, each of which must fit the target's shared memory."""
    cubins = compile_sources(sources, target.architecture)
    for cubin in cubins:
        assert cubin.shared_memory <= target.shared_memory, cubin.name
    return cubins
