"""What all products share: blocks of sums, how they are computed, and the epilogue over them.

A product whose sizes are open has a launch for each form that may suit it. When the sizes are
known, all but one of those have no blocks.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benday.codegen.formats import register
from benday.codegen.indices import Index
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.point import Point
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.products import blocks as table
from benday.cuda.kernels.products.blocks import ARITHMETIC, Blocks, at_most, fitted
from benday.cuda.kernels.products.dots import Dots, Span, block_numbers, span, terms_from
from benday.cuda.kernels.tiles import WARP, covering, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, ceiling_divide, maximum, minimum, nominal, product
from benday.ir.types import FLOAT32, FLOAT64, is_float
from benday.ops.groups import Group

_FEW_ROWS = 4
"""Each of these reads all the weights, most often from the cache."""
_FEW_TERMS = 7
_LEAST_STEPS = 4
"""In a part of a split sum. Fewer would take less time than storing and adding the parts."""
_LONG_PART = 2048
"""Terms, after which large blocks are worth their larger partial sums."""
_CACHED_WEIGHTS = 1 << 22
"""Elements that stay in the second-level cache while all the rows go by."""
_ADDED_AT_ONCE = 512
_EPILOGUE_REGISTERS = 192
"""Of a thread's 255. The others hold addresses."""


class Place(NamedTuple):
    """A block of results."""

    batch: Dim
    rows: Span
    columns: Span


class Form(NamedTuple):
    sums: Callable[[KernelBuilder, Place, Blocks, tuple[Dim, Dim]], Value]
    blocks: Blocks
    chosen: Dim = 1
    """1 for the sizes that it serves, and 0 for the others."""
    parts: Dim = 1
    """Of each sum. Each goes to a block of its own, and a second launch adds them in order."""


