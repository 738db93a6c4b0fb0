"""Python's operators on tensors: the one place where `ir` reaches up to `ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from benday.ir.types import is_float

if TYPE_CHECKING:
    from benday.ir.graph import Tensor


def _call(function: str, *operands: Any) -> Tensor:
    from benday import ops

    result: Tensor = getattr(ops, function)(*operands)
    return result


def _forward(function: str) -> Callable[[Any, Any], Tensor]:
    return lambda left, right: _call(function, left, right)


def _reflected(function: str) -> Callable[[Any, Any], Tensor]:
    return lambda right, left: _call(function, left, right)


def _floor_divide(left: Any, right: Any) -> Tensor:
    remainder = _call("mod", left, right)
    if is_float(remainder.dtype):
        return _call("round", (left - remainder) / right)
    # Div truncates. That is one too high exactly where the two kinds of remainder differ.
    quotient = _call("div", left, right)
    return _call(
        "where", _call("equal", remainder, _call("fmod", left, right)), quotient, quotient - 1
    )


class Operators:
    # Makes NumPy leave `array + tensor` to the reflected operator.
    __array_ufunc__ = None

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("shift_left"), _reflected("shift_left")
    __rshift__, __rrshift__ = _forward("shift_right"), _reflected("shift_right")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _reflected("less"), _reflected("less_equal")

    def __floordiv__(self, other: Any) -> Tensor:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return _floor_divide(other, self)

    def __pos__(self) -> Tensor:
        return _call("identity", self)

    def __neg__(self) -> Tensor:
        return _call("neg", self)

    def __abs__(self) -> Tensor:
        return _call("abs", self)

    def __invert__(self) -> Tensor:
        return _call("bitwise_not", self)
