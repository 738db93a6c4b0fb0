"""Turning a model in PopART's dialect of ONNX into one that `benday.load` reads."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from popart import models
from popart.effects import Writes, carried_by, written_by
from popart.errors import popart_exception
from popart.ids import HIDDEN
from popart.lowerings import LOWERINGS
from popart.lowerings.collectives import COLLECTIVES
from popart.models import GRAPHCORE, is_graphcore, make_node

BROADCAST = "popart.broadcast:"
"""Starts a key in the model's metadata. An input's id follows."""

_FUNCTIONS = "popart.calls"


def _must_be_inlined(callee: GraphProto) -> bool:
    """A function can neither write to a weight nor see the other replicas."""
    nodes = models.all_nodes(callee)
    return any(is_graphcore(node, *COLLECTIVES) or written_by(node, True) for node in nodes)


def _is_untyped(node: NodeProto) -> bool:
    """Whether PopART's builder made the body. A file for ONNX proper states the inputs' types."""
    inputs = (each for body in models.bodies(node) for each in body.input)
    return any(not each.type.tensor_type.elem_type for each in inputs)


def _axes(scan: NodeProto, attribute: str, states: int, tensors: Sequence[str]) -> list[int]:
    count = len(tensors[states:])
    axes: list[int] = models.attributes(scan).get(attribute, [0] * count)
    if len(axes) != count:
        raise popart_exception(f"{attribute} of Scan must have {count} element(s), not {len(axes)}")
    return axes


@functools.cache
def _attributes_taken(domain: str, op_type: str) -> Collection[str] | None:
    """The attributes that mean something to the operator, or None if all may.

    Those of another opset count, so that they are refused and not lost.
    """
    if lowering := LOWERINGS.get((domain, op_type)):
        parameters = inspect.signature(lowering).parameters.values()
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    return None if domain else _standard_attributes().get(op_type)


@functools.cache
def _standard_attributes() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found.setdefault(schema.name, set()).update(schema.attributes)
    return found


class Translation:
    """Changes `model` in place. Afterwards each node is named after its first output."""

    def __init__(
        self,
        model: onnx.ModelProto,
        slots: Collection[str] = (),
        *,
        training: bool = False,
        strided_groups: bool = False,
    ) -> None:
        self.model, self._strided_groups = model, strided_groups
        self.described: dict[str, tuple[str, dict[str, Any]]] = {}
        """For each node, the name that the user gave it and its annotations."""
        self.opset = models.standard_opset(model) or models.DEFAULT_OPSET
        if models.standard_opset(model) is None:
            model.opset_import.add(domain="", version=self.opset)
        model.opset_import.add(domain=_FUNCTIONS, version=1)
        self._serial = 0
        self._expand(model.graph)
        self.writes = Writes(model.graph, slots, training, self.opset, self._fresh)
        for node in self._all_nodes():
            for body in models.bodies(node) if node.op_type in ("Loop", "Scan") else ():
                pairs = [
                    (body.input[taken], body.output[given])
                    for taken, given in carried_by(node)
                    if taken < len(body.input) and given < len(body.output)
                ]
                self._keep_widths(body, pairs)
                if node.op_type == "Loop":
                    self._run_every_trip(node, body)

    def _all_nodes(self) -> list[NodeProto]:
        functions = (node for each in self.model.functions for node in each.node)
        outer = [*self.model.graph.node, *functions]
        bodies = (body for node in outer for body in models.bodies(node))
        return outer + [node for body in bodies for node in models.all_nodes(body)]

    def _fresh(self) -> str:
        self._serial += 1
        return f"{HIDDEN}{self._serial}"

    def _expand(self, graph: GraphProto) -> None:
        models.replace(graph.node, [new for node in graph.node for new in self._expanded(node)])

    def _expanded(self, node: NodeProto) -> Iterator[NodeProto]:
        node.domain = "" if node.domain == "ai.onnx" else node.domain
        for body in models.bodies(node):
            self._expand(body)
            # An input "from the parent graph" that no operand feeds is what ONNX calls a capture.
            if not node.domain and node.op_type in ("If", "Loop", "Scan"):
                del body.input[len(node.input) * (node.op_type != "If") :]
            if not node.domain and node.op_type == "Loop":
                self._carry_invariants(node, body)
        if is_graphcore(node, "Call"):
            yield from self._call(node, models.attributes(node)["callee"])
        elif not node.domain and node.op_type == "Scan" and self.opset > 8 and _is_untyped(node):
            yield from self._concatenating(node)
        elif is_graphcore(node, "PackedDataBlock"):
            yield from self._packed(node, **models.attributes(node))
        else:
            if is_graphcore(node, "Abort"):
                node.output.append(self._fresh())
            if is_graphcore(node, "GroupNormalization") and self._strided_groups:
                node.attribute.append(helper.make_attribute("strided", 1))
            if is_graphcore(node, "PrintTensor"):
                node.attribute.append(helper.make_attribute("tensor", node.input[0]))
            yield node

    def _keep_widths(self, body: GraphProto, carried: Iterable[tuple[Any, Any]]) -> None:
        """A carried int64 that has met an int32 is still the type that the next trip takes."""
        for old, new in carried:
            if old.name == new.name:
                continue
            inputs, new.name = [new.name, old.name], self._fresh()
            body.node.append(make_node(HIDDEN + "AsWideAs", inputs, [new.name], domain=GRAPHCORE))

    def _carry_invariants(self, loop: NodeProto, body: GraphProto) -> None:
        """An input that has no output of the body is the same in every trip."""
        for invariant in body.input[len(body.output) + 1 :]:
            body.output.add(name=invariant.name)
            loop.output.append(self._fresh())

    def _run_every_trip(self, loop: NodeProto, body: GraphProto) -> None:
        """Stacked outputs have a row for each possible trip: zeros, once the Loop has stopped."""
        stacks = 0 <= len(loop.input) - 2 < len(loop.output) and all(loop.input[:2])
        if not stacks or len(body.input) != len(loop.input):
            return
        going, olds = body.input[1].name, [each.name for each in body.input[1:]]
        for node in models.all_nodes(body):
            if is_graphcore(node, HIDDEN + "Abort"):
                node.input.extend([""] * (2 - len(node.input)) + [going])
        for position, output in enumerate(body.output):
            inputs = [going, output.name, *olds[position : position + 1]]
            output.name = self._fresh()
            body.node.append(
                make_node(HIDDEN + "WhileGoing", inputs, [output.name], domain=GRAPHCORE)
            )
        # The condition becomes the first carried value of a Loop that has none of its own.
        unused = self._fresh()
        body.input.insert(1, onnx.ValueInfoProto(name=unused))
        body.output.insert(0, onnx.ValueInfoProto(name=unused))
        loop.input.insert(1, "")
        loop.output.insert(0, self._fresh())

    def _concatenating(self, scan: NodeProto) -> Iterator[NodeProto]:
        """PopART's Scan slices a vector into vectors, and concatenates where ONNX's stacks."""
        stated = models.attributes(scan)
        states = max(len(scan.input) - stated.get("num_scan_inputs", 0), 0)
        for position, axis in enumerate(_axes(scan, "scan_input_axes", states, scan.input), states):
            given, scan.input[position] = scan.input[position], self._fresh()
            yield make_node(
                HIDDEN + "Scanned", [given], [scan.input[position]], domain=GRAPHCORE, axis=axis
            )
        joins = []
        results = [each.name for each in stated["body"].output]
        axes = _axes(scan, "scan_output_axes", states, results)
        for position, (name, axis) in enumerate(zip(scan.output[states:], axes), states):
            scan.output[position] = stack = self._fresh()
            joins.append(make_node(HIDDEN + "Joined", [stack], [name], domain=GRAPHCORE, axis=axis))
        models.replace(scan.attribute, [x for x in scan.attribute if x.name != "scan_output_axes"])
        yield scan
        yield from joins

    def _call(self, node: NodeProto, callee: GraphProto) -> Iterator[NodeProto]:
        if (len(node.input), len(node.output)) != (len(callee.input), len(callee.output)):
            raise popart_exception(
                f"a Call's numbers of inputs and outputs differ from those of {callee.name!r}"
            )
        inputs, outputs = ([each.name for each in side] for side in (callee.input, callee.output))
        captured = models.captures(callee)
        nodes = [make_node("Constant", [], [x.name], value=x) for x in callee.initializer]
        nodes += callee.node
        if _must_be_inlined(callee):
            given = dict(zip(captured, captured)) | dict(zip(inputs, node.input))
            prefix = self._fresh()

            def rename(name: str) -> str:
                return given.get(name) or f"{prefix}/{name}"

            yield from (models.renamed(each, rename) for each in nodes)
            yield from (
                make_node("Identity", [rename(a)], [b]) for a, b in zip(outputs, node.output)
            )
            return
        name = f"{callee.name}#{len(self.model.functions)}"
        self.model.functions.add(
            name=name, domain=_FUNCTIONS, input=inputs + captured, output=outputs, node=nodes
        )
        call = make_node(
            name, [*node.input, *captured], node.output, name=node.name, domain=_FUNCTIONS
        )
        call.attribute.extend(each for each in node.attribute if each.name.startswith("__"))
        yield call

    def _packed(self, node: NodeProto, **attributes: Any) -> Iterator[NodeProto]:
        """Unpack each triple of data, offsets and lengths, scan the callback, and pack again."""
        lengths, callback = attributes["maxSequenceLengths"], attributes["callback"]
        if len(node.input) != 3 * len(lengths) + 2 or len(callback.input) != len(lengths):
            raise popart_exception(
                "PackedDataBlock takes data, offsets and lengths for each input of its callback, "
                "then the result's offsets and lengths"
            )
        unpacked, scanned = [self._fresh() for _ in lengths], self._fresh()
        for index, (name, longest) in enumerate(zip(unpacked, lengths)):
            given = {"longest": longest, "batch": attributes["callbackBatchSize"]}
            triple = node.input[3 * index : 3 * index + 3]
            yield make_node(HIDDEN + "Unpack", triple, [name], domain=GRAPHCORE, **given)
        yield make_node("Scan", unpacked, [scanned], body=callback, num_scan_inputs=len(unpacked))
        inputs, size = [scanned, *node.input[-2:]], attributes["resultSize"]
        yield make_node(HIDDEN + "Pack", inputs, node.output, domain=GRAPHCORE, size=size)

    def keep_from_folding(self, names: Collection[str]) -> None:
        """Give those of the tensors that follow from constants alone a gradient."""
        known, nodes = set[str](), []
        for node in self.model.graph.node:
            nodes.append(node)
            draws = "Random" in node.op_type or "Dropout" in node.op_type
            if node.op_type in ("Shape", "Size") or (known >= {*models.reads(node)} and not draws):
                known.update(name for name in node.output if name not in names)
                for position, name in enumerate(node.output):
                    if name in names:
                        node.output[position] = own = self._fresh()
                        nodes.append(make_node(HIDDEN + "Varying", [own], [name], domain=GRAPHCORE))
        models.replace(self.model.graph.node, nodes)

    def fuse_softmax_gradients(self, spared: Collection[str]) -> None:
        """Let each Nll of a Softmax send its gradient straight to the logits."""
        nodes = self.model.graph.node
        made = {x.output[0]: x for x in nodes if x.op_type == "Softmax" and not x.domain}
        for node in nodes:
            if is_graphcore(node, "Nll") and node.input[0] in made and node.input[0] not in spared:
                softmax = made[node.input[0]]
                axis = models.attributes(softmax).get("axis", 1 if self.opset < 13 else -1)
                node.input.append(softmax.input[0])
                node.attribute.append(helper.make_attribute("softmax_axis", axis))

    def finish(self, outputs: Iterable[str]) -> onnx.ModelProto:
        graph = self.model.graph
        graph.ClearField("value_info")
        models.replace(graph.output, [onnx.ValueInfoProto(name=name) for name in outputs])
        # Benday reads raw bytes in place, but has to copy a list of floats.
        for tensor in graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and tensor.float_data:
                tensor.raw_data = np.asarray(tensor.float_data, "<f4").tobytes()
                tensor.ClearField("float_data")
        for node in self._all_nodes():
            notes = [each for each in node.attribute if each.name.startswith("__")]
            key = next(filter(None, node.output), node.op_type)
            self.described[key] = node.name, {x.name: helper.get_attribute_value(x) for x in notes}
            node.name = key
            taken = _attributes_taken(node.domain, node.op_type)
            for index, attribute in reversed(list(enumerate(node.attribute))):
                annotation = attribute.name.startswith("__") and node.op_type not in COLLECTIVES
                if annotation or (taken is not None and attribute.name not in taken):
                    del node.attribute[index]
        return self.model
