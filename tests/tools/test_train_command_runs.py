"""`benday train` through kills, resumes, changed flags, copied folders and launchers."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from commands import benday_command, save_network
from sampling import sampled
from training_models import mpiexec

BASE = "train net.onnx --data data.npz --loss cross-entropy --threads 1 -o tuned.onnx"
CHECKPOINT = "tuned.checkpoint.safetensors"
X = np.random.default_rng(1).standard_normal((40, 8), np.float32)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    save_network("net.onnx")
    np.savez("data.npz", x=X, labels=LABELS)
    np.savez("other.npz", x=X[::-1], labels=LABELS[::-1])


def train(flags=""):
    return benday_command(*f"{BASE} {flags}".split())


def killed(flags, moment, number=signal.SIGKILL):
    """The signal comes before a program runs or a file is replaced, at the n-th such moment."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    moments, status = itertools.count(), 99

    def watched(function):
        def call(*arguments, **keywords):
            if next(moments) == moment:
                os.kill(os.getpid(), number)
            return function(*arguments, **keywords)

        return call

    try:
        benday.Program.run, os.replace = watched(benday.Program.run), watched(os.replace)
        status = train(flags).status
    finally:
        os._exit(status)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


CHANGES = [
    "--data other.npz",
    "--batch-size 7",
    "--validation 0.5",
    "--validation other.npz",
    "--seed 99",
    "--optimizer lamb",
    "--trainable first",
]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", sampled(range(6), 3))
def test_any_history_ends_with_the_bits_of_an_unbroken_run(seed, tmp_path):
    choose = random.Random(seed)
    options = [
        "--epochs 3",
        "--validation 0.25",
        f"--seed {choose.randrange(9)}",
        f"--batch-size {choose.choice([4, 8])}",
        f"--lr {choose.choice([1e-6, 0.05])}",
        f"--accumulate {choose.choice([1, 3, 32])}",
        choose.choice(["--optimizer sgd --momentum 0.9", "--optimizer adamw --clip-norm 0.1"]),
    ]
    whole = " ".join(options)
    assert train(f"{whole} -o {tmp_path / 'unbroken.onnx'}").status == 0
    expected = (tmp_path / "unbroken.onnx").read_bytes()

    for turn in range(12):
        begun, before = os.path.exists(CHECKPOINT), contents()
        some = " ".join(option for option in options if choose.random() < 0.5)
        flags = f"{some} --resume" if begun else whole
        action = choose.choice(["kill", "kill", "kill", "change", "again", "copy"])
        if action == "copy":
            copy = shutil.copytree(Path(), tmp_path / str(turn), copy_function=shutil.copy)
            os.chdir(copy)
        elif action == "change" and begun:
            assert train(f"{flags} {choose.choice(CHANGES)}").status == 1
            assert contents() == before
        elif action == "again" and begun:
            status = train(whole).status
            assert contents() == before if status else contents()["tuned.onnx"] == expected
            assert status or before["tuned.onnx"] == expected
        else:
            number = choose.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            every = f"--checkpoint-every {choose.choice([0, 0, 60])}"
            status = killed(f"{flags} {every}", choose.randrange(24), number)
            assert status in (0, -number, 128 + number)
    assert train("--resume" if os.path.exists(CHECKPOINT) else whole).status == 0
    assert contents()["tuned.onnx"] == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_checkpoint_says_whether_its_run_finished():
    assert train().status == 0
    os.rename("tuned.onnx", "best.onnx")
    assert train().status == 0
    assert killed("--epochs 9", 5) == -signal.SIGKILL
    os.utime("tuned.onnx")
    assert "has not finished" in train().err
    assert train("--resume --json").json["steps"] == 18


def test_a_failed_save_keeps_the_work(monkeypatch):
    def fail(session, path):
        raise benday.InputError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(benday.TrainingSession, "save", fail)
        assert train("--epochs 2").status == 1
    assert "has not finished" in train().err
    outcome = train("--resume --json").json
    assert (outcome["steps"], outcome["history"], os.path.exists("tuned.onnx")) == (4, [], True)


def test_given_settings_replace_the_checkpoints():
    train("--lr 1e-6")
    assert "would change nothing" in train("--resume --lr 0.5").err
    train("--resume --epochs 2")
    assert benday.checkpoint_facts(CHECKPOINT)["settings"]["lr"] == 1e-6
    train("--resume --epochs 3 --lr 0.5")
    assert benday.checkpoint_facts(CHECKPOINT)["settings"]["lr"] == 0.5


