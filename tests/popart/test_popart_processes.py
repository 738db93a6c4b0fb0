"""Replicas in several processes."""

from pathlib import Path

import pytest
from popart_runs import constructed, options_with

import popart
from training_models import mpiexec

SCRIPT = Path(__file__).with_name("popart_ranks.py")
WHOLE = pytest.mark.whole


@pytest.mark.parametrize(
    ("ranks", "local"), [(2, 2), pytest.param(2, 1, marks=WHOLE), pytest.param(4, 1, marks=WHOLE)]
)
def test_the_scenarios_pass(ranks, local, tmp_path):
    job = mpiexec(ranks, SCRIPT, str(local), tmp_path)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("passed") == SCRIPT.read_text().count("\n@scenario")


def test_other_processes_need_a_launcher():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3])
    spread = {"enableDistributedReplicatedGraphs": True, "replicas": 2}
    assert options_with(**spread, globalReplicationFactor=6).getGlobalReplicationFactor() == 6
    assert constructed(builder, [x], **spread, globalReplicationFactor=2).replicationFactor == 2
    with pytest.raises(popart.popart_exception, match="mpiexec -n 3"):
        constructed(builder, [x], **spread, globalReplicationFactor=6)
    with pytest.raises(popart.popart_exception, match="globalReplicaOffset"):
        constructed(builder, [x], **spread, globalReplicaOffset=2)
