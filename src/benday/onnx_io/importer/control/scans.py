"""Scan, as a Loop that takes a row of each scanned input on each trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.control.bodies import (
    LoopBody,
    body_of,
    if_it_runs,
    single,
)
from benday.onnx_io.importer.importer import Operand, Scope
from benday.ops.apply import normalize_axis


class ScanForm(NamedTuple):
    """Of each scanned input and stacked output: its axis, and whether it runs backwards."""

    body: ModelGraph
    states: int
    inputs: list[tuple[int, bool]]
    outputs: list[tuple[int, bool]]


def scan_form(node: ModelNode) -> ScanForm:
    given = len(node.inputs) - (node.opset <= 8)
    scanned = node.integer("num_scan_inputs")
    if not 0 < scanned <= given:
        raise ModelError(f"num_scan_inputs is {scanned}, but must be from 1 to {given}")
    states = given - scanned
    body = body_of(node, "body", given, max(states, len(node.outputs)))

    def listed(name: str, length: int) -> list[int]:
        values = list(node.attributes[name].ints) if name in node.attributes else [0] * length
        if len(values) != length:
            raise ModelError(f"{name} must have {length} element(s), not {len(values)}")
        return values

    def ways(axes: str, directions: str, length: int) -> list[tuple[int, bool]]:
        return list(zip(listed(axes, length), map(bool, listed(directions, length))))

    directions = "directions" if node.opset <= 8 else "scan_input_directions"
    inputs = ways("scan_input_axes", directions, scanned)
    outputs = ways("scan_output_axes", "scan_output_directions", len(body.outputs) - states)
    return ScanForm(body, states, inputs, outputs)


def _common_length(tensors: Sequence[Tensor], axes: Sequence[int]) -> Dim:
    lengths = [x.shape[normalize_axis(axis, x.rank)] for x, axis in zip(tensors, axes)]
    if not all(guard(length, "==", lengths[0]) for length in lengths):
        raise ShapeError(f"the scanned inputs have different lengths, {lengths}")
    return lengths[0]


def _row(x: Tensor, index: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 0:
        # No trip runs, but the body still gives the stacked outputs their shapes.
        return index.graph.zeros(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
    return ops.take(x, index, axis, checked=False)


def _scan_loop(
    scope: Scope,
    node: ModelNode,
    form: ScanForm,
    operands: Sequence[Tensor],
    trips: Tensor | Dim,
    length: Dim,
    offset: Tensor | int = 0,
) -> tuple[Tensor, ...]:
    states, scanned = operands[: form.states], operands[form.states :]
    body = LoopBody(scope, form.body.name or node.name, states)
    with if_it_runs():
        with body.graph:
            rows = [
                _row(x, (-1 - body.trip) + trips if backwards else body.trip, axis)
                for x, (axis, backwards) in zip(scanned, form.inputs)
            ]
            results = body.lower(scope, node, [*body.carried, *rows], body.trip + offset)
            body.graph.outputs = [body.condition, *results]
        return ops.loop(body.graph, states, trips, max_trips=length)


def _scan(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    form, operands = scan_form(node), list(map(scope.tensor, node.inputs))
    length = _common_length(operands[form.states :], [axis for axis, _ in form.inputs])
    outputs = _scan_loop(scope, node, form, operands, length, length)
    stacks = [
        ops.move_axis(ops.flip(stack, 0) if backwards else stack, 0, axis)
        for stack, (axis, backwards) in zip(outputs[form.states :], form.outputs)
    ]
    return [*outputs[: form.states], *stacks]


def _batched_scan(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    """In opset 8, axis 0 of everything is a batch whose members have lengths of their own."""
    form, operands = scan_form(node), list(map(scope.tensor, node.inputs[1:]))
    lengths = [scope.tensor(node.inputs[0])] if node.inputs[0] else []
    batch = _common_length([*operands, *lengths], [0] * (len(operands) + 1))
    length = _common_length(operands[form.states :], [1] * len(form.inputs))
    member = LoopBody(scope, node.name, [])
    with member.graph:
        trips: Tensor | Dim = length
        if lengths:
            own = single(_row(lengths[0], member.trip, 0), "a length", boolean=False)
            fits = (own >= 0) & (own <= length)
            trips = ops.require(own, fits, "a sequence's length is outside the scanned inputs")
        rows = [_row(operand, member.trip, 0) for operand in operands]
        results = _scan_loop(scope, node, form, rows, trips, length, member.trip * length)
        member.graph.outputs = [member.condition, *results]
    return ops.loop(member.graph, [], batch)


def lower_scan(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    return _scan(scope, node) if node.opset > 8 else _batched_scan(scope, node)
