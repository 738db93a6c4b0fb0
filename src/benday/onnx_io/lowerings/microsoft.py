"""The fused operators that ONNX Runtime's optimizer writes into files, apart from attention."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benday import ops
from benday.errors import UnsupportedError
from benday.ir.graph import Tensor
from benday.ir.types import INT32
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings import activations, arithmetic, convolutions, products, withdrawn
from benday.onnx_io.lowerings.common import check_rank, check_shape, in_floats
from benday.onnx_io.lowerings.normalizations import rms_normalized
from benday.ops.elementwise import to_compute_type
from benday.ops.products import swap_last

microsoft = functools.partial(lowers, domain="com.microsoft")


def _plus(x: Tensor, *addends: Tensor | None) -> Tensor:
    return functools.reduce(
        ops.add, [to_compute_type(each) for each in (x, *addends) if each is not None]
    )


@microsoft("Gelu", "BiasGelu")
@in_floats
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_plus(x, bias))


@microsoft("FastGelu")
@in_floats
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_plus(x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


# ONNX Runtime keeps this one in the standard domain.
@lowers("SimplifiedLayerNormalization")
@microsoft("SimplifiedLayerNormalization")
def simplified_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    normal, inverse = rms_normalized(x, axis, epsilon)
    return ops.cast(normal * ops.cast(scale, normal.dtype), scale.dtype), inverse


@microsoft("SkipLayerNormalization")
def skip_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)
    standard, mean, inverse = ops.standardize(total, -1, epsilon)
    result = ops.cast(_plus(standard * to_compute_type(scale), shift), x.dtype)
    return result, mean, inverse, ops.cast(total, x.dtype)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)
    result, inverse = simplified_normalization(total, scale, epsilon=epsilon)
    return result, x.graph.zeros(inverse.dtype, inverse.shape), inverse, ops.cast(total, x.dtype)


@microsoft("EmbedLayerNormalization")
def embed_and_normalize(
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank(words, 2, 2)
    positions = ops.iota(words.graph, words.shape[1]) if positions is None else positions
    kinds = None if segments is None or segment_table is None else ops.take(segment_table, segments)
    rows = ops.take(word_table, words), ops.take(position_table, positions)
    result, _, _, total = skip_normalization(*rows, scale, shift, kinds, epsilon=epsilon)
    if mask is None:
        return result, words.graph.zeros(INT32, words.shape[:1]), total
    check_shape("the mask", mask, words.shape)
    return result, ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1), total


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = ops.move_axis(x, 0, -2) if batch else x
        return swap_last(x) if matrix and x.rank > 1 else x

    result = arranged(left, transBatchA, transA) @ arranged(right, transBatchB, transB)
    return result if alpha == 1 else result * alpha


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": ops.identity,
    "Clip": arithmetic.clip_1,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "LeakyRelu": activations.leaky_relu,
    "ParametricSoftplus": withdrawn.parametric_softplus,
    "Relu": activations.relu,
    "ScaledTanh": withdrawn.scaled_tanh,
    "Selu": activations.selu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": ops.tanh,
    "ThresholdedRelu": activations.thresholded_relu,
}


def _activated(x: Tensor, name: str, parameters: Mapping[str, float]) -> Tensor:
    """Parameters that the activation does not have are ignored, as in ONNX Runtime."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"the fused activation {name!r} is not supported",
            hint="use the file from before ONNX Runtime optimized it",
        )
    taken = inspect.signature(_ACTIVATIONS[name]).parameters
    return _ACTIVATIONS[name](x, **{key: parameters[key] for key in parameters if key in taken})


@microsoft("FusedConv")
def fused_conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    result = convolutions.conv(x, filters, bias, **geometry)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    parameters = dict(zip(names, activation_params))
    return _activated(result if addend is None else result + addend, activation, parameters)


@microsoft("FusedGemm")
def fused_gemm(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> Tensor:
    names = [name for name in ("alpha", "beta", "gamma") if f"activation_{name}" in attributes]
    parameters = {name: attributes.pop(f"activation_{name}") for name in names}
    return _activated(products.gemm(left, right, addend, **attributes), activation, parameters)
