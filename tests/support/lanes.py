"""Runs a function of `Value`s over arrays, for tests of the code for single elements."""

import dataclasses
import itertools

import numpy as np

from benday.cpu import jit
from benday.cpu.codegen.builder import Routine
from benday.cpu.codegen.formats import decode, encode, storage
from benday.cpu.codegen.values import POINTER
from benday.ir.types import INT64

_serials = itertools.count()


def plain_target():
    """This architecture without extensions: on x86, no fused multiply-add and no F16C."""
    host = jit.host_target()
    return dataclasses.replace(host, cpu="", features="", lanes=4)


def mapping(function, sources, results, lanes):
    """`function` gives a value for each type in `results`. `lanes` has one entry a source."""
    step = max(lanes)

    def body(code, steps, *pointers):
        with code.loop(steps) as index:
            operands = [
                decode(code.load(pointer, storage(dtype), index * step, width), dtype)
                for pointer, dtype, width in zip(pointers, sources, lanes, strict=False)
            ]
            values = function(*operands)
            for pointer, value, dtype in zip(
                pointers[len(sources) :], values, results, strict=True
            ):
                code.store(pointer, encode(value.splat(step), dtype), index * step)

    pointers = (POINTER,) * (len(sources) + len(results))
    return Routine(f"mapping{next(_serials)}", (INT64, *pointers), body)


def mapped(function, arrays, dtypes, lanes=8, target=None):
    widths = lanes if isinstance(lanes, list) else [lanes] * len(arrays)
    size, step = len(arrays[0]), max(widths)
    steps = -(-size // step)
    inputs = [np.resize(array, steps * step) for array in arrays]
    outputs = [np.empty(steps * step, dtype) for dtype in dtypes]
    routine = mapping(function, [x.dtype for x in inputs], [x.dtype for x in outputs], widths)
    jit.load(routine, target)(steps, *(array.ctypes.data for array in inputs + outputs))
    return [output[:size] for output in outputs]


def assert_same(actual, expected, message="", signed_zeros=True):
    """Equal bits, but any NaN equals any other."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | (actual != actual) & (
            expected != expected
        )
        if not signed_zeros:
            same |= actual == expected
    wrong = np.flatnonzero(~same)[:5]
    assert same.all(), f"{message} at {wrong}: {actual[wrong]} instead of {expected[wrong]}"
