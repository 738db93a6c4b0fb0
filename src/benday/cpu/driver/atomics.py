"""What the driver and the thread pool need beyond the loop builder: shared words and a clock."""

from __future__ import annotations

import time
from typing import Any

from llvmlite import ir as llvm

from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.values import POINTER, Value, llvm_type
from benday.ir.types import BOOL, INT32, INT64, DType


def word(code: Code, number: Value | int) -> Value:
    return number if isinstance(number, Value) else code.constant(number, INT64)


def counter(code: Code, start: Value | int = 0) -> Variable:
    return Variable(word(code, start))


class Words:
    """int64 words at an address, which is itself an int64."""

    def __init__(self, address: Value) -> None:
        self.address, self._code = address, address.code

    @staticmethod
    def on_stack(code: Code, count: int) -> Words:
        raw = code.builder.ptrtoint(code.allocate(INT64, count).raw, llvm_type(INT64))
        return Words(Value(code, raw, INT64))

    def at(self, index: Value | int) -> Value:
        return self.address + index * 8

    def __getitem__(self, index: Value | int) -> Value:
        return read(self.at(index), INT64)

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        self._code.store(pointer(self.at(index)), word(self._code, value))

    def _typed(self, index: Value | int) -> Any:
        """llvmlite's atomic instructions need to know what a pointer points to."""
        return self._code.builder.inttoptr(self.at(index).raw, llvm_type(INT64).as_pointer())

    def acquire(self, index: Value | int) -> Value:
        return self.address.like(self._code.builder.load_atomic(self._typed(index), "acquire", 8))

    def release(self, index: Value | int, value: Value | int) -> None:
        raw = word(self._code, value).raw
        self._code.builder.store_atomic(raw, self._typed(index), "release", 8)

    def add(self, index: Value | int, value: Value) -> None:
        self._code.builder.atomic_rmw("add", self._typed(index), value.raw, "acq_rel")

    def swap(self, index: Value | int, old: Value | int, new: Value | int) -> Value:
        """Compare and swap. The result says whether it happened."""
        builder, operands = self._code.builder, [word(self._code, x).raw for x in (old, new)]
        pair = builder.cmpxchg(self._typed(index), *operands, "acq_rel", "acquire")
        return self.address.like(builder.extract_value(pair, 1), BOOL)


def pointer(address: Value) -> Value:
    return address.like(address.code.builder.inttoptr(address.raw, llvm_type(POINTER)), POINTER)


def read(address: Value, dtype: DType) -> Value:
    return address.code.load(pointer(address), dtype)


def call_kernel(
    function: Value, arguments: Value, first: Value, last: Value, scratch: Value, failure: Value
) -> None:
    operands = [each.raw for each in (pointer(arguments), first, last)]
    operands += [pointer(scratch).raw, pointer(failure).raw]
    signature = llvm.FunctionType(llvm.VoidType(), [each.type for each in operands])
    builder = function.code.builder
    builder.call(builder.inttoptr(function.raw, signature.as_pointer()), operands)


def nanoseconds(code: Code) -> Value:
    now = Words.on_stack(code, 2)
    clock = code.constant(time.CLOCK_MONOTONIC, INT32)
    code.call("clock_gettime", clock, pointer(now.address), returns=INT32)
    return now[0] * 1_000_000_000 + now[1]


def relax(code: Code) -> None:
    """Tell the processor that this is a spin loop."""
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause")
    elif code.target.is_arm:
        code.call("llvm.aarch64.isb", code.constant(15, INT32))
