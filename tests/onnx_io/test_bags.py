"""Loops that reduce the rows between offsets, in the forms of PyTorch's EmbeddingBag."""

import numpy as np
import pytest

import benday
from onnx_text import POISONED, parse
from single_nodes import peer_session

TABLE = np.float32([[1, -2], [3, 0.5], [-1, 4], [2, 1]])

HEAD = f"""g (int64[N] ids, int64[B] offsets) => (float[B, 2] y)
  <float[4, 2] table = {{{", ".join(map(str, TABLE.flat))}}}, int64[1] first = {{0}},
   int64[1] next = {{1}}, int64[1] flat = {{-1}}, int64[1] far = {{9999}}, int64 zero = {{0}},
   int64 one = {{1}}, bool yes = {{1}}, float[1, 2] zeros = {{0, 0}}, int64[0] nothing = {{}}> {{
  length = Shape(ids)  bounds = Concat <axis = 0> (offsets, length)  count = Size(offsets)"""

SLICING = f"""{HEAD}
  ends = Slice(bounds, next, far)
  y = Loop(count, yes) <body = bag (int64 i, bool c) => (bool going, float[2] row) {{
    a = Gather(bounds, i)  b = Gather(ends, i)
    start = Unsqueeze(a, first)  end = Unsqueeze(b, first)
    own = Slice(ids, start, end)  rows = Gather(table, own)
    row = REDUCE <keepdims = 0> (rows, first)  going = Identity(yes)
  }}>
}}"""

FILTERING = f"""{HEAD}
  all = Gather(table, ids)  empty = SequenceEmpty()  any = Less(zero, count)
  done, list = Loop("", any, zero, empty) <body = bag (int64 t, bool c, int64 i, seq(float[]) old)
      => (bool going, int64 after, seq(float[]) new) {{
    after = Add(i, one)  start = Gather(bounds, i)  end = Gather(bounds, after)
    some = Less(start, end)
    stop, places = Loop("", some, start, nothing) <body = word (
        int64 u, bool d, int64 j, int64[K] found) => (bool on, int64 k, int64[L] more) {{
      id = Gather(ids, j)  pads = Equal(id, one)  counts = Not(pads)
      more = If(counts) <
        then_branch = add () => (int64[] longer) {{
          place = Reshape(j, flat)  longer = Concat <axis = 0> (found, place) }},
        else_branch = skip () => (int64[] same) {{ same = Identity(found) }}>
      k = Add(j, one)  on = Less(k, end)
    }}>
    size = Size(places)  none = Equal(size, zero)
    row = If(none) <
      then_branch = blank () => (float[] z) {{ z = Identity(zeros) }},
      else_branch = full () => (float[] r) {{
        rows = Gather(all, places)  r = REDUCE(rows, first) }}>
    new = SequenceInsert(old, row)  going = Less(after, count)
  }}>
  y = ConcatFromSequence <axis = 0> (list)
}}"""

BATCHES = [([0, 3, 1, 2, 2, 1], [0, 3, 3, 5]), ([2, 1, 0, 3, 3], [1, 2, 5])]


def feeds_of(ids, offsets):
    return {"ids": np.int64(ids), "offsets": np.int64(offsets)}


def gradient_of_the_sum(ids, offsets, operator, padding):
    gradient = np.zeros_like(TABLE)
    for bag in np.split(np.int64(ids), offsets)[1:]:
        if (bag := bag[bag != padding]).size and operator == "ReduceMax":
            gradient[bag[TABLE[bag].argmax(0)], [0, 1]] += 1
        elif bag.size:
            np.add.at(gradient, bag, 1 / bag.size if operator == "ReduceMean" else 1)
    return gradient


@pytest.mark.parametrize(
    ("text", "operator", "padding"),
    [(SLICING, "ReduceSum", None), (FILTERING, "ReduceMean", 1), (FILTERING, "ReduceMax", 1)],
    ids=["sum", "mean", "max"],
)
def test_bags_are_one_program_for_all_offsets(text, operator, padding):
    model = parse(text.replace("REDUCE", operator))
    inference = benday.InferenceSession(model, options=POISONED)
    training = benday.TrainingSession(model, "y", options=POISONED)
    for batch in BATCHES:
        feeds = feeds_of(*batch)
        np.testing.assert_allclose(inference.run(None, feeds), peer_session(model).run(None, feeds))
        expected = gradient_of_the_sum(*batch, operator, padding)
        np.testing.assert_allclose(training.gradients(feeds)["table"], expected)
    assert inference.compilations == training.compilations == 1
    assert not training.program.ir.ops_of_type("Loop")


def test_bad_offsets_and_ids_are_refused():
    session = benday.InferenceSession(parse(SLICING.replace("REDUCE", "ReduceSum")))
    with pytest.raises(benday.InputError, match="offsets must not decrease"):
        session.run(None, feeds_of([0, 1, 2, 3], [0, 3, 1]))
    with pytest.raises(benday.InputError, match="out of the range"):
        session.run(None, feeds_of([0, 1, 7, 3], [0, 1, 3]))
    assert session.run(None, feeds_of([7, 1, 2, 3], [1, 2, 4]))[0][0].tolist() == [3, 0.5]


def test_slices_that_may_overlap_keep_their_meaning():
    text = SLICING.replace("REDUCE", "ReduceSum").replace("Gather(ends, i)", "Add(a, count)")
    model, feeds = parse(text), feeds_of([0, 3, 1, 2, 2, 1], [1, 2, 3])
    ours = benday.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(ours, peer_session(model).run(None, feeds))


def over_offsets(body, trips):
    return parse(f"""g (float[N, 2] x, int64[K] offsets) => (y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis = {{0}}, int64[1] far = {{99}}> {{
        count = Size(offsets)  bags = Sub(count, one)
        y = Loop({trips}, "") <body = step (int64 i, bool more) => (bool still, r) {{
            still = Identity(more)  o = Gather(offsets, i)  start = Unsqueeze(o, axis)  {body}
        }}>
    }}""")


def test_a_branch_that_data_chooses_may_take_overlapping_suffixes():
    body = """used = GreaterOrEqual(o, zero)
        r = If(used) <then_branch = a () => (p) {
            rows = Slice(x, start, far, axis)  p = ReduceSum <keepdims = 0> (rows, axis)
        }, else_branch = b () => (q) { q = Constant <value = float[2] {0, 0}> () }>"""
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    session = benday.InferenceSession(over_offsets(body, "count"))
    (sums,) = session.run(None, {"x": x, "offsets": [0, 2, -1, 4]})
    np.testing.assert_array_equal(sums, [x.sum(0), x[2:].sum(0), [0, 0], x[4:].sum(0)])


def test_a_branch_still_guards_a_division():
    body = """j = Add(i, one)  p = Gather(offsets, j)  end = Unsqueeze(p, axis)  n = Sub(p, o)
        rows = Slice(x, start, end, axis)  total = ReduceSum <keepdims = 0> (rows, axis)
        filled = Greater(n, zero)
        share = If(filled) <then_branch = a () => (u) { u = Div(count, n) },
            else_branch = b () => (v) { v = Identity(zero) }>
        factor = Cast <to = 1> (share)  r = Mul(total, factor)"""
    session = benday.InferenceSession(over_offsets(body, "bags"))
    (y,) = session.run(None, {"x": np.ones((6, 2), np.float32), "offsets": [0, 2, 2, 6]})
    np.testing.assert_array_equal(y, [[4, 4], [0, 0], [4, 4]])
