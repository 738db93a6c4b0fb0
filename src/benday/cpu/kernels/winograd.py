"""The transforms on either side of Winograd's products. A unit is one tile, with all channels."""

from __future__ import annotations

from collections.abc import Sequence

from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.outliers import direct_routine
from benday.cpu.kernels.point import cost, finish_row
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.kernels.squares import Square, Tile
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum
from benday.ir.types import FLOAT32
from benday.ops.groups import Group
from benday.ops.winograd import WINOGRAD_OUTPUT, Matrix, tile_counts


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((f, v) for f, v in zip(factors, values) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value.multiply_add(factor, total)
    return total


def _applied(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """The matrix times a vector. Rows for the points p and -p share their even and odd parts."""
    results: dict[int, Value] = {}
    for n, row in enumerate(matrix):
        even = [factor * (k % 2 == 0) for k, factor in enumerate(row)]
        odd = [factor * (k % 2 == 1) for k, factor in enumerate(row)]
        mirror = tuple(a - b for a, b in zip(even, odd))
        if n in results:
            continue
        if mirror in matrix[n + 1 :]:
            first, second = _combination(even, values), _combination(odd, values)
            results[n], results[matrix.index(mirror)] = first + second, first - second
        else:
            results[n] = _combination(row, values)
    return [results[n] for n in range(len(matrix))]


def generate_input(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    (x, direct), given, matrix = op.inputs, op.attributes, op.attributes["matrix"]
    points, side, channels = len(matrix), len(matrix[0]), x.shape[1]

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code, square = access.code, Square(access, x, side, given["low"], access.scratch)
        with code.loop(last, first) as unit:
            tile = Tile.at(access, unit, x.shape[0], given["tiles"], given["tile"])
            square.move_to(tile, blank=access.read(direct, [unit], Lanes()))

            def transform(channel: Dim, lanes: Lanes) -> None:
                def read(i: int, j: int) -> Value:
                    return code.load(square.pixel(i, j), FLOAT32, channel, lanes.count, lanes.mask)

                lines = [_applied(matrix, [read(i, j) for j in range(side)]) for i in range(side)]
                for j, column in enumerate(zip(*lines)):
                    for i, value in enumerate(_applied(matrix, column)):
                        access.write(
                            op.result, [i * points + j, unit, channel + lanes.offset], lanes, value
                        )

            access.vector_loop(channels, target.lanes, transform)

    scratch = Square.room(x, target.lanes)
    units, work = op.result.shape[1], op.result.size
    return KernelSignature(group).kernel("winograd", body, units=units, work=work, scratch=scratch)


def generate_output(group: Group, target: CpuTarget) -> NativeKernel:
    op = next(op for op in group.ops if op.primitive is WINOGRAD_OUTPUT)
    (x, direct, products, taps), matrix = op.inputs, op.attributes["matrix"]
    (images, channels, *_), size, points = op.result.shape, len(matrix), len(matrix[0])
    extents, routine = op.result.shape[2:], direct_routine(size)
    stride = (ceiling_divide(channels, target.panel) + 1) * target.panel
    sums = size * size * stride

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        with code.loop(last, first) as unit:
            tile = Tile.at(access, unit, images, tile_counts(extents, size), size)

            def transform(channel: Dim, lanes: Lanes) -> None:
                def read(n: int) -> Value:
                    return access.read(products, [n, unit, channel + lanes.offset], lanes)

                lines = [
                    _applied(matrix, [read(i * points + j) for j in range(points)])
                    for i in range(points)
                ]
                for j, column in enumerate(zip(*lines)):
                    for i, value in enumerate(_applied(matrix, column)):
                        code.store(access.scratch, value, (i * size + j) * stride + channel)

            access.vector_loop(channels, target.lanes, transform)
            with code.when(access.read(direct, [unit], Lanes())):
                zeros = code.address(access.scratch, FLOAT32, sums)
                square = Square(access, x, points, op.attributes["low"], zeros)
                square.move_to(tile)
                pointers = square.table, access.pointers[taps], access.scratch
                code.call(routine.name, *pointers, x.shape[1], channels, stride)
            rows, columns = (minimum(n - i, size) for n, i in zip(extents, tile.corner))
            with code.loop(rows) as down, code.loop(columns) as across:
                pixel = tile.corner[0] + down, tile.corner[1] + across
                finish_row(
                    access,
                    op.result,
                    code.address(access.scratch, FLOAT32, (down * size + across) * stride),
                    channels,
                    lambda channel: [tile.image, channel, *pixel],
                    group.results,
                )

    work = products.size + op.result.size * cost(group.ops) // target.lanes
    scratch = sums * FLOAT32.itemsize + Square.room(x, target.lanes)
    return KernelSignature(group).kernel(
        "winograd", body, units=direct.size, work=work, scratch=scratch, needs=[routine]
    )
