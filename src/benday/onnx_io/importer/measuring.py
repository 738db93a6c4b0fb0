"""Sizes that depend on data, in a model that must be one graph.

Gradients cannot cross a cut. So when a lowering needs such a size, loading ends with a *probe*: a
graph that computes only that size. The caller runs the probe and loads again, and the size is then
a hidden input whose value is a symbol. A size is known by the place where it is needed, so it means
the same in every graph that is lowered from the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from benday import ops
from benday.ir.constants import SMALL
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Graph, Tensor
from benday.ir.types import BOOL, INT64, Array, is_integer
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.registry import Unmeasured, sizes

_PREFIX = "benday.measured"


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
        return sizes(self._input(node.outputs, compute))[0]

    def holds(self, place: str | tuple[str, ...], condition: Tensor) -> bool:
        """The graph then serves only runs that give the same answer."""
        (number,) = sizes(self._input(place, lambda: ops.cast(condition, INT64)))
        return guard(number, "==", 1)

    def known(self, name: str, tensor: Tensor) -> Tensor | None:
        """A tensor of the same value that lowerings can read, if this one may hold sizes."""
        if tensor.role != "result" or tensor.dims is not None:
            return None
        if tensor.dtype == BOOL and tensor.size == 1:
            return self.main.constant(np.full((1,) * tensor.rank, self.holds(name, tensor)))
        if is_integer(tensor.dtype) and guard(tensor.size, "<=", SMALL):
            return self._input(name, lambda: tensor)
        return None

    def _input(self, place: str | tuple[str, ...], compute: Callable[[], Tensor]) -> Tensor:
        name = f"{_PREFIX}{[*self.callers, place]}"
        if name not in self.values:
            raise Unmeasured(name, compute())
        if name not in self.main:
            value = self.values[name]
            dims = [self.main.ir.symbols.new(f"size at {place}", int(x)) for x in value.flat]
            tensor = self.main.input(name, value.dtype, value.shape)
            tensor.dims = np.array(dims, dtype=object).reshape(value.shape)
        return self.main[name]


def outermost(tensor: Tensor) -> Tensor:
    """The tensor that a captured one stands for."""
    for outer, inner in tensor.graph.captures.items():
        if inner is tensor:
            return outermost(outer)
    return tensor


def non_zero(measurements: Measurements, node: ModelNode, x: Tensor) -> Tensor:
    """NonZero as native ops, given the number of its places."""
    is_set = ops.cast(ops.cast(ops.reshape(x, (x.size,)), BOOL), INT64)
    total = ops.reduce_sum(is_set)
    count = measurements.size(node, lambda: total)
    if not x.rank or count == 0:
        return x.graph.zeros(INT64, (x.rank, count))
    turns = ops.where(is_set > 0, ops.cumsum(is_set, 0) - 1, count)
    places = x.graph.zeros(INT64, (count + 1,))
    places = ops.put(places, turns, ops.iota(x.graph, x.size), checked=False)
    rest = ops.require(
        ops.reshape(ops.slice(places, [0], [count]), (1, count)),
        ops.equal(total, count),
        "a value lies so near to its threshold that rounding decides how many elements are chosen",
    )
    rows = []
    for extent in reversed(x.shape[1:]):
        rows.append(rest % extent)
        rest = rest / extent
    return ops.concat([rest, *reversed(rows)], 0)
