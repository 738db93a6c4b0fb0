"""Each operator's values against NumPy, and its gradients against finite differences of that."""

import math

import numpy as np
import pytest
from popart_cases import (
    CTC,
    DIFFERENTIABLE,
    FORWARD_ONLY,
    IMAGE,
    PROBABILITIES,
    STATISTICS,
    V,
    X,
    Y,
    batch_normalized,
    graphcore,
    group_normalized,
    labellings,
    standard,
)
from popart_runs import (
    GRADIENT,
    assert_close,
    builder_of,
    constructed,
    inputs_like,
    normal,
    on_device,
    only_patterns,
    prepared,
    run,
    slopes,
    step,
)

import popart
from popart import ReductionType


def built(build, arrays):
    builder = popart.Builder()
    feeds = inputs_like(builder, *arrays)
    made = build(builder, *feeds)
    return builder, feeds, [made] if isinstance(made, str) else made


def listed(results):
    return [np.asarray(each) for each in (results if isinstance(results, list) else [results])]


def check_values(builder, anchors, outputs, expected, dtype=np.float32, **tolerances):
    for name, value in zip(outputs, listed(expected)):
        assert anchors[name].dtype == (dtype if value.dtype.kind == "f" else value.dtype)
        assert builder.getTensorShape(name) == list(value.shape)
        assert_close(anchors[name], value, **tolerances)


def check_gradients(name, dtype, **tolerances):
    build, given, reference = DIFFERENTIABLE[name]
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in given]
    exact = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    builder, feeds, outputs = built(build, arrays)
    weights = normal(*builder.getTensorShape(outputs[0]), seed=9).astype(dtype)
    weighted = builder.aiOnnx.mul([outputs[0], builder.aiOnnx.constant(weights)])
    loss = builder.aiGraphcore.identityloss([weighted], ReductionType.Sum)
    floats = {at: GRADIENT + name for at, name in enumerate(feeds) if feeds[name].dtype == dtype}
    patterns = only_patterns("InPlace")
    anchored = [*outputs, *floats.values()]
    anchors = run(builder, feeds, anchored, loss, patterns=patterns, opxAliasChecking=True)
    check_values(builder, anchors, outputs, reference(*exact), dtype, **tolerances)
    for position, gradient in floats.items():
        expected = slopes(lambda *x: (listed(reference(*x))[0] * weights).sum(), exact, position)
        assert anchors[gradient].dtype == dtype
        assert_close(anchors[gradient], expected, **tolerances)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    check_gradients(name, np.float32)


