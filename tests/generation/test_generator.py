"""`TextGenerator`'s tokens and texts, against the same model in NumPy."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import benday
from text_folders import (
    CONTEXT,
    GRAPHS,
    HUGE,
    LAYOUTS,
    STOP,
    VOCABULARY,
    WEIGHTS,
    greedy,
    save_graph,
    write_folder,
)

PROMPT = list(b"Once upon a time")
LONG = np.random.default_rng(1).integers(2, 256, 530).tolist()


@pytest.fixture(scope="module")
def generator_of(tmp_path_factory):
    @functools.cache
    def generator(layout):
        return benday.TextGenerator(write_folder(tmp_path_factory.mktemp("model"), layout), 1)

    return generator


@pytest.fixture
def generator(generator_of):
    return generator_of("with past")


@pytest.fixture
def runs(monkeypatch):
    """For each run with a state: how many tokens were cached, and how many it read."""
    seen, run = [], benday.InferenceSession._last_logits

    def recorded(session, name, feeds, state):
        count = feeds["input_ids"].shape[1]
        seen.append((feeds["attention_mask"].shape[1] - count, count))
        return run(session, name, feeds, state)

    monkeypatch.setattr(benday.InferenceSession, "_last_logits", recorded)
    return seen


def conversation(*contents):
    return [
        {"role": ("user", "assistant")[turn % 2], "content": content}
        for turn, content in enumerate(contents)
    ]


def rendered(messages):
    turns = ([*f"{each['role']}: {each['content']}".encode(), STOP] for each in messages)
    return [token for turn in turns for token in turn] + list(b"assistant: ")


def reply(messages, count, positions=True):
    return bytes(greedy(rendered(messages), count, positions)).decode()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_model_s_tokens(generator_of, layout):
    for prompt in (PROMPT, LONG, [7]):
        tokens = list(generator_of(layout).tokens(prompt, max_new_tokens=12))
        assert tokens == greedy(prompt, 12, positions=layout != "builder")
        assert {type(token) for token in tokens} == {int}


def test_a_prompt_goes_in_chunks_and_a_token_is_computed_only_when_it_is_asked_for(generator, runs):
    tokens = generator.tokens(np.array(LONG), max_new_tokens=2)
    assert runs == []
    next(tokens)
    assert runs == [(0, 256), (256, 256), (512, 18)]
    assert len(list(tokens)) == 1
    assert runs[3:] == [(530, 1)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chat_goes_on_and_may_be_edited(generator_of, layout):
    chat, positions = generator_of(layout).chat, layout != "builder"
    opening = "Tell me of the sea and of the ships that sail on it"
    first = "".join(chat(conversation(opening), 9))
    for messages in [
        conversation(opening, first, "And then?"),
        conversation(opening, first, "And then?"),
        conversation(opening, first[:4], "No"),
        conversation(opening),
        conversation("Something else"),
    ]:
        assert "".join(chat(messages, 9)) == reply(messages, 9, positions)


@pytest.mark.parametrize("layout", ["with past", "merged", "halves"])
def test_a_chat_reads_only_what_is_new(generator_of, layout, runs):
    generator, messages = generator_of(layout), conversation("A question of some length, " * 3)
    answer = "".join(generator.chat(messages, 5))
    known = len(rendered(messages)) + 4
    generator.generate("Between the turns", 2)
    messages = conversation(messages[0]["content"], answer, "More")
    runs.clear()
    next(generator.chat(messages))
    rest = len(rendered(messages)) - known
    stepwise = [(known + n, 1) for n in range(rest)]
    assert runs == ([(known, rest)] if layout == "with past" else stepwise)


def test_iterators_may_be_interleaved_and_abandoned(generator, runs):
    one, other = conversation("One"), conversation("Another")
    first, second = generator.chat(one, 8), generator.chat(other, 8)
    assert list(zip(first, second)) == list(zip(reply(one, 8), reply(other, 8)))
    second.close()
    abandoned = generator.chat(one, 8)
    begun = next(abandoned) + next(abandoned)
    assert "".join(generator.chat(other, 8)) == reply(other, 8)
    del abandoned
    runs.clear()
    messages = conversation("One", begun, "Stop")
    assert "".join(generator.chat(messages, 8)) == reply(messages, 8)
    assert runs[0][0] == len(rendered(one)) + 1


def test_an_interrupted_chat_leaves_no_wrong_cache(generator, monkeypatch):
    messages, run = conversation("Hello"), benday.InferenceSession._last_logits

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    pieces = generator.chat(messages, 8)
    next(pieces)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(benday.InferenceSession, "_last_logits", interrupted)
        next(pieces)
    assert "".join(generator.chat(messages, 8)) == reply(messages, 8)


def test_threads_share_a_generator(generator):
    chats = [conversation("The same start, and " + "x" * length) for length in range(24)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda messages: "".join(generator.chat(messages, 20)), chats))
    assert answers == [reply(messages, 20) for messages in chats]


def test_a_recurrent_model_starts_again_where_it_cannot_go_back(tmp_path, runs):
    write_folder(tmp_path)
    save_graph(
        tmp_path / "model.onnx",
        """g (int64[1, new] input_ids, int64[1, total] attention_mask, float[1, 1, 16] past_sum)
            => (float[1, 1, 257] logits, float[1, 1, 16] present_sum) {
            one = Constant <value = int64[1] {1}> ()
            rows = Gather(keys, input_ids)
            added = ReduceSum(rows, one)
            present_sum = Add(past_sum, added)
            logits = MatMul(present_sum, head)
        }""",
        WEIGHTS | {"head": WEIGHTS["head"] * (WEIGHTS["successors"][0] == 0)},
    )
    generator = benday.TextGenerator(tmp_path)

    def expected(messages):
        return chr(
            97 + (WEIGHTS["keys"][rendered(messages)].sum(0) @ WEIGHTS["head"])[97:123].argmax()
        )

    first = conversation("One")
    chats = [first, conversation("One", expected(first), "Two"), conversation("One more")]
    assert ["".join(generator.chat(each, 1)) for each in chats] == list(map(expected, chats))
    assert [cached for cached, _ in runs] == [0, len(rendered(first)), 0]


def test_a_cache_in_two_bytes_gives_way_to_a_value_that_overflows(tmp_path, monkeypatch):
    types, new_state = [], benday.InferenceSession.new_state

    def recorded(session, capacity, pairs, dtype):
        types.append(dtype)
        return new_state(session, capacity, pairs, dtype)

    monkeypatch.setattr(benday.InferenceSession, "new_state", recorded)
    generator, prompt = benday.TextGenerator(write_folder(tmp_path, "builder")), [*LONG, HUGE, 7]
    assert list(generator.tokens(prompt, 8)) == greedy(prompt, 8, positions=False)
    assert types == ["float16", None]
    next(benday.TextGenerator(write_folder(tmp_path / "floats")).tokens(PROMPT))
    assert types[2:] == [None]


def test_long_rope_reads_everything_again_past_the_short_context(tmp_path, runs):
    rope = {"original_max_position_embeddings": 300, "rope_scaling": {"long_factor": [1]}}
    (write_folder(tmp_path) / "config.json").write_text(json.dumps(rope))
    generator = benday.TextGenerator(tmp_path)
    assert list(generator.tokens(LONG[:299], 4)) == greedy(LONG[:299], 4)
    assert runs == [(0, 256), (256, 43), (299, 1), (0, 301), (301, 1)]


def test_where_tokens_end(generator, tmp_path):
    free = greedy(PROMPT, 12)
    assert list(generator.tokens(PROMPT, 0)) == []
    stopped = generator.tokens(PROMPT, stop_tokens={free[5]})
    assert list(stopped) == free[: free.index(free[5])]
    nearly_full = (LONG * 2)[: CONTEXT - 3]
    assert list(generator.tokens(nearly_full, None)) == greedy(nearly_full, 3)

    scripted = benday.TextGenerator(write_folder(tmp_path, script=[65, 66, STOP, 67]))
    assert list(scripted.tokens(PROMPT)) == [65, 66]
    assert list(scripted.tokens(PROMPT, 4, stop_tokens=())) == [65, 66, STOP, 67]
    assert scripted.generate("Go", 4, stop_tokens=()) == "ABC"


def test_text_comes_in_whole_characters(tmp_path):
    generator = benday.TextGenerator(write_folder(tmp_path, script=[*"é名!😀".encode(), STOP]))
    assert list(generator.chat(conversation("Hello"))) == list("é名!😀")
    assert list(generator.stream("ü")) == list("é名!😀")
    assert generator.generate("Go", 3).endswith("\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize("method", ["tokens", "generate", "stream", "chat"])
def test_each_method_takes_each_setting(generator, method):
    messages = conversation("Hello")
    ids = rendered(messages)
    text = "user: Hello<stop>assistant: "
    prompt = {"tokens": ids, "chat": messages}.get(method, text)
    settings = {"temperature": 4, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5, "seed": 3}
    settings |= {"max_new_tokens": 30}

    def letters(**changes):
        result = getattr(generator, method)(prompt, **settings | changes)
        return bytes(result).decode() if method == "tokens" else "".join(result)

    expected = bytes(generator.tokens(ids, **settings)).decode()
    assert letters() == expected
    for name, value in settings.items():
        assert letters(**{name: 1 if name == "top_p" else value * 2}) != expected, name
    assert letters(stop_tokens=[ord(expected[3])]) == expected[: expected.index(expected[3])]
    assert letters(seed=None) != letters(seed=None)


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "no tokens"),
        ([5] * CONTEXT, {}, f"has {CONTEXT} tokens.* holds {CONTEXT}"),
        ([5, VOCABULARY], {}, f"token {VOCABULARY}.* 0 to {VOCABULARY - 1}"),
        ([5, -1], {}, "token -1"),
        ("text", {}, "list of integers"),
        ([1.0], {}, "list of integers"),
        (np.ones((1, 3), int), {}, "flat list"),
        ([5], {"max_new_tokens": -1}, "max_new_tokens"),
        ([5], {"max_new_tokens": 2.5}, "max_new_tokens"),
        ([5], {"temperature": -1}, "temperature"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_k": 0.5}, "top_k"),
        ([5], {"top_p": 90}, "top_p"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty"),
        ([5], {"seed": "7"}, "seed"),
        ([5], {"stop_tokens": 2}, "stop_tokens"),
        ([5], {"stop_tokens": ["</s>"]}, "stop_tokens"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(generator, ids, settings, message):
    with pytest.raises(benday.InputError, match=message):
        generator.tokens(ids, **settings)


@pytest.mark.parametrize("prompt", [[1, 2], None, "half of a pair: \ud800"])
def test_a_prompt_must_be_text(generator, prompt):
    with pytest.raises(benday.InputError, match="the prompt"):
        generator.generate(prompt)


def test_logits_that_are_not_numbers_are_an_error(tmp_path):
    head = WEIGHTS["head"].copy()
    head[0, 200] = np.nan
    save_graph(write_folder(tmp_path) / "model.onnx", GRAPHS["with past"], WEIGHTS | {"head": head})
    with pytest.raises(benday.ModelError, match="nan for token 200"):
        next(benday.TextGenerator(tmp_path).tokens(PROMPT))


def test_tokens_need_neither_the_extra_nor_after_the_first_time_the_compiler(tmp_path):
    expected = list(benday.TextGenerator(write_folder(tmp_path, "builder")).tokens(PROMPT, 3))
    script = f"""
import sys
sys.modules.update(tokenizers=None, jinja2=None)
import benday
generator = benday.TextGenerator({str(tmp_path)!r})
assert list(generator.tokens({PROMPT}, 3)) == {expected}
assert not sys.modules.keys() & {{"onnx", "numpy.random", "benday.compiler"}}
generator.generate("text")
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "UnsupportedError: text needs the package 'tokenizers'" in errors
    assert "benday[text]" in errors
