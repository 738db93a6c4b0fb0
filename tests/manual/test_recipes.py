"""The recipes run as written, and their files do in ONNX Runtime what the page says."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from test_docs import BLOCK, RECIPES

from commands import benday_command

pytestmark = pytest.mark.hub


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs the blocks under a heading in turn, and gives their variables."""
    monkeypatch.chdir(tmp_path)

    def run(heading):
        section = re.split(r"(?m)^## ", RECIPES.read_text("utf-8").split(f"## {heading}\n")[1])[0]
        variables = {"__name__": "__main__"}
        for _, language, code in BLOCK.findall(section):
            if language == "python":
                exec(code, variables)
            elif language == "sh":
                run_command(*shlex.split(code.replace("\\\n", "")))
        return variables

    return run


def run_command(program, *arguments):
    if program == "benday":
        outcome = benday_command(*arguments)
        assert outcome.status == 0, outcome.err
    else:
        subprocess.run([{"python": sys.executable}[program], *arguments], check=True)


def genai_answer(folder, messages):
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    settings.set_search_options(max_length=100, do_sample=False)
    text = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    generator, prompt = genai.Generator(model, settings), tokenizer.encode(text)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


def test_a_language_model_learns_a_style(follow):
    made = follow("Teach a language model a style")
    assert "Arr" not in made["before"]
    assert made["after"] == "Arr, the capital of Japan be Tokyo, matey!"
    assert genai_answer("pirate", made["question"]) == made["after"]


def test_a_classifier_learns_new_classes(follow):
    made = follow("Give an image classifier new classes")
    assert made["before"] < 0.3
    assert made["after"] > 0.9
    # Neither the script nor the command has seen these.
    pictures = (15 * made["digits"].images[400:500]).astype("uint8")
    pixels = made["processor"]([Image.fromarray(x).convert("RGB") for x in pictures])
    for path in ("classifier.onnx", "digits.onnx"):
        peer = onnxruntime.InferenceSession(path)
        (logits,) = peer.run(None, {"pixel_values": np.array(pixels["pixel_values"])})
        assert np.mean(logits.argmax(1) == made["digits"].target[400:500]) > 0.6
    assert json.loads(peer.get_modelmeta().custom_metadata_map["classes"]) == made["classes"]


def test_embeddings_learn_to_find_code(follow):
    made = follow("Tune embeddings with a loss of your own")
    assert made["after"] > made["before"] + 0.03
    feeds = {name: values[:8] for name, values in made["held_out"].items()}
    (theirs,) = onnxruntime.InferenceSession("code-search.onnx").run(None, feeds)
    (ours,) = made["benday"].InferenceSession("code-search.onnx").run(None, feeds)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
