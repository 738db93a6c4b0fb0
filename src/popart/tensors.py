"""Types and shapes of tensors, and their form in files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from popart.enums import DataType
from popart.errors import popart_exception

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

_SPELLED_OTHERWISE = {
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
    "BFLOAT16": ml_dtypes.bfloat16,
    "FLOAT8_143": ml_dtypes.float8_e4m3fnuz,
    "FLOAT8_152": ml_dtypes.float8_e5m2fnuz,
    "STRING": object,
}
_DTYPES: dict[DataType, DType] = {
    each: np.dtype(_SPELLED_OTHERWISE.get(each.name, each.name.lower()))
    for each in DataType
    if each is not DataType.UNDEFINED
}
_DATA_TYPES = {dtype: each for each, dtype in _DTYPES.items()}
_WITH_TYPED_FIELDS = ("float32", "int32", "int64")
_TAG_OF_FLOAT_DATA = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])


def data_type(given: Any) -> DataType:
    """The type that a name such as "FLOAT", a NumPy type or a `DataType` stands for."""
    if isinstance(given, DataType):
        return given
    if isinstance(given, str) and given in DataType.__members__:
        return DataType[given]
    if given is None:
        raise TypeError("a data type is missing")
    try:
        return _DATA_TYPES[np.dtype(given).newbyteorder("=")]
    except (TypeError, KeyError):
        names = " ".join(DataType.__members__)
        raise popart_exception(f"unknown data type {given!r}; the types are {names}") from None


def numpy_type(given: Any) -> DType:
    if data_type(given) is DataType.UNDEFINED:
        raise popart_exception("a tensor cannot have the type UNDEFINED")
    return _DTYPES[data_type(given)]


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def are_one_type(first: DType, second: DType) -> bool:
    """PopART computes 64-bit integers as 32-bit ones, so programs mix the two."""
    return {first.name, second.name} in ({"int32", "int64"}, {"uint32", "uint64"})


class TensorInfo:
    """`TensorInfo(dtype, shape)`, or `TensorInfo(array)`."""

    def __init__(
        self, dtype: Any = None, shape: Iterable[int] | None = None, *, dataType: Any = None
    ) -> None:
        dataType = dataType if dtype is None else dtype
        if shape is None:
            array = np.asarray(dataType)
            if array.dtype.kind in "OSU":
                raise TypeError("TensorInfo takes an array, or a type and a shape")
            dataType, shape = array.dtype, array.shape
        self._type, self._shape = data_type(dataType), [int(extent) for extent in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * numpy_type(self._type).itemsize

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"{self} has no dimension {i}")
        return self._shape[i]

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        return numpy_type(self._type).name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self._type.name!r}, {self._shape})"


class InputShapeInfo:
    """The types and shapes of inputs, where the model lacks them."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self._infos[tensorId] = info

    def get(self, tensorId: str) -> TensorInfo:
        if tensorId not in self._infos:
            raise popart_exception(f"no shape was added for {tensorId!r}")
        return self._infos[tensorId]

    def has(self, tensorId: str) -> bool:
        return tensorId in self._infos


def encode(value: Any, name: str = "") -> onnx.TensorProto:
    """Programs read `float_data` and its kin directly, so `raw_data` is for the other types."""
    array = np.asarray(value)
    array = array.astype(numpy_type(array.dtype), copy=False)
    if array.dtype.name not in _WITH_TYPED_FIELDS:
        return numpy_helper.from_array(array, name)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=code, dims=array.shape)
    if array.dtype == np.float32:
        # On the wire the two fields differ only in their tag, and a list of floats is far slower.
        raw = onnx.TensorProto(raw_data=array.astype("<f4").tobytes()).SerializeToString()
        tensor.MergeFromString(_TAG_OF_FLOAT_DATA + raw[1:])
    else:
        getattr(tensor, f"{array.dtype.name}_data").extend(array.ravel().tolist())
    return tensor


def encode_sparse(value: Any) -> onnx.SparseTensorProto:
    if isinstance(value, onnx.SparseTensorProto):
        return value
    array = np.asarray(value)
    flat = array.ravel()
    kept = np.flatnonzero((flat != 0) | np.signbit(flat))
    return helper.make_sparse_tensor(encode(flat[kept]), encode(kept), array.shape)


def decode_sparse(sparse: onnx.SparseTensorProto) -> Array:
    try:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        coordinates = indices.T if indices.ndim == 2 else np.unravel_index(indices, dense.shape)
        places = np.ravel_multi_index(tuple(coordinates), dense.shape)
        dense.flat[places] = values.reshape(places.shape)
    except (TypeError, ValueError) as error:
        name = sparse.values.name
        raise popart_exception(f"sparse tensor {name!r} is malformed: {error}") from None
    return dense


def unpack(tensor: onnx.TensorProto) -> None:
    """Mend a tensor of narrow elements whose bytes PopART's own writer packed into `int32_data`."""
    if not tensor.int32_data:
        return
    width, count = (
        helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize,
        math.prod(tensor.dims),
    )
    if width < 4 and count > len(tensor.int32_data) >= count * width / 4:
        tensor.raw_data = np.array(tensor.int32_data, "<i4").tobytes()[: count * width]
        tensor.ClearField("int32_data")
