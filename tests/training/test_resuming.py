"""A checkpoint records its run. Resuming goes on with that run, or says what differs."""

import contextlib
import pickle

import numpy as np
import pytest
from onnx import numpy_helper

import benday
from training_models import assert_same_bits, batch, perceptron, trainer

DATA = batch(30)
RUN = {"epochs": 3, "batch_size": 4, "validation": 0.25, "shuffle": False}


def fit(session, data=DATA, **arguments):
    return session.fit(data, **arguments, progress=False)


def interrupt(session, path, step, data=DATA, **arguments):
    def stop():
        if session.steps == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(session, data, **arguments, on_step=stop)
    session.save_checkpoint(path)


def loaded(path, **settings):
    session = trainer(**settings)
    session.load_checkpoint(path)
    return session


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "state"
    interrupt(trainer(benday.Adam(1e-3), seed=7, accumulate=4, clip_norm=0.1), path, 9, **RUN)
    return path


def test_what_is_left_out_is_the_runs(stopped):
    whole, resumed = (
        trainer(benday.Adam(1e-3), seed=7, accumulate=4, clip_norm=0.1),
        loaded(stopped),
    )
    expected, found = fit(whole, **RUN), fit(resumed, resume=True)
    assert_same_bits(resumed.weights(), whole.weights())
    assert [x["validation_loss"] for x in found] == [x["validation_loss"] for x in expected[1:]]


@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        ({"data": batch(30, seed=1)}, "the array 'x' was float32.30, 6. of CRC-32"),
        ({"data": batch(40)}, "but now is float32.40, 6."),
        ({"data": {**DATA, "labels": DATA["labels"][::-1]}}, "the array 'labels'"),
        ({"data": [DATA], "validation": DATA}, "but now is absent"),
        ({"batch_size": 8}, "batch_size was 4, but now is 8"),
        ({"validation": 0.5}, "validation was 0.25, but now is 0.5"),
        ({"validation": DATA}, "validation was 0.25, but now is None"),
        ({"shuffle": True}, "shuffle was False"),
        ({"epochs": 1}, "has trained on 9 batches, but 1 epoch.s. have only 6"),
    ],
)
def test_another_run_is_refused_and_the_session_is_as_before(arguments, difference, stopped):
    session, twin = loaded(stopped), loaded(stopped)
    with pytest.raises(benday.InputError, match=difference) as caught:
        fit(session, **arguments, resume=True)
    assert "start a new run from these weights" in caught.value.hint
    fit(session, resume=True), fit(twin, resume=True)
    assert_same_bits(session.weights(), twin.weights())


@pytest.mark.parametrize(
    "settings",
    [{"loss": benday.CrossEntropy("logits", "labels", label_smoothing=0.1)}, {"dropout": False}],
)
def test_another_loss_may_start_a_run_but_resume_none(settings, stopped):
    session = loaded(stopped, **settings)
    with pytest.raises(benday.InputError, match=f"{next(iter(settings))} was"):
        fit(session, resume=True)
    assert len(fit(session, batch(8, 1))) == 1
    assert session.steps == 10


def test_steps_of_ones_own_are_no_run():
    session = trainer()
    session.step(DATA)
    with pytest.raises(benday.InputError, match="not taken by fit"):
        fit(session, resume=True)


def test_the_settings_are_the_checkpoints_unless_others_are_given(tmp_path):
    optimizer, path = benday.Adam(1e-6), tmp_path / "state"
    session = trainer(optimizer)
    session.save_checkpoint(path)
    optimizer.lr, optimizer.amsgrad = 1, True
    session.step(DATA)
    session.load_checkpoint(path)
    assert session.optimizer is optimizer
    assert optimizer == benday.Adam(1e-6)

    session.load_checkpoint(path, lr=0.5, amsgrad=True, clip_norm=0.1, accumulate=2)
    fresh = trainer(benday.Adam(0.5, amsgrad=True), clip_norm=0.1, accumulate=2)
    assert [session.step(batch(5)) for _ in range(5)] == [fresh.step(batch(5)) for _ in range(5)]
    with pytest.raises(benday.InputError, match="no setting 'rate'"):
        session.load_checkpoint(path, rate=1)
    assert session.steps == 5


def test_other_frozen_weights_are_refused(tmp_path):
    trainer(trainable=["second.*"]).save_checkpoint(tmp_path / "state")
    model = perceptron()
    bias = next(x for x in model.graph.initializer if x.name == "first.bias")
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
    with pytest.raises(benday.CheckpointError, match=r"frozen weight 'first\.bias'"):
        loaded(tmp_path / "state", model=model, trainable=["second.*"])


def test_calls_in_a_row_are_one_run(tmp_path):
    whole, pieces = trainer(), trainer()
    fit(whole, epochs=3, batch_size=8)
    fit(pieces, batch_size=8)
    interrupt(pickle.loads(pickle.dumps(pieces)), tmp_path / "state", 6, batch_size=8)
    resumed = loaded(tmp_path / "state")
    fit(resumed, epochs=3, resume=True)
    assert_same_bits(resumed.weights(), whole.weights())


def test_a_run_that_began_after_other_steps_resumes(tmp_path):
    whole, broken = trainer(), trainer()
    fit(whole, batch(9, 3)), fit(broken, batch(9, 3))
    fit(whole, epochs=2, batch_size=8)
    interrupt(broken, tmp_path / "state", 3, epochs=2, batch_size=8)
    resumed = loaded(tmp_path / "state")
    fit(resumed, resume=True)
    assert_same_bits(resumed.weights(), whole.weights())


class Loader:
    def __init__(self, seeds):
        self.seeds = seeds

    def __iter__(self):
        return (batch(4, seed) for seed in self.seeds)


@pytest.mark.parametrize("step", [2, 3, 5])
def test_a_loader_resumes_and_another_is_refused(step, tmp_path):
    whole, path = trainer(), tmp_path / "state"
    fit(whole, Loader([0, 1, 2]), epochs=2)
    interrupt(trainer(), path, step, Loader([0, 1, 2]), epochs=2)
    resumed = loaded(path)
    for other in [0, 9, 2], [0], *[[0, 1, 2, 3]] * (step > 3):
        with pytest.raises(benday.InputError, match="cannot resume"):
            fit(resumed, Loader(other), resume=True)
    fit(resumed, Loader([0, 1, 2]), resume=True)
    assert_same_bits(resumed.weights(), whole.weights())


def test_a_loader_that_differs_each_time_resumes(tmp_path):
    loader = Loader([np.random.default_rng(0)] * 3)
    interrupt(trainer(), tmp_path / "state", 2, loader, epochs=2)
    resumed = loaded(tmp_path / "state")
    fit(resumed, loader, resume=True)
    assert resumed.steps == 6


def test_ctrl_c_as_a_step_returns_repeats_no_batch(monkeypatch):
    whole, broken, run = trainer(), trainer(), benday.Program.run
    fit(whole, batch_size=8)

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(benday.Program, "run", interrupted)
        fit(broken, batch_size=8)
    assert broken.steps == 1
    fit(broken, resume=True)
    assert_same_bits(broken.weights(), whole.weights())


def test_a_seed_may_be_a_large_numpy_integer(tmp_path):
    trainer(seed=np.int64(2**62 + 1)).save_checkpoint(tmp_path / "state")
    assert benday.checkpoint_facts(tmp_path / "state")["seed"] == 2**62 + 1
