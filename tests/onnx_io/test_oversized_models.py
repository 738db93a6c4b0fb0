"""What is too large is refused from its shapes and counts, before it takes memory."""

import numpy as np
import onnx
import pytest

import benday
from benday.onnx_io.file import serialized
from counting import calls, peak_bytes
from onnx_text import parse, run, session_of

TWICE = "h{next} = Concat <axis = 0> (h{n}, h{n})"
WITH_NEGATIVE = "m{n} = Neg(h{n}) h{next} = Concat <axis = 0> (h{n}, m{n})"


def doubling(level, ending):
    levels = " ".join(level.format(n=n, next=n + 1) for n in range(44))
    return session_of(f"g () => (int64[n] y) <int64[3] h0 = {{1, 2, 3}}> {{ {levels} {ending} }}")


@pytest.mark.parametrize("level", [TWICE, WITH_NEGATIVE])
def test_a_constant_that_outgrows_the_machine_is_refused_by_its_node(level):
    session = doubling(level, "y = Identity(h44)")

    def refuse():
        with pytest.raises(benday.Error, match=r"(?s)node '[hm]\d+'.* would take .*hint"):
            session.run(None, {})

    refuse()
    assert peak_bytes(refuse) < 32 << 20


def test_the_shape_of_such_a_constant_needs_none_of_it():
    assert run(doubling(TWICE, "y = Shape(h44)")) == [[3 << 44]]


@pytest.mark.parametrize("start", [1, (3 << 43) - 2])
def test_a_slice_of_such_a_constant_needs_only_its_part(start):
    ending = f"""start = Constant <value_ints = [{start}]> ()
        end = Constant <value_ints = [{start + 5}]> ()
        y = Slice(h44, start, end)"""
    assert run(doubling(TWICE, ending)) == [list(np.arange(start, start + 5) % 3 + 1)]


def chain(count):
    return " ".join(f"h{n + 1} = Neg(h{n})" for n in range(count))


def test_a_long_file_is_refused_without_a_call_for_each_node(monkeypatch, tmp_path):
    monkeypatch.setattr(serialized, "MOST_NODES", 2000)
    for count in (2000, 2001):
        model = parse(f"g (float h0) => (float h{count}) {{ {chain(count)} }}")
        onnx.save(model, tmp_path / f"{count}.onnx")

    def refuse():
        with pytest.raises(benday.ModelError, match=r"(?s)2001.onnx' has more than 2,000 .*Loop"):
            benday.InferenceSession(tmp_path / "2001.onnx")

    benday.InferenceSession(tmp_path / "2000.onnx")
    assert calls(refuse) < 2000


def test_the_nodes_of_subgraphs_count(monkeypatch):
    monkeypatch.setattr(serialized, "MOST_NODES", 10)
    branch = f"b () => (float h5) {{ {chain(5)} }}"
    with pytest.raises(benday.ModelError, match="more than 10 nodes"):
        session_of(f"""g (bool c, float h0) => (float y) {{
            y = If(c) <then_branch = {branch}, else_branch = {branch}>
        }}""")
