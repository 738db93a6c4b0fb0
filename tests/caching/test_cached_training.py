"""A training session on a file starts from the cache, and never with another's program."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest

import benday
from onnx_text import parse

pytestmark = pytest.mark.usefixtures("folder")

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((6, 40), np.float32), "t": np.arange(6)}
LOSS = benday.CrossEntropy("y", "t")


@pytest.fixture
def path(tmp_path):
    model = parse("""g (float[n, 40] x) => (float[n, 40] y) <float ratio = {0.5}> {
        h = MatMul(x, v)  kept = Dropout(h, ratio)  y = Gemm <transB = 1> (kept, w)
    }""")
    for name in "vw":
        weight = 0.1 * RANDOM.standard_normal((40, 40), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def session_of(model, loss=LOSS, optimizer=None, **settings):
    optimizer = dataclasses.replace(optimizer or benday.SGD(0.1, momentum=0.5))
    return benday.TrainingSession(model, loss, optimizer, **settings)


def course(model, **settings):
    session = session_of(model, **settings)
    return [session.step(FEEDS) for _ in range(3)]


def test_a_second_process_steps_without_the_compiler(path):
    script = (
        "import sys, benday\n"
        "loss = benday.CrossEntropy('y', 't')\n"
        "session = benday.TrainingSession(sys.argv[1], loss, benday.SGD(0.1, momentum=0.5))\n"
        f"print(session.step({ {name: x.tolist() for name, x in FEEDS.items()} }), *sys.modules)"
    )
    expected = course(path)[0]
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert float(output[0]) == expected
    assert not {"onnx", "ml_dtypes", "benday.compiler"} & set(output)


@pytest.mark.parametrize(
    ("settings", "compiles"),
    [
        ({"seed": 5}, False),
        ({"optimizer": benday.SGD(0.3, momentum=0.9)}, False),
        ({"optimizer": benday.SGD(0.1, momentum=0.5, nesterov=True)}, True),
        ({"optimizer": benday.SGD(0.1, momentum=0.5, maximize=True)}, True),
        ({"optimizer": benday.Adam()}, True),
        ({"loss": benday.CrossEntropy("y", "t", label_smoothing=0.25)}, True),
        ({"loss": benday.CrossEntropy("y", "t", ignore_index=2)}, True),
        ({"loss": benday.CrossEntropy("h", "t")}, True),
        ({"trainable": ["w"]}, True),
        ({"dropout": False}, True),
        ({"clip_norm": 0.01}, True),
        ({"accumulate": 2}, True),
        ({"memory_limit": 1 << 20}, True),
    ],
    ids=repr,
)
def test_a_setting_gets_the_program_that_it_would_compile(path, planned, settings, compiles):
    expected = course(path.read_bytes(), **settings)
    course(path)
    planned.clear()
    assert course(path, **settings) == expected
    assert bool(planned) == compiles
    planned.clear()
    assert course(path, **settings) == expected
    assert not planned


def test_a_users_own_optimizer_is_never_cached(path):
    def scaled(factor):
        class SGD(benday.SGD):
            def _update(self, weight, gradient, state, given):
                return weight - gradient * factor

        return SGD()

    assert course(path, optimizer=scaled(0.5)) != course(path, optimizer=scaled(0.25))


def test_a_cached_evaluation_packs_the_current_weights(path, planned):
    def outputs():
        session, seen = session_of(path), []
        for _ in range(2):
            seen.append(session.run(None, FEEDS)[0].tolist())
            assert session.program._derived
            session.step(FEEDS)
        return seen

    first = outputs()
    assert outputs() == first
    assert first[0] != first[1]
    assert len(planned) == 2


def test_a_cached_program_shows_the_graph_that_it_was_compiled_from(path):
    compiled, cached = session_of(path), session_of(path)
    compiled.step(FEEDS), cached.step(FEEDS)
    cached.optimizer.nesterov = True
    assert str(cached.program.ir) == str(compiled.program.ir)
