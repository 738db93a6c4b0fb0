"""Where PopART reads a standard operator otherwise than today's ONNX does."""

import numpy as np
import onnx
import pytest
from popart_runs import (
    GRADIENT,
    assert_close,
    builder_of,
    constructed,
    inputs_like,
    normal,
    on_device,
    prepared,
    run,
    step,
    total,
)

import popart
from popart import popart_exception


def result(builder, feeds, name):
    """The value, which must have the type and the shape that the builder foretold."""
    value = run(builder, feeds, [name])[name]
    assert builder.getTensorShape(name) == list(value.shape)
    assert builder.getTensorDtypeString(name) == value.dtype.name
    return value


def negating_scan(rows, typed=False, **attributes):
    builder = builder_of(11)
    feeds, body = inputs_like(builder, rows), builder.createSubgraphBuilder()
    row = body.addInputTensor(popart.TensorInfo(rows[0])) if typed else body.addUntypedInputTensor()
    body.addOutputTensor(body.aiOnnxOpset11.neg([row]))
    return builder, feeds, builder.aiOnnx.scan([*feeds], 1, body, 1, **attributes)[0]


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0), (-3, 1)])
def test_scan_concatenates(axis, backwards):
    rows = normal(4, 2, 3, 1)
    scan = negating_scan(rows, scan_output_axes=[axis], scan_output_directions=[backwards])
    assert_close(result(*scan), np.concatenate(-rows[:: -1 if backwards else 1], axis))


def test_a_scan_with_typed_inputs_stacks():
    rows = normal(4, 3)
    assert_close(result(*negating_scan(rows, typed=True, scan_output_axes=[1])), -rows.T)
    assert_close(result(*negating_scan(rows[0], typed=True)), -rows[0])


@pytest.mark.parametrize("axes", [[1], [0, 0]])
def test_a_scan_needs_an_existing_axis_for_each_output(axes):
    builder, _, y = negating_scan(normal(4, 3), scan_output_axes=axes)
    with pytest.raises(popart_exception, match=r"ax[ie]s"):
        constructed(builder, [y])


@pytest.mark.parametrize("axis", [0, -1])
def test_a_scanned_vector_gives_vectors(axis):
    builder, values = builder_of(11), normal(3)
    (x,), body = inputs_like(builder, values), builder.createSubgraphBuilder()
    piece, op = body.addUntypedInputTensor(), body.aiOnnxOpset11
    body.addOutputTensor(op.concat([piece, op.mul([piece, piece])], 0))
    (y,) = builder.aiOnnx.scan([x], 1, body, 1, scan_input_axes=[axis])
    anchors = run(builder, {x: values}, [y, GRADIENT + x], total(builder, y))
    assert_close(anchors[y], np.stack([values, values**2], 1).ravel())
    assert_close(anchors[GRADIENT + x], 1 + 2 * values)


def cropped(auto_pad):
    builder = builder_of(11)
    feeds = inputs_like(builder, np.float32([[[1, 2]]]), np.float32([[[1, 1]]]))
    y = builder.aiOnnx.convtranspose([*feeds], output_shape=[2])
    if auto_pad:
        builder.addNodeAttribute("auto_pad", auto_pad, {y})
    return result(builder, feeds, y).ravel().tolist()


def test_conv_transpose_crops_the_other_end():
    assert cropped(None) == cropped("SAME_LOWER") == [1, 3]
    assert cropped("SAME_UPPER") == [3, 2]
    with pytest.raises(popart_exception, match="VALID"):
        cropped("VALID")


PLACES = (np.arange(10) + 0.5) / 2.5 - 0.5


@pytest.mark.parametrize(
    ("mode", "attached", "places"),
    [
        ("nearest", {}, np.floor(np.arange(10) / 2.5)),
        ("nearest", {"nearest_mode": "floor"}, np.floor(PLACES)),
        ("nearest", {"nearest_mode": "ceil"}, np.ceil(PLACES)),
        (
            "nearest",
            {"nearest_mode": "ceil", "coordinate_transformation_mode": "asymmetric"},
            np.ceil(np.arange(10) / 2.5),
        ),
        ("linear", {}, PLACES),
        ("linear", {"coordinate_transformation_mode": "align_corners"}, np.linspace(0, 3, 10)),
    ],
)
def test_resize_in_opset_10_reads_the_attributes_of_11(mode, attached, places):
    builder, values = builder_of(10), normal(4)
    feeds = inputs_like(builder, values)
    y = builder.aiOnnx.resize([*feeds, builder.aiOnnx.constant(np.float32([2.5]))], mode)
    for name, value in attached.items():
        builder.addNodeAttribute(name, value, {y})
    assert_close(result(builder, feeds, y), np.interp(places, range(4), values))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("boundaries", [[], [1, 1, 2, 4, 7], [5, 1, 6, 0, 3, 2, 8, 4]], ids=str)
