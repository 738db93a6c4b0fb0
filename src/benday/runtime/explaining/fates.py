"""From the trace of one program to the fates of the nodes and tensors that it covers."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from benday.ir.constants import Constant
from benday.ir.dimensions import Dim
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.tracing import FOLDING, IMPORT, Removal, Trace, mark_of
from benday.onnx_io.importer.registry import Deferred
from benday.ops.aliases import original
from benday.ops.elementwise import COPY
from benday.ops.prepared import PACKINGS
from benday.ops.views import sources
from benday.passes.rewrites.table import COMMON_SUBEXPRESSIONS
from benday.runtime.explaining.catalog import Catalog
from benday.runtime.explaining.plans import Dataflow
from benday.runtime.explaining.results import NodeFate, NodeInfo, TensorFate, TensorInfo

_UNITED = ("kernels", "readers", "writers")


def learn(known: NodeInfo | TensorInfo, **found: Any) -> None:
    """Add what one call or segment shows. The fate that comes first decides the details."""
    order = get_args(NodeFate if isinstance(known, NodeInfo) else TensorFate)
    decides = order.index(found["fate"]) < order.index(known.fate)
    for name, value in found.items():
        held: Any = getattr(known, name)
        if name in _UNITED:
            value = tuple(sorted({*held, *value}))
        elif name == "rewrites":
            value = tuple(dict.fromkeys([*held, *value]))
        elif name in ("type", "bytes", "packed"):
            value = held or value
        elif not decides:
            continue
        setattr(known, name, value)


@dataclasses.dataclass
class _Story:
    """Of one node in one program."""

    kinds: set[Kind] = dataclasses.field(default_factory=set)
    """Those of the ops that it was lowered to."""
    leaves_text: bool = False
    """Whether Python makes its strings or maps, from what the program returns."""
    results: list[Any] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    """Those of the plan that do its work."""
    gradient_ops: list[Op] = dataclasses.field(default_factory=list)
    removals: list[Removal] = dataclasses.field(default_factory=list)

    @property
    def is_view(self) -> bool:
        return self.kinds == {Kind.VIEW}


class Fates:
    """`size_of` gives a dimension's value in the run."""

    def __init__(
        self, catalog: Catalog, trace: Trace, flow: Dataflow, size_of: Callable[[Dim], int]
    ) -> None:
        self._catalog, self._trace, self._flow, self._size_of = catalog, trace, flow, size_of
        self._stories: defaultdict[int, _Story] = defaultdict(_Story)
        self._values: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        """By identity: what each tensor of the model stood for while it was imported."""
        self._gradients = {original(x): gradient for x, gradient in trace.gradients.items()}
        self._descendants: dict[Tensor, list[Tensor]] = {}
        self._owners: dict[Tensor | Constant, int] = {}
        """For a tensor of the plan, the first of the model's that it stands for."""

    def tell(self) -> set[int]:
        """Fill in the catalog. The result has the nodes that were lowered."""
        lowered = self._read_lowerings()
        self._read_ops()
        for number in sorted(self._values):
            for tensor in _tensors(self._values[number].values()):
                for final in self._finals(tensor):
                    self._owners.setdefault(final, number)
                for data in self._constants(tensor):
                    self._owners.setdefault(data, number)
        for number, values in self._values.items():
            for value in values.values():
                self._tell_value(number, value)
        for number, story in self._stories.items():
            self._tell_node(number, story)
        return lowered

    def _read_lowerings(self) -> set[int]:
        catalog, lowered = self._catalog, set()
        for place, values in self._trace.lowerings:
            if (node := catalog.node_at.get(place)) is None:
                continue
            lowered.add(node)
            story, outputs = self._stories[node], catalog.nodes[node].outputs
            made = catalog.model_nodes[node].outputs
            taken = {id(value) for name, value in values.items() if name not in made}
            for name, value in values.items():
                story.leaves_text |= isinstance(value, Deferred) and id(value) not in taken
                # A trained weight has been assigned to since the node read it.
                value = original(value) if isinstance(value, Tensor) else value
                for number in catalog.find(place[:-1], name) if value is not None else ():
                    self._values[number][id(value)] = value
                    story.results += [value] * (number in outputs)
        return lowered

    def _credited(self, names: Iterable[str]) -> Iterator[tuple[int, bool]]:
        """The nodes whose work an op does, and whether it is that of their gradients."""
        for mark in map(mark_of, names):
            if not mark.is_gone and (number := self._catalog.node_at.get(mark.place)) is not None:
                yield number, mark.phase == "backward"

    def _read_ops(self) -> None:
        assert self._trace.source is not None
        for op in (op for graph in self._trace.source.graphs.values() for op in graph.ops):
            for number, _ in self._credited(op.nodes):
                if number in self._stories:
                    self._stories[number].kinds.add(op.kind)
        for op in self._flow.ops:
            credits = [(self._stories[x], back) for x, back in self._credited(op.nodes)]
            # Arithmetic that a view has been moved across is still only its own node's.
            is_arithmetic = op.kind is not Kind.VIEW and op.primitive is not COPY
            has_owner = is_arithmetic and not all(story.is_view for story, _ in credits)
            for story, is_gradient in credits:
                if is_gradient:
                    story.gradient_ops.append(op)
                elif not (has_owner and story.is_view):
                    story.ops.append(op)
        for removal in self._trace.removals.values():
            for number, is_gradient in self._credited(removal.nodes):
                if not is_gradient and number in self._stories:
                    self._stories[number].removals.append(removal)

    def _lineage(self, tensor: Tensor) -> list[Tensor]:
        """The tensor and all that took its place, up to those in the plan."""
        if tensor not in self._descendants:
            found, seen = [tensor], {tensor}
            for each in found:
                later = () if each in self._flow.tensors else self._trace.successors.get(each, ())
                fresh = [
                    x for x in (*later, self._trace.roundings.get(each)) if x and x not in seen
                ]
                seen.update(fresh)
                found += fresh
            self._descendants[tensor] = found
        return self._descendants[tensor]

    def _finals(self, tensor: Tensor) -> list[Tensor]:
        lineage = self._lineage(tensor)
        return [x for x in lineage if x in self._flow.tensors and x.role != "constant"]

    def _constants(self, tensor: Tensor) -> list[Constant]:
        return [x.data for x in self._lineage(tensor) if x.role == "constant" and x.data]

    def _known(self, tensor: Tensor) -> TensorFate | None:
        """How it is known before any kernel runs, if it is."""
        lineage = self._lineage(tensor)
        if any(x.role == "constant" for x in lineage):
            return "constant"
        return "shape" if any(x.dims is not None for x in lineage) else None

    def _tell_node(self, number: int, story: _Story) -> None:
        kernels = self._kernels(story)
        causes = [x.cause for x in story.removals if x.cause != FOLDING]
        fate = self._node_fate(story)
        heirs = (x for each in story.removals[::-1] for x, _ in self._credited(each.heir))
        heir = next((x for x in heirs if x != number), None)
        if fate == "removed" or (fate == "merged" and heir is None):
            fate, causes = "removed", causes or [IMPORT]
            if any(map(self._finals, _tensors(story.results))):
                heir = None
            elif heir is not None and heir in self._stories:
                kernels |= self._kernels(self._stories[heir])
        elif fate != "merged":
            heir = None
        learn(self._catalog.nodes[number], fate=fate, kernels=kernels, rewrites=causes, heir=heir)

    def _kernels(self, story: _Story) -> set[int]:
        return {x for op in (*story.ops, *story.gradient_ops) for x in self._flow.kernels_in(op)}

    def _node_fate(self, story: _Story) -> NodeFate:
        flow, results = self._flow, list(_tensors(story.results))
        known = {self._known(tensor) for tensor in results}
        working = [op for op in story.ops if op.primitive not in PACKINGS]
        if known == {"constant"}:
            return "folded"
        if any(op.calls or op in flow.kernel_of for op in working):
            return "computed"
        if story.leaves_text:
            return "host"
        if known and None not in known:
            return "shape"
        if working:
            return "view"
        if story.removals:
            return "merged" if story.removals[-1].cause == COMMON_SUBEXPRESSIONS else "removed"
        is_alive = any(map(self._finals, results))
        return "removed" if is_alive or not story.kinds else "unused"

    def _tell_value(self, number: int, value: Any) -> None:
        info = self._catalog.tensors[number]
        if isinstance(value, list):
            for element in value:
                self._tell_tensor(number, element)
            info.type, info.bytes, info.same_as = f"sequence of {len(value)}", 0, None
            learn(info, fate="removed")
        elif isinstance(value, Tensor):
            self._tell_tensor(number, value)
        else:
            learn(info, fate="host")

    def _tell_tensor(self, number: int, tensor: Tensor) -> None:
        info, flow, lineage = self._catalog.tensors[number], self._flow, self._lineage(tensor)
        shape = list(map(self._size_of, tensor.shape))
        size = math.prod(shape) * tensor.dtype.itemsize
        learn(info, fate="unused", type=f"{tensor.dtype.name}{shape}", bytes=size)
        for data in self._constants(tensor):
            readers, packed = flow.readers.get(data, ()), data in flow.packed
            place = "weight" if readers else ""
            learn(info, fate="constant", place=place, readers=readers, packed=packed)
        for final in self._finals(tensor):
            learn(info, **self._storage(number, final))
        if gradient := self._gradients.get(tensor):
            buffers = map(flow.buffer_of, self._finals(gradient))
            info.gradient_buffer = next((flow.arena.get(x) for x in buffers if x), None)
        if self._known(tensor) == "shape":
            learn(info, fate="shape")
        elif tensor.role == "variable":
            learn(info, fate="variable")
        elif any(x.producer in self._trace.removals for x in lineage):
            learn(info, fate="removed")

    def _storage(self, number: int, final: Tensor) -> dict[str, Any]:
        flow, op = self._flow, final.producer
        fate: TensorFate = "stored"
        if op in flow.kernel_of and final not in flow.stored:
            fate = "fused"
        elif op is not None and op.kind is Kind.VIEW and op not in flow.kernel_of:
            fate = "view"
        elif op is None and final.graph is flow.plan.ir.main:
            fate = "variable" if final.role == "variable" else "input"
        viewed, writers = self._viewed(final) if fate == "view" else None, flow.writers(final)
        if fate == "view" and viewed in (None, number) and writers:
            # The model has no other name for what the kernels store.
            fate, viewed = "stored", None
        buffer, owner = flow.buffer_of(final), self._owners[final]
        overwritten = flow.overwritten(final) if fate == "stored" else None
        return {
            "fate": fate,
            "place": "" if buffer is None else "arena" if buffer.place == "row" else buffer.place,
            "buffer": flow.arena.get(buffer) if buffer else None,
            "writers": writers,
            "readers": flow.readers.get(final, ()),
            "packed": final in flow.packed,
            "same_as": None if owner == number else owner,
            "view_of": viewed,
            "overwrites": self._owners.get(overwritten) if overwritten else None,
        }

    def _viewed(self, view: Tensor) -> int | None:
        """The model's tensor that is nearest to the storage, on the way from the view to it."""
        found = None
        while (op := view.producer) and op.kind is Kind.VIEW and op not in self._flow.kernel_of:
            view = sources(op)[0]
            found = self._owners.get((view.role == "constant" and view.data) or view, found)
        return found


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Those among tensors, sequences of them, and what only Python can hold."""
    for value in values:
        yield from (x for x in (value if type(value) is list else [value]) if isinstance(x, Tensor))
