"""Element types between memory and registers.

Small floats convert by bit operations, since LLVM would call a runtime library that is not there.
"""

from __future__ import annotations

import numpy as np

from benday.codegen.formats import decode_bits, encode_bits, register, storage
from benday.cpu.codegen.values import Value, llvm_type
from benday.cpu.target import CpuTarget
from benday.ir.types import FLOAT32, DType, as_dtype, is_half

__all__ = ["decode", "encode", "has_feature", "narrow", "register", "rounded", "storage"]

_UINT16 = np.dtype(np.uint16)


class _Widened(Value):
    """A float32 that came from these bits of a bfloat16, and so goes back at no cost."""

    __slots__ = ("bits",)

    def __init__(self, bits: Value) -> None:
        super().__init__(
            bits.code, decode_bits(bits, as_dtype("bfloat16")).raw, FLOAT32, bits.lanes
        )
        self.bits = bits


def has_feature(target: CpuTarget, x86_name: str) -> bool:
    """Whether the target has an x86 extension that every 64-bit Arm has the like of."""
    return target.is_arm or target.has(x86_name)


def decode(raw: Value, dtype: DType) -> Value:
    """From the storage type to the register type."""
    if dtype == np.float16 and has_feature(raw.code.target, "f16c"):
        return raw.view(dtype).to(FLOAT32)
    return _Widened(raw) if _is_bfloat16(dtype) else decode_bits(raw, dtype)


def encode(value: Value, dtype: DType) -> Value:
    """From the register type to the storage type."""
    if dtype == np.float16 and has_feature(value.code.target, "f16c"):
        return value.to(dtype).view(_UINT16)
    if _is_bfloat16(dtype) and isinstance(value, _Widened):
        return value.bits
    return encode_bits(value, dtype)


def _is_bfloat16(dtype: DType) -> bool:
    return is_half(dtype) and dtype != np.float16


def narrow(value: Value) -> Value:
    """`encode` for bfloat16, in one instruction if there is one. x86's flushes subnormals."""
    code, dtype = value.code, as_dtype("bfloat16")
    if isinstance(value, _Widened) or not any(map(code.target.has, ("avx512bf16", "bf16"))):
        return encode(value, dtype)
    short = code.builder.fptrunc(value.raw, llvm_type(dtype, value.lanes))
    return value.like(short, dtype).view(_UINT16)


def rounded(value: Value, dtype: DType) -> Value:
    """The value as it would be after a trip through memory."""
    return value if register(dtype) == dtype else decode(encode(value, dtype), dtype)
