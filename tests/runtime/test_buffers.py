"""`run(..., into=)`."""

import itertools
import tracemalloc

import numpy as np
import pytest

import benday
from benday.runtime.buffers import writable_at_once
from onnx_text import parse

SIDE = 512
X = np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)
TEXT = "g (float[n, n] x) => (float[n, n] y, float[n, n] z) { y = Transpose(x)  z = Neg(x) }"


@pytest.fixture
def session():
    return benday.InferenceSession(parse(TEXT))


def test_large_outputs_take_no_memory_of_their_own(session):
    into = {"z": np.empty_like(X), "y": np.empty_like(X)}
    session.compile({"x": X.shape})
    tracemalloc.start()
    try:
        y, z = session.run(None, {"x": X}, into=into)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y is into["y"] and z is into["z"] and peak < X.nbytes
    np.testing.assert_array_equal([y, z], [X.T, -X])


@pytest.mark.parametrize("kind", ["the feed", "part of the feed", "strided", "unaligned"])
def test_any_other_buffer_gets_the_same_values(session, kind):
    room = np.zeros((2 * SIDE, SIDE), np.float32)
    x = room[:SIDE]
    x[...] = X
    buffer = {
        "the feed": x,
        "part of the feed": room[SIDE // 2 :][:SIDE],
        "strided": room[SIDE:].T,
        "unaligned": np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape),
    }[kind]
    y, z = session.run(None, {"x": x}, into={"y": buffer})
    assert y is buffer
    np.testing.assert_array_equal([y, z], [X.T, -X])


def test_a_model_that_is_cut_fills_its_buffer():
    session = benday.InferenceSession(parse("g (float[n] x) => (float[m] y) { y = Unique(x) }"))
    buffer = np.zeros(2, np.float32)
    session.run(None, {"x": [3, 1, 3]}, into={"y": buffer})
    assert buffer.tolist() == [1, 3]


def test_exactly_the_buffers_that_overlap_nothing_are_offered():
    memory = np.zeros((5, 1 << 15), np.uint8)
    parts = [memory[start:end] for start, end in itertools.combinations(range(6), 2)]
    for arrays in itertools.product(parts, repeat=3):
        apart = {
            position
            for position in range(2)
            if sum(np.shares_memory(arrays[position], other) for other in arrays) == 1
        }
        assert set(writable_at_once(arrays[:2], arrays[2:])) == apart


@pytest.mark.parametrize(
    ("into", "words"),
    [
        ({"w": X.copy()}, "no output named 'w'"),
        ({"y": np.broadcast_to(X, X.shape)}, "cannot be written"),
        ({"y": X[:-1].copy()}, r"its buffer is float32\[511, 512\]"),
        ({"y": X.astype(np.int32)}, "its buffer is int32"),
        ([X.copy()], "cannot be a list"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused(session, into, words):
    with pytest.raises(benday.InputError, match=words):
        session.run(None, {"x": X}, into=into)
