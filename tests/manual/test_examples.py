import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from test_docs import README, run_commands, run_python

from text_folders import write_folder

EXAMPLES = Path(__file__).parents[2] / "examples"


def last_figure(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return float(capsys.readouterr().out.split()[-1].removesuffix("%"))


def test_the_demo_reaches_97_percent_and_the_readme_goes_on_from_it(tmp_path, monkeypatch, capsys):
    from sklearn.datasets import load_digits

    monkeypatch.chdir(tmp_path)
    assert last_figure("digits.py", monkeypatch, capsys) >= 97
    digits, peer = load_digits(), onnxruntime.InferenceSession("build/digits.onnx")
    (logits,) = peer.run(None, {"images": digits.images[:, None].astype(np.float32) / 16})
    assert np.mean(logits.argmax(1) == digits.target) >= 0.97

    # The README makes this folder from a download, as scripts/check_installs.py does.
    write_folder(Path("build/smollm2"))
    run_python(README)
    assert run_commands(README) >= {"bench", "train", "generate"}


@pytest.mark.hub
def test_minilm_fine_tunes_and_agrees_with_onnx_runtime(tmp_path, monkeypatch, capsys):
    from benchmarks import models

    tuned = tmp_path / "tuned.onnx"
    assert last_figure("fine_tune_minilm.py", monkeypatch, capsys, "--output", tuned) < 1e-5
    before, after = (onnx.load(x).graph for x in (models.path("minilm"), tuned))
    assert after.node[: len(before.node)] == before.node[:]
    pairs = zip(before.initializer, after.initializer)
    unchanged = [old.name for old, new in pairs if old.raw_data == new.raw_data]
    assert unchanged == ["embeddings.position_ids"]
