"""The loop builder: functions, loops, memory and index arithmetic, written as Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from llvmlite import ir as llvm

from benday.cpu.codegen.values import POINTER, Value, llvm_type, type_suffix
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import (
    Atom,
    Compound,
    Dim,
    Monomial,
    Symbol,
    Symbolic,
    bounds,
    from_terms,
    symbols_of,
)
from benday.ir.types import BOOL, INT32, INT64, DType

_LARGEST_INDEX = 2**62


@dataclass(frozen=True)
class Routine:
    """One function of native code. Equal names mean equal code, given the same target."""

    name: str
    parameters: tuple[DType, ...]
    body: Callable[..., Value | None] = field(compare=False)
    """Called with a `Code` and a `Value` for each parameter."""
    needs: tuple[Routine, ...] = ()
    """The routines that it calls."""
    returns: DType | None = None

    def emit(self, module: Any, target: CpuTarget) -> None:
        """Add the function to an `llvmlite.ir.Module`. Its variables need LLVM's SROA pass."""
        code = Code(module, self, target)
        arguments = zip(code.function.args, self.parameters, strict=True)
        result = self.body(code, *(Value(code, raw, dtype) for raw, dtype in arguments))
        if result is None:
            code.builder.ret_void()
        else:
            code.builder.ret(result.raw)


