"""What each rank of a test job runs.

`mpiexec -n 4 python tests/support/ranks.py FOLDER [SCENARIO ...]`.

Without names it runs those that should pass, on any number of ranks from two up. The ranks must
share FOLDER.
"""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from mpi4py import MPI

import benday
from benday.machine import usable_cpus
from training_models import assert_close, assert_same_bits, batch, perceptron, trainer, weight

WORLD = MPI.COMM_WORLD
LAST = WORLD.rank == WORLD.size - 1
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function.__name__)
    return function


def share(feeds, world=WORLD):
    return {name: np.array_split(value, world.size)[world.rank] for name, value in feeds.items()}


def replica(optimizer=None, model=None, world=WORLD, **settings):
    return trainer(optimizer, model, replicas=world, **settings)


def assert_in_step(shared, alone=None):
    for other in WORLD.allgather(shared.weights()):
        assert_same_bits(shared.weights(), other)
    if alone is not None:
        assert_close(shared.weights(), alone.weights(), 1e-5)
        assert shared.steps == alone.steps


def train_both(shared, alone, batches, world=WORLD):
    for feeds in batches:
        assert shared.step(share(feeds, world)) == pytest.approx(alone.step(feeds), 1e-5)


@scenario
def shares_match_the_whole_batch(folder):
    """Only rank 0 starts from the right weights, and 13 rows do not divide evenly."""
    for settings in [{}, {"accumulate": 2, "clip_norm": 0.3}]:
        shared, alone = replica(model=perceptron(seed=WORLD.rank), **settings), trainer(**settings)
        train_both(shared, alone, [batch(12 + step % 2, step) for step in range(20)])
        assert_in_step(shared, alone)
    assert_close(shared.gradients(share(batch(13))), alone.gradients(batch(13)))


@scenario
def sums_and_ignored_labels_are_weighed_as_in_one_batch(folder):
    feeds = batch(12)
    feeds["labels"][:7] = -100
    for reduction in ("mean", "sum"):
        loss = benday.CrossEntropy("logits", "labels", reduction=reduction)
        shared, alone = replica(benday.SGD(0.1), loss=loss), trainer(benday.SGD(0.1), loss=loss)
        train_both(shared, alone, [feeds] * 3)
        assert_in_step(shared, alone)


@scenario
def schedules_groups_and_targets_are_as_in_one_batch(folder):
    """In some steps one rank has no label that counts."""
    groups = {"*bias": {"lr_scale": 3, "momentum": 0.5}}
    settings = {"accumulate": 2, "accumulate_by": "targets", "loss_scale": "dynamic"}
    shared, alone = (
        make(benday.SGD(benday.Cosine(0.3, 6, 1), groups=groups), frozen="second.*", **settings)
        for make in (replica, trainer)
    )
    batches = [batch(12, step) for step in range(8)]
    for step, feeds in enumerate(batches):
        feeds["labels"][: 3 * (step % 3)] = -100
    train_both(shared, alone, batches[:3])
    for session in (shared, alone):
        session.set_weights({"second.weight": np.eye(8, 3, dtype=np.float32)})
    shared.save_checkpoint(folder / "targets")
    shared.load_checkpoint(folder / "targets")
    train_both(shared, alone, batches[3:])
    assert_in_step(shared, alone)


@scenario
def ranks_round_and_scale_alike(folder):
    """Only the last rank's gradients overflow at the first scale."""
    shared = replica(model=perceptron(np.float16), stochastic_rounding=True)
    for step in range(3):
        shared.step(share(batch(seed=step, dtype=np.float16)))
    assert_in_step(shared)
    builder = benday.Builder(opset=21)
    x, w = builder.input("x", "float32", [1]), builder.weight("weight", np.zeros(1, np.float32))
    builder.output(builder.op.Mul(x, w), "y")
    shared = replica(benday.SGD(2**-118), builder.model, loss="y", loss_scale="dynamic")
    shared.step({"x": [2.0**118 * LAST]})
    assert shared.weights()["weight"] == pytest.approx(-1 / WORLD.size)


