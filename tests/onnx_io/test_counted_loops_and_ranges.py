"""How exporters write `for`, `break` and `arange`."""

import numpy as np
import onnxruntime
import pytest

import benday
from onnx_text import floats, listed, parse, run, session_of


def by_peer(text, opset=21, **feeds):
    return listed(
        onnxruntime.InferenceSession(parse(text, opset).SerializeToString()).run(None, feeds)
    )


def doubling(step, outputs="float[N] y", stacked=""):
    names = ", ".join(output.split()[-1] for output in outputs.split(";"))
    return f"""
    g (float[1] x) => ({outputs.replace(";", ",")}) <int64 ten = {{10}}, float five = {{5}}> {{
      {names} = Loop(ten, , x)
          <body = b (int64 i, bool c, float[N] p) => (bool going, float[M] q{stacked}) {{
        {step}
        s = ReduceMax <keepdims = 0> (q)
        going = LessOrEqual(s, five)
      }}>
    }}"""


@pytest.mark.parametrize(
    "text",
    [
        doubling("q = Add(p, p)"),
        doubling("q = Add(p, p)", "float[N] y; float[T] peaks", ", float s"),
        doubling("twice = Add(p, p) q = Concat <axis = 0> (p, twice)"),
    ],
    ids=["native", "in stretches", "stepped by Python"],
)
def test_a_counted_loop_stops_when_its_body_says_so(text):
    results = run(session_of(text), x=floats(1))
    assert max(results[0]) == 8
    assert results == by_peer(text, x=floats(1))


def test_a_loop_that_breaks_has_the_gradient_of_the_trips_that_ran():
    session = benday.TrainingSession(
        parse("""
        g (float[1] x) => (float[1] y) <int64 ten = {10}, float five = {5}, float[1] w = {2}> {
          y = Loop(ten, , x) <body = b (int64 i, bool c, float[1] p) => (bool[1] d, float[1] q) {
            q = Mul(p, w)
            d = LessOrEqual(q, five)
          }>
        }"""),
        "y",
    )
    assert session.gradients({"x": floats(1)})["w"].tolist() == [3 * 2**2]


@pytest.mark.parametrize(
    "condition",
    [
        "Identity(c)",
        "Identity(yes)",
        "Constant <value = bool {1}> ()",
        "And(c, yes)",
        "Cast <to = 9> (c)",
    ],
)
def test_a_body_that_never_says_stop_makes_a_plain_loop_that_trains(condition):
    text = f"""
    g (float[1] x) => (float[3, 1] rows)
        <int64 three = {{3}}, bool yes = {{1}}, float[1] w = {{2}}> {{
      y, rows = Loop(three, , x)
          <body = b (int64 i, bool c, float[1] p) => (bool going, float[1] q, float[1] row) {{
        q = Mul(p, w)
        row = Identity(q)
        going = {condition}
      }}>
    }}"""
    gradients = benday.TrainingSession(parse(text), "rows").gradients({"x": floats(1)})
    assert gradients["w"].tolist() == [1 + 2 * 2 + 3 * 2**2]


def filled(sizes, value, between="Identity"):
    return f"""
    g (float[{sizes}] x) => (int64[R, K] y) {{
      shape = Shape(x)
      same = ConstantOfShape <value = float[1] {{{value}}}> (shape)
      mask = {between}(same)
      y = NonZero(mask)
    }}"""


@pytest.mark.parametrize("between", ["Identity", "Cast <to = 7> ", "Cast <to = 9> "])
@pytest.mark.parametrize("value", [1, 0, 0.5])
def test_non_zero_of_a_constant_of_shape_needs_no_cut(value, between):
    text = filled("A, 2, B", value, between)
    session = benday.InferenceSession(benday.load(parse(text)))
    for shape in [(3, 2, 4), (1, 2, 1), (50, 2, 20)]:
        x = np.zeros(shape, np.float32)
        assert run(session, x=x) == by_peer(text, x=x)
    assert session.compilations == 1


@pytest.mark.parametrize("size", [0, 5, 3000])
@pytest.mark.parametrize("is_open", [False, True])
def test_non_zero_counts_to_any_size(size, is_open):
    session = session_of(filled("N" if is_open else size, 1))
    assert run(session, x=np.zeros(size, np.float32)) == [[list(range(size))]]


def test_positions_from_non_zero_train_at_every_length():
    text = """
    g (float[N] x) => (float[N] y) <float[4] table = {1, 2, 3, 4}> {
      shape = Shape(x)
      ones = ConstantOfShape <value = int64[1] {1}> (shape)
      found = NonZero(ones)
      column = Transpose <perm = [1, 0]> (found)
      places = Squeeze <axes = [1]> (column)
      rows = Gather(table, places)
      y = Mul(x, rows)
    }"""
    session = benday.TrainingSession(parse(text, 9), "y")
    assert session.gradients({"x": floats(5, 6)})["table"].tolist() == [5, 6, 0, 0]
    assert session.gradients({"x": floats(5, 6, 7)})["table"].tolist() == [5, 6, 7, 0]
