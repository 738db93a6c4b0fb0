"""The steps of which optimizers are made. Most overwrite `t`, which may be any tensor."""

from __future__ import annotations

from typing import Any

from benday import ops
from popxl.op import Native, compute, operands
from popxl.ops.formulas import Factor, formula, working_type
from popxl.tensor import Tensor, as_tensor

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    def function(old: Native, x: Native) -> Native:
        return ops.broadcast(ops.cast(x, old.dtype), old.shape)

    return compute("copy_var_update_", function, t, as_tensor(X, t.dtype), into=t)


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    return formula("accumulate_", lambda t, x, f: t + f * x, [t, X], [1 if f is None else f], t)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    return formula("accumulate_square_", lambda t, x, f: t + f * (x * x), [t, X], [f], t)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    return formula("accumulate_mean_", lambda t, x, n: (n * t + x) / (n + 1), [t, X], [step], t)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    name = "accumulate_moving_average_"
    return formula(name, lambda t, x, f: f * t + (1 - f) * x, [t, X], [f], t)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    name = "accumulate_moving_average_square_"
    return formula(name, lambda t, x, f: f * t + (1 - f) * (x * x), [t, X], [f], t)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    return formula("accumulator_scale_", lambda t, f: f * t, [t], [f], t)


def accumulator_zero_(t: Tensor) -> Tensor:
    return compute("accumulator_zero_", lambda x: x.graph.zeros(x.dtype, x.shape), t, into=t)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Only the slices at `indices` are touched. `W` is a hint on the IPU's layout."""
    tensors = [f] if isinstance(f, Tensor) else []
    dtype = working_type(operands([X]), [] if f is None else [f])

    def function(old: Native, x: Native, places: Native, *factor: Native) -> Native:
        values = ops.cast(x, dtype)
        if f is not None:
            values = values * (ops.cast(ops.reshape(factor[0], ()), dtype) if factor else f)
        return ops.put(old, places, ops.cast(values, old.dtype), axis, reduction="add")

    return compute("sparse_accumulate_", function, t, X, as_tensor(indices), *tensors, into=t)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Factor,
    r2: Factor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """A step with Lamb's trust ratio. `r1` and `r2` are the squared norms of `t` and `x`."""

    def function(old: Native, update: Native, first: Native, second: Native, *rest: Any) -> Native:
        rate, limit = rest
        top, bottom = ops.minimum(ops.sqrt(first), limit), ops.sqrt(second)
        ratio = ops.where(ops.equal(top, 0) | ops.equal(bottom, 0), 1, top / bottom)
        return ops.sub(old, rate * ratio * update)

    rate = 1 if learning_rate is None else learning_rate
    limit = float("inf") if max_weight_norm is None else max_weight_norm
    return formula(
        "adam_var_update",
        function,
        [t, x],
        [as_tensor(r1), as_tensor(r2), rate, limit],
        t,
        real=True,
    )


def _correction(beta: Any, step: Native) -> Native:
    """1 / (1 - beta ** step), in float64, since the difference cancels most digits."""
    base = ops.cast(beta, "float64") if isinstance(beta, Native) else beta
    return ops.cast(1 / (1 - ops.pow(base, ops.cast(step, "float64"))), step.dtype)


def _updater(
    type: str,
    moments: list[Tensor],
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    betas: list[Factor | None],
    epsilon: Factor,
) -> Tensor:
    """With one beta, the second moment is a maximum: it has no root and no bias."""
    decays = isinstance(weight_decay, Tensor) or bool(weight_decay)
    if decays and weight is None:
        raise ValueError(f"{type} needs `weight` for its weight_decay")
    if time_step is not None and any(beta is None for beta in betas):
        raise ValueError(f"{type} needs its betas to correct the bias by time_step")
    tensors = [*moments, *([weight] if decays and weight else [])]
    factors = [x for x in (time_step, *betas) if time_step is not None and x is not None]

    def function(first: Native, second: Native, *rest: Any) -> list[Native]:
        *weights, decay, small = rest[: len(tensors)]
        step, *rates = rest[len(tensors) :] or [None]
        counted = [] if step is None else [step + 1]
        if counted:
            first = first * _correction(rates[0], counted[0])
            second = second * _correction(rates[1], counted[0]) if len(rates) > 1 else second
        update = first / ((ops.sqrt(second) if len(betas) > 1 else second) + small)
        update = update + decay * weights[0] if weights else update
        return [update, *(ops.reshape(x, time_step.shape) for x in counted if time_step)]

    return formula(
        type, function, tensors, [weight_decay or 0, epsilon, *factors], time_step, real=True
    )


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-7,
) -> Tensor:
    """The direction of a step. `time_step` is first incremented in place."""
    moments, betas = [acc_first_order, acc_second_order], [beta1, beta2]
    return _updater("adam_updater", moments, weight, time_step, weight_decay, betas, epsilon)


lamb_updater = adam_updater


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-7,
) -> Tensor:
    if time_step is None:
        raise ValueError("adamax_updater needs a time_step")
    moments = [acc_first_order, acc_second_order]
    return _updater("adamax_updater", moments, weight, time_step, weight_decay, [beta1], epsilon)
