"""Conv in groups of one channel or a few. A unit is a run of pixels, with all their channels.

For each vector of channels the run's sums stay in registers, so that one load serves all the
windows that hold it. Pixels are found through a table, in which padding points at a blank one.
"""

from __future__ import annotations

import math

from benday.codegen.indices import Index, unravel
from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import even_blocks
from benday.cpu.kernels.pixels import POINTERS_AT_ONCE, pixel_address, place_met
from benday.cpu.kernels.point import cost, finish_row
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, product
from benday.ir.types import INT64
from benday.ops.groups import Group

_MOST_UNROLLED_TAPS = 9


class Depthwise:
    def __init__(self, group: Group, target: CpuTarget) -> None:
        self.group, self.target = group, target
        self.op = group.product
        (self.x, self.taps), self.given = self.op.inputs, self.op.attributes
        batch, self.channels, *lines, self.width = self.op.result.shape
        self.lines, self.dtype = [batch, *lines], formats.register(self.taps.dtype)
        *sizes, across = self.given["sizes"]
        self.unrolled = across if across <= _MOST_UNROLLED_TAPS else 1
        self.looped = [*sizes, across // self.unrolled]
        """The taps that a loop runs over. Each stands for `unrolled` of them along the run."""
        most = max(8, target.registers // 2 - 2)
        self.run = int(even_blocks(self.width, most)) if isinstance(self.width, int) else most
        self.runs = ceiling_divide(self.width, self.run)
        stride, dilation = self.given["strides"][-1], self.given["dilations"][-1]
        self.readers: dict[int, list[tuple[int, int]]] = {}
        """By its distance from the first, the pixels of the run and the taps that meet an input."""
        for pixel in range(self.run):
            for tap in range(self.unrolled):
                self.readers.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))
        self.span = -(-len(self.readers) // POINTERS_AT_ONCE) * POINTERS_AT_ONCE
        self.stride = ceiling_divide(self.channels, target.panel) * target.panel
        self.scratch = Scratch()
        self.scratch.reserve("table", math.prod(self.looped) * self.span * INT64.itemsize)
        self.scratch.reserve("blank", self.stride * self.x.dtype.itemsize)
        self.scratch.reserve("sums", self.run * self.stride * self.op.result.dtype.itemsize)

    def units_of(self, first: Dim, last: Dim) -> tuple[Dim, Dim]:
        width = maximum(self.width, 1)
        start = first // width * self.runs + first % width // self.run
        return start, last // width * self.runs + ceiling_divide(last % width, self.run)

    def pixels_before(self, unit: Dim) -> Dim:
        runs = maximum(self.runs, 1)
        return minimum(
            unit // runs * self.width + unit % runs * self.run, product(self.lines) * self.width
        )

    @property
    def most_pixels(self) -> int:
        return self.run

    def _find_inputs(self, access: TensorAccess, image: Dim, place: Index) -> None:
        code, blank = access.code, self.scratch.at(access, "blank")
        distances = sorted(self.readers)
        distances += distances[-1:] * (self.span - len(distances))
        with code.loop(math.prod(self.looped)) as tap:
            *met, start = place_met(self.op, place, unravel(tap, self.looped))
            for first in range(0, self.span, POINTERS_AT_ONCE):
                along = code.symbol(code.vector(distances[first:][:POINTERS_AT_ONCE], INT64))
                index = [image, 0, *met, start + along]
                pointers = pixel_address(access, self.op, index, range(2, len(index)), blank)
                table = code.address(
                    self.scratch.at(access, "table"), POINTER, tap * self.span + first
                )
                code.store(table, pointers.splat(POINTERS_AT_ONCE))

    def _sum(self, access: TensorAccess, channel: Dim, lanes: Lanes) -> None:
        code, table, stored = access.code, self.scratch.at(access, "table"), self.x.dtype
        members = int(self.taps.shape[1])
        sums = [Variable(code.constant(0, self.dtype, lanes.count)) for _ in range(self.run)]
        with code.loop(math.prod(self.looped)) as line:
            for member in range(members):
                index = [member, channel + lanes.offset]
                weights = [
                    access.read(self.taps, [line * self.unrolled + tap, *index], lanes)
                    for tap in range(self.unrolled)
                ]
                spread = [lane - lane % members + member for lane in range(lanes.count)]
                for entry, distance in enumerate(sorted(self.readers)):
                    pointer = code.load(table, POINTER, line * self.span + entry)
                    raw = code.load(
                        pointer, formats.storage(stored), channel, lanes.count, lanes.mask
                    )
                    value = formats.decode(raw, stored).to(self.dtype).shuffle(spread)
                    for pixel, tap in self.readers[distance]:
                        sums[pixel].set(value.multiply_add(weights[tap], sums[pixel].get()))
        for pixel, total in enumerate(sums):
            value = total.get().to(self.op.result.dtype)
            code.store(self.scratch.at(access, "sums"), value, pixel * self.stride + channel)

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code, result, panel = access.code, self.op.result, self.target.panel
        padding = code.constant(self.given["padding"], formats.storage(self.x.dtype), panel)
        with code.loop(self.stride // panel) as step:
            code.store(self.scratch.at(access, "blank"), padding, step * panel)
        with code.loop(last, first) as unit:
            image, *line, run = map(code.symbol, unravel(unit, [*self.lines, self.runs]))
            start = run * self.run
            self._find_inputs(access, image, [*line, start])
            access.vector_loop(
                self.channels, self.target.lanes, lambda at, lanes: self._sum(access, at, lanes)
            )
            with code.loop(minimum(self.width - start, self.run)) as pixel:
                finish_row(
                    access,
                    result,
                    code.address(
                        self.scratch.at(access, "sums"), result.dtype, pixel * self.stride
                    ),
                    self.channels,
                    lambda channel: [image, channel, *line, start + pixel],
                    self.group.results,
                )

    def kernel(self) -> NativeKernel:
        size, taps = self.op.result.size, product(self.taps.shape[:2])
        return KernelSignature(self.group).kernel(
            "depthwise",
            self._body,
            units=product(self.lines) * self.runs,
            work=size * (taps + cost(self.group.ops)) // self.target.lanes,
            scratch=self.scratch.size,
            operations=2 * size * taps,
        )
