"""Cutting a graph where a shape depends on data, and lowering one segment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday import ops
from benday.errors import InputError
from benday.ir.constants import Constant, digest
from benday.ir.dimensions import Dim, canonical
from benday.ir.graph import Ir, Tensor
from benday.ir.types import FLOAT32, STRING, Array, DType, TensorType, is_half
from benday.onnx_io.file.structure import ModelGraph
from benday.onnx_io.importer import unrounded
from benday.onnx_io.importer.control import CONTROL
from benday.onnx_io.importer.importer import Importer, Operand
from benday.onnx_io.importer.main_scope import Labels, MainScope
from benday.onnx_io.importer.registry import NeedsPython, NeedsText
from benday.onnx_io.importer.resolver import Resolver
from benday.onnx_io.objects import is_text
from benday.onnx_io.pairs import CannotAppend, Pair
from benday.ops.elementwise import retype
from benday.segments.appending import Appender, at_last_position
from benday.segments.ordering import text_first


class KnownConstant(NamedTuple):
    """A tensor that is a constant, and so is never passed between segments."""

    type: TensorType
    data: Constant


class ShapeHint(NamedTuple):
    """What is expected of a tensor's sizes. Programs check them, so this only tunes."""

    sizes: Labels = ()
    elements: Labels | None = None
    """The same for its elements, if those are sizes."""
    from_text: bool = False
    """Keeps apart the segments of a function that is called with strings and with numbers."""


BoundaryValue: TypeAlias = KnownConstant | ShapeHint | None
"""None stands for an input that a call leaves out."""


class BoundaryInfo:
    """What the compiler knows of the tensors that cross a cut. Equal keys mean equal knowledge."""

    def __init__(self, boundary: Mapping[str, BoundaryValue]) -> None:
        self.of = boundary
        pairs = sorted(boundary.items(), key=lambda pair: pair[0])
        self.key = digest(
            [(n, x.data.key if isinstance(x, KnownConstant) else x) for n, x in pairs]
        )


class PrunedGraph:
    """The nodes of a graph that some of its tensors need."""

    def __init__(
        self,
        graph: ModelGraph,
        wanted: Sequence[str],
        appended: Sequence[Pair] = (),
        last_position: bool = False,
    ) -> None:
        """`appended` and `last_position` are a `Fetch`'s."""
        self.graph, self.wanted = graph, tuple(wanted)
        self.appended, self.last_position = appended, last_position
        wanted = [*wanted, *(pair.output for pair in appended)]
        self.nodes = text_first(graph, graph.needed(wanted))
        self.last_read = {name: n for n, node in enumerate(self.nodes) for name in node.reads}
        self.last_read.update(dict.fromkeys(wanted, len(self.nodes)))


@dataclass(eq=False)
class Cut:
    """Where a segment ends, and what it hands on."""

    end: int
    """The position of the first node that it leaves out."""
    by_python: bool
    """Whether Python must run that node."""
    outputs: list[tuple[str, int | None]]
    """The name of each output, with a length for a sequence, which takes that many."""
    carriers: tuple[tuple[int, DType], ...]
    """The positions of the outputs that are unrounded, and the types of their arrays."""
    boundary: BoundaryInfo
    conversions: tuple[tuple[int, Callable[[Array], Any]], ...] = ()
    """The positions of the outputs that stand for strings or maps, and what makes those."""
    for_text: bool = False
    """Whether it is for its strings or maps that Python must run the node."""
    is_whole: bool = False
    """Whether the outputs, once converted, are exactly the wanted values."""


class Lowered(NamedTuple):
    """A segment as one `Ir`, whose inputs have the model's names."""

    ir: Ir
    exact: dict[str, Array]
    """Inputs for whose values alone the `Ir` holds."""
    cut: Cut | None
    """None if the `Ir` takes the feeds to exactly the wanted tensors."""


