import json
import signal
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import benday
from training_models import assert_same_bits, batch, perceptron, trainer


def everything(dtype=np.float32, **settings):
    model = perceptron(dtype, dropout=0.3, batch_norm=True)
    return trainer(model=model, batch_norm="live", accumulate=2, clip_norm=1, **settings)


@pytest.mark.parametrize(("stop", "dtype"), [(0, "f4"), (2, "f4"), (3, "f4"), (3, "f2")])
def test_resuming_gives_the_same_bits(stop, dtype, tmp_path):
    first, second = everything(dtype, seed=5), everything(dtype, seed=6)
    for step in range(stop):
        first.optimizer.lr *= 0.9
        first.step(batch(seed=step, dtype=dtype))
    first.save_checkpoint(tmp_path / "state")
    second.step(batch(dtype=dtype))
    second.load_checkpoint(tmp_path / "state")
    assert second.steps == stop
    for feeds in (batch(seed=seed, dtype=dtype) for seed in range(3)):
        assert first.step(feeds) == second.step(feeds)
    assert_same_bits(first.weights(), second.weights())
    np.testing.assert_array_equal(first.run(None, feeds)[1], second.run(None, feeds)[1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    session, path = trainer(), tmp_path_factory.mktemp("checkpoint") / "state"
    session.step(batch())
    session.save_checkpoint(path)
    return path


def assert_refused(session, path, message):
    before = session.weights()
    with pytest.raises(benday.CheckpointError, match=message):
        session.load_checkpoint(path)
    assert_same_bits(session.weights(), before)
    assert session.steps == 0


def test_any_damaged_byte_is_noticed(saved, tmp_path):
    data, session, path = saved.read_bytes(), trainer(), tmp_path / "damaged"
    for position in range(0, len(data), 7):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        assert_refused(session, path, "damaged")
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_refused(session, path, r"second\.weight' is not what was saved")
    for length in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:length])
        assert_refused(session, path, "is damaged")


def test_other_files_are_refused(saved, tmp_path):
    session, path = trainer(), tmp_path / "other"
    assert_refused(session, path, "cannot read")
    assert_refused(session, tmp_path, "cannot read")
    safetensors.numpy.save_file(session.weights(), path)
    assert_refused(session, path, "no checkpoint")
    safetensors.numpy.save_file({}, path, {"benday.checkpoint": json.dumps({"version": 4})})
    assert_refused(session, path, "version 4")


def test_a_checkpoint_of_another_problem_is_refused(saved):
    assert_refused(trainer(benday.SGD()), saved, "trained with Adam")
    assert_refused(trainer(trainable=["first.*"]), saved, r"second\.weight")
    assert_refused(trainer(model=perceptron(np.float64)), saved, r"float32\[8, 6\].*first\.weight")


KILLED_WHILE_WRITING = """
import resource, signal, sys
from training_models import trainer
session = trainer()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
getattr(session, sys.argv[2])(sys.argv[1])
"""


