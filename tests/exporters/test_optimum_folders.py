"""optimum's folders, against ONNX Runtime. `make test-optimum` writes them and runs this file."""

import os
from pathlib import Path

import numpy as np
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
