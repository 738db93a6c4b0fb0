import runpy
from pathlib import Path

import numpy as np
import pytest
from popxl_runs import assert_close

import popxl
from training_models import mpiexec

EXAMPLE = Path(__file__).parents[2] / "examples" / "popxl_training.py"


def test_the_example_takes_the_steps_of_adam_on_whole_batches():
    example, random = runpy.run_path(str(EXAMPLE)), np.random.default_rng(0)
    values = example["first_weights"](random)
    ir, streams, weights = example["build"](values)
    points, labels = example["examples"](random, 100, 4, 8)
    with popxl.Session(ir) as session:
        session.run({streams["points"]: points, streams["labels"]: labels})
    means, squares = [0] * 4, [0] * 4
    for count, (x, y) in enumerate(zip(points.reshape(50, -1, 2), labels.reshape(50, -1)), 1):
        hidden = np.maximum(x @ values[0] + values[1], 0)
        scores = np.exp(hidden @ values[2] + values[3])
        outer = (scores / scores.sum(1, keepdims=True) - np.eye(3)[y]) / len(x)
        inner = outer @ values[2].T * (hidden > 0)
        for at, g in enumerate([x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]):
            means[at], squares[at] = 0.9 * means[at] + 0.1 * g, 0.99 * squares[at] + 0.01 * g * g
            root = np.sqrt(squares[at] / (1 - 0.99**count))
            values[at] = values[at] - 0.02 * means[at] / (1 - 0.9**count) / (root + 1e-7)
    assert_close([*session.get_tensors_data(weights).values()], values, 1e-4)


@pytest.mark.whole
def test_the_example_learns_in_two_processes():
    job = mpiexec(2, EXAMPLE)
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.split()[-1].removesuffix("%")) > 85
