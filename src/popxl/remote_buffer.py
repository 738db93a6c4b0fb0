"""Tables of tensors that last across runs."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from popxl import dtypes
from popxl.context import gir
from popxl.tensor import Tensor, TensorSpec
from popxl.utils import as_shape


class RemoteBuffer:
    """Each replica has its own `entries`, which start as zeros."""

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
    ) -> None:
        self._ir = gir()
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self.meta_shape = ()
        self._id = next(self._ir._buffer_ids)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        spec = TensorSpec(tensor_shape, tensor_dtype)
        self.entries, self._spec = entries, spec

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        return self._spec.dtype

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, count: int) -> None:
        if operator.index(count) < 1:
            raise ValueError(f"a remote buffer needs at least one entry, not {count}")
        self._entries = int(count)

    @property
    def meta_shape(self) -> tuple[int, ...]:
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int]) -> None:
        self._meta_shape = as_shape(shape)

    def validate_tensor_matches_buffer(self, t: Tensor) -> None:
        if not self._spec._fits(t):
            raise ValueError(f"{t} does not have the shape and type of {self}")

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self._id} {self.tensor_dtype.name} {self.tensor_shape}]"


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
