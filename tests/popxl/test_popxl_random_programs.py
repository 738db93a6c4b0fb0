"""Random programs of views, writes, calls, loops and branches, against NumPy in creation order.

Each step adds a PopXL op, and a Python function that does the same to NumPy's arrays. An array
here holds addresses in one heap, so that even a concatenation is a view.
"""

import contextlib
import itertools
import random

import numpy as np
import pytest
from popxl_runs import store

import popxl
from popart import popart_exception
from popxl import ops
from popxl.ambiguity import check_order_of_writes
from popxl.effects import Effects

SHAPES = [(4,), (2, 2), (2, 3), (3, 2), (6,), (2,), (1, 2)]
SLOTS = 3


class Machine:
    def __init__(self, feed):
        self.heap, self.feed, self.loads, self.stores = np.zeros(0, np.int32), feed, 0, 0
        self.stored, self.table = np.zeros((SLOTS, 2), np.int32), np.zeros((2, 2), np.int32)

    def new(self, value):
        start, self.heap = self.heap.size, np.append(self.heap, np.int32(value))
        return np.arange(start, self.heap.size).reshape(np.shape(value))

    def run(self, body, values):
        """The last values of the inputs, and the outputs."""
        places = {t: self.new(value) for t, value in zip(body.graph.inputs, values)}
        for step in body.steps:
            step(self, places)
        return [
            [self.heap[places[t]] for t in ts] for ts in (body.graph.inputs, body.graph.outputs)
        ]


