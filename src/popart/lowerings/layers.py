"""Normalization, dropout, convolutions, recurrence and splines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import benday
from benday import Tensor, ops
from popart.lowerings.table import expect, expect_shape, lowers, sizes, wide


def _batch_normalization(unbiased: bool) -> Any:
    def lowering(
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        *,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        spatial: int = 1,
        node: Any,
    ) -> list[Tensor]:
        """With several outputs it uses the batch's statistics."""
        expect(x.rank >= 2, f"{x.describe()} needs a batch axis and a channel axis")
        kept = sizes(x)[1:2] if spatial else sizes(x)[1:]
        for parameter in (scale, bias, mean, variance):
            expect_shape(parameter, kept)
        spread = [1, *kept, *[1] * (x.rank - 1 - len(kept))]
        gain, shift, *stored = (ops.reshape(wide(p), spread) for p in (scale, bias, mean, variance))
        stored = [ops.stop_gradient(each) for each in stored]
        axes, live = [0, *range(1 + len(kept), x.rank)], len(node.outputs) > 1
        centre = ops.reduce_mean(wide(x), axes, keepdims=True) if live else stored[0]
        centred = wide(x) - centre
        square = ops.reduce_mean(centred * centred, axes, keepdims=True) if live else stored[1]
        result = ops.cast(centred * (1 / ops.sqrt(square + epsilon)) * gain + shift, x.dtype)
        if not live:
            return [result]
        count = math.prod(sizes(x)[axis] for axis in axes)
        estimate = square * (count / max(count - 1, 1)) if unbiased else square
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip(stored, (centre, estimate))
        ]
        statistics = (ops.reshape(ops.stop_gradient(s), kept) for s in (*running, centre, square))
        return [result, *map(ops.cast, statistics, [mean.dtype, variance.dtype] * 2)]

    return lowering


lowers("BatchNormalization", domain="")(_batch_normalization(unbiased=False))
lowers("BatchNormalization")(_batch_normalization(unbiased=True))


@lowers("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    strided: int = 0,
) -> list[Tensor]:
    expect(x.rank >= 2, f"{x.describe()} needs a batch axis and a channel axis")
    batch, channels, *rest = sizes(x)
    fits = num_groups > 0 and channels % num_groups == 0
    expect(fits, f"the {channels} channels of {x.describe()} do not form {num_groups} groups")
    expect_shape(scale, [channels])
    expect_shape(bias, [channels])
    split = (
        [channels // num_groups, num_groups] if strided else [num_groups, channels // num_groups]
    )
    grouped = ops.reshape(x, [batch, *split, math.prod(rest)])
    standard, *statistics = ops.standardize(grouped, [1 if strided else 2, 3], epsilon)
    gain, shift = (ops.reshape(wide(p), [channels, *[1] * len(rest)]) for p in (scale, bias))
    result = ops.reshape(standard, x.shape) * gain + shift
    flat = [ops.reshape(each, [batch * num_groups]) for each in statistics]
    return [ops.cast(each, x.dtype) for each in (result, *flat)]


@lowers("ShapedDropout")
def shaped_dropout(
    x: Tensor, *, shape: Sequence[int], ratio: float = 0.5, node: Any
) -> list[Tensor]:
    expect(0 <= ratio < 1, f"the ratio must be at least 0 and below 1, not {ratio}")
    drops = node.dropout and ratio > 0
    kept = (
        ops.random_uniform(node.random_key(), shape) >= ratio
        if drops
        else node.graph.constant(True)
    )
    mask = ops.broadcast(ops.broadcast(kept, shape), x.shape)
    if not drops:
        return [ops.identity(x), mask]
    return [ops.cast(ops.where(mask, wide(x) * (1 / (1 - ratio)), 0), x.dtype), mask]


@lowers("Dropout", domain="")
def dropout(x: Tensor, *others: Tensor, ratio: float = 0.5, node: Any) -> list[Tensor]:
    if node.opset > 11:
        return benday.lower("Dropout", [x, *others], {}, node)
    return shaped_dropout(x, shape=sizes(x), ratio=ratio, node=node)


def dilated(x: Tensor, steps: Sequence[int]) -> Tensor:
    """With zeros between the elements of each spatial axis, which then lie `steps` apart."""
    return ops.pad(x, [0] * x.rank, [0] * x.rank, interior=[0, 0, *(step - 1 for step in steps)])


def bordered(x: Tensor, pads: Sequence[int]) -> Tensor:
    """With zeros around the spatial axes. `pads` lists all starts, then all ends."""
    return ops.pad(x, [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]])


