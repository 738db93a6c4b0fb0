"""Control flow that holds a cut, which Python runs between segments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from benday.errors import InputError, ModelError, ShapeError, UnsupportedError
from benday.ir.types import BOOL, INT64, Array, is_integer
from benday.machine import require_memory
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer import control, unrounded
from benday.onnx_io.importer.resolver import Resolver, blamed
from benday.onnx_io.objects import is_text
from benday.onnx_io.ropes import listed
from benday.ops.apply import normalize_axis
from benday.runtime.ports import Port, dense
from benday.segments.partition import (
    BoundaryInfo,
    BoundaryValue,
    KnownConstant,
    PrunedGraph,
    ShapeHint,
)
from benday.segments.segment_cache import Boundary, Junction, Route, SegmentCache

RunGraph: TypeAlias = Callable[[Route, dict[str, Any], Boundary], list[Any]]

_FOREVER = 2**63 - 1
_FIRST_CHUNK = 16
_CHUNK_BYTES = 1 << 24


class HostInterpreter:
    """The values after a segment, and the running of the node that follows it."""

    def __init__(
        self,
        operators: Resolver,
        segments: SegmentCache,
        run_graph: RunGraph,
        pruned: PrunedGraph,
        junction: Junction,
        values: dict[str, Any],
    ) -> None:
        self._operators, self._model, self._segments = operators, operators.model, segments
        self._run_graph = run_graph
        self._pruned, self._junction, self._values = pruned, junction, values

    def _boundary_value(self, name: str) -> BoundaryValue:
        boundary = self._junction.boundary.info().of
        if name in self._values:
            hint = boundary.get(name) or ShapeHint()
            return ShapeHint(from_text=True) if is_text(self._values[name]) else hint
        if name in self._pruned.graph.initializers:
            return KnownConstant(*self._model.stored(self._pruned.graph.initializers[name]))
        return boundary[name] if name else None

    def value(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        known = self._boundary_value(name)
        return dense(unrounded.array_of(*known)) if isinstance(known, KnownConstant) else None

    @property
    def _node(self) -> ModelNode:
        return self._pruned.nodes[self._junction.handover.end]

    def blaming(self) -> AbstractContextManager[None]:
        return blamed(self._node)

    def run(self) -> Sequence[Any]:
        node = self._node
        if not self._operators.is_control_flow(node):
            return self._call(node)
        drive = {"If": self._if, "Loop": self._loop, "Scan": self._scan}
        return (self._trips if node.chunk_of else drive.get(node.operator, self._map))(node)

    def _body(
        self, graph: ModelGraph, inputs: Sequence[Any], known: Sequence[BoundaryValue] = ()
    ) -> list[Any]:
        """The outputs of a graph that may read this one's names. `known` is about the inputs."""
        bodies, boundaries = self._segments.bodies, self._junction.body_boundaries
        if graph not in bodies:
            pruned = PrunedGraph(graph, graph.outputs)
            bodies.setdefault(graph, Route(graph.digest(), lambda: pruned))
        if graph not in boundaries:
            free = {name: self._boundary_value(name) for name in graph.free}
            info = BoundaryInfo({**free, **dict(zip(graph.inputs, known))})
            boundaries.setdefault(graph, Boundary.of(info))
        boundary = boundaries[graph].info().of
        values = {name: self._values[name] for name in graph.free if name in self._values}
        for name, value in zip(graph.inputs, inputs):
            if name not in boundary or isinstance(boundary[name], ShapeHint):
                values[name] = value
        return self._run_graph(bodies[graph], values, boundaries[graph])

    def _call(self, node: ModelNode) -> Sequence[Any]:
        function, expansions = self._operators.function(node), self._junction.expansions
        if function is not None:
            operands = [self._values.get(name) for name in node.inputs]
        else:
            operands = [self.value(name) for name in node.inputs]
            key = tuple((x.dtype, x.ndim) if isinstance(x, np.ndarray) else None for x in operands)
            if key not in expansions:
                with blamed(node):
                    body = self._operators.expansion(node, unrounded.rounded(operands))
                expansions.setdefault(key, body)
            function = expansions[key]
        names = [*node.inputs, *[""] * (len(function.inputs) - len(node.inputs))]
        is_known = function in self._junction.body_boundaries
        known = () if is_known else [self._boundary_value(name) for name in names]
        return self._body(function, operands, known)

    def _if(self, node: ModelNode) -> Sequence[Any]:
        with blamed(node):
            branches = control.branches_of(node)
            chosen = _condition(self.value(node.inputs[0]))
        return self._body(branches[0 if chosen else 1], [])

    def _loop(self, node: ModelNode) -> Sequence[Any]:
        """Run the trips in ever longer chunks, each of which is native if it can be."""
        count, first = (*node.inputs, "", "")[:2]
        loop_chunks = self._segments.loop_chunks
        with blamed(node):
            trips = _trip_count(self.value(count)) if count else _FOREVER
            going = _condition(self.value(first)) if first else True
            if node not in loop_chunks:
                loop_chunks.setdefault(node, control.loop_chunk(node))
        carried = [self.value(name) for name in node.inputs[2:]]
        pieces: list[list[Array]] = [[] for _ in node.outputs[len(carried) :]]
        done, held, length = 0, 0, _FIRST_CHUNK if pieces else _FOREVER
        while True:
            most = max(min(length, trips - done), 0)
            counters = [np.array(done, INT64), np.array(most, INT64), np.array(going)]
            added, going, *results = self._body(loop_chunks[node], [*counters, *carried])
            carried, stacks = results[: len(carried)], results[len(carried) :]
            for collected, stack in zip(pieces, stacks):
                collected.append(stack[: int(added)])
            done, size = done + int(added), sum(stack.nbytes for stack in stacks)
            held += size
            require_memory(2 * held, f"the stacked outputs of {node.describe()}")
            if not going or done >= trips:
                break
            length *= 4 if 4 * size <= _CHUNK_BYTES else 1
        with blamed(node):
            return [*carried, *(_joined(np.concatenate, collected) for collected in pieces)]

    def _trips(self, node: ModelNode) -> Sequence[Any]:
        start, most, going, *carried = map(self.value, node.inputs)
        body = node.bodies["body"]
        trip_shape, condition_shape = control.counter_shapes(body)
        known = [ShapeHint(shape) for shape in (trip_shape, condition_shape)]
        rows: list[list[Any]] = [[] for _ in node.outputs[2 + len(carried) :]]
        done, start, most, true = 0, int(start), int(most), np.ones(condition_shape, BOOL)
        while going and done < most:
            trip = np.full(trip_shape, start + done, INT64)
            condition, *results = self._body(body, [trip, true, *carried], known)
            with blamed(node):
                going = _condition(condition)
            carried, done = results[: len(carried)], done + 1
            for collected, row in zip(rows, results[len(carried) :]):
                collected.append(row)
        with blamed(node):
            stacks = _stacked(body, body.outputs[1 + len(carried) :], rows)
        return [np.array(done, INT64), np.array(going), *carried, *stacks]

    def _scan(self, node: ModelNode) -> Sequence[Any]:
        with blamed(node):
            if node.opset <= 8:
                raise UnsupportedError(
                    "in opset 8, its body must have fixed shapes and no host op",
                    hint="export the model with opset 9 or newer",
                )
            form, operands = control.scan_form(node), [self.value(name) for name in node.inputs]
            states, scanned = operands[: form.states], []
            for x, (axis, backwards) in zip(operands[form.states :], form.inputs):
                scanned.append(
                    np.moveaxis(x, normalize_axis(axis, x.ndim), 0)[:: -1 if backwards else 1]
                )
            if len({len(x) for x in scanned}) > 1:
                raise ShapeError("the scanned inputs have different lengths")
        rows: list[list[Any]] = [[] for _ in form.outputs]
        for elements in zip(*scanned):
            results = self._body(form.body, [*states, *map(dense, elements)])
            states = results[: form.states]
            for collected, row in zip(rows, results[form.states :]):
                collected.append(row)
        with blamed(node):
            stacks = _stacked(form.body, form.body.outputs[form.states :], rows)
            return states + [
                np.moveaxis(stack[:: -1 if backwards else 1], 0, normalize_axis(axis, stack.ndim))
                for stack, (axis, backwards) in zip(stacks, form.outputs)
            ]

    def _map(self, node: ModelNode) -> Sequence[Any]:
        operands = [listed(self.value(name)) for name in node.inputs]
        with blamed(node):
            body = control.body_of(node, "body", len(operands), len(node.outputs))
            lengths = {len(x) for x in operands if isinstance(x, list)}
            if not isinstance(operands[0], list) or len(lengths) > 1:
                raise InputError("it needs a sequence first, and sequences of one length")
        rows = [
            self._body(body, [dense(x[n]) if isinstance(x, list) else x for x in operands])
            for n in range(lengths.pop())
        ]
        return [unrounded.alike([row[n] for row in rows]) for n in range(len(node.outputs))]


