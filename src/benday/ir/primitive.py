"""A primitive: one kind of op, with its rules."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from benday.ir.types import TensorType

Rule = TypeVar("Rule", bound=Callable[..., Any])
TypeRule: TypeAlias = Callable[..., TensorType | list[TensorType]]


class Kind(enum.Enum):
    """How an op reads its operands, which is all that most passes need to know."""

    ELEMENTWISE = enum.auto()
    """Each element comes from the operands' elements at the same index, after broadcasting."""
    VIEW = enum.auto()
    """A map from the result's indices to its sources' indices."""
    INDEXED = enum.auto()
    """Each element is computed alone, from operands read at any index."""
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    """Sums of products on the register tile, with room for an epilogue."""
    UPDATE = enum.auto()
    """The first operand with some elements changed."""
    OPAQUE = enum.auto()
    """A kernel of its own, which fuses with nothing."""
    CONTROL = enum.auto()


PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    """Rules take the operands by position and the attributes by keyword.

    - `type_rule(*tensors)` checks the operands and gives the result's `TensorType`.
    - `meaning_rule(*arrays)` computes it in NumPy, with every dimension an `int`.
    - `gradient_rule(gradient, result, *tensors)` gives a term for each operand: a tensor, one of
      `ops/sparse.py`, or None.
    - `strides_rule(strided, source)`, for a view, gives its `Strided`, or None if there is none.
    """

    def __init__(
        self, name: str, kind: Kind, type_rule: TypeRule, differentiable: bool, shown_as: str = ""
    ) -> None:
        self.name, self.kind, self.type_rule = name, kind, type_rule
        self.differentiable = differentiable
        self.shown_as = shown_as or name
        """The `Op.type` of its ops, which several forms of one operation may share."""
        self.meaning_rule: Callable[..., Any] | None = None
        self.gradient_rule: Callable[..., Sequence[Any]] | None = None
        self.strides_rule: Callable[..., Any] | None = None
        PRIMITIVES[name] = self

    def meaning(self, rule: Rule) -> Rule:
        self.meaning_rule = rule
        return rule

    def gradient(self, rule: Rule) -> Rule:
        self.gradient_rule = rule
        return rule

    def strides(self, rule: Rule) -> Rule:
        self.strides_rule = rule
        return rule

    def __repr__(self) -> str:
        return self.name


def primitive(
    name: str, kind: Kind, *, differentiable: bool = True, shown_as: str = ""
) -> Callable[[TypeRule], Primitive]:
    """Define a primitive by decorating its type rule."""
    return lambda type_rule: Primitive(name, kind, type_rule, differentiable, shown_as)
