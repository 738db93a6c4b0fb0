"""Whatever ends one rank of `benday train` ends the job, and is reported."""

import numpy as np
import pytest

from commands import save_network
from sampling import sampled
from training_models import mpiexec

TRAIN = "train net.onnx --data data.npz --loss cross-entropy --threads 1 -o tuned.onnx"
SCRIPT = """
import os, pkgutil, signal, sys

def replace(owner, name, function):
    setattr(pkgutil.resolve_name(owner), name, function)

def fail(owner, name, kind=RuntimeError):
    def failing(*arguments, **keywords):
        raise kind("out of luck")
    replace(owner, name, failing)

if os.environ["PMI_RANK"] == "{rank}":
    {fault}
from benday.tools.cli import main
main()
"""
CHECKPOINTS = "'benday.tools.checkpointing:Checkpoints'"
FAULTS = {
    "importing the command": (1, "sys.modules['typer'] = None", "import of typer"),
    "importing MPI": (1, "sys.modules['mpi4py'] = None", "needs mpi4py"),
    "parsing": (1, "sys.argv.append('--absent')", "No such option"),
    "importing the session": (1, "sys.modules['benday.training'] = None", "benday.training"),
    "checking the files": (0, "fail('benday.tools.train', 'protect_unfinished')", "out of luck"),
    "reading": (1, "fail('benday.tools.train', 'read_task', EOFError)", "out of luck"),
    "exiting": (0, "fail('benday.tools.train', 'read_task', SystemExit)", "out of luck"),
    "in a step": (1, "fail('benday:Program', 'run', MemoryError)", "out of luck"),
    "between steps": (1, f"fail({CHECKPOINTS}, 'after_step')", "out of luck"),
    "saving": (0, "fail('benday:TrainingSession', 'save')", "out of luck"),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPIEXEC_TIMEOUT", "120")
    save_network("net.onnx")
    x = np.random.default_rng(1).standard_normal((40, 8), np.float32)
    np.savez("data.npz", x=x, labels=x[:, :3].argmax(1))


def launch(rank, fault):
    return mpiexec(2, "-c", SCRIPT.format(rank=rank, fault=fault), *TRAIN.split())


@pytest.mark.parametrize("moment", sampled(FAULTS, 3))
def test_a_failure_on_one_rank_ends_the_job(moment):
    rank, fault, text = FAULTS[moment]
    job = launch(rank, fault)
    assert job.returncode != 0
    assert "timed out" not in (job.stdout + job.stderr).lower()
    assert text in job.stderr


def test_ranks_that_stop_together_do_not_abort():
    job = launch(1, f"replace({CHECKPOINTS}, '_signal', property(lambda _: 15, lambda *_: None))")
    assert job.returncode == 128 + 15
    assert "Stopped after step 1" in job.stderr
    assert "abort" not in job.stderr.lower()
