"""Planning a program again, for those who look into it, from what is kept of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from benday.ir.types import DType
    from benday.memory.plan import Plan

Replan: TypeAlias = "Callable[[dict[str, Any], Any], Plan]"
"""From inputs like those that a program was compiled for, and its note, to its plan."""


class _Type(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


def examples_of(values: Mapping[str, Any], telling: Collection[str]) -> dict[str, Any]:
    """The types of `values`, and copies of those that are `telling`."""
    return {name: x.copy() if name in telling else _type_of(x) for name, x in values.items()}


def _type_of(value: Any) -> Any:
    """All that a program knows of an input: of a sequence or a map, only that it is one."""
    if isinstance(value, np.ndarray):
        return _Type(value.dtype, value.shape)
    return None if value is None else {} if isinstance(value, dict) else []


def planner(replan: Replan, examples: Mapping[str, Any], note: Any) -> Callable[[], Plan]:
    return functools.partial(_plan, replan, examples, note)


def _plan(replan: Replan, examples: Mapping[str, Any], note: Any) -> Plan:
    values = {
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, _Type) else x
        for name, x in examples.items()
    }
    return replan(values, note)
