"""The steps of the integer tiles, which sum the terms in a 32-bit word with one instruction."""

from __future__ import annotations

import numpy as np
from llvmlite import ir as llvm

from benday.cpu.codegen.values import Value
from benday.cpu.target import CpuTarget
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
        # Any Arm has an instruction for each of these lines: multiply 16 bits and add to 32.
        total = total + (columns << 8 >> 8).to(INT32) * word.to(INT16).to(INT32)
        return total + (columns >> 8).to(INT32) * (word >> 16).to(INT16).to(INT32)
    return columns.piecewise(min(target.lanes, _widest(target)), _step, word, total)


def _widest(target: CpuTarget) -> int:
    """The most words that one of x86's integer instructions takes."""
    return 16 if target.has("avx512bw") else 8 if target.has("avx2") else 4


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


class ByteSums:
    """In each lane, sums of products of four unsigned codes up to `largest` with four int8.

    The int8 are never -128.
    """

    def __init__(self, start: Value, largest: int) -> None:
        self._total, self._largest, self._target = start, largest, start.code.target
        self._pairs: list[Value] = []
        """Sums in 16 bits, of which x86 can add several before it must widen them."""

    def add(self, codes: Value, word: Value) -> None:
        target, code, lanes = self._target, codes.code, codes.lanes
        words = word.splat(lanes)
        on_x86 = target.has("ssse3") and lanes <= _widest(target)
        if on_x86 and target.sums_bytes:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            self._total = code.call(name, self._total, codes, words, returns=INT32, lanes=lanes)
        elif on_x86 and self._largest > 127:
            low, high = (ByteSums(x, 15) for x in (self._total, code.constant(0, INT32, lanes)))
            low.add(codes & 0x0F0F0F0F, word)
            high.add(codes >> 4 & 0x0F0F0F0F, word)
            self._total = low.total() + (high.total() << 4)
        elif on_x86:
            if (len(self._pairs) + 1) * 2 * 127 * self._largest >= 2**15:
                self.total()
            operands = codes.view(np.uint8), words.view(np.int8)
            pairs = code.call(_MULTIPLY_BYTES[lanes], *operands, returns=INT16, lanes=2 * lanes)
            self._pairs.append(_opaque(self._pairs[-1] + pairs) if self._pairs else pairs)
        else:
            for shift in range(0, 32, 8):
                self._total += (codes >> shift & 255) * (word << 24 - shift >> 24)

    def total(self) -> Value:
        if self._pairs:
            code, lanes = self._total.code, self._total.lanes
            shorts = self._pairs[-1], code.constant(1, INT16, 2 * lanes)
            self._total += code.call(_MULTIPLY_SHORTS[lanes], *shorts, returns=INT32, lanes=lanes)
            self._pairs = []
        return self._total
