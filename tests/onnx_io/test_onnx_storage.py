"""Storage that a planner is tempted to share, through ONNX files."""

import numpy as np
import onnx
import pytest

import benday
from onnx_text import POISONED, floats, parse, run, session_of


def test_outputs_that_alias_the_feed_are_copies():
    session = session_of("""
    g (float[4] x) => (float[4] x, float[4] same, float[2, 2] square, float[4] positive)
        <int64[2] shape = {2, 2}> {
      same = Identity(x)  square = Reshape(x, shape)  positive = Relu(x)
    }""")
    feed, kept = np.empty(4, np.float32), []
    for value in (1, 2, 3):
        feed[:] = value
        kept.append(session.run(None, {"x": feed}))
    for value, results in enumerate(kept, 1):
        assert all((x == value).all() and not np.shares_memory(x, feed) for x in results)


def test_half_of_a_split_outlives_its_negation():
    session = session_of("""
    g (float[8] x) => (float[4] y) {
      a, unused = Split <num_outputs = 2> (x)
      c = Neg(a)  square = Mul(a, a)  sum = Add(c, square)  y = Mul(sum, c)
    }""")
    assert run(session, x=range(1, 9)) == [[0, -4, -18, -48]]


@pytest.mark.parametrize("step", [1, -1])
def test_a_view_s_reader_does_not_overwrite_what_another_reads(step):
    nodes = ["r = Reshape(t, shape) p = Relu(r)", "q = Mul(t, three)"][::step]
    session = session_of(f"""
    g (float[4] x) => (float[2, 2] p, float[4] q)
        <int64[2] shape = {{2, 2}}, float three = {{3}}> {{
      t = Neg(x) {" ".join(nodes)}
    }}""")
    assert run(session, x=floats(1, -2, 3, -4)) == [[[0, 2], [0, 4]], [-3, 6, -9, 12]]


def test_an_image_is_flattened_and_restored_at_any_size():
    session = session_of("""
    g (uint8[1, 3, H, W] x) => (uint8[1, 3, H, W] y) {
      shape = Shape(x)  flat = Flatten(x)  y = Reshape(flat, shape)
    }""")
    for height, width in [(2, 2), (8, 8), (3, 5), (5, 3), (2, 2)]:
        x = np.arange(3 * height * width, dtype=np.uint8).reshape(1, 3, height, width)
        assert run(session, x=x) == [x.tolist()]
    assert session.compilations == 1


@pytest.mark.parametrize(("wide", "narrow"), [(6, 2), (1, 3), (7, 6), (7, 5), (1, 16)])
def test_a_narrowing_cast_writes_nothing_past_a_last_lone_element(wide, narrow):
    source, target = map(onnx.helper.tensor_dtype_to_np_dtype, (wide, narrow))
    for size in (9, 17, 33, 49):
        model = parse(
            f"g (float[{size}] x) => (float[{size}] y) {{ y = Cast <to = {narrow}> (x) }}"
        )
        model.graph.input[0].type.tensor_type.elem_type = wide
        x = np.arange(size).astype(source)
        (y,) = benday.InferenceSession(model, options=POISONED).run(None, {"x": x})
        np.testing.assert_array_equal(y, x.astype(target), strict=True)
