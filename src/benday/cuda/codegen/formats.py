"""Element types between a GPU's memory and its registers."""

from __future__ import annotations

import numpy as np

from benday.codegen import formats
from benday.cuda.codegen.values import Value
from benday.ir.types import FLOAT32, DType, is_half


def storage(dtype: DType) -> DType:
    """The type that is loaded and stored."""
    return dtype if is_half(dtype) else formats.storage(dtype)


def pointer_type(dtype: DType) -> str:
    stored = storage(dtype)
    letters = "bf" if stored.name == "bfloat16" else stored.kind.replace("f", "fp")
    return f"*{letters}{8 * stored.itemsize}"


def decode(raw: Value, dtype: DType) -> Value:
    """From the storage type to the register type."""
    if dtype == np.float16:
        return raw.to(FLOAT32)
    return formats.decode_bits(raw.view(formats.storage(dtype)), dtype)


def encode(value: Value, dtype: DType) -> Value:
    """The reverse. Triton's interpreter rounds wrongly to bfloat16, so that goes by bits too."""
    if dtype == np.float16:
        return value.to(dtype)
    return formats.encode_bits(value, dtype).view(storage(dtype))


def rounded(value: Value, dtype: DType) -> Value:
    """The value as it would be after a trip through memory."""
    return value if formats.register(dtype) == dtype else decode(encode(value, dtype), dtype)
