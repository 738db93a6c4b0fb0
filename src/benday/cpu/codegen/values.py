"""Values in generated code, with Python's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir as llvm

from benday.ir.types import BOOL, DType

if TYPE_CHECKING:
    from benday.cpu.codegen.builder import Code

BYTE: DType = np.dtype(np.uint8)
POINTER: DType = np.dtype(object)
"""Stands for LLVM's opaque pointer among the NumPy types of values."""


class _BrainFloat(llvm.Type):  # type: ignore[misc]
    """LLVM's bfloat, which `llvmlite` lacks. Only conversions and dot products take it."""

    def _to_string(self) -> str:
        return "bfloat"


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """A boolean is one bit here; in memory it is a uint8."""
    if lanes > 1:
        return llvm.VectorType(llvm_type(dtype), lanes)
    if dtype == POINTER:
        return llvm.PointerType()
    if dtype.name == "bfloat16":
        return _BrainFloat()
    if dtype.kind == "f":
        return {2: llvm.HalfType, 4: llvm.FloatType, 8: llvm.DoubleType}[dtype.itemsize]()
    return llvm.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


def type_suffix(dtype: DType, lanes: int) -> str:
    """The type as the name of an overloaded intrinsic spells it."""
    scalar = "p0" if dtype == POINTER else llvm_type(dtype).intrinsic_name
    return f"v{lanes}{scalar}" if lanes > 1 else scalar


class _Splat(llvm.Constant):  # type: ignore[misc]
    """A constant vector in LLVM's short spelling."""

    def __init__(self, vector: Any, element: Any) -> None:
        self.type, self.constant = vector, element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


