"""Between nodes a half-precision value is float32. Only a Cast or an output rounds it."""

import dataclasses
import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import benday
from benday import ops
from benday.ops.prepared import PACKINGS
from benday.passes.simplify import simplify
from every_option import EVERY_OPTION, option_id
from onnx_text import parse
from operator_cases import CASES
from reference import interpret

SOME_OPTIONS = [EVERY_OPTION[n] for n in (0, 1, 4, 8, 15)]
with_options = pytest.mark.parametrize("options", SOME_OPTIONS, ids=option_id)


def halves(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float16)


def model_of(text, dtype="float16", **weights):
    """`half` in the text stands for `dtype`, which the weights of floats take too."""
    model = parse(text.replace("half", dtype.removesuffix("32")))
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float16).astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def run(model, options=SOME_OPTIONS[0], names=None, lowerings=None, **feeds):
    return benday.InferenceSession(model, options=options, lowerings=lowerings).run(names, feeds)


def by_peer(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


NORMALIZATIONS = {
    "root mean square": "c = Identity(x)",
    "layer": "m = ReduceMean(x, last) c = Sub(x, m)",
}


@with_options
@pytest.mark.parametrize("kind", NORMALIZATIONS)
def test_a_spelled_out_normalization_survives_a_large_activation(kind, options):
    text = f"""g (half[N, 16] x) => (half[N, 16] y) {{
      {NORMALIZATIONS[kind]}
      squares = Pow(c, two)
      mean = ReduceMean(squares, last)
      safe = Add(mean, epsilon)
      root = Sqrt(safe)
      y = Div(c, root)
    }}"""
    model, x = model_of(text, two=2.0, epsilon=1e-6, last=[-1]), halves(3, 16)
    x[:, 5] = [300, -3000, 60000]
    (y,) = run(model, options, x=x)
    assert y.dtype == np.float16 and (abs(y[:, 5]) > 3).all()
    np.testing.assert_allclose(y, by_peer(model, x=x)[0], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_every_row_has_an_element_that_reaches_its_maximum(options):
    text = """g (half[N, 16] x) => (bool[N, 16] y) {
      a = Mul(x, factor) top = ReduceMax(a, last) y = GreaterOrEqual(a, top)
    }"""
    model, x = model_of(text, factor=0.3, last=[-1]), halves(64, 16)
    expected = x == x.max(1, keepdims=True)
    np.testing.assert_array_equal(run(model, options, x=x)[0], expected)
    y, a, top = run(model, options, ["y", "a", "top"], x=x)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(a, x * np.float16(0.3))
    np.testing.assert_array_equal(top, a.max(1, keepdims=True))


POOLED = {
    "tokens": (
        """g (half[2, 9, 8] x) => (half[2, 1, 6] y) {
          p = MatMul(x, w) h = Add(p, b) y = ReduceMax(h, tokens)
        }""",
        (2, 9, 8),
        {"w": halves(8, 6), "b": halves(6), "tokens": [1]},
    ),
    "image": (
        """g (half[2, 3, 8, 8] x) => (half[2, 6, 3, 3] y) {
          h = Conv(x, w, b) gate = Sigmoid(h) a = Mul(h, gate)
          y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        }""",
        (2, 3, 8, 8),
        {"w": halves(6, 3, 3, 3), "b": halves(6)},
    ),
}


@with_options
@pytest.mark.parametrize("kind", POOLED)
def test_a_maximum_passes_on_the_float32_gradient(kind, options):
    text, shape, weights = POOLED[kind]
    half, single = (
        benday.TrainingSession(model_of(text, dtype, **weights), "y", options=options).gradients(
            {"x": halves(*shape).astype(dtype)}
        )
        for dtype in ("float16", "float32")
    )
    assert abs(single["b"]).min() > 0.1
    for name in ("w", "b"):
        assert half[name].dtype == np.float16
        np.testing.assert_allclose(half[name], single[name], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", POOLED)
def test_recomputed_values_are_those_of_the_forward_pass(kind):
    text, shape, weights = POOLED[kind]
    found = []
    for dtype in ("float16", "float32"):
        ir = benday.load(model_of(text, dtype, **weights), training=True)
        nodes = {node for op in ir.main.ops[:3] for node in op.nodes}
        ir.main.outputs = benday.grad(ir.main["y"], [ir.main["b"], ir.main["h"]], recompute=nodes)
        found.append(run(ir, x=halves(*shape).astype(dtype)))
    for half, single in zip(*found):
        np.testing.assert_allclose(half, single, rtol=1e-3, atol=1e-5)


def test_fetching_a_tensor_changes_nothing_that_is_learned():
    text, shape, weights = POOLED["tokens"]
    learned = []
    for names in (None, ["h", "p"]):
        session = benday.TrainingSession(model_of(text, **weights), "y", benday.SGD(0.1))
        fetched = session.step({"x": halves(*shape)}, names)
        learned.append(session.weights()["b"])
    assert [x.dtype for x in (*fetched, *learned)] == [np.float16] * 4
    np.testing.assert_array_equal(*learned)
    np.testing.assert_allclose(learned[0], weights["b"].astype(float) - 0.2, atol=2e-3)


def test_gradients_pass_through_a_loop_whose_values_exceed_the_type():
    text = """g (half[1] x) => (half[1] y) {
      z = Loop(three, , x) <body = b (int64 i, bool c, half[1] p) => (bool c, half[1] q) {
        q = Mul(p, w)
      }>
      y = Log(z)
    }"""
    session = benday.TrainingSession(model_of(text, three=3, w=[256.0]), "y")
    assert session.gradients({"x": np.float16([2])})["w"].tolist() == [3 / 256]


@with_options
def test_all_readers_in_a_written_graph_see_one_value(options):
    ir, x = benday.Ir(), halves(64, 16)
    a = ir.main.input("x", "float16", ["N", 16]) * 0.3
    turned = ops.transpose(a, [1, 0])
    ir.main.outputs = [
        a >= ops.reduce_max(a, 1, keepdims=True),
        ops.transpose(turned >= ops.reduce_max(turned, 0, keepdims=True), [1, 0]),
    ]
    ir.main.outputs += [ops.cast(a, "float32"), ops.transpose(ops.cast(turned, "float32"), [1, 0])]
    results = run(ir, options, x=x)
    for result in results[:2]:
        np.testing.assert_array_equal(result, x == x.max(1, keepdims=True))
    for result in results[2:]:
        np.testing.assert_array_equal(result, x.astype(np.float32) * np.float16(0.3))


def test_functions_of_several_ops_do_not_round():
    ir = benday.Ir()
    x = ir.main.input("x", "float16", [2])
    ir.main.outputs = [ops.sqrt(ops.reduce_mean(x * x)), ops.log(ops.softmax(x * 0.125))]
    assert run(ir, x=np.float16([400, -400]))[0] == 400
    assert run(ir, x=np.float16([80, -80]))[1].tolist() == [0, -20]


@with_options
def test_a_variable_stores_its_own_type(options):
    ir = benday.Ir()
    total = ir.main.variable("total", np.float16([2048]))
    ir.main.outputs = [ops.cast(total, "float32")]
    ops.assign(total, total + 1 + 1 + 1)
    session = benday.InferenceSession(ir, options=options)
    assert [session.run(None, {})[0].item() for _ in range(3)] == [2048, 2052, 2056]


@with_options
def test_padding_is_a_number_of_the_type(options):
    ir = benday.Ir()
    padded = ops.pad(ir.main.input("x", "float16", [1]), [1], [0], 0.1)
    ir.main.outputs = [ops.cast(padded, "float32")]
    assert run(ir, options, x=np.float16([1]))[0].tolist() == [float(np.float16(0.1)), 1]


SUM = """g (half[1] x) => (float[1] y) {
  a = Add(x, k) b = Add(k, one) c = Sub(a, b) y = Cast <to = 1> (c)
}"""


@with_options
@pytest.mark.parametrize(("wide", "expected"), [(True, 0.5 - 1), (False, 0)])
def test_a_graph_can_be_loaded_to_round_after_every_op(wide, expected, options):
    ir = benday.load(model_of(SUM, k=[2048.0], one=[1.0]), wide=wide)
    session = benday.InferenceSession(ir, options=options)
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each.run(None, {"x": np.float16([0.5])})[0].tolist() == [expected]


def test_a_size_that_is_folded_from_halves_is_not_rounded():
    text = """g (half[1] x) => (half[N] y) {
      length = Add(k, one) size = Cast <to = 7> (length) y = Expand(x, size)
    }"""
    assert run(model_of(text, k=[2048.0], one=[1.0]), x=halves(1))[0].shape == (2049,)


@pytest.mark.parametrize("limit", [3, 2.5, 2049])
def test_a_size_that_crosses_a_cut_is_not_rounded(limit):
    text = """g (half a, half b) => (float[N] y) {
      limit = Add(a, b) counted = Range(zero, limit, one) y = Cast <to = 1> (counted)
    }"""
    (y,) = run(model_of(text, zero=0.0, one=1.0), a=np.float16(limit - 1), b=np.float16(1))
    assert y.tolist() == np.arange(limit).tolist()


def test_custom_operators_see_the_declared_types():
    seen = []

    def copy(x):
        seen.append(x.dtype)
        return ops.identity(x) if isinstance(x, benday.Tensor) else x

    text = """g (half[1] x) => (float[1] y) {
      a = Add(x, one) b = local.Copy(a) c = Sub(b, x) y = Cast <to = 1> (c)
    }"""
    model, x = model_of(text, one=[1.0]), np.float16([2048])
    kinds = [copy, benday.NumpyOperator(copy, lambda x: x.type), benday.NumpyOperator(copy)]
    results = [run(model, lowerings={"local.Copy": kind}, x=x)[0].item() for kind in kinds]
    assert results == [1, 0, 0]
    assert set(seen) == {np.dtype(np.float16)}


@pytest.mark.parametrize("before", ["Identity(a)", "Compress(a, all)"])
def test_lowerings_take_the_declared_type(before):
    text = f"""g (half[1] x, float[1] f, bool[1] all)
        => (float[1] y, half[1] drawn, uint16[1] bits) {{
      a = Mul(x, x) b = {before}
      like = CastLike(f, b) y = Cast <to = 1> (like)
      drawn = RandomUniformLike(b)
      bits = BitCast <to = 4> (b)
    }}"""
    model = parse(text.replace("half", "float16"), 26)
    y, drawn, bits = run(model, x=np.float16([47]), f=np.float32([2049]), all=[True])
    assert (y.item(), drawn.dtype) == (2048, np.float16)
    assert bits.view(np.float16).item() == np.float16(47 * 47)


@pytest.mark.parametrize("before", ["Identity(a)", "Compress(a, all)"])
@pytest.mark.parametrize(
    "clash",
    [
        "y = Add(b, f)",
        "s = SequenceConstruct(b) t = SequenceInsert(s, f, at) y = SequenceAt(t, at)",
    ],
)
def test_half_and_single_precision_still_do_not_mix(before, clash):
    text = f"""g (half[1] x, float[1] f, bool[1] all, int64 at) => (float[1] y) {{
      a = Mul(x, x) b = {before} {clash}
    }}"""
    with pytest.raises(benday.ModelError, match=r"float16.*float32|float32.*float16"):
        run(model_of(text), x=halves(1), f=np.float32([1]), all=[True], at=0)


def stored_types(program, size):
    """The types of the tensors of at least `size` elements that a program reads or computes."""
    ops = (op for graph in program.ir.graphs.values() for op in graph.ops if op.type != "Pack")
    tensors = (x for op in ops for x in (*op.inputs, *op.outputs) if not x.produced_by(*PACKINGS))
    return {x.dtype.name for x in tensors if x.size >= size}


@pytest.mark.parametrize("training", [False, True])
def test_weights_stay_small(training):
    text = """g (int64[3] ids) => (half[3, 500] y) {
      rows = Gather(table, ids) h = Tanh(rows) y = MatMul(h, w)
    }"""
    table, w = halves(500, 8), halves(8, 500)
    session = benday.InferenceSession(
        benday.load(model_of(text, table=table, w=w), training=training)
    )
    (y,) = session.run(None, {"ids": [7, 499, 0]})
    expected = np.tanh(table[[7, 499, 0]].astype(float)) @ w.astype(float)
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-5)
    assert stored_types(session.program, table.size) == {"float16"}
    assert "panels" in session.program.layout("w")[0].layout


def test_a_backward_pass_makes_no_float32_copy_of_a_weight():
    text = "g (half[3, 8] x) => (half[3, 500] y) { h = MatMul(x, w) y = Tanh(h) }"
    x, w = halves(3, 8), halves(8, 500)
    ir = benday.load(model_of(text, w=w), training=True)
    ir.main.outputs = benday.grad(ir.main["y"], [ir.main["x"]])
    session = benday.InferenceSession(ir)
    expected = (1 - np.tanh(x.astype(float) @ w.astype(float)) ** 2) @ w.T.astype(float)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-3, atol=1e-4)
    assert stored_types(session.program, w.size) == {"float16"}


def test_a_constant_that_is_read_element_by_element_stays_small():
    text = "g (half[40, 50] x) => (half[40, 50] y) { a = Mul(x, w) y = Add(a, w) }"
    x, w = halves(40, 50, seed=1), halves(40, 50)
    session = benday.InferenceSession(model_of(text, w=w))
    expected = (x.astype(np.float32) * w + w).astype(np.float16)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)
    operands = (x for op in session.program.ir.main.ops for x in op.inputs)
    assert {x.dtype.name for x in operands if x.role == "constant"} == {"float16"}