class Variable:
    """A value that changes inside loops and branches."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slot = initial.code.allocate(initial.dtype, lanes=initial.lanes).raw
        self.set(initial)

    def get(self) -> Value:
        like = self._like
        return like.like(like.code.builder.load(self._slot, typ=llvm_type(like.dtype, like.lanes)))

    def set(self, value: Value) -> None:
        assert value.dtype == self._like.dtype, (value.dtype, self._like.dtype)
        value.code.builder.store(value.splat(self._like.lanes).raw, self._slot)


@functools.lru_cache(1024)
def _integer(dtype: DType, literal: float) -> Any:
    """A constant keeps its text once it has been printed, and a few of them recur everywhere."""
    return llvm_type(dtype)(literal)


@dataclass
class _Scope:
    before: Any
    """The block that enters the scope, where whatever does not depend on it is computed."""
    known: dict[Any, Value] = field(default_factory=dict)


class Code:
    """A function being written.

    Loop counters and offsets are `Dim` expressions, so that index arithmetic is simplified before
    it is emitted, and each part is computed outside the loops that it does not depend on.
    """

    def __init__(self, module: Any, routine: Routine, target: CpuTarget) -> None:
        self.module, self.target = module, target
        self.function = self._declare(routine.name, routine.parameters, routine.returns, 1)
        self.function.attributes.add("nounwind")
        if target.tuning:
            # llvmlite's own `add` refuses an attribute that has a value.
            self.function.attributes.update([f'"tune-cpu"="{target.tuning}"'])
        self._entry = llvm.IRBuilder(self.function.append_basic_block())
        self.builder = llvm.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self._scopes = [_Scope(None)]
        self._symbols: dict[Symbol, tuple[int, Value]] = {}
        self._lanes: dict[int, Symbol] = {}

    def _declare(self, name: str, parameters: Any, returns: DType | None, lanes: int) -> Any:
        if name not in self.module.globals:
            result = llvm.VoidType() if returns is None else llvm_type(returns, lanes)
            types = [x.raw.type if isinstance(x, Value) else llvm_type(x) for x in parameters]
            llvm.Function(self.module, llvm.FunctionType(result, types), name)
        return self.module.globals[name]

    def call(
        self, name: str, *arguments: Any, returns: DType | None = None, lanes: int = 1
    ) -> Value:
        """Call a routine, an intrinsic or a function of the C library. A `Dim` is an int64."""
        values = [self.index(argument) for argument in arguments]
        callee = self._declare(name, values, returns, lanes)
        raw = self.builder.call(callee, [value.raw for value in values])
        return Value(self, raw, BOOL if returns is None else returns, lanes)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                literal: float | int = float(dtype.type(number))
        else:
            literal = int(number) % (2 if dtype == BOOL else 1 << 8 * dtype.itemsize)
        raw = llvm_type(dtype)(literal) if dtype.kind == "f" else _integer(dtype, literal)
        return Value(self, raw, dtype).splat(lanes)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Value:
        elements = [self.constant(number, dtype) for number in numbers]
        if len(elements) == 1:
            return elements[0]
        raw = llvm_type(dtype, len(elements))([element.raw for element in elements])
        return Value(self, raw, dtype, len(elements))

    # Index arithmetic

    def bind(self, symbol: Symbol, value: Value) -> Symbolic:
        self._symbols[symbol] = len(self._scopes) - 1, value
        return symbol.dim

    def symbol(self, value: Value | Dim, low: int = 0, high: int = _LARGEST_INDEX) -> Dim:
        """A new name for an int64 that lies in [low, high], to use in index expressions."""
        if isinstance(value, int):
            return value
        symbol = Symbol("index", low, high)
        self.bind(symbol, self.index(value))
        if isinstance(value, Symbolic):
            self._symbols[symbol] = self._level(value), self._symbols[symbol][1]
        return symbol.dim

    def lane_offsets(self, count: int) -> Symbolic:
        """The vector 0, 1, ... as a symbol."""
        if count not in self._lanes:
            self._lanes[count] = Symbol("lane", 0, count - 1)
            self._symbols[self._lanes[count]] = 0, self.vector(range(count), INT64)
        return self._lanes[count].dim

    def lanes_of(self, dim: Dim) -> int:
        return max((self._symbols[symbol][1].lanes for symbol in symbols_of(dim)), default=1)

    def _level(self, dim: Dim) -> int:
        return max([0, *[self._symbols[symbol][0] for symbol in symbols_of(dim)]])

    def _level_of(self, *atoms: Atom) -> int:
        return max([0, *[self._symbols[symbol][0] for atom in atoms for symbol in atom.symbols]])

    def index(self, dim: Dim | Value) -> Value:
        """The expression's value, as an int64 scalar or vector."""
        if isinstance(dim, Value):
            return dim
        if not isinstance(dim, Symbolic):
            return self.constant(dim, INT64)
        level = self._level(dim)
        known = self._scopes[level].known
        if dim not in known:
            inner = {m: n for m, n in dim.terms.items() if self._level_of(*m) == level}
            outer = from_terms({m: n for m, n in dim.terms.items() if m not in inner})
            with self._at(level):
                terms = [self._term(monomial, n) for monomial, n in inner.items()]
                if outer != 0:
                    terms.append(self.index(outer))
                terms.sort(key=lambda term: term.lanes)
                known[dim] = sum(terms[1:], terms[0])
        return known[dim]

    @contextlib.contextmanager
    def _at(self, level: int) -> Iterator[None]:
        if level == len(self._scopes) - 1:
            yield
            return
        builder, scopes = self.builder, self._scopes
        self.builder, self._scopes = llvm.IRBuilder(), scopes[: level + 1]
        self.builder.position_before(scopes[level + 1].before.terminator)
        yield
        self.builder, self._scopes = builder, scopes

    def _term(self, monomial: Monomial, coefficient: int) -> Value:
        if not monomial:
            return self.constant(coefficient, INT64)
        *rest, last = sorted(monomial, key=self._level_of)
        factor = from_terms({tuple(atom for atom in monomial if atom is not last): coefficient})
        if monomial.count(last) > 1:
            factor = from_terms({tuple(sorted(rest, key=lambda atom: atom.key)): coefficient})
        return self._atom(last) if factor == 1 else self._atom(last) * self.index(factor)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self._symbols[atom][1]
        assert isinstance(atom, Compound)
        level = self._level_of(atom)
        known = self._scopes[level].known
        if atom not in known:
            with self._at(level):
                left, right = self.index(atom.left), self.index(atom.right)
                floor = atom.function == "floor"
                known[atom] = self._floor(atom, left, right) if floor else left.maximum(right)
        return known[atom]

    def _floor(self, atom: Compound, left: Value, right: Value) -> Value:
        if isinstance(atom.right, int) and atom.right & (atom.right - 1) == 0:
            return left >> atom.right.bit_length() - 1
        if bounds(atom.right)[0] > 0:
            if bounds(atom.left)[0] >= 0:
                return (left.to(np.uint64) / right.to(np.uint64)).to(INT64)
            sign = left >> 63
            return ((left ^ sign).to(np.uint64) / right.to(np.uint64)).to(INT64) ^ sign
        # This may have been moved out of a loop that never runs, where the divisor is zero.
        # The least integer over -1 would trap too.
        traps = right.equals(0) | right.equals(-1)
        divisor = traps.select(1, right)
        quotient = left / divisor
        rest = left - quotient * divisor
        quotient = quotient - (rest.differs(0) & ((rest ^ divisor) < 0)).to(INT64)
        return traps.select(left * right, quotient)

    # Control flow

    @contextlib.contextmanager
    def _scope(self, before: Any) -> Iterator[None]:
        self._scopes.append(_Scope(before))
        yield
        self._scopes.pop()

    @contextlib.contextmanager
    def loop(self, stop: Dim | Value, start: Dim | Value = 0) -> Iterator[Dim]:
        """Count from `start`, which is not negative, up to `stop`."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start == 1:
            yield start
            return
        first, end = self.index(start), self.index(stop)
        before, body, after = self.builder.block, *self._blocks(2)
        self.builder.cbranch((first < end).raw, body, after)
        self.builder.position_at_end(body)
        counter = first.like(self.builder.phi(first.raw.type))
        counter.raw.add_incoming(first.raw, before)
        high = _LARGEST_INDEX if isinstance(stop, Value) else max(bounds(stop)[1] - 1, 0)
        with self._scope(before):
            yield self.symbol(counter, 0, high)
        following = counter + 1
        counter.raw.add_incoming(following.raw, self.builder.block)
        self.builder.cbranch(following.differs(end).raw, body, after)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        before, test, body, after = self.builder.block, *self._blocks(3)
        self.builder.branch(test)
        self.builder.position_at_end(test)
        with self._scope(before):
            self.builder.cbranch(condition().raw, body, after)
            self.builder.position_at_end(body)
            yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        before, then, after = self.builder.block, *self._blocks(2)
        self.builder.cbranch(condition.raw, then, after)
        self.builder.position_at_end(then)
        with self._scope(before):
            yield
        if not self.builder.block.is_terminated:
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def _blocks(self, count: int) -> list[Any]:
        return [self.function.append_basic_block() for _ in range(count)]

    # Memory

    def allocate(self, dtype: DType, count: int = 1, lanes: int = 1) -> Value:
        """Room on the stack."""
        slot = self._entry.alloca(llvm_type(dtype, lanes), None if count == 1 else count)
        slot.type = llvm_type(POINTER)
        return Value(self, slot, POINTER)

    def address(self, pointer: Value, dtype: DType, offset: Dim | Value = 0) -> Value:
        """`offset` elements of `dtype` past `pointer`. A vector of offsets gives a vector."""
        if isinstance(offset, int) and offset == 0:
            return pointer
        index = self.index(offset)
        raw = self.builder.gep(pointer.raw, [index.raw], source_etype=llvm_type(dtype))
        lanes = max(index.lanes, pointer.lanes)
        raw.type = llvm_type(POINTER, lanes)
        return Value(self, raw, POINTER, lanes)

    def load(
        self,
        pointer: Value,
        dtype: DType,
        offset: Dim | Value = 0,
        lanes: int = 1,
        mask: Value | None = None,
    ) -> Value:
        """`lanes` neighbours, or a gather if `offset` is a vector. Lanes not in `mask` are 0."""
        place = self.address(pointer, dtype, offset)
        if place.lanes == 1 and mask is None:
            size = 8 if dtype == POINTER else dtype.itemsize
            raw = self.builder.load(place.raw, align=size, typ=llvm_type(dtype, lanes))
            return Value(self, raw, dtype, lanes)
        lanes = max(lanes, place.lanes)
        if lanes == 1:
            assert mask is not None
            held = Variable(self.constant(0, dtype))
            with self.when(mask):
                held.set(self.load(place, dtype))
            return held.get()
        name, operands = self._masked("load", "gather", place, dtype, lanes, mask)
        return self.call(
            name, *operands, self.constant(0, dtype, lanes), returns=dtype, lanes=lanes
        )

    def store(
        self, pointer: Value, value: Value, offset: Dim | Value = 0, mask: Value | None = None
    ) -> None:
        place = self.address(pointer, value.dtype, offset)
        if place.lanes == 1 and (mask is None or mask.lanes == value.lanes == 1):
            with contextlib.nullcontext() if mask is None else self.when(mask):
                self.builder.store(value.raw, place.raw, align=value.dtype.itemsize)
            return
        value = value.splat(max(value.lanes, place.lanes))
        known = getattr(mask.raw, "constant", None) if mask is not None else None
        if place.lanes == 1 and isinstance(known, list):
            # LLVM 22 makes this a scalar store itself, but forgets a truncation that it has folded
            # in, and so writes the wider type.
            active = [lane for lane, flag in enumerate(known) if flag.constant]
            if len(active) == 1:
                self.store(place, value.lane(active[0]), active[0])
                return
        name, operands = self._masked("store", "scatter", place, value.dtype, value.lanes, mask)
        self.call(name, value, *operands)

    def _masked(
        self, near: str, far: str, place: Value, dtype: DType, lanes: int, mask: Value | None
    ) -> tuple[str, list[Value]]:
        types = f"{type_suffix(dtype, lanes)}.{type_suffix(POINTER, place.lanes)}"
        chosen = self.constant(True, BOOL, lanes) if mask is None else mask.splat(lanes)
        # The form with an alignment operand: newer LLVM versions upgrade it as they parse.
        operands = [place, self.constant(dtype.itemsize, INT32), chosen]
        return f"llvm.masked.{near if place.lanes == 1 else far}.{types}", operands

    def prefetch(self, pointer: Value, *, write: bool = False, level: int = 3) -> None:
        """Ask for a cache line; `level` 3 is the nearest cache. Any address is harmless."""
        flags = [self.constant(flag, INT32) for flag in (write, level, 1)]
        self.call("llvm.prefetch.p0", pointer, *flags)
