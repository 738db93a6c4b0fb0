"""The folders of onnxruntime-genai's builder, against ONNX Runtime."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from decoder_folders import DECODERS, LONG_ROPE
from decoding import STEPS, TOKENS, error, fed_back, first_pasts, shortfall, with_state

import benday
from sampling import sampled

FLOATS, QUANTIZED = ([x for x in DECODERS if x.precision == kind] for kind in ("fp32", "int4"))
LONG_PROMPT = np.resize(TOKENS, 300).tolist()


def peer(folder):
    return onnxruntime.InferenceSession(folder / "model.onnx")


def in_floats(folder, copy):
    """A copy that allows no product to round its input."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    onnx.save(model, copy / "model.onnx")
    shutil.copy(folder / "genai_config.json", copy)
    return copy


def tokens_and_their_logits(folder, reference, pasts):
    tokens = list(benday.TextGenerator(folder).tokens(LONG_PROMPT, STEPS, stop_tokens=()))
    logits = fed_back(reference, pasts, LONG_PROMPT + tokens[:-1], len(LONG_PROMPT))
    return tokens, logits[-STEPS:]


def pasts_of(session, folder):
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    window = decoder.get("sliding_window", {"window_size": 0, "cache_slack": 0})
    return first_pasts(session, decoder["head_size"], window["window_size"] + window["cache_slack"])


@pytest.mark.parametrize("decoder", sampled(DECODERS, every=2), ids=str)
def test_logits_and_tokens_are_onnx_runtime_s(decoder, tmp_path):
    folder = in_floats(decoder.folder(), tmp_path)
    session, reference = benday.InferenceSession(folder / "model.onnx"), peer(folder)
    pasts = pasts_of(reference, folder)
    fed = fed_back(session, pasts)
    assert error(fed, fed_back(reference, pasts)) < 1e-4
    assert error(with_state(session), fed) < 1e-4
    assert shortfall(*tokens_and_their_logits(folder, reference, pasts)) < 1e-4


@pytest.mark.parametrize("decoder", sampled(QUANTIZED, every=5), ids=str)
def test_rounding_to_int8_costs_what_it_does_in_onnx_runtime(decoder, tmp_path, figure):
    folder = decoder.folder()
    session, reference = benday.InferenceSession(folder / "model.onnx"), peer(folder)
    pasts = pasts_of(reference, folder)
    exact = fed_back(peer(in_floats(folder, tmp_path)), pasts)
    # The median, because a rounding may send a token to another expert.
    theirs, *ours = (
        np.median(abs(logits - exact))
        for logits in (fed_back(reference, pasts), fed_back(session, pasts), with_state(session))
    )
    figure("error of int8 products, over ONNX Runtime's", max(ours) / theirs)
    assert max(ours) < 1.2 * theirs
    tokens, logits = tokens_and_their_logits(folder, reference, pasts)
    assert np.mean(logits.argmax(1) == tokens) >= 0.8


@pytest.mark.parametrize("decoder", sampled(FLOATS, every=2), ids=str)
def test_a_chat_that_goes_back_answers_as_if_it_had_begun_there(decoder):
    generator = benday.TextGenerator(decoder.folder())
    opening = "A beginning that is a good deal longer than any window, "
    for text in [opening * 3, opening * 4, opening + "and another end"]:
        pieces = generator.chat([{"role": "user", "content": text}], STEPS, stop_tokens=())
        assert "".join(pieces) == generator.generate(text, STEPS, stop_tokens=())


@pytest.mark.whole
@pytest.mark.parametrize("length", [4090, 4400])
def test_long_rope_gives_the_tokens_of_runs_over_the_whole_sequence(length):
    folder, prompt = LONG_ROPE.folder(), np.resize(TOKENS, length).tolist()
    tokens = list(benday.TextGenerator(folder).tokens(prompt, 12, stop_tokens=()))
    session = peer(folder)
    for step, token in enumerate(tokens):
        sequence = prompt + tokens[:step]
        logits = fed_back(session, pasts_of(session, folder), sequence, len(sequence))
        assert shortfall([token], logits) < 1e-3