def test_writing_a_row_does_not_widen_the_whole_variable():
    ir = benday.Ir()
    cache = ir.main.variable("cache", np.zeros((500, 8), np.float16))
    row = ir.main.input("x", "float16", [1, 8]) * 0.3
    ops.assign(ops.slice(cache, [3], [4], [0], inplace=True), row)
    session = benday.InferenceSession(ir)
    session.run(None, {"x": halves(1, 8)})
    np.testing.assert_array_equal(session.variables()["cache"][3:4], halves(1, 8) * np.float16(0.3))
    assert stored_types(session.program, 4000) == {"float16"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_layer_normalization_takes_a_stash_type_of_zero(dtype):
    text = "g (half[2, 8] x) => (half[2, 8] y) { y = LayerNormalization <stash_type = 0> (x, w) }"
    model, x = model_of(text, dtype, w=halves(8)), halves(2, 8).astype(dtype)
    np.testing.assert_allclose(run(model, x=x)[0], by_peer(model, x=x)[0], rtol=1e-3)


def in_full(model, feeds):
    """The outputs before they are rounded, by the NumPy meaning of the ops."""
    ir = benday.load(model, examples=feeds)
    ir.main.outputs = [ops.cast(x, "float32") for x in ir.main.outputs]
    return interpret(simplify(ir, benday.Options(rewrites=[])), feeds)


def as_single(value):
    """An array of floats as float32 numbers that float16 holds."""
    is_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float16).astype(np.float32) if is_floats else value


def test_no_lowering_rounds():
    for given in CASES:
        case = dataclasses.replace(given, inputs=list(map(as_single, given.inputs)))
        if case.operator == "QuantizeLinear" or all(x.dtype for x in case.fed.values()):
            continue
        feeds = case.feeds({"N": 2, "H": 6, "W": 7}, "float16")
        expected = in_full(case.model(), {name: as_single(x) for name, x in feeds.items()})
        for half, single in zip(in_full(case.model("float16"), feeds), expected, strict=True):
            np.testing.assert_allclose(half, single, rtol=1e-5, atol=1e-6, err_msg=str(case))


def test_an_operator_that_is_expanded_to_casts_does_not_round():
    found = []
    for dtype in ("float16", "float32"):
        text = """g (half[1, 2, 5, 4] x) => (half[1, 2, 5, 4] y) {
          y = ai.onnx.preview.FlexAttention(x, x, x)
        }"""
        model = model_of(text, dtype)
        model.opset_import[0].version = 26
        model.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
        found += in_full(model, {"x": halves(1, 2, 5, 4).astype(dtype)})
    np.testing.assert_allclose(*found, rtol=1e-5)
