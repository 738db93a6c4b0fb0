"""The step of the integer tile, which sums the terms in a 32-bit word with one instruction."""

from __future__ import annotations

import numpy as np
from llvmlite import ir as llvm

from benday.cpu.codegen.values import Value
from benday.ir.types import INT16, INT32

_MULTIPLY_SHORTS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_MULTIPLY_BYTES = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


def multiply_words(columns: Value, word: Value, total: Value) -> Value:
    """`total` plus, in each lane, the product of the int8 in `columns` with the terms in `word`.

    An int16 column has two terms, and meets two int16. An int32 has four, and meets four uint8.
    """
    target = columns.code.target
    if not target.has("sse2"):
        # Arm has an instruction for each of these lines: multiply 16 bits and add to 32.
        total = total + (columns << 8 >> 8).to(INT32) * word.to(INT16).to(INT32)
        return total + (columns >> 8).to(INT32) * (word >> 16).to(INT16).to(INT32)
    lanes = min(target.lanes, 16 if target.has("avx512bw") else 8 if target.has("avx2") else 4)
    parts = [range(start, start + lanes) for start in range(0, columns.lanes, lanes)]
    sums = [_step(columns.shuffle(part), word.splat(lanes), total.shuffle(part)) for part in parts]
    while len(sums) > 1:
        sums = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(sums[::2], sums[1::2])]
    return sums[0]


def _step(columns: Value, words: Value, total: Value) -> Value:
    code, lanes, signed = total.code, total.lanes, columns.view(np.int8)
    if columns.dtype == INT16:
        shorts = signed.to(INT16), words.view(INT16)
    elif code.target.sums_bytes:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return code.call(name, total, words, columns, returns=INT32, lanes=lanes)
    else:
        name = _MULTIPLY_BYTES[lanes]
        pairs = code.call(name, words.view(np.uint8), signed, returns=INT16, lanes=2 * lanes)
        shorts = pairs, code.constant(1, INT16, 2 * lanes)
    return _opaque(total + code.call(_MULTIPLY_SHORTS[lanes], *shorts, returns=INT32, lanes=lanes))


def _opaque(vector: Value) -> Value:
    """No instruction. LLVM would regroup the integer sums, and run out of registers for them."""
    signature = llvm.FunctionType(vector.raw.type, [vector.raw.type])
    return vector.like(vector.code.builder.asm(signature, "", "=v,0", [vector.raw], False))
