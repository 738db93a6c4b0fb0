"""Normalizations. Statistics are taken in float32 at least, whatever `stash_type` says."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import Node, lowers
from benday.onnx_io.lowerings.common import (
    check_broadcast,
    check_choice,
    check_rank,
    check_shape,
    in_floats,
    magnitude_power,
    root,
)
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import to_compute_type


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    check_broadcast("the scale", scale, x.shape)
    scaled = x * ops.cast(scale, x.dtype)
    if bias is None:
        return scaled
    check_broadcast("the bias", bias, x.shape)
    return scaled + ops.cast(bias, x.dtype)


def _per_channel(x: Tensor, values: Tensor, shape: Sequence[Dim] | None = None) -> Tensor:
    """A parameter for axis 1 of `x`, or for the axes from there on, ready to broadcast."""
    shape = x.shape[1:2] if shape is None else shape
    check_shape("a parameter", values, shape)
    return ops.reshape(ops.cast(values, x.dtype), [*shape, *[1] * (x.rank - 1 - len(shape))])


@lowers("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    stored_mean: Tensor,
    stored_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
    node: Node,
) -> list[Tensor]:
    check_rank(x, 1)
    wide = to_compute_type(x) if x.rank > 1 else ops.unsqueeze(to_compute_type(x), 1)
    stored = [stored_mean, stored_variance]
    shape = wide.shape[1:2] if spatial or scale.rank == 1 else wide.shape[1:]
    gain, offset, mean, variance = (_per_channel(wide, v, shape) for v in (scale, bias, *stored))
    # Before opset 14, asking for the statistics is what selects training.
    asked = training_mode or (node.opset < 14 and not is_test and any(node.outputs[1:]))
    if not (asked if node.live_statistics is None else node.live_statistics):
        factor = gain / ops.sqrt(variance + epsilon)
        result = ops.cast(wide * factor + (offset - mean * factor), x.dtype)
        return [result if x.rank > 1 else ops.squeeze(result, 1), *stored, *stored]
    axes = [0, *range(1 + len(shape), wide.rank)]
    batch_mean = ops.reduce_mean(wide, axes, keepdims=True)
    centred = wide - batch_mean
    batch_variance = ops.reduce_mean(centred * centred, axes, keepdims=True)
    result = ops.cast(centred * (gain / ops.sqrt(batch_variance + epsilon)) + offset, x.dtype)
    running, seen = [], []
    for statistic, old, new in zip(stored, (mean, variance), (batch_mean, batch_variance)):
        blend = old * momentum + new * (1 - momentum)
        running.append(ops.cast(ops.reshape(blend, shape), statistic.dtype))
        seen.append(ops.cast(ops.reshape(new, shape), statistic.dtype))
    for statistic, value in zip(stored, running):
        if node.live_statistics and statistic.role == "variable" and statistic.graph is node.graph:
            ops.assign(statistic, ops.stop_gradient(value))
    return [result if x.rank > 1 else ops.squeeze(result, 1), *running, *seen]


@lowers("InstanceNormalization")
@in_floats
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    check_rank(x, 3)
    normal, _, _ = ops.standardize(x, range(2, x.rank), epsilon)
    return normal * _per_channel(x, scale) + _per_channel(x, bias)


@lowers("GroupNormalization", since=18)
@in_floats
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    check_rank(x, 2)
    if num_groups < 1 or not guard(x.shape[1] % num_groups, "==", 0):
        raise ShapeError(f"the channels of {x.describe()} do not form {num_groups} equal groups")
    split = (num_groups, x.shape[1] // num_groups)
    grouped = ops.reshape(x, [x.shape[0], *split, *x.shape[2:]])
    normal, _, _ = ops.standardize(grouped, range(2, grouped.rank), epsilon)
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    if node.opset < 21:
        gain, offset = (_per_channel(grouped, values) for values in (scale, bias))
    else:
        spread = [*split, *[1] * (x.rank - 2)]
        gain, offset = (ops.reshape(_per_channel(x, values), spread) for values in (scale, bias))
    return ops.reshape(normal * gain + offset, x.shape)


# ONNX Runtime's optimizer writes this operator into files of any opset.
@lowers("LayerNormalization", since=1)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    normal, *statistics = ops.standardize(x, range(normalize_axis(axis, x.rank), x.rank), epsilon)
    result = ops.cast(_affine(normal, scale, bias), x.dtype)
    # 0 names no type. ONNX Runtime accepts it, and takes its statistics in float32.
    stashed = number_type(stash_type) if stash_type else FLOAT32
    return [result, *(ops.cast(each, stashed) for each in statistics)]


def rms_normalized(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """Over the axes from `axis` on; and the factor that does it. Both in the type of arithmetic."""
    wide, axes = to_compute_type(x), range(normalize_axis(axis, x.rank), x.rank)
    inverse = 1 / ops.sqrt(ops.reduce_mean(wide * wide, axes, keepdims=True) + epsilon)
    return wide * inverse, inverse


@lowers("RMSNormalization", since=23)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normal, _ = rms_normalized(x, axis, epsilon)
    return ops.cast(_affine(normal, scale, None), scale.dtype)


@lowers("MeanVarianceNormalization", since=9)
@in_floats
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    centred = x - ops.reduce_mean(x, axes or None, keepdims=True)
    variance = ops.reduce_mean(centred * centred, axes or None, keepdims=True)
    return centred / (root(variance) + epsilon)


@lowers("LpNormalization")
@in_floats
def norm_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    check_choice("p", p, (1, 2))
    norm = root(ops.reduce_sum(magnitude_power(x, p), axis, keepdims=True), p)
    return x / ops.where(ops.equal(norm, 0), 1, norm)


@lowers("LRN")
@in_floats
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    check_rank(x, 2)
    rows, others = ops.move_axis(x, 1, -1), [0] * (x.rank - 1)
    # Neighbours further away than there are channels never exist.
    low, high = (
        n if guard(n, "<=", x.shape[1]) else x.shape[1] for n in ((size - 1) // 2, size // 2)
    )
    framed = ops.windows(ops.pad(rows, [*others, low], [*others, high]), [low + 1 + high], [1], [1])
    base = ops.move_axis(ops.reduce_sum(framed * framed, -1), -1, 1) * (alpha / size) + bias
    return x / ops.sqrt(base * ops.sqrt(base)) if beta == 0.75 else x * base**-beta
