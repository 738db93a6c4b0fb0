"""Decide which tensors share a buffer, and flatten control flow into steps.

Every graph ends by delivering its outputs to destinations: the caller's arrays, the variables'
storage, a loop's carried values. Where it can, a value is computed at its destination. What remains
is a parallel assignment, done by copies in a safe order.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from benday.ir.dimensions import Shape
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.strides import Strided, dense_strides, placement
from benday.memory.plan import Branch, Buffer, Jump, LoopEnd, LoopStart, Plan
from benday.memory.timeline import Timeline
from benday.ops.control import LOOP
from benday.ops.elementwise import COPY
from benday.ops.groups import Form, Group, roots_read
from benday.options import Options


@dataclass(eq=False)
class _Delivery:
    tensor: Tensor
    buffer: Buffer
    strides: Shape
    reason: str


def assign_storage(
    ir: Ir, groups: Mapping[Graph, list[Group]], outer: Mapping[Tensor, Tensor], options: Options
) -> Plan:
    main, timeline = ir.main, Timeline(groups, options)
    for position, tensor in enumerate(main.inputs):
        timeline.new("input", tensor).position = position
    for tensor in main.variables.values():
        timeline.new("variable", tensor)
    deliveries = []
    for position, tensor in enumerate(main.outputs):
        buffer = Buffer("output", tensor.type.nbytes, position=position)
        deliveries.append(_Delivery(tensor, buffer, dense_strides(tensor.shape), "an output"))
    for name, new in main.updates.items():
        storage = timeline.buffer(main.updated(name))
        deliveries.append(
            _Delivery(new, storage, dense_strides(new.shape), "a variable's new value")
        )
    written = [main.updated(name) for name in main.updates]
    _Frame(timeline, main, written, deliveries, direct=options.inplace).plan()
    return timeline.finish(ir, outer)


def fills(tensor: Tensor, buffer: Buffer, strides: Shape) -> bool:
    """Whether the tensor is all of its buffer, laid out with the dense `strides`."""
    placed = tensor.strided
    if placed is None or placed.offset != 0 or placed.strides != strides:
        return False
    return tensor.type.nbytes == buffer.size


def reads_in_step(group: Group, operand: Tensor) -> bool:
    """Whether the kernel reads the operand's storage only at the index that it is writing."""
    root = placement(operand).root
    made = {op.result for op in group.ops}
    for op in group.ops:
        for tensor in op.inputs:
            if tensor not in made and root in roots_read([tensor]):
                same = tensor.strided == operand.strided and tensor.shape == group.shape
                if not same or op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
                    return False
    return True