class Value:
    """A scalar, or a vector of any power-of-two length, which LLVM splits into registers.

    A scalar or a Python number meets a vector by being repeated in every lane.
    """

    __slots__ = ("code", "dtype", "lanes", "raw")
    __array_ufunc__ = None

    def __init__(self, code: Code, raw: Any, dtype: DType, lanes: int = 1) -> None:
        self.code, self.raw, self.dtype, self.lanes = code, raw, dtype, lanes

    def like(self, raw: Any, dtype: DType | None = None) -> Value:
        return Value(self.code, raw, self.dtype if dtype is None else dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different lengths meet"
        vector, builder = llvm_type(self.dtype, lanes), self.code.builder
        if isinstance(self.raw, llvm.Constant):
            return Value(self.code, _Splat(vector, self.raw), self.dtype, lanes)
        empty, zero = vector(llvm.Undefined), llvm.IntType(32)(0)
        first = builder.insert_element(empty, self.raw, zero)
        mask = llvm.VectorType(llvm.IntType(32), lanes)(None)
        return Value(self.code, builder.shuffle_vector(first, empty, mask), self.dtype, lanes)

    def unify(self, *others: Any) -> list[Value]:
        """This and `others` as values of one length. Numbers take this one's type."""
        values = [x if isinstance(x, Value) else self.code.constant(x, self.dtype) for x in others]
        lanes = max(value.lanes for value in (self, *values))
        return [value.splat(lanes) for value in (self, *values)]

    def binary(self, other: Any, floats: str, signed: str, unsigned: str = "") -> Value:
        """An instruction, by the name that `llvmlite` has for it with each kind of type."""
        left, right = self.unify(other)
        assert left.dtype == right.dtype, (left.dtype, right.dtype)
        name = {"f": floats, "i": signed}.get(self.dtype.kind, unsigned or signed)
        return left.like(getattr(self.code.builder, name)(left.raw, right.raw))

    def compare(self, relation: str, other: Any) -> Value:
        left, right = self.unify(other)
        assert left.dtype == right.dtype, (left.dtype, right.dtype)
        floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return left.like(getattr(self.code.builder, name)(relation, left.raw, right.raw), BOOL)

    def __add__(self, other: Any) -> Value:
        return self.binary(other, "fadd", "add")

    def __sub__(self, other: Any) -> Value:
        return self.binary(other, "fsub", "sub")

    def __mul__(self, other: Any) -> Value:
        return self.binary(other, "fmul", "mul")

    def __truediv__(self, other: Any) -> Value:
        """Integers divide toward zero. The caller rules out a divisor that would trap."""
        quotient = self.binary(other, "fdiv", "sdiv", "udiv")
        if self.dtype.kind != "f" or quotient.lanes == 1:
            return quotient
        # LLVM 22 takes 0 / 0 for 0 in lanes that it knows, such as masked ones, and so drops the
        # selection that would remove their NaN. The fence hides them, and is no instruction.
        return quotient.intrinsic("arithmetic.fence")

    def __and__(self, other: Any) -> Value:
        return self.binary(other, "", "and_")

    def __or__(self, other: Any) -> Value:
        return self.binary(other, "", "or_")

    def __xor__(self, other: Any) -> Value:
        return self.binary(other, "", "xor")

    def __lshift__(self, other: Any) -> Value:
        return self.binary(other, "", "shl")

    def __rshift__(self, other: Any) -> Value:
        return self.binary(other, "", "ashr", "lshr")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: Any) -> Value:
        return self.code.constant(other, self.dtype) - self

    def __rtruediv__(self, other: Any) -> Value:
        return self.code.constant(other, self.dtype) / self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __neg__(self) -> Value:
        return self.like(self.code.builder.fneg(self.raw)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Any) -> Value:
        return self.compare("<", other)

    def __le__(self, other: Any) -> Value:
        return self.compare("<=", other)

    def __gt__(self, other: Any) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Any) -> Value:
        return self.compare(">=", other)

    def equals(self, other: Any) -> Value:
        return self.compare("==", other)

    def differs(self, other: Any) -> Value:
        """True also where either is NaN."""
        return self.compare("!=", other)

    def __bool__(self) -> bool:
        raise TypeError("a value of generated code has no truth in Python: use select or when")

    def select(self, chosen: Any, otherwise: Any) -> Value:
        """`chosen` where this boolean holds, else `otherwise`. One of them must be a `Value`."""
        typed = chosen if isinstance(chosen, Value) else otherwise
        _, left, right, condition = typed.unify(chosen, otherwise, self)
        test = self if self.lanes == 1 else condition
        result: Value = left.like(self.code.builder.select(test.raw, left.raw, right.raw))
        return result

    def minimum(self, other: Any) -> Value:
        """The processor's own minimum: `other` if either is NaN."""
        return self.compare("<", other).select(self, other)

    def maximum(self, other: Any) -> Value:
        """The processor's own maximum: `other` if either is NaN."""
        return self.compare(">", other).select(self, other)

    def intrinsic(self, name: str, *others: Any) -> Value:
        """`llvm.name`, whose operands and result all have this value's type."""
        operands = self.unify(*others)
        lanes = operands[0].lanes
        full = f"llvm.{name}.{type_suffix(self.dtype, lanes)}"
        return self.code.call(full, *operands, returns=self.dtype, lanes=lanes)

    def multiply_add(self, factor: Any, addend: Any) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fmuladd", factor, addend)
        total: Value = self * factor + addend
        return total

    def to(self, dtype: Any) -> Value:
        """LLVM's plain conversion. A float must be within the range of an integer `dtype`."""
        wanted = np.dtype(dtype)
        if wanted == BOOL and self.dtype != BOOL:
            return self.differs(0)
        source, target = llvm_type(self.dtype), llvm_type(wanted)
        if source == target:
            return self.like(self.raw, wanted)
        wider = wanted.itemsize >= self.dtype.itemsize
        if self.dtype.kind == "f":
            floats = "fpext" if wider else "fptrunc"
            name = {"f": floats, "i": "fptosi", "u": "fptoui"}[wanted.kind]
        elif wanted.kind == "f":
            name = "sitofp" if self.dtype.kind == "i" else "uitofp"
        else:
            name = ("sext" if self.dtype.kind == "i" else "zext") if wider else "trunc"
        convert = getattr(self.code.builder, name)
        return self.like(convert(self.raw, llvm_type(wanted, self.lanes)), wanted)

    def view(self, dtype: Any) -> Value:
        """The same bits as another type; the number of lanes changes to fit."""
        wanted = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // wanted.itemsize
        raw = self.code.builder.bitcast(self.raw, llvm_type(wanted, lanes))
        return Value(self.code, raw, wanted, lanes)

    def lane(self, position: int | Value) -> Value:
        if self.lanes == 1:
            return self
        index = position.raw if isinstance(position, Value) else llvm.IntType(32)(position)
        return Value(self.code, self.code.builder.extract_element(self.raw, index), self.dtype)

    def with_lane(self, position: int | Value, scalar: Value) -> Value:
        if self.lanes == 1:
            return scalar
        index = position.raw if isinstance(position, Value) else llvm.IntType(32)(position)
        return self.like(self.code.builder.insert_element(self.raw, scalar.raw, index))

    def shuffle(self, positions: Any, other: Value | None = None) -> Value:
        """The lanes at `positions` of this vector followed by `other`."""
        chosen = list(positions)
        if len(chosen) == 1 and other is None:
            return self.lane(chosen[0])
        mask = llvm.VectorType(llvm.IntType(32), len(chosen))(chosen)
        second = self if other is None else other
        raw = self.code.builder.shuffle_vector(self.raw, second.raw, mask)
        return Value(self.code, raw, self.dtype, len(chosen))

    def piecewise(self, lanes: int, step: Callable[..., Value], *others: Value) -> Value:
        """`step` on `lanes` of this and `others` at a time, for an instruction of one width."""
        operands = self.unify(*others)
        parts = [range(start, start + lanes) for start in range(0, operands[0].lanes, lanes)]
        results = [step(*(operand.shuffle(part) for operand in operands)) for part in parts]
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2])
            results = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
        return results[0]

    def across(self, combine: Any) -> Value:
        """All lanes combined into a scalar, halves first."""
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value
