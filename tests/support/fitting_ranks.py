"""What each rank runs to test `fit` and `evaluate`.

`mpiexec -n 2 python tests/support/fitting_ranks.py FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import benday
from token_models import PAD, timeless, token_rows, token_trainer
from training_models import assert_close, assert_same_bits

WORLD = MPI.COMM_WORLD
LAST = WORLD.rank == WORLD.size - 1
ROWS = token_rows(17)


def replica():
    return token_trainer(benday.Adam(0.1), replicas=WORLD)


def figures_are_those_of_one_process():
    order = {"order": lambda _, labels: labels @ np.arange(len(labels))}
    arguments = {"batch_size": 4, "metrics": ["accuracy", "perplexity", "f1", order], "pad": PAD}
    shared, expected = replica(), token_trainer().evaluate(ROWS, **arguments)
    for data in ROWS, iter(ROWS):
        assert shared.evaluate(data, **arguments) == pytest.approx(expected, 1e-5)
    own = shared.evaluate(ROWS[WORLD.rank :: WORLD.size], **arguments, shard=False)
    assert {**own, "order": 0} == pytest.approx({**expected, "order": 0}, 1e-5)
    with pytest.raises(benday.InputError, match="differ in batches"):
        shared.evaluate(ROWS[: 17 - 8 * LAST], **arguments)


def a_run_stops_early_and_resumes(root):
    def fit(session, name, **more):
        # No rank but 0 may need the folder.
        folder = root / f"{name}-{WORLD.rank}"
        files = {"checkpoint": folder, "log": folder / "log.csv"}
        return session.fit(ROWS, 30, 4, 0.25, pad=PAD, patience=2, progress=False, **files, **more)

    whole, alone = replica(), token_trainer(benday.Adam(0.1))
    expected = timeless(fit(whole, "whole"))
    assert 3 < len(expected) == len(fit(alone, "alone")) < 30
    assert_close(whole.weights(), alone.weights(), 1e-3)

    stopped, last = replica(), whole.steps - 2
    fit(stopped, "run", callbacks=[lambda step: step.step == 6 and step.stop()] * LAST)
    assert stopped.steps == 6
    with pytest.raises((ZeroDivisionError, benday.Error), match="division by zero"):
        fit(replica(), "run", callbacks=[lambda step: 1 / (step.step - last)] * LAST)
    for _ in range(2):
        resumed = replica()
        assert timeless(fit(resumed, "run")) == expected
        assert_same_bits(resumed.weights(), whole.weights())
    assert (root / "run-0/log.csv").read_bytes() == (root / "whole-0/log.csv").read_bytes()
    assert not (root / "run-1").exists()


def other_rows_on_one_rank_are_refused():
    class Rows:
        rows = token_rows(17, seed=int(LAST))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    with pytest.raises(benday.InputError, match="hold different rows"):
        replica().fit(Rows(), pad=PAD, progress=False)
    assert len(replica().fit(Rows(), pad=PAD, shard=False, progress=False)) == 1


if __name__ == "__main__":
    figures_are_those_of_one_process()
    a_run_stops_early_and_resumes(Path(sys.argv[1]))
    other_rows_on_one_rank_are_refused()
