"""Random operators. Their numbers differ from every other runtime's, as the spec allows."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

from benday import ops
from benday.ir.dimensions import Dim
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType, compute_dtype
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import Node, lowers
from benday.onnx_io.lowerings.common import check_rank, scalar
from benday.ops.elementwise import to_compute_type
from benday.ops.folding import constant_value


def _draw(key: Tensor, shape: Sequence[Dim], stream: int, dtype: DType) -> Tensor:
    """Numbers in [0, 1), in the type of arithmetic for `dtype`, from two streams."""
    coarse = ops.random_uniform(key, shape, stream)
    if dtype != FLOAT64:
        return coarse
    fine = ops.random_uniform(key, shape, stream + 1)
    return ops.cast(coarse, FLOAT64) + ops.cast(fine, FLOAT64) * 2.0**-24


def _stream(seed: float | None) -> int:
    """The first of four streams that belong to a node's `seed`."""
    return 0 if seed is None else 4 * zlib.crc32(repr(seed).encode())


def _key(node: Node) -> Tensor:
    assert node.random_key is not None
    return node.random_key()


@lowers("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[Dim],
    dtype: int | DType = FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    node: Node,
) -> Tensor:
    wanted = number_type(dtype) if isinstance(dtype, int) else dtype
    return ops.cast(_draw(_key(node), shape, _stream(seed), wanted) * (high - low) + low, wanted)


@lowers("RandomNormal")
def random_normal(
    *,
    shape: Sequence[Dim],
    dtype: int | DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node: Node,
) -> Tensor:
    wanted, key = number_type(dtype) if isinstance(dtype, int) else dtype, _key(node)
    size, turn = (_draw(key, shape, _stream(seed) + offset, wanted) for offset in (0, 2))
    # The Box-Muller transform.
    normal = ops.sqrt(ops.log(1 - size) * -2) * ops.cos(turn * (2 * math.pi))
    return ops.cast(normal * scale + mean, wanted)


@lowers("RandomUniformLike")
def random_uniform_like(x: Tensor, *, dtype: int = 0, node: Node, **attributes: float) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype, node=node, **attributes)


@lowers("RandomNormalLike")
def random_normal_like(x: Tensor, *, dtype: int = 0, node: Node, **attributes: float) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype, node=node, **attributes)


@lowers("Bernoulli", since=15)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None, node: Node) -> Tensor:
    drawn = _draw(_key(node), x.shape, _stream(seed), x.dtype) < to_compute_type(x)
    return ops.cast(drawn, number_type(dtype) if dtype else x.dtype)


@lowers("Multinomial", since=7)
def multinomial(
    logits: Tensor, *, dtype: int = 0, sample_size: int = 1, seed: float | None = None, node: Node
) -> Tensor:
    check_rank(logits, 2, 2)
    wide = to_compute_type(logits)
    totals = ops.cumsum(ops.exp(wide - ops.reduce_max(wide, 1, keepdims=True)), 1)
    bounds = ops.unsqueeze(totals, 1)
    drawn = _draw(_key(node), [logits.shape[0], sample_size, 1], _stream(seed), wide.dtype)
    # A point in (0, total] lies beyond every bound before its class, and in no empty class.
    point = (1 - drawn) * ops.reduce_max(bounds, 2, keepdims=True)
    chosen = ops.reduce_sum(ops.cast(bounds < point, INT32), 2)
    return ops.cast(chosen, number_type(dtype) if dtype else INT32)


@lowers("Dropout", since=1)
def dropout_1(x: Tensor, *, ratio: float = 0.5, is_test: int = 0, node: Node) -> list[Tensor]:
    result, mask = dropout_12(x, node.graph.constant(ratio, FLOAT32), node=node)
    return [result, mask if node.opset >= 10 else ops.cast(mask, x.dtype)]


@lowers("Dropout", since=12)
def dropout_12(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    node: Node,
) -> list[Tensor]:
    rate = node.graph.constant(0.5, FLOAT32) if ratio is None else ops.cast(scalar(ratio), FLOAT32)
    if not node.dropout:
        if (
            node.dropout is False
            or training_mode is None
            or constant_value(scalar(training_mode)) == 0
        ):
            rate = node.graph.constant(0, FLOAT32)
        else:
            rate = ops.where(scalar(training_mode), rate, 0)
    if constant_value(rate) == 0:
        return [ops.identity(x), ops.broadcast(node.graph.constant(True, BOOL), x.shape)]
    rate = ops.stop_gradient(rate)
    kept = _draw(_key(node), x.shape, _stream(seed), FLOAT32) >= rate
    share = 1 - ops.cast(rate, compute_dtype(x.dtype))
    gain = ops.where(share > 0, 1 / share, 0)
    return [ops.cast(ops.where(kept, to_compute_type(x) * gain, 0), x.dtype), kept]
