"""What each op does to a small float.

Between ops a small float is a float32 number, which its declared type may be unable to hold. Only
a Cast rounds it, and a place that stores the declared type: an output, a variable, or the operand
of a Bitcast or of a NumPy operator.
"""

from __future__ import annotations

import enum
from typing import Any

from benday.ir.primitive import Kind, Primitive
from benday.ir.types import FLOAT32

_MOVING = frozenset(("Copy", "Gather", "Require", "UpdateSlice", "Where"))


class Effect(enum.Enum):
    MOVES = enum.auto()
    """Its result holds elements of its operands, so it is unrounded only if one of them is."""
    COMPUTES = enum.auto()
    """It reads unrounded operands, and gives an unrounded result."""
    ROUNDS = enum.auto()
    """It reads an unrounded operand, and gives a number of the result's type."""
    STORES = enum.auto()
    """It reads and writes the bits of the declared types."""


def effect_of(primitive: Primitive, attributes: dict[str, Any]) -> Effect:
    name = primitive.name
    if name == "Cast":
        return Effect.ROUNDS if attributes.get("rounds", True) else Effect.COMPUTES
    if name in ("Bitcast", "Host", "PartialAttention", "AttentionGradient"):
        return Effect.STORES
    overwrites = name == "Scatter" and attributes["reduction"] == "none"
    moves = overwrites or name in _MOVING or primitive.kind is Kind.VIEW
    return Effect.MOVES if moves else Effect.COMPUTES


def for_float32(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes with which an op gives float32 in place of a small float."""
    kept = {name: value for name, value in attributes.items() if name != "rounds"}
    return {**kept, "dtype": FLOAT32} if "dtype" in kept else kept
