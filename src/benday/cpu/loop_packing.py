"""Matrices that change from run to run, but not from trip to trip, are packed before their loop."""

from __future__ import annotations

from benday import ops
from benday.cpu.packing import as_operand, read_panels
from benday.cpu.target import CpuTarget
from benday.ir.editing import prune
from benday.ir.graph import Ir, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ops.apply import apply
from benday.ops.control import LOOP
from benday.ops.elementwise import COPY
from benday.ops.prepared import cut_into_panels, terms_in_word
from benday.ops.products import MATMUL
from benday.ops.views import AFTER
from benday.passes.bodies import drop_unused_inputs
from benday.passes.copying import copy_ops
from benday.passes.layout_requests import LayoutRequests


def pack_before_loops(ir: Ir, target: CpuTarget) -> None:
    """Without this, each trip's product copies its whole right operand for a few rows of work."""
    graphs = [x for x in ir.graph_schedule() if any(op.primitive is LOOP for op in x.ops)]
    if not graphs:
        return
    requests = LayoutRequests(ir)
    for graph in graphs:
        before, graph.ops = graph.ops, []
        for op in before:
            if op.primitive is LOOP:
                with graph:
                    _pack_invariants(Loop(op), requests, target.panel)
            graph.ops.append(op)
        prune(graph)


def _pack_invariants(loop: Loop, requests: LayoutRequests, panel: int) -> None:
    op, body = loop.op, loop.body
    fixed = set(body.inputs[loop.first_invariant :])
    packed: dict[tuple[Tensor, str | None], Tensor] = {}
    for inner in body.ops:
        is_view = inner.kind is Kind.VIEW and inner.primitive is not AFTER
        if is_view and all(x in fixed or x.role == "constant" for x in inner.inputs):
            fixed.add(inner.result)
        matrix = inner.inputs[1] if inner.primitive is MATMUL else None
        if matrix is None or matrix not in fixed or requests.is_prepackable(matrix):
            continue
        key = matrix, inner.attributes.get("precision")
        if key not in packed:
            with body.ir.origin(*inner.nodes):
                (outer,) = copy_ops(
                    body, op.result.graph, dict(zip(body.inputs, op.inputs)), [matrix]
                )
                op.inputs.append(_in_panels(inner, outer, panel))
            packed[key] = Tensor(body, op.inputs[-1].type, "input")
            body.inputs.append(packed[key])
        read_panels(inner, packed[key], matrix.shape[-1])
    op.attributes = {**op.attributes, "positions": (tuple(range(len(op.inputs))),)}
    prune(body)
    drop_unused_inputs(op)


def _in_panels(reader: Op, matrix: Tensor, panel: int) -> Tensor:
    """What Pack gives, by a kernel."""
    terms, rank = terms_in_word(reader.attributes.get("precision")), matrix.rank
    pieces, order, shape = cut_into_panels(matrix, panel, terms, depth=rank - 2, columns=rank - 1)
    stored = apply(COPY, as_operand(reader, ops.transpose(pieces, order)))
    assert stored.producer is not None
    stored.producer.reason = "a matrix that changes is packed once for all trips"
    return ops.reshape(stored, shape)
