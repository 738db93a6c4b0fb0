"""Products, normalizations and losses."""

from __future__ import annotations

from typing import Any

from benday import ops
from popart.lowerings.table import axis_of, wide
from popxl import dtypes
from popxl.op import Native, compute, compute_all
from popxl.ops.elementwise import alike, cast, equal, where
from popxl.ops.formulas import Factor
from popxl.ops.meanings import as_in_popart, graphcore, node
from popxl.tensor import Tensor, as_tensor


def matmul(
    lhs: Any,
    rhs: Any,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    def function(left: Native, right: Native) -> Native:
        if output_type is None or left.dtype != right.dtype:
            return ops.matmul(left, right)
        return ops.cast(wide(left) @ wide(right), dtypes.dtype.as_dtype(output_type)._native)

    return compute("matmul", function, *alike(lhs, rhs))


def softmax(t: Tensor, axis: int) -> Tensor:
    """Over all axes from `axis` on."""

    def function(x: Native) -> Native:
        # Benday's own guards the gradient of a row of minus infinity, and for that reads `t` too.
        values, axes = wide(x), range(axis_of(x, axis), x.rank)
        weights = ops.exp(values - ops.stop_gradient(ops.reduce_max(values, axes, keepdims=True)))
        return ops.cast(weights * (1 / ops.reduce_sum(weights, axes, keepdims=True)), x.dtype)

    return compute("softmax", function, t)


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    def function(*xs: Native) -> Native:
        return graphcore("GroupNormalization", *xs, num_groups=num_groups, epsilon=eps)

    return compute("group_norm", function, t, weight, bias)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    def function(*xs: Native) -> Native:
        return as_in_popart("BatchNormalization", *xs, epsilon=epsilon)

    return compute("batch_norm_inference", function, t, scale, bias, mean, var)


def _loss_settings(
    labels: Tensor, ignore_index: int | Tensor | None, reduction: str
) -> tuple[Tensor, dict[str, Any]]:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is "mean", "sum" or "none", not {reduction!r}')
    if isinstance(ignore_index, Tensor):
        labels, ignore_index = (
            where(equal(labels, ignore_index), -1, cast(labels, dtypes.int32)),
            -1,
        )
    # Labels are compared as int32, so an unsigned index of all ones is -1.
    ignored = None if ignore_index is None else (int(ignore_index) + 2**31) % 2**32 - 2**31
    return as_tensor(labels), {"reduction": reduction.title(), "ignoreIndex": ignored}


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | Tensor | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    labels, settings = _loss_settings(labels, ignore_index, reduction)

    def function(x: Native, classes: Native) -> Native:
        return graphcore(
            "Nll", x, classes, **settings, inputIsLogProbability=log_prob, node=node(x)
        )

    return compute("nll_loss", function, probs, labels)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Factor = 1,
    ignore_index: int | Tensor | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient for the logits whose softmax `probs` is."""
    labels, settings = _loss_settings(labels, ignore_index, reduction)

    def function(x: Native, classes: Native, seed: Native) -> list[Native]:
        loss = graphcore("Nll", x, classes, **settings, node=node(x))
        values, column = wide(x), ops.unsqueeze(ops.cast(classes, "int32"), -1)
        hot = ops.cast(ops.equal(column, ops.iota(x.graph, x.shape[-1], "int32")), values.dtype)
        weights = ops.cast(seed, values.dtype)
        weights = ops.reshape(weights, () if seed.size == 1 else column.shape)
        count: Any = max(int(classes.size), 1)
        errors = values - hot
        if settings["ignoreIndex"] is not None:
            kept = ~ops.equal(column, settings["ignoreIndex"])
            errors = ops.where(kept, errors, 0)
            count = ops.maximum(ops.reduce_sum(ops.cast(kept, values.dtype)), 1)
        weights = weights / count if reduction == "mean" else weights
        return [loss, ops.cast(errors * weights, x.dtype)]

    seed = as_tensor(loss_grad, dtypes.float32)
    loss, gradient = compute_all("nll_loss_with_softmax_grad", function, probs, labels, seed)
    return loss, gradient
