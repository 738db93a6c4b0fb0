"""Attention's backward pass, which computes the scores again a block at a time.

The queries, the keys and the values each have a launch. A block holds some of their gradients and
walks along the other side of the scores, so no two blocks add to one element.
"""

from __future__ import annotations

import functools

from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.products.attention import Heads, Mixture
from benday.cuda.kernels.products.blocks import ARITHMETIC, attention_blocks, fitted
from benday.cuda.kernels.products.dots import Dots, Read, Span, block_numbers, operand, span
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, ceiling_divide, maximum, minimum, product
from benday.ops.groups import Group

_SEARCHED_AT_ONCE = 512


def _cut(code: KernelBuilder, read: Read, size: Dim) -> Read:
    """The result is as wide as the wider of a key and a value. The other is filled with zeros."""
    return lambda columns: read(
        columns._replace(mask=code.within(columns.at, size) or columns.mask)
    )


class AttentionGradient:
    """A seed is the gradient of one of the forward pass's results."""

    def __init__(self, group: Group, target: CudaTarget) -> None:
        self.group, self.target, (self.op,) = group, target, group.ops
        self.gradient, self.peaks, *self.operands = self.op.inputs
        batch, heads, self.queries, self.size = self.operands[0].shape
        _, shared, self.keys, self.value_size = self.operands[2].shape
        self.units, self.rows = [batch, shared], self.queries * (heads // shared)
        precision = self.op.attributes.get("precision")
        self.arithmetic = ARITHMETIC[precision]
        self.blocks = attention_blocks(precision, self.size, self.value_size).gradient
        self.width = self.op.result.shape[3]
        self.pieces = Mixture.pieces(self.width)

    def _seeds(self, heads: Heads, rows: Span, terms: Span) -> Value:
        index = heads.result_index(rows, terms.at)
        return operand(heads.code, self.gradient, index, [*rows.mask, *terms.mask])

    def _weights(
        self, heads: Heads, products: Value, rows: Span, keys: Span, ends: tuple[Value, Value]
    ) -> tuple[Value, Value]:
        """With the slopes of their scores."""
        scores, slopes = heads.scores(products, rows, keys, ends)
        peaks = heads.code.read(self.peaks, heads.result_index(rows, 0), rows.mask, 0)
        return (scores - peaks).call("tl.exp"), slopes

    def _of_products(
        self, heads: Heads, rows: Span, weights: Value, slopes: Value, of_weights: Value
    ) -> Value:
        of_totals = self._seeds(heads, rows, Span(self.value_size + 1))
        return weights * (of_weights + of_totals) * slopes

    def _store(self, heads: Heads, rows: Span, first: Dim, mixture: Mixture) -> None:
        for columns, sums in mixture.sums:
            index = [heads.batch, heads.key_head, first + rows.at, columns.at]
            heads.code.write(self.op.result, index, [*rows.mask, *columns.mask], sums)

    def _of_queries(self) -> Launch:
        code, blocks = KernelBuilder(self.group, self.target), self.blocks
        counts = [*self.units, self.pieces, ceiling_divide(self.rows, blocks.rows)]
        *unit, piece, number = block_numbers(code, counts)
        heads, size = Heads(code, self.op, self.operands, [*unit, 0]), blocks.columns
        rows = span(code, "rows", number * blocks.rows, blocks.rows, self.rows, 0)
        ends = heads.ends_of_rows(rows)
        seen, dots = heads.seen_keys(rows, ends), Dots(code, self.arithmetic, blocks[:2])
        by_queries = dots.by(functools.partial(heads.queries, rows), self.size, blocks.depth)
        by_seeds = dots.by(
            functools.partial(self._seeds, heads, rows), self.value_size, blocks.depth
        )
        mixture = Mixture(code, self.arithmetic, blocks.rows, piece, self.width)
        with code.loop(ceiling_divide(seen[1], size), seen[0] // size) as step:
            across, down = (heads.keys_within(step * size, size, seen, axis) for axis in (1, 0))
            products = by_queries(functools.partial(heads.cached, heads.key, across))
            weights, slopes = self._weights(heads, products, rows, across, ends)
            of_weights = by_seeds(functools.partial(heads.cached, heads.value, across))
            terms = self._of_products(heads, rows, weights, slopes, of_weights)
            keys = functools.partial(heads.cached, heads.key, down)
            mixture.add(terms, _cut(code, keys, self.size), size)
        self._store(heads, rows, 0, mixture)
        return code.launch("attention", product(counts), warps=blocks.warps, stages=blocks.stages)

    def _seeing_rows(self, heads: Heads, keys: Span) -> tuple[Dim, Dim]:
        """The range of those that see any of the keys."""
        code, size = heads.code, fitted(self.queries, _SEARCHED_AT_ONCE)
        low, high = (
            code.variable("low", code.value(self.queries)),
            code.variable("high", code.value(0)),
        )
        with code.loop(ceiling_divide(self.queries, size)) as step:
            positions = span(code, "positions", step * size, size, self.queries, 0)
            (first, stop), at = heads.ends(positions), code.value(positions.at)
            sees = (first < code.value(keys.start + keys.size)) & (stop > code.value(keys.start))
            low.set(sees.select(at, low).call("tl.min").minimum(low))
            high.set(sees.select(at + 1, 0).call("tl.max").maximum(high))
        most = bounds(self.queries)[1]
        return code.symbol(low, 0, most) * heads.sharing, code.symbol(high, 0, most) * heads.sharing

    def _of_keys(self, *, of_values: bool) -> Launch:
        code, blocks = KernelBuilder(self.group, self.target), self.blocks
        shares, size = self.op.attributes["shares"], blocks.columns
        counts = [*self.units, shares, self.pieces, ceiling_divide(self.keys, blocks.rows)]
        *unit, share, piece, number = block_numbers(code, counts)
        heads = Heads(code, self.op, self.operands, [*unit, 0])
        keys = span(code, "keys", number * blocks.rows, blocks.rows, self.keys, 0)
        low, high = self._seeing_rows(heads, keys)
        first, last = low // size, ceiling_divide(high, size)
        length = ceiling_divide(maximum(last - first, 0), shares)
        start = first + share * length
        dots = Dots(code, self.arithmetic, blocks[:2])
        by_keys = dots.by(functools.partial(heads.cached, heads.key, keys), self.size, blocks.depth)
        values = functools.partial(heads.cached, heads.value, keys)
        by_values = dots.by(values, self.value_size, blocks.depth)
        mixture = Mixture(code, self.arithmetic, blocks.rows, piece, self.width)
        with code.loop(minimum(start + length, last), start) as step:
            across, down = (
                span(code, "rows", step * size, size, self.rows, axis) for axis in (1, 0)
            )
            products = by_keys(functools.partial(heads.queries, across))
            terms, slopes = self._weights(heads, products, across, keys, heads.ends_of_rows(across))
            if of_values:
                others = _cut(code, functools.partial(self._seeds, heads, down), self.value_size)
            else:
                of_weights = by_values(functools.partial(self._seeds, heads, across))
                terms = self._of_products(heads, across, terms, slopes, of_weights)
                others = _cut(code, functools.partial(heads.queries, down), self.size)
            mixture.add(terms, others, size)
        self._store(heads, keys, self.rows + (2 * share + of_values) * self.keys, mixture)
        return code.launch("attention", product(counts), warps=blocks.warps, stages=blocks.stages)

    def kernel(self) -> CudaKernel:
        launches = [self._of_queries(), *(self._of_keys(of_values=x) for x in (False, True))]
        terms = product(self.units) * self.rows * self.keys * (3 * self.size + 2 * self.value_size)
        return kernel_of(self.group, "attention", launches, operations=2 * terms)