@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
def test_a_kill_during_a_save_leaves_the_old_file(method, saved, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(saved.read_bytes())
    command = [sys.executable, "-B", "-c", KILLED_WHILE_WRITING, path, method]
    assert (
        subprocess.run(command, cwd=Path(__file__).parents[1] / "support", check=False).returncode
        == -signal.SIGXFSZ
    )
    assert path.read_bytes() == saved.read_bytes()


def test_an_unwritable_place_is_reported(tmp_path):
    with pytest.raises(benday.Error, match="cannot write"):
        trainer().save_checkpoint(tmp_path / "missing" / "state")


def sealed(version, arrays, facts):
    body = {"facts": facts, "checksums": {k: zlib.crc32(x.tobytes()) for k, x in arrays.items()}}
    seal = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    return {"version": version, "checksum": seal, **body}


COUNTS = {"steps": 3, "updates": 1, "phase": 1, "seed": 7, "ranks": 2, "optimizer": "SGD"}
SGD = {"lr": 0.25, "momentum": 0.5, "weight_decay": 0, "dampening": 0}
RUN = {"first_step": 0, "batches": 3, "streamed": 0, "stream_checksum": 0, "finished": False}
FACTS = {
    1: {**COUNTS, "changed": {"lr": 0.25}},
    2: {
        **COUNTS,
        "stateful_updates": 1,
        "settings": {**SGD, "nesterov": False, "maximize": False},
        "accumulate": 2,
        "clip_norm": None,
        "batch_norm": "frozen",
        "trainable": None,
        "restored": [],
        "tied": {},
        "frozen": {},
        "run": {**RUN, "settings": {"seed": 7}, "data": None, "epochs": None},
        "saved": False,
    },
    3: {
        **COUNTS,
        "stateful_updates": 1,
        "settings": {**SGD, "nesterov": False, "maximize": False, "groups": None},
        "accumulate": 2,
        "accumulate_by": "batches",
        "pending_weight": 1.0,
        "clip_norm": None,
        "loss_scale": None,
        "last_scale": 0,
        "stochastic_rounding": False,
        "batch_norm": "frozen",
        "trainable": None,
        "frozen_patterns": [],
        "adapters": None,
        "stop_gradient": [],
        "assigned": [],
        "untied": True,
        "frozen": {},
        "run": {**RUN, "settings": {"seed": 7}, "data": None, "epochs": None},
        "saved": False,
    },
}


@pytest.mark.parametrize("version", FACTS)
def test_the_format(version, tmp_path):
    """Files like these exist, so they must always load. Nothing here uses Benday's writer."""
    arrays = {
        "weights/w": np.float32([1, 2]),
        "optimizer/momentum_buffer/w": np.float32([4, 8]),
        "pending/0/w": np.float32([1, 1]),
        "pending/1/w": np.float32([2, 4]),
    }
    path, ir = tmp_path / "state", benday.Ir()
    record = json.dumps(sealed(version, arrays, FACTS[version]))
    safetensors.numpy.save_file(arrays, path, {"benday.checkpoint": record})
    x, w = ir.main.input("x", "float32", [2]), ir.main.variable("w", np.zeros(2, np.float32))
    ir.main.outputs = [(x * w).named("y")]
    session = benday.TrainingSession(ir, "y", benday.SGD(1, momentum=0.5), accumulate=2)
    session.load_checkpoint(path)
    assert session.step({"x": [1, 3]}) == 7

    session.save_checkpoint(path)
    # The mean gradient is [2, 4], and half of the old momentum is too.
    arrays = {"weights/w": np.float32([0, 0]), "optimizer/momentum_buffer/w": np.float32([4, 8])}
    counts = {"steps": 4, "updates": 2, "stateful_updates": 2, "phase": 0, "ranks": 1}
    counts["pending_weight"] = 0
    assert_same_bits(safetensors.numpy.load_file(path), arrays)
    facts = benday.checkpoint_facts(path)
    facts["run"] = {name: facts["run"][name] for name in FACTS[3]["run"]}
    assert facts == {**FACTS[3], **counts, "version": 3}


def test_state_of_any_type_is_saved_without_a_copy(tmp_path):
    def session(fill):
        ir = benday.Ir()
        for dtype, shape in [("?", 3), ("u1", ()), ("i2", 1), ("f2", 0), ("i8", (2, 1)), ("f8", 2)]:
            own = ir.main.variable(f"名 {dtype}", np.full(shape, fill, dtype))
            benday.ops.assign(own, benday.ops.identity(own))
            ir.main.outputs = [*ir.main.outputs, own]
        large = ir.main.variable("large", np.full(1 << 20, fill, np.float32))
        ir.main.outputs = [*ir.main.outputs, (large * 2).named("y")]
        return benday.TrainingSession(ir, "y", benday.Adam())

    first, second = session(1), session(0)
    first.step({})
    tracemalloc.start()
    first.save_checkpoint(tmp_path / "state")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    second.load_checkpoint(tmp_path / "state")
    assert_same_bits(dict(enumerate(second.run(None, {}))), dict(enumerate(first.run(None, {}))))
