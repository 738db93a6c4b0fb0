"""Finding the tiles that Winograd's method would spoil, and computing them directly.

There are at least a panel of channels, so the last vector overlaps the one before, without a mask.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from benday.cpu.codegen.builder import Code, Routine, Variable
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.kernels.squares import Square, Tile
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64
from benday.ops.groups import Group
from benday.ops.winograd import LARGEST_CONTRAST, LARGEST_VALUE, tile_counts

_TAPS = list(itertools.product(range(3), repeat=2))
_CHANNELS_IN_A_UNIT = 16


@contextlib.contextmanager
def _vectors(code: Code, extent: Dim, width: int) -> Iterator[tuple[Dim, Dim]]:
    """Each vector's number and start."""
    with code.loop(ceiling_divide(extent, width)) as step:
        yield step, code.symbol(minimum(step * width, extent - width))


def _largest(square: Square, groups: Sequence[Sequence[Sequence[Dim]]]) -> list[Value]:
    """The greatest magnitude in each group of pixels, as bits, among which NaN's are highest."""
    code = square.access.code
    lanes = code.target.lanes
    peaks = [Variable(code.constant(0, INT32, lanes)) for _ in groups]
    with _vectors(code, square.x.shape[1], lanes) as (_, channel):
        for peak, group in zip(peaks, groups, strict=True):
            bits = [code.load(square.pixel(*place), INT32, channel, lanes) for place in group]
            largest = functools.reduce(Value.maximum, (each & 0x7FFFFFFF for each in bits))
            peak.set(peak.get().maximum(largest))
    return [peak.get().across(Value.maximum) for peak in peaks]


def _stands_out(peak: Value, least: Value) -> Value:
    limit = (least.view(FLOAT32) * LARGEST_CONTRAST).minimum(LARGEST_VALUE)
    return ~(peak.view(FLOAT32) <= limit)


