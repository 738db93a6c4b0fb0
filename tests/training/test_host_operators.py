"""Training through nodes that Python computes, against ONNX Runtime and its finite differences."""

import numpy as np
import onnx
import pytest

import benday
from onnx_text import POISONED, parse
from single_nodes import peer_session

CONSTANTS = """<float[4] w = {0.5, 0.7, -0.6, 1.1}, float one = {1}, float half = {0.5},
    int64[1] first = {0}, int64[2] square = {2, 2}, int64[2] column = {-1, 1}, int64[1] ten = {10},
    int64[3] rows = {1, 1, -1}, int64[3] corners = {1, -1, 4}, int64 last = {2},
    float[4] box = {0, 0, 1, 1}, float[2] ones = {1, 1}, float[1] limit = {0.3}>"""


def model_of(nodes):
    """`v` has the weights in it. The loss weighs the elements of `y` by their number."""
    return parse(f"""g (float[N, 4] x) => (float loss) {CONSTANTS} {{
      v = Mul(x, w)  {nodes}
      size = Size(y)  length = Cast <to = 1> (size)  more = Add(length, one)
      waves = Sin(y)  total = ReduceSum <keepdims = 0> (waves)  loss = Div(total, more)
    }}""")


def batch(seed, rows=None):
    random = np.random.default_rng(seed)
    return {"x": random.normal(size=(rows or random.integers(5, 12), 4)).astype(np.float32)}


def by_differences(model, feeds, step=1e-3):
    """The loss and its gradient. ONNX Runtime has most of these operators for float32 only."""
    model, w = onnx.ModelProto.FromString(model.SerializeToString()), weights_of(model)

    def loss(shift):
        value = onnx.numpy_helper.from_array((w + shift).astype(np.float32), "w")
        model.graph.initializer[0].CopyFrom(value)
        return float(peer_session(model).run(None, feeds)[0])

    return loss(0), [(loss(x) - loss(-x)) / (2 * step) for x in step * np.eye(len(w))]


def weights_of(model):
    return onnx.numpy_helper.to_array(model.graph.initializer[0])


SUMS = "axis = Constant <value = int64[1] {1}> ()  sums = ReduceSum <keepdims = 0> (v, axis)"
MATRICES = "shape = Constant <value = int64[3] {-1, 2, 2}> ()  m = Reshape(v, shape)"
DETECTOR = f"""{SUMS}  place = Reshape(sums, column)  moved = Add(place, box)
    boxes = Reshape(moved, corners)  squares = Mul(sums, sums)  scores = Reshape(squares, rows)
    [choice] chosen = NonMaxSuppression(boxes, scores, ten, limit, limit)
    numbers = Gather <axis = 1> (chosen, last)  y = Gather(moved, numbers)"""
MODELS = {
    "Compress": f"{SUMS}  large = Less(sums, half)  y = Compress <axis = 0> (v, large)",
    "Compress, flat, by a short condition": f"""{SUMS}
        large = Less(sums, half)  y = Compress(v, large)""",
    "Unique": """both = Concat <axis = 0> (v, v)  values, at, back, counts = Unique(both)
        times = Cast <to = 1> (counts)  scaled = Mul(values, times)  y = Gather(scaled, back)""",
    "Unique rows, unsorted": """both = Concat <axis = 0> (v, x, v)
        y = Unique <axis = 0, sorted = 0> (both)""",
    "a size from Unique's counts": """signs = Sign(x)  values, at, back, counts = Unique(signs)
        flat = Reshape(v, column)  end = Gather(counts, first)  y = Slice(flat, first, end)""",
    "Microsoft's Unique": """shape = Constant <value = int64[1] {-1}> ()  flat = Reshape(v, shape)
        values, back, counts = com.microsoft.Unique(flat)  y = Gather(values, back)""",
    "NonMaxSuppression": DETECTOR,
    "Det": f"{MATRICES}  y = Det(m)",
    "Inverse": f"""{MATRICES}  bounded = Tanh(m)
        eye = Constant <value = float[2, 2] {{3, 0, 0, 3}}> ()
        regular = Add(bounded, eye)  y = com.microsoft.Inverse(regular)""",
}


