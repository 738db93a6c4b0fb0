"""Ops that every layer of a model would make again, from the same operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from benday.ops.apply import graph_of

Function = TypeVar("Function", bound=Callable[..., Any])


def shared_by_layers(function: Function) -> Function:
    """While a model is imported, equal arguments get the result that the first call made.

    `simplify` would merge the ops too, but only after each had been made, copied and visited.
    """

    @functools.wraps(function)
    def remembering(*arguments: Hashable) -> Any:
        results, key = graph_of(arguments).shared, (function, *arguments)
        if results is None:
            return function(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return cast(Function, remembering)
