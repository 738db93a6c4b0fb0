"""Values that Python must see, in a model that must be one graph.

Gradients cannot cross a cut. So when a lowering needs a size that depends on data, or the result
of a host op, loading ends with a *probe*: a graph that computes only what Python needs for it. The
caller runs the probe and Python's part, and loads again. The results are then hidden inputs, whose
shapes, or values, are symbols. They are known by the place where they are needed, so they mean the
same in every graph that is lowered from the model.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday import ops
from benday.errors import Error, ModelError
from benday.ir.constants import SMALL
from benday.ir.dimensions import Dim, guard, pin
from benday.ir.graph import Graph, Tensor
from benday.ir.types import BOOL, INT64, STRING, Array, is_float, is_integer
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.registry import Unmeasured, fixed, sizes
from benday.ops.elementwise import to_compute_type

_PREFIX = "benday.measured"

Place: TypeAlias = str | tuple[str, ...]
"""The name of a tensor, or the outputs of a node."""


class Text(NamedTuple):
    """Strings or a map, which stay among the caller's values under this name."""

    name: str


class Measurement(NamedTuple):
    """Python's part, which follows a probe. It pickles if its function does."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[int | Text | Array | None, ...]
    """A number is a position among the probe's outputs."""
    node: str
    """What errors blame."""

    def take(self, outputs: Sequence[Array], values: Mapping[str, Any]) -> dict[str, Array]:
        """What to add to `values`, given the probe's `outputs`."""
        arguments = [
            outputs[x] if isinstance(x, int) else values[x.name] if isinstance(x, Text) else x
            for x in self.arguments
        ]
        try:
            with np.errstate(all="ignore"):
                results = self.function(*arguments)
            arrays = [np.array(x, order="C") for x in _listed(results)]
        except Error as error:
            raise type(error)(f"{self.node}: {error.message}", error.hint) from error
        except Exception as error:
            raise ModelError(f"{self.node}: {type(error).__name__}: {error}") from error
        if not arrays:
            raise ModelError(f"{self.node}: its function gave no result")
        return {f"{self.name}{position}": array for position, array in enumerate(arrays)}


def _listed(results: Any) -> Sequence[Any]:
    return results if type(results) is tuple else [results]


@dataclass(frozen=True)
class Measurements:
    """What probes have found, for a scope that runs exactly once in each run of `main`."""

    main: Graph
    values: Mapping[str, Array]
    callers: tuple[tuple[str, ...], ...] = ()
    """The outputs of each node whose body was inlined on the way to this scope."""

    def within(self, node: ModelNode) -> Measurements:
        return Measurements(self.main, self.values, (*self.callers, node.outputs))

    def size(self, node: ModelNode, compute: Callable[[], Tensor]) -> Dim:
        """The one size that a node needs. `compute` adds its ops to a probe."""
        return sizes(self._sizes(node.outputs, lambda: [compute()]))[0]

    def sizes_by(
        self, node: ModelNode, function: Callable[..., Array], *operands: Tensor
    ) -> list[Dim]:
        """The whole numbers that `function` makes of the values of a node's operands."""
        if all(x.role == "constant" or x.dims is not None for x in operands):
            return [int(number) for number in function(*map(fixed, operands)).flat]
        return sizes(self._sizes(node.outputs, lambda: operands, function, node.describe()))

    def holds(self, place: Place, condition: Tensor) -> bool:
        """The graph then serves only runs that give the same answer."""
        (number,) = sizes(self._sizes(place, lambda: [ops.cast(condition, INT64)]))
        return guard(number, "==", 1)

    def known(self, name: str, tensor: Tensor) -> Tensor | None:
        """A tensor of the same value that lowerings can read, if this one may hold sizes."""
        if tensor.dims is not None or not guard(tensor.size, "<=", SMALL):
            return None
        if is_float(tensor.dtype) and tensor.role in ("result", "input"):
            return self._pinned(name, tensor)
        if tensor.role != "result" and not tensor.name.startswith(_PREFIX):
            return None
        if tensor.dtype == BOOL and tensor.size == 1:
            return self.main.constant(np.full((1,) * tensor.rank, self.holds(name, tensor)))
        return self._sizes(name, lambda: [tensor]) if is_integer(tensor.dtype) else None

    def _pinned(self, name: str, floats: Tensor) -> Tensor:
        """Guards hold whole numbers only, so they are on the bits."""
        bits = sizes(self._sizes(name, lambda: [to_compute_type(floats)], _bits))
        value = np.array([pin(x) for x in bits], np.uint16).view(np.float64)
        return self.main.constant(value.reshape([pin(x) for x in floats.shape]), floats.dtype)

    def results(
        self,
        node: ModelNode,
        function: Callable[..., Any],
        operands: Sequence[Tensor | Text | Array | None],
    ) -> list[Tensor | Text]:
        """What Python's `function` gives for a node. No gradient passes, and all sizes are open."""
        names = self._names(node.outputs, lambda: operands, function, node.describe())
        if trace := self.main.ir.trace:
            trace.on_host.add(node.place)
        return [Text(x) if self.values[x].dtype == STRING else self._open(x, node) for x in names]

    def _open(self, name: str, node: ModelNode) -> Tensor:
        if name not in self.main:
            value, new = self.values[name], self.main.ir.symbols.new
            shape = [new(f"size at {node.name}", extent) for extent in value.shape]
            self.main.input(name, value.dtype, shape)
        return self.main[name]

    def _sizes(
        self,
        place: Place,
        operands: Callable[[], Sequence[Tensor]],
        function: Callable[..., Array] = np.asarray,
        blamed: str = "",
    ) -> Tensor:
        (name,) = self._names(place, operands, function, blamed)
        if name not in self.main:
            value = self.values[name]
            dims = [self.main.ir.symbols.new(f"size at {place}", int(x)) for x in value.flat]
            tensor = self.main.input(name, value.dtype, value.shape)
            tensor.dims = np.array(dims, dtype=object).reshape(value.shape)
        return self.main[name]

    def _names(
        self,
        place: Place,
        operands: Callable[[], Sequence[Tensor | Text | Array | None]],
        function: Callable[..., Any],
        blamed: str,
    ) -> list[str]:
        stem = f"{_PREFIX}{[*self.callers, place]}"
        numbered = (f"{stem}{position}" for position in itertools.count())
        if names := list(itertools.takewhile(self.values.__contains__, numbered)):
            if trace := self.main.ir.trace:
                trace.probing.update(self.main.ir.origin_nodes)
            return names
        given, positions = operands(), itertools.count()
        arguments = tuple(next(positions) if isinstance(x, Tensor) else x for x in given)
        tensors = [x for x in given if isinstance(x, Tensor)]
        raise Unmeasured(Measurement(stem, function, arguments, blamed), self.main.ir, tensors)

    def on_host(
        self, node: ModelNode, function: Callable[..., Any], *operands: Tensor | None
    ) -> list[Tensor]:
        """As `results`, for a function of numbers."""
        results = self.results(node, function, operands)
        tensors = [x for x in results if isinstance(x, Tensor)]
        if len(tensors) < len(results):
            raise ModelError("its function must give arrays of numbers")
        return tensors


def _bits(floats: Array) -> Array:
    return floats.astype(np.float64).ravel().view(np.uint16).astype(INT64)


def outermost(tensor: Tensor) -> Tensor:
    """The tensor that a captured one stands for."""
    for outer, inner in tensor.graph.captures.items():
        if inner is tensor:
            return outermost(outer)
    return tensor
