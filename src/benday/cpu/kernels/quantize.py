"""Rounding the rows of a product's input to int8, with a scale for each block."""

from __future__ import annotations

import functools

import numpy as np

from benday.codegen.indices import Index, unravel
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import TensorAccess
from benday.cpu.kernels.panels import RUN
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, product
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group

_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float's low bits."""


def generate_quantization(group: Group, target: CpuTarget) -> NativeKernel:
    """A unit is a row."""
    (op,) = group.ops
    x, order, blocks, zero = (
        op.inputs[0],
        *(op.attributes[name] for name in ("order", "blocks", "zero")),
    )
    size, depth = len(order), int(x.shape[-1])
    width = min(size, RUN)

    def quantize(access: TensorAccess, index: Index, block: Dim, count: int) -> None:
        code, parts = access.code, []
        for start in range(0, size, width):
            lanes = access.lanes(width, None if count - start >= width else count - start)
            value = code.constant(0, FLOAT32, width)
            if count > start:
                read = access.read(x, [*index, block * size + start + lanes.offset], lanes).splat(
                    width
                )
                value = read if lanes.mask is None else lanes.mask.select(read, value)
            parts.append(value)
        # As integers, a NaN is the largest, and so reaches the scale.
        sizes = functools.reduce(Value.maximum, (part.view(INT32) & 0x7FFFFFFF for part in parts))
        peak = sizes.across(Value.maximum).view(FLOAT32)
        inverse = (127 / peak).minimum(np.finfo(FLOAT32).max)
        codes = [
            (part * inverse + _ROUNDER).view(INT32) - code.constant(_ROUNDER, FLOAT32).view(INT32)
            for part in parts
        ]
        room = access.address(op.result, [*index, block * (size // 4 + 2)])
        for number, part in enumerate(codes):
            code.store(room, part.to(np.int8).shuffle(order[:width]), number * width)
        code.store(room, peak / 127, size // 4)
        code.store(
            room,
            functools.reduce(Value.__add__, codes).across(Value.__add__) * -zero,
            size // 4 + 1,
        )

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        with access.code.loop(last, first) as row:
            index = [access.code.symbol(each) for each in unravel(row, x.shape[:-1])]
            with access.code.loop(depth // size) as block:
                quantize(access, index, block, size)
            for tail in range(depth // size, blocks):
                quantize(access, index, tail, depth - tail * size)

    return KernelSignature(group).kernel(
        "quantize", body, units=product(x.shape[:-1]), work=x.size // 2
    )
