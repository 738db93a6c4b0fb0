"""From some nodes of a model to a `Segment`. Only a miss of the disk cache imports this."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal

from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.resolver import Resolver, blamed
from benday.onnx_io.lowerings.sequences import TAKE_ROPES
from benday.runtime.program_cache import Guards, pinning_nodes
from benday.segments.host_call import HostCall
from benday.segments.partition import Cut, KnownConstant, Lowered, PrunedGraph
from benday.segments.segment_cache import Handover


def guards_of(lowered: Lowered, values: Mapping[str, Any]) -> Guards:
    inputs = lowered.ir.main.inputs
    given = {x.name: values[x.name].dtype for x in inputs}
    return Guards(
        tuple((x.name, x.dtype) for x in inputs),
        tuple((name, (x.shape, x.tobytes())) for name, x in lowered.exact.items()),
        tuple(x.name for x in inputs if x.dims is not None and x.dtype.kind == "f"),
        tuple((name, dtype) for name, dtype in given.items() if dtype.names),
    )


def culprits(lowered: Lowered, pruned: PrunedGraph, position: int) -> list[str]:
    """What ties the segment to some shapes or values."""
    ir, exact, cut = lowered
    readers = [
        f"node {node.name!r}, which needs the value of {name!r}"
        for name in exact
        for node in pruned.nodes[position : cut.end if cut else None]
        if name in node.reads
    ]
    return pinning_nodes(ir) + readers


def handover_at(
    cut: Cut, operators: Resolver, pruned: PrunedGraph, values: Mapping[str, Any]
) -> Handover:
    node = pruned.nodes[cut.end] if cut.by_python else None
    position, results = cut.end + cut.by_python, node.outputs if node else ()
    held = [*values, *(name for name, _ in cut.outputs), *results]
    call = None
    if node is not None:
        call = _text_call(operators, node, cut, pruned, values) or _host_call(operators, node)
    return Handover(
        end=cut.end,
        by_python=cut.by_python,
        outputs=cut.outputs,
        carriers=cut.carriers,
        host_call=call,
        results=results,
        dead=[name for name in held if pruned.last_read.get(name, -1) < position],
        wanted=pruned.wanted if position == len(pruned.nodes) else None,
        conversions=cut.conversions,
        is_whole=cut.is_whole,
    )


def _text_call(
    operators: Resolver, node: ModelNode, cut: Cut, pruned: PrunedGraph, values: Mapping[str, Any]
) -> HostCall | None:
    if not cut.for_text or (text_op := operators.text_op(node)) is None:
        return None
    constants = {}
    with blamed(node):
        function = text_op.bound(operators.attributes(node))
        for name in set(node.reads) - values.keys():
            if name in pruned.graph.initializers:
                constants[name] = operators.model.read(pruned.graph.initializers[name])
            elif isinstance(known := cut.boundary.of.get(name), KnownConstant):
                constants[name] = known.data.read()
    # A copy, because a view would keep the model's file mapped.
    held = {name: array.copy() for name, array in constants.items()}
    return HostCall(node.name, node.operator, node.inputs, function, "declared types", held)


def _host_call(operators: Resolver, node: ModelNode) -> HostCall | None:
    if (host_op := operators.host_op(node)) is None:
        return None
    with blamed(node):
        function = functools.partial(host_op.function, **operators.model.attributes(node))
    takes: Literal["declared types", "ropes", "any floats"] = "any floats"
    if operators.is_replaced(node):
        takes = "declared types"
    elif node.operator in TAKE_ROPES:
        takes = "ropes"
    return HostCall(node.name, node.operator, node.inputs, function, takes)