def generate_search(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    x, size, extents = op.inputs[0], op.attributes["tile"], op.attributes["extents"]
    # Every window holds one of these pixels, so they clear nearly all tiles.
    central = list(itertools.product((2, 3) if size == 4 else (2,), repeat=2))
    others = [x for x in itertools.product(range(size + 2), repeat=2) if x not in central]

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        square = Square(access, x, size + 2, op.attributes["low"], access.scratch)
        with code.loop(last, first) as unit:
            tile = Tile.at(access, unit, x.shape[0], tile_counts(extents, size), size)
            square.move_to(tile)
            peaks = _largest(square, [others, *([place] for place in central)])
            peak = functools.reduce(Value.maximum, peaks)
            least = Variable(functools.reduce(Value.minimum, peaks[1:]))
            with code.when(_stands_out(peak, least.get())):
                least.set(peak)
                rows, columns = (minimum(n - i, size) for n, i in zip(extents, tile.corner))
                with code.loop(rows) as down, code.loop(columns) as across:
                    (window,) = _largest(square, [[(down + i, across + j) for i, j in _TAPS]])
                    least.set(least.get().minimum(window))
            access.write(op.result, [unit], Lanes(), _stands_out(peak, least.get()))

    units = op.result.size
    work = units * (size + 2) ** 2 * (3 + x.shape[1] // target.lanes)
    scratch = Square.room(x, target.lanes)
    return KernelSignature(group).kernel("winograd", body, units=units, work=work, scratch=scratch)


@functools.cache
def direct_routine(size: int) -> Routine:
    """(square, taps, out, channels, outputs, stride): a tile's pixels, `stride` apart in `out`."""

    def body(code: Code, square: Value, taps: Value, out: Value, *extents: Value) -> None:
        channels, outputs, stride = map(code.symbol, extents)
        width = code.target.panel
        with _vectors(code, outputs, width) as (_, output), code.loop(size) as down:
            sums = [Variable(code.constant(0, FLOAT32, width)) for _ in range(size)]
            with code.loop(3) as i, code.loop(3) as j:
                start = (down + i) * (size + 2) + j
                pixels = [code.load(square, POINTER, start + across) for across in range(size)]
                with code.loop(channels) as channel:
                    place = ((i * 3 + j) * channels + channel) * outputs + output
                    weights = code.load(taps, FLOAT32, place, width)
                    for total, pixel in zip(sums, pixels, strict=True):
                        value = code.load(pixel, FLOAT32, channel)
                        total.set(weights.multiply_add(value, total.get()))
            for across, total in enumerate(sums):
                code.store(out, total.get(), (down * size + across) * stride + output)

    return Routine(f"direct_tile_{size}", (*[POINTER] * 3, *[INT64] * 3), body)


def generate_direct_gradient(group: Group, target: CpuTarget) -> NativeKernel:
    """A unit is some input channels. It adds up their taps over the tiles, in float64."""
    (op,) = group.ops
    (x, direct, gradient), size, lanes = op.inputs, op.attributes["tile"], target.lanes
    channels, outputs, extents = x.shape[1], gradient.shape[1], gradient.shape[2:]
    vectors, scratch = ceiling_divide(outputs, lanes), Scratch()
    totals_in_a_unit = _CHANNELS_IN_A_UNIT * vectors * len(_TAPS)
    scratch.reserve("totals", totals_in_a_unit * lanes * FLOAT64.itemsize)
    scratch.reserve("pixels", Square.room(x, lanes))
    scratch.reserve("gradients", Square.room(gradient, lanes))

    def slot(channel: Dim, vector: Dim, tap: Dim) -> Dim:
        return ((channel * vectors + vector) * len(_TAPS) + tap) * lanes

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code, totals = access.code, scratch.at(access, "totals")
        pixels = Square(access, x, size + 2, op.attributes["low"], scratch.at(access, "pixels"))
        gradients = Square(access, gradient, size, (0, 0), scratch.at(access, "gradients"))

        def add(tile: Tile, start: Dim, count: Dim) -> None:
            pixels.move_to(tile)
            gradients.move_to(tile)
            rows, columns = (minimum(n - i, size) for n, i in zip(extents, tile.corner))
            with code.loop(count) as channel, _vectors(code, outputs, lanes) as (vector, output):
                sums = [Variable(code.constant(0, FLOAT32, lanes)) for _ in _TAPS]
                with code.loop(rows) as down, code.loop(columns) as across:
                    slopes = code.load(gradients.pixel(down, across), FLOAT32, output, lanes)
                    for total, (i, j) in zip(sums, _TAPS, strict=True):
                        pixel = pixels.pixel(down + i, across + j)
                        value = code.load(pixel, FLOAT32, start + channel)
                        total.set(slopes.multiply_add(value, total.get()))
                for tap, total in enumerate(sums):
                    place = slot(channel, vector, tap)
                    held = code.load(totals, FLOAT64, place, lanes)
                    code.store(totals, held + total.get().to(FLOAT64), place)

        with code.loop(last, first) as unit:
            start = unit * _CHANNELS_IN_A_UNIT
            count = code.symbol(minimum(channels - start, _CHANNELS_IN_A_UNIT))
            with code.loop(totals_in_a_unit) as number:
                code.store(totals, code.constant(0, FLOAT64, lanes), number * lanes)
            with code.loop(direct.size) as tile, code.when(access.read(direct, [tile], Lanes())):
                counts = tile_counts(extents, size)
                add(Tile.at(access, tile, x.shape[0], counts, size), start, count)
            with (
                code.loop(len(_TAPS)) as tap,
                code.loop(count) as channel,
                _vectors(code, outputs, lanes) as (vector, output),
            ):
                total = code.load(totals, FLOAT64, slot(channel, vector, tap), lanes)
                place = access.address(op.result, [tap, (start + channel) * outputs + output])
                code.store(place, total.to(FLOAT32))

    units = ceiling_divide(channels, _CHANNELS_IN_A_UNIT)
    # As if one tile in a hundred were direct.
    work = (4 + direct.size * size**2 // 100) * op.result.size // lanes + units * direct.size
    return KernelSignature(group).kernel(
        "winograd", body, units=units, work=work, scratch=scratch.size
    )
