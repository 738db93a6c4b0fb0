import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def last_figure(name, output, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--output", str(output)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return float(capsys.readouterr().out.split()[-1].removesuffix("%"))


def test_the_demo_reaches_97_percent(tmp_path, monkeypatch, capsys):
    from sklearn.datasets import load_digits

    assert last_figure("digits.py", tmp_path / "digits.onnx", monkeypatch, capsys) >= 97
    digits, peer = load_digits(), onnxruntime.InferenceSession(tmp_path / "digits.onnx")
    (logits,) = peer.run(None, {"images": digits.images[:, None].astype(np.float32) / 16})
    assert np.mean(logits.argmax(1) == digits.target) >= 0.97


@pytest.mark.hub
def test_minilm_fine_tunes_and_agrees_with_onnx_runtime(tmp_path, monkeypatch, capsys):
    from benchmarks import models

    assert last_figure("fine_tune_minilm.py", tmp_path / "tuned.onnx", monkeypatch, capsys) < 1e-5
    before, after = (onnx.load(x).graph for x in (models.path("minilm"), tmp_path / "tuned.onnx"))
    assert after.node[: len(before.node)] == before.node[:]
    pairs = zip(before.initializer, after.initializer)
    unchanged = [old.name for old, new in pairs if old.raw_data == new.raw_data]
    assert unchanged == ["embeddings.position_ids"]
