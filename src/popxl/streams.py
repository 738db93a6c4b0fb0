"""Streams between the host and a program."""

from __future__ import annotations

from collections.abc import Iterable

from popxl import dtypes
from popxl.context import gmg, scoped
from popxl.tensor import TensorSpec


class Stream:
    def __init__(self, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> None:
        main = gmg()
        self.spec = TensorSpec(shape, dtype)
        self.shape, self.dtype = self.spec.shape, self.spec.dtype
        self.tensor_id = main._names.claim(scoped(name, main))
        self._ir = main.ir

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype.name} {self.shape}]"


class HostToDeviceStream(Stream):
    pass


class DeviceToHostStream(Stream):
    pass


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    return HostToDeviceStream(shape, dtype, name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    return DeviceToHostStream(shape, dtype, name or "d2h_stream")
