"""Sequence layers that hand a state from one call to the next."""

from __future__ import annotations

from typing import Any

from benday import ops
from benday.errors import ModelError, ShapeError, UnsupportedError
from benday.ir.dimensions import guard, pin
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64
from benday.onnx_io.importer.registry import Node, lowers
from benday.onnx_io.lowerings import convolutions
from benday.onnx_io.lowerings.attention import split_heads
from benday.onnx_io.lowerings.common import check_choice, check_rank, check_shape
from benday.ops.elementwise import to_compute_type
from benday.ops.products import swap_last


@lowers("CausalConvWithState", since=27)
def causal_conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    check_choice("activation", activation, ("none", "silu", "swish"))
    check_rank(x, 3, 3)
    check_rank(filters, 3, 3)
    kept = (*x.shape[:2], (filters.shape[2] - 1) * dilation)
    past = x.graph.zeros(x.dtype, kept) if past is None else past
    check_shape("the state", past, kept)
    history = ops.concat([past, x], 2)
    operands = [to_compute_type(each) for each in (history, filters, bias) if each is not None]
    result = convolutions.conv(*operands, dilations=[dilation], group=pin(x.shape[1]))
    result = result if activation == "none" else result * ops.sigmoid(result)
    return ops.cast(result, x.dtype), ops.narrow(history, 2, x.shape[2], kept[2])


@lowers("CausalConvWithState", domain="com.microsoft")
def microsoft_causal_conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    ndim: int = 1,
    state_window: int = 0,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    if ndim != 1 or state_window:
        raise UnsupportedError(
            "only ndim=1 and state_window=0 are supported", "export the model without them"
        )
    return causal_conv(x, filters, bias, past, **attributes)


def _by_token(x: Tensor, heads: int, groups: int) -> Tensor:
    """As [token, batch, group, row, size], the heads repeated or stacked to fit."""
    split = ops.move_axis(split_heads(to_compute_type(x), heads), 2, 0)
    length, batch, _, size = split.shape
    if max(heads, groups) % min(heads, groups):
        raise ShapeError(f"the {heads} heads of {x.describe()} do not fit {groups} states")
    if heads < groups:
        split = ops.broadcast(
            ops.unsqueeze(split, 3), [length, batch, heads, groups // heads, size]
        )
    return ops.reshape(split, [length, batch, groups, max(heads // groups, 1), size])


@lowers("LinearAttention", since=27)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    node: Node,
) -> list[Tensor]:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is not None) != (word in update_rule):
            raise ModelError(f"{name} must be given for the {word} rules, and only for those")
    heads, dtype = v_num_heads or kv_num_heads, (query if past is None else past).dtype
    values = _by_token(value, heads, heads)
    queries, keys = _by_token(query, q_num_heads, heads), _by_token(key, kv_num_heads, heads)
    length, batch, *_, size = queries.shape
    shape = (batch, heads, size, values.shape[4])
    start = node.graph.zeros(values.dtype, shape) if past is None else ops.cast(past, values.dtype)
    check_shape("the state", start, shape)
    check_shape("the keys", keys, [length, batch, heads, 1, size])
    check_shape("the values", values, [length, batch, heads, 1, shape[3]])
    kept = rates = None
    if decay is not None:
        kept = swap_last(ops.exp(_by_token(decay, heads, heads)))
    if beta is not None:
        rates = _by_token(beta, 1 if guard(beta.shape[-1], "==", 1) else heads, heads)

    with node.graph.ir.create_graph(f"{node.name} step") as step:
        trip, going = step.input(None, INT64, ()), step.input(None, BOOL, ())
        state = step.input(None, values.dtype, shape)

        def now(sequence: Tensor) -> Tensor:
            return ops.take(sequence, trip, checked=False)

        state, update = state if kept is None else state * now(kept), now(values)
        if rates is not None:
            update = now(rates) * (update - now(keys) @ state)
        state = state + swap_last(now(keys)) * update
        history = [state] if any(node.outputs[2:]) else []
        step.outputs = [going, state, now(queries) @ state, *history]
    last, outputs, *states = ops.loop(step, [start], length)
    outputs = ops.move_axis(outputs * (scale or pin(size) ** -0.5), 0, 1)
    merged = ops.reshape(outputs, [batch, length, heads * outputs.shape[3] * shape[3]])
    states = [last, *(ops.move_axis(each, 0, 1) for each in states)]
    return [ops.cast(merged, query.dtype), *(ops.cast(each, dtype) for each in states)]
