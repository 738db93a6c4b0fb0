"""Einsum, as views and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, guard, nominal, product
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_length
from benday.onnx_io.lowerings.contraction_order import contraction_order
from benday.ops.apply import broadcast_shapes, common_dtype
from benday.ops.elementwise import to_compute_type

Subscripts = Sequence[str]
"""Letters, and for the axes of an ellipsis their positions counted from its end, such as "-2"."""

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Subscripts

    def arranged(self, *groups: Subscripts) -> Tensor:
        """The tensor with its axes in the order of `groups`, and one axis for each group."""
        axes = [[self.labels.index(a) for a in group if a in self.labels] for group in groups]
        ordered = ops.transpose(self.tensor, [axis for group in axes for axis in group])
        shape = [product(self.tensor.shape[axis] for axis in group) for group in axes]
        return ops.reshape(ordered, shape)

    def summed_to(self, needed: Collection[str]) -> _Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Factor(ops.reduce_sum(self.tensor, axes), [a for a in self.labels if a in needed])


def _parse(term: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ModelError(f"{term!r} is no term", hint="use letters, and at most one ellipsis")
    return match[1], bool(match[2]), match[3]


def _labels(term: str, x: Tensor) -> Subscripts:
    head, ellipsis, tail = _parse(term)
    unnamed = x.rank - len(head) - len(tail)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ShapeError(f"the term {term!r} does not name the axes of {x.describe()}")
    return [*head, *map(str, range(-unnamed, 0)), *tail]


def _result_labels(term: str | None, operands: Sequence[Subscripts]) -> Subscripts:
    counts = Counter(label for labels in operands for label in labels)
    unnamed = sorted((label for label in counts if not label.isalpha()), key=int)
    if term is None:
        return unnamed + sorted(a for a, count in counts.items() if count == 1 and a.isalpha())
    head, ellipsis, tail = _parse(term)
    labels = [*head, *unnamed * ellipsis, *tail]
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise ModelError(f"the result {term!r} repeats a letter, or has one that no input has")
    return labels


def _factor(x: Tensor, labels: Subscripts, extents: dict[str, Dim]) -> _Factor:
    """The operand without the axes that broadcast, and with one axis for a repeated letter."""
    full = [axis for axis, a in enumerate(labels) if guard(x.shape[axis], "==", extents[a])]
    x, labels = ops.reshape(x, [x.shape[axis] for axis in full]), [labels[axis] for axis in full]
    distinct = list(dict.fromkeys(labels))
    if distinct != labels:
        x = ops.gather(x, [], list(map(distinct.index, labels)), [extents[a] for a in distinct])
    return _Factor(x, distinct)


def _contract(
    left: _Factor, right: _Factor, needed: Collection[str], extents: dict[str, Dim]
) -> _Factor:
    if len(left.labels) > len(right.labels) == 1 and right.labels[0] not in needed:
        # A single row fills the tile's vectors, as a single column does not.
        left, right = right, left
    if left.tensor.role == "constant" and right.tensor.role != "constant":
        # Only a right operand is packed beforehand.
        left, right = right, left
    left, right = left.summed_to({*needed, *right.labels}), right.summed_to({*needed, *left.labels})
    batch = [a for a in left.labels if a in right.labels and a in needed]
    inner = [a for a in left.labels if a not in needed]
    rows = [a for a in left.labels if a not in right.labels]
    columns = [a for a in right.labels if a not in left.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Factor(left.arranged(*zip(labels)) * right.arranged(*zip(labels)), labels)
    result = left.arranged(*zip(batch), rows, inner) @ right.arranged(*zip(batch), inner, columns)
    return _Factor(ops.reshape(result, [extents[label] for label in labels]), labels)


@lowers("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    check_length("the equation's list of terms", terms := inputs.split(","), len(operands))
    named = list(map(_labels, terms, operands))
    wanted = _result_labels(output if arrow else None, named)
    extents: dict[str, Dim] = {}
    for x, labels in zip(operands, named):
        for label, extent in zip(labels, x.shape):
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    factors = [_factor(to_compute_type(x), labels, extents) for x, labels in zip(operands, named)]
    sizes = {label: nominal(extent) for label, extent in extents.items()}
    for left, right, kept in contraction_order([x.labels for x in factors], wanted, sizes):
        factors.append(_contract(factors[left], factors[right], kept, extents))
    return ops.cast(factors[-1].summed_to(wanted).arranged(*zip(wanted)), common_dtype(*operands))
