"""Steps that touch only the rows of a table that were read, against dense steps in NumPy."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import benday
from benday import ops
from onnx_text import parse
from small_graphs import graph, repeat

ROWS, WIDTH = 20_000, 4
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
BATCHES = np.array([[5, 7, 5, -1], [7, 9, 9, 9], [ROWS - 1, 5, 3, -1]])


def plainly(table, ids):
    return ops.reduce_sum(ops.sin(ops.take(table, ids)))


def by_columns(table, ids):
    return ops.reduce_sum(ops.sin(ops.take(ops.transpose(table), ids, 1)))


def in_two_calls(table, ids):
    function = graph("half", [ops.narrow(ids, 0, 0, 2)], lambda half: [plainly(table, half)])
    return sum(ops.call(function, half)[0] for half in ops.split(ids, [2, 2]))


def in_a_loop(table, ids):
    def step(trip, going, total):
        return [going, total + plainly(table, ops.take(ids, trip))]

    return repeat(step, [table.graph.zeros(table.dtype, ())], 4)[0]


def in_a_loop_that_stops(table, ids):
    def step(trip, going, total):
        return [trip < ops.reduce_max(ids * 0 + 3), total + plainly(table, ops.take(ids, trip))]

    return repeat(step, [table.graph.zeros(table.dtype, ())], 9)[0]


def in_a_branch(table, ids):
    taken = graph("taken", [ids], lambda own: [plainly(table, own)])
    other = graph("other", [ids], lambda own: [plainly(table, own * 0 + 11)])
    return ops.cond(ops.reduce_max(ids) > 0, taken, other, ids)[0]


def session(lookup, optimizer, first=TABLE, **settings):
    ir = benday.Ir()
    table, ids = ir.main.variable("table", first), ir.main.input("ids", "int64", [4])
    ir.main.outputs = [ops.identity(lookup(table, ids)).named("loss")]
    return benday.TrainingSession(ir, "loss", optimizer, **settings)


def trained(trainer, batches=BATCHES):
    for ids in batches:
        trainer.step({"ids": ids})
    return trainer.weights()["table"]


def sparse_adam(batches, lr, scale=1.0, eps=1e-3):
    """As `torch.optim.SparseAdam` is documented."""
    table = TABLE.astype(np.float64)
    mean, square = np.zeros((2, *table.shape))
    for step, ids in enumerate(batches, 1):
        rows, counts = np.unique(ids % ROWS, return_counts=True)
        gradient = np.cos(table[rows]) * counts[:, None] * scale
        mean[rows] += 0.1 * (gradient - mean[rows])
        square[rows] += 0.001 * (gradient**2 - square[rows])
        rate = lr * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        table[rows] -= rate * mean[rows] / (np.sqrt(square[rows]) + eps)
    return table


@pytest.mark.parametrize(
    "lookup", [plainly, by_columns, in_two_calls, in_a_loop, in_a_loop_that_stops, in_a_branch]
)
def test_lazy_adam_changes_the_rows_that_were_read_and_touches_no_others(lookup):
    trainer = session(lookup, benday.Adam(0.1, eps=1e-3, lazy=True))
    # Row 0 has a mean, and would move if a trip or a branch that did not run counted as reading it.
    batches = [np.array([0, 0, 1, 11]), *BATCHES]
    np.testing.assert_allclose(trained(trainer, batches), sparse_adam(batches, 0.1), atol=2e-6)
    assert sum(timing.bytes for timing in trainer.profile({"ids": BATCHES[0]}, 1)) < 20_000
    assert trainer.program.memory.arena_bytes < 20_000


@pytest.mark.parametrize(
    ("optimizer", "settings", "dtype"),
    [
        (benday.SGD(0.1), {}, np.float32),
        (benday.SGD(0.1, maximize=True), {"clip_norm": 0.5}, np.float32),
        (benday.Adagrad(0.1, lr_decay=0.1), {}, np.float32),
        (benday.Adagrad(0.1), {}, np.float16),
    ],
)
def test_a_step_by_rows_has_the_bits_of_a_dense_one(optimizer, settings, dtype, monkeypatch):
    by_rows = session(plainly, optimizer, TABLE.astype(dtype), **settings)
    actual = trained(by_rows)
    monkeypatch.setattr(type(optimizer), "_skips_rows", lambda _: False)
    dense = session(plainly, optimizer, TABLE.astype(dtype), **settings)
    np.testing.assert_array_equal(actual, trained(dense))
    assert (actual != TABLE.astype(dtype)).any(1).sum() == 5
    assert by_rows.program.memory.arena_bytes < 20_000 < dense.program.memory.arena_bytes


def test_a_decay_that_is_switched_on_reaches_every_row():
    trainer = session(plainly, benday.SGD(0.1))
    trained(trainer)
    trainer.optimizer.weight_decay = 1
    np.testing.assert_allclose(trained(trainer, BATCHES[:1])[100], 0.9 * TABLE[100], 1e-6)


def test_a_step_that_fails_changes_no_row():
    trainer = session(
        lambda table, ids: ops.reduce_sum(ops.take(table, ids) * 1e30), benday.SGD(1e9)
    )
    for ids, message in (BATCHES[0], "beyond the range"), (BATCHES[0] + ROWS, "out of the range"):
        with pytest.raises(benday.InputError, match=message):
            trainer.step({"ids": ids})
    np.testing.assert_array_equal(trainer.weights()["table"], TABLE)


def as_a_file(optimizer, **settings):
    model = parse("g (int64[4] ids) => (float[4, 4] loss) { y = Gather(table, ids) loss = Sin(y) }")
    model.graph.initializer.append(from_array(TABLE, "table"))
    return benday.TrainingSession(model, "loss", optimizer, **settings)


@pytest.mark.parametrize("opened", [as_a_file, lambda *a, **k: session(in_a_loop, *a, **k)])
def test_accumulated_lazy_steps_equal_those_of_larger_batches(opened):
    batches = np.concatenate([BATCHES, BATCHES[:1] + 1])
    trainer = opened(benday.Adam(0.1, eps=1e-3, lazy=True), accumulate=2)
    expected = sparse_adam(batches.reshape(2, -1), 0.1, scale=0.5)
    np.testing.assert_allclose(trained(trainer, batches), expected, atol=2e-6)


def test_a_table_that_is_also_multiplied_takes_ordinary_steps():
    def tied(table, ids):
        return ops.reduce_sum(ops.sin(ops.take(table, ids) @ ops.transpose(table)))

    lazy, plain = (
        trained(session(tied, benday.AdamW(lazy=x), accumulate=3)) for x in (True, False)
    )
    np.testing.assert_array_equal(lazy, plain)


def test_a_checkpoint_keeps_lazy(tmp_path):
    first, second = (session(plainly, benday.Adam(0.1, lazy=lazy)) for lazy in (True, False))
    trained(first)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_array_equal(trained(first), trained(second))


@pytest.mark.parametrize("axis", [1, -1, -2])
def test_accumulated_lazy_steps_follow_the_axis_that_is_looked_up(axis):
    model = parse(
        f"""g (int64[4] ids) => (float[4, 4] loss) {{
            y = Gather <axis = {axis}> (table, ids)  loss = Sin(y)
        }}"""
    )
    model.graph.initializer.append(from_array(np.moveaxis(TABLE, 0, axis), "table"))
    batches = np.concatenate([BATCHES, BATCHES[:1] + 1])
    trainer = benday.TrainingSession(
        model, "loss", benday.Adam(0.1, eps=1e-3, lazy=True), accumulate=2
    )
    expected = sparse_adam(batches.reshape(2, -1), 0.1, scale=0.5)
    np.testing.assert_allclose(np.moveaxis(trained(trainer, batches), axis, 0), expected, atol=2e-6)
