"""The sequences that PyTorch writes for `unbind`, and for a list that a scripted loop fills."""

import numpy as np
import pytest

import benday
from onnx_text import POISONED, listed, parse, session_of
from single_nodes import peer_session

RECURRENT = """
g (float[B, L, 2] x, float[B, 2] start) => (float[] y, float[] sums)
  <float[2] w = {0.5, -0.7}, int64 one = {1}, bool yes = {1}> {
  rows = SplitToSequence <axis = 1, keepdims = 0> (x, one)
  count = SequenceLength(rows)
  empty = SequenceEmpty()
  states, last, totals = Loop(count, yes, empty, start, empty) <body = step (
      int64 trip, bool going, seq(float[]) a, float[] h, seq(float[]) b
  ) => (bool still, seq(float[]) more_a, float[] next, seq(float[]) more_b) {
    row = SequenceAt(rows, trip)
    scaled = Mul(h, w)
    total = Add(scaled, row)
    next = Tanh(total)
    more_a = SequenceInsert(a, next)
    more_b = SequenceInsert(b, total)
    still = Identity(going)
  }>
  y = ConcatFromSequence <axis = 1, new_axis = 1> (states)
  sums = ConcatFromSequence <axis = -1, new_axis = 1> (totals)
}"""


def feeds_of(length):
    random = np.random.default_rng(length)
    shapes = {"x": (3, length, 2), "start": (3, 2)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_agrees(session, model, feeds):
    for ours, theirs in zip(session.run(None, feeds), peer_session(model).run(None, feeds)):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def recurrent(*changes):
    text = RECURRENT
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return parse(text)


def test_a_scripted_recurrence_is_one_program_for_all_lengths():
    session = benday.InferenceSession(recurrent(), options=POISONED)
    for length in (5, 9, 2):
        assert_agrees(session, recurrent(), feeds_of(length))
    assert session.compilations == 1
    y, states, rows = session.run(["y", "states", "rows"], feeds := feeds_of(4))
    assert listed(states) == y.swapaxes(0, 1).tolist()
    assert listed(rows) == feeds["x"].swapaxes(0, 1).tolist()


def test_a_scripted_recurrence_has_gradients():
    feeds, w = feeds_of(5), np.array([0.5, -0.7])
    state, slope, expected = feeds["start"], 0, 0
    for row in feeds["x"].swapaxes(0, 1):
        state, slope = np.tanh(state * w + row), state + w * slope
        slope = slope * (1 - state**2)
        expected += slope.sum(0)
    gradients = benday.TrainingSession(recurrent(), loss="y").gradients(feeds)
    np.testing.assert_allclose(gradients["w"], expected, rtol=1e-4)


def test_a_scripted_recurrence_loads_as_one_graph():
    assert_agrees(benday.InferenceSession(benday.load(recurrent())), recurrent(), feeds_of(6))


@pytest.mark.parametrize(
    "changes",
    [
        [
            ("SequenceInsert(a, next)", "SequenceInsert(a, next, zero)"),
            ("<fl", "<int64 zero = {0}, fl"),
        ],
        [("yes, empty,", "yes, first,"), ("  count =", "first = SequenceConstruct(start) count =")],
        [("axis = 1, new_axis = 1", "axis = 1")],
        [("scaled = Mul(h, w)", "n = SequenceLength(a) f = Cast <to = 1> (n) scaled = Mul(h, f)")],
        [("Identity(going)", "Less(trip, one)")],
        [("(x, one)", "(x, computed)"), ("  rows =", "computed = Abs(one) rows =")],
    ],
    ids=["prepended", "not empty", "concatenated", "read inside", "stops early", "computed split"],
)
def test_other_uses_of_the_lists_keep_their_meaning(changes):
    model = recurrent(*changes)
    assert_agrees(benday.InferenceSession(model, options=POISONED), model, feeds_of(4))


def test_the_elements_of_a_list_that_is_not_stacked_may_differ_in_shape():
    model = parse("""g (float[1] x, int64 n) => (float[] y, float[] last, seq(float[]) list)
        <bool yes = {1}, int64 end = {-1}> {
      empty = SequenceEmpty()
      longest, list = Loop(n, yes, x, empty) <body = step (
          int64 trip, bool going, float[N] h, seq(float[]) a
      ) => (bool going, float[M] next, seq(float[]) b) {
        next = Concat <axis = 0> (h, x)
        b = SequenceInsert(a, next)
      }>
      y = ConcatFromSequence <axis = 0> (list)
      last = SequenceAt(list, end)
    }""")
    results = benday.InferenceSession(model).run(None, {"x": np.float32([7]), "n": np.array(2)})
    assert listed(results) == [[7] * 5, [7] * 3, [[7] * 2, [7] * 3]]


@pytest.mark.parametrize("rows", ["2", "N"])
@pytest.mark.parametrize(
    ("split", "shape"), [("int64 s = {1}", (3,)), ("int64[2] s = {1, 1}", (1, 3))]
)
def test_only_a_scalar_split_of_one_drops_the_axis(rows, split, shape):
    session = session_of(f"""g (float[{rows}, 3] x) => (seq(float[]) y) <{split}> {{
      y = SplitToSequence <keepdims = 0> (x, s)
    }}""")
    (pieces,) = session.run(None, {"x": np.ones((2, 3), np.float32)})
    assert [piece.shape for piece in pieces] == [shape] * 2


def test_a_body_may_reuse_the_name_of_the_split_tensor():
    model = recurrent(("float[] h,", "float[] x,"), ("Mul(h, w)", "Mul(x, w)"))
    results = benday.InferenceSession(model).run(None, feeds_of(4))
    for ours, theirs in zip(results, peer_session(recurrent()).run(None, feeds_of(4))):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
