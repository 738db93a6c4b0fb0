"""Tokenizers and chat templates. tests/exporters compares more templates with transformers."""

import json

import pytest
import tokenizers
from tokenizers import decoders

import benday
from benday.generation.chat import ChatTemplate
from benday.generation.tokenizer import Tokenizer
from text_folders import byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def test_pieces_keep_the_spaces_that_a_decoder_drops_at_the_start(tmp_path):
    words = ["▁Once", "▁upon", "▁a", "<0xC3>", "<0xA9>", "<s>"]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(words, range(6))), []))
    library.add_special_tokens(["<s>"])
    library.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    library.save(str(tmp_path / "tokenizer.json"))
    pieces = Tokenizer(tmp_path).pieces
    assert list(pieces([0, 1, 5, 2, 3, 4, 3, 4])) == ["Once", " upon", " a", "é", "é"]
    assert list(pieces([1, 2], before=[0])) == [" upon", " a"]


def test_a_prompt_is_neither_cut_nor_padded(tmp_path):
    library = byte_tokenizer()
    library.enable_truncation(2)
    library.enable_padding(length=9)
    library.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode("Hello", add_special_tokens=True) == list(b"Hello")


def template(folder, source, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **settings}))
    return ChatTemplate(folder)


def test_older_folders_have_named_templates_and_objects_for_tokens(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>", "eos_token": "old"}')
    named = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "{{ bos_token + messages[0].content + eos_token }}"},
    ]
    assert template(tmp_path, named, eos_token={"content": "</s>"}).render(HELLO) == "<s>Hello</s>"


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("{% for %}", benday.ModelError, "is malformed"),
        (7, benday.ModelError, "chat_template must be"),
        ("{{ 1 / 0 }}", benday.ModelError, "division by zero"),
        ("{{ messages.__class__.__name__ }}", benday.ModelError, "unsafe"),
        ("{{ messages.clear() }}", benday.ModelError, "unsafe"),
        ("{% include 'tokenizer_config.json' %}", benday.ModelError, "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", benday.InputError, "must alternate"),
    ],
)
def test_a_template_that_fails_is_named(tmp_path, source, kind, message):
    with pytest.raises(kind, match=f"tokenizer_config.json.*{message}"):
        template(tmp_path, source).render(HELLO)


@pytest.mark.parametrize(
    "messages",
    [[], "Hello", HELLO[0], ["Hello"], [{"role": "user"}], [{"role": "user", "content": None}]],
)
def test_messages_have_roles_and_contents(tmp_path, messages):
    with pytest.raises(benday.InputError, match="message"):
        template(tmp_path, "{{ messages }}").render(messages)
