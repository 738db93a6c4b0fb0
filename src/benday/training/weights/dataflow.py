"""Where a model's values go, with its subgraphs and functions laid out in one list of nodes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer import loop_forms
from benday.onnx_io.importer.resolver import Resolver
from benday.training.weights.operands import VIEWS

BORDER = "control flow"
"""The operator of the nodes by which values enter and leave the body of an If, Loop or Scan."""


class Use(NamedTuple):
    node: ModelNode
    position: int

    @property
    def other(self) -> str:
        """The other operand, if the node has two."""
        inputs = self.node.inputs
        return inputs[1 - self.position] if len(inputs) == 2 else ""

    @property
    def is_view(self) -> bool:
        return self.position == 0 and self.node.operator in VIEWS


class Dataflow:
    """The nodes that `results` need. Only the main graph's tensors keep their names."""

    def __init__(self, operators: Resolver, results: Sequence[str]) -> None:
        self._operators, self._serials = operators, itertools.count()
        self.graph, self.results = operators.model.graph, results
        self.nodes: list[ModelNode] = []
        self.callers: dict[ModelNode, tuple[ModelNode, ...]] = {}
        """For a node of a body, those around it, from the main graph's inwards."""
        for node in self.graph.needed(results):
            self._add(node, {}, ())
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.uses: dict[str, list[Use]] = {}
        for node in self.nodes:
            for position, name in enumerate(node.inputs):
                self.uses.setdefault(name, []).append(Use(node, position))
        self.inputs = [x for x in self.graph.inputs if x not in self.graph.initializers]
        self.varying = self.after(self.inputs, lambda x: x.node.operator not in ("Shape", "Size"))
        """The tensors that depend on the values of inputs."""

    def _add(
        self, node: ModelNode, names: Mapping[str, str], callers: tuple[ModelNode, ...]
    ) -> None:
        def emit(operator: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
            copy = dataclasses.replace(
                node, operator=operator, inputs=tuple(inputs), outputs=tuple(outputs)
            )
            self.nodes.append(copy)
            self.callers[copy] = callers

        def inline(body: ModelGraph, outer: Mapping[str, str]) -> list[str]:
            serial, own = next(self._serials), [*body.inputs, *body.initializers, *body.producers]
            inner = {name: outer.get(name, name) for name in body.free}
            inner |= {name: f"{name}\0{serial}" for name in own}
            for position, (actual, formal) in enumerate(zip(inputs, body.inputs), -2):
                is_same = not node.bodies or position in unchanged
                emit("Identity" if is_same else BORDER, [actual], [inner[formal]])
            for each in body.needed(body.outputs):
                self._add(each, inner, (*callers, node))
            return [inner.get(name, name) for name in body.outputs]

        inputs, outputs = ([names.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        operators, unchanged = self._operators, loop_forms.unchanged(node)
        is_lowered = operators.lowering(node) or operators.host_op(node)
        if not is_lowered and (function := operators.function(node)):
            for result, output in zip(inline(function, {}), outputs):
                emit("Identity", [result], [output])
            return
        results = [x for body in node.bodies.values() for x in inline(body, names)]
        # The body's nodes alone say what a value that is carried unchanged is for.
        for position in unchanged:
            if position < len(outputs):
                emit("Identity", [inputs[2 + position]], [outputs[position]])
                outputs[position] = ""
            inputs[2 + position] = results[1 + position] = ""
        if is_lowered and operators.is_replaced(node):
            # The user's meaning may have gradients that the standard one lacks.
            node = dataclasses.replace(node, domain=node.domain or "custom")
        emit(BORDER if node.bodies else node.operator, [*inputs, *results], outputs)

    def after(self, starts: Iterable[str], passes: Callable[[Use], bool]) -> set[str]:
        """These tensors, and those that they reach by uses that `passes` accepts."""
        reached = set(starts)
        for node in self.nodes:
            if any(x in reached and passes(Use(node, n)) for n, x in enumerate(node.inputs)):
                reached.update(filter(None, node.outputs))
        return reached

    def before(self, ends: Iterable[str], passes: Callable[[Use], bool]) -> set[str]:
        """These tensors, and those that reach them by uses that `passes` accepts."""
        reached = set(ends)
        for node in reversed(self.nodes):
            if not reached.isdisjoint(node.outputs):
                reached.update(x for n, x in enumerate(node.inputs) if x and passes(Use(node, n)))
        return reached

    def obstacles(
        self, ends: Mapping[str, str | None], obstacle: Callable[[Use], str | None]
    ) -> dict[str, str | None]:
        """For each tensor that `ends` need: None if one way to them is free, else an obstacle.

        An end may have an obstacle of its own.
        """
        found = dict(ends)
        for node in reversed(self.nodes):
            if later := [found[name] for name in node.outputs if name in found]:
                inherited = later[0] if all(later) else None
                for position, name in enumerate(node.inputs):
                    if name and found.get(name, "") is not None:
                        found[name] = obstacle(Use(node, position)) or inherited
        return found

    def uses_of_views(self, name: str) -> list[Use]:
        """The uses of a tensor and of its views."""
        uses = list(self.uses.get(name, ()))
        for use in uses:
            if use.is_view:
                uses += [x for view in use.node.outputs if view for x in self.uses.get(view, ())]
        return uses

    def viewed(self, name: str) -> str:
        """The tensor of which this one is a view, or else itself."""
        while (node := self.producers.get(name)) and node.operator in VIEWS and node.inputs:
            name = node.inputs[0]
        return name

    def source(self, name: str) -> str:
        """The operator that computes a tensor's elements, if there is one."""
        node = self.producers.get(self.viewed(name))
        return node.operator if node else ""