class Product(abc.ABC):
    """`batches` products of [rows, depth] by [depth, columns]."""

    kind = "matmul"
    is_lanewise = False
    """Whether the left operand changes with the column too, which rules out matrix instructions."""
    vector_blocks: Blocks | None = table.VECTOR_ALONG
    """For one row at a time."""

    def __init__(
        self, group: Group, target: CudaTarget, batches: Dim, rows: Dim, depth: Dim, columns: Dim
    ) -> None:
        self.group, self.target, self.op = group, target, group.product
        self.batches, self.rows, self.depth, self.columns = batches, rows, depth, columns
        self.dtype = register(self.op.result.dtype)
        self.precision = self.op.attributes.get("precision")
        self.itemsize = max(x.dtype.itemsize for x in self.op.inputs[:2])
        """Of the wider operand, as it reaches the registers."""
        if self.dtype != FLOAT32:
            is_widening = self.op.inputs[0].dtype != self.op.result.dtype
            self.precision = "float64" if self.dtype == FLOAT64 else "int8" if is_widening else ""

    @abc.abstractmethod
    def left(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        """Zeros outside the mask of the terms, and likewise in `right`."""

    @abc.abstractmethod
    def right(self, code: KernelBuilder, place: Place, terms: Span) -> Value: ...

    @abc.abstractmethod
    def result_index(self, place: Place) -> Index: ...

    def begin(self, code: KernelBuilder, place: Place) -> None:  # noqa: B027
        """Read what all of a block's terms need."""

    def add_terms(self, code: KernelBuilder, place: Place, terms: Span, sums: Value) -> Value:
        """One product for each lane."""
        left, right = (read(code, place, terms).to(self.dtype) for read in (self.left, self.right))
        return left.call("tl.fma", right, sums) if is_float(self.dtype) else sums + left * right

    def vector_sums(
        self, code: KernelBuilder, place: Place, blocks: Blocks, steps: tuple[Dim, Dim]
    ) -> Value:
        """Each thread keeps sums of its own, which meet only at the end."""
        sums = code.variable("sums", code.constant(0, self.dtype, (blocks.depth, blocks.columns)))
        with code.loop(steps[1], steps[0]) as step:
            terms = terms_from(code, step * blocks.depth, blocks.depth, self.depth, 0)
            sums.set(self.add_terms(code, place, terms, sums))
        return sums.like(f"tl.sum({sums}, 0, keep_dims=True).to(tl.{self.dtype.name})")

    def _sums_by_terms(
        self, code: KernelBuilder, place: Place, blocks: Blocks, steps: tuple[Dim, Dim]
    ) -> Value:
        sums = code.variable("sums", code.constant(0, self.dtype, blocks[:2]))
        with code.loop(steps[1], steps[0], "term") as term:
            sums.set(self.add_terms(code, place, Span(term), sums))
        return sums

    def _matrix_sums(
        self, code: KernelBuilder, place: Place, blocks: Blocks, steps: tuple[Dim, Dim]
    ) -> Value:
        return Dots(code, ARITHMETIC[self.precision], blocks[:2], self.dtype).over_steps(
            lambda terms: self.left(code, place, terms),
            lambda terms: self.right(code, place, terms),
            self.depth,
            blocks.depth,
            steps,
        )

    def _counts(self, blocks: Blocks) -> list[Dim]:
        rows, columns = ceiling_divide(self.rows, blocks.rows), self.columns
        return [self.batches, rows, ceiling_divide(columns, blocks.columns)]

    def _parts(self, blocks: Blocks, count: Dim, wanted: int) -> Dim:
        """So many that `count` blocks become about `wanted` for each multiprocessor."""
        most = self.depth // (_LEAST_STEPS * blocks.depth)
        return maximum(minimum(wanted * self.target.multiprocessors // maximum(count, 1), most), 1)

    def vector_form(self, blocks: Blocks, chosen: Dim = 1, wanted: int = 1) -> Form:
        blocks = blocks._replace(
            columns=covering(self.columns, blocks.columns), depth=fitted(self.depth, blocks.depth)
        )
        batches, rows, columns = self._counts(blocks)
        count = product(bounds(extent)[0] or 1 for extent in (batches, rows)) * columns
        count = count if isinstance(batches, int) else count * batches
        return Form(self.vector_sums, blocks, chosen, self._parts(blocks, count, wanted))

    def has_few_terms(self) -> bool:
        return bounds(self.depth)[1] <= _FEW_TERMS

    def forms(self) -> Iterator[Form]:
        if self.is_lanewise or self.has_few_terms():
            yield self._form_by_terms()
            return
        many: Dim = 1
        if self.vector_blocks is not None:
            few = at_most(self.rows, _FEW_ROWS)
            many = 1 - few
            yield self.vector_form(self.vector_blocks, few)
        if self.precision not in ARITHMETIC:
            yield self._form_by_terms()._replace(chosen=many)
            return
        large, small = map(
            self._fitted, table.matrix_blocks(self.precision, self.itemsize, self.target)
        )
        count, parts = product(self._counts(large)), 1
        if isinstance(count, int) and nominal(self.depth) >= 2 * _LONG_PART:
            parts = (
                min(self.target.multiprocessors // count, nominal(self.depth) // _LONG_PART) or 1
            )
        # Smaller blocks read their operands more often, which pays only where some would be idle.
        is_small = at_most(count * parts, self.target.multiprocessors * 3 // 4)
        is_small = 1 if large[:3] == small[:3] else is_small
        yield Form(self._matrix_sums, large, many * (1 - is_small), parts)
        split = self._parts(small, product(self._counts(small)), 2)
        yield Form(self._matrix_sums, small, many * is_small, split)

    def _form_by_terms(self) -> Form:
        blocks = table.TERM_BY_TERM
        columns = covering(self.columns, blocks.columns)
        rows = covering(self.rows, blocks.rows * blocks.columns // columns)
        return Form(self._sums_by_terms, blocks._replace(rows=rows, columns=columns))

    def _epilogue_blocks(self) -> int:
        """The blocks that it holds at once, since all of its reads come before its writes."""
        read = {x for op in self.group.ops if op is not self.op for x in op.inputs}
        tensors = [*read.intersection(self.group.operands), *self.group.results]
        return max(sum(x.size == self.op.result.size for x in tensors), 1)

    def _fitted(self, blocks: Blocks) -> Blocks:
        rows, columns = fitted(self.rows, blocks.rows), fitted(self.columns, blocks.columns)
        least = max(table.SMALLEST, 32 // ARITHMETIC[self.precision].bytes)
        warps = blocks.warps if 2 * rows * columns >= blocks.rows * blocks.columns else 4
        most = _EPILOGUE_REGISTERS * warps * WARP // (rows * self._epilogue_blocks())
        while columns > max(most, table.SMALLEST):
            columns //= 2
        # Rows that are not aligned are loaded one element at a time, each with an address.
        is_ragged = isinstance(self.depth, int) and self.depth * self.itemsize % 16 != 0
        return Blocks(
            rows,
            columns,
            fitted(self.depth, blocks.depth // (1 + is_ragged), least),
            warps,
            blocks.stages,
        )

    def _place(self, code: KernelBuilder, blocks: Blocks, parts: Dim) -> tuple[Dim, Place]:
        """Neighbouring blocks share the larger operand, so that it leaves memory once."""
        batches, rows, columns = self._counts(blocks)
        is_cached = nominal(self.depth) * nominal(self.columns) <= _CACHED_WEIGHTS
        order = -1 if blocks.rows == 1 or not is_cached else 1
        part, batch, *inner = block_numbers(code, [parts, batches, *[rows, columns][::order]])
        row, column = inner[::order]
        down = Span(row)
        if blocks.rows > 1:
            down = span(code, "rows", row * blocks.rows, blocks.rows, self.rows, 0)
        across = span(code, "columns", column * blocks.columns, blocks.columns, self.columns, 1)
        return part, Place(batch, down, across)

    def _finish(self, code: KernelBuilder, place: Place, sums: Value) -> None:
        mask = [*place.rows.mask, *place.columns.mask]
        point = Point(code, self.result_index(place), mask, {self.op.result: sums})
        point.store(self.group.results)

    def _in_scratch(self, part: Dim, place: Place) -> tuple[Dim, list[Value | str]]:
        row = (part * self.batches + place.batch) * self.rows + place.rows.at
        return row * self.columns + place.columns.at, [*place.rows.mask, *place.columns.mask]

    def _launches(self, form: Form, is_split: Dim, room: Dim) -> Iterator[Launch]:
        blocks, parts = form.blocks, form.parts
        code = KernelBuilder(self.group, self.target, [room])
        part, place = self._place(code, blocks, parts)
        self.begin(code, place)
        steps = ceiling_divide(self.depth, blocks.depth)
        share = ceiling_divide(steps, parts)
        sums = form.sums(code, place, blocks, (part * share, minimum(part * share + share, steps)))
        if is_split == 0:
            self._finish(code, place, sums)
        elif is_split == 1:
            code.store_at(code.scratch(self.dtype), *self._in_scratch(part, place), sums)
        else:
            sums = code.variable("totals", sums)
            with code.block(f"if {code.text(parts)} > 1"):
                code.store_at(code.scratch(self.dtype), *self._in_scratch(part, place), sums)
            with code.block("else"):
                self._finish(code, place, sums)
        count = form.chosen * parts * product(self._counts(blocks))
        yield code.launch(self.kind, count, warps=blocks.warps, stages=blocks.stages)
        if is_split != 0:
            yield self._adding(parts, form.chosen * is_split, room)

    def _adding(self, parts: Dim, chosen: Dim, room: Dim) -> Launch:
        columns = covering(self.columns, _ADDED_AT_ONCE // 4)
        rows = covering(self.rows, _ADDED_AT_ONCE // columns)
        blocks = Blocks(rows, columns, 1, warps_for(rows * columns), 1)
        code = KernelBuilder(self.group, self.target, [room])
        _, place = self._place(code, blocks, 1)
        partial = code.scratch(self.dtype)
        sums = code.variable("sums", code.constant(0, self.dtype, (rows, columns)))
        with code.loop(parts, hint="part") as part:
            sums.set(sums + code.load_at(partial, self.dtype, *self._in_scratch(part, place)))
        self._finish(code, place, sums)
        count = chosen * product(self._counts(blocks))
        return code.launch(f"{self.kind}_parts", count, warps=blocks.warps)

    def kernel(self) -> CudaKernel:
        launches: list[Launch] = []
        size, scratch = self.op.result.size, list[Dim]()
        for form in self.forms():
            if form.chosen != 0:
                is_split = 1 - at_most(form.parts, 1)
                scratch.append(form.chosen * is_split * form.parts * size)
                launches += self._launches(form, is_split, scratch[-1])
        room = sum(scratch) * self.dtype.itemsize
        return kernel_of(self.group, self.kind, launches, room, 2 * size * self.depth)