@pytest.mark.parametrize(
    "name", ["gelu", "swish", "l1loss", "nllloss", "scaledadd", "batchnormalization"]
)
def test_float16_rounds_once(name):
    check_gradients(name, np.float16, rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("name", FORWARD_ONLY)
def test_values(name):
    build, arrays, reference = FORWARD_ONLY[name]
    builder, feeds, outputs = built(build, arrays)
    check_values(builder, run(builder, feeds, outputs), outputs, reference(*arrays))


def test_a_float16_gradient_follows_from_the_anchored_one():
    builder, feeds, (product,) = built(standard("mul"), [X.astype("f2"), Y.astype("f2")])
    left, right = feeds
    loss = builder.aiGraphcore.identityloss([product])
    anchors = run(builder, feeds, [GRADIENT + left, GRADIENT + product], loss)
    expected = anchors[GRADIENT + product] * feeds[right]
    np.testing.assert_array_equal(anchors[GRADIENT + left], expected, strict=True)


@pytest.mark.parametrize("patterns", [None, only_patterns("InPlace"), only_patterns()])
def test_float16_is_rounded_after_every_operator(patterns):
    def build(builder, x, y):
        onnx = builder.aiOnnx
        return onnx.cast([onnx.mul([onnx.add([onnx.mul([x, y]), x]), y])], "FLOAT")

    x, y = (normal(99, seed=seed).astype("f2") for seed in (0, 1))
    x[0], y[0] = 6e4, -2
    builder, feeds, (result,) = built(build, [x, y])
    with np.errstate(over="ignore"):
        expected = (x * y + x) * y
    np.testing.assert_array_equal(
        run(builder, feeds, [result], patterns=patterns)[result], expected
    )


def test_the_bounds_of_clip_may_have_another_type():
    builder, halves = builder_of(11), X.astype("f2")
    feeds = inputs_like(builder, halves)
    clipped = standard("clip", constants=np.float32([-0.5, 0.25]))(builder, *feeds)
    found = run(builder, feeds, [clipped])[clipped]
    np.testing.assert_array_equal(found, halves.clip(-0.5, 0.25), strict=True)


@pytest.mark.parametrize(("name", "expected"), [("softmax", 1), ("logsoftmax", 0)])
def test_the_default_axis_makes_each_element_of_a_vector_a_row(name, expected):
    builder, feeds, (result,) = built(standard(name), [V])
    assert_close(run(builder, feeds, [result])[result], [expected] * len(V))


def test_resize_has_the_nearest_mode_of_pytorch():
    builder = builder_of(11)
    feeds = inputs_like(builder, V)
    scales = builder.aiOnnx.constant(np.float32([1.5]), False)
    resized = builder.aiOnnx.resize([*feeds, "", scales], nearest_mode="pytorch")
    assert_close(run(builder, feeds, [resized])[resized], V[[0, 0, 1, 2, 2, 3]])


@pytest.mark.parametrize("scale", [0.3, 0.6, 1, 2, 2.4])
def test_resize_aligns_corners_with_the_unrounded_length(scale):
    builder = builder_of(11)
    feeds, scales = inputs_like(builder, X), builder.aiOnnx.constant(np.float32([1, scale]))
    resized = builder.aiOnnx.resize([*feeds, "", scales], "align_corners", mode="linear")
    places = np.arange(int(4 * scale)) * 3 / (4 * scale - 1)
    expected = [np.interp(places, range(4), row) for row in X]
    assert_close(run(builder, feeds, [resized])[resized], expected)


def test_printtensor_has_formats(capfd):
    build = graphcore("printtensor", digits=1, floatFormat=2, separator=",", openBracket="{")
    builder, feeds, outputs = built(build, [np.float32([120, 3])])
    run(builder, feeds, outputs)
    assert capfd.readouterr().err == "input: {1.2e+02,3.0e+00]\n"


def test_detach_passes_no_gradient_and_an_integer_gets_one():
    builder = popart.Builder()
    x, counts = feeds = inputs_like(builder, V, np.int32([1, 2, 3, 4]))
    terms = [builder.aiGraphcore.detach([x]), builder.aiOnnx.cast([counts], "FLOAT")]
    product = builder.aiOnnx.mul([builder.aiOnnx.mul(terms), x])
    loss = builder.aiGraphcore.l1loss([product], 10, ReductionType.Sum)
    anchors = run(builder, feeds, [GRADIENT + x, GRADIENT + counts], loss)
    assert_close(anchors[GRADIENT + x], 10 * V * feeds[counts])
    np.testing.assert_array_equal(anchors[GRADIENT + counts], np.int32(10 * V * V), strict=True)


def test_what_follows_from_constants_has_a_gradient():
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, V)
    zeros = builder.aiGraphcore.init([4], popart.DataType.FLOAT, popart.InitType.Zero)
    constant = builder.aiOnnx.constant(-V)
    folded = builder.aiOnnx.exp([builder.aiOnnx.add([zeros, constant])])
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([folded, x])], ReductionType.Sum)
    expected = {zeros: V * np.exp(-V), constant: V * np.exp(-V), folded: V}
    anchors = run(builder, feeds, [GRADIENT + name for name in expected], loss)
    for name, gradient in expected.items():
        assert_close(anchors[GRADIENT + name], gradient)


def test_statistics_that_two_calls_share_take_both_updates():
    builder = popart.Builder()
    feeds, callee = inputs_like(builder, X, Y), builder.createSubgraphBuilder()
    weights = [builder.addInitializedInputTensor(each) for each in STATISTICS[1:]]
    normalized = callee.aiOnnx.batchnormalization([callee.addUntypedInputTensor(), *weights], 5)
    callee.addOutputTensor(normalized[0])
    both = builder.aiOnnx.add([builder.aiGraphcore.call([x], 1, callee)[0] for x in feeds])
    session = prepared(builder, [], builder.aiGraphcore.l1loss([both], 1))
    step(session, feeds)
    expected = 0.9 * (0.9 * STATISTICS[3] + 0.1 * X.mean(0)) + 0.1 * Y.mean(0)
    assert_close(on_device(session, weights[2]), expected)


