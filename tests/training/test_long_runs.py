"""Callbacks, logs, early stopping, and runs that are kept in a folder."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benday
from benday.training.fitting import run_folders
from token_models import as_rows, timeless
from training_models import assert_same_bits, batch, mpiexec, perceptron, trainer

SUPPORT = Path(__file__).parents[1] / "support"
DATA = batch(20)
# Half of these labels are wrong, so their loss falls at first and then rises.
HELD_OUT = batch(30, 1)
HELD_OUT["labels"][:15] = np.roll(HELD_OUT["labels"][:15], 1)
RUN = {"epochs": 30, "batch_size": 8, "validation": HELD_OUT, "patience": 2}


def fit(session, data=DATA, **arguments):
    return session.fit(data, **arguments, progress=False)


def eager(**settings):
    return trainer(benday.Adam(0.05), **settings)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stop_at(number):
    return lambda step: step.step >= number and step.stop()


def fail_at(number):
    return lambda step: 1 / (step.step - number)


def test_callbacks_and_the_log_see_each_step(tmp_path):
    session, twin = (trainer(benday.SGD(benday.Linear(0.6, 6))) for _ in range(2))
    batches, steps, name = [batch(4, seed) for seed in range(3)], [], 'größe, "x"'
    arguments = {"validation": HELD_OUT, "metrics": {name: "f1"}, "log": tmp_path / "new/log.csv"}
    history = fit(session, batches, epochs=2, callbacks=[steps.append], **arguments)
    expected = [(n + 1, n // 3 + 1, twin.step(batches[n % 3]), 0.6 - n / 10) for n in range(6)]
    np.testing.assert_allclose([(x.step, x.epoch, x.loss, x.rate) for x in steps], expected)
    rows = read(arguments["log"])
    assert list(rows[0]) == [
        "step",
        "epoch",
        "loss",
        "rate",
        "validation_loss",
        f"validation_{name}",
    ]
    np.testing.assert_allclose([[*map(float, [*x.values()][:4])] for x in rows], expected)
    first, second = (str(record["validation_loss"]) for record in history)
    assert [row["validation_loss"] for row in rows] == ["", "", first, "", "", second]


def test_a_log_goes_on_with_its_session_and_replaces_no_other_file(tmp_path):
    session, log = trainer(), tmp_path / "log.csv"
    fit(session, log=log)
    fit(session, validation=0.2, log=log)
    assert [(x["step"], bool(x["validation_loss"])) for x in read(log)] == [("1", 0), ("2", 1)]
    fit(trainer(), log=log)
    assert [list(x) for x in read(log)] == [["step", "epoch", "loss", "rate"]]
    log.write_text("text,label\n")
    with pytest.raises(benday.InputError, match="is no log of fit"):
        fit(session, log=log)
    assert (log.read_text(), session.steps) == ("text,label\n", 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": perceptron(batch_norm=True), "batch_norm": "live"},
        {"model": perceptron(np.float16), "accumulate": 2},
    ],
    ids=["statistics", "half"],
)
def test_patience_ends_with_the_best_epochs_model(settings, tmp_path):
    dtype = np.float16 if "accumulate" in settings else np.float32
    data, held_out = ({**each, "x": each["x"].astype(dtype)} for each in (DATA, HELD_OUT))
    session, shorter = eager(**settings), eager(**settings)
    losses = [x["validation_loss"] for x in fit(session, data, **{**RUN, "validation": held_out})]
    best = int(np.argmin(losses)) + 1
    assert 1 < best == len(losses) - 2 < 28
    assert session.evaluate(held_out, 8)["loss"] == min(losses)
    fit(shorter, data, epochs=best, batch_size=8)
    session.save(tmp_path / "a.onnx"), shorter.save(tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    session, log = eager(), tmp_path_factory.mktemp("whole") / "log.csv"
    return timeless(fit(session, **RUN, log=log)), session.weights(), log.read_bytes()


def assert_ends_as(whole, session, folder, **arguments):
    history = fit(session, **{**RUN, **arguments}, checkpoint=folder, log=folder / "log.csv")
    assert (timeless(history), (folder / "log.csv").read_bytes()) == (whole[0], whole[2])
    assert_same_bits(session.weights(), whole[1])
    return history


def test_a_finished_run_is_left_as_it_is(whole, tmp_path):
    def files():
        return {x.name: (x.stat().st_mtime_ns, x.read_bytes()) for x in tmp_path.iterdir()}

    first, before = assert_ends_as(whole, eager(), tmp_path), files()
    assert assert_ends_as(whole, eager(), tmp_path, callbacks=pytest.fail) == first
    assert files() == before
    assert sorted(before) == ["checkpoint.safetensors", "log.csv"]


def test_more_epochs_go_on_from_the_last_weights_not_the_best(whole, tmp_path):
    fit(
        eager(),
        **{**RUN, "epochs": len(whole[0]) - 1},
        checkpoint=tmp_path,
        log=tmp_path / "log.csv",
    )
    assert_ends_as(whole, eager(), tmp_path)


@pytest.mark.parametrize("interval", [0, 60])
@pytest.mark.parametrize("same_session", [False, True])
def test_a_failed_run_goes_on(interval, same_session, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folders, "_INTERVAL_SECONDS", interval)
    monkeypatch.setattr(run_folders, "_LARGEST_SHARE_OF_TIME", np.inf)
    session, steps = eager(), []
    with pytest.raises(ZeroDivisionError):
        fit(session, **RUN, callbacks=fail_at(6), checkpoint=tmp_path, log=tmp_path / "log.csv")
    with open(tmp_path / "log.csv", "a") as log:
        log.write("1")
    assert_ends_as(whole, session if same_session else eager(), tmp_path, callbacks=steps.append)
    assert steps[0].step == (7 if same_session else 4 if interval else 6)


@pytest.mark.parametrize("back", [0, 1, 3])
def test_a_stopped_run_stays_so_until_its_callback_lets_it_go_on(back, whole, tmp_path):
    last = 3 * (len(whole[0]) - 1) - back
    arguments = {**RUN, "checkpoint": tmp_path, "log": tmp_path / "log.csv"}
    first, second = eager(), eager()
    history = fit(first, **arguments, callbacks=[stop_at(last)])
    assert (first.steps, len(history)) == (last, -(-last // 3))
    assert first.evaluate(HELD_OUT, 8)["loss"] == min(x["validation_loss"] for x in history)
    assert (fit(second, **arguments, callbacks=[stop_at(last)]), second.steps) == (history, last)
    assert_same_bits(second.weights(), first.weights())
    assert_ends_as(whole, eager(), tmp_path)


def test_patience_and_the_log_travel_in_any_checkpoint(whole, tmp_path):
    session, log, last = eager(), tmp_path / "log.csv", 3 * (len(whole[0]) - 1)

    def save():
        if session.steps == last:
            session.save_checkpoint(tmp_path / "state")

    fit(session, **RUN, on_step=save, log=log)
    resumed = eager()
    resumed.load_checkpoint(tmp_path / "state")
    history = fit(resumed, validation=HELD_OUT, resume=True, log=log)
    assert (timeless(history), log.read_bytes()) == (whole[0][-1:], whole[2])
    assert_same_bits(resumed.weights(), whole[1])


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (trainer, {}, "lr was 0.05, but now is 0.01"),
        (lambda: eager(accumulate=2), {}, "accumulate was 1, but now is 2"),
        (lambda: eager(seed=1), {}, "seed was 0"),
        (eager, {"data": batch(20, 2)}, "the array 'x' was"),
        (eager, {"batch_size": 4}, "batch_size was 8"),
    ],
)
def test_a_changed_script_is_refused_and_nothing_changes(make, arguments, cause, tmp_path):
    fit(eager(), batch_size=8, checkpoint=tmp_path)
    session, before = make(), (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(benday.InputError, match=cause) as caught:
        fit(session, **arguments, checkpoint=tmp_path)
    assert "another folder" in caught.value.hint
    assert (session.steps, (tmp_path / "checkpoint.safetensors").read_bytes()) == (0, before)


def test_a_folder_undoes_no_later_training(tmp_path):
    session = trainer()
    fit(session, checkpoint=tmp_path)
    session.step(DATA)
    with pytest.raises(benday.InputError, match="ends at step 1, and the session has taken 2"):
        fit(session, checkpoint=tmp_path)


class Noisy:
    def __init__(self, seed, noise):
        self.rows, self.noise = as_rows(batch(20, seed)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = self.noise * np.random.default_rng().standard_normal(6, np.float32)
        return self.rows[index]["x"] + noise, self.rows[index]["labels"]


def test_other_rows_are_refused_but_random_augmentation_is_not(tmp_path):
    fit(trainer(), Noisy(0, 0), checkpoint=tmp_path / "plain")
    with pytest.raises(benday.InputError, match="rows are not those that it had"):
        fit(trainer(), Noisy(1, 0), checkpoint=tmp_path / "plain")
    fit(trainer(), Noisy(0, 0.1), checkpoint=tmp_path / "noisy")
    assert len(fit(trainer(), Noisy(0, 0.1), epochs=2, checkpoint=tmp_path / "noisy")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patience": 2}, "needs a validation loss"),
        ({"patience": -1, "validation": 0.2}, "patience cannot be -1"),
        ({"callbacks": [3]}, "callbacks cannot be"),
        ({"metrics": ["recal"], "validation": 0.2}, "no metric 'recal'"),
        ({"checkpoint": __file__}, "cannot make the folder"),
        ({"checkpoint": True}, "a bool is no path"),
        ({"log": SUPPORT}, "it is a folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(arguments, message):
    session = trainer()
    with pytest.raises(benday.InputError, match=message):
        fit(session, **arguments)
    assert session.steps == 0


@pytest.mark.parametrize("runs", [2, pytest.param(40, marks=pytest.mark.whole)])
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(runs, tmp_path):
    command = [sys.executable, SUPPORT / "killed_runs.py", tmp_path, str(runs)]
    job = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.whole)])
def test_replicas(ranks, tmp_path):
    job = mpiexec(ranks, SUPPORT / "fitting_ranks.py", tmp_path)
    assert job.returncode == 0, job.stdout + job.stderr
