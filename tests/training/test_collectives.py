import pytest

import benday
import collective_ranks
from benday.training.parallel.replicas import Replicas
from training_models import mpiexec


def test_collectives_within_one_process():
    collective_ranks.main()


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.whole)])
def test_collectives_across_processes(ranks):
    job = mpiexec(ranks, collective_ranks.__file__)
    assert job.stdout.count(f"passed on {ranks}") == ranks, job.stdout + job.stderr


def test_misfits_are_refused():
    main = benday.Ir().main
    x, y = main.input("x", "float32", [2]), main.input("y", "float32", [3])
    for arguments, message in [
        (([x, y],), "2 tensors of one type"),
        (([x, x], "sum"), "'sum' is no reduction"),
        (([x, x], "add", [[0], [0]]), "not equal groups of the 2 replicas"),
    ]:
        with pytest.raises(benday.ModelError, match=message):
            Replicas(2).all_reduce(*arguments)
    with pytest.raises(benday.ModelError, match="0 replicas cannot be spread"):
        Replicas(0)