@scenario
def fit_weighs_uneven_last_batches(folder):
    """A last batch of one row leaves the other ranks without any."""
    for rows, accumulate in [(17, 1), (17, 2), (21, 1)]:
        sessions = replica(accumulate=accumulate), trainer(accumulate=accumulate)
        histories = [x.fit(batch(rows), 3, 8, batch(9, 1), progress=False) for x in sessions]
        assert_in_step(*sessions)
        for ours, theirs in zip(*histories, strict=True):
            assert {**ours, "seconds": 0} == pytest.approx({**theirs, "seconds": 0}, 1e-5)


@scenario
def fit_counts_every_row_of_a_fixed_batch_size(folder):
    shared, alone = replica(model=perceptron(rows=2), accumulate=3), trainer(accumulate=3)
    shared.fit(batch(17), progress=False)
    alone.fit(batch(17), batch_size=2 * WORLD.size, progress=False)
    assert_in_step(shared, alone)


@scenario
def fit_refuses_other_data_on_one_rank(folder):
    shared, own = replica(), batch(seed=WORLD.rank)
    with pytest.raises(benday.InputError, match="differ in the array 'x'"):
        shared.fit(own, progress=False)
    shared.fit(own, shard=False, progress=False)
    shared.save_checkpoint(folder / "own")
    shared.load_checkpoint(folder / "own")
    with pytest.raises(benday.InputError, match=f"'x' of rank {WORLD.size - 1} was"):
        shared.fit(batch(seed=99) if LAST else own, 2, shard=False, resume=True, progress=False)
    assert len(shared.fit(own, 2, shard=False, resume=True, progress=False)) == 1


@scenario
def pending_gradients_travel_in_small_messages(folder):
    """MPI-3 cannot count beyond 2 GiB, so no message may grow with a weight."""

    def session():
        ir = benday.Ir()
        x, w = ir.main.input("x", "float32", [1]), ir.main.variable("w", np.zeros(700_000, "f4"))
        ir.main.outputs = [(x * w * np.arange(700_000)).named("y")]
        return replica(benday.SGD(1), ir, loss="y", accumulate=2)

    class Bounded(MPI.Intracomm):
        gather = scatter = None

    first, second, feeds = session(), session(), {"x": [WORLD.rank + 1]}
    for replicas in first._parallel.replicas, second._parallel.replicas:
        replicas._communicator = Bounded(replicas._communicator)
    first.step(feeds)
    first.save_checkpoint(folder / "large")
    second.load_checkpoint(folder / "large")
    second.step(feeds)
    assert_close(second.weights(), {"w": -np.arange(700_000) * (WORLD.size + 1) / 2})


@scenario
def fit_waits_for_a_rank_with_more_data_of_its_own(folder):
    shared, alone = replica(), trainer()
    own = [share(batch()), *[batch(5, 1)] * LAST]
    shared.fit(iter(own), shard=False, progress=False)
    alone.fit([batch(), batch(5, 1)], progress=False)
    assert_in_step(shared, alone)


@scenario
def ranks_drop_differently_and_keep_the_same_statistics(folder):
    model, feeds = perceptron(dropout=0.5, batch_norm=True), batch(4 * WORLD.size + 1)
    shared = replica(benday.SGD(0), model, batch_norm="live")
    (hidden,) = shared.step(share(feeds), ["hidden"])
    assert len(set(WORLD.allgather((hidden[:4] == 0).tobytes()))) == WORLD.size
    weights = shared.weights()
    raw = feeds["x"] @ weights["first.weight"].T + weights["first.bias"]
    within = sum(len(part) * part.var(0) for part in np.array_split(raw, WORLD.size)) / len(raw)
    mean, variance = 0.9 * 0.2 + 0.1 * raw.mean(0), 0.9 * 2 + 0.1 * within
    (hidden,) = shared.run(["hidden"], feeds)
    expected = np.tanh((raw - mean) / np.sqrt(variance + 1e-5) * 1.5 + 0.1)
    np.testing.assert_allclose(hidden, expected, atol=1e-5)
    assert len(set(WORLD.allgather(hidden.tobytes()))) == 1


