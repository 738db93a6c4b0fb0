"""Training where a size depends on data, against ONNX Runtime and its finite differences."""

import numpy as np
import onnx.numpy_helper
import pytest

import benday
from onnx_text import POISONED, parse
from single_nodes import peer_session

CONSTANTS = """<double[2] w = {0.5, 0.7}, double one = {1}, int64 four = {4}, int64[1] first = {0},
    float half = {0.5}, bool yes = {1}>"""


def shrinking(start, stack, count="", drop=""):
    """A Loop that stacks its state for as long as that is large."""
    return f"""
    {stack}_peak = ReduceMax <keepdims = 0> ({start})  {stack}_large = Greater({stack}_peak, one)
    [{stack}_loop] {stack}_last, {stack} = Loop("{count}", {stack}_large, {start}) <body = trip (
        int64 i, bool c, double[2] h) => (bool going, double[2] next, double[2] row) {{
      {drop or "kept = Identity(h)"}
      next = Mul(kept, w)  peak = ReduceMax <keepdims = 0> (next)  going = Greater(peak, one)
      row = Identity(next)
    }}>"""


def model_of(nodes, functions=""):
    """The loss weighs `y` by its length, so that rows of zeros would not go unnoticed."""
    return parse(f"""g (double[2] x) => (double loss, double[] y) {CONSTANTS} {{
      {nodes}
      size = Size(y)  length = Cast <to = 11> (size)  more = Add(length, one)
      waves = Sin(y)  total = ReduceSum <keepdims = 0> (waves)  loss = Div(total, more)
    }} {functions}""")


def by_onnx_runtime(model, feeds, w):
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(w, "w"))
    return peer_session(model).run(None, feeds)


def assert_trains(nodes, functions="", scales=(5, 30, 0.5)):
    model, loss = model_of(nodes, functions), "loss"
    session = benday.TrainingSession(model, loss, benday.SGD(), options=POISONED)
    w = session.weights()["w"]
    for scale in scales:
        feeds = {"x": np.array([1.3, 1.1]) * scale}
        ends = [
            [by_onnx_runtime(model, feeds, w + s * x)[0] for x in np.eye(2)] for s in (1e-6, -1e-6)
        ]
        np.testing.assert_allclose(
            session.gradients(feeds)["w"], np.subtract(*ends) / 2e-6, atol=1e-6
        )
    return session


def test_a_loop_that_stops_on_its_data_is_compiled_once_for_all_lengths():
    session = assert_trains(shrinking("x", "y"), scales=(5, 30, 9, 100))
    assert session.compilations == 2
    with pytest.raises(benday.InputError, match="depend on its data"):
        session.compile({"x": [2]})


COUNT = "top = ReduceMax <keepdims = 0> (x)  n = Cast <to = 7> (top)"
MODELS = {
    "with a maximum, or no trip": shrinking("x", "y", "four"),
    "two in a row": shrinking("x", "a")
    + "b = ReduceSum <keepdims = 0> (a, first)"
    + shrinking("b", "y"),
    "a computed count": f"""{COUNT}
        last, y = Loop(n, yes, x) <body = trip (int64 i, bool c, double[2] h)
            => (bool going, double[2] next, double[2] row) {{
          going = Identity(c)  next = Mul(h, w)  row = Identity(next) }}>""",
    "a computed slice": f"""{COUNT}  end = Unsqueeze(n, first)  v = Mul(x, w)
        long = Concat <axis = 0> (v, w, v, w, v)  y = Slice(long, first, end)""",
    "a mask": """v = Mul(x, w)  both = Concat <axis = 0> (v, x)  large = Greater(both, one)
        places = NonZero(large)  y = Gather(both, places)""",
    "in a branch": f"""top = ReduceMax <keepdims = 0> (x)  large = Greater(top, one)
        y = If(large) <then_branch = a () => (double[] rows) {{ {shrinking("x", "rows")} }},
                       else_branch = b () => (double[] v) {{ v = Mul(x, w) }}>""",
}


@pytest.mark.parametrize("case", MODELS)
def test_sizes_that_depend_on_data_have_the_files_gradients(case):
    assert_trains(MODELS[case], scales=(5, 0.5))


def test_each_call_of_a_function_has_its_own_length():
    assert_trains(
        """a = local.shrink(x, w, one)  v = Mul(x, x)  b = local.shrink(v, w, one)
        y = Concat <axis = 0> (a, b)""",
        f"<function> shrink (x, w, one) => (y) {{ {shrinking('x', 'y')} }}",
        scales=[5],
    )


def test_the_length_follows_the_weights():
    model, feeds = model_of(shrinking("x", "y")), {"x": np.array([9.0, 7.0])}
    session = benday.TrainingSession(model, "loss", benday.SGD(lr=1e-3))
    for w in ([0.5, 0.7], [0.9, 0.2]):
        session.set_weights({"w": np.array(w)})
        loss, y = by_onnx_runtime(model, feeds, np.array(w))
        np.testing.assert_allclose(session.run(["y"], feeds)[0], y)
        assert session.step(feeds) == pytest.approx(loss)


def test_a_loop_stops_by_the_dropout_of_its_own_step():
    model = model_of(shrinking("x", "y", drop="kept = Dropout(h, half, yes)"))
    session, lengths = benday.TrainingSession(model, "loss", benday.SGD(lr=0)), set()
    for _ in range(12):
        (y,) = session.step({"x": np.array([9.0, 7.0])}, ["y"])
        assert (y.max(1) > 1).tolist() == [True] * (len(y) - 1) + [False]
        lengths.add(len(y))
    assert len(lengths) > 2


def test_a_length_that_may_differ_in_each_outer_trip_is_refused():
    model = model_of(f"""
        [outer] y = Loop(four, yes, x) <body = again (int64 j, bool d, double[2] s)
            => (bool on, double[2] sum) {{
          on = Identity(d)  {shrinking("s", "a")}  sum = ReduceSum <keepdims = 0> (a, first) }}>""")
    with pytest.raises(benday.UnsupportedError, match=r"(?s)'outer'.*'a_loop'.*fixed number"):
        benday.TrainingSession(model, "loss").gradients({"x": np.array([9.0, 7.0])})


def listing(readers, start="SequenceEmpty <dtype = 11> ()"):
    return f"""start = {start}
    last, list = Loop("", yes, x, start) <body = trip (
        int64 i, bool c, double[2] h, seq(double[]) a
    ) => (bool going, double[2] next, seq(double[]) b) {{
      next = Mul(h, w)  peak = ReduceMax <keepdims = 0> (next)  going = Greater(peak, one)
      b = SequenceInsert(a, next)
    }}>
    {readers}"""


LISTS = {
    "stacked": listing("y = ConcatFromSequence <axis = 1, new_axis = 1> (list)"),
    "joined, after a first element": listing(
        "y = ConcatFromSequence <axis = -1> (list)", "SequenceConstruct(w)"
    ),
    "indexed": listing("""n = SequenceLength(list)  at = Div(n, four)  y = SequenceAt(list, at)"""),
}


@pytest.mark.parametrize("case", LISTS)
def test_a_loop_that_fills_a_list_trains(case):
    assert assert_trains(LISTS[case], scales=(5, 30)).compilations == 2
