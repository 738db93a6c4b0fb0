"""Published models whose shapes change, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import benday
from benchmarks import models

pytestmark = pytest.mark.hub


def assert_agree(ours, peer, names, feeds, tolerance):
    for actual, expected in zip(ours.run(names, feeds), peer.run(names, feeds), strict=True):
        scale = np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=tolerance * scale)


def test_piper_agrees_and_new_lengths_compile_nothing():
    path = models.path("piper")
    ours, peer = benday.InferenceSession(path), onnxruntime.InferenceSession(path)
    compiled = []
    for length in (30, 41, 7, 12, 64, 90):
        assert_agree(ours, peer, None, models.feeds("piper", length=length), 1e-3)
        compiled.append(ours.compilations)
    assert compiled[-1] == compiled[1]


def test_kokoro_agrees_before_its_sine_source():
    model, names = onnx.load(models.path("kokoro")), models.KOKORO_STABLE
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    ours = benday.InferenceSession(models.path("kokoro"))
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    compiled = []
    for length in (12, 21):
        assert_agree(ours, peer, names, models.feeds("kokoro", length=length), 1e-4)
        compiled.append(ours.compilations)
    assert compiled[0] == compiled[1]


def test_distilgpt2_gives_the_same_tokens_with_no_compilation_after_the_third():
    path, prompt = models.path("distilgpt2-cache"), models.feeds("distilgpt2-cache", length=8)
    ours, peer = benday.InferenceSession(path), onnxruntime.InferenceSession(path)
    steps = models.decode(lambda feeds: ours.run(None, feeds), prompt, 64)
    tokens, compiled = zip(*((token, ours.compilations) for token in steps))
    assert list(tokens) == list(models.decode(lambda feeds: peer.run(None, feeds), prompt, 64))
    assert compiled[-1] == compiled[2]
