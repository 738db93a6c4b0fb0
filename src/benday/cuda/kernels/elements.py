"""Kernels in which each element is on its own: element-wise ops, gathers and copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from benday.codegen.indices import Index, unravel
from benday.codegen.operands import loop_order
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.point import Point
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.tiles import Axes, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Shape, ceiling_divide, nominal, product
from benday.ir.graph import Tensor
from benday.ir.strides import apparent_strides, innermost_axis
from benday.ops.groups import Group

_LEAST, _MOST = 256, 1024
"""Elements in a block."""
_SIDE = 32
"""Of the square in which a transposing kernel reads rows and writes columns."""


def each_element(
    code: KernelBuilder,
    kind: str,
    shape: Shape,
    order: Sequence[int],
    read: Iterable[Tensor],
    body: Callable[[Index, Mask], None],
) -> Launch:
    """Run `body` on blocks that are contiguous in `order`, and in the tensors that are `read`."""
    order = [axis for axis in order if shape[axis] != 1]
    across = _crossing_axis(shape, order, read)
    if across is None:
        flat = Axes(shape, order)
        size = filling(flat.size, _LEAST, _MOST, code.target)
        blocks = ceiling_divide(flat.size, size)
        position, mask = code.span("elements", code.program(blocks) * size, size, flat.size)
        body(flat.at(position), mask)
        return code.launch(kind, blocks, warps=warps_for(size))
    cut = order.index(across)
    outer, inner = Axes(shape, order[:cut]), Axes(shape, order[cut + 1 :])
    height = covering(shape[across], _MOST // covering(inner.size, _SIDE))
    sides = height, covering(inner.size, _MOST // height)
    grid = outer.size, ceiling_divide(shape[across], height), ceiling_divide(inner.size, sides[1])
    matrix, down, along = unravel(code.program(product(grid)), grid)
    rows, row_mask = code.span("rows", down * height, height, shape[across], 0, 2)
    columns, column_mask = code.span("columns", along * sides[1], sides[1], inner.size, 1, 2)
    index = inner.at(columns, outer.at(matrix))
    index[across] = rows
    body(index, [*row_mask, *column_mask])
    return code.launch(kind, product(grid), warps=warps_for(math.prod(sides)))


def _crossing_axis(shape: Shape, order: Sequence[int], read: Iterable[Tensor]) -> int | None:
    """The innermost axis of an operand that would otherwise be read with long strides."""
    for tensor in read:
        strides = apparent_strides(tensor) if tensor.shape == shape else ()
        axis = innermost_axis(strides)
        if axis in order[:-1] and strides[order[-1]] != 0:
            matrix = product(shape[each] for each in order[order.index(axis) :])
            if nominal(matrix) >= _LEAST:
                return axis
    return None


def generate_elements(group: Group, target: CudaTarget) -> CudaKernel:
    code = KernelBuilder(group, target)

    def body(index: Index, mask: Mask) -> None:
        Point(code, index, mask).store(group.results)

    launch = each_element(code, "elements", group.shape, loop_order(group), group.operands, body)
    return kernel_of(group, "elements", [launch])
