"""Copying a matrix with vector loads and vector stores, transposing in registers if need be."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from benday.codegen.indices import Index, unravel
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum, nominal, product
from benday.ir.strides import apparent_strides, axis_order, innermost_axis, placement
from benday.ops.groups import Group

Read: TypeAlias = Callable[[Dim, Dim, Lanes], Value]
Write: TypeAlias = Callable[[Dim, Dim, Lanes, Value], None]
"""Both take the row and the column of the first lane. Writes have their lanes along a row."""

_BLOCK = 64


def square_side(target: CpuTarget) -> int:
    return min(target.lanes, 8)


def transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal blocks of every square of twice its size."""
    side, size = len(rows), len(rows) // 2
    while size:
        low = [lane if not lane & size else side + lane - size for lane in range(side)]
        high = [lane + size if not lane & size else side + lane for lane in range(side)]
        rows = [
            rows[n - size].shuffle(high, rows[n])
            if n & size
            else rows[n].shuffle(low, rows[n + size])
            for n in range(side)
        ]
        size //= 2
    return rows


def copy_rows(
    access: TensorAccess, rows: Dim, columns: Dim, width: int, read: Read, write: Write
) -> None:
    with access.code.loop(rows) as row:

        def step(column: Dim, lanes: Lanes) -> None:
            value = read(row, column + lanes.offset, lanes)
            write(row, column, lanes, value.splat(lanes.count))

        access.vector_loop(columns, width, step)


def copy_transposing(
    access: TensorAccess, rows: Dim, columns: Dim, read: Read, write: Write
) -> None:
    """For a source whose columns are contiguous."""
    code, side = access.code, square_side(access.code.target)
    full = access.lanes(side)
    down, across = rows // side, columns // side
    with code.loop(across) as column, code.loop(down) as row:
        square = [
            read(row * side + full.offset, column * side + n, full).splat(side) for n in range(side)
        ]
        for n, value in enumerate(transposed(square)):
            write(row * side + n, column * side, full, value)
    edges = [(0, down * side, across * side, columns), (down * side, rows, 0, columns)]
    for top, bottom, left, right in edges:
        if top != bottom and left != right:
            with code.loop(bottom, top) as row, code.loop(right, left) as column:
                write(row, column, Lanes(), read(row, column, Lanes()))


def generate_transposition(group: Group, target: CpuTarget) -> NativeKernel | None:
    """A lone copy between two layouts whose contiguous axes differ."""
    op = group.ops[0]
    if len(group.ops) > 1 or op.primitive.name != "Copy":
        return None
    x, result = op.inputs[0], op.result
    down, across = innermost_axis(apparent_strides(x)), innermost_axis(placement(result).strides)
    if down is None or across is None or down == across or apparent_strides(x)[down] != 1:
        return None
    # Neighbouring axes that are contiguous in both layouts count as one.
    extents, signature = list(x.shape), KernelSignature(group)
    both = [apparent_strides(x), placement(result).strides]
    for axis in () if signature.indexes_freely else (down, across):
        for other in reversed(axis_order(both[axis == across])):
            adjoins = all(strides[other] == strides[axis] * extents[axis] for strides in both)
            if adjoins and other not in (down, across) and extents[other] != 1:
                extents[axis], extents[other] = extents[axis] * extents[other], 1
    if min(nominal(extents[down]), nominal(extents[across])) < square_side(target):
        return None
    blocks = [
        ceiling_divide(extent, _BLOCK) if axis in (down, across) else extent
        for axis, extent in enumerate(extents)
    ]

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        with code.loop(last, first) as unit:
            corner = [code.symbol(i) for i in unravel(unit, blocks)]

            def at(row: Dim, column: Dim) -> Index:
                inside = {down: row, across: column}
                return [i * _BLOCK + inside[a] if a in inside else i for a, i in enumerate(corner)]

            def length(axis: int) -> Dim:
                left = extents[axis] - corner[axis] * _BLOCK
                return _BLOCK if extents[axis] % _BLOCK == 0 else code.symbol(minimum(left, _BLOCK))

            copy_transposing(
                access,
                length(down),
                length(across),
                lambda row, column, lanes: access.read(x, at(row, column), lanes),
                lambda row, column, lanes, value: access.write(
                    result, at(row, column + lanes.offset), lanes, value
                ),
            )

    return signature.kernel("transpose", body, units=product(blocks), work=x.size)
