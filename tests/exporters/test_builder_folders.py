"""The folders of onnxruntime-genai's builder, against ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from decoder_folders import DECODERS, LONG_ROPE
from decoding import STEPS, TOKENS, error, fed_back, first_pasts, shortfall, with_state
from sampling import sampled

import benday


def peer(folder, exact=False):
    """With `exact` it multiplies in float32, whatever the file allows."""
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node if exact else ():
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return onnxruntime.InferenceSession(model.SerializeToString())


def pasts_of(session, folder):
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    window = decoder.get("sliding_window", {"window_size": 0, "cache_slack": 0})
    return first_pasts(session, decoder["head_size"], window["window_size"] + window["cache_slack"])


@pytest.mark.parametrize("decoder", sampled(DECODERS, every=2), ids=str)
def test_logits_and_tokens_are_onnx_runtime_s(decoder, figure):
    folder = decoder.folder()
    session, exact = benday.InferenceSession(folder / "model.onnx"), peer(folder, exact=True)
    pasts = pasts_of(exact, folder)
    expected = fed_back(exact, pasts)
    # Where products may round to int8, each engine does so its own way, and none by much more.
    tolerance = 1e-4 + 2 * error(fed_back(peer(folder), pasts), expected)
    fed, kept = fed_back(session, pasts), with_state(session)
    figure("logits' error as a share of the tolerance", error(fed, expected) / tolerance)
    assert error(fed, expected) < tolerance
    assert error(kept, expected) < tolerance
    assert error(kept, fed) < tolerance

    prompt = np.resize(TOKENS, 300).tolist()
    tokens = list(benday.TextGenerator(folder).tokens(prompt, STEPS, stop_tokens=()))
    logits = fed_back(exact, pasts, prompt + tokens[:-1], len(prompt))
    assert shortfall(tokens, logits) < tolerance


@pytest.mark.parametrize(
    "decoder", sampled([x for x in DECODERS if x.precision == "fp32"], every=2), ids=str
)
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
