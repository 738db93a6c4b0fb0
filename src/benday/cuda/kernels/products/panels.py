"""Products by small weights, and lookups in them. They are unpacked in registers, on each use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from benday.codegen.indices import broadcast_index, unravel
from benday.cuda.codegen import formats
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.point import checked_position
from benday.cuda.codegen.values import Value, triton_type
from benday.cuda.kernel import CudaKernel
from benday.cuda.kernels.products.blocks import VECTOR_OF_PANELS, Blocks, fitted
from benday.cuda.kernels.products.dots import Span, terms_from
from benday.cuda.kernels.products.matmul import MatMul
from benday.cuda.kernels.products.product import Place
from benday.cuda.kernels.tiles import warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, Shape, ceiling_divide
from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group
from benday.ops.prepared_blocks import Field, PanelLayout
from benday.ops.quantized import UPPER_HALF, Factor

_LONGEST_RUN = 8
_UNIT_STEPS = 2**23
"""From this float32 on, the last bits count ones. A code is put there, since converting is slow."""
_LOOKED_UP_AT_ONCE = 1024


class _Panels:
    """A `run` of a column's weights has one entry in each field, so that is read once for all."""

    def __init__(self, tensor: Tensor, layout: PanelLayout) -> None:
        self.tensor, self.layout = tensor, layout
        self.run = min(_LONGEST_RUN, *(field.span for field in layout.fields[:-1]))
        self.runs = layout.records * layout.step // self.run
        self.columns = tensor.shape[1] * layout.panel
        """With the zeros that fill the last panel."""

    def entries(
        self, code: KernelBuilder, matrix: Dim, run: Dim, column: Dim, mask: Mask
    ) -> list[Value]:
        """The words of the planes, and then the factors as float32."""
        layout, first = self.layout, run * self.run
        panel = matrix * self.tensor.shape[1] + column // layout.panel
        start = (panel * layout.records + first // layout.step) * layout.record_bytes

        def load(field: Field) -> Value:
            dtype = np.dtype(np.uint16) if field.dtype == UPPER_HALF else field.dtype
            stored = formats.storage(dtype)
            typed = f"{code.pointer(self.tensor)}.to(tl.pointer_type({triton_type(stored)}))"
            entry = first % layout.step // field.span * layout.panel + column % layout.panel
            offset = (start + field.start) // stored.itemsize + entry
            raw = code.load_at(code.shared(typed, "field"), stored, offset, mask, 0)
            if field.dtype == UPPER_HALF:
                return (raw.to(INT32) << 16).view(FLOAT32)
            return formats.decode(raw, dtype)

        values, planes = list(map(load, layout.fields[:-1])), len(layout.planes)
        return values[:planes] + [factor.to(FLOAT32) for factor in values[planes:]]

    def weights(self, code: KernelBuilder, entries: Sequence[Value], position: Dim) -> Value:
        """At a position along the column, within the run of these entries."""
        format, planes = self.layout.format, self.layout.planes
        factors = iter(entries[len(planes) :])

        def multiplied(some: Sequence[Factor]) -> Value:
            return functools.reduce(operator.mul, [next(factors) for _ in some])

        scale = multiplied(format.scales)
        if not planes:
            return scale
        pieces, low = [], 0
        for width, field, words in zip(planes, self.layout.fields, entries):
            piece = words >> code.value(position % field.span * width, INT32) & (1 << width) - 1
            pieces.append(piece << low if low else piece)
            low += width
        codes = functools.reduce(operator.or_, pieces)
        zero = 0 if isinstance(format.zero, Factor) else format.zero
        if format.codebook:
            values = _chosen(code, codes, [value - zero for value in format.codebook])
        else:
            bits = int(np.float32(_UNIT_STEPS).view(INT32))
            values = (codes | bits).view(FLOAT32) - (_UNIT_STEPS + zero)
        if isinstance(format.zero, Factor):
            values -= next(factors)
        return values * scale + multiplied(format.offsets) if format.offsets else values * scale

    def block(self, code: KernelBuilder, matrix: Dim, along: Span, across: Span) -> Value:
        """[weights of a column, columns]. Only the spans' starts and sizes count."""
        count = along.size // self.run
        runs, inside = code.span("runs", along.start // self.run, count, self.runs, 0, 3)
        lanes, _ = code.span("lanes", 0, self.run, self.run, 1, 3)
        columns, exist = code.span("columns", across.start, across.size, self.columns, 2, 3)
        entries = self.entries(code, matrix, runs, columns, [*inside, *exist])
        weights = self.weights(code, entries, runs * self.run + lanes)
        return weights.like(f"tl.reshape({weights}, {(along.size, across.size)})", hint="weights")


def _chosen(code: KernelBuilder, codes: Value, book: Sequence[float]) -> Value:
    """By halving the codebook for each bit."""
    values, bit = [code.constant(value, FLOAT32) for value in book], 1
    while len(values) > 1:
        is_set = (codes & bit).differs(0)
        pairs = [values[start : start + 2] for start in range(0, len(values), 2)]
        values, bit = [is_set.select(pair[-1], pair[0]) for pair in pairs], 2 * bit
    return values[0]


class BlockMatMul(MatMul):
    def __init__(self, group: Group, target: CudaTarget) -> None:
        super().__init__(group, target)
        self.panels = _Panels(self.op.inputs[1], self.op.attributes["layout"])
        self.is_transposed = self.op.attributes.get("transposed", False)
        self.itemsize = FLOAT32.itemsize
        self.matrix: Dim = 0
        """The one that the present block multiplies by."""
        blocks = VECTOR_OF_PANELS._replace(depth=VECTOR_OF_PANELS.depth * self.panels.run)
        self.vector_blocks = None if self.is_transposed else blocks

    def has_few_terms(self) -> bool:
        return False

    def right_batch(self, op: Op) -> Shape:
        return op.inputs[2].shape if op.inputs[2:] else ()

    def begin(self, code: KernelBuilder, place: Place) -> None:
        for choice in self.op.inputs[2:]:
            index = broadcast_index(self.batch_axes.at(place.batch)[:-2], choice)
            last = int(self.op.inputs[1].shape[0]) - 1
            clamped = code.read(choice, index, []).minimum(last).maximum(0)
            self.matrix = code.symbol(clamped, 0, last, "matrix")

    def right(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        if self.is_transposed:
            return self.panels.block(code, self.matrix, place.columns, terms).call("tl.trans")
        return self.panels.block(code, self.matrix, terms, place.columns)

    def vector_sums(
        self, code: KernelBuilder, place: Place, blocks: Blocks, steps: tuple[Dim, Dim]
    ) -> Value:
        """Each thread unpacks whole words. A block of all their codes would change threads."""
        panels, count = self.panels, blocks.depth // self.panels.run
        sums = code.variable("sums", code.constant(0, FLOAT32, (count, blocks.columns)))
        with code.loop(steps[1], steps[0]) as step:
            runs = terms_from(code, step * count, count, panels.runs, 0)
            mask = [*runs.mask, *place.columns.mask]
            entries = panels.entries(code, self.matrix, runs.at, place.columns.at, mask)
            for term in (runs.at * panels.run + lane for lane in range(panels.run)):
                is_whole = panels.runs * panels.run == self.depth
                terms = Span(term, runs.mask if is_whole else code.within(term, self.depth))
                left = self.left(code, place, terms).to(FLOAT32)
                sums.set(panels.weights(code, entries, term).call("tl.fma", left, sums))
        return sums.like(f"tl.sum({sums}, 0, keep_dims=True)")


def generate_lookup(group: Group, target: CudaTarget) -> CudaKernel:
    """For a BlockGather. A block takes a piece of one row."""
    (op,), code = group.ops, KernelBuilder(group, target)
    (table, indices), layout = op.inputs, op.attributes["layout"]
    panels, size = _Panels(table, layout), fitted(layout.depth, _LOOKED_UP_AT_ONCE)
    pieces = ceiling_divide(layout.depth, size)
    *index, piece = unravel(code.program(indices.size * pieces), [*indices.shape, pieces])
    column = checked_position(code, op, code.read(indices, index, []), layout.columns, [])
    start = code.symbol(code.text(piece), 0, int(pieces) - 1, "piece") * size
    positions, mask = code.span("positions", start, size, layout.depth)
    entries = panels.entries(code, 0, positions // panels.run, column, mask)
    code.write(op.result, [*index, positions], mask, panels.weights(code, entries, positions))
    launch = code.launch("lookup", indices.size * pieces, warps=warps_for(size))
    return kernel_of(group, "lookup", [launch])
