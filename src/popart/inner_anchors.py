"""Anchors of tensors in subgraphs, and of their gradients.

Each becomes a slot of `popart.effects` that starts as zeros. Only lowering finds their type, so the
model is translated twice: the first time, the slots hold a number and the types are noted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from onnx import GraphProto

from benday import Graph, Tensor, ops
from popart import models
from popart.effects import KEEP
from popart.errors import popart_exception
from popart.ids import GRADIENT, HIDDEN
from popart.lowerings.table import expect
from popart.models import GRAPHCORE, make_node

_START, _WATCH = HIDDEN + "Start", HIDDEN + "Watch"


def _subgraphs(graph: GraphProto, outer: set[str]) -> Iterator[tuple[GraphProto, set[str]]]:
    """Each with its own ids: not those that it takes from a parent."""
    for body in (x for node in graph.node for x in models.bodies(node)):
        own = models.defined(body) - outer
        yield body, own
        yield from _subgraphs(body, outer | own)


class InnerAnchors:
    """Changes `graph`. An anchor is a subgraph's id, bare or after the graph's name and a slash."""

    def __init__(self, graph: GraphProto, anchors: Collection[str]) -> None:
        self.slots: dict[str, str] = {}
        """By id, the slot that gets its value."""
        self.offsets: dict[str, str] = {}
        """By id, zeros of the main graph that are added to it, and so have its gradient."""
        self._types: dict[str, Any] = {}
        main = models.defined(graph)
        subgraphs = list(_subgraphs(graph, main))
        for anchor in dict.fromkeys(x.removeprefix(GRADIENT) for x in anchors):
            found = [
                (body, name)
                for body, own in subgraphs
                for name in {anchor, anchor.removeprefix(f"{body.name}/")} & own
            ]
            if anchor in main or not found:
                continue
            if len(scoped := {f"{body.name}/{name}" for body, name in found}) > 1:
                raise popart_exception(
                    f"several subgraphs have a tensor {anchor!r}; anchor one of {sorted(scoped)}"
                )
            self.slots[anchor] = f"{HIDDEN}anchor/{len(self.slots)}"
            if GRADIENT + anchor in anchors:
                self.offsets[anchor] = f"{HIDDEN}offset/{len(self.offsets)}"
            for body, name in found:
                self._watch(body, name, anchor)
        for anchor, name in (*self.slots.items(), *self.offsets.items()):
            graph.node.insert(0, make_node(_START, [], [name], domain=GRAPHCORE, anchor=anchor))

    def _watch(self, body: GraphProto, name: str, anchor: str) -> None:
        slot, position = self.slots[anchor], 0
        unwatched, shown, kept = (f"{slot}/{part}" for part in ("unwatched", "shown", "kept"))
        for value in (x for x in (*body.input, *body.initializer) if x.name == name):
            value.name = unwatched
        for index, node in enumerate(body.node):
            if name in node.output:
                node.output[list(node.output).index(name)], position = unwatched, index + 1
        inputs = [unwatched, self.offsets.get(anchor, "")]
        watch = make_node(_WATCH, inputs, [name, shown], domain=GRAPHCORE, anchor=anchor)
        body.node.insert(position, make_node(KEEP, [slot, shown], [kept], domain=GRAPHCORE))
        body.node.insert(position, watch)

    def lowerings(self, noting: bool) -> dict[Any, Any]:
        def start(*, anchor: str, node: Any) -> Tensor:
            main: Graph = node.graph
            if noting:
                return main.constant(0, "float32")
            expect(anchor in self._types, f"anchor {anchor!r} is in a branch that never runs")
            return main.zeros(*self._types[anchor])

        def watch(x: Tensor, offset: Tensor | None = None, *, anchor: str) -> list[Tensor]:
            same = self._types.setdefault(anchor, x.type) == x.type
            expect(same, f"anchor {anchor!r} has another type or shape in each call of its graph")
            x = x if noting or offset is None else x + offset
            return [ops.identity(x), x.graph.constant(1, "float32") if noting else x]

        return {(GRAPHCORE, _START): start, (GRAPHCORE, _WATCH): watch}
