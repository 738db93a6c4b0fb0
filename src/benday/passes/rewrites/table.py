"""The table of rewrites, and what they use to look at a graph.

A rewrite gets an op and returns what replaces its results, or None, in which case it must have
made nothing. The function's name is the name that `Options.rewrites` knows. Every rewrite must
bring the graph closer to a form that no rewrite changes, and none may lose a NaN or an infinity.
One that can change a result's last bits must declare `changes_rounding`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.ir.constants import SMALL
from benday.ir.dimensions import Shape
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind, Primitive
from benday.ir.types import Array
from benday.ops.apply import apply_in
from benday.ops.folding import constant_value
from benday.ops.views import BROADCAST, RESHAPE, TRANSPOSE
from benday.passes.sensitivity import Sensitivity

Rule: TypeAlias = Callable[[Op], Tensor | Sequence[Tensor] | None]
GraphRule: TypeAlias = Callable[[Graph, Sensitivity], bool]


class Rewrite(NamedTuple):
    rule: Rule
    subjects: tuple[Primitive | Kind, ...]
    changes_rounding: bool

    @property
    def name(self) -> str:
        return self.rule.__name__


RULES: list[Rewrite] = []
GRAPH_RULES: list[tuple[str, GraphRule]] = []
COMMON_SUBEXPRESSIONS = "common_subexpressions"


def rewrites(*subjects: Primitive | Kind, changes_rounding: bool = False) -> Callable[[Rule], Rule]:
    """Register a rewrite for ops of these primitives or kinds. Earlier ones are tried first."""

    def register(rule: Rule) -> Rule:
        RULES.append(Rewrite(rule, subjects, changes_rounding))
        return rule

    return register


def rewrites_graph(rule: GraphRule) -> GraphRule:
    """Register a rewrite that must see a value's readers. It says whether it changed the graph."""
    GRAPH_RULES.append((rule.__name__, rule))
    return rule


def names() -> list[str]:
    registered = [rewrite.name for rewrite in RULES] + [name for name, _ in GRAPH_RULES]
    return sorted([COMMON_SUBEXPRESSIONS, *registered])


def sole(tensor: Tensor, *primitives: Primitive) -> Op | None:
    """The tensor's producer, if it is one of `primitives` and the tensor has one use."""
    return tensor.produced_by(*primitives) if len(tensor.uses) == 1 else None


def remake(op: Op, inputs: Sequence[Tensor], **changes: Any) -> Tensor:
    """The op on other operands, or with other attributes."""
    graph = op.result.graph
    with graph.ir.origin(*op.nodes):
        (result,) = apply_in(graph, op.primitive, inputs, {**op.attributes, **changes})
    return result


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply_in(x.graph, RESHAPE, [x], {"shape": shape})[0]


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    return apply_in(x.graph, TRANSPOSE, [x], {"order": tuple(order)})[0]


def spread(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply_in(x.graph, BROADCAST, [x], {"shape": shape})[0]


def filled(like: Tensor, value: Any) -> Tensor:
    scalar = like.graph.constant(np.asarray(value).astype(like.dtype))
    return spread(scalar, like.shape)


def padded_shape(x: Tensor, rank: int) -> Shape:
    """The shape as broadcasting against `rank` axes sees it."""
    return (1,) * (rank - x.rank) + x.shape


def uniform(tensor: Tensor) -> Array | None:
    """The one value, as a scalar array, of a constant whose elements all have the same bits."""
    value = constant_value(tensor)
    if value is None or not value.size:
        return None
    if value.size > 1:
        bits = value.view(f"u{value.itemsize}")
        if (bits.flat[:SMALL] != bits.flat[0]).any() or (bits != bits.flat[0]).any():
            return None
    return np.asarray(value.flat[0], value.dtype)
