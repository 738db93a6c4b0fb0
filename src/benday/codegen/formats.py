"""Element types between memory and registers, by bit operations that any device has."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from benday.codegen.values import AnyValue
from benday.errors import UnsupportedError
from benday.ir.types import BOOL, FLOAT32, INT32, DType, is_float, is_signed

_INT8, _UINT8, _UINT16, _UINT32 = map(np.dtype, ("int8", "uint8", "uint16", "uint32"))
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


class _Format(NamedTuple):
    exponent: int
    mantissa: int
    bias: int
    nan: Literal["ieee", "all ones", "minus zero", "none"]
    """Where NaN is. Only "ieee" has infinities."""

    @property
    def sign(self) -> int:
        return 1 << self.exponent + self.mantissa

    @property
    def largest(self) -> int:
        """The code of the largest finite number."""
        reserved = {"ieee": 1 << self.mantissa, "all ones": 1}.get(self.nan, 0)
        return self.sign - 1 - reserved


_FORMATS = {
    "float16": _Format(5, 10, 15, "ieee"),
    "float8_e3m4": _Format(3, 4, 3, "ieee"),
    "float8_e4m3": _Format(4, 3, 7, "ieee"),
    "float8_e4m3fn": _Format(4, 3, 7, "all ones"),
    "float8_e4m3fnuz": _Format(4, 3, 8, "minus zero"),
    "float8_e4m3b11fnuz": _Format(4, 3, 11, "minus zero"),
    "float8_e5m2": _Format(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": _Format(5, 2, 16, "minus zero"),
    "float6_e2m3fn": _Format(2, 3, 1, "none"),
    "float6_e3m2fn": _Format(3, 2, 3, "none"),
    "float4_e2m1fn": _Format(2, 1, 1, "none"),
}


def storage(dtype: DType) -> DType:
    """The plain type that is loaded and stored."""
    if register(dtype) == dtype and dtype != BOOL:
        return dtype
    return _UINT16 if dtype.itemsize == 2 else _UINT8


def register(dtype: DType) -> DType:
    """The type of arithmetic."""
    if is_float(dtype):
        return FLOAT32 if dtype.itemsize < 4 else dtype
    if dtype.kind in "biu":
        return dtype
    return _INT8 if is_signed(dtype) else _UINT8


def decode_bits(raw: AnyValue, dtype: DType) -> AnyValue:
    """From the storage type to the register type."""
    if storage(dtype) == dtype:
        return raw
    if dtype == BOOL:
        return raw.differs(0)
    if not is_float(dtype):
        spare = 8 - _integer_bits(dtype)
        return raw.to(register(dtype)) << spare >> spare
    if dtype.name == "bfloat16":
        return (raw.to(INT32) << 16).view(FLOAT32)
    code = raw.to(INT32)
    if dtype.name == "float8_e8m0fnu":
        return code.equals(255).select(_NAN, (code << 23).maximum(1 << 22)).view(FLOAT32)
    return _decode_float(code, _format(dtype))


def encode_bits(value: AnyValue, dtype: DType) -> AnyValue:
    """From the register type to the storage type. Floats round to nearest even, integers wrap."""
    if storage(dtype) == dtype:
        return value
    if dtype == BOOL:
        return value.to(_UINT8)
    if not is_float(dtype):
        return value.to(_UINT8) & (1 << _integer_bits(dtype)) - 1
    bits = value.view(_UINT32)
    if dtype.name == "bfloat16":
        code = value.differs(value).select(bits >> 16 & 0x8000 | _NAN >> 16, _shorten(bits, 16))
    elif dtype.name == "float8_e8m0fnu":
        # Ties go up. The smallest number is a subnormal float32, so its tie has other bits.
        nearest = (bits < 3 << 21).select(0, (bits + (1 << 22)) >> 23)
        code = (value > 0).select(nearest, 255)
    else:
        code = _encode_float(value, _format(dtype))
    return code.to(storage(dtype))


def _integer_bits(dtype: DType) -> int:
    return int(dtype.name.lstrip("uint"))


def _format(dtype: DType) -> _Format:
    if dtype.name not in _FORMATS:
        raise UnsupportedError(f"tensors of type {dtype.name} are not supported")
    return _FORMATS[dtype.name]


def _shorten(bits: AnyValue, dropped: int) -> AnyValue:
    """Shift right, rounding to nearest even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


def _decode_float(code: AnyValue, form: _Format) -> AnyValue:
    magnitude = code & form.sign - 1
    normal = (magnitude << 23 - form.mantissa) + (127 - form.bias << 23)
    subnormal = magnitude.to(FLOAT32) * 2.0 ** (1 - form.bias - form.mantissa)
    bits = (magnitude < 1 << form.mantissa).select(subnormal.view(INT32), normal)
    if form.nan == "ieee":
        bits = (magnitude > form.largest).select(normal | _INFINITY, bits)
    elif form.nan == "all ones":
        bits = (magnitude > form.largest).select(_NAN, bits)
    elif form.nan == "minus zero":
        bits = code.equals(form.sign).select(_NAN, bits)
    return (code >= form.sign).select(bits | ~_MAGNITUDE, bits).view(FLOAT32)


def _encode_float(value: AnyValue, form: _Format) -> AnyValue:
    bits = value.view(INT32)
    magnitude, sign = bits & _MAGNITUDE, bits >> 31 & form.sign
    normal = _shorten(magnitude - (127 - form.bias << 23), 23 - form.mantissa)
    # Adding a number whose last place is the format's smallest step lets the processor round.
    anchor = np.float32(2.0 ** (24 - form.bias - form.mantissa))
    subnormal = (magnitude.view(FLOAT32) + float(anchor)).view(INT32) - int(anchor.view(INT32))
    code = (magnitude < 128 - form.bias << 23).select(subnormal, normal)
    is_nan = magnitude > _INFINITY
    if form.nan == "minus zero":
        return (code > form.largest).select(form.sign, code.equals(0).select(0, code | sign))
    if form.nan == "none":
        return is_nan.select(sign ^ form.sign, code.minimum(form.largest) | sign)
    code = code.minimum(form.largest + 1)
    if form.nan == "ieee":
        code = is_nan.select(code | 1 << form.mantissa - 1, code)
    return code | sign
