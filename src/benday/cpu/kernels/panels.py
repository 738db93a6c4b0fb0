"""Reading small weights from their panels, by the description of their format."""

from __future__ import annotations

import functools
import operator

import numpy as np

from benday.codegen.indices import unravel
from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import BYTE, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group
from benday.ops.prepared_blocks import WORD_BITS, Field, PanelLayout
from benday.ops.quantized import UPPER_HALF, Factor

RUN = WORD_BITS
"""The weights of a column that one turn of a loop reads. Each plane has whole words of them."""

_BYTES_FETCHED_AHEAD = 4096


class PanelReader:
    """Some neighbouring columns of a panel, in the `RUN` rows from `run * RUN` on."""

    def __init__(
        self, code: Code, layout: PanelLayout, panel: Value, run: Dim, column: Dim, lanes: int
    ) -> None:
        self.code, self.layout, self.column, self.lanes = code, layout, column, lanes
        runs = layout.step // RUN
        self.record = code.address(panel, BYTE, run // runs * layout.record_bytes)
        self.first = run % runs * RUN
        count, fields = len(layout.planes), layout.fields
        self.planes, factors = fields[:count], iter(fields[count:])
        self.scales = [next(factors) for _ in layout.format.scales]
        self.zero = next(factors) if isinstance(layout.format.zero, Factor) else None
        self.offsets = [next(factors) for _ in layout.format.offsets]
        self._loaded: dict[tuple[tuple[Field, ...], int], Value] = {}

    def entry(self, field: Field, row: int) -> Value:
        """The field's entry for that row of the run."""
        number = self.first // field.span + row // field.span
        start = self.code.address(self.record, BYTE, field.start)
        place = number * self.layout.panel + self.column
        if field.dtype == UPPER_HALF:
            halves = self.code.load(start, np.dtype(np.uint16), place, self.lanes)
            return (halves.to(INT32) << 16).view(FLOAT32)
        raw = self.code.load(start, formats.storage(field.dtype), place, self.lanes)
        return formats.decode(raw, field.dtype)

    def factor(self, fields: list[Field], row: int) -> Value:
        """The product of these factors."""
        key = tuple(fields), row // min(field.span for field in fields)
        if key not in self._loaded:
            numbers = (self.entry(field, row).to(FLOAT32) for field in fields)
            self._loaded[key] = functools.reduce(operator.mul, numbers)
        return self._loaded[key]

    def weight(self, row: int) -> Value:
        format, scale = self.layout.format, self.factor(self.scales, row)
        if not format.bits:
            return scale
        parts, low = [], 0
        for width, plane in zip(self.layout.planes, self.planes):
            parts.append(
                (self.entry(plane, row) >> row % plane.span * width & (1 << width) - 1) << low
            )
            low += width
        codes = functools.reduce(operator.or_, parts)
        value = _looked_up(format.codebook, codes) if format.codebook else codes.to(FLOAT32)
        if format.zero:
            value -= self.factor([self.zero], row) if self.zero else format.zero
        return value * scale + self.factor(self.offsets, row) if self.offsets else value * scale

    def four_codes(self, word: int) -> Value:
        """In each lane, the codes that meet that word of the run's quantized inputs."""
        (plane,), bits = self.planes, self.layout.format.bits
        packed = self.entry(plane, word * 4)
        if bits == 8:
            return packed
        return packed >> word % (8 // bits) * bits & 0x01010101 * ((1 << bits) - 1)

    def fetch_ahead(self) -> None:
        """Past a matrix's end lie, as a rule, the weights of the next product."""
        size = self.layout.record_bytes * RUN // self.layout.step
        start = self.code.address(self.record, BYTE, self.first // RUN * size)
        for offset in range(0, size, CACHE_LINE):
            self.code.prefetch(self.code.address(start, BYTE, _BYTES_FETCHED_AHEAD + offset))


def _looked_up(codebook: tuple[float, ...], codes: Value) -> Value:
    code, lanes = codes.code, codes.lanes
    if lanes > code.target.lanes:
        return codes.piecewise(code.target.lanes, functools.partial(_looked_up, codebook))
    numbers = [*codebook, *[0.0] * (16 - len(codebook))]
    if lanes == 16 and code.target.has("avx512f"):
        name, table = "llvm.x86.avx512.permvar.sf.512", code.vector(numbers, FLOAT32)
        return code.call(name, table, codes, returns=FLOAT32, lanes=lanes)
    if lanes == 8 and code.target.has("avx2"):
        tables = (code.vector(half, FLOAT32) for half in (numbers[:8], numbers[8:]))
        low, high = (
            code.call("llvm.x86.avx2.permps", x, codes, returns=FLOAT32, lanes=8) for x in tables
        )
        return (codes < 8).select(low, high)
    table, result = code.vector(numbers, FLOAT32), code.constant(0, FLOAT32, lanes)
    for lane in range(lanes):
        result = result.with_lane(lane, table.lane(codes.lane(lane)))
    return result


def generate_lookup(group: Group, target: CpuTarget) -> NativeKernel:
    """A unit expands one column of a panel."""
    (op,) = group.ops
    (panels, indices), layout = op.inputs, op.attributes["layout"]

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        with code.loop(last, first) as unit:
            index = [code.symbol(each) for each in unravel(unit, indices.shape)]
            given = access.read(indices, index, Lanes())
            number = (given < 0).select(given + layout.columns, given)
            if op.attributes["checked"]:
                access.check(
                    op, (number < 0) | (number >= layout.columns), Lanes(), given, layout.columns
                )
            row = code.symbol(number.minimum(layout.columns - 1).maximum(0))
            panel, room = access.address(panels, [0, row // layout.panel, 0, 0]), access.scratch
            with code.loop(-(-layout.depth // RUN)) as run:
                reader = PanelReader(code, layout, panel, run, row % layout.panel, 1)
                for k in range(RUN):
                    code.store(room, reader.weight(k), run * RUN + k)

            def write(start: Dim, lanes: Lanes) -> None:
                value = code.load(room, FLOAT32, start, lanes.count)
                access.write(op.result, [*index, start + lanes.offset], lanes, value)

            access.vector_loop(layout.depth, target.lanes, write)

    scratch = layout.records * layout.step * FLOAT32.itemsize
    work = 4 * op.result.size
    return KernelSignature(group).kernel(
        "lookup", body, units=indices.size, work=work, scratch=scratch
    )
