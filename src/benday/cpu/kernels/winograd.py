"""The transforms on either side of Winograd's products. A unit is one tile, with all channels."""

from __future__ import annotations

from collections.abc import Sequence

from benday.cpu.kernel import Kernel
from benday.cpu.kernels.frame import Frame, Lanes, Memory, unravel
from benday.cpu.kernels.point import Point, cost
from benday.cpu.values import POINTER, Value
from benday.ir.dimensions import Dim, ceiling_divide, minimum
from benday.ir.types import FLOAT32
from benday.ops.fused import Group
from benday.ops.winograd import WINOGRAD_OUTPUT, Matrix
from benday.target import Target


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


def describe_input(group: Group, target: Target) -> Kernel:
    (op,) = group.ops
    x, given, matrix = op.inputs[0], op.attributes, op.attributes["matrix"]
    points, side, channels = len(matrix), len(matrix[0]), x.shape[1]

    def body(memory: Memory, first: Value, last: Value) -> None:
        code, zeros = memory.code, memory.scratch
        with code.loop(ceiling_divide(channels, target.lanes)) as step:
            code.store(zeros, code.constant(0, FLOAT32, target.lanes), step * target.lanes)
        table = code.allocate(POINTER, side * side)
        with code.loop(last, first) as unit:
            image, *corner = map(code.symbol, unravel(unit, [x.shape[0], *given["tiles"]]))
            with code.loop(side) as down, code.loop(side) as across:
                steps = zip(corner, (down, across), given["low"])
                place = [i * given["tile"] + step - low for i, step, low in steps]
                pointer = memory.address(x, [image, 0, *place])
                for position, extent in zip(place, x.shape[2:]):
                    for inside in memory.within(position, extent):
                        pointer = inside.select(pointer, zeros)
                code.store(table, pointer, down * side + across)

            def transform(channel: Dim, lanes: Lanes) -> None:
                def read(n: int) -> Value:
                    pixel = code.load(table, POINTER, n)
                    return code.load(pixel, FLOAT32, channel, lanes.count, lanes.mask)

                lines = [
                    _applied(matrix, [read(i * side + j) for j in range(side)]) for i in range(side)
                ]
                for j, column in enumerate(zip(*lines)):
                    for i, value in enumerate(_applied(matrix, column)):
                        memory.write(
                            op.result, [i * points + j, unit, channel + lanes.offset], lanes, value
                        )

            memory.sweep(channels, target.lanes, transform)

    scratch = (channels + target.lanes) * FLOAT32.itemsize
    units, work = op.result.shape[1], op.result.size
    return Frame(group).kernel("winograd", body, units=units, work=work, scratch=scratch)


def describe_output(group: Group, target: Target) -> Kernel:
    op = next(op for op in group.ops if op.primitive is WINOGRAD_OUTPUT)
    x, matrix = op.inputs[0], op.attributes["matrix"]
    (images, channels, *extents), tile, points = op.result.shape, len(matrix), len(matrix[0])
    stride = (ceiling_divide(channels, target.panel) + 1) * target.panel

    def body(memory: Memory, first: Value, last: Value) -> None:
        code = memory.code
        with code.loop(last, first) as unit:
            counts = [images, *(ceiling_divide(extent, tile) for extent in extents)]
            image, *corner = map(code.symbol, unravel(unit, counts))

            def transform(channel: Dim, lanes: Lanes) -> None:
                def read(n: int) -> Value:
                    return memory.read(x, [n, unit, channel + lanes.offset], lanes)

                lines = [
                    _applied(matrix, [read(i * points + j) for j in range(points)])
                    for i in range(points)
                ]
                for j, column in enumerate(zip(*lines)):
                    for i, value in enumerate(_applied(matrix, column)):
                        code.store(memory.scratch, value, (i * tile + j) * stride + channel)

            memory.sweep(channels, target.lanes, transform)
            rows, columns = (minimum(n - i * tile, tile) for n, i in zip(extents, corner))
            with code.loop(rows) as down, code.loop(columns) as across:

                def finish(channel: Dim, lanes: Lanes) -> None:
                    place = (down * tile + across) * stride + channel
                    value = code.load(memory.scratch, FLOAT32, place, lanes.count)
                    pixel = corner[0] * tile + down, corner[1] * tile + across
                    index = [image, channel + lanes.offset, *pixel]
                    Point(memory, index, lanes, {op.result: value}).store(group.results)

                memory.sweep(channels, target.panel, finish)

    work = x.size + op.result.size * cost(group.ops) // target.lanes
    scratch = tile * tile * stride * FLOAT32.itemsize
    return Frame(group).kernel("winograd", body, units=x.shape[1], work=work, scratch=scratch)