class _Frame:
    """Plans one graph.

    `lent` are roots from outside that the graph may overwrite once it has read them. With `direct`
    off, every output is delivered by a copy.
    """

    def __init__(
        self,
        timeline: Timeline,
        graph: Graph,
        lent: Iterable[Tensor],
        deliveries: list[_Delivery],
        *,
        direct: bool,
    ) -> None:
        self.timeline, self.graph = timeline, graph
        self.deliveries, self.direct = deliveries, direct
        self.options, self.groups = timeline.options, timeline.groups[graph]
        self.sharing = self.options.inplace and self.options.zero_copy
        self.last_read: dict[Tensor, float] = {}
        for position, group in enumerate(self.groups):
            if group.form is not Form.FREE:
                self.last_read.update(dict.fromkeys(roots_read(group.operands), position))
        self.last_read.update(dict.fromkeys(roots_read(x.tensor for x in deliveries), math.inf))
        self.lent = set()
        for root in lent:
            self.lent.add(timeline.buffer(root))
            timeline.residents[timeline.buffer(root)] = root
        self.local: set[Buffer] = set()
        self.bound_for = {
            placement(each.tensor).root: each
            for each in deliveries
            if direct and fills(each.tensor, each.buffer, each.strides) and _is_whole(each.tensor)
        }
        stops = [position for position, group in enumerate(self.groups) if group.may_stop]
        self.last_stop, self.safe_step = max(stops, default=-1), 0
        self.position = 0

    def plan(self) -> None:
        self.graph.ops = []
        for self.position, group in enumerate(self.groups):  # noqa: B020
            op = group.ops[0]
            if op.primitive is LOOP:
                self._loop(op)
            elif op.kind is Kind.CONTROL:
                self._call(op)
            elif op.kind is Kind.UPDATE:
                op.inplace = self._take_or_copy(op, 0, op.result, self.options._in_place(op.nodes))
                self.timeline.launch(group)
            elif group.form is not Form.FREE:
                for result in group.results:
                    self._place(result, group)
                self.timeline.launch(group)
            if op.primitive is not LOOP:
                self.graph.ops += group.ops
            if self.position == self.last_stop:
                self.safe_step = len(self.timeline.steps)
        self._deliver()

    def _fresh(self, root: Tensor) -> Buffer:
        buffer = self.timeline.new("arena", root)
        self.local.add(buffer)
        return buffer

    def _writable(self, buffer: Buffer) -> bool:
        if buffer.place == "variable" and self.position <= self.last_stop:
            return False
        return buffer in self.local or buffer in self.lent

    def _dies_here(self, root: Tensor) -> bool:
        """Whether the present group is the root's last reader, and may overwrite it."""
        buffer = self.timeline.buffer(root)
        held = self.timeline.residents[buffer] is root
        return held and self.last_read[root] == self.position and self._writable(buffer)

    def _place(self, result: Tensor, group: Group) -> None:
        timeline, root = self.timeline, placement(result).root
        if root in timeline.buffers:
            return
        dying = {}
        if self.options._in_place(group.nodes) and root is result and result.shape == group.shape:
            for operand in group.operands:
                if operand.strided is not None and self._dies_here(operand.strided.root):
                    buffer = timeline.buffer(operand.strided.root)
                    fits = fills(operand, buffer, placement(result).strides)
                    alike = operand.dtype.itemsize == result.dtype.itemsize
                    if fits and alike and reads_in_step(group, operand):
                        dying[buffer] = operand
        # A lent buffer is kept for the value that may be computed there.
        chosen = next((x for x in dying if x in self.local or not self.direct), None)
        storage = self.bound_for[root].buffer if root in self.bound_for else None
        if storage in self.lent and storage is not None and self._writable(storage):
            vacant = self.last_read.get(timeline.residents[storage], -1) < self.position
            if storage in dying or vacant:
                chosen = storage
        if chosen is None:
            self._fresh(root)
            return
        timeline.house(root, chosen)
        # A result that nothing reads must still keep this kernel's other results out.
        self.last_read.setdefault(root, self.position + 0.5)
        op = result.producer
        if op is not None and not op.reason and dying.get(chosen) in op.inputs:
            op.inplace = True

    def _copy(
        self,
        tensor: Tensor,
        buffer: Buffer | None,
        strides: Shape,
        reason: str,
        copy: Tensor | None = None,
    ) -> Tensor:
        copy = copy or Tensor(self.graph, tensor.type)
        op = Op(COPY, [tensor], [copy], {}, tensor.producer.nodes if tensor.producer else ())
        op.reason, copy.strided = reason, Strided(copy, 0, strides)
        self._fresh(copy) if buffer is None else self.timeline.house(copy, buffer)
        self.graph.ops.append(op)
        self.timeline.launch(Group(Form.ELEMENTS, [op], tensor.shape, results=[copy]))
        return copy

    def _take_or_copy(self, op: Op, position: int, root: Tensor, allowed: bool) -> bool:
        """Start `root` as the op's operand: in that operand's own storage, or in a copy of it."""
        operand, strides = op.inputs[position], placement(root).strides
        if allowed and operand.strided is not None and self._dies_here(operand.strided.root):
            buffer = self.timeline.buffer(operand.strided.root)
            others = roots_read(op.inputs[:position] + op.inputs[position + 1 :])
            if fills(operand, buffer, strides) and operand.strided.root not in others:
                self.timeline.house(root, buffer)
                return True
        copy = self._copy(operand, None, strides, f"{op.primitive.name} may not overwrite it")
        op.replace_input(position, copy)
        self.timeline.house(root, self.timeline.buffer(copy))
        return False

    def _loop(self, op: Op) -> None:
        timeline, loop = self.timeline, Loop(op)
        carried_in, deliveries, rows = [inner for inner, _ in loop.updates], [], []
        for position, (inner, new) in enumerate(loop.updates, 1):
            self._take_or_copy(op, position, inner, self.sharing)
            strides = placement(inner).strides
            deliveries.append(_Delivery(new, timeline.buffer(inner), strides, "a carried value"))
        for stack, row in zip(loop.stacks, loop.rows, strict=True):
            rows.append((Buffer("row", row.type.nbytes), self._fresh(stack)))
            strides = placement(stack).strides[1:]
            deliveries.append(_Delivery(row, rows[-1][0], strides, "a row of a stacked output"))
        trip = timeline.new("arena", loop.trip)
        limit = loop.length if rows else None
        tested = placement(loop.trips), placement(carried_in[0])
        start = LoopStart(op, *tested, trip, limit, rows, loop.reverse)
        read = [root for root in roots_read(op.inputs) if root in timeline.buffers]
        held = [trip, *map(timeline.buffer, [start.trips.root, *read]), *(x for _, x in rows)]
        index = timeline.append(start, held)
        _Frame(timeline, loop.body, carried_in, deliveries, direct=self.sharing).plan()
        start.end = timeline.append(LoopEnd(index), held)
        self.graph.ops.append(op)
        for position, (result, inner) in enumerate(zip(loop.final, loop.current, strict=True)):
            buffer, strides = timeline.buffer(inner), placement(inner).strides
            if self.sharing:
                timeline.house(result, buffer)
                continue
            # The loop now yields a new tensor, and a copy of that yields the old result.
            op.outputs[position] = final = Tensor(self.graph, inner.type)
            final.producer, final.strided = op, Strided(final, 0, strides)
            timeline.house(final, buffer)
            self._copy(final, None, strides, "zero_copy is off", result)

    def _call(self, op: Op) -> None:
        timeline = self.timeline
        roots = [root for root in roots_read(op.inputs) if root in timeline.buffers]
        lent = [root for root in roots if self.options.inplace and self._dies_here(root)]
        spare, buffers = list(lent) if self.sharing else [], []
        for position, result in enumerate(op.outputs):
            origins = [_origin(graph.outputs[position]) for graph, _ in op.calls]
            size = result.type.nbytes
            root = next(
                (x for x in origins if x in spare and timeline.buffer(x).size == size), None
            )
            if root is None:
                buffers.append(self._fresh(result))
            else:
                spare.remove(root)
                buffers.append(timeline.buffer(root))
        branch = jump = None
        if len(op.calls) == 2:
            branch, jump = Branch(op, placement(op.inputs[0])), Jump()
            timeline.append(branch, [timeline.buffer(branch.condition.root), *buffers])
        for graph, _ in op.calls:
            deliveries = [
                _Delivery(tensor, buffer, placement(result).strides, "a result of a called graph")
                for tensor, buffer, result in zip(graph.outputs, buffers, op.outputs, strict=True)
            ]
            _Frame(timeline, graph, lent, deliveries, direct=self.sharing).plan()
            if branch is not None and jump is not None and branch.otherwise < 0:
                branch.otherwise = timeline.append(jump) + 1
        if jump is not None:
            jump.to = len(timeline.steps)
        for result, buffer in zip(op.outputs, buffers, strict=True):
            if result not in timeline.buffers:
                timeline.house(result, buffer)
            timeline.residents[buffer] = result

    def _deliver(self) -> None:
        timeline = self.timeline
        wanted = Counter(map(timeline.buffer, roots_read(x.tensor for x in self.deliveries)))
        pending = [each for each in self.deliveries if not self._arrives(each, wanted)]
        sources = {each: set(map(timeline.buffer, roots_read([each.tensor]))) for each in pending}
        readers = Counter(buffer for each in pending for buffer in sources[each])
        while pending:
            ready = [each for each in pending if not readers[each.buffer]]
            pending = [each for each in pending if readers[each.buffer]]
            for each in ready:
                self._copy(each.tensor, each.buffer, each.strides, each.reason)
                readers.subtract(sources[each])
            if not ready:
                # Each destination is still to be read: set one value aside.
                each = next(x for x in pending if sources[x])
                each.tensor = self._copy(each.tensor, None, each.strides, "its storage is reused")
                readers.subtract(sources[each])
                sources[each] = set()

    def _arrives(self, delivery: _Delivery, wanted: Counter[Buffer]) -> bool:
        """Whether the value is at its destination, or can be computed there, with no copy."""
        tensor, destination = delivery.tensor, delivery.buffer
        if tensor.strided is None:
            return False
        buffer = self.timeline.buffer(tensor.strided.root)
        if not fills(tensor, buffer, delivery.strides):
            return False
        if buffer is destination:
            return True
        # An array that is made for this one value is its own storage under any options.
        direct = self.direct or destination.place == "output"
        free = not wanted[destination] and destination.last < buffer.first
        safe = destination.place != "variable" or buffer.first >= self.safe_step
        if not (direct and free and safe and buffer in self.local):
            return False
        self.timeline.move(buffer, destination)
        return True


def _is_whole(tensor: Tensor) -> bool:
    return placement(tensor).root.size == tensor.size


def _origin(tensor: Tensor) -> Tensor | None:
    """The root that an output of a called graph is, or is made from by updates in place."""
    while tensor.strided is not None:
        root = tensor.strided.root
        op = root.producer
        if root.graph is not tensor.graph or op is None:
            return root
        position = op.outputs.index(root)
        if op.kind is Kind.UPDATE:
            tensor = op.inputs[0]
        elif op.primitive is LOOP and position < Loop(op).carried:
            tensor = Loop(op).initial[position]
        elif op.kind is Kind.CONTROL and op.primitive is not LOOP:
            found = (_origin(graph.outputs[position]) for graph, _ in op.calls)
            return next((x for x in found if x is not None and x in roots_read(op.inputs)), None)
        else:
            break
    return None
