"""A sharded optimizer against one process: `mpiexec -n 4 python THIS FOLDER [SCENARIO ...]`."""

import contextlib
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import benday
from ranks import LAST, WORLD, assert_in_step, deep_perceptron, replica, share, train_both
from training_models import assert_close, assert_same_bits, batch, perceptron, trainer, weight

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function.__name__)
    return function


def sharded(optimizer=None, model=None, **settings):
    return replica(optimizer, model, shard_optimizer=True, **settings)


def pair(optimizer, **settings):
    return sharded(optimizer(), **settings), trainer(optimizer(), **settings)


def batches(count, dtype=np.float32):
    return [batch(12 + step % 2, step, dtype) for step in range(count)]


def saved_arrays(session, path, world=WORLD):
    session.save_checkpoint(path)
    world.barrier()
    arrays = load_file(path)
    world.barrier()
    return arrays


@scenario
def twenty_steps_match_one_process(folder):
    def adamw():
        groups = {"*bias": {"weight_decay": 0, "lr_scale": 2}}
        return benday.AdamW(benday.Cosine(0.02, steps=10, warmup=2), groups=groups)

    for optimizer, settings in [
        (adamw, {"clip_norm": 0.3, "accumulate": 2}),
        (lambda: benday.Lamb(0.02, weight_decay=0.1), {"clip_norm": 0.3}),
        (lambda: benday.Adagrad(0.1, initial_accumulator_value=0.1), {}),
    ]:
        shared, alone = pair(optimizer, **settings)
        train_both(shared, alone, batches(20))
        assert_in_step(shared, alone)


@scenario
def each_rank_holds_its_share_of_the_state(folder):
    session = sharded(benday.AdamW(), deep_perceptron())
    session.step(share(batch()))
    memory = session._program_cache.memory
    held = sum(memory.peek(name).nbytes for name in memory.names() if ".exp_avg" in name)
    whole = 2 * sum(x.nbytes for x in session.weights().values())
    assert whole <= held * WORLD.size <= 1.1 * whole


def embedding(rows):
    """Shares cut through the table's rows, and some ranks have none of the scalar."""
    builder, random = benday.Builder(opset=17), np.random.default_rng(0)
    op, ids = builder.op, builder.input("ids", np.int64, ["rows"])
    rows = op.Gather(weight(builder, random, "table", rows, 3), ids)
    builder.output(op.Mul(rows, weight(builder, random, "gain", 1)), "logits")
    return builder.model


@scenario
def lazy_tables_keep_their_unread_rows(folder):
    for rows in (7, 50_001):
        lazy_table(rows, folder)


