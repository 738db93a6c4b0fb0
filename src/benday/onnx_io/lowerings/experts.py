"""ONNX Runtime's mixtures of experts. Each token meets only the experts that its router chooses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from benday import ops
from benday.errors import ModelError, ShapeError, UnsupportedError
from benday.ir.dimensions import Dim, pin
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, is_float
from benday.onnx_io import INT8_ACCURACY
from benday.onnx_io.lowerings import activations
from benday.onnx_io.lowerings.blocks import quantized_matrices, unpacked
from benday.onnx_io.lowerings.common import check_choice, check_rank, check_shape, clamp
from benday.onnx_io.lowerings.microsoft import microsoft
from benday.ops.elementwise import to_compute_type
from benday.ops.products import swap_last

# Unlike the standard's, this gelu is the approximation by tanh.
_gelu = functools.partial(activations.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "relu2": lambda x: ops.relu(x) ** 2,
    "gelu": _gelu,
    "geglu": _gelu,
    "silu": activations.swish,
    "identity": ops.identity,
}
_GATED = ("swiglu", "geglu")
_FOR_THE_CPU = "export the model for the CPU, as with the builder's `-e cpu`"


class _Layer(NamedTuple):
    name: str
    weights: Tensor
    """[experts, outputs, inputs]"""
    bias: Tensor | None

    def of(self, x: Tensor, chosen: Tensor, experts: Dim) -> Tensor:
        """`x` is [tokens, k or 1, 1, inputs], and `chosen` is [tokens, k]."""
        check_rank(self.weights, 3, 3)
        outputs = self.weights.shape[1]
        check_shape(f"{self.name}'s weights", self.weights, (experts, outputs, x.shape[-1]))
        rows = ops.broadcast(x, (*chosen.shape, 1, x.shape[-1]))
        result = rows @ ops.take(swap_last(ops.cast(self.weights, x.dtype)), chosen)
        if self.bias is None:
            return result
        check_shape(f"{self.name}'s bias", self.bias, (experts, outputs))
        return result + ops.take(ops.unsqueeze(ops.cast(self.bias, x.dtype), 1), chosen)


def _activated(
    gate: Tensor,
    linear: Tensor | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """Of the results of fc1 and, if there is one, of fc3."""
    check_choice("activation_type", activation_type, [*_ACTIVATIONS, "swiglu"])
    check_choice("swiglu_fusion", swiglu_fusion, (0, 1, 2))
    if activation_type in _GATED:
        if bool(swiglu_fusion) == (linear is not None):
            raise ModelError(
                f"{activation_type} takes its linear half either from fc3 or from fc1",
                hint="give fc3 and swiglu_fusion=0, or no fc3 and swiglu_fusion=1 or 2",
            )
        if linear is None:
            gate, linear = _halves(gate, interleaved=swiglu_fusion == 1)
    if linear is not None:
        check_shape("the result of fc3", linear, gate.shape)
    if activation_type != "swiglu":
        result = _ACTIVATIONS[activation_type](gate)
        return result if linear is None else result * linear
    assert linear is not None
    swish = functools.partial(activations.swish, alpha=activation_alpha)
    cap = functools.partial(clamp, high=swiglu_limit)
    linear = cap(linear, None if swiglu_limit is None else -swiglu_limit)
    gate = cap(swish(gate)) if swiglu_limit_after_activation else swish(cap(gate))
    return gate * (linear + activation_beta)


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half, odd = divmod(pin(x.shape[-1]), 2)
    if odd:
        raise ShapeError(f"fc1 has {x.shape[-1]} rows, which make no two halves")
    if interleaved:
        first, second = (ops.slice(x, [start], [2 * half], [-1], [2]) for start in (0, 1))
    else:
        first, second = ops.split(x, [half, half], -1)
    return first, second


def _choose(x: Tensor, router: Tensor, k: int, use_sparse_mixer: int) -> Tensor:
    if use_sparse_mixer:
        # ONNX Runtime ignores the attribute on the CPU, and so mixes other shares than the model's.
        raise UnsupportedError(
            "use_sparse_mixer is not supported", "export the model with its router as plain nodes"
        )
    check_rank(x, 2, 3)
    check_rank(router, 2, 2)
    tokens = x.shape[0] if x.rank == 2 else x.shape[0] * x.shape[1]
    check_shape("the router's logits", router, (tokens, router.shape[1]))
    if not 1 <= k <= (experts := pin(router.shape[1])):
        raise ModelError(f"k is {k}, but must be from 1 to the number of experts, {experts}")
    return ops.top_indices(router, k)


def _shares(router: Tensor, chosen: Tensor, normalize: bool) -> Tensor:
    logits = to_compute_type(router)
    if normalize:
        return ops.softmax(ops.take_along_axis(logits, chosen, 1), 1)
    return ops.take_along_axis(ops.softmax(logits, 1), chosen, 1)


def _mix(
    x: Tensor, chosen: Tensor, shares: Tensor, experts: Dim, layers: list[_Layer], **activation: Any
) -> Tensor:
    fc1, fc2, *fc3 = layers
    tokens, hidden = chosen.shape[0], x.shape[-1]
    rows = ops.reshape(to_compute_type(x), (tokens, 1, 1, hidden))
    linear = fc3[0].of(rows, chosen, experts) if fc3 else None
    inner = _activated(fc1.of(rows, chosen, experts), linear, **activation)
    results = fc2.of(inner, chosen, experts)
    check_shape("the result of fc2", results, (*chosen.shape, 1, hidden))
    total = ops.reduce_sum(results * ops.reshape(shares, (*chosen.shape, 1, 1)), 1)
    return ops.cast(ops.reshape(total, x.shape), x.dtype)


@microsoft("MoE")
def mixture(
    x: Tensor,
    router: Tensor,
    weights1: Tensor,
    bias1: Tensor | None,
    weights2: Tensor,
    bias2: Tensor | None = None,
    weights3: Tensor | None = None,
    bias3: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Tensor:
    chosen = _choose(x, router, k, use_sparse_mixer)
    shares = _shares(router, chosen, bool(normalize_routing_weights))
    given = {"fc1": (weights1, bias1), "fc2": (weights2, bias2), "fc3": (weights3, bias3)}
    layers = [_Layer(name, w, bias) for name, (w, bias) in given.items() if w is not None]
    return _mix(x, chosen, shares, router.shape[1], layers, **activation)


def _dequantized(
    name: str,
    packed: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    bits: int,
    block: int,
    int8_inputs: bool,
) -> Tensor:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"{name} has {bits} bits", "quantize the experts to 2, 4 or 8 bits")
    if scales is None or not is_float(scales.dtype):
        raise ModelError(f"{name} needs scales that are floats")
    check_rank(packed, 3, 3)
    experts, rows, width = map(pin, packed.shape)
    depth = width * 8 // bits
    if block > 0 and scales.rank == 3:
        check_shape(f"{name}'s scales", scales, (experts, rows, -(-depth // block)))
    else:
        check_shape(f"{name}'s scales", scales, (experts, rows, 1)[: max(scales.rank, 2)])
        block, scales = depth, ops.reshape(scales, (experts, rows, 1))
        if zeros is not None and zeros.rank == 2:
            # Those of whole rows are packed across the rows.
            check_shape(f"{name}'s zero points", zeros, (experts, -(-rows * bits // 8)))
            zeros = ops.cast(ops.narrow(unpacked(zeros, bits), 1, 0, rows), FLOAT32)
            zeros = ops.unsqueeze(zeros, 2)
    return quantized_matrices(
        packed, scales, zeros, bits=bits, block=block, depth=depth, int8_inputs=int8_inputs
    )


@microsoft("QMoE")
def quantized_mixture(
    x: Tensor,
    router: Tensor,
    packed1: Tensor,
    scales1: Tensor | None,
    bias1: Tensor | None,
    packed2: Tensor,
    scales2: Tensor | None = None,
    bias2: Tensor | None = None,
    packed3: Tensor | None = None,
    scales3: Tensor | None = None,
    bias3: Tensor | None = None,
    zeros1: Tensor | None = None,
    zeros2: Tensor | None = None,
    zeros3: Tensor | None = None,
    router_weights: Tensor | None = None,
    *float_scales: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **activation: Any,
) -> Tensor:
    if quant_type != "int" or any(each is not None for each in float_scales):
        raise UnsupportedError("only experts that are integers are supported", _FOR_THE_CPU)
    if weights_prepacked == 1:
        raise UnsupportedError("the experts are packed for a GPU's kernels", _FOR_THE_CPU)
    chosen = _choose(x, router, k, use_sparse_mixer)
    if router_weights is None:
        # ONNX Runtime rescales these whatever the attribute says.
        shares = _shares(router, chosen, normalize=True)
    else:
        check_shape("the router's weights", router_weights, router.shape)
        shares = ops.take_along_axis(to_compute_type(router_weights), chosen, 1)
        if normalize_routing_weights:
            total = ops.reduce_sum(shares, 1, keepdims=True)
            shares = shares / ops.where(ops.equal(total, 0), 1, total)
    given = {
        "fc1": (packed1, scales1, zeros1, fc1_expert_weight_bits or expert_weight_bits, bias1),
        "fc2": (packed2, scales2, zeros2, fc2_expert_weight_bits or expert_weight_bits, bias2),
        "fc3": (packed3, scales3, zeros3, fc3_expert_weight_bits or expert_weight_bits, bias3),
    }
    rounds = accuracy_level == INT8_ACCURACY
    layers = [
        _Layer(name, _dequantized(name, packed, scales, zeros, bits, block_size, rounds), bias)
        for name, (packed, scales, zeros, bits, bias) in given.items()
        if packed is not None
    ]
    return _mix(x, chosen, shares, router.shape[1], layers, **activation)
