"""Ops whose operands may differ in type, and whose factors are numbers or scalar tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from benday import ops
from popart import popart_exception
from popxl.op import Function, Native, compute_all, operands, several
from popxl.tensor import Tensor

Factor: TypeAlias = Tensor | float


def working_type(
    tensors: Sequence[Tensor], factors: Sequence[Factor], real: bool = False
) -> np.dtype[Any]:
    types = [x.dtype for x in (*tensors, *factors) if isinstance(x, Tensor)]
    if tensors[0].dtype.is_floating_point:
        return np.dtype("float64" if any(x.name == "float64" for x in types) else "float32")
    whole = all(isinstance(x, Tensor) or float(x).is_integer() for x in factors)
    exact = whole and not any(x.is_floating_point for x in types)
    return np.dtype("int64" if exact and not real else "float64")


def formula(
    type: str,
    function: Function,
    tensors: Sequence[Tensor],
    factors: Sequence[Factor] = (),
    into: Tensor | None = None,
    real: bool = False,
) -> Tensor:
    """`function(*tensors, *factors)` in one type, rounded once to that of the first tensor.

    It gets numbers as they are. A second result goes `into` that tensor, and otherwise the first.
    Integers stay exact, unless a factor has a fraction or the function needs `real` numbers.
    """
    operands(tensors)
    dtype, places = working_type(tensors, factors, real), range(len(tensors))
    given = [*tensors, *(x if isinstance(x, Tensor) else float(x) for x in factors)]
    for factor in factors:
        if isinstance(factor, Tensor) and factor.nelms != 1:
            raise popart_exception(f"{type} takes a number or a scalar as a factor, not {factor}")

    def converted(*xs: Native) -> list[Native]:
        supply = (
            ops.cast(x if at in places else ops.reshape(x, ()), dtype) for at, x in enumerate(xs)
        )
        results = several(function(*(next(supply) if isinstance(x, Tensor) else x for x in given)))
        likes = [tensors[0], into or tensors[0]]
        return [ops.cast(x, like.dtype._native) for x, like in zip(results, likes)]

    inputs = [x for x in given if isinstance(x, Tensor)]
    return compute_all(type, converted, *inputs, into=into, elementwise=True)[0]
