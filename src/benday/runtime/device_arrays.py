"""Tensors that stay on a GPU: feeds, outputs and the tensors of a state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError
from benday.ir.types import STRING
from benday.runtime import dlpack

if TYPE_CHECKING:
    from benday.device import Accelerator, Block
    from benday.ir.types import Array, DType
    from benday.memory.executable import Footprint
    from benday.runtime.feeds import Interface
    from benday.runtime.ports import Port


class DeviceArray:
    """A dense array in a GPU's memory. It may be fed again, and is shared by DLPack.

    `numpy.asarray` copies it to the host.
    """

    def __init__(
        self, backend: Accelerator[Any], block: Any, dtype: DType, shape: Sequence[int]
    ) -> None:
        self._backend, self._block = backend, block
        self.dtype, self.shape = dtype, tuple(shape)
        self._is_writable = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device reaches the host only as a copy")
        array: Array = np.ndarray(self.shape, self.dtype, self._backend.download(self._block))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._backend.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """It is ready for any `stream`, since a run ends only when its work has."""
        device = self.__dlpack_device__()
        if dl_device == dlpack.HOST and (copy or (copy is None and device != dlpack.HOST)):
            return dlpack.exported(np.asarray(self), max_version=max_version)
        if dl_device not in (None, device):
            raise BufferError(f"the array is on the DLPack device {device}, not on {dl_device}")
        shared = empty(self._backend, self.shape, self.dtype) if copy else self
        if copy:
            self._backend.copy([(shared._block, self._block)])
        memory = dlpack.Memory(self._backend.address(shared._block), self.dtype, self.shape, shared)
        return dlpack.exported_from(device, memory, max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back as a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)}>"


ARRAYS = np.ndarray, DeviceArray


def empty(backend: Accelerator[Any], shape: Sequence[int], dtype: DType) -> DeviceArray:
    return DeviceArray(backend, backend.allocate(math.prod(shape) * dtype.itemsize), dtype, shape)


def zeros(backend: Accelerator[Any], shape: Sequence[int], dtype: DType) -> DeviceArray:
    array = empty(backend, shape, dtype)
    backend.clear([array._block])
    return array


def uploaded(backend: Accelerator[Any], array: Array) -> DeviceArray:
    result = empty(backend, array.shape, array.dtype)
    overwrite(result, array)
    return result


def overwrite(destination: DeviceArray, array: Array) -> None:
    with destination._backend.mapped(destination._block, discard=True) as data:
        np.ndarray(destination.shape, destination.dtype, data)[...] = array


def offers(
    backend: Accelerator[Any] | None, footprint: Footprint, positions: range
) -> dict[int, Any] | None:
    """For `Loaded.run`: room on the device for these outputs."""
    if backend is None:
        return None
    return {n: empty(backend, *footprint.outputs[n][:2]) for n in positions}


def with_uploads(backend: Accelerator[Any], results: list[Any], positions: range) -> list[Any]:
    """Strings, sequences and maps stay on the host."""
    return [
        uploaded(backend, x)
        if n in positions and type(x) is np.ndarray and x.dtype != STRING
        else x
        for n, x in enumerate(results)
    ]


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(x) if type(x) is DeviceArray else x for name, x in values.items()}


def _rows(array: DeviceArray, axis: int, start: int, stop: int) -> list[Block]:
    """The pieces that hold these positions of an axis."""
    row = math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize
    return [
        array._block.part((outer * array.shape[axis] + start) * row, (stop - start) * row)
        for outer in range(math.prod(array.shape[:axis]) if start < stop else 0)
    ]


def resized(array: DeviceArray, axis: int, kept: int, extent: int) -> DeviceArray:
    """A copy of the first `kept` positions of an axis, followed by zeros up to `extent`."""
    backend, shape = array._backend, (*array.shape[:axis], extent, *array.shape[axis + 1 :])
    result = (zeros if kept < extent else empty)(backend, shape, array.dtype)
    backend.copy(list(zip(_rows(result, axis, 0, kept), _rows(array, axis, 0, kept))))
    return result


def clear_from(array: DeviceArray, axis: int, start: int) -> None:
    array._backend.clear(_rows(array, axis, start, array.shape[axis]))


def adopted(backend: Accelerator[Any], values: Mapping[str, Any]) -> Mapping[str, Any]:
    """With a `DeviceArray` for each tensor that is on this device, and none for any other."""
    if not isinstance(values, Mapping):
        return values
    return {
        name: value if type(value) is np.ndarray else _adopted(backend, name, value)
        for name, value in values.items()
    }


def _adopted(backend: Accelerator[Any], name: str, value: Any) -> Any:
    if not hasattr(value, "__dlpack_device__"):
        return value
    kind, number = map(int, value.__dlpack_device__())
    if type(value) is DeviceArray:
        return value if (kind, number) == backend.dlpack_device else np.asarray(value)
    if kind != dlpack.CUDA:
        return value
    if (kind, number) != backend.dlpack_device:
        raise InputError(
            f"{name!r} is on cuda:{number}, which is not the session's device",
            hint=f'move it, or make the session with device="cuda:{number}"',
        )
    try:
        memory = dlpack.borrowed(value, backend.dlpack_stream)
    except (BufferError, RuntimeError, TypeError) as error:
        hint = "give a dense tensor that needs no gradient, as from .detach().contiguous()"
        raise InputError(f"{name!r} cannot be used on the device: {error}", hint) from None
    size = math.prod(memory.shape) * memory.dtype.itemsize
    block = backend.borrow(memory.address, size, memory.owner)
    array = DeviceArray(backend, block, memory.dtype, memory.shape)
    array._is_writable = memory.is_writable
    return array


def checked(interface: Interface, feeds: Mapping[str, Any], complete: bool) -> dict[str, Any]:
    """As `Interface.checked`, for feeds that have been `adopted`."""
    if not isinstance(feeds, Mapping):
        return interface.checked(feeds, complete)
    resident = {
        name: _checked(interface.port(name), value)
        for name, value in feeds.items()
        if type(value) is DeviceArray
    }
    others = {name: value for name, value in feeds.items() if name not in resident}
    values = interface.checked(others, complete=False) | resident
    if complete:
        interface.require_all(values)
    return values


def _checked(port: Port, array: DeviceArray) -> Any:
    if "seq" in port.wrappers or port.keys is not None or (port.shape == () and array.ndim):
        return port.converted(np.asarray(array))
    if port.dtype is not None and port.dtype != array.dtype:
        raise InputError(
            f"input {port.name!r} must be {port.dtype.name}, not {array.dtype.name}",
            hint="cast it on the device first",
        )
    port.check_shape(array.shape)
    return array
