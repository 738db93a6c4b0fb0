"""Seeds on the host."""

from __future__ import annotations

import math

import numpy as np

from popart.tensors import Array

MAX_UINT64 = 2**64 - 1


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high word, then the low one."""
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"{num} is not from 0 to {MAX_UINT64}")
    return divmod(int(num), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < 2**32 and 0 <= b < 2**32):
        raise ValueError(f"{a} and {b} must both be from 0 to {2**32 - 1}")
    return int(a) << 32 | int(b)


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> Array:
    """Seed tensors' values. Each `offset` gives an independent set."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas, 2)
    source = np.random.SeedSequence(uint64_to_two_uint32(seed), spawn_key=[offset])
    return source.generate_state(math.prod(shape), np.uint32).reshape(shape).squeeze()
