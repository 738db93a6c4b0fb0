"""What several families of operators share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Concatenate, ParamSpec

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, is_float, is_integer
from benday.onnx_io.importer.registry import fixed, sizes
from benday.ops.elementwise import to_compute_type

Rest = ParamSpec("Rest")


def as_float(x: Tensor) -> Tensor:
    return to_compute_type(x) if is_float(x.dtype) else ops.cast(x, FLOAT64)


def in_floats(
    function: Callable[Concatenate[Tensor, Rest], Tensor],
) -> Callable[Concatenate[Tensor, Rest], Tensor]:
    """Compute in float32 or float64, and round once, to the type of the first input."""

    @functools.wraps(function)
    def rounded(x: Tensor, /, *inputs: Rest.args, **attributes: Rest.kwargs) -> Tensor:
        return ops.cast(function(as_float(x), *inputs, **attributes), x.dtype)

    return rounded


def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """`x` held within bounds. NaN stays, and an element on a bound keeps its whole gradient."""
    # Comparing symbolic sizes would guard, which their maximum does not.
    whole = not is_float(x.dtype) or x.dims is not None
    if low is not None:
        x = ops.maximum(x, low) if whole else ops.where(x < low, low, x)
    if high is not None:
        x = ops.minimum(x, high) if whole else ops.where(x > high, high, x)
    return x


def root(total: Tensor, degree: int = 2) -> Tensor:
    """The root of a sum of powers, with the gradient 0 where a norm has its corner."""
    if degree < 1:
        raise ModelError(f"p is {degree}, but must be positive")
    if degree == 1:
        return total
    zero = ops.equal(total, 0)
    safe = ops.where(zero, 1, total)
    return ops.where(zero, 0, ops.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def magnitude_power(x: Tensor, degree: int) -> Tensor:
    return abs(x) if degree == 1 else x * x if degree == 2 else abs(x) ** degree


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return ops.reshape(vector, [vector.size, *[1] * (rank - axis % rank - 1)])


def positions(x: Tensor, axis: int, dtype: Any = "int64") -> Tensor:
    """Each element's index on `axis`, shaped to broadcast against `x`."""
    return along(ops.iota(x.graph, x.shape[axis], dtype), axis, x.rank)


def scalar(x: Tensor) -> Tensor:
    """An input of one element, which exporters write with any rank."""
    if not guard(x.size, "==", 1):
        raise ShapeError(f"{x.describe()} must have exactly one element")
    return ops.reshape(x, ()) if x.rank else x


def one_size(x: Tensor) -> Dim:
    # The value is asked of the input itself: the importer cannot cut at a tensor made here.
    scalar(x)
    return sizes(x)[0]


def integers(x: Tensor) -> list[int]:
    """The elements of an input that decides structure, such as axes."""
    if not is_integer(x.dtype):
        raise ModelError(f"{x.describe()} must hold integers")
    return [int(number) for number in fixed(x).flat]


def check_choice(attribute: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ModelError(
            f"{attribute} cannot be {value!r}", hint=f"use one of {', '.join(map(str, choices))}"
        )


def check_rank(x: Tensor, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = f"{least} or more" if most is None else f"{least} to {most}"
        raise ShapeError(f"{x.describe()} must have rank {least if least == most else wanted}")


def check_length(what: str, values: Sequence[object], length: int) -> None:
    if len(values) != length:
        raise ShapeError(f"{what} must have {length} element(s), not {len(values)}")


def check_shape(what: str, x: Tensor, shape: Sequence[Dim]) -> None:
    if x.rank != len(shape) or not all(guard(a, "==", b) for a, b in zip(x.shape, shape)):
        raise ShapeError(f"{what} must have the shape {list(shape)}, but is {x.describe()}")


def check_broadcast(what: str, x: Tensor, shape: Sequence[Dim]) -> None:
    """The spec's unidirectional broadcast: `x` may be repeated, but cannot enlarge `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape))
    fits = all(a == 1 or guard(a, "==", b) or guard(a, "==", 1) for a, b in pairs)
    if x.rank > len(shape) or not fits:
        raise ShapeError(f"{what}, {x.describe()}, does not broadcast to {list(shape)}")
