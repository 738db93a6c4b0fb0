"""Editing a sequence on the host costs the same however long it is."""

import random

import numpy as np
import pytest

from benday.onnx_io.ropes import Rope
from counting import calls, peak_bytes
from onnx_text import session_of


def test_ropes_agree_with_lists_and_keep_their_old_versions(monkeypatch):
    monkeypatch.setattr("benday.onnx_io.ropes._WIDEST", 4)
    chance, elements = random.Random(0), list(range(30))
    versions = [(Rope.of(elements), elements)]
    for step in range(900):
        rope, elements = versions[-1]
        if elements and chance.random() < (0.9 if 300 < step < 650 else 0.3):
            at = chance.choice([0, len(elements) - 1, chance.randrange(len(elements))])
            assert rope[at] == elements[at]
            versions.append((rope.erased(at), elements[:at] + elements[at + 1 :]))
        else:
            at = chance.choice([0, len(elements), chance.randint(0, len(elements))])
            versions.append((rope.inserted(at, step), [*elements[:at], step, *elements[at:]]))
    assert any(not elements for _, elements in versions)
    assert all(list(rope) == each and len(rope) == len(each) for rope, each in versions)


def test_an_edit_copies_little_of_a_long_rope():
    rope = Rope.of([None] * 100_000)
    assert peak_bytes(lambda: rope.inserted(100_000, 1).inserted(0, 1).erased(50_000)) < 20_000


@pytest.mark.parametrize("type", ["float", "float16"])
def test_a_loop_edits_a_sequence_in_calls_in_proportion_to_its_trips(type):
    session = session_of(f"""
        g (int64 trips, {type}[1] x, seq({type}[1]) start) => (seq({type}[1]) s, seq({type}[1]) old)
        <bool always = {{1}}, int64 zero = {{0}}> {{
            last, s = Loop(trips, always, x, start) <body = step
                (int64 t, bool more, {type}[1] h, seq({type}[1]) a)
                => (bool still, {type}[1] next, seq({type}[1]) d) {{
                still = Identity(more)
                next = Add(h, x)
                b = SequenceInsert(a, next)
                c = SequenceInsert(b, x, zero)
                first = SequenceAt(a, zero)
                e = SequenceInsert(c, first)
                d = SequenceErase(e)
            }}>
            old = Identity(start)
        }}""")
    one = np.ones(1, np.float32 if type == "float" else np.float16)

    def run(trips):
        s, old = session.run(None, {"trips": np.array(trips), "x": one, "start": [0 * one]})
        assert [x.item() for x in s] == [1] * trips + [0, *range(2, trips + 2)]
        assert {x.dtype for x in s} == {one.dtype}
        assert old == [0]

    run(3)
    assert calls(lambda: run(100)) < 11 * calls(lambda: run(10))