@scenario
def half_precision_starts_from_rank_0(folder):
    shared = replica(model=perceptron(np.float16, seed=WORLD.rank))
    alone = trainer(model=perceptron(np.float16))
    for session, feeds in [(shared, share(batch(dtype="f2"))), (alone, batch(dtype="f2"))]:
        session.step(feeds)
    assert_in_step(shared)
    assert_close(shared.weights(), alone.weights(), 1e-3)


@scenario
def mismatched_ranks_are_refused(folder):
    for settings, message in [
        ({"model": perceptron(dropout=0.1)}, "differ in the model's nodes"),
        ({"model": perceptron(np.float64)}, "differ in trainable 'first.weight'"),
        ({"trainable": ["first.*"]}, "differ in trainable 'second.weight'"),
        ({"optimizer": benday.Adam(0.02)}, "differ in optimizer"),
        ({"accumulate": 2}, "differ in accumulate"),
        ({"seed": 1}, "differ in seed"),
        ({"trainable": ["absent"]}, "matches no float weight"),
    ]:
        with pytest.raises(benday.InputError, match=message):
            replica(**settings if LAST else {})
    with pytest.raises(benday.InputError, match="differ in the checksum of frozen 'first"):
        replica(model=perceptron(seed=WORLD.rank), trainable=["second.*"])
    with pytest.raises(benday.InputError, match="must be an mpi4py communicator, not 2"):
        replica(world=2)
    shared = replica()
    with pytest.raises(benday.InputError, match="differ in epochs"):
        shared.fit(batch(), 1 + LAST, progress=False)
    with pytest.raises(benday.InputError, match=r"but rank \d is at"):
        shared.gradients(batch()) if LAST else shared.step(batch())
    shared.optimizer.lr += LAST
    with pytest.raises(benday.InputError, match="differ in optimizer"):
        shared.step(batch())


@scenario
def a_bad_batch_on_one_rank_raises_on_all(folder):
    shared, alone = replica(accumulate=2), trainer(accumulate=2)
    for phase in range(4):
        for change, message in [
            ({"x": np.full((12, 6), np.inf, np.float32)}, "loss is not finite"),
            ({"labels": np.full(12, 3)}, "holds a label"),
            ({"labels": np.zeros(5, int)}, "does not fit"),
            ({"x": "text"}, "must hold numbers"),
        ]:
            with pytest.raises(benday.InputError, match=message) as refusal:
                shared.step({**batch(), **(change if LAST else {})})
            assert LAST or f"on rank {WORLD.size - 1}" in str(refusal.value)
        spoiled = batch()
        spoiled["x"][0, 0] = np.inf if LAST else 0
        with pytest.raises(benday.InputError, match=r"gradient of 'first\.weight' is not finite"):
            shared.step(spoiled)
        train_both(shared, alone, [batch(seed=phase)])
        assert_in_step(shared, alone)


@scenario
def a_checkpoint_resumes_on_any_number_of_ranks(folder):
    """Each one is saved in mid-accumulation."""
    path, batches = folder / "state", [batch(seed=seed) for seed in range(3)]
    shared, alone = replica(accumulate=2), trainer(accumulate=2)
    train_both(shared, alone, batches)
    shared.save_checkpoint(path)
    same = replica(accumulate=2)
    same.load_checkpoint(path)
    fewer = WORLD.Split(LAST)
    other = replica(world=fewer, accumulate=2)
    other.load_checkpoint(path)
    train_both(other, alone, batches[:2], fewer)
    assert_close(other.weights(), alone.weights())
    for feeds in batches[:2]:
        assert same.step(share(feeds)) == shared.step(share(feeds))
    assert_same_bits(same.weights(), shared.weights())

    if WORLD.rank == 0:
        alone.save_checkpoint(path)
    more = replica(accumulate=2)
    more.load_checkpoint(path)
    train_both(more, alone, batches)
    assert_in_step(more, alone)
    with pytest.raises(benday.CheckpointError, match="cannot read"):
        more.load_checkpoint(folder / "absent")