@pytest.mark.parametrize("case", MODELS)
def test_a_host_operator_has_the_files_gradients_and_new_data_compiles_nothing(case):
    model = model_of(MODELS[case])
    session = benday.TrainingSession(model, "loss", trainable=["w"], options=POISONED)
    for seed in (0, 1, 4):
        _, expected = by_differences(model, batch(seed))
        np.testing.assert_allclose(session.gradients(batch(seed))["w"], expected, atol=2e-3)
        if seed == 0:
            compilations = session.compilations
    assert session.compilations == compilations


def test_a_singular_matrix_has_its_cofactors_for_a_gradient():
    model = parse("g (double[2, 2] x) => (double y) <double w = {1}> { v = Mul(x, w) y = Det(v) }")
    found = benday.TrainingSession(model, "y").gradients({"x": [[1.0, 2], [3, 6]]}, ["x"])
    np.testing.assert_allclose(found["x"], [[6, -3], [-2, 1]])


def test_a_step_that_chooses_nothing_has_no_gradient():
    session = benday.TrainingSession(model_of(DETECTOR), "loss", benday.SGD(lr=1), trainable=["w"])
    assert session.step({"x": np.zeros((3, 4), np.float32)}) == 0
    np.testing.assert_array_equal(session.weights()["w"], weights_of(model_of(DETECTOR)))


