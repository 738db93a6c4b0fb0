import numpy as np
import onnx
import onnxruntime
import pytest

import benday


def run(builder, **feeds):
    model = builder.model
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def encoder(opset):
    builder = benday.Builder(opset=opset)
    builder.output(builder.op.Relu(builder.input("x", "float32", ["batch", "length", 3])), "hidden")
    return builder.model


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_a_head_is_added_whether_axes_is_an_attribute_or_an_input(opset, tmp_path):
    onnx.save(encoder(opset), tmp_path / "encoder.onnx")
    builder = benday.Builder(tmp_path / "encoder.onnx")
    pooled = builder.op.ReduceMean("hidden", axes=[1], keepdims=0)
    head = np.arange(6, dtype=np.float32).reshape(3, 2)
    builder.output(builder.op.MatMul(pooled, builder.weight("head", head)), "logits")
    builder.remove_output("hidden")
    assert (builder.shape("logits"), builder.dtype("logits")) == (("batch", 2), np.float32)
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    (logits,) = run(builder, x=x)
    np.testing.assert_allclose(logits, np.maximum(x, 0).mean(1) @ head, rtol=1e-6)


def test_the_given_model_and_earlier_copies_stay_as_they_were():
    model = encoder(21)
    builder = benday.Builder(model)
    earlier = builder.model
    builder.output(builder.op.Neg("hidden"))
    assert model == earlier == encoder(21) != builder.model


def test_numbers_take_the_type_that_the_schema_implies():
    builder = benday.Builder()
    op, x = builder.op, builder.input("x", "float16", [6])
    halves = op.Split(op.Clip(op.Mul(x, 2), max=7), split=[2, 4])
    builder.output(op.Cast(op.Reshape(halves[1], [2, 2]), to="int32"))
    values, indices = op.TopK(op.Cast(x, to=np.float32), [1])
    builder.output(indices)
    assert builder.shape(values) == (1,)
    squares, best = run(builder, x=np.arange(6, dtype=np.float16))
    assert (squares.tolist(), squares.dtype, best.tolist()) == ([[4, 6], [7, 7]], np.int32, [5])


def test_bodies_read_outer_tensors():
    builder = benday.Builder()
    x, flag = builder.input("x", "float32", [2]), builder.input("flag", "bool", [])
    body = builder.subgraph("body")
    body.input("trip", "int64", [])
    body.output(body.input("going", "bool", []))
    total = body.input("total", "float32", [2])
    then, otherwise = body.subgraph("then"), body.subgraph("otherwise")
    then.output(then.op.Add(total, x))
    otherwise.output(x)
    body.output(body.op.If(flag, then_branch=then, else_branch=otherwise)[0])
    body.output(body.op.Neg(total))
    final, stacked = builder.op.Loop(3, None, x, body=body)
    builder.declare(final, "float32", [2])
    builder.output(final)
    builder.output(stacked)
    results = run(builder, x=np.float32([1, 2]), flag=np.array(True))
    assert [each.tolist() for each in results] == [[4, 8], [[-1, -2], [-2, -4], [-3, -6]]]


def test_a_shape_computed_by_several_nodes_reaches_the_output():
    builder = benday.Builder()
    x, like = builder.input("x", "float32", [6]), builder.input("like", "float32", [2, 3])
    builder.output(builder.op.Reshape(x, builder.op.Shape(like)))
    sizes = builder.model.graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [2, 3]


def test_each_node_is_inferred_alone(monkeypatch):
    builder = benday.Builder()
    x = builder.input("x", "float32", [300])
    weight = builder.weight("w", np.zeros((300, 300), np.float32))
    sizes, infer = [], onnx.shape_inference.infer_shapes
    monkeypatch.setattr(
        onnx.shape_inference,
        "infer_shapes",
        lambda model, **options: sizes.append(model.ByteSize()) or infer(model, **options),
    )
    for _ in range(50):
        x = builder.op.MatMul(x, weight)
    assert len(sizes) == 50
    assert max(sizes) < 300


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.op.Relu("hiden"), "did you mean 'hidden'"),
        (lambda b: b.op.Matmul, "did you mean MatMul"),
        (lambda b: b.op.Gelu, "came with opset 20"),
        (lambda b: b.op.Add("x"), "1 inputs and needs 2"),
        (lambda b: b.op.Add("x", None), "'B' cannot be left out"),
        (lambda b: b.op.Add(["x", "x"]), "argument of its own"),
        (lambda b: b.op.Relu("x", alpha=1), "no attribute 'alpha'"),
        (lambda b: b.op.Concat("x", "x"), "needs the attribute 'axis'"),
        (lambda b: b.op.Softmax("x", axis="last"), "'axis' cannot be 'last'"),
        (lambda b: b.op.MatMul("x", "w"), r"MatMul\('x' float32\['batch', 'length', 3\], 'w'"),
        (lambda b: b.op.Add("x", "count"), "inconsistent type"),
        (lambda b: b.op.Add("count", 0.5), "does not fit int64"),
        (lambda b: b.op.Split("x"), "give outputs="),
        (lambda b: b.op.Relu("x", outputs="hidden"), "already named"),
        (lambda b: b.weight("x", [1.0]), "already named"),
        (lambda b: b.input("y", "float32", [-1]), "no dimension"),
        (lambda b: b.input("y", "real", [1]), "no element type"),
        (lambda b: b.output("nothing"), "no tensor named"),
        (lambda b: b.remove_output("x"), "is no output"),
        (lambda b: b.subgraph("body").model, "is no model"),
        (lambda b: benday.Builder(b.model, opset=9), "from opset 17 to 9"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_trace(mistake, message):
    builder = benday.Builder(encoder(17))
    builder.weight("w", np.zeros((4, 2), np.float32))
    builder.input("count", "int64", [])
    before = builder.model
    with pytest.raises(benday.ModelError, match=message):
        mistake(builder)
    assert builder.model == before


def test_a_type_may_be_given_by_its_number_in_onnx():
    builder = benday.Builder(opset=21)
    x = builder.input("x", onnx.TensorProto.INT32, [2])
    builder.output(builder.op.Add(x, builder.constant(3, onnx.TensorProto.INT32)), "y")
    (y,) = run(builder, x=np.int32([1, 2]))
    assert (y.dtype, y.tolist()) == (np.int32, [4, 5])
    with pytest.raises(benday.ModelError, match="99 is no ONNX element type"):
        builder.input("z", 99, [2])


def test_a_size_of_minus_one_is_open():
    model = encoder(21)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim[:2]:
            dim.dim_value = -1
    builder = benday.Builder(model)
    rows = builder.op.Flatten(builder.op.Concat("x", "hidden", axis=0), axis=2)
    assert (builder.shape("x"), builder.shape(rows)) == ((None, None, 3), (None, 3))
    builder.keep(rows)
    assert run(builder, x=np.ones((2, 5, 3), np.float32))[0].shape == (20, 3)


@pytest.mark.parametrize(("length", "cause"), [(0, "is empty"), (2, "truncated")])
def test_bytes_that_end_before_the_graph_are_refused(length, cause):
    with pytest.raises(benday.ModelError, match=cause):
        benday.Builder(encoder(21).SerializeToString()[:length])
