"""Running a source on the host's memory with Triton's interpreter, corrected to act as a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from benday.cuda import definitions

if TYPE_CHECKING:
    from benday.cuda.kernel import Source
    from benday.ir.types import Array

_ABSENT = object()
_TF32_BITS = np.uint32(0xFFFFE000)
_SAME_NAMES = "exp expm1 log log1p tanh sin cos rint fmod copysign"
_LIBRARY = {name: getattr(np, name) for name in _SAME_NAMES.split()}
_LIBRARY |= {"atan2": np.arctan2, "pow": np.float_power}
"""NVIDIA's maths library, which the interpreter lacks."""
_builder = interpreter.interpreter_builder
_reachable: list[tuple[int, int]] = []
"""The allocations that the present launch points into."""


def interpret(
    source: Source, blocks: int, arguments: Sequence[int], allocations: Sequence[tuple[int, int]]
) -> None:
    """Touching memory outside `allocations`, each a start and an end, is an AssertionError."""
    for position in source.divisible:
        assert arguments[position] % 16 == 0, f"{source.name}: argument {position} is not aligned"
    with definitions.lock:
        function, patches = _function(source), _patches()
        with _applied(patches), np.errstate(all="ignore"):
            _reachable[:] = allocations
            given = [_scalar(*each) for each in zip(arguments, source.types, strict=True)]
            _builder.set_grid_dim(blocks, 1, 1)
            # A GPU keeps no order, so nothing may rest on the first block coming first.
            for block in reversed(range(blocks)):
                _builder.set_grid_idx(block, 0, 0)
                function(*given)


@functools.lru_cache(maxsize=1024)
def _function(source: Source) -> Callable[..., Any]:
    return _rewritten(definitions.define(source).fn)


@functools.lru_cache(maxsize=4096)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    rewritten: Callable[..., Any] = InterpretedFunction(function).rewriter.rewrite_ast()
    return rewritten


def _scalar(value: int, spelling: str) -> Any:
    type = tl.str_to_ty(spelling, None)
    dtype = np.uint64 if spelling.startswith("*") else f"int{type.primitive_bitwidth}"
    return tl.tensor(TensorHandle(np.array([value], dtype), type), type)


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Triton's own, which take it long to find, and ours.

    `TRITON_INTERPRET` would choose the interpreter for the whole process, which could then compile
    nothing. So calls of ordinary Triton functions are diverted to it.
    """
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"a": tl, "b": tl.core}))
    found = {(id(x), name): (x, name, vars(x)[name]) for x, name, _ in scope._changes}
    scope.restore()
    return [
        *found.values(),
        (JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)),
        (JITFunction, "__get__", _as_method),
        # That of Triton 3.6 fails with recent releases of NumPy.
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (_builder, "create_masked_load", _load),
        (_builder, "create_masked_store", _store),
        (_builder, "cast_impl", _cast),
        (_builder, "binary_op", _binary),
        (_builder, "create_dot", _dot),
        (interpreter.ReduceOps, "min_max", _extreme),
        # These three only save time.
        (_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)),
        (interpreter, "_get_np_dtype", _remembering(interpreter._get_np_dtype)),
        (interpreter.ReduceOps, "generic_reduce", _reducing(interpreter.ReduceOps.generic_reduce)),
        (libdevice, "erf", lambda x: tl.erf(x)),
        *((libdevice, name, _in_numpy(function)) for name, function in _LIBRARY.items()),
    ]


def _remembering(numpy_type: Callable[[Any], Any]) -> Callable[[Any], Any]:
    of_scalar = functools.cache(numpy_type)
    return lambda type: np.dtype(np.uint64) if type.scalar.is_ptr() else of_scalar(type.scalar)


def _reducing(one_by_one: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(self: Any, blocks: Sequence[Any]) -> Any:
        if self.combine_fn.__name__ != "multiply":
            return one_by_one(self, blocks)
        data = blocks[0].handle.data
        product = np.prod(data, self.axis, data.dtype, keepdims=self.keep_dims)
        return self.to_tensor(product, blocks[0].dtype)

    return reduce


def _in_numpy(function: np.ufunc) -> Callable[..., Any]:
    def call(*blocks: Any) -> Any:
        first, *_ = blocks = tl.broadcast(*blocks) if len(blocks) == 2 else blocks
        result = function(*(block.handle.data.astype(np.float64) for block in blocks))
        handle = TensorHandle(result.astype(first.handle.data.dtype), first.dtype)
        return tl.tensor(handle, first.type)

    return call


def _as_method(function: Any, instance: Any, _: Any) -> Any:
    return function if instance is None else types.MethodType(function, instance)


@contextlib.contextmanager
def _applied(patches: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = [vars(owner).get(name, _ABSENT) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for (owner, name, _), original in zip(patches, originals):
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def _check_reach(pointers: Any, mask: Any) -> None:
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    assert np.bitwise_or.reduce(addresses) % size == 0, "a kernel uses a misaligned address"
    lowest, highest = int(addresses.min()), int(addresses.max())
    if not any(start <= lowest and highest + size <= end for start, end in _reachable):
        inside = [(start <= addresses) & (addresses + size <= end) for start, end in _reachable]
        assert np.any(inside, axis=0).all(), "a kernel reaches outside the device's allocations"


def _load(pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
    _check_reach(pointers, mask)
    if other is None:
        # A GPU promises nothing of masked lanes. Here they are NaNs or huge integers, not zeros.
        type = pointers.get_element_ty()
        dtype = interpreter._get_np_dtype(type)
        garbage = np.frombuffer((b"\xff" if type.is_floating() else b"\x5f") * 8, dtype)[0]
        other = TensorHandle(np.full(pointers.data.shape, garbage, dtype), type)
    return InterpreterBuilder.create_masked_load(_builder, pointers, mask, other, *rest)


def _store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _check_reach(pointers, mask)
    return InterpreterBuilder.create_masked_store(_builder, pointers, value, mask, *rest)


def _binary(left: Any, right: Any, function: np.ufunc) -> Any:
    """The interpreter gives a comparison its operands' type, which shows when it is broadcast."""
    result = InterpreterBuilder.binary_op(_builder, left, right, function)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _numbers(handle: Any) -> Array:
    """The interpreter holds bfloat16 as its bits."""
    data: Array = handle.data
    if handle.dtype.scalar == tl.bfloat16:
        data = data.view(ml_dtypes.bfloat16).astype(np.float32)
    return data


def _cast(value: Any, type: Any) -> Any:
    """The interpreter cuts bfloat16 off, where a GPU rounds it to the nearest."""
    if type.scalar == tl.bfloat16:
        return TensorHandle(_numbers(value).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    if value.dtype.scalar == tl.bfloat16:
        value = TensorHandle(_numbers(value), tl.float32)
    return InterpreterBuilder.cast_impl(_builder, value, type)


def _extreme(
    self: Any,
    *given: Any,
    val_reduce_op: Any,
    original: Any = interpreter.ReduceOps.min_max,
    **rest: Any,
) -> Any:
    """NumPy's `nanmax` warns of a row that is all NaNs."""
    quiet = {np.nanmax: np.fmax.reduce, np.nanmin: np.fmin.reduce}[val_reduce_op]
    return original(self, *given, val_reduce_op=quiet, **rest)


def _dot(left: Any, right: Any, sums: Any, precision: Any, *_: Any) -> Any:
    operands = [_numbers(left), _numbers(right)]
    if left.dtype.scalar == tl.float32 and precision.name == "TF32":
        operands = [(x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in operands]
    return TensorHandle(np.matmul(*operands, dtype=sums.data.dtype) + sums.data, sums.dtype.scalar)