def test_bucketize_halves(boundaries, right):
    def search(value):
        low, high = 0, len(boundaries)
        while low < high:
            middle = (low + high) // 2
            below = boundaries[middle] <= value if right else boundaries[middle] < value
            low, high = (middle + 1, high) if below else (low, middle)
        return low

    builder, values = popart.Builder(), np.float32([np.nan, *np.arange(-1, 9, 0.5), np.inf])
    feeds = inputs_like(builder, values, np.float32(boundaries))
    found = result(builder, feeds, builder.aiGraphcore.bucketize([*feeds], right))
    assert found.tolist() == [len(boundaries), *map(search, values[1:])]


def test_the_gradient_of_a_power_of_zero():
    builder = popart.Builder()
    _, exponent = feeds = inputs_like(builder, np.zeros(3, "f"), np.float32([-2, 0, 2]))
    loss = total(builder, builder.aiOnnx.pow([*feeds]))
    found = run(builder, feeds, [GRADIENT + exponent], loss)
    assert found[GRADIENT + exponent].tolist() == [-np.inf, 0, 0]


@pytest.mark.parametrize(("order", "shape"), [(1, ()), (-1, (1,))])
def test_a_half_times_one_float(order, shape):
    builder, halves = popart.Builder(), np.float16([0.001, -0.25, 0.3])
    factor = np.full(shape, 70000, "f")
    feeds = inputs_like(builder, halves, factor)
    found = result(builder, feeds, builder.aiOnnx.mul([*feeds][::order]))
    assert found.tobytes() == (halves.astype("f") * factor).astype("e").tobytes()


def test_each_running_statistic_keeps_its_type():
    builder, values = popart.Builder(), (normal(6, 2) * 1000).astype("e")
    first = np.ones(2, "e"), np.zeros(2, "e"), np.zeros(2, "e"), np.ones(2, "f")
    feeds, weights = inputs_like(builder, values), [*map(builder.addInitializedInputTensor, first)]
    y, *statistics = builder.aiOnnx.batchnormalization([*feeds, *weights], 5)
    assert builder.getTensorDtypeString(statistics[1]) == "float32"
    session = prepared(builder, [y], total(builder, y))
    step(session, feeds)
    mean, variance = (on_device(session, name) for name in weights[2:])
    assert (mean.dtype, variance.dtype) == (np.float16, np.float32)
    assert_close(mean, 0.1 * values.astype("d").mean(0), 1e-3)
    assert_close(variance, 0.9 + 0.1 * values.astype("d").var(0))


@pytest.mark.parametrize(("opset", "method"), [(10, "scatter"), (11, "scatterelements")])
def test_scatter_takes_the_leading_block_of_its_updates(opset, method):
    builder, (base, values) = builder_of(opset), (normal(3, 2), normal(2, 3))
    *_, updates = feeds = inputs_like(builder, base, np.int32([[2, 0]]), values)
    y = getattr(builder.aiOnnx, method)([*feeds])
    anchors = run(builder, feeds, [y, GRADIENT + updates], total(builder, y))
    expected = base.copy()
    expected[[2, 0], [0, 1]] = values[0, :2]
    assert_close(anchors[y], expected)
    assert anchors[GRADIENT + updates].tolist() == [[1, 1, 0], [0, 0, 0]]


def test_an_array_for_an_initializer_is_counted_and_ignored():
    builder, values = popart.Builder(), normal(3)
    x, weight = builder.addInputTensor("FLOAT", [3]), builder.addInitializedInputTensor(values)
    y = builder.aiOnnx.add([x, weight])
    session = prepared(builder, [y], batches=2)
    feeds = dict.fromkeys(builder.getInputTensorIds(), normal(2, 3))
    assert_close(step(session, feeds)[y], feeds[x] + values)
    with pytest.raises(popart.popart_runtime_error, match="6 are expected"):
        step(session, feeds | {weight: values})


