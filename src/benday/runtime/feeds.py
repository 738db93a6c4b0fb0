"""A model's inputs and outputs, and the checking of a run's feeds as a whole."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError, ShapeError, suggestion
from benday.ir.types import STRING, Array, DType
from benday.runtime.ports import DENSE, Port

if TYPE_CHECKING:
    from benday.onnx_io.file.model import Model
    from benday.onnx_io.pairs import Pair


class ShapeClashError(InputError, ShapeError):
    """Sizes do not fit together in some node: the feeds are wrong, or else the model is."""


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
                or value.flags.num & DENSE != DENSE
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


def clash(error: ShapeError, values: Mapping[str, Any]) -> ShapeError:
    """The error of a node whose operands do not fit, naming the inputs that led to it."""
    shapes = [f"{name!r} {list(x.shape)}" for name, x in values.items() if hasattr(x, "shape")]
    if not shapes or isinstance(error, ShapeClashError):
        return error
    return ShapeClashError(f"{error.message}\nthe inputs are {', '.join(shapes)}", error.hint)