def _condition(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != BOOL or value.size != 1:
        raise ShapeError("the condition must be one boolean")
    return bool(value.item())


def _trip_count(value: Any) -> int:
    if not isinstance(value, np.ndarray) or not is_integer(value.dtype) or value.size != 1:
        raise ShapeError("the trip count must be one integer")
    return min(int(value.item()), _FOREVER)


def _joined(join: Any, pieces: Sequence[Any]) -> Array:
    if not all(isinstance(piece, np.ndarray) for piece in pieces):
        raise ModelError("only tensors can be stacked")
    pieces = unrounded.alike(pieces)
    if len({(x.dtype, x.shape[join is np.concatenate :]) for x in pieces}) > 1:
        raise ShapeError("a stacked output must have the same type and shape on every trip")
    joined: Array = join(pieces)
    return joined


def _stacked(body: ModelGraph, names: Sequence[str], rows: Sequence[list[Any]]) -> list[Array]:
    """With no trip, only the file can tell the shape of a row. Sizes that it leaves open are 0."""
    stacks = []
    for name, collected in zip(names, rows):
        if collected:
            stacks.append(_joined(np.stack, collected))
        else:
            port = Port.of_proto(name, body.declared[name])
            shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
            stacks.append(np.zeros((0, *shape), port.dtype or np.float32))
    return stacks