@lowers("MultiConv")
def multiple_convolutions(*inputs: Tensor | None, numConvs: int, **lists: Any) -> list[Tensor]:
    defaults = {"dilations": 1, "inDilations": 1, "strides": 1, "pads": 0, "outPads": 0}
    supplies: dict[str, Iterator[int]] = {
        name: iter(lists[name]) if lists.get(name) else itertools.repeat(default)
        for name, default in defaults.items()
    }

    def take(name: str, count: int) -> list[int]:
        values = list(itertools.islice(supplies[name], count))
        expect(len(values) == count, f"{name} has too few values for the convolutions")
        return values

    results = []
    for first in range(0, 3 * numConvs, 3):
        x, filters, bias = (*inputs[first : first + 3], None)[:3]
        assert x is not None and filters is not None
        fits = x.rank == filters.rank > 2 and 0 < sizes(filters)[1] <= sizes(x)[1]
        expect(fits, f"cannot convolve {x.describe()} with {filters.describe()}")
        rank = x.rank - 2
        result = ops.conv(
            dilated(x, take("inDilations", rank)),
            filters,
            strides=take("strides", rank),
            dilations=take("dilations", rank),
            pads=list(zip(take("pads", rank), take("pads", rank))),
            groups=sizes(x)[1] // sizes(filters)[1],
        )
        result = bordered(result, take("outPads", 2 * rank))
        results.append(result if bias is None else ops.add_bias(result, bias))
    for name, supply in supplies.items():
        unused = lists.get(name) and list(supply)
        expect(not unused, f"{name} has too many values for the convolutions")
    return results


@lowers("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    output_full_sequence: int = 1,
    node: Any,
) -> list[Tensor]:
    """The standard LSTM, whose gates i, o, f, c come here as f, i, c, o."""
    expect(x.rank == weights.rank == 3, "LSTM takes [T, B, I] and [4, I + H, H]")
    (_, batch, width), hidden = sizes(x), sizes(weights)[2]
    expect_shape(weights, [4, width + hidden, hidden])

    def reordered(gates: Tensor) -> Tensor:
        return ops.concat([ops.narrow(gates, 0, gate, 1) for gate in (1, 3, 0, 2)])

    rows = ops.reshape(ops.transpose(reordered(weights), [0, 2, 1]), [1, 4 * hidden, -1])
    if bias is not None:
        expect_shape(bias, [4, hidden])
        bias = ops.pad(ops.reshape(reordered(bias), [1, -1]), [0, 0], [0, 4 * hidden])
    if state is not None:
        expect_shape(state, [2, batch, hidden])
    initial: Sequence[Tensor] = () if state is None else ops.split(state, [1, 1])
    inputs = [x, *ops.split(rows, [width, hidden], 2), bias, lengths, *initial]
    sequence, last, cell = benday.lower("LSTM", inputs, {"hidden_size": hidden}, node, opset=11)
    output = ops.squeeze(sequence, 1) if output_full_sequence else ops.squeeze(last, 0)
    return [output, ops.squeeze(cell, 0)]


_SPLINES: dict[int, list[list[float]]] = {
    1: [[1, -1], [0, 1]],
    2: [[1 / 2, -1, 1 / 2], [1 / 2, 1, -1], [0, 0, 1 / 2]],
    3: [
        [1 / 6, -1 / 2, 1 / 2, -1 / 6],
        [2 / 3, 0, -1, 1 / 2],
        [1 / 6, 1 / 2, 1 / 2, -1 / 2],
        [0, 0, 0, 1 / 6],
    ],
}
"""For each degree, the pieces of the uniform B-spline as coefficients of 1, v, v^2 and so on."""


@lowers("SplineBasis")
def spline_basis(
    pseudo: Tensor, kernel_sizes: Tensor, is_open: Tensor, *, degree: int = 1, node: Any
) -> list[Tensor]:
    """For each edge, the products of one piece in each dimension, and the weight of each."""
    expect(degree in _SPLINES and pseudo.rank == 2, "SplineBasis takes [E, D] and a degree to 3")
    graph, (edges, dimensions) = node.graph, sizes(pseudo)
    counts = ops.cast(kernel_sizes, "int32")
    scaled = wide(pseudo) * ops.cast(
        counts - ops.cast(is_open, "int32") * degree, wide(pseudo).dtype
    )
    whole = ops.floor(scaled)
    fraction = ops.unsqueeze(scaled - whole, 2)
    pieces = graph.zeros(scaled.dtype, [degree + 1])
    for coefficients in reversed(list(zip(*_SPLINES[degree]))):
        pieces = pieces * fraction + graph.constant(coefficients, scaled.dtype)
    places = ops.unsqueeze(ops.cast(whole, "int32"), 2) + ops.iota(graph, degree + 1, "int32")
    basis = graph.zeros(scaled.dtype, [edges, 1, 1]) + 1
    index, stride = graph.zeros("int32", [edges, 1, 1]), graph.constant(1, "int32")
    for dimension in range(dimensions):
        piece, place = (
            ops.reshape(ops.narrow(x, 1, dimension, 1), [edges, -1, 1]) for x in (pieces, places)
        )
        count = ops.narrow(counts, 0, dimension, 1)
        basis = ops.reshape(piece * basis, [edges, 1, -1])
        index = ops.reshape(place % count * stride + index, [edges, 1, -1])
        stride = stride * count
    return [ops.cast(ops.squeeze(basis, 1), pseudo.dtype), ops.squeeze(index, 1)]


@lowers("SplineWeighting")
def spline_weighting(x: Tensor, weights: Tensor, basis: Tensor, index: Tensor) -> Tensor:
    products = ops.unsqueeze(wide(x), [1, 2]) @ ops.take(wide(weights), index)
    weighted = ops.squeeze(products, 2) * ops.unsqueeze(wide(basis), 2)
    return ops.cast(ops.reduce_sum(weighted, 1), x.dtype)
