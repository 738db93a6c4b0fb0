"""Attention a block of keys at a time, with a running peak and total for each query."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from benday.codegen.indices import Index, broadcast_index
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.point import Point
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.products.blocks import (
    ARITHMETIC,
    SMALLEST,
    WIDEST_SUMS,
    Arithmetic,
    AttentionBlocks,
    Blocks,
    at_most,
    attention_blocks,
    fitted,
)
from benday.cuda.kernels.products.dots import Dots, Read, Span, block_numbers, operand, span
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, ceiling_divide, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32, INT64
from benday.ops.attention import LOWEST
from benday.ops.groups import Group
from benday.ops.products import NARROW
from benday.passes.attention_forms import softmax_of


class Mixture:
    """The weighted sums of some rows, over one of the `pieces` into which a head is cut."""

    def __init__(
        self, code: KernelBuilder, arithmetic: Arithmetic, rows: int, piece: Dim, size: Dim
    ) -> None:
        width = fitted(size, WIDEST_SUMS)
        # tf32x3 keeps a second set of sums, which is smaller for a part of the columns.
        some = (
            width // 2 if arithmetic.input_precision == "tf32x3" and width == WIDEST_SUMS else width
        )
        self.dots = Dots(code, arithmetic, (rows, some))
        starts = (piece * width + start for start in range(0, width, some))
        self.sums = [(span(code, "columns", x, some, size, 1), self.dots.zeros()) for x in starts]

    @staticmethod
    def pieces(size: Dim) -> Dim:
        return ceiling_divide(size, fitted(size, WIDEST_SUMS))

    def add(self, weights: Value, read: Read, terms: int, factors: Value | None = None) -> None:
        """`read` is given the columns. The sums so far are first multiplied by the `factors`."""
        for columns, sums in self.sums:
            before = sums if factors is None else sums * factors
            sums.set(self.dots.dot(weights, read(columns), terms, before))

    def attend(
        self,
        size: int,
        steps: tuple[Dim, Dim],
        scores_of: Callable[[Dim], Value],
        values_of: Callable[[Dim, Span], Value],
    ) -> tuple[Value, Value]:
        """Add the values times exp(score - peak), and give the peaks and those weights' totals.

        Each step takes `size` keys. The functions are given the first of them.
        """
        code, column = self.dots.code, (self.dots.shape[0], 1)
        peaks = code.variable("peaks", code.constant(LOWEST, FLOAT32, column))
        totals = code.variable("totals", code.constant(0, FLOAT32, column))
        with code.loop(steps[1], steps[0]) as step:
            scores = scores_of(step * size).broadcast((column[0], size))
            highest = peaks.maximum(scores.call("tl.max", options=", 1, keep_dims=True"))
            weights, factors = ((x - highest).call("tl.exp") for x in (scores, peaks))
            totals.set(totals * factors + weights.call("tl.sum", options=", 1, keep_dims=True"))
            self.add(weights, functools.partial(values_of, step * size), size, factors)
            peaks.set(highest)
        return peaks, totals


def _launches(
    launch: Callable[[Blocks, Dim], Launch], choices: AttentionBlocks, rows: Dim, keys: Dim
) -> list[Launch]:
    """One for many rows and one for few, of which the sizes choose one."""
    few = at_most(rows, SMALLEST)
    return [
        launch(
            each._replace(rows=fitted(rows, each.rows), columns=fitted(keys, each.columns)), chosen
        )
        for each, chosen in ((choices.many_queries, 1 - few), (choices.few_queries, few))
        if chosen != 0
    ]


def _softmax_between(group: Group) -> tuple[Tensor | None, bool]:
    weights = [op for op in group.ops if op.kind is Kind.PRODUCT][1].inputs[0]
    narrowing = weights.produced_by(NARROW)
    return softmax_of(narrowing.inputs[0] if narrowing else weights)


def is_softmax_attention(group: Group) -> bool:
    """Whether a group of the form ATTENTION needs one pass over the keys, and stores no score."""
    first, second = (op for op in group.ops if op.kind is Kind.PRODUCT)
    early, (scores, _) = group.ops[: group.ops.index(second)], _softmax_between(group)
    graph, inner = second.result.graph, {*early, second}
    returned = {*graph.outputs, *graph.updates.values()}
    return (
        scores is not None
        and scores.producer in early
        and scores.shape == first.result.shape
        and sum(op.kind is Kind.REDUCTION for op in early) == 2
        and all(op.result not in returned and inner.issuperset(op.result.uses) for op in early)
    )


class FusedAttention:
    """For a group that `is_softmax_attention`. Any element-wise ops may come before the softmax."""

    def __init__(self, group: Group, target: CudaTarget) -> None:
        self.group, self.target = group, target
        self.first, self.second = (op for op in group.ops if op.kind is Kind.PRODUCT)
        *self.batch, self.queries, self.keys = self.first.result.shape
        self.size, self.value_size = self.first.inputs[0].shape[-1], self.second.result.shape[-1]
        self.precisions = [op.attributes.get("precision") for op in (self.first, self.second)]

    def _launch(self, blocks: Blocks, chosen: Dim) -> Launch:
        code = KernelBuilder(self.group, self.target)
        pieces = Mixture.pieces(self.value_size)
        counts = [*self.batch, pieces, ceiling_divide(self.queries, blocks.rows)]
        *batch, piece, number = block_numbers(code, counts)
        rows = span(code, "rows", number * blocks.rows, blocks.rows, self.queries, 0)
        masked, blind_is_zero = _softmax_between(self.group)

        def read(x: Tensor, down: Span, across: Span) -> Value:
            index = broadcast_index([*batch, down.at, across.at], x)
            return operand(code, x, index, [*down.mask, *across.mask])

        query, key = self.first.inputs
        products = Dots(code, ARITHMETIC[self.precisions[0]], blocks[:2])
        times = products.by(lambda terms: read(query, rows, terms), self.size, blocks.depth)

        def scores_of(start: Dim) -> Value:
            keys = span(code, "keys", start, blocks.columns, self.keys, 1)
            given = {self.first.result: times(lambda terms: read(key, terms, keys))}
            point = Point(code, [*batch, rows.at, keys.at], [*rows.mask, *keys.mask], given)
            assert masked is not None
            return code.masked(keys.mask, point[masked], -math.inf)

        def values_of(start: Dim, columns: Span) -> Value:
            keys = span(code, "keys", start, blocks.columns, self.keys, 0)
            return read(self.second.inputs[1], keys, columns)

        mixture = Mixture(code, ARITHMETIC[self.precisions[1]], blocks.rows, piece, self.value_size)
        steps = 0, ceiling_divide(self.keys, blocks.columns)
        _, totals = mixture.attend(blocks.columns, steps, scores_of, values_of)
        for columns, sums in mixture.sums:
            result = sums * (code.constant(1, FLOAT32) / totals)
            if blind_is_zero or self.keys == 0:
                result = (totals > 0).select(result, 0)
            index, mask = [*batch, rows.at, columns.at], [*rows.mask, *columns.mask]
            Point(code, index, mask, {self.second.result: result}).store(self.group.results)
        count = chosen * product(counts)
        return code.launch("attention", count, warps=blocks.warps, stages=blocks.stages)

    def kernel(self) -> CudaKernel:
        precision = self.precisions[0] if len(set(self.precisions)) == 1 else None
        choices = attention_blocks(precision, self.size, self.value_size)
        launches = _launches(self._launch, choices, self.queries, self.keys)
        operations = 2 * self.first.result.size * (self.size + self.value_size)
        return kernel_of(self.group, "attention", launches, operations=operations)


class Heads:
    """The operands of a PartialAttention, as one block reads them.

    Its rows are the queries of all the heads that share a key head, with those heads side by side.
    """

    def __init__(
        self, code: KernelBuilder, op: Op, operands: Sequence[Tensor], unit: Sequence[Dim]
    ) -> None:
        self.code, self.op = code, op
        self.query, self.key, self.value, self.first, self.stop, *self.masks = operands
        self.batch, self.key_head, self.part = unit
        self.sharing, self.keys = self.query.shape[1] // self.key.shape[1], self.key.shape[2]

    def position(self, rows: Span) -> Dim:
        return rows.at // self.sharing

    def head(self, rows: Span) -> Dim:
        return self.key_head * self.sharing + rows.at % self.sharing

    def result_index(self, rows: Span, column: Dim) -> Index:
        return [self.batch, self.position(rows), self.head(rows), self.part, column]

    def queries(self, rows: Span, terms: Span) -> Value:
        index = [self.batch, self.head(rows), self.position(rows), terms.at]
        return operand(self.code, self.query, index, [*rows.mask, *terms.mask])

    def cached(self, x: Tensor, keys: Span, terms: Span) -> Value:
        index = [self.batch, self.key_head, keys.at, terms.at]
        return operand(self.code, x, index, [*keys.mask, *terms.mask])

    def ends(self, positions: Span) -> tuple[Value, Value]:
        """The first key that each query sees, and where they stop. Outside the mask, none."""
        code, index = self.code, [self.batch, positions.at, self.part]
        first, stop = (
            code.read(x, index, positions.mask, 0).minimum(code.value(self.keys, INT64)).maximum(0)
            for x in (self.first, self.stop)
        )
        return first.to(code.index_type), stop.to(code.index_type)

    def ends_of_rows(self, rows: Span) -> tuple[Value, Value]:
        return self.ends(rows._replace(at=self.position(rows)))

    def seen_keys(self, rows: Span, ends: tuple[Value, Value]) -> tuple[Dim, Dim]:
        """The range of those that any of the rows sees."""
        code, (first, stop) = self.code, ends
        sees, shape, most = first < stop, (rows.size, 1), bounds(self.keys)[1]
        low = code.scalar(
            f"tl.min({sees.select(first, code.value(self.keys)).broadcast(shape)})", "low"
        )
        high = code.scalar(f"tl.max({sees.select(stop, 0).broadcast(shape)})", "high")
        return code.symbol(low, 0, most, "low"), code.symbol(high, 0, most, "high")

    def keys_within(self, start: Dim, size: int, seen: tuple[Dim, Dim], axis: int) -> Span:
        """The others are never read: a cache may hold anything there."""
        code = self.code
        keys = span(code, "keys", start, size, self.keys, axis)
        mask = code.within(keys.at - seen[0], seen[1] - seen[0])
        return keys._replace(mask=mask)

    def scores(
        self, products: Value, rows: Span, keys: Span, ends: tuple[Value, Value]
    ) -> tuple[Value, Value]:
        """With their slopes by the products."""
        code, scale, softcap = self.code, self.op.attributes["scale"], self.op.attributes["softcap"]
        scores, slopes = products * scale, code.constant(scale, FLOAT32)
        if softcap:
            capped = (products * (scale / softcap)).call("libdevice.tanh")
            scores, slopes = capped * softcap, slopes - capped * capped * scale
        index = [self.batch, self.head(rows), self.position(rows), keys.at]
        inside = [
            *rows.mask,
            code.shared(f"{code.text(keys.at)} < {code.text(self.keys)}", "inside"),
        ]
        for kept in (code.read(x, index, inside) for x in self.masks[1:]):
            scores, slopes = kept.select(scores, 0), kept.select(slopes, 0)
        for bias in self.masks[:1]:
            scores += code.read(bias, index, inside)
        key = code.value(keys.at)
        return ((key >= ends[0]) & (key < ends[1])).select(scores, -math.inf), slopes


class PartialAttention:
    def __init__(self, group: Group, target: CudaTarget) -> None:
        self.group, self.target, (self.op,) = group, target, group.ops
        query, _, value, first = self.op.inputs[:4]
        (batch, heads, queries, self.size), (_, shared, self.keys, self.value_size) = (
            query.shape,
            value.shape,
        )
        self.units, self.rows = [batch, shared, first.shape[2]], queries * (heads // shared)
        self.precision = self.op.attributes.get("precision")

    def _launch(self, blocks: Blocks, chosen: Dim) -> Launch:
        code = KernelBuilder(self.group, self.target)
        pieces, size = Mixture.pieces(self.value_size), blocks.columns
        counts = [*self.units, pieces, ceiling_divide(self.rows, blocks.rows)]
        *unit, piece, number = block_numbers(code, counts)
        heads, arithmetic = Heads(code, self.op, self.op.inputs, unit), ARITHMETIC[self.precision]
        rows = span(code, "rows", number * blocks.rows, blocks.rows, self.rows, 0)
        ends = heads.ends_of_rows(rows)
        seen, products = heads.seen_keys(rows, ends), Dots(code, arithmetic, blocks[:2])
        times = products.by(lambda terms: heads.queries(rows, terms), self.size, blocks.depth)

        def scores_of(start: Dim) -> Value:
            keys = heads.keys_within(start, size, seen, 1)
            raw = times(lambda terms: heads.cached(heads.key, keys, terms))
            return heads.scores(raw, rows, keys, ends)[0]

        def values_of(start: Dim, columns: Span) -> Value:
            return heads.cached(heads.value, heads.keys_within(start, size, seen, 0), columns)

        mixture = Mixture(code, arithmetic, blocks.rows, piece, self.value_size)
        steps, result = (seen[0] // size, ceiling_divide(seen[1], size)), self.op.result
        statistics = mixture.attend(size, steps, scores_of, values_of)
        for columns, sums in mixture.sums:
            index = heads.result_index(rows, columns.at)
            code.write(result, index, [*rows.mask, *columns.mask], sums)
        for column, value in enumerate(statistics):
            index = heads.result_index(rows, self.value_size + column)
            code.write(result, index, [*rows.mask, *code.within(piece, 1)], value)
        count = chosen * product(counts)
        return code.launch("attention", count, warps=blocks.warps, stages=blocks.stages)

    def kernel(self) -> CudaKernel:
        choices = attention_blocks(self.precision, self.size, self.value_size)
        launches = _launches(self._launch, choices, self.rows, self.keys)
        terms = product(self.units[:2]) * self.rows * self.keys * (self.size + self.value_size)
        return kernel_of(self.group, "attention", launches, operations=2 * terms)