class Body:
    """A random graph, which is the current one while it is made."""

    def __init__(self, chance, ports, tensors, depth):
        self.chance, self.ports, self.graph, self.steps = chance, ports, popxl.gcg(), []
        self.tensors, self.roots, self.depth = [*tensors], {t: {t} for t in tensors}, depth
        moves = [
            self.compute,
            self.write,
            self.write,
            self.view,
            self.view,
            self.join,
            self.transfer,
        ]
        for _ in range(chance.randint(3, 14 - 3 * depth)):
            chance.choice(moves + [self.enter] * 3 * (depth < 2))(chance.choice(self.tensors))

    def like(self, shape):
        fitting = [t for t in self.tensors if t.shape == shape]
        if fitting:
            return self.chance.choice(fitting)
        value = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        return self.add(ops.init(shape, popxl.int32) + value, lambda m, _: m.new(value))

    def add(self, t, place, *aliased):
        self.steps.append(lambda machine, places: places.update({t: place(machine, places)}))
        self.tensors.append(t)
        self.roots[t] = set().union(*(self.roots[x] for x in aliased)) or {t}
        return t

    def compute(self, t):
        other = self.like(t.shape)
        self.add(t * 3 - other, lambda m, p: m.new(m.heap[p[t]] * 3 - m.heap[p[other]]))

    def mixed(self, t):
        """`t` plus all elements of the inputs, so that what they hold shows in the caller."""
        inputs = self.graph.inputs
        total = t + sum(map(ops.sum, inputs))
        return self.add(
            total, lambda m, p: m.new(m.heap[p[t]] + sum(m.heap[p[x]].sum() for x in inputs))
        )

    def write(self, t):
        other, updates = self.like(t.shape), ops.var_updates
        op, meaning = self.chance.choice(
            [
                (ops.add_, np.add),
                (updates.copy_var_update_, lambda a, b: b),
                (lambda a, b: ops.scaled_add_(a, b, 2, -1), lambda a, b: 2 * a - b),
                (lambda a, b: ops.increment_mod_(a, 1, 7), lambda a, b: (a + 1) % 7),
            ]
        )

        def place(machine, places):
            machine.heap[places[t]] = meaning(machine.heap[places[t]], machine.heap[places[other]])
            return places[t]

        self.add(op(t, other), place, t)

    def view(self, t):
        shape = self.chance.choice([x for x in [*SHAPES, (t.nelms,)] if np.prod(x) == t.nelms])
        start, step = self.chance.randrange(len(t)), self.chance.choice([1, -1, 2])
        name, arguments, select = self.chance.choice(
            [
                ("reshape", [shape], lambda x: x.reshape(shape)),
                ("transpose", [], np.transpose),
                ("detach", [], lambda x: x),
                ("slice", [start, None, step], lambda x: x[start::step]),
            ]
        )
        if self.chance.random() < 0.8:
            self.add(getattr(ops, f"{name}_")(t, *arguments), lambda _, p: select(p[t]), t)
        else:
            self.add(getattr(ops, name)(t, *arguments), lambda m, p: m.new(m.heap[select(p[t])]))

    def join(self, t):
        other = self.like(t.shape)
        if self.roots[t].isdisjoint(self.roots[other]):
            self.add(
                ops.concat_([t, other]), lambda _, p: np.concatenate([p[t], p[other]]), t, other
            )

    def transfer(self, _):
        (source, sink, buffer), t, row = self.ports, self.like((2,)), self.chance.randrange(2)

        def stream(machine, places):
            machine.stored[machine.stores % SLOTS] = machine.heap[places[t]]
            machine.stores, machine.loads = machine.stores + 1, machine.loads + 1
            return machine.new(machine.feed[(machine.loads - 1) % SLOTS])

        def swap(machine, places):
            machine.table[row] = machine.heap[places[t]]
            return machine.new(machine.table[1 - row])

        if self.chance.random() < 0.5:
            ops.host_store(sink, t)
            self.add(ops.host_load(source), stream)
        else:
            ops.remote_store(buffer, row, t)
            self.add(ops.remote_load(buffer, 1 - row), swap)

    def callee(self, given, results, by_ref):
        with popxl.gir().create_empty_graph():
            inputs = [popxl.graph_input(**t.spec, by_ref=ref) for t, ref in zip(given, by_ref)]
            body = Body(self.chance, self.ports, inputs, self.depth + 1)
            for t in inputs[::2]:
                body.write(t)
            for t in given[:results]:
                result = body.like(t.shape)
                popxl.graph_output(body.mixed(result) if self.chance.random() < 0.5 else result)
        return body

    def enter(self, first):
        chance, kind = self.chance, self.chance.choice(["call", "repeat", "conditional"])
        given = [first, *chance.choices(self.tensors, k=chance.randint(0, 2))]
        results, by_ref, taken = chance.randint(0, len(given)), [], set()
        for at, t in enumerate(given):
            # References that overlap, or that a loop's outputs feed, have no plain meaning.
            plain = taken.isdisjoint(self.roots[t]) and (kind == "call" or at >= results)
            by_ref.append(plain and kind != "conditional" and chance.random() < 0.6)
            taken |= self.roots[t] if by_ref[-1] else set()
        bodies = [self.callee(given, results, by_ref) for _ in range(1 + (kind == "conditional"))]
        graphs, trips = (
            [body.graph for body in bodies],
            chance.randint(0, 3) if kind == "repeat" else 1,
        )
        if kind == "conditional":
            outputs = ops.conditional(ops.equal(ops.sum(first) % 2, 0), *graphs, given, given)
        else:
            outputs = getattr(ops, kind)(*graphs, *[trips] * (kind == "repeat"), *given)

        def run(machine, places):
            values = [machine.heap[places[t]] for t in given]
            body, last = bodies[values[0].sum() % len(bodies)], values
            for _ in range(trips):
                last, found = machine.run(body, values)
                values = [*found, *last[results:]]
            for t, value in itertools.compress(zip(given, last), by_ref):
                machine.heap[places[t]] = value
            places.update((t, machine.new(value)) for t, value in zip(outputs, values))

        self.steps.append(run)
        self.tensors += outputs
        self.roots.update((t, {t}) for t in outputs)


