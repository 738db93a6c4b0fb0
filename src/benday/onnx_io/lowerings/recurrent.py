"""RNN, GRU and LSTM: one product over all steps for the inputs, then a loop for each direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benday import ops
from benday.ir.dimensions import Dim
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings import activations as functions
from benday.onnx_io.lowerings.common import (
    check_choice,
    check_length,
    check_rank,
    check_shape,
    clamp,
)
from benday.onnx_io.lowerings.indexing import checked_lengths
from benday.ops.control import bounded_loop
from benday.ops.elementwise import to_compute_type

Activation = Callable[[Tensor], Tensor]
Timestep = Callable[..., list[Tensor]]
"""From one step's input products and the states, to the new states. The first is the output."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha, ("alpha", "beta")),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "elu": (functions.elu, ("alpha",)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}


class _Direction(NamedTuple):
    """What a cell needs of one direction."""

    number: int
    recurrence: Tensor
    """[hidden, gates * hidden]."""
    biases: tuple[Tensor, Tensor]
    """Of the input product, and of the recurrent one."""
    activations: list[Activation]
    clip: Activation


Cell = Callable[[_Direction], tuple[Tensor, Timestep]]
"""Gives the bias to add to the input products, and the step."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function takes from the lists only the parameters that it has."""
    unused = {"alpha": list(alphas), "beta": list(betas)}
    result: list[Activation] = []
    for name in names:
        check_choice("an activation", name.lower(), _ACTIVATIONS)
        function, parameters = _ACTIVATIONS[name.lower()]
        given = {key: unused[key].pop(0) for key in parameters if unused[key]}
        result.append(functools.partial(function, **given))
    return result


def _row(x: Tensor, number: int) -> Tensor:
    return to_compute_type(ops.squeeze(ops.narrow(x, 0, number, 1), 0))


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


def _layer(
    cell: Cell,
    gates: int,
    default_activations: list[str],
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    output_sequence: int = 0,
) -> list[Tensor]:
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    check_choice("layout", layout, (0, 1))
    for matrix in (x, recurrence):
        check_rank(matrix, 3, 3)
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    count, each = len(backwards), len(default_activations)
    names = activations or default_activations * count
    # RNN's default lists two activations, even for one direction.
    check_length("activations", names[: each * count], each * count)
    chosen = _activations(names, activation_alpha, activation_beta)

    def time_first(tensor: Tensor) -> Tensor:
        return ops.transpose(tensor, [1, 0, 2]) if layout else tensor

    x = time_first(x)
    hidden: Dim = hidden_size or recurrence.shape[2]
    state_shape = [count, x.shape[1], hidden]
    bias = bias or x.graph.zeros(x.dtype, [count, 2 * gates * hidden])
    starts = [time_first(s) if s else x.graph.zeros(x.dtype, state_shape) for s in initial]
    check_shape("W", weights, [count, gates * hidden, x.shape[2]])
    check_shape("R", recurrence, [count, gates * hidden, hidden])
    check_shape("B", bias, [count, 2 * gates * hidden])
    for start in starts:
        check_shape("an initial state", start, state_shape)
    valid = lengths and ops.unsqueeze(checked_lengths(lengths, x, 1, 0), 1)

    results = []
    for number, backward in enumerate(backwards):
        of_input, of_state = _gates(_row(bias, number), 2)
        offset, step = cell(
            _Direction(
                number,
                ops.transpose(_row(recurrence, number)),
                (of_input, of_state),
                chosen[number * each : (number + 1) * each],
                lambda sums: sums if clip is None else clamp(sums, -clip, clip),
            )
        )
        products = to_compute_type(x) @ ops.transpose(_row(weights, number)) + offset
        states = [_row(start, number) for start in starts]
        results.append(_run(step, products, states, valid, backward))
    joined = [
        ops.concat([ops.unsqueeze(ops.cast(part, x.dtype), -3) for part in parts], -3)
        for parts in zip(*results)
    ]
    outputs = ops.transpose(joined[0], [2, 0, 1, 3]) if layout else joined[0]
    return [outputs, *map(time_first, joined[1:])]


def _run(
    step: Timestep, products: Tensor, states: list[Tensor], lengths: Tensor | None, backward: bool
) -> list[Tensor]:
    """The output of every step, then the last states."""
    steps = products.shape[0]
    with products.graph.ir.create_graph("recurrence") as body:
        trip, going = body.input(None, INT64, ()), body.input(None, BOOL, ())
        old = [body.input(None, state.dtype, state.shape) for state in states]
        new = step(ops.take(products, trip, checked=False), *old)
        output = new[0]
        if lengths is not None:
            # Beyond a sequence's end its states stand still, so going backward needs no reversal.
            active = trip < lengths
            output = ops.where(active, output, 0)
            new = [ops.where(active, after, before) for after, before in zip(new, old)]
        body.outputs = [going, *new, output]
    *states, outputs = bounded_loop(body, states, steps, steps, reverse=backward)
    if lengths is not None:
        # An empty sequence has no last output.
        states = [ops.where(lengths > 0, state, 0) for state in states]
    return [outputs, *states]


@lowers("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def cell(direction: _Direction) -> tuple[Tensor, Timestep]:
        def step(products: Tensor, hidden: Tensor) -> list[Tensor]:
            sums = hidden @ direction.recurrence + products
            return [direction.activations[0](direction.clip(sums))]

        return ops.add(*direction.biases), step

    return _layer(cell, 1, ["Tanh"], x, weights, recurrence, bias, lengths, [initial], **attributes)


@lowers("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(direction: _Direction) -> tuple[Tensor, Timestep]:
        gate, squash = direction.activations
        size, clip = direction.recurrence.shape[0], direction.clip
        of_gates, of_candidate = ops.split(direction.recurrence, [2 * size, size], 1)

        def step(products: Tensor, hidden: Tensor) -> list[Tensor]:
            update, reset, candidate = _gates(products, 3)
            if linear_before_reset:
                recalled = _gates(hidden @ direction.recurrence + direction.biases[1], 3)
                memory = gate(clip(reset + recalled[1])) * recalled[2]
            else:
                recalled = _gates(hidden @ of_gates, 2)
                memory = (gate(clip(reset + recalled[1])) * hidden) @ of_candidate
            kept = gate(clip(update + recalled[0]))
            return [(1 - kept) * squash(clip(candidate + memory)) + kept * hidden]

        return direction.biases[0] if linear_before_reset else ops.add(*direction.biases), step

    defaults = ["Sigmoid", "Tanh"]
    return _layer(cell, 3, defaults, x, weights, recurrence, bias, lengths, [initial], **attributes)


@lowers("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(direction: _Direction) -> tuple[Tensor, Timestep]:
        gate, squash, emit = direction.activations
        views = []
        if peepholes is not None:
            check_shape("P", peepholes, [recurrence.shape[0], 3 * recurrence.shape[2]])
            views = _gates(_row(peepholes, direction.number), 3)

        def step(products: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
            sums = _gates(hidden @ direction.recurrence + products, 4)

            def opened(position: int, seen: Tensor) -> Tensor:
                total = sums[position] + views[position] * seen if views else sums[position]
                return gate(direction.clip(total))

            admitted = opened(0, memory)
            kept = 1 - admitted if input_forget else opened(2, memory)
            memory = kept * memory + admitted * squash(direction.clip(sums[3]))
            return [opened(1, memory) * emit(memory), memory]

        return ops.add(*direction.biases), step

    defaults, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_hidden, initial_memory]
    return _layer(cell, 4, defaults, x, weights, recurrence, bias, lengths, initial, **attributes)
