"""Checkpoints that the first release wrote, when other constants counted as weights."""

import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from onnx import numpy_helper

import benday
from commands import benday_command
from first_release.problems import HERE, PROBLEMS
from training_models import assert_close, assert_same_bits

NO_LONGER_TRAINED = {"llama": 3, "mixed": 1, "head": 0}
NEWLY_TRAINED = {"llama": set(), "mixed": {"third"}, "head": {"nameless"}}


def arrays(path, prefix="weights/"):
    found = safetensors.numpy.load_file(path)
    return {key.removeprefix(prefix): x for key, x in found.items() if key.startswith(prefix)}


def initializers(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def holding(model, values):
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return model


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_opens_whole_and_resumes(name, tmp_path):
    problem, path = PROBLEMS[name], HERE / f"{name}.safetensors"
    stored, session = arrays(path), problem.session()
    feeds = {key: value for key, value in problem.batch.items() if key != "labels"}
    given = session.weights()
    session.run(None, feeds)
    session.step(problem.batch)
    session.load_checkpoint(path)

    buffers = {key: value for key, value in stored.items() if key not in given}
    assert (len(buffers), given.keys() - stored) == (NO_LONGER_TRAINED[name], NEWLY_TRAINED[name])
    assert_same_bits(session.weights(), {key: stored.get(key, given[key]) for key in given})
    # Its optimizer would round the activations of a product with a quantized matrix.
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer = onnxruntime.InferenceSession(holding(problem.model(), stored).SerializeToString(), plain)
    np.testing.assert_allclose(session.run(None, feeds)[0], peer.run(None, feeds)[0], atol=1e-5)
    twin = problem.session(holding(problem.model(), stored))
    assert_close(session.gradients(problem.batch), twin.gradients(problem.batch))

    session.save_checkpoint(tmp_path / "again")
    old, new = arrays(path, ""), arrays(tmp_path / "again", "")
    kept = [key for key in old if key.startswith("weights/") or key.split("/")[2] in given]
    assert_same_bits({key: new[key] for key in kept}, {key: old[key] for key in kept})

    later, copy = problem.session(), pickle.loads(pickle.dumps(session))
    later.load_checkpoint(tmp_path / "again")
    losses = [[each.step(problem.batch) for _ in range(5)] for each in (session, later, copy)]
    assert losses[0] == losses[1] == losses[2]
    assert losses[0][-1] < losses[0][0]
    assert all((later.weights()[key] != given[key]).any() for key in NEWLY_TRAINED[name])
    later.save(tmp_path / "tuned.onnx")
    saved = initializers(tmp_path / "tuned.onnx")
    assert_same_bits({key: saved[key] for key in buffers}, buffers)
    assert later.steps == 8


def test_a_later_checkpoint_brings_the_models_own_buffers_back(tmp_path):
    problem = PROBLEMS["mixed"]
    session, fresh = problem.session(), problem.session()
    fresh.save_checkpoint(tmp_path / "start")
    for _ in range(2):
        session.load_checkpoint(HERE / "mixed.safetensors")
        assert session.gradients(problem.batch, ["scales"])["scales"].shape == (2,)
        assert session.step(problem.batch, ["scales"])[0].tolist() != [0.5, 0.25]
        session.load_checkpoint(tmp_path / "start")
        assert session.step(problem.batch, ["scales"])[0].tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    ("name", "checkpoint", "trainable"),
    [
        ("llama", "llama", ["*mlp*"]),
        ("llama", "mixed", None),
        ("mixed", "head", None),
        ("mixed", "mixed", ["head.*"]),
    ],
)
def test_one_of_another_problem_is_refused(name, checkpoint, trainable):
    session = PROBLEMS[name].session(trainable=trainable)
    before = session.weights()
    with pytest.raises(benday.CheckpointError, match="but this session has"):
        session.load_checkpoint(HERE / f"{checkpoint}.safetensors")
    assert_same_bits(session.weights(), before)


def test_a_buffer_of_another_shape_is_refused():
    problem = PROBLEMS["mixed"]
    session = problem.session(holding(problem.model(), {"scales": np.float32([0.5])}))
    with pytest.raises(benday.CheckpointError, match="weights/scales"):
        session.load_checkpoint(HERE / "mixed.safetensors")


def test_the_command_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem, stored = PROBLEMS["llama"], arrays(HERE / "llama.safetensors")
    shutil.copy(HERE / "llama.safetensors", "tuned.checkpoint.safetensors")
    np.savez("data.npz", **problem.batch)
    buffers = {key: stored[key] for key in stored.keys() - problem.session().weights()}
    assert len(buffers) == NO_LONGER_TRAINED["llama"]
    arguments = "--data data.npz --loss cross-entropy --accumulate 2 -o tuned.onnx --resume --json"
    for epochs, new in [(6, 3), (8, 2)]:
        outcome = benday_command(
            "train", HERE / "llama.onnx", *arguments.split(), "--epochs", epochs
        )
        assert (outcome.json["steps"], len(outcome.json["history"])) == (epochs, new)
        saved = initializers("tuned.onnx")
        assert_same_bits({key: saved[key] for key in buffers}, buffers)
