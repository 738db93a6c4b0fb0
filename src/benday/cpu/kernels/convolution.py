"""Conv and its filter gradient on the register tile. Images have their channels innermost."""

from __future__ import annotations

import math

from benday.codegen.indices import Index, dot, unravel
from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import BYTE, POINTER, Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import Blocked, Unit, even_blocks, pack_panels
from benday.cpu.kernels.pixels import POINTERS_AT_ONCE, pixel_address, place_met
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, nominal, product
from benday.ir.strides import placement
from benday.ir.types import INT64
from benday.ops.groups import Group
from benday.ops.prepared import terms_of


class Conv(Blocked):
    """Rows are output pixels. The table has, for each tap, the input pixel that it meets."""

    kind = "conv"

    def __init__(self, group: Group, target: CpuTarget) -> None:
        op = group.product
        self.x, self.filters = op.inputs
        self.given, shape = op.attributes, op.result.shape
        groups, self.sizes = self.given["groups"], list(self.given["sizes"])
        self.pixels = [shape[0], *shape[2:]]
        self.channels = self.x.shape[1] // groups
        self.depth = self.channels // terms_of(op)
        inner = math.prod(self.sizes) * self.depth
        super().__init__(group, target, groups, product(self.pixels), inner, shape[1] // groups)
        self.padded = [pair != (0, 0) for pair in self.given["pads"]]
        adjacent = placement(self.x).strides[-1] * self.given["dilations"][-1] == self.channels
        if adjacent and not self.padded[-1]:
            self.depth, self.sizes[-1] = self.depth * self.sizes[-1], 1
        self.taps = math.prod(self.sizes)
        self.tapped = self.taps > 1
        room = self.most_rows + POINTERS_AT_ONCE
        self.scratch.reserve(
            "table", (self.taps * self.most_rows + POINTERS_AT_ONCE) * INT64.itemsize
        )
        for axis in range(len(self.pixels)):
            self.scratch.reserve(f"places {axis}", room * INT64.itemsize)
        self.reserve("zeros", self.depth + self.width)

    def result_index(self, batch: Dim, row: Dim, column: Dim) -> Index:
        image, *place = unravel(row, self.pixels)
        return [image, batch * self.columns + column, *place]

    def start_rows(self, access: TensorAccess, unit: Unit) -> None:
        code, given = access.code, self.given
        table, zeros = self.scratch.at(access, "table"), self.scratch.at(access, "zeros")
        if any(self.padded):
            with code.loop(ceiling_divide(self.depth, self.width)) as step:
                count, dtype = self.width * self.terms, formats.storage(self.x.dtype)
                code.store(
                    zeros, code.constant(given.get("padding", 0), dtype, count), step * count
                )

        def pixel(index: Index, tap: Dim) -> Value:
            image, *place = index
            met = place_met(self.op, place, unravel(tap, self.sizes))
            padded = (axis for axis, is_padded in enumerate(self.padded, 2) if is_padded)
            return pixel_address(
                access, self.op, [image, unit.batch * self.channels, *met], padded, zeros
            )

        if self.taps == 1:
            # Where the image is dense, these divisions cancel.
            def enter(slot: Dim, row: Dim) -> None:
                code.store(code.address(table, POINTER, slot), pixel(unravel(row, self.pixels), 0))

            self.each_row(access, unit, enter)
            return
        places = self._list_pixels(access, unit)
        # A tap's last vector may reach into the entries of the next, which are written after it.
        vectors = ceiling_divide(self.slots(unit), POINTERS_AT_ONCE)
        with code.loop(self.taps) as tap, code.loop(vectors) as vector:
            slot = vector * POINTERS_AT_ONCE
            index = [code.symbol(code.load(x, INT64, slot, POINTERS_AT_ONCE)) for x in places]
            entries = code.address(table, POINTER, tap * self.most_rows + slot)
            code.store(entries, pixel(index, tap).splat(POINTERS_AT_ONCE))

    def _list_pixels(self, access: TensorAccess, unit: Unit) -> list[Value]:
        """For each axis, an array of each slot's place. Counting on needs no division."""
        code = access.code
        places = [self.scratch.at(access, f"places {axis}") for axis in range(len(self.pixels))]
        counters = [Variable(code.index(i)) for i in unravel(unit.row, self.pixels)]
        with code.loop(self.slots(unit)) as slot:
            carry = code.index(slot + 1) < code.index(unit.rows)
            for array, counter, extent in reversed([*zip(places, counters, self.pixels)]):
                code.store(array, counter.get(), slot)
                following = counter.get() + carry.to(INT64)
                carry = following.equals(code.index(extent))
                counter.set(carry.select(0, following))
        return places

    def fetch_left(self, access: TensorAccess, slot: Dim, ahead: int) -> None:
        stride, size = self.given["strides"][-1], self.x.dtype.itemsize
        pitch = placement(self.x).strides[-1] * stride * size
        new = self.channels * size * min(stride, self.given["sizes"][-1])
        lines = min(self.given["strides"][-2], self.sizes[-2]) if len(self.sizes) > 1 else 1
        for line in range(lines):
            tap = self.taps - 1 - line * self.sizes[-1]
            self.fetch(access, tap * self.most_rows + slot, ahead * pitch, new)

    def units_of(self, first: Dim, last: Dim) -> tuple[Dim, Dim]:
        blocks = first // self.block_rows, ceiling_divide(last, self.block_rows)
        return blocks[0] * self.column_blocks, blocks[1] * self.column_blocks

    def pixels_before(self, unit: Dim) -> Dim:
        return minimum(unit // self.column_blocks * self.block_rows, self.rows)

    @property
    def most_pixels(self) -> int:
        return self.most_rows

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        code, table = access.code, self.scratch.at(access, "table")
        panels = unit.batch * self.panels * self.inner * self.width
        weights = code.address(access.pointers[self.filters], self.right_dtype, panels)
        # A slab is a part of the only tap, or some whole taps.
        if self.taps == 1:
            extent, slab = self.depth, code.symbol(even_blocks(self.depth, self.limits.slab, 8), 1)
        else:
            extent, slab = (
                self.taps,
                even_blocks(self.taps, max(1, 2 * self.limits.slab // max(1, nominal(self.depth)))),
            )
        slabs = code.symbol(maximum(ceiling_divide(extent, slab), 1))
        with code.loop(slabs) as number:
            start = number * slab
            part = self._part(access, extent, start, slab) if slabs != 1 else extent
            unit_depth = 1 if self.taps == 1 else self.depth
            last = code.index(number + 1).equals(code.index(slabs))
            right = self.packed_slab(
                access, unit, weights, start * unit_depth, last, part * unit_depth
            )
            if self.taps == 1:
                right.update(skip=start, depth=part)
            else:
                entries = code.address(table, POINTER, start * self.most_rows)
                right.update(table=entries, taps=part, depth=self.depth)
            self.multiply(access, unit, accumulate=number, **right)


class FilterGradient(Blocked):
    """Rows are (tap, channel), and the sums run over pixels: a line of the image is a tap.

    The layout pass has put the image's padding in memory.
    """

    kind = "filter_gradient"
    tapped = strided = True

    def __init__(self, group: Group, target: CpuTarget) -> None:
        op = group.product
        self.x, self.gradient = op.inputs
        self.given, shape = op.attributes, op.result.shape
        groups, self.entries = self.given["groups"], [*shape[2:], shape[1]]
        self.lines = [self.gradient.shape[0], *self.gradient.shape[2:-1]]
        self.length = self.gradient.shape[-1]
        inner = product(self.lines) * self.length
        super().__init__(group, target, groups, product(self.entries), inner, shape[0] // groups)
        self.slab = max(1, self.limits.slab // max(1, nominal(self.length)))
        self.scratch.reserve("offsets", self.most_rows * 8)
        self.scratch.reserve("table", self.slab * self.most_rows * 8)
        self.reserve("right", self.slab * self.length * self.out_stride)

    def result_index(self, batch: Dim, row: Dim, column: Dim) -> Index:
        *taps, channel = unravel(row, self.entries)
        return [batch * self.columns + column, channel, *taps]

    def start_rows(self, access: TensorAccess, unit: Unit) -> None:
        code, offsets = access.code, self.scratch.at(access, "offsets")

        def enter(slot: Dim, row: Dim) -> None:
            *taps, channel = unravel(row, self.entries)
            met = [tap * dilation for tap, dilation in zip(taps, self.given["dilations"])]
            index = [0, unit.batch * self.entries[-1] + channel, *met]
            distance = dot(index, placement(self.x).strides) * self.dtype.itemsize
            code.store(offsets, code.index(distance), slot)

        self.each_row(access, unit, enter)

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        code, strides, lines = access.code, self.given["strides"], product(self.lines)
        offsets, table, room = (self.scratch.at(access, x) for x in ("offsets", "table", "right"))
        stride = self.slab * self.length * self.width
        with code.loop(maximum(ceiling_divide(lines, self.slab), 1)) as number:
            count = code.symbol(minimum(lines - number * self.slab, self.slab))
            with code.loop(count) as tap:
                image, *place = map(code.symbol, unravel(number * self.slab + tap, self.lines))
                line = access.address(
                    self.x, [image, 0, *(i * s for i, s in zip(place, strides)), 0]
                )
                with code.loop(self.slots(unit) // 2) as pair:
                    distances = code.load(offsets, INT64, 2 * pair, 2)
                    pointers = code.address(line, BYTE, distances)
                    code.store(
                        code.address(table, POINTER, tap * self.most_rows + 2 * pair), pointers
                    )

                def read(k: Dim, column: Dim, lanes: Lanes) -> Value:
                    channel = unit.batch * self.columns + unit.panel * self.width + column
                    return access.read(self.gradient, [image, channel, *place, k], lanes)

                pack_panels(
                    access,
                    code.address(room, self.dtype, tap * self.length * self.width),
                    self.dtype,
                    stride,
                    self.length,
                    unit.columns,
                    read,
                    transposing=False,
                    ragged=True,
                )
            self.multiply(
                access,
                unit,
                taps=count,
                depth=self.length,
                left_step=placement(self.x).strides[-1] * strides[-1],
                right=room,
                panel_stride=stride,
                accumulate=number,
            )
