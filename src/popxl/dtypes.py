"""Element types."""

from __future__ import annotations

import builtins
import importlib
from typing import Any

import ml_dtypes
import numpy as np

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype[Any], dtype] = {}


class dtype:
    """There is one instance for each type."""

    def __init__(self, name: str, host: np.dtype[Any] | None = None, native: Any = None) -> None:
        self.name = name
        self._host: np.dtype[Any] = np.dtype(name) if host is None else host
        self._native: np.dtype[Any] = np.dtype(native or name)
        """What Benday computes with. It differs from the host's type only for float8."""
        self._is_float8: builtins.bool = host is not None
        self.is_int = self._host.kind in "iu"
        self.is_floating_point = self._host.kind == "f" or self._is_float8
        self.is_complex = self._host.kind == "c"
        self.is_signed = self._host.kind not in "bu"
        _BY_NAME[name] = _BY_NAME[self._native.name] = self
        _BY_NUMPY[self._host] = _BY_NUMPY[self._native] = self

    def as_numpy(self) -> Any:
        return self._host if self._is_float8 else self._host.type

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self._native.name)

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The type that a name, a type of NumPy, PyTorch or Python, or an array stands for."""
        given = type_value if isinstance(type_value, type) else getattr(type_value, "dtype", None)
        given = type_value if given is None else given
        if isinstance(given, type) and issubclass(given, np.generic):
            given = np.dtype(given)
        found = None
        if isinstance(given, dtype):
            found = given
        elif isinstance(given, np.dtype):
            found = _BY_NUMPY.get(given if given.isnative else given.newbyteorder("="))
        elif isinstance(given, type):
            found = _OF_PYTHON.get(given)
        elif isinstance(given, str) or type(given).__module__ == "torch":
            found = _BY_NAME.get(str(given).removeprefix("torch."))
        if found is None:
            raise ValueError(f"{type_value!r:.80} is no element type; try popxl.float32")
        return found

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"


bool = dtype("bool")
int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
half = float16 = dtype("float16")
float = float32 = dtype("float32")
double = float64 = dtype("float64")
complex64, complex128 = dtype("complex64"), dtype("complex128")
float8_143 = dtype("float8_143", np_dtype_float8_143, ml_dtypes.float8_e4m3fnuz)
float8_152 = dtype("float8_152", np_dtype_float8_152, ml_dtypes.float8_e5m2fnuz)

_BY_NAME.update(half=half, float=float, double=double)
_OF_PYTHON: dict[type, dtype] = {builtins.bool: bool, builtins.float: float32, int: int64}
