"""The kernel of a user's NumPy operator, which hands dense copies to Python in scratch memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir as llvm

from benday.codegen.indices import dot
from benday.cpu.codegen import formats
from benday.cpu.codegen.values import Value
from benday.cpu.driver import callbacks
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, Shape, ceiling_divide, product
from benday.ir.graph import Tensor
from benday.ir.strides import dense_strides
from benday.ir.types import INT64, DType
from benday.ops.groups import Group
from benday.ops.host import Invocation


def _offsets(dtypes: Sequence[DType], shapes: Sequence[Shape]) -> list[Any]:
    """Where each tensor begins, in words, and where the last ends. All extents come first."""
    words = [ceiling_divide(product(s) * dtype.itemsize, 8) for dtype, s in zip(dtypes, shapes)]
    return list(itertools.accumulate(words, initial=sum(map(len, shapes))))


def _serve(invocation: Invocation, dtypes: list[DType], ranks: list[int], address: int) -> None:
    extents = iter((ctypes.c_int64 * sum(ranks)).from_address(address))
    shapes = [tuple(itertools.islice(extents, rank)) for rank in ranks]
    offsets = _offsets(dtypes, shapes)
    room = (ctypes.c_int64 * offsets[-1]).from_address(address)
    *operands, result = (
        np.frombuffer(room, dtype, math.prod(shape), 8 * offset).reshape(shape)
        for dtype, shape, offset in zip(dtypes, shapes, offsets)
    )
    result[...] = invocation(operands, result.dtype, result.shape)


@contextlib.contextmanager
def _each_element(access: TensorAccess, tensor: Tensor) -> Iterator[tuple[list[Dim], Dim]]:
    with contextlib.ExitStack() as loops:
        index = [loops.enter_context(access.code.loop(extent)) for extent in tensor.shape]
        yield index, dot(index, dense_strides(tensor.shape))


def generate_host(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    tensors = [*op.inputs, op.result]
    dtypes = [tensor.dtype for tensor in tensors]
    offsets = _offsets(dtypes, [tensor.shape for tensor in tensors])
    serve = functools.partial(
        _serve, op.attributes["invocation"], dtypes, [x.rank for x in tensors]
    )
    function = op.attributes.get("callback") or callbacks.callback(serve)
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address is not None
    # The op keeps the function alive, and makes its address part of the kernel's identity.
    op.attributes = {
        **op.attributes,
        "callback": function,
        "at": address,
        "message": callbacks.FAILED,
    }

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code, status = access.code, access.scratch
        code.store(status, code.index(-1))
        room = code.address(status, INT64, 1)
        for word, extent in enumerate(extent for tensor in tensors for extent in tensor.shape):
            code.store(room, code.index(extent), word)
        places = [code.address(room, INT64, offset) for offset in offsets]
        for tensor, place in zip(op.inputs, places):
            with _each_element(access, tensor) as (index, position):
                value = access.read(tensor, index, Lanes())
                code.store(place, formats.encode(value, tensor.dtype), position)
        signature = llvm.FunctionType(llvm.VoidType(), [status.raw.type])
        callee = code.builder.inttoptr(code.index(address).raw, signature.as_pointer())
        code.builder.call(callee, [status.raw])
        ticket = code.load(status, INT64)
        access.check(op, ticket.differs(0), Lanes(), ticket, 0)
        with _each_element(access, op.result) as (index, position):
            raw = code.load(places[-2], formats.storage(op.result.dtype), position)
            access.write(op.result, index, Lanes(), formats.decode(raw, op.result.dtype))

    return KernelSignature(group).kernel("host", body, units=1, work=1, scratch=8 * offsets[-1] + 8)