def lazy_table(rows, folder):
    settings = {"model": embedding(rows), "trainable": ["table", "gain"]}
    shared, alone = pair(lambda: benday.AdamW(0.1, weight_decay=0.2, lazy=True), **settings)
    first = shared.weights()["table"]
    reads = [[3, 0, 3, 1], [2, 2, rows - 1, 0], [3, 1, 1, rows // 2]]
    train_both(shared, alone, [{"ids": np.array(x), "labels": np.arange(4) % 3} for x in reads])
    assert_in_step(shared, alone)
    np.testing.assert_array_equal(shared.weights()["table"][4:6], first[4:6])
    if WORLD.rank == 0:
        alone.save_checkpoint(folder / "alone")
    assert_close(saved_arrays(shared, folder / "lazy"), load_file(folder / "alone"))
    shared.load_checkpoint(folder / "lazy")
    train_both(shared, alone, [{"ids": np.array(reads[1]), "labels": np.arange(4) % 3}])
    assert_in_step(shared, alone)


@scenario
def half_precision_has_shares_of_float32_copies(folder):
    settings = {"model": perceptron(np.float16), "loss_scale": "dynamic"}
    shared, whole = (make(benday.Adam(1e-4), **settings) for make in (sharded, replica))
    for session in (shared, whole):
        for step, feeds in enumerate(batches(6, np.float16)):
            session.step(share(feeds))
            if step == 2:
                bias = session.weights()["first.bias"]
                session.set_weights({"first.bias": np.where(np.arange(8) % 3, bias, 0.5)})
    expected = saved_arrays(whole, folder / "half")
    assert_close(saved_arrays(shared, folder / "half"), expected)
    assert (expected["weights/first.bias"] != whole.weights()["first.bias"]).any()
    resumed = sharded(**settings)
    resumed.load_checkpoint(folder / "half")
    for session in (shared, resumed):
        session.step(share(batch(dtype="f2")))
    assert_same_bits(*(saved_arrays(x, folder / "half") for x in (shared, resumed)))

    resumed.load_checkpoint(folder / "half", stochastic_rounding=True, lr=0.01)
    losses = [resumed.step(share(batch(dtype="f2"))) for _ in range(5)]
    assert losses[-1] < 0.95 * losses[0]
    assert_in_step(resumed)


@scenario
def a_weight_with_no_gradient_rests(folder):
    """The loss fails on the trial sizes, so it is not known which weights it reads."""
    ir = benday.Ir()
    x = ir.main.input("x", "float32", ["rows", 8])
    ir.main.outputs = [(x * ir.main.variable(n, np.ones(8, "f4"))).named(n * 2) for n in "vw"]
    loss = benday.Loss(lambda x: benday.ops.reduce_sum(benday.ops.reshape(x["ww"], [37, 8])))
    shared, alone = pair(lambda: benday.AdamW(0.1, weight_decay=0.5), model=ir, loss=loss)
    for session in (shared, alone):
        session.step({"x": np.eye(37, 8, 0, "f4") * (np.arange(8) == 0)})
    assert_in_step(shared, alone)
    assert_close(shared.weights(), {"v": np.ones(8), "w": [0.85] + [0.95] * 7})


@scenario
def a_fault_in_one_share_changes_nothing(folder):
    """The square root has no slope at 0, and only the last element of the weight meets that."""
    ir = benday.Ir()
    x, w = ir.main.input("x", "float32", [8]), ir.main.variable("w", np.ones(8, "f4"))
    ir.main.outputs = [benday.ops.sqrt(x * w).named("y")]
    good, bad = {"x": np.ones(8, "f4")}, {"x": np.float32([1] * 7 + [not LAST])}
    for clip_norm in (None, 0.1):
        settings = {"model": ir, "loss": "y", "clip_norm": clip_norm}
        shared, alone = pair(lambda: benday.SGD(0.1, momentum=0.9), **settings)
        shared.step(good)
        before = saved_arrays(shared, folder / "fault")
        with pytest.raises(benday.InputError, match="gradient of 'w' is not finite"):
            shared.step(bad)
        assert_same_bits(saved_arrays(shared, folder / "fault"), before)
        for session in (shared, alone, alone):
            session.step(good)
        assert_in_step(shared, alone)
    with pytest.raises(benday.InputError, match="differ in shard_optimizer"):
        replica(shard_optimizer=LAST)


@scenario
def an_interrupted_update_is_completed(folder):
    shared, alone = pair(lambda: benday.Adam(0.01), loss_scale="dynamic")
    for name in ("reduce_scatter", "all_gather"):
        exchange = getattr(shared._replicas, name)

        def interrupted(arrays, exchange=exchange):
            if LAST:
                signal.raise_signal(signal.SIGINT)
            exchange(arrays)

        stopped = pytest.raises(KeyboardInterrupt) if LAST else contextlib.nullcontext()
        with mock.patch.object(shared._replicas, name, interrupted), stopped:
            shared.step(share(batch()))
        alone.step(batch())
        assert_in_step(shared, alone)


@scenario
def a_checkpoint_resumes_on_any_ranks_sharded_or_not(folder):
    """Each one is saved in mid-accumulation."""
    path, steps = folder / "shares", batches(3)
    shared, alone = pair(lambda: benday.Adam(0.01), accumulate=2)
    train_both(shared, alone, steps)
    shared.save_checkpoint(path)
    fewer = WORLD.Split(LAST)
    same = sharded(accumulate=2)
    others = [(sharded(world=fewer), fewer), (replica(), WORLD)]
    for session, world in [(same, WORLD), *others]:
        session.load_checkpoint(path)
        for feeds in steps:
            session.step(share(feeds, world))
    train_both(shared, alone, steps)
    assert_same_bits(same.weights(), shared.weights())
    for session, _ in others:
        assert_close(session.weights(), alone.weights())
    WORLD.barrier()
    if WORLD.rank == 0:
        alone.save_checkpoint(path)
    same.load_checkpoint(path)
    train_both(same, alone, steps)
    assert_in_step(same, alone)


@scenario
def fit_stops_early_saves_and_resumes(folder):
    """The held-out labels are wrong, so the first epoch is the best. Each ends with a flush."""
    data, held_out = batch(20), batch(8, 1)
    held_out["labels"] = (held_out["labels"] + 1) % 3
    given = {"batch_size": 8, "validation": held_out, "patience": 2, "progress": False}
    shared, alone = pair(lambda: benday.AdamW(0.05), accumulate=2)
    shared.fit(data, 30, checkpoint=folder / "run", **given)
    alone.fit(data, 30, **given)
    assert shared.steps < 90
    assert_in_step(shared, alone)
    resumed = sharded(benday.AdamW(0.05), accumulate=2)
    resumed.fit(data, 30, checkpoint=folder / "run", **given)
    assert_same_bits(resumed.weights(), shared.weights())
    shared.save(folder / "tuned.onnx")
    WORLD.barrier()
    saved = onnx.load(folder / "tuned.onnx").graph.initializer
    assert_same_bits({x.name: onnx.numpy_helper.to_array(x) for x in saved}, shared.weights())


if __name__ == "__main__":
    # A job that a shell started in the background ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in sys.argv[2:] or SCENARIOS:
        globals()[name](Path(sys.argv[1]))
        WORLD.barrier()
        if WORLD.rank == 0:
            print("passed", name, flush=True)