def test_softmax_and_nll_give_a_gradient_where_the_probability_is_0():
    builder = popart.Builder()
    logits, labels = feeds = inputs_like(builder, np.float32([[0, 200]]), np.int32([0]))
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels])
    assert_close(run(builder, feeds, [GRADIENT + logits], loss)[GRADIENT + logits], [[-1, 1]])


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_must_be_a_class(label):
    builder, feeds, outputs = built(graphcore("nllloss"), [PROBABILITIES, np.int32([0, 1, label])])
    with pytest.raises(popart.popart_runtime_error, match="label"):
        run(builder, feeds, outputs)


def test_groups_of_strided_channels():
    builder, feeds, (y, *_) = built(graphcore("groupnormalization", 2), [IMAGE, V, -V])
    order = [0, 2, 1, 3]
    expected = group_normalized(IMAGE[:, order], V[order], -V[order])[0][:, order]
    assert_close(run(builder, feeds, [y], groupNormStridedChannelGrouping=True)[y], expected)


def test_training_overwrites_the_running_statistics():
    builder = popart.Builder()
    feeds = inputs_like(builder, X)
    weights = [builder.addInitializedInputTensor(each) for each in STATISTICS[1:]]
    y, *_ = builder.aiOnnx.batchnormalization([*feeds, *weights], 5)
    session = prepared(builder, [y], builder.aiGraphcore.l1loss([y], 1))
    step(session, feeds)
    for name, expected in zip(weights[2:], batch_normalized(0)(*STATISTICS)[1:]):
        assert_close(on_device(session, name), expected)


@pytest.mark.parametrize("shape", [[40, 50], [1, 50]])
def test_dropout_drops_in_training_and_its_gradient_has_the_same_mask(shape):
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, np.ones((40, 50), np.float32))
    if shape[0] == 1:
        y = builder.aiGraphcore.shapeddropout([x], shape, 0.75)
    else:
        (y,) = builder.aiOnnx.dropout([x], 1, 0.75)
    loss = builder.aiGraphcore.identityloss([y], ReductionType.Sum)
    session = prepared(builder, [y, GRADIENT + x], loss)
    session.setRandomSeed(1)
    anchors = step(session, feeds)
    assert set(anchors[y].flat) == {0, 4}
    assert abs(anchors[y].mean() - 1) < 4 * math.sqrt(3 / math.prod(shape))
    assert (anchors[y] == anchors[y][0]).all() == (shape[0] == 1)
    np.testing.assert_array_equal(anchors[GRADIENT + x], anchors[y])


@pytest.mark.parametrize("mode", ["NoRecompute", "RecomputeAll"])
def test_printtensor_prints_the_value_and_the_gradient(mode, capfd):
    builder, feeds, (y,) = built(graphcore("printtensor", title="seen"), [np.float32([1, 2])])
    loss = builder.aiGraphcore.identityloss([y])
    chosen = popart.RecomputationType[mode]
    anchors = run(builder, feeds, [y, GRADIENT + "input"], loss, autoRecomputation=chosen)
    assert_close(anchors[y], [1, 2])
    assert capfd.readouterr().err.splitlines() == ["seen: [1. 2.]", "seen_gradient: [0.5 0.5]"]


def test_abort_ends_the_run_if_its_input_is_not_0():
    builder = popart.Builder()
    flag = builder.addInputTensor("INT32", [1])
    assert builder.aiGraphcore.abort([flag]) is None
    session = prepared(builder, [flag])
    step(session, {flag: np.int32([0])})
    with pytest.raises(popart.poplar_exception):
        step(session, {flag: np.int32([3])})


def test_copyvarupdate_lasts_across_runs():
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, V)
    total = builder.addInitializedInputTensor(np.zeros(4, np.float32))
    updated = builder.aiGraphcore.copyvarupdate([total, builder.aiOnnx.add([total, x])])
    session = prepared(builder, [updated], constantWeights=False)
    for count in (1, 2):
        assert_close(step(session, feeds)[updated], count * V)
    assert_close(on_device(session, total), 2 * V)