@pytest.mark.parametrize(
    "seed", [x if x < 20 else pytest.param(x, marks=pytest.mark.whole) for x in range(300)]
)
def test_against_creation_order(seed):
    chance, numbers, ir = random.Random(seed), np.random.default_rng(seed), popxl.Ir()
    ir.num_host_transfers = SLOTS
    machine = Machine(numbers.integers(-9, 9, (SLOTS, 2), np.int32))
    firsts = [numbers.integers(-9, 9, shape, np.int32) for shape in chance.sample(SHAPES, 3)]
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((2,), popxl.int32), popxl.d2h_stream((2,), popxl.int32)
        ports = source, sink, popxl.remote_buffer((2,), popxl.int32, 2)
        lasting = {popxl.variable(first): machine.new(first) for first in firsts}
        body = Body(chance, ports, lasting, 0)
        # With few results, more storage dies and is reused. With all, fewer faults can hide.
        streams = {t: store(t) for t in (body.tensors if seed % 4 else body.tensors[-3:])}
    with popxl.Session(ir) as session:
        for _ in range(2):
            places, machine.loads, machine.stores, machine.stored[:] = dict(lasting), 0, 0, 0
            for step in body.steps:
                step(machine, places)
            outputs = session.run(dict.fromkeys(session.expected_inputs(), machine.feed))
            found = {t: outputs[x][0] for t, x in streams.items()} | session.get_tensors_data(
                lasting
            )
            for t, value in found.items():
                np.testing.assert_array_equal(value, machine.heap[places[t]], f"{t} of\n{ir}")
            np.testing.assert_array_equal(outputs.get(sink, 0), machine.stored)


def random_accesses(chance, tensors, record, blocks=()):
    """Ops in nested blocks. Each record has the op's result, sources, blocks, cells and kind."""
    for _ in range(chance.randint(1, 4)):
        (t, cells), other = chance.choice([*tensors.items()]), chance.choice([*tensors])
        kind = chance.choice(["read", "write", "write", "view", "block"])
        if kind == "block" and len(blocks) < 3:
            with popxl.in_sequence(ordered := chance.random() < 0.7):
                random_accesses(chance, tensors, record, (*blocks, (object(), ordered)))
            continue
        if kind == "view":
            start = chance.randrange(len(t))
            result, own, sources = ops.slice_(t, start, start + 2), cells[start:][:2], [t]
        elif kind == "write":
            sources = [t, other] if t.shape == other.shape else [t, t]
            result, own = ops.add_(*sources), cells
        else:
            result, own, sources = -t, [object() for _ in cells], [t]
        tensors[result] = own
        read = set() if kind == "view" else {cell for x in sources for cell in tensors[x]}
        record.append((result, sources, blocks, read, set(cells) if kind == "write" else set()))


def is_ambiguous(record):
    """By the definition, over all pairs."""
    ancestors = []
    for _, sources, blocks, read, written in record:
        ancestors.append(found := set())
        for at, (result, _, others, _, _) in enumerate(record[: len(ancestors) - 1]):
            shared = [ordered for (a, ordered), (b, _) in zip(blocks, others) if a is b]
            if result in sources or shared[-1:] == [True]:
                found |= {at, *ancestors[at]}
        for at, (*_, earlier_read, earlier_written) in enumerate(record[: len(ancestors) - 1]):
            if at not in found and (written & earlier_read or read & earlier_written):
                return True
    return False


def test_ambiguity_is_found_exactly():
    outcomes = []
    for seed in range(600):
        chance, record = random.Random(seed), []
        with popxl.Ir().main_graph as main:
            tensors = {popxl.variable([0] * 4): [object() for _ in range(4)] for _ in range(2)}
            for _ in range(2):
                random_accesses(chance, tensors, record)
        outcomes.append(is_ambiguous(record))
        with pytest.raises(popart_exception) if outcomes[-1] else contextlib.nullcontext():
            check_order_of_writes(main, Effects())
    assert 0.2 < np.mean(outcomes) < 0.8
