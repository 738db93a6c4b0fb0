"""A model's inputs and outputs, and the checking of what is fed to it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday.errors import InputError, ShapeError, UnsupportedError
from benday.ir.types import STRING, Array, DType, is_float, is_integer
from benday.machine import require_memory
from benday.runtime.dlpack import as_array
from benday.runtime.object_feeds import check_map, fed_strings, typed_map

if TYPE_CHECKING:
    import onnx

    from benday.ir.graph import Tensor
    from benday.onnx_io.file.model import Model
    from benday.onnx_io.pairs import Pair

_DENSE = 0x101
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


class ShapeClashError(InputError, ShapeError):
    """Sizes do not fit together in some node: the feeds are wrong, or else the model is."""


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
    if type(array) is np.ndarray and array.flags.num & _DENSE == _DENSE:
        return array
    return np.array(array, STRING if isinstance(array, str) else None, order="C")


class Interface:
    """All that a session knows of a model before it compiles. It holds no `onnx` object."""

    def __init__(
        self, inputs: Iterable[Port], outputs: Iterable[Port], overridable: Iterable[Port] = ()
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.overridable = list(overridable)
        """The initializers that are inputs too."""
        self.ports = {port.name: port for port in (*self.inputs, *self.overridable)}
        self._optional = [x.name for x in self.inputs if x.wrappers[:1] == ("optional",)]
        self.growing: dict[tuple[str, str], Pair] = {}
        """By the names of an input and of an output that is made by appending to it."""
        self.head_sizes: dict[str, int] = {}
        self.rounds_to_int8 = False
        self._accepted: dict[str, tuple[DType, tuple[int, ...]]] = {}

    @staticmethod
    def of_model(model: Model) -> Interface:
        from benday.onnx_io.importer import growth

        graph = model.proto.graph
        inputs = [Port.of_proto(value.name, value.type) for value in graph.input]
        initializers = model.graph.initializers
        interface = Interface(
            [port for port in inputs if port.name not in initializers],
            [Port.of_proto(value.name, value.type) for value in graph.output],
            [port for port in inputs if port.name in initializers],
        )
        interface.growing = growth.growing_pairs(model.graph)
        interface.head_sizes = growth.head_sizes(model)
        interface.rounds_to_int8 = growth.rounds_to_int8(model.graph)
        return interface

    def checked(self, feeds: Mapping[str, Any], complete: bool = True) -> dict[str, Any]:
        """The feeds as dense arrays of the right types. If `complete`, none may be missing."""
        try:
            values = {**feeds}
        except TypeError:
            raise InputError(
                f"the feeds must be a dict, not a {type(feeds).__name__}",
                hint=f"give a value for each of {[port.name for port in self.inputs]}",
            ) from None
        accepted = self._accepted
        for name, value in values.items():
            if (
                type(value) is not np.ndarray
                or accepted.get(name) != (value.dtype, value.shape)
                or value.flags.num & _DENSE != _DENSE
            ):
                values[name] = value = self.port(name).converted(value)
                if type(value) is np.ndarray and value.dtype != STRING:
                    accepted[name] = value.dtype, value.shape
        if len(values) < len(self.ports):
            for name in self._optional:
                values.setdefault(name, None)
            if complete:
                self.require_all(values)
        return values

    def require_all(self, values: Mapping[str, Any]) -> None:
        require_fed([port.name for port in self.inputs], values)

    def port(self, name: str) -> Port:
        if name not in self.ports:
            names = [port.name for port in self.inputs]
            raise InputError(f"the model has no input named {name!r}", suggestion(name, names))
        return self.ports[name]

    def stand_ins(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
        """Arrays that have these shapes but no memory. Inputs of fixed shape may be left out."""
        given = {x.name: x.shape for x in self.inputs if x.is_fixed}
        arrays = {}
        for name, listed in {**given, **shapes}.items():
            port = self.port(name)
            if "seq" in port.wrappers or port.dtype is None or port.keys is not None:
                raise InputError(f"input {name!r} needs more than a shape", "run the model instead")
            try:
                arrays[name] = np.broadcast_to(np.zeros((), port.dtype), listed)  # type: ignore[arg-type]
            except (TypeError, ValueError) as error:
                raise InputError(f"{listed!r} is no shape for input {name!r}: {error}") from None
            arrays[name] = port.shaped(arrays[name])
        for port in self.inputs:
            if port.name not in arrays:
                raise InputError(
                    f"the shape of input {port.name!r}, {port.info.shape}, is not fixed",
                    hint="give its sizes in `shapes`",
                )
        return arrays


def require_fed(names: Iterable[str], values: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in values]:
        raise InputError(f"the inputs {missing} are not fed", hint="add them to the feeds")


def suggestion(name: object, known: Sequence[str]) -> str:
    known = list(dict.fromkeys(known))
    if len(known) <= 8:
        return f"use one of {known}"
    close = difflib.get_close_matches(str(name), known)
    return f"did you mean one of {close}?" if close else f"the names begin with {known[:8]}"


def clash(error: ShapeError, values: Mapping[str, Any]) -> ShapeError:
    """The error of a node whose operands do not fit, naming the inputs that led to it."""
    shapes = [f"{name!r} {list(x.shape)}" for name, x in values.items() if hasattr(x, "shape")]
    if not shapes or isinstance(error, ShapeClashError):
        return error
    return ShapeClashError(f"{error.message}\nthe inputs are {', '.join(shapes)}", error.hint)