def test_collectives():
    builder, values = popart.Builder(), normal(4, 6)
    x, operators = builder.addInputTensor("FLOAT", [6]), builder.aiGraphcore
    pairs = popart.CommGroup(popart.CommGroupType.Consecutive, 2)
    expected = {
        operators.replicatedallreduce([x]): np.tile(values.sum(0), (4, 1)),
        operators.replicatedallreduce([x], popart.CollectiveOperator.Max, pairs): (
            values.reshape(2, 2, 6).max(1).repeat(2, 0)
        ),
        operators.replicatedreducescatter([x]): np.pad(values.sum(0), (0, 2)).reshape(4, 2),
    }
    anchors = run(builder, {x: values}, list(expected), replicas=4)
    for name, value in expected.items():
        assert_close(anchors[name], value)


def test_ctc_refuses_a_target_that_is_no_class_but_not_such_padding():
    builder, feeds, outputs = built(graphcore("ctcloss"), CTC)
    session, targets = prepared(builder, outputs), list(feeds)[1]
    padded = step(session, feeds | {targets: np.uint32([[1, 1], [2, 9]])})
    assert_close(padded[outputs[0]], DIFFERENTIABLE["ctcloss"][2](*CTC))
    with pytest.raises(popart.popart_runtime_error, match="no class"):
        step(session, feeds | {targets: np.uint32([[1, 3], [2, 0]])})


def test_a_wide_beam_finds_the_likeliest_labellings():
    scores = CTC[0] - np.log(np.exp(CTC[0]).sum(2, keepdims=True))
    build = graphcore("ctcbeamsearchdecoder", top_paths=2)
    builder, feeds, outputs = built(build, [scores, CTC[2]])
    chances, lengths, labels = map(run(builder, feeds, outputs).get, outputs)
    for sample, duration in enumerate(CTC[2]):
        ranked = sorted(labellings(scores[:duration, sample]).items(), key=lambda item: -item[1])
        for place, (labelling, chance) in enumerate(ranked[:2]):
            assert tuple(labels[sample, place, : lengths[sample, place]]) == labelling
            assert_close(chances[sample, place], np.log(chance))


def test_packed_sequences_go_through_the_callback_one_by_one():
    builder, rows = builder_of(11), normal(6, 2)
    feeds = inputs_like(builder, rows, np.uint32([0, 3, 4]), np.uint32([3, 1, 2]))
    data, *places = feeds
    callback = builder.createSubgraphBuilder()
    axis = callback.aiOnnxOpset11.constant(np.array(1))
    callback.addOutputTensor(callback.aiOnnx.cumsum([callback.addUntypedInputTensor(), axis]))
    result = builder.aiGraphcore.packedDataBlock([data, *places, *places], [3], 6, 1, callback)
    expected = np.concatenate([each.cumsum(0) for each in np.split(rows, [3, 4])])
    assert_close(run(builder, feeds, [result])[result], expected)


@pytest.mark.parametrize(
    ("build", "arrays"),
    [
        (graphcore("l1loss", 1), [normal()]),
        (graphcore("subsample", [1, 0]), [X]),
        (graphcore("scale", 1), [X, X]),
        (graphcore("nllloss"), [X, np.int32([0, 1])]),
        (graphcore("groupnormalization", 3), [IMAGE, V, V]),
        (graphcore("dynamicslice", [0], [4]), [X, np.uint32([0])]),
        (graphcore("shapeddropout", [4], 1.0), [X]),
        (graphcore("groupedscatterreduce", 2, group_size=2), [X, np.zeros((3, 4), "u4")]),
        (lambda b, x: b.aiGraphcore.multiconv([[x, x]], strides=[[1, 1, 1]]), [IMAGE]),
        (lambda b, x: b.aiGraphcore.multiconv([[x, x]]), [V]),
        (standard("matmul"), [X, Y]),
        (standard("reshape"), [X, np.int64([4, 3])]),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, arrays):
    with pytest.raises(popart.popart_exception):
        builder, _, outputs = built(build, arrays)
        constructed(builder, outputs)


def test_a_sequence_past_the_end_of_its_destination_is_refused():
    builder = builder_of(11)
    feeds = inputs_like(builder, normal(6, 2), normal(4, 2), *np.uint32([[3], [0], [2]]))
    result = builder.aiGraphcore.sequenceslice(list(feeds))
    with pytest.raises(popart.popart_runtime_error, match="outside"):
        run(builder, feeds, [result])
