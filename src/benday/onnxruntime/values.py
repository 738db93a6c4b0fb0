"""`OrtValue`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.onnxruntime import arrays
from benday.onnxruntime.devices import OrtMemoryInfo, require_cpu
from benday.onnxruntime.errors import InvalidArgument

if TYPE_CHECKING:
    from benday.ir.types import Array


class OrtValue:
    """A dense array, a sequence or a map, or nothing. `type` is the model's name for its type."""

    def __init__(self, value: Any, type: str | None = None) -> None:
        self._value, self._type = value, type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(
                f"a {type(numpy_obj).__name__} is no NumPy array", "convert it with np.asarray"
            )
        return cls(np.asarray(numpy_obj, arrays.dtype_of(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as another type of the same size."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), arrays.dtype_of(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise InvalidArgument(
                f"an array of {array.dtype} cannot be read as {dtype}",
                hint=f"give its bits as uint{8 * dtype.itemsize}",
            )
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(device_type if memory_info is None else memory_info.name)
        return cls(arrays.zeros(shape, element_type))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """It shares the memory of a tensor, or of the one in a capsule."""
        from benday.runtime.dlpack import as_array

        try:
            array = as_array(data) if hasattr(data, "__dlpack__") else arrays.from_capsule(data)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgument(
                f"a {type(data).__name__} cannot be read by DLPack: {error}",
                hint="give a tensor on the CPU, or a capsule that has not been used",
            ) from None
        if not array.flags.c_contiguous:
            raise InvalidArgument("the tensor is not contiguous", "give a contiguous copy")
        return cls(array)

    def numpy(self) -> Array:
        """The tensor itself, not a copy."""
        if not isinstance(self._value, np.ndarray):
            raise InvalidArgument(
                f"this OrtValue holds {self._type if self.has_value() else 'nothing'}, no tensor",
                hint="check is_tensor() first; `run` returns sequences and maps as lists and dicts",
            )
        return self._value

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        from benday.runtime.ports import Port

        if self._type is not None and not self.is_tensor():
            return self._type
        return Port("", self.numpy().dtype, None).info.type

    def element_type(self) -> int:
        from benday.onnx_io.file.protos import TensorProto

        if "map(" in self.data_type():
            raise InvalidArgument(f"{self._type} has no element type", "check is_tensor() first")
        name = self.data_type().rpartition("tensor(")[2].rstrip(")")
        return int(TensorProto.DataType.Value(name.upper()))

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and "map(" not in self.data_type()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in as many elements of the same type, in any shape."""
        target, source = self.numpy(), data.numpy() if isinstance(data, OrtValue) else data
        if not isinstance(source, np.ndarray):
            raise TypeError(f"a {type(data).__name__} is no data: give an array or an OrtValue")
        if source.size != target.size or source.dtype != target.dtype:
            raise InvalidArgument(
                f"{source.dtype}{list(source.shape)} cannot replace {target.dtype}{self.shape()}",
                hint="give as many elements of that type",
            )
        if not target.flags.writeable:
            raise InvalidArgument("this OrtValue is read-only", "make it from a writable array")
        target[...] = source.reshape(target.shape)

    def _get_c_value(self) -> OrtValue:
        """PyTorch's exporter reads small floats from this, by DLPack."""
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **request: Any) -> Any:
        from benday.runtime.dlpack import exported

        return exported(self.numpy(), **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def held_by(value: OrtValue, what: str) -> Any:
    if not isinstance(value, OrtValue):
        raise InvalidArgument(
            f"{what} must be an OrtValue, not a {type(value).__name__}",
            hint="wrap it with OrtValue.ortvalue_from_numpy",
        )
    return value._value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise InvalidArgument(f"{len(src)} tensors cannot be copied into {len(dst)}")
    for position, (source, target) in enumerate(zip(src, dst)):
        held_by(target, f"destination {position}")
        target.update_inplace(source)
