import contextlib
import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import benday
from commands import benday_command, save_model, save_network
from sampling import sampled
from training_models import mpiexec

TRAIN = shlex.split("train net.onnx --data data.npz --loss cross-entropy --lr 0.03 --threads 1 -o")

X = np.random.default_rng(1).standard_normal((201, 8), np.float32)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_network("net.onnx")
    np.savez("data.npz", x=X, labels=LABELS)


def weights(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def test_the_saved_model_has_learned():
    outcome = benday_command(*TRAIN, "tuned.onnx", "--epochs", 12, "--validation", 0.2, "--json")
    history = outcome.json["history"]
    assert (outcome.json["steps"], len(history)) == (12 * 6, 12)
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] / 2
    (logits,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": X})
    assert np.mean(logits.argmax(1) == LABELS) > 0.9


def test_a_tensor_can_be_the_loss():
    text = "g (float[n, 8] x) => (float[n, 8] cost) { cost = Mul(x, w) }"
    save_model("line.onnx", text, {"w": np.zeros(8, np.float32)})
    np.savez("data.npz", x=X)
    arguments = "--loss cost --optimizer SGD --lr 0.5 --batch-size 201 --validation data.npz"
    outcome = benday_command(*f"train line.onnx --data data.npz -o tuned.onnx {arguments}".split())
    assert "validation_loss" in outcome.err
    np.testing.assert_allclose(weights("tuned.onnx")["w"], -0.5 * X.sum(0), atol=1e-4)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("--loss crossentropie", "use one of cross-entropy"),
        ("--prediction scores", "'scores'"),
        ("--momentum 0.9", "AdamW has no momentum"),
        ("--validation 0.0001", "cannot hold out"),
        ("--validation nan", "cannot hold out"),
        ("--validation absent.npz", "absent.npz"),
        ("--data two.npz", "--target"),
        ("--data one.npy", "numpy.savez"),
        ("--resume", "tuned.checkpoint.safetensors"),
        ("--checkpoint net.onnx", "would be overwritten"),
        ("--output absent/tuned.onnx", "cannot write"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(extra, cause):
    np.savez("two.npz", x=X, labels=LABELS, ages=LABELS)
    np.save("one.npy", X)
    before = set(os.listdir())
    outcome = benday_command(*TRAIN, "tuned.onnx", *extra.split())
    assert (outcome.status, set(os.listdir())) == (1, before)
    assert cause in outcome.err


@contextlib.contextmanager
def endless_training(*extra):
    command = [sys.executable, "-m", "benday", *TRAIN, "tuned.onnx", "--epochs", "1000000", *extra]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize("stop", sampled([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], 3))
def test_a_stopped_run_resumes_to_the_same_bits(stop):
    with endless_training() as job:
        assert job.stderr.readline().startswith("epoch 1,")
        job.send_signal(stop)
        log = job.stderr.read()
        assert job.wait() == 128 + stop
    assert "--resume" in log
    assert "Traceback" not in log

    assert "has not finished" in benday_command(*TRAIN, "tuned.onnx").err
    epochs = log.count("epoch") + 4
    resumed = benday_command(*TRAIN, "tuned.onnx", "--epochs", epochs, "--resume", "--json")
    assert len(resumed.json["history"]) <= 3
    benday_command(*TRAIN, "unbroken.onnx", "--epochs", epochs)
    np.testing.assert_equal(weights("tuned.onnx"), weights("unbroken.onnx"))
    assert benday_command(*TRAIN, "tuned.onnx").status == 0


def test_a_killed_run_leaves_a_periodic_checkpoint():
    with endless_training("--checkpoint-every", "0") as job:
        assert job.stderr.readline().startswith("epoch 1,")
    steps = benday.checkpoint_facts("tuned.checkpoint.safetensors")["steps"]
    epochs = steps // 7 + 1
    resumed = benday_command(*TRAIN, "tuned.onnx", "--epochs", epochs, "--resume", "--json")
    assert (steps >= 7, resumed.json["steps"], len(resumed.json["history"])) == (
        True,
        7 * epochs,
        1,
    )


def launch(*arguments):
    return mpiexec(2, "-m", "benday", *TRAIN, *arguments)


@pytest.mark.parametrize("more", [[], ["--shard-optimizer"]])
def test_two_ranks_share_the_batches(more):
    job = launch("shared.onnx", "--epochs", "2", *more)
    assert (job.returncode, job.stdout) == (0, "Saved shared.onnx after 14 steps\n")
    benday_command(*TRAIN, "alone.onnx", "--epochs", 2)
    for name, expected in weights("alone.onnx").items():
        np.testing.assert_allclose(weights("shared.onnx")[name], expected, atol=1e-5)


def test_an_error_on_one_rank_ends_the_job():
    job = launch("absent/shared.onnx")
    assert job.returncode != 0
    assert "cannot write" in job.stderr
