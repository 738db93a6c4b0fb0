"""ONNX's tensors and types as Benday's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benday.errors import ModelError
from benday.ir.types import BOOL, LARGEST_RANK, STRING, Array, DType, TensorType, as_dtype
from benday.onnx_io.file import protos
from benday.onnx_io.file.wrong_files import DAMAGED

_LEADS_TO_TENSORS = {
    "AttributeProto",
    "GraphProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
}
# By their numbers in `TensorProto.DataType`, the types that NumPy has, and the field that lists
# their values. Only the others are worth importing `onnx` and `ml_dtypes` for.
_NATIVE = {
    1: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    10: ("float16", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
}


def element_type(code: int) -> DType:
    """The NumPy type of a `TensorProto.DataType`."""
    if code == protos.TensorProto.STRING:
        return STRING
    if code in _NATIVE:
        return np.dtype(_NATIVE[code][0])
    from onnx import helper

    try:
        return as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(
            f"{code} is no ONNX element type", "use one of onnx.TensorProto.DataType"
        ) from None


def number_type(code: int) -> DType:
    """As `element_type`, for a tensor of a graph, which cannot hold strings."""
    return as_dtype(element_type(code))


def code_of(dtype: DType) -> int:
    """The inverse of `element_type`, for numbers."""
    for code, (name, _) in _NATIVE.items():
        if dtype.name == name:
            return code
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(dtype))


def declared_shape(type: protos.TypeProto.Tensor) -> tuple[int | str | None, ...] | None:
    """Sizes, names, and None for what is left open, which some exporters write as -1."""
    if not type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else str(dim.dim_param) or None
        for dim in type.shape.dim
    )


def type_of(proto: protos.TensorProto) -> TensorType:
    shape = tuple(proto.dims)
    too_large = math.prod(filter(None, shape)) >= 2**60 or len(shape) > LARGEST_RANK
    if too_large or min(shape, default=0) < 0:
        shown = list(shape[: LARGEST_RANK + 1])
        raise ModelError(f"tensor {proto.name!r} has the impossible shape {shown}")
    return TensorType(element_type(proto.data_type), shape)


def _values_field(code: int) -> str:
    if code == protos.TensorProto.STRING:
        return "string_data"
    return _NATIVE[code][1] if code in _NATIVE else "int32_data"


@functools.cache
def bit_width(dtype: DType) -> int:
    """The bits of an element in a file, which packs the types that are narrower than a byte."""
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(narrow[1]) if narrow and dtype.itemsize == 1 else 8 * dtype.itemsize


def check_length(proto: protos.TensorProto, place: tuple[int, int] | None) -> None:
    """Refuse a tensor whose data does not fit its shape. `place` is that of data set aside."""
    type = type_of(proto)
    size, bits = math.prod(proto.dims), bit_width(type.dtype)
    if type.dtype != STRING and (place is not None or proto.HasField("raw_data")):
        given = len(proto.raw_data) if place is None else place[1]
        needed, unit = (size * bits + 7) // 8, "bytes"
    else:
        given = len(getattr(proto, _values_field(proto.data_type)))
        needed, unit = (size * bits + 7) // 8 if bits in (2, 4) else size, "values"
    if given != needed:
        raise ModelError(
            f"tensor {proto.name!r} has {given} {unit} of data, but {type} needs {needed}",
            hint=DAMAGED,
        )


def decode(proto: protos.TensorProto, raw: Array | None) -> Array:
    """The value of a tensor, whose data is the bytes `raw` if it has been set aside."""
    dtype = type_of(proto).dtype
    if dtype == STRING:
        return decoded(proto.string_data, f"tensor {proto.name!r}").reshape(tuple(proto.dims))
    if raw is not None and bit_width(dtype) >= 8:
        array = raw.view(dtype).reshape(tuple(proto.dims))
    elif proto.data_type in _NATIVE and not proto.HasField("segment"):
        array = _listed(proto, dtype).reshape(tuple(proto.dims))
    else:
        from onnx import numpy_helper

        if raw is not None:
            proto = protos.TensorProto(dims=proto.dims, data_type=proto.data_type)
            proto.raw_data = raw.tobytes()
        array = numpy_helper.to_array(proto).astype(dtype, copy=False)
    # Kernels rely on a boolean's byte being 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype == BOOL else array


def decoded(texts: Iterable[bytes], owner: str) -> Array:
    try:
        return np.fromiter(map(bytes.decode, texts), STRING)
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{owner} holds {error.object[:40]!r}, which is not UTF-8",
            hint="encode the model's strings as UTF-8",
        ) from None


def _listed(proto: protos.TensorProto, dtype: DType) -> Array:
    """The elements that the message itself holds."""
    if proto.HasField("raw_data"):
        return np.frombuffer(proto.raw_data, dtype)
    field = _values_field(proto.data_type)
    if field in ("float_data", "double_data"):
        return np.array(getattr(proto, field), dtype)
    # Whatever is not float32 or float64 is listed by its bits.
    whole = np.array(getattr(proto, field), field.removesuffix("_data"))
    return whole.astype(f"u{dtype.itemsize}").view(dtype)


def fill(proto: protos.TensorProto, raw: bytes | None) -> None:
    """Take away the tensor's data, wherever it lies, and give it `raw`."""
    typed = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
    for field in (*typed, "raw_data", "external_data", "data_location"):
        proto.ClearField(field)
    if raw is not None:
        proto.raw_data = raw


def all_in(model: protos.ModelProto) -> Iterator[protos.TensorProto]:
    """The tensors of all graphs, attributes and functions."""
    pending: list[Any] = [model.graph, *model.functions]
    for proto in pending:
        if isinstance(proto, protos.TensorProto):
            yield proto
            continue
        for field, value in proto.ListFields():
            if field.message_type and field.message_type.name in _LEADS_TO_TENSORS:
                pending += [value] if hasattr(value, "ListFields") else value


def densify(proto: protos.SparseTensorProto, read: Callable[[protos.TensorProto], Array]) -> Array:
    values, indices = read(proto.values), read(proto.indices)
    try:
        if indices.shape not in ((values.size,), (values.size, len(proto.dims))):
            raise ValueError(f"{values.size} values have indices of shape {list(indices.shape)}")
        if indices.min(initial=0) < 0:
            raise ValueError(f"index {indices.min()} is negative")
        dense = np.zeros(tuple(proto.dims), values.dtype)
        if values.dtype == STRING:
            dense.fill("")
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ModelError(
            f"sparse tensor {proto.values.name!r} is malformed: {error}", DAMAGED
        ) from None
    return dense