def test_an_integer_loss():
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, np.int32([[7, 1, 4], [2, 9, 3]]))
    median, _ = builder.aiGraphcore.reducemedian([x], [1], 0)
    loss = total(builder, builder.aiOnnx.mul([median, median]))
    anchors = run(builder, feeds, [loss, GRADIENT + x, GRADIENT + median, GRADIENT + loss], loss)
    assert {each.dtype.name for each in anchors.values()} == {"int32"}
    assert (anchors[loss], anchors[GRADIENT + loss]) == (25, 1)
    assert anchors[GRADIENT + median].tolist() == [8, 6]
    assert anchors[GRADIENT + x].tolist() == [[0, 0, 8], [0, 0, 6]]
    loss = total(builder, builder.aiGraphcore.bitwisenot([x]))
    with pytest.raises(popart_exception, match="no gradient for integers"):
        constructed(builder, [GRADIENT + x], loss)


def test_mean_broadcasts_from_opset_8():
    def mean(opset):
        builder = builder_of(opset)
        feeds = inputs_like(builder, normal(2, 3), normal(3))
        y = builder.aiOnnx.mean([*feeds])
        return run(builder, feeds, [y])[y]

    assert_close(mean(8), (normal(2, 3) + normal(3)) / 2)
    with pytest.raises(popart_exception, match="broadcast"):
        mean(7)


def resize_both_ways(builder, x):
    constants = map(builder.aiOnnx.constant, (np.float32([1, 2]), np.int64([2, 6])))
    return builder.aiOnnx.resize([x, "", *constants])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (resize_both_ways, "not both"),
        (lambda b, x: b.aiOnnx.mul([b.aiOnnx.cast([x], "FLOAT16"), x]), "float16"),
        (lambda b, x: b.aiGraphcore.reverse([x], [-1]), "dimensions"),
        (lambda b, x: b.aiGraphcore.reverse([x], [1, 1]), "dimensions"),
        (lambda b, x: b.aiGraphcore.reverse([x], [2]), "dimensions"),
    ],
)
def test_a_session_refuses(make, cause):
    builder = builder_of(11)
    y = make(builder, builder.addInputTensor("FLOAT", [2, 3]))
    with pytest.raises(popart_exception, match=cause):
        constructed(builder, [y])


@pytest.mark.parametrize(
    ("count", "lists"),
    [
        (1, {}),
        (4, {}),
        (2, {"dilations": [[1, 1]] * 2}),
        *((2, {name: [[1]]}) for name in ("dilations", "inDilations", "strides")),
        *((2, {name: [[0, 0]]}) for name in ("pads", "outPads")),
    ],
)
def test_multiconv_itself_refuses(count, lists):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1, 1, 4, 4])
    with pytest.raises(popart_exception, match=next(iter(lists), "inputs")):
        builder.aiGraphcore.multiconv([[x] * count], **lists)


@pytest.mark.parametrize(
    "value", [np.float32([[0, 2], [-0.0, np.nan]]), np.int32(3), np.zeros(2, "e")]
)
def test_a_sparse_constant(value):
    builder = builder_of(11)
    y = builder.aiOnnx.constant(value, is_value_sparse=True)
    (node,) = onnx.load_from_string(builder.getModelProto()).graph.node
    assert [each.name for each in node.attribute] == ["sparse_value"]
    assert result(builder, {}, y).tobytes() == value.tobytes()


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]], [1, 4]], ids=str)
def test_a_sparse_initializer_trains(indices):
    builder = builder_of(11)
    loss = total(builder, builder.addInitializedInputTensor(np.ones((2, 2), "f"), "w"))
    model, from_array = onnx.load_from_string(builder.getModelProto()), onnx.numpy_helper.from_array
    model.graph.ClearField("initializer")
    values, places = from_array(np.float32([5, 7]), "w"), from_array(np.int64(indices))
    model.graph.sparse_initializer.add(values=values, indices=places, dims=[2, 2])
    if indices == [1, 4]:
        with pytest.raises(popart_exception, match="'w' is malformed"):
            constructed(model.SerializeToString(), [loss], loss)
    else:
        session = prepared(model.SerializeToString(), [loss], loss)
        step(session, {})
        assert_close(on_device(session, "w"), np.float32([[0, 5], [7, 0]]) - 0.1)