def test_a_step_whose_host_operator_fails_names_it_and_changes_nothing():
    model = model_of(DETECTOR.replace("ten, limit, limit", "ten, overlap, limit"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("overlap", 1, [1]))
    session = benday.TrainingSession(model, "loss", benday.Adam(), trainable=["w"])
    session.step(batch(0) | {"overlap": [0.5]})
    before = session.weights()["w"]
    with pytest.raises(benday.InputError, match=r"'choice'.*threshold is 2"):
        session.step(batch(0) | {"overlap": [2.0]})
    assert session.steps == 1
    np.testing.assert_array_equal(session.weights()["w"], before)


def test_probes_come_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(model_of(DETECTOR), tmp_path / "model.onnx")

    def gradient(seed):
        options = benday.Options(cache=True)
        session = benday.TrainingSession(tmp_path / "model.onnx", "loss", options=options)
        return session.gradients(batch(seed), ["w"])["w"]

    gradient(0)
    monkeypatch.setattr("benday.training.sources.OnnxSource.lower", None)
    np.testing.assert_allclose(
        gradient(1), by_differences(model_of(DETECTOR), batch(1))[1], atol=2e-3
    )


SCALE = """magnitudes = Abs(x)  top = ReduceMax <keepdims = 0> (magnitudes)"""
FLOAT_SIZES = {
    "Range": f"""{SCALE}  step = Div(half, top)  steps = Range(half, top, step)
        tall = Reshape(steps, column)  sums = ReduceSum(v, first)  y = Mul(tall, sums)""",
    "Resize": f"""{SCALE}  scale = Unsqueeze(top, first)  scales = Concat <axis = 0> (ones, scale)
        line = Reshape(v, rows)  y = Resize <mode = "linear"> (line, "", scales)""",
}


@pytest.mark.parametrize("case", FLOAT_SIZES)
def test_a_size_may_be_computed_as_a_float(case):
    model = model_of(FLOAT_SIZES[case])
    session = benday.TrainingSession(model, "loss", trainable=["w"], options=POISONED)
    for seed in (0, 1, 4):
        _, expected = by_differences(model, batch(seed))
        np.testing.assert_allclose(session.gradients(batch(seed))["w"], expected, atol=2e-3)
    assert session.compilations == 2


def test_a_float_that_gives_a_size_keeps_its_gradient_from_other_readers():
    model = model_of("""squares = Mul(v, v)  peak = ReduceMax <keepdims = 0> (squares)
        depth = Add(peak, one)  values = Constant <value = float[2] {0.5, 1}> ()
        hot = OneHot(first, depth, values)  y = Mul(hot, depth)""")
    session = benday.TrainingSession(model, "loss", trainable=["w"])
    _, expected = by_differences(model, batch(1))
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(session.gradients(batch(1))["w"], expected, atol=2e-3)


def positive(x, *, power):
    return x[x > 0] ** power, np.flatnonzero(x > 0), x[x < 0]


def positive_gradient(gradients, results, x, *, power):
    found = np.zeros_like(x)
    found[x > 0], found[x < 0] = gradients[0] * power * results[0] / x[x > 0], gradients[2]
    return [found]


USERS = model_of("[mine] a, at, b = local.Split <power = 2> (v)  y = Concat <axis = 0> (a, b)")


def test_a_users_operator_of_unknown_shapes_trains_with_their_gradient():
    lowerings = {"local.Split": benday.NumpyOperator(positive, gradient=positive_gradient)}
    session = benday.TrainingSession(USERS, "loss", trainable=["w"], lowerings=lowerings)
    same = model_of("s = Mul(v, v)  z = Sub(v, v)  up = Greater(v, z)  y = Where(up, s, v)")
    for seed in range(3):
        _, expected = by_differences(same, batch(seed))
        np.testing.assert_allclose(session.gradients(batch(seed))["w"], expected, atol=2e-3)
    assert session.compilations == 2


def test_a_users_operator_needs_a_gradient_only_if_one_passes_through_it():
    lowerings = {"local.Split": benday.NumpyOperator(positive)}
    with pytest.raises(benday.UnsupportedError, match="'mine' has no gradient"):
        benday.TrainingSession(USERS, "loss", lowerings=lowerings).gradients(batch(0), ["w"])
    choosing = model_of("""a, at, b = local.Split <power = 2> (v)
        flat = Reshape(v, column)  y = Gather(flat, at)""")
    session = benday.TrainingSession(choosing, "loss", trainable=["w"], lowerings=lowerings)
    x = batch(0)["x"]
    v = x * weights_of(choosing)
    expected = (np.cos(v) * x * (v > 0)).sum(0) / ((v > 0).sum() + 1)
    np.testing.assert_allclose(session.gradients({"x": x})["w"], expected, rtol=1e-5)


def test_a_network_behind_text_operators_trains():
    model = parse("""g (string[N] text) => (float loss) <float[3] w = {0.5, 0.7, -0.6}> {
        same = Identity(text)
        words = com.microsoft.Tokenizer <mark = 0, mincharnum = 1, pad_value = "#",
            separators = [" "]> (same)
        counts = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1,
            max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1, 2],
            pool_strings = ["red", "green", "blue"]> (words)
        v = MatMul(counts, w)  waves = Sin(v)  loss = ReduceSum <keepdims = 0> (waves) }""")
    session = benday.TrainingSession(model, "loss", benday.SGD(lr=0), trainable=["w"])
    compilations = set()
    for texts in (["red red blue", "green"], ["blue", "green and blue", "no red"]):
        feeds = {"text": np.array(texts, object)}
        loss, expected = by_differences(model, feeds)
        np.testing.assert_allclose(session.gradients(feeds)["w"], expected, atol=2e-3)
        assert session.step(feeds) == pytest.approx(loss, abs=1e-6)
        compilations.add(session.compilations)
    assert len(compilations) == 1


def test_a_fed_switch_leaves_no_if_in_the_step():
    model = parse("""g (float[N, 4] x, bool[1] flag) => (float loss)
        <float[4] w = {0.5, 0.7, -0.6, 1.1}> {
        y = If(flag) <then_branch = a () => (float[] p) { v = Mul(x, w)  p = Sin(v) },
                      else_branch = b () => (float[] q) { u = Add(x, w)  q = Cos(u) }>
        loss = ReduceMean <keepdims = 0> (y) }""")
    session = benday.TrainingSession(model, "loss", trainable=["w"])
    for seed in range(4):
        feeds = batch(seed) | {"flag": np.array([seed % 2 == 0])}
        _, expected = by_differences(model, feeds)
        np.testing.assert_allclose(session.gradients(feeds)["w"], expected, atol=2e-3)
        assert len(session.program.ir.graph_schedule()) == 1
    assert session.compilations == 2
