"""Typed blocks and scalars, whose operators write Triton."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benday.cuda.codegen.writer import Writer
from benday.ir.types import BOOL, FLOAT32, INT32, DType


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def literal(number: Any, dtype: DType) -> str:
    """The number, as Python writes the nearest one of that type. Integers wrap."""
    if dtype == BOOL:
        return str(bool(number))
    if dtype.kind in "iu":
        low = int(np.iinfo(dtype).min)
        return str((int(number) - low) % (1 << 8 * dtype.itemsize) + low)
    with np.errstate(over="ignore"):
        near = dtype.type(float(number))
    if not math.isfinite(near):
        return f'float("{float(near)}")'
    short = float(str(near))
    return repr(short if dtype.type(short) == near else float(near))


def constant(writer: Writer, number: Any, dtype: DType, shape: tuple[int, ...] = ()) -> Value:
    text = f"tl.full({shape}, {literal(number, dtype)}, {triton_type(dtype)})"
    return Value(
        writer, writer.let(text, "constant", movable=True), dtype, None if shape else number
    )


def _operator(sign: str, hint: str, dtype: DType | None = None) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        right = other.number if isinstance(other, Value) else other
        right = other if right is None else f"({literal(right, self.dtype)})"
        return self.like(f"{self} {sign} {right}", dtype, hint)

    return method


class Value:
    """A variable of the kernel. In an f-string it is its name."""

    __slots__ = ("dtype", "name", "number", "writer")

    def __init__(self, writer: Writer, name: str, dtype: DType, number: Any = None) -> None:
        self.writer, self.name, self.dtype = writer, name, dtype
        self.number = number
        """Of a constant scalar, which is written out where Triton gives it the right type."""

    def __str__(self) -> str:
        return self.name

    def like(self, expression: str, dtype: DType | None = None, hint: str = "value") -> Value:
        name = self.writer.let(expression, hint, movable=True)
        return Value(self.writer, name, self.dtype if dtype is None else dtype)

    def broadcast(self, shape: tuple[int, ...]) -> Value:
        return self.like(f"tl.broadcast_to({self}, {shape})", hint="whole")

    def set(self, value: Value | str) -> None:
        """Only for one that `KernelBuilder.variable` made. Its shape and type must stay."""
        self.writer.line(f"{self} = {value}")

    def _argument(self, other: Any) -> Value | str:
        """Triton's functions, unlike its operators, take a number for an int32 or a float32."""
        if isinstance(other, Value):
            return other
        if self.dtype == INT32 or (self.dtype == FLOAT32 and not 0 < abs(other) < 2.0**-126):
            return literal(other, self.dtype)
        return constant(self.writer, other, self.dtype)

    def call(self, function: str, *others: Any, options: str = "") -> Value:
        """A function whose operands and result have one type."""
        arguments = ", ".join(map(str, [self, *map(self._argument, others)]))
        return self.like(f"{function}({arguments}{options})", hint=function.split(".")[-1])

    def to(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        return self.like(f"{self}.to({triton_type(dtype)})", dtype)

    def view(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        return self.like(f"{self}.to({triton_type(dtype)}, bitcast=True)", dtype)

    def select(self, chosen: Any, otherwise: Any) -> Value:
        typed = chosen if isinstance(chosen, Value) else otherwise
        left, right = typed._argument(chosen), typed._argument(otherwise)
        return self.like(f"tl.where({self}, {left}, {right})", typed.dtype, "chosen")

    def minimum(self, other: Any) -> Value:
        """Of a number and a NaN, the number."""
        return self.call("tl.minimum", other)

    def maximum(self, other: Any) -> Value:
        return self.call("tl.maximum", other)

    def __truediv__(self, other: Any) -> Value:
        # Triton's own operator on float32 may be two units of the last place off.
        if self.dtype == FLOAT32:
            return self.call("tl.div_rn", other)
        return _operator("/" if self.dtype.kind == "f" else "//", "quotient")(self, other)

    def __abs__(self) -> Value:
        return self.call("tl.abs")

    def __neg__(self) -> Value:
        # Older releases of Triton subtract from zero, which loses the sign of one.
        return self * -1.0 if self.dtype.kind == "f" else self.like(f"-{self}")

    def __invert__(self) -> Value:
        return self.like(
            f"{self} ^ {literal(-1, self.dtype)}" if self.dtype.kind == "u" else f"~{self}"
        )

    __add__, __sub__ = _operator("+", "sum"), _operator("-", "difference")
    __mul__, __mod__ = _operator("*", "product"), _operator("%", "rest")
    __and__, __or__, __xor__ = (_operator(sign, "bits") for sign in "&|^")
    __lshift__, __rshift__ = _operator("<<", "shifted"), _operator(">>", "shifted")
    __lt__, __le__ = _operator("<", "less", BOOL), _operator("<=", "less", BOOL)
    __gt__, __ge__ = _operator(">", "greater", BOOL), _operator(">=", "greater", BOOL)
    equals, differs = _operator("==", "equal", BOOL), _operator("!=", "unequal", BOOL)
