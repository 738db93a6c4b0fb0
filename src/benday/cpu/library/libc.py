"""Calls of the C library. Addresses are int64, and the numbers are Linux's on x86-64 and Arm."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir as llvm

from benday.cpu.codegen.builder import Code, Routine
from benday.cpu.codegen.values import BYTE, POINTER, Value, llvm_type
from benday.cpu.driver.atomics import counter, pointer, read, word
from benday.cpu.library.abi import ERROR_BYTES, Owned, Tensor
from benday.ir.types import BOOL, INT32, INT64, DType

PROT_READ, PROT_WRITE, MAP_PRIVATE, _MAP_ANONYMOUS, _MADV_HUGEPAGE = 1, 2, 2, 0x20, 14
TO_READ = 0x80000 | 0x800
"""O_CLOEXEC and O_NONBLOCK. Opening a pipe would otherwise wait for its writer."""
TOO_MANY = 1 << 48
"""More bytes than an address space has. Sums of such numbers do not overflow."""


def routine(*needs: Routine) -> Callable[[Callable[..., Value]], Routine]:
    """A function of words that returns one."""

    def define(body: Callable[..., Value]) -> Routine:
        parameters = (INT64,) * (body.__code__.co_argcount - 1)
        return Routine(f"benday.{body.__name__.lower()}", parameters, body, needs, INT64)

    return define


def call(
    code: Code, callee: Routine | str, *arguments: Value | int, returns: DType = INT64
) -> Value:
    """Both processors pass a word, an address and a smaller integer in the same register."""
    name = callee if isinstance(callee, str) else callee.name
    result = code.call(name, *(word(code, x) for x in arguments), returns=returns)
    return result.to(INT64) if returns == INT32 else result


def leave(code: Code, result: Value | int) -> None:
    """Return. It must end a `when`."""
    code.builder.ret(word(code, result).raw)


def address_of(code: Code, value: Any) -> Value:
    """Of one of LLVM's globals."""
    return Value(code, code.builder.ptrtoint(value, llvm_type(INT64)), INT64)


def function_address(code: Code, name: str) -> Value:
    known = code.module.globals.get(name)
    return address_of(
        code, known or llvm.Function(code.module, llvm.FunctionType(llvm.VoidType(), []), name)
    )


def constant(code: Code, contents: bytes) -> Value:
    type = llvm.ArrayType(llvm_type(BYTE), len(contents))
    data = llvm.GlobalVariable(code.module, type, code.module.get_unique_name("benday.data"))
    data.initializer, data.global_constant = type(bytearray(contents)), True
    data.linkage, data.align = "private", 8
    return address_of(code, data)


def text(code: Code, characters: str) -> Value:
    return constant(code, characters.encode() + b"\0")


def print_to(buffer: Value, size: Value | int, template: str, *arguments: Value | int) -> Value:
    """`snprintf`. A word's place is `%ld` or `%s`."""
    code, word_type = buffer.code, llvm_type(INT64)
    signature = llvm.FunctionType(llvm_type(INT32), [word_type] * 3, var_arg=True)
    callee = code.module.globals.get("snprintf") or llvm.Function(
        code.module, signature, "snprintf"
    )
    operands = [word(code, x).raw for x in (buffer, size, text(code, template), *arguments)]
    return Value(code, code.builder.call(callee, operands), INT32).to(INT64)


def add_to(error: Value, template: str, *arguments: Value | int) -> None:
    """Lengthen a message, as far as it has room."""
    length = call(error.code, "strlen", error)
    print_to(error + length, ERROR_BYTES - length, template, *arguments)


def add_shape(error: Value, rank: Value, size: Callable[[Value], Value]) -> None:
    code = error.code
    add_to(error, "[")
    with code.loop(rank) as turn:
        separator = (code.index(turn) > 0).select(text(code, ", "), text(code, ""))
        add_to(error, "%s%ld", separator, size(code.index(turn)))
    add_to(error, "]")


@contextlib.contextmanager
def failing(
    condition: Value, error: Value, template: str, *arguments: Value | int
) -> Iterator[None]:
    """If the condition holds: write the message, run the block, and return 1."""
    with error.code.when(condition):
        print_to(error, ERROR_BYTES, template, *arguments)
        yield
        leave(error.code, 1)


def fail_if(condition: Value, error: Value, template: str, *arguments: Value | int) -> None:
    with failing(condition, error, template, *arguments):
        pass


def pass_on(status: Value) -> None:
    """Return a callee's failure."""
    with status.code.when(status.differs(0)):
        leave(status.code, status)


def system_error(code: Code) -> Value:
    return call(code, "strerror", read(call(code, "__errno_location"), INT32).to(INT64))


def zero(address: Value, size: Value) -> None:
    code = address.code
    code.call("memset", pointer(address), code.constant(0, INT32), size, returns=POINTER)


def copy(target: Value, source: Value, size: Value) -> None:
    target.code.call("memcpy", pointer(target), pointer(source), size, returns=POINTER)


def overflowing(operation: str, left: Value, right: Value) -> tuple[Value, Value]:
    """The result of "add", "sub" or "mul", and whether it has overflowed."""
    builder = left.code.builder
    pair = getattr(builder, f"s{operation}_with_overflow")(left.raw, right.raw)
    result, overflowed = (builder.extract_value(pair, n) for n in range(2))
    return left.like(result), left.like(overflowed, BOOL)


def bytes_of(itemsize: Value, rank: Value, size: Callable[[Value], Value]) -> Value:
    """At most `TOO_MANY`."""
    code, total = rank.code, counter(rank.code, itemsize)
    with code.loop(rank) as axis:
        product, overflowed = overflowing("mul", total.get(), size(code.index(axis)).maximum(0))
        total.set(overflowed.select(TOO_MANY, product.minimum(TOO_MANY)))
    return total.get()


def tensor_bytes(tensor: Tensor, itemsize: Value) -> Value:
    return bytes_of(itemsize, tensor.rank, tensor.shape.__getitem__)


def zeroed_pages(size: Value) -> Value:
    """0 if the system refuses. They take memory only once they are written."""
    flags = MAP_PRIVATE | _MAP_ANONYMOUS
    address = call(size.code, "mmap", 0, size, PROT_READ | PROT_WRITE, flags, -1, 0)
    return address.equals(-1).select(0, address)


def ask_for_huge_pages(address: Value, size: Value) -> None:
    call(address.code, "madvise", address, size, _MADV_HUGEPAGE, returns=INT32)


def release(tensor: Owned) -> None:
    code = tensor.address.code
    with code.when(tensor.room > 0):
        call(code, "munmap", tensor.data, tensor.room, returns=INT32)
        tensor.data = tensor.room = 0


@routine()
def RESERVE(code: Code, address: Value, size: Value, error: Value) -> Value:
    """Give an `Owned` room for that many bytes. Its contents may be lost."""
    tensor = Owned(address)
    with code.when(size.maximum(1) > tensor.room):
        release(tensor)
        room = size + (size >> 2) + 1
        tensor.data = zeroed_pages(room)
        message = "the system refused %ld MiB of memory; use smaller inputs, or free some memory"
        fail_if(tensor.data.equals(0), error, message, size >> 20)
        tensor.room = room
    return word(code, 0)
