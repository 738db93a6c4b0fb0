"""Writes to weights as data flow, which can leave an If, a Loop or a Scan.

What a node writes to is a *slot*: an initializer, the proof that no Abort has fired, or an anchor
of a subgraph. Each body that writes to a slot gets its value on the way in, and hands it out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto

from popart import models
from popart.errors import popart_exception
from popart.ids import HIDDEN
from popart.models import is_graphcore, make_node
from popart.tensors import encode

NOT_ABORTED = HIDDEN + "not_aborted"
KEEP = HIDDEN + "Keep"
"""The operator (slot, value) that writes any value to a slot."""


def written_by(node: NodeProto, training: bool) -> list[tuple[str, str]]:
    """What the node overwrites if it is a slot, each with its new value."""
    if is_graphcore(node, "CopyVarUpdate", KEEP):
        return [(node.input[0], node.output[0])]
    if is_graphcore(node, "Abort"):
        return [(NOT_ABORTED, node.output[0])]
    if node.op_type == "BatchNormalization" and training:
        return [pair for pair in zip(node.input[3:], node.output[1:]) if all(pair)]
    return []


def carried_by(node: NodeProto) -> list[tuple[int, int]]:
    """Of each value that a Loop or Scan carries, its place among the body's inputs and outputs."""
    if node.op_type == "Loop":
        return [(position, position - 1) for position in range(2, len(node.input))]
    states = len(node.input) - models.attributes(node).get("num_scan_inputs", 0)
    return [(position, position) for position in range(states)]


class Writes:
    """Changes `graph`. Afterwards `last` has each slot that is written, with its final value."""

    def __init__(
        self,
        graph: GraphProto,
        slots: Collection[str],
        training: bool,
        opset: int,
        fresh: Callable[[], str],
    ) -> None:
        self._slots, self._training = {*slots, NOT_ABORTED}, training
        self._opset, self._fresh = opset, fresh
        for node in models.all_nodes(graph):
            if node.op_type in ("Loop", "Scan") and not node.domain:
                self._see_through_inputs(node)
        self.strays = [
            node.input[0]
            for node in models.all_nodes(graph)
            if is_graphcore(node, "CopyVarUpdate") and node.input[0] not in self._slots
        ]
        """What CopyVarUpdate would write to, but is no initializer."""
        self.last = self._chain(graph, {})
        if NOT_ABORTED in self.last:
            graph.node.insert(0, make_node("Constant", [], [NOT_ABORTED], value=encode(np.True_)))

    def _see_through_inputs(self, node: NodeProto) -> None:
        """A weight that a body takes and hands on unchanged is that weight. No other input is."""
        for body in models.bodies(node):
            if not any(written_by(each, self._training) for each in models.all_nodes(body)):
                continue
            for taken, given in carried_by(node):
                if taken >= len(body.input) or given >= len(body.output):
                    continue
                name, operand = body.input[taken].name, node.input[taken]
                if operand in self._slots and body.output[given].name == name:
                    models.substitute(body, name, operand)
                    body.input[taken].name = body.output[given].name = self._fresh()
                elif name in self._slots:
                    body.input[taken].name = self._fresh()
                    models.substitute(body, name, body.input[taken].name)

    def _written(self, node: NodeProto) -> dict[str, str]:
        return {slot: x for slot, x in written_by(node, self._training) if slot in self._slots}

    def _chain(self, graph: GraphProto, first: dict[str, str]) -> dict[str, str]:
        """Shared statistics take all updates, so each writer starts from the one before."""
        latest = dict(first)
        for node in graph.node:
            written = self._written(node)
            if node.op_type == "BatchNormalization" and written:
                node.input[3:] = [latest.get(name, name) for name in node.input[3:]]
            elif is_graphcore(node, "Abort"):
                node.op_type = HIDDEN + "Abort"
                node.input.insert(0, latest.get(NOT_ABORTED, NOT_ABORTED))
            inner = (x for body in models.bodies(node) for x in models.all_nodes(body))
            if slots := dict.fromkeys(slot for each in inner for slot in self._written(each)):
                written = self._through(node, {slot: latest.get(slot, slot) for slot in slots})
            latest |= written
        return latest

    def _through(self, node: NodeProto, before: dict[str, str]) -> dict[str, str]:
        if node.domain or (node.op_type == "Scan" and self._opset < 9):
            raise popart_exception(
                f"no effect or anchor can leave the body of {node.op_type} in opset {self._opset}; "
                "use an If, a Loop, or the Scan of opset 9"
            )
        after, branches = {slot: self._fresh() for slot in before}, node.op_type == "If"
        if node.op_type == "Loop":
            node.input.extend([""] * (2 - len(node.input)))
        count = len(node.output) if branches else len(carried_by(node))
        taken, given = (count + 2, count + 1) if node.op_type == "Loop" else (count, count)
        node.output.extend([self._fresh() for _ in range(count - len(node.output))])
        node.output[count:count] = after.values()
        if not branches:
            node.input[taken:taken] = before.values()
        for body in models.bodies(node):
            entering = before if branches else {slot: self._fresh() for slot in before}
            leaving = self._chain(body, entering)
            for offset, (slot, name) in enumerate(entering.items()):
                models.substitute(body, slot, name)
                body.output.insert(given + offset, ValueInfoProto(name=leaving[slot]))
                if not branches:
                    body.input.insert(taken + offset, ValueInfoProto(name=name))
        return after
