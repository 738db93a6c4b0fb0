"""The compiled `Ir` in the JSON form of `_serializeIr`."""

from __future__ import annotations

import json
from typing import Any

import benday
from popart.program import Program
from popart.tensors import data_type


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(_text, value))}]"
    return value.decode() if isinstance(value, bytes) else str(value)


def _graph_id(graph: benday.Graph) -> str:
    """Benday gives each call a graph of its own, and numbers them after a #."""
    return graph.name.partition("#")[0]


def _entry(op: benday.Op, program: Program, scope: str) -> dict[str, Any]:
    name, notes = program.described.get(op.nodes[0], ("", {})) if op.nodes else ("", {})
    recomputed = not program.recomputed.isdisjoint(op.nodes)
    attributes = {"recompute": "YES" if recomputed else "NO", "scope": scope, **notes}
    if op.calls:
        attributes["callee"] = " ".join(_graph_id(graph) for graph, _ in op.calls)
    else:
        attributes.update(op.attributes)
    return {
        "type": op.type,
        "name": name,
        "inputs": [
            {
                "name": tensor.name,
                "shape": _text(tensor.shape),
                "type": data_type(tensor.dtype).name,
                "index": str(index),
            }
            for index, tensor in enumerate(op.inputs)
        ],
        "outputs": [{"name": x.name, "index": str(index)} for index, x in enumerate(op.outputs)],
        "attributes": {key: _text(value) for key, value in attributes.items()},
    }


def serialize(prepared: benday.Ir, program: Program) -> str:
    graphs: dict[str, list[dict[str, Any]]] = {}
    for graph in prepared.graph_schedule():
        scope = "" if graph is prepared.main else _graph_id(graph)
        graphs.setdefault(scope or program.name, [_entry(op, program, scope) for op in graph.ops])
    return json.dumps(graphs)
