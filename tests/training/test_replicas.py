import subprocess
import sys
from pathlib import Path

import pytest

from sampling import sampled
from training_models import assert_close, batch, mpiexec, trainer

SCRIPT = Path(__file__).parents[1] / "support" / "ranks.py"


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.whole)])
@pytest.mark.parametrize("name", ["ranks.py", "sharded_ranks.py"])
def test_the_scenarios_pass(name, ranks, tmp_path):
    script = SCRIPT.with_name(name)
    job = mpiexec(ranks, script, tmp_path)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("passed") == script.read_text().count("\n@scenario")


@pytest.mark.parametrize(
    ("ending", "message"),
    sampled(
        [
            ("killed", "BAD TERMINATION"),
            ("raises", "ZeroDivisionError"),
            ("exits", "rank 1 has ended"),
        ],
        3,
    ),
)
def test_a_lost_rank_ends_the_job_and_the_checkpoint_is_whole(ending, message, tmp_path):
    job = mpiexec(2, SCRIPT, tmp_path, ending)
    assert job.returncode != 0
    assert message in job.stdout + job.stderr
    resumed, alone = trainer(), trainer()
    resumed.load_checkpoint(tmp_path / "state")
    assert resumed.steps in (3, 4)
    for step in range(resumed.steps):
        alone.step(batch(seed=step))
    assert_close(resumed.weights(), alone.weights())


WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
from training_models import batch, trainer
print(len(trainer().fit(batch(), progress=False)))
trainer(replicas=object())
"""


def test_without_mpi4py_only_replicas_are_missing():
    command = [sys.executable, "-c", WITHOUT_MPI]
    job = subprocess.run(command, cwd=SCRIPT.parent, capture_output=True, text=True)
    assert job.stdout == "1\n"
    assert "UnsupportedError" in job.stderr
    assert "pip install 'benday[mpi]'" in job.stderr