def lower_segment(
    operators: Resolver,
    pruned: PrunedGraph,
    start: int,
    values: Mapping[str, Any],
    boundary: BoundaryInfo,
    *,
    shapes_only: bool = False,
) -> Lowered:
    """Lower from node `start` on for as long as possible, with `values` as the examples."""
    importer = Importer(operators, CONTROL)
    main = importer.ir.main

    def enter(name: str) -> Operand:
        known, value = boundary.of.get(name), values.get(name)
        if known is None and name in boundary.of:
            return None
        if isinstance(known, KnownConstant):
            tensor = scope.constant(*known)
        elif name not in values:
            raise InputError(f"input {name!r} is not fed", hint="add it to the feeds")
        elif is_text(value) or isinstance(value, dict):
            raise NeedsText
        elif not isinstance(value, np.ndarray):
            raise NeedsPython("it takes a sequence or an optional")
        elif appender and name in appender.pairs:
            scope.values[name] = past = appender.past(name, known.sizes if known else ())
            return past
        elif appender and name in appender.conditions:
            scope.exact[name], tensor = value.copy(), main.constant(value)
        else:
            value = value.view(FLOAT32) if value.dtype.names else value
            shape = scope.open_sizes(name, value.shape, known.sizes if known else ())
            tensor = main.input(name, value.dtype, shape)
            if not shapes_only:
                scope.examples[tensor] = value
                if known and known.elements is not None:
                    scope.give_dims(tensor, known.elements)
        scope.define(name, tensor)
        return tensor

    scope = _SegmentScope(importer, pruned.graph, enter)
    scope.used, scope.given = pruned.last_read, values
    appender = Appender(scope, pruned.appended, values) if pruned.appended else None
    is_first = start == 0 and pruned.graph is operators.model.graph
    for name in pruned.graph.inputs if is_first else ():
        if isinstance(values.get(name), np.ndarray) and not is_text(values[name]):
            enter(name)
    end, by_python, for_text = start, False, False
    while end < len(pruned.nodes):
        inputs, symbols = len(main.inputs), len(importer.ir.symbols.symbols)
        if need := scope.advance(pruned.nodes[end]):
            by_python, for_text = isinstance(need, NeedsPython), isinstance(need, NeedsText)
            # Its traceback leads back to this frame, and would keep the session alive.
            del need
            for tensor in main.inputs[inputs:]:
                scope.exact.pop(tensor.name, None)
                del scope.values[tensor.name]
            del main.inputs[inputs:], importer.ir.symbols.symbols[symbols:]
            break
        end += 1

    def is_tensor(name: str) -> bool:
        if name in pruned.graph.initializers and name not in values:
            return operators.model.stored(pruned.graph.initializers[name])[0].dtype != STRING
        value = scope.values.get(name, values.get(name, np.empty(0)))
        return isinstance(value, Tensor | np.ndarray) and not is_text(value)

    if is_first and end == len(pruned.nodes) and all(map(is_tensor, pruned.wanted)):
        later = {n: scope.deferred[x] for n, x in enumerate(pruned.wanted) if x in scope.deferred}
        results = [
            later[n].tensor if n in later else scope.tensor(x) for n, x in enumerate(pruned.wanted)
        ]
        if later and appender:
            raise CannotAppend
        if later:
            converts = tuple((n, each.convert) for n, each in later.items())
            whole = Cut(end, False, [(x, None) for x in pruned.wanted], (), BoundaryInfo({}))
            whole.conversions, whole.is_whole = converts, True
            return Lowered(importer.finish(results), scope.exact, whole)
        if pruned.last_position:
            results[0] = at_last_position(results[0])
        results += [appender.finish()] if appender else []
        return Lowered(importer.finish(results), scope.exact, None)
    if appender:
        raise CannotAppend
    tensors, names, known = _crossing(scope, pruned, end, values, boundary)
    conversions = []
    for name, deferred in scope.deferred.items():
        if pruned.last_read.get(name, -1) >= end:
            conversions.append((len(tensors), deferred.convert))
            tensors.append(deferred.tensor)
            names.append((name, None))
            known[name] = ShapeHint(from_text=True)
    if for_text:
        known |= dict.fromkeys(filter(None, pruned.nodes[end].outputs), ShapeHint(from_text=True))
    host_op = operators.host_op(pruned.nodes[end]) if by_python else None
    if host_op and host_op.shape and pruned.nodes[end].outputs:
        known[pruned.nodes[end].outputs[0]] = ShapeHint(host_op.shape, from_text=for_text)
    is_last = end == len(pruned.nodes) and pruned.graph is operators.model.graph
    halves = [] if is_last else [(n, x) for n, x in enumerate(tensors) if is_half(x.dtype)]
    for position, tensor in halves:
        tensors[position] = ops.cast(tensor, FLOAT32)
    carriers = tuple((position, unrounded.carrier(x.dtype)) for position, x in halves)
    ir = importer.finish(tensors)
    ir.continued = not is_last
    cut = Cut(end, by_python, names, carriers, BoundaryInfo(known), tuple(conversions), for_text)
    return Lowered(ir, scope.exact, cut)


class _SegmentScope(MainScope):
    given: Mapping[str, Any]

    def find(self, name: str) -> Operand:
        # A feed comes before the initializer of the same name.
        is_fed = name not in self.values and name in self.given
        value, array = self.outer(name) if is_fed else super().find(name), self.given.get(name)
        if isinstance(value, Tensor) and isinstance(array, np.ndarray) and array.dtype.names:
            # Each reader gets an op of its own: a node that fails to lower takes its ops back.
            return retype(value, unrounded.declared(array.dtype))
        return value


def _crossing(
    scope: MainScope,
    pruned: PrunedGraph,
    end: int,
    values: Mapping[str, Any],
    boundary: BoundaryInfo,
) -> tuple[list[Tensor], list[tuple[str, int | None]], dict[str, BoundaryValue]]:
    """The outputs of a segment, their names, and what is known of whatever is read after it."""
    tensors: list[Tensor] = []
    names: list[tuple[str, int | None]] = []
    known = {name: x for name, x in boundary.of.items() if pruned.last_read.get(name, -1) >= end}
    for name, value in scope.values.items():
        skipped = name in values or name in pruned.graph.initializers
        if skipped or value is None or pruned.last_read.get(name, -1) < end:
            continue
        if isinstance(value, list):
            tensors += value
            names.append((name, len(value)))
        elif value.role == "constant" and value.data is not None:
            known[name] = KnownConstant(value.type, value.data)
        else:
            tensors.append(value)
            names.append((name, None))
            elements = None if value.dims is None else _labels(value.dims.flat)
            known[name] = ShapeHint(_labels(value.shape), elements)
    return tensors, names, known


def _labels(dims: Iterable[Dim]) -> Labels:
    """Sizes that are one expression before a cut are one symbol after it."""
    spelled = (0 if isinstance(dim, int) else str(dim) for dim in map(canonical, dims))
    return tuple(digest(x)[:8] if isinstance(x, str) and len(x) > 60 else x for x in spelled)
