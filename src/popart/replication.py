"""Putting a process's replicas side by side in one graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from benday.training.parallel.mpi import launched
from benday.training.parallel.replicas import Replicas
from popart import models
from popart.errors import popart_exception
from popart.ids import HIDDEN, of_replica
from popart.lowerings.collectives import AGREED, COLLECTIVES
from popart.models import GRAPHCORE, is_graphcore, make_node
from popart.options import SessionOptions

_FOR_EACH_TENSOR = (
    "scan_input_axes",
    "scan_input_directions",
    "scan_output_axes",
    "scan_output_directions",
)


def replicas_for(options: SessionOptions) -> Replicas:
    """Joins the other processes, if the options speak of any."""
    local, count = options._local_replicas(), options.getGlobalReplicationFactor()
    if count == local:
        return Replicas(count)
    processes = launched()
    settings = {
        "replicatedGraphCount": local,
        "globalReplicationFactor": count,
        "accumulationFactor": options.getAccumulationFactor(),
    }
    reports = processes.together("a new session", lambda: (settings, options.globalReplicaOffset))
    processes.require_equal([each for each, _ in reports])
    if count != local * processes.size:
        raise popart_exception(
            f"globalReplicationFactor is {count}, but there are {processes.size} process(es) with "
            f"{local} replica(s) each; start the script with mpiexec -n {count // local}, and make "
            "the factor a multiple of replicatedGraphCount"
        )
    for rank, (_, offset) in enumerate(reports):
        if offset != rank * local:
            raise popart_exception(
                f"globalReplicaOffset is {offset} on rank {rank}, but must be the rank times "
                f"replicatedGraphCount: {rank * local}"
            )
    return Replicas(count, processes)


def replicate(
    graph: GraphProto,
    replicas: Replicas,
    shared_inputs: Collection[str],
    private: Mapping[str, Sequence[TensorProto]],
    opset: int,
) -> None:
    """The replicas read one copy of `shared_inputs`, and of each initializer but the `private`.

    Those come with a value for each local replica.
    """
    if replicas.count == 1:
        return
    side_by_side = _SideBySide(replicas, opset)
    common = [x.name for x in graph.initializer if x.name not in private]
    nodes = [node for name in (*common, *shared_inputs) for node in side_by_side.fan_out(name)]
    models.replace(graph.node, nodes + side_by_side.nodes(graph.node))
    own = [each for each in graph.input if each.name not in shared_inputs]
    inputs = [each for each in graph.input if each.name in shared_inputs]
    models.replace(graph.input, inputs + side_by_side.values(own))
    for name, values in private.items():
        for copy, value in zip(side_by_side.names([name]), values):
            graph.initializer.append(value)
            graph.initializer[-1].name = copy
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in private:
            del graph.initializer[index]


def _passes_on_condition(body: GraphProto) -> bool:
    name = body.output[0].name
    for node in reversed(body.node):
        name = node.input[0] if node.op_type == "Identity" and node.output[0] == name else name
    return bool(name == body.input[1].name)


class _SideBySide:
    """In every list of tensors, the copies of one follow each other."""

    def __init__(self, replicas: Replicas, opset: int) -> None:
        self._renames: list[Callable[[str], str]] = [
            functools.partial(of_replica, replica=each, replicas=replicas.count)
            for each in replicas.local
        ]
        self._opset, self._agreements = opset, 0

    def names(self, names: Iterable[str]) -> list[str]:
        return [name and rename(name) for name in names for rename in self._renames]

    def values(self, values: Iterable[Any]) -> list[Any]:
        copies = []
        for value in values:
            for name in self.names([value.name]):
                copies.append(type(value)())
                copies[-1].CopyFrom(value)
                copies[-1].name = name
        return copies

    def fan_out(self, name: str) -> list[NodeProto]:
        return [make_node("Identity", [name], [copy]) for copy in self.names([name])]

    def nodes(self, nodes: Iterable[NodeProto]) -> list[NodeProto]:
        return [new for node in nodes for new in self._copies(node)]

    def _copies(self, node: NodeProto) -> Iterator[NodeProto]:
        inner = (x for body in models.bodies(node) for x in models.all_nodes(body))
        if is_graphcore(node, *COLLECTIVES):
            node.input[:], node.output[:] = self.names(node.input), self.names(node.output)
            yield node
        elif any(is_graphcore(each, *COLLECTIVES) for each in inner):
            yield from self._in_step(node)
        else:
            yield from (models.renamed(node, rename) for rename in self._renames)

    def _agreed(self, name: str) -> NodeProto:
        self._agreements += 1
        result = f"{HIDDEN}agreed/{self._agreements}"
        return make_node(AGREED, self.names([name]), [result], domain=GRAPHCORE)

    def _in_step(self, node: NodeProto) -> Iterator[NodeProto]:
        """Replicas that exchange values in a body run it together, as one node."""
        if node.domain or (node.op_type == "Scan" and self._opset < 9):
            raise popart_exception(
                f"the body of {node.op_type} in opset {self._opset} cannot hold a collective; "
                "use an If, a Loop, or the Scan of opset 9"
            )
        controls = {"If": 1, "Loop": 2}.get(node.op_type, 0)
        for position, name in enumerate(node.input[:controls]):
            if name:
                yield (agreement := self._agreed(name))
                node.input[position] = agreement.output[0]
        node.input[controls:] = self.names(node.input[controls:])
        node.output[:] = self.names(node.output)
        for attribute in node.attribute:
            if attribute.name == "num_scan_inputs":
                attribute.i *= len(self._renames)
            elif attribute.name in _FOR_EACH_TENSOR:
                attribute.ints[:] = [each for each in attribute.ints for _ in self._renames]
        for body in models.bodies(node):
            self._widen(body, node.op_type == "Loop")
        yield node

    def _widen(self, body: GraphProto, is_loop: bool) -> None:
        counters, conditions, last = body.input[: 2 * is_loop], [], []
        if is_loop and (len(counters) < 2 or not body.output):
            raise popart_exception(
                "a Loop's body takes a trip and a condition, and gives a condition"
            )
        if is_loop:
            last = [] if _passes_on_condition(body) else [self._agreed(body.output[0].name)]
            conditions = [ValueInfoProto(name=last[0].output[0] if last else counters[1].name)]
        first = [node for each in counters for node in self.fan_out(each.name)]
        models.replace(body.node, [*first, *self.nodes(body.node), *last])
        models.replace(body.input, [*counters, *self.values(body.input[len(counters) :])])
        models.replace(body.output, [*conditions, *self.values(body.output[len(conditions) :])])
        models.replace(body.initializer, self.values(body.initializer))
        body.ClearField("value_info")