@scenario
def rank_0_writes_the_files_and_sets_the_weights(folder):
    shared = replica()
    shared.set_weights({"first.bias": np.full(8, 1 + WORLD.rank, np.float32)})
    assert (shared.weights()["first.bias"] == 1).all()
    shared.save(folder / f"saved-{WORLD.rank}.onnx")
    shared.save_checkpoint(folder / f"saved-{WORLD.rank}.state")
    WORLD.barrier()
    assert sorted(x.name for x in folder.glob("saved-*")) == ["saved-0.onnx", "saved-0.state"]
    saved = onnx.load(folder / "saved-0.onnx").graph.initializer
    assert_same_bits({x.name: onnx.numpy_helper.to_array(x) for x in saved}, shared.weights())


@scenario
def ranks_on_one_machine_share_its_cpus(folder):
    neighbours = WORLD.allgather(os.uname().nodename).count(os.uname().nodename)
    assert replica(threads=None).threads == max(1, usable_cpus() // neighbours)
    assert replica(threads=3).threads == 3


def deep_perceptron():
    builder, random = benday.Builder(opset=17), np.random.default_rng(0)
    op, x = builder.op, builder.input("x", np.float32, ["rows", 6])
    x = op.MatMul(x, weight(builder, random, "first", 6, 256))
    tied = weight(builder, random, "tied", 256, 256)
    for matrix in [tied, *(weight(builder, random, f"w{n}", 256, 256) for n in range(4)), tied]:
        x = op.Tanh(op.MatMul(x, matrix))
    builder.output(op.MatMul(x, weight(builder, random, "last", 256, 3)), "logits")
    return builder.model


@scenario
def between_machines_sums_overlap_the_backward_pass(folder):
    """A bucket that left before its gradients were final would spoil the weights."""
    settings = {"optimizer": benday.SGD(0.01), "model": deep_perceptron(), "accumulate": 2}
    with (
        mock.patch("platform.node", lambda: f"host {WORLD.rank}"),
        mock.patch("benday.training.parallel.overlap._BUCKET_BYTES", 100_000),
    ):
        early, late, alone = replica(**settings), replica(**settings), trainer(**settings)
    early._parallel.overlap._seconds = {True: [1] * 5, False: [2] * 5}
    late._parallel.overlap._seconds = {True: [2] * 5, False: [1] * 5}
    for seed in range(3):
        train_both(early, alone, [batch(2000, seed)])
        late.step(share(batch(2000, seed)))
        with pytest.raises(benday.InputError, match="holds a label"):
            early.step({**batch(), "labels": np.full(12, 3 * LAST)})
    for session in (early, late, alone):
        session.fit(batch(2001), 2, 2000, progress=False)
        session.fit(batch(1), 2, progress=False)
    assert_in_step(early, alone)
    assert_same_bits(early.weights(), late.weights())
    assert [x._parallel.overlap._prefers_early() for x in (early, late)] == [True, False]
    assert max(len(set(finals)) for finals in early._parallel.overlap._known.values()) >= 5


def train_until(folder, leave):
    shared = replica()
    for step in range(1000):
        shared.step(share(batch(seed=step)))
        if LAST and step == 3:
            leave()
        shared.save_checkpoint(folder / "state")


def killed(folder):
    train_until(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


def raises(folder):
    train_until(folder, lambda: 1 / 0)


def exits(folder):
    train_until(folder, sys.exit)


if __name__ == "__main__":
    for name in sys.argv[2:] or SCENARIOS:
        globals()[name](Path(sys.argv[1]))
        WORLD.barrier()
        if WORLD.rank == 0:
            print("passed", name, flush=True)
