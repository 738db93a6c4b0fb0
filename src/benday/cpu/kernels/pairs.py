"""The step of the integer tile: a word of two int16 times pairs of int8, summed into int32."""

from __future__ import annotations

import numpy as np

from benday.cpu.formats import has_feature
from benday.cpu.values import Value
from benday.ir.types import INT32

_X86_INSTRUCTIONS = (
    (16, "avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    (8, "avx2", "llvm.x86.avx2.pmadd.wd"),
    (4, "sse2", "llvm.x86.sse2.pmadd.wd"),
)


def multiply_pairs(pairs: Value, word: Value, total: Value) -> Value:
    """For each lane: total + low(pairs) * low(word) + high(pairs) * high(word)."""
    code = pairs.code
    for lanes, feature, name in _X86_INSTRUCTIONS if code.target.triple.startswith("x86") else ():
        if lanes <= pairs.lanes and has_feature(code.target, feature):
            factors, sums = word.splat(lanes).view(np.int16), []
            for start in range(0, pairs.lanes, lanes):
                wide = pairs.shuffle(range(start, start + lanes)).view(np.int8).to(np.int16)
                sums.append(code.call(name, wide, factors, returns=INT32, lanes=lanes))
            return total + _joined(sums)
    # Arm has an instruction for each of these two: multiply 16 bits and add to 32.
    total = total + (pairs << 8 >> 8).to(INT32) * word.to(np.int16).to(INT32)
    return total + (pairs >> 8).to(INT32) * (word >> 16).to(np.int16).to(INT32)


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]
