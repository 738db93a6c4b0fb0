"""One input or output of a model, and the conversion of a value that is fed to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday.errors import InputError, UnsupportedError
from benday.ir.types import STRING, Array, DType, is_float, is_integer
from benday.machine import require_memory
from benday.runtime.dlpack import as_array
from benday.runtime.object_feeds import check_map, fed_strings, typed_map

if TYPE_CHECKING:
    import onnx

    from benday.ir.graph import Tensor

DENSE = 0x101
"""NumPy's flags for an array that is C-contiguous and aligned."""
_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output, spelled as ONNX Runtime spells it."""

    name: str
    shape: list[int | str | None]
    type: str


class Port(NamedTuple):
    """What a model declares for an input or an output. None is something that it leaves open."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    wrappers: tuple[str, ...] = ()
    """Of "optional" and "seq", those that hold the tensor, outermost first."""
    keys: DType | None = None
    """Set for a map, whose values are single elements of `dtype`."""

    @staticmethod
    def of_tensor(tensor: Tensor) -> Port:
        shape = tuple(n if isinstance(n, int) else str(n) for n in tensor.shape)
        return Port(tensor.name, tensor.dtype, shape)

    @staticmethod
    def of_proto(name: str, type: onnx.TypeProto) -> Port:
        from benday.onnx_io.file.tensors import declared_shape, element_type

        wrappers = []
        while (kind := type.WhichOneof("value")) in ("optional_type", "sequence_type"):
            wrappers.append("seq" if kind == "sequence_type" else "optional")
            type = getattr(type, kind).elem_type
        keys = None
        if kind == "map_type":
            keys, type = element_type(type.map_type.key_type), type.map_type.value_type
            kind = type.WhichOneof("value")
        tensor = type.tensor_type
        try:
            if kind not in ("tensor_type", None):
                where = "" if keys is None else " in a map"
                raise UnsupportedError(f"a {kind.removesuffix('_type')}{where} is not supported")
            dtype = element_type(tensor.elem_type) if tensor.elem_type else None
        except UnsupportedError as error:
            raise UnsupportedError(f"{name!r}: {error.message}", error.hint) from None
        shape = declared_shape(tensor) if keys is None else None
        return Port(name, dtype, shape, tuple(wrappers), keys)

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def info(self) -> ValueInfo:
        name = "undefined" if self.dtype is None else self.dtype.name
        type = f"tensor({_ONNX_NAMES.get(name, name.replace('_', ''))})"
        if self.keys is not None:
            type = f"map({_ONNX_NAMES.get(self.keys.name, self.keys.name)},{type})"
        for wrapper in reversed(self.wrappers):
            type = f"{wrapper}({type})"
        return ValueInfo(self.name, [] if "seq" in self.wrappers else list(self.shape or ()), type)

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None:
            return
        pairs = zip(shape, self.shape)
        if len(shape) != len(self.shape) or any(type(b) is int and a != b for a, b in pairs):
            raise InputError(
                f"input {self.name!r} must have the shape {list(self.shape)}, not {list(shape)}",
                hint="the rank and every numbered size must match; named sizes are free",
            )

    def shaped(self, array: Array) -> Array:
        """The array, if its shape is the declared one. Any lone element serves as a scalar."""
        if self.shape == () and array.size == 1:
            return array.reshape(())
        self.check_shape(array.shape)
        return array

    def converted(self, value: Any) -> Any:
        """The value as dense arrays of the declared type. The value itself is never changed."""
        if not self.wrappers and self.keys is not None:
            check_map(self.name, value, self.keys)
            return typed_map(self.name, value, self._array(list(value.values())))
        if not self.wrappers:
            return self.shaped(self._array(value))
        inner = self._replace(wrappers=self.wrappers[1:])
        if self.wrappers[0] == "optional":
            return None if value is None else inner.converted(value)
        if not isinstance(value, list | tuple):
            raise InputError(f"input {self.name!r} is a sequence", hint="feed a list of arrays")
        # The elements of a sequence often differ in shape, whatever the file declares.
        return [inner._replace(shape=None).converted(element) for element in value]

    def _array(self, value: Any) -> Array:
        if self.dtype is not None and self.dtype == STRING:
            return fed_strings(self.name, value)
        is_python = isinstance(value, list | tuple | range) or type(value) in (bool, int, float)
        try:
            array = as_array(value)
        except Exception as error:
            raise InputError(
                f"input {self.name!r} cannot be read as an array: {error}",
                hint="feed a NumPy array, a rectangular nested list or a DLPack object on the CPU",
            ) from None
        given = array.dtype.newbyteorder("=") if array.dtype.kind in "iuf" else array.dtype
        if not (is_float(given) or is_integer(given) or given.kind == "b"):
            raise InputError(
                f"input {self.name!r} must hold numbers, but is a {type(value).__name__} "
                f"that reads as {given.name}",
                hint=f"feed an array of {self.dtype or 'numbers'}",
            )
        wanted = given if self.dtype is None else self.dtype
        require_memory(array.size * wanted.itemsize, f"input {self.name!r}")
        if given == wanted:
            return dense(array.astype(wanted, copy=False))
        problem = f"input {self.name!r} must be {wanted.name}, not {given.name}"
        if is_python or is_integer(given):
            with np.errstate(all="ignore"):
                result = array.astype(wanted)
                unchanged = (result.astype(given) == array) & ((result < 0) == (array < 0))
            if is_float(given) and is_float(wanted):
                # Floats may round, but a list can hold integers among them.
                rounded = np.isnan(result) == np.isnan(array)
                array = np.array(value, object)
                unchanged |= rounded & (
                    np.frompyfunc(lambda x: type(x) is not int, 1, 1)(array) == 1
                )
            if unchanged.all():
                return dense(result)
            problem += f", and casting would change {array[~unchanged].flat[0]}"
        raise InputError(problem, hint=f"cast it with .astype({wanted.name!r}) if that is meant")


def dense(array: Any) -> Array:
    if type(array) is np.ndarray and array.flags.num & DENSE == DENSE:
        return array
    return np.array(array, STRING if isinstance(array, str) else None, order="C")
