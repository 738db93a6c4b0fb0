"""Collectives as ops, against NumPy. Run it alone, or as `mpiexec -n 2 python THIS`."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.training.parallel.mpi import launched
from benday.training.parallel.replicas import Replicas

PROCESSES = launched()
COUNT = 4
GROUPINGS = [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[3, 0], [1, 2]]]
VALUES = np.random.default_rng(0).normal(size=(COUNT, 3, 3)).astype(np.float32)
REDUCTIONS = {
    "add": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "square_add": lambda x: (x * x).sum(0),
    "mul": lambda x: x.prod(0),
    "min": lambda x: x.min(0),
    "max": lambda x: x.max(0),
}


class Case:
    """Each output of the program is one value of all replicas, with what NumPy expects of it."""

    def __init__(self, groups=GROUPINGS[0], values=VALUES):
        self.ir, self.replicas, self.expected = benday.Ir(), Replicas(COUNT, PROCESSES), []
        self.feeds = {f"x{at}": values[x] for at, x in enumerate(self.replicas.local)}
        self.inputs = [self.ir.main.input(x, values.dtype, values.shape[1:]) for x in self.feeds]
        self.group = {replica: list(group) for group in groups for replica in group}

    def expect(self, tensors, of_replica):
        self.ir.main.outputs = [*self.ir.main.outputs, *tensors]
        self.expected += [of_replica(x, self.group[x]) for x in self.replicas.local]

    def gradients(self, results):
        """Replica r's loss is r + 1 times the sum of its result, with rising factors."""
        rising = np.arange(1, results[0].size + 1).reshape(results[0].shape)
        losses = [
            ops.reduce_sum(y * (rising * (r + 1))) for r, y in zip(self.replicas.local, results)
        ]
        return benday.grad(sum(losses[1:], losses[0]), self.inputs)

    def check(self):
        results = benday.InferenceSession(self.ir, threads=1).run(None, self.feeds)
        for result, expected in zip(results, self.expected, strict=True):
            assert result.shape == expected.shape
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
        return results


def values_match_numpy(groups):
    case, size = Case(groups), len(groups[0])
    replicas, inputs = case.replicas, case.inputs
    for name, reduce in REDUCTIONS.items():
        case.expect(replicas.all_reduce(inputs, name, groups), lambda _, g, f=reduce: f(VALUES[g]))
    signs = [x > 0 for x in inputs]
    case.expect(replicas.all_reduce(signs, "and", groups), lambda _, g: (VALUES[g] > 0).all(0))
    case.expect(replicas.all_reduce(signs, "or", groups), lambda _, g: (VALUES[g] > 0).any(0))
    halves = [ops.cast(x, "float16") for x in inputs]
    case.expect(replicas.all_gather(halves, groups), lambda _, g: VALUES[g].astype(np.float16))
    case.expect(
        replicas.reduce_scatter(inputs, "add", groups),
        lambda r, g: np.pad(VALUES[g].sum(0).ravel(), (0, -9 % size)).reshape(size, -1)[g.index(r)],
    )
    sums = case.check()[: len(inputs)]
    every = [x.tobytes() for own in PROCESSES.together("sums", lambda: sums) for x in own]
    assert all(every[replica] == every[group[0]] for group in groups for replica in group)


def gradients_are_those_of_all_losses(groups):
    case, size = Case(groups), len(groups[0])
    replicas, inputs = case.replicas, case.inputs
    rising = np.arange(1, 9 * size + 1).reshape(size, 3, 3)

    def weight(group):
        return sum(group) + len(group)

    case.expect(
        case.gradients(replicas.all_reduce(inputs, "add", groups)),
        lambda _, g: rising[0] * weight(g),
    )
    case.expect(
        case.gradients(replicas.all_reduce(inputs, "max", groups)),
        lambda r, g: rising[0] * weight(g) * (VALUES[r] == VALUES[g].max(0)),
    )
    case.expect(
        case.gradients(replicas.all_gather(inputs, groups)),
        lambda r, g: rising[g.index(r)] * weight(g),
    )
    rows = [ops.broadcast(x, (size, 3, 3)) for x in inputs]
    case.expect(case.gradients(replicas.own_row(rows, groups)), lambda r, _: rising[0] * (r + 1))
    case.check()


def bodies_exchange_on_every_trip():
    case = Case()
    ir, replicas = case.ir, case.replicas

    def graph(name, function, leading=()):
        with ir.create_graph(name) as made:
            first = [made.input(None, dtype, ()) for dtype in leading]
            made.outputs = [*first[1:], *function([made.input(None, *x.type) for x in case.inputs])]
        return made

    summing, resting = graph("sum", replicas.all_reduce), graph("rest", list)
    case.expect(ops.call(summing, *case.inputs), lambda *_: VALUES.sum(0))
    chosen = ops.cond(ops.reduce_max(abs(case.inputs[0])) > 0, summing, resting, *case.inputs)
    case.expect(chosen, lambda *_: VALUES.sum(0))
    body = graph("body", lambda xs: ops.call(summing, *xs), ["int64", "bool"])
    looped = ops.loop(body, case.inputs, 3)
    case.expect(looped, lambda *_: VALUES.sum(0) * 16)
    case.expect(case.gradients(looped), lambda *_: np.arange(1, 10).reshape(3, 3) * 160)
    case.check()


def constants_are_exchanged_when_the_program_runs():
    case = Case()
    case.ir.folding = True
    numbers = [case.ir.main.constant(float(x)) for x in case.replicas.local]
    case.expect(case.replicas.all_reduce(numbers), lambda *_: np.array(6))
    assert bool(case.ir.ops_of_type("Host")) == (PROCESSES.size > 1)
    case.check()


def a_failure_before_an_exchange_raises_everywhere():
    case = Case()
    checked = [ops.require(x, x < 100, "it is too large") for x in case.inputs]
    case.expect(case.replicas.all_reduce(checked), lambda *_: VALUES.sum(0))
    session = benday.InferenceSession(case.ir, threads=1)
    feeds = {name: x + 1000 * (PROCESSES.rank == 0) for name, x in case.feeds.items()}
    with pytest.raises(benday.InputError, match="it is too large"):
        PROCESSES.together("a run", lambda: session.run(None, feeds))
    case.check()


def host_arrays_are_scattered_and_gathered():
    size, rank = PROCESSES.size, PROCESSES.rank
    arrays = [np.arange(size * n, dtype=np.float32).reshape(size, n) for n in (3, 0, 300_001, 5)]
    own = [rows * (rank + 1) for rows in arrays]
    PROCESSES.reduce_scatter(own)
    PROCESSES.all_gather(own)
    for found, rows in zip(own, arrays):
        np.testing.assert_array_equal(found, rows * (size * (size + 1) // 2))


def main():
    for groups in GROUPINGS:
        values_match_numpy(groups)
    for groups in GROUPINGS[::3]:
        gradients_are_those_of_all_losses(groups)
    bodies_exchange_on_every_trip()
    constants_are_exchanged_when_the_program_runs()
    a_failure_before_an_exchange_raises_everywhere()
    host_arrays_are_scattered_and_gathered()


if __name__ == "__main__":
    main()
    print(f"passed on {PROCESSES.size}")
