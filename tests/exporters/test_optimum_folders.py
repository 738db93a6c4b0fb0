"""optimum's folders, against ONNX Runtime. `make test-optimum` writes them and runs this file."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from decoding import STEPS, TOKENS, error, fed_back, first_pasts, shortfall, with_state

import benday

FOLDER = Path(
    os.environ.get("BENDAY_OPTIMUM_CASES", Path(__file__).parents[2] / "build/optimum-cases")
)
CASES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))


@pytest.mark.parametrize("case", [x for x in CASES if not x.endswith(("halves", "no-past"))])
def test_logits_are_onnx_runtime_s(case):
    (path,) = (FOLDER / case).rglob("*.onnx")
    session, peer = benday.InferenceSession(path), onnxruntime.InferenceSession(path)
    pasts = first_pasts(peer, None, 0)
    expected = fed_back(peer, pasts)
    assert error(fed_back(session, pasts), expected) < 1e-4
    assert error(with_state(session), expected) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_tokens_are_those_of_the_model_without_a_past(case):
    prompt = np.resize(TOKENS, 300).tolist()
    tokens = list(benday.TextGenerator(FOLDER / case).tokens(prompt, STEPS, stop_tokens=()))
    peer = onnxruntime.InferenceSession(FOLDER / f"{case.split('-')[0]}-no-past/model.onnx")
    sequence = prompt + tokens[:-1]
    assert shortfall(tokens, fed_back(peer, {}, sequence, len(sequence))) < 1e-4


@pytest.mark.parametrize("case", [x for x in CASES if x.endswith("merged")])
def test_a_merged_decoder_trains_and_both_of_its_branches_follow(case, tmp_path):
    (path,) = (FOLDER / case).rglob("*.onnx")
    tokens = np.array([TOKENS[:9]])
    feeds = first_pasts(onnxruntime.InferenceSession(path), None, 0) | {
        "input_ids": tokens[:, :-1],
        "attention_mask": np.ones((1, 8), np.int64),
        "position_ids": np.arange(8)[None],
        "use_cache_branch": np.array([False]),
    }

    def loss_by_peer(model):
        (logits,) = onnxruntime.InferenceSession(model).run(["logits"], feeds)
        logits = logits[0].astype(np.float64)
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(8), tokens[0, 1:]])

    session = benday.TrainingSession(path, benday.CrossEntropy("logits", "labels"), benday.Adam())
    batch, first = feeds | {"labels": tokens[:, 1:]}, session.weights()
    stored = {x.name for x in onnx.load(path).graph.initializer}
    # GPT-2's head is a copy of its embedding table, and follows that.
    heads = stored - first.keys()
    assert len(heads) == case.startswith("gpt2")
    for name, gradient in session.gradients(batch).items():
        norm, ends = np.linalg.norm(gradient), []
        for step in (1e-3, -1e-3):
            model = onnx.load(path)
            moved = {name: first[name] + step * gradient / norm}
            moved |= {head: moved[name].T for head in heads if ".wte." in name}
            for tensor in (x for x in model.graph.initializer if x.name in moved):
                tensor.CopyFrom(onnx.numpy_helper.from_array(moved[tensor.name], tensor.name))
            ends.append(loss_by_peer(model.SerializeToString()))
        assert np.subtract(*ends) / 2e-3 == pytest.approx(norm, rel=1e-2), name

    losses = [session.step(batch) for _ in range(10)]
    assert len(session.program.ir.graph_schedule()) == 1
    assert session.compilations == 2
    session.save(tmp_path / "tuned.onnx")
    assert loss_by_peer(tmp_path / "tuned.onnx") < 0.7 * losses[0]
    peer = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
    (expected,) = session.run(["logits"], feeds)
    by_tokens = fed_back(peer, first_pasts(peer, None, 0), tokens[0, :-1].tolist(), 1)
    assert error(by_tokens, expected[0]) < 1e-4
