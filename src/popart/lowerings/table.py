"""The lowerings that `benday.load` gets, and what they share."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import benday
from benday import Tensor, ops
from popart.models import GRAPHCORE
from popart.tensors import is_float

Function = TypeVar("Function", bound=Callable[..., Any])

LOWERINGS: dict[str | tuple[str, str], Callable[..., Any]] = {}


def lowers(*operators: str, domain: str = GRAPHCORE) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update({(domain, operator): function for operator in operators})
        return function

    return register


def input_counts(op_type: str) -> tuple[int, int]:
    """The least and the most inputs that a node of ai.graphcore may have."""
    if (GRAPHCORE, op_type) not in LOWERINGS:
        return 0, sys.maxsize
    parameters = inspect.signature(LOWERINGS[GRAPHCORE, op_type]).parameters.values()
    inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    least = sum(each.default is each.empty for each in inputs)
    return least, sys.maxsize if open_ended else len(inputs)


def sizes(x: Tensor) -> list[int]:
    """All of PopART's shapes are static."""
    return [int(extent) for extent in x.shape]


def wide(x: Tensor) -> Tensor:
    """`x` in the type of arithmetic, so that a composed operator rounds to float16 only once."""
    return ops.cast(x, "float32") if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def axis_of(x: Tensor, axis: int) -> int:
    expect(-x.rank <= axis < x.rank, f"axis {axis} is out of range for {x.describe()}")
    return axis % x.rank


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector that runs along `axis` of a tensor of `rank` axes."""
    return ops.reshape(vector, [vector.size if each == axis else 1 for each in range(rank)])


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise benday.ModelError(otherwise)


def expect_shape(x: Tensor, shape: Sequence[int]) -> None:
    expect(sizes(x) == list(shape), f"{x.describe()} must have the shape {list(shape)}")
