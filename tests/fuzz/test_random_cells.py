"""Random recurrent cells: native values against the interpreter, gradients against differences.

`PYTHONPATH=tests/support python tests/fuzz/test_random_cells.py 0 500` is a longer hunt.
"""

import random
import sys

import numpy as np
import pytest

from benday import ops
from differences import check_gradients, natively
from reference import interpret
from sampling import sampled
from small_graphs import graph, repeat

LENGTH, BATCH, WIDTH, ROWS = 5, 2, 3, 40


class Cell:
    """One trip's values, all of shape [batch, width]."""

    def __init__(self, chance, given, trip, counter, states, written):
        self.chance, self.values, self.written = chance, list(states), written
        self.x, self.w, self.table, self.ids = given
        self.trip, self.counter, self.depth = trip, counter, 0

    def any(self):
        return self.chance.choice(self.values[-4:] if self.chance.random() < 0.7 else self.values)

    def time(self):
        last = self.x.shape[0] - 1
        return self.chance.choice([self.trip, self.counter, last - self.trip, -1 - self.trip])

    def weight(self):
        square = ops.narrow(self.w, 0, self.chance.choice([0, WIDTH]), WIDTH)
        return self.chance.choice([square, ops.transpose(square), ops.sin(square)])

    def scanned(self):
        return ops.take(self.x, self.time())

    def scanned_batch_first(self):
        return ops.squeeze(
            ops.take(ops.transpose(self.x, [1, 0, 2]), ops.reshape(self.time(), [1]), 1), 1
        )

    def looked_up(self):
        return ops.take(self.table, ops.take(self.ids, self.time()))

    def projected(self):
        return ops.tanh(self.any() @ self.weight())

    def joint(self):
        return ops.concat([self.scanned(), self.any()][:: self.chance.choice([1, -1])], 1) @ self.w

    def gated(self):
        first, second = ops.split(self.any() @ ops.transpose(self.w), [WIDTH] * 2, 1)
        self.values.append(second)
        return ops.sigmoid(first) * self.any()

    def mixed(self):
        return ops.tanh(self.any() + self.any() * ops.reduce_mean(self.any(), 1, keepdims=True))

    def write(self):
        places = self.chance.choice([self.time(), ops.take(self.ids, self.trip) % 2])
        reduction = self.chance.choice(["none", "add"])
        self.written = ops.put(self.written, places, self.any(), reduction=reduction)
        return ops.take(self.written, self.time())

    def inner(self):
        kind = self.chance.choice(["projected", "looked_up", "scanned", "joint"])
        return getattr(self, kind)() * self.any()

    def called(self):
        body = graph("function", [self.any()], lambda y: [y * self.inner()])
        return ops.call(body, self.any())[0]

    def branch(self):
        branches = [graph("branch", [self.any()], lambda y: [y + self.inner()]) for _ in range(2)]
        return ops.cond(self.trip % 2 < 1, *branches, self.any())[0]

    def nested(self):
        def step(_, going, y):
            return [going, ops.tanh(y @ self.weight() + self.inner())]

        return repeat(step, [self.any()], self.chance.choice([2, self.trip % 3]))[0]


MOVES = ["scanned", "scanned_batch_first", "looked_up", "joint", "gated", "write"]
MOVES += ["called", "branch", "nested", *["projected", "mixed"] * 2]


def recurrence(seed):
    def function(x, w, table, ids, stop):
        chance, main = random.Random(seed), x.graph
        ending = chance.choice(["counted"] * 3 + ["early", "unbounded"])

        def step(trip, going, counter, written, products, *states):
            cell = Cell(chance, (x, w, table, ids), trip, counter, states, written)
            for move in chance.choices(MOVES, k=chance.randint(3, 8)):
                cell.values.append(getattr(cell, move)())
            products = products + ops.transpose(cell.any()) @ cell.any()
            rows = [] if ending == "unbounded" else [cell.any(), cell.projected()]
            following = [ops.tanh(cell.any()), cell.values[-1]]
            going = going if ending == "counted" else trip + 1 < stop
            return [going, counter + 1, cell.written, products, *following, *rows]

        state, square = ops.take(x, main.constant(0)), ops.narrow(w, 0, 0, WIDTH)
        carried = [main.constant(0, "int32"), x * 0.5, square, state, state * state]
        _, *results = repeat(step, carried, None if ending == "unbounded" else x.shape[0])
        return chance.sample(results, chance.randint(1, len(results)))

    return function


def check(seed):
    numbers = np.random.default_rng(seed)
    floats = [(LENGTH, BATCH, WIDTH), (2 * WIDTH, WIDTH), (ROWS, WIDTH)]
    arrays = [numbers.uniform(-0.7, 0.7, shape) for shape in floats]
    arrays += [numbers.integers(-3, 3, (LENGTH, BATCH)), np.array(LENGTH - 2)]
    length, batch = [(LENGTH, BATCH), ("length", BATCH), ("length", "batch")][seed % 3]
    shapes = [(length, batch, WIDTH), *floats[1:], (length, batch), ()]

    def checking_values(ir):
        feeds = {f"x{position}": array for position, array in enumerate(arrays)}
        forward = ir.main["result"]
        ir.main.outputs = [*ir.main.outputs, forward]
        *gradients, actual = natively(ir)(feeds)
        np.testing.assert_allclose(actual, interpret(ir, feeds, outputs=[forward])[0], 1e-9, 1e-12)
        return lambda _: gradients

    def named(*inputs):
        results = recurrence(seed)(*inputs)
        results[0].named("result")
        return results

    check_gradients(
        named, *arrays, shapes=shapes, runner=checking_values, order=1 + (seed % 8 == 7)
    )


@pytest.mark.parametrize("seed", sampled(range(8), 3))
def test_a_random_cell(seed):
    check(seed)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        print(number, flush=True)
        check(number)
