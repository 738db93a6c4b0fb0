"""Which tokens of a text or a chat count in the loss."""

import json

import pytest

import benday
from text_folders import STOP, write_folder

CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "né"},
    {"role": "assistant", "content": "né"},
    {"role": "user", "content": "more"},
    {"role": "assistant", "content": " two\n"},
]
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
TURN = "[{{ m.role }}]{{ m.content }}"


def text_of(tokens):
    return bytes(ord("#") if x == STOP else x for x in tokens if x >= 0).decode()


def learned(folder, example, template=None):
    write_folder(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    row = benday.TextFolder(folder).row(example)
    counted = row["labels"] != -100
    assert (row["labels"] == row["input_ids"])[counted].all()
    assert row["attention_mask"].tolist() == [1] * len(counted)
    return text_of(row["input_ids"]), text_of(row["labels"])


@pytest.mark.parametrize(
    ("example", "whole", "counted"),
    [
        ({"text": "né"}, "né#", "né#"),
        ({"text": "né<stop>"}, "né#", "né#"),
        ({"prompt": "é?", "completion": " a"}, "é? a#", " a#"),
        ({"messages": CHAT[1:3]}, "user: né#assistant: né#", "né#"),
        (
            {"prompt": CHAT[1:4], "completion": CHAT[4:]},
            "user: né#assistant: né#user: more#assistant:  two\n#",
            " two\n#",
        ),
        (
            {"messages": [CHAT[1], CHAT[2] | {"weight": 0}, *CHAT[3:]]},
            "user: né#assistant: né#user: more#assistant:  two\n#",
            " two\n#",
        ),
    ],
)
def test_each_form_of_example(tmp_path, example, whole, counted):
    assert learned(tmp_path, example) == (whole, counted)


@pytest.mark.parametrize(
    ("turn", "ending", "counted"),
    [
        (TURN + "<stop>--", PROMPT, "né# two\n#"),
        ("[{{ m.role }}]{{ m.content | trim }}<stop>", PROMPT, "né#two#"),
        (TURN + ";", PROMPT, "né; two\n;"),
        (
            TURN + "<stop>",
            PROMPT + "{% if not add_generation_prompt %}END{% endif %}",
            "né# two\n#",
        ),
        (TURN + "<stop>", PROMPT + "{% if add_generation_prompt %}~{% endif %}", "né# two\n#"),
        (
            "[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}~{% endif %}"
            "{{ m.content }}<stop>",
            PROMPT,
            "né#~ two\n#",
        ),
    ],
    ids=["separator", "trimmed", "no stop", "closed", "prompted thought", "last thought only"],
)
def test_an_answer_runs_from_its_prompt_to_a_stop(tmp_path, turn, ending, counted):
    template = "{% for m in messages %}" + turn + "{% endfor %}" + ending
    assert learned(tmp_path, {"messages": CHAT}, template)[1] == counted


def test_a_template_that_rewrites_earlier_turns_is_refused(tmp_path):
    template = "{{ messages | length }}{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT
    with pytest.raises(benday.UnsupportedError, match="rewrites earlier messages"):
        learned(tmp_path, {"messages": CHAT}, template)


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ({"messages": CHAT[:2]}, "no answer"),
        ({"messages": [{"role": "user"}]}, "needs a role and a content"),
        ({"prompt": "a", "completion": ""}, "empty"),
        ({"prompt": "a", "text": "b"}, "no text, chat or completion"),
        ("text", "cannot be"),
    ],
)
def test_a_bad_example_is_refused(tmp_path, example, cause):
    with pytest.raises(benday.InputError, match=cause):
        learned(tmp_path, example)


def test_a_text_needs_a_stop_token(tmp_path):
    (write_folder(tmp_path) / "config.json").write_text(json.dumps({}))
    with pytest.raises(benday.ModelError, match="no token that ends a text"):
        benday.TextFolder(tmp_path).row({"text": "a"})


def test_of_two_halves_the_one_that_reads_a_prompt_is_trained(tmp_path):
    assert benday.TextFolder(write_folder(tmp_path, "halves")).model.name == "decoder_model.onnx"