def test_a_new_run_starts_from_a_checkpoint():
    first = train("--lr 0.05 --epochs 5 --json").json["history"]
    assert "--start-from" in train("--resume --data other.npz").err
    second = train(f"--start-from {CHECKPOINT} --data other.npz --json").json
    assert (second["steps"], second["history"][0]["loss"] < first[-1]["loss"]) == (12, True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rate", ["", "--lr 0.1 --schedule cosine"])
def test_a_new_run_on_the_same_data_resumes_by_the_same_command(rate):
    train("--epochs 2 --checkpoint first.safetensors")
    flags = f"--start-from first.safetensors --epochs 3 {rate}"
    train(f"{flags} -o unbroken.onnx")
    assert killed(flags, 2, signal.SIGTERM) == 128 + signal.SIGTERM
    assert train(f"{flags} --resume --json").json["steps"] == 10
    assert contents()["tuned.onnx"] == contents()["unbroken.onnx"]


def test_an_accumulation_longer_than_the_run_still_trains():
    train("--accumulate 32")
    assert contents()["tuned.onnx"] != contents()["net.onnx"]


def test_with_a_target_other_arrays_are_ignored():
    train()
    expected = contents()["tuned.onnx"]
    np.savez("data.npz", x=X, labels=LABELS, names=["a", "b"], notes=np.array([{}, None]))
    assert train("--target labels --seed 0 -o second.onnx").status == 0
    assert contents()["second.onnx"] == expected


@pytest.mark.parametrize("option", ["--output", "--checkpoint"])
def test_the_models_external_data_is_not_overwritten(option):
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="weights")
    before, outcome = contents(), train(f"{option} weights")
    assert (outcome.status, contents()) == (1, before)
    assert "would be overwritten" in outcome.err


def test_a_long_name_and_a_text_format_work():
    name = "n" * 240 + ".json"
    assert train(f"-o {name}").status == 0
    assert train(f"-o {name} --resume --epochs 2 --json").json["steps"] == 4
    assert len(onnx.load(name).graph.initializer) == 2


def test_training_does_not_depend_on_its_progress_being_read():
    command = [sys.executable, "-m", "benday", *BASE.split(), "--epochs", "3"]
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run(command, stdout=writer, stderr=writer, check=True)
    os.close(writer)
    facts = benday.checkpoint_facts(CHECKPOINT)
    assert (facts["steps"], facts["saved"], os.path.exists("tuned.onnx")) == (6, True, True)


def launched(variables, prelude=""):
    script = f"import sys; {prelude}\nfrom benday.tools.cli import main; main(sys.argv[1:])"
    environment = os.environ | dict(pair.split("=") for pair in variables.split())
    command = [sys.executable, "-c", script, *BASE.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "variables",
    sampled(
        [
            "SLURM_PROCID=1 SLURM_NTASKS=4",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4",
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4",
        ],
        3,
    ),
)
def test_a_task_that_mpi_has_not_joined_to_the_others_is_refused(variables):
    before, job = contents(), launched(variables)
    assert (job.returncode != 0, contents()) == (True, before)
    assert "started 4 tasks" in job.stderr


@pytest.mark.parametrize(
    "variables",
    sampled(
        [
            "PMI_RANK=0 PMI_SIZE=1",
            "PMIX_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
            "SLURM_PROCID=0 SLURM_NTASKS=4",
        ],
        3,
    ),
    ids=["mpiexec", "srun", "batch script"],
)
def test_one_task_needs_no_mpi4py(variables):
    job = launched(variables, "sys.modules['mpi4py'] = None")
    assert job.stdout == "Saved tuned.onnx after 2 steps\n", job.stderr


def test_ranks_that_mpiexec_reaches_by_a_port_train_together():
    job = mpiexec(2, "-m", "benday", *BASE.split(), options=["-pmi-port"])
    assert job.stdout == "Saved tuned.onnx after 2 steps\n", job.stderr
    assert benday.checkpoint_facts(CHECKPOINT)["ranks"] == 2


def test_a_closed_standard_error():
    def run(flags):
        line = f'"$0" -m benday {BASE} {flags} 2>&-'
        return subprocess.run(["sh", "-c", line, sys.executable], stdout=subprocess.PIPE, text=True)

    assert run("").stdout == "Saved tuned.onnx after 2 steps\n"
    assert json.loads(run("--resume --seed 1 --json").stdout)["error"]["type"] == "InputError"
