"""`benday generate`."""

import os
import subprocess
import sys

import pytest

import benday
from commands import benday_command
from text_folders import STOP, greedy, write_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ([], list(b"Hi")),
        (["--chat"], [*b"user: Hi", STOP, *b"assistant: "]),
        (["--system", "Be"], [*b"system: Be", STOP, *b"user: Hi", STOP, *b"assistant: "]),
    ],
)
def test_it_prints_the_new_text(folder, options, prompt):
    outcome = benday_command("generate", folder, "Hi", "--max-new-tokens", 9, *options)
    assert (outcome.status, outcome.out) == (0, bytes(greedy(prompt, 9)).decode() + "\n")


def test_it_samples_as_the_class_does(folder):
    settings = {"temperature": 4, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5, "seed": 3}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    outcome = benday_command("generate", folder, "Hi", "--json", *options)
    assert outcome.json["text"] == benday.TextGenerator(folder).generate("Hi", **settings)


@pytest.mark.parametrize(
    ("text", "encoding", "shown"),
    [
        ("\x1b[2J\r\x9b\u202e\n\t名", "utf-8", "\\x1b[2J\\r\\x9b\\u202e\n\t名\n"),
        ("a\u200d\xa0b", "utf-8", "a\u200d\xa0b\n"),
        ("a名", "ascii", "a\\u540d\n"),
    ],
)
def test_a_model_s_text_is_only_text(tmp_path, text, encoding, shown):
    write_folder(tmp_path, script=[*text.encode(), STOP])
    command = [sys.executable, "-m", "benday", "generate", tmp_path, "Go"]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    assert subprocess.check_output(command, env=environment).decode() == shown


def test_a_prompt_beyond_the_context_is_a_short_error(folder):
    outcome = benday_command("generate", folder, "long " * 200)
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("InputError: the prompt has 1000 tokens")
