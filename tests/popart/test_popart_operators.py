"""Each operator's values against NumPy, and its gradients against finite differences of that."""

import itertools
import math

import numpy as np
import pytest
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
from popart import ReductionType, ScatterReduction

X, Y, V = normal(3, 4), normal(3, 4, seed=1), normal(4)
IMAGE = normal(2, 4, 3, 2)
PROBABILITIES = np.exp(X) / np.exp(X).sum(1, keepdims=True)
LABELS = np.int32([1, 3, 0])
SLOTS = np.uint32([[0, 1, 0, 3], [0, 1, 3, 3], [3, 1, 0, 0]])
BITS = np.int32([5, -3, 12]), np.int32([6, 7, -1])
HALVES = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5])


def graphcore(name, *arguments, **keywords):
    return lambda builder, *ids: getattr(builder.aiGraphcore, name)(
        list(ids), *arguments, **keywords
    )


def standard(name, *arguments, constants=(), **keywords):
    def build(builder, *ids):
        more = [builder.aiOnnx.constant(np.asarray(each)) for each in constants]
        return getattr(builder.aiOnnx, name)([*ids, *more], *arguments, **keywords)

    return build


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def picked(x, labels):
    return np.take_along_axis(x, labels[..., None], -1)[..., 0]


def changed(x, where, value):
    result = x.copy()
    result[where] = value
    return result


def convolved(x, filters, stride=1, dilation=1):
    reach = (filters.shape[2] - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, 2)[:, :, ::stride, ::dilation]
    return np.einsum("ncxk,ock->nox", windows, filters)


def two_convolutions(x, filters, bias):
    spread = changed(np.zeros((1, 2, 9), x.dtype), np.s_[..., ::2], x)
    first = convolved(np.pad(x, [(0, 0), (0, 0), (1, 2)]), filters, stride=2) + bias[:, None]
    return [first, np.pad(convolved(spread, filters, dilation=2), [(0, 0), (0, 0), (1, 0)])]


def scattered(combine, empty):
    def reference(source, slots, initial=None):
        result = np.full((5, 4), empty, source.dtype) if initial is None else initial.copy()
        for slot, column in np.ndindex(5, 4):
            hits = list(source[slots[:, column] == slot, column])
            if hits:
                result[slot, column] = combine(
                    hits + [result[slot, column]] * (initial is not None)
                )
        return result

    return reference


def group_normalized(x, gain, shift):
    groups = x.reshape(4, -1)
    mean, inverse = groups.mean(1), (groups.var(1) + 1e-5) ** -0.5
    scaled = ((groups - mean[:, None]) * inverse[:, None]).reshape(x.shape)
    return [scaled * gain[:, None, None] + shift[:, None, None], mean, inverse]


def batch_normalized(lost_degrees):
    def reference(x, gain, shift, mean, variance):
        y = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * gain + shift
        return [y, 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=lost_degrees)]

    return reference


def recurrence(x, weights, bias, state):
    (hidden, cell), outputs = state, []
    for row in x:
        forget, admit, new, emit = np.concatenate([row, hidden], 1) @ weights + bias[:, None]
        cell = sigmoid(forget) * cell + sigmoid(admit) * np.tanh(new)
        hidden = sigmoid(emit) * np.tanh(cell)
        outputs.append(hidden)
    return [np.stack(outputs), cell]


def labellings(scores):
    """The probability of every labelling, summed over all its paths. Class 0 is the blank."""
    totals = {}
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + np.exp(picked(scores, np.array(path)).sum())
    return totals


def ctc(scores, targets, durations, lengths):
    chances = [
        labellings(scores[: durations[n], n])[tuple(targets[n, : lengths[n]])] for n in range(2)
    ]
    return np.mean(-np.log(chances) / np.maximum(lengths, 1))


def linear_spline(pseudo, sizes, is_open):
    place = pseudo * (sizes - is_open)
    share, low = place - np.floor(place), np.floor(place).astype(np.int32)
    return [np.hstack([1 - share, share]), np.hstack([low, low + 1]) % sizes]


RECURRENT = normal(3, 2, 2), normal(4, 4, 2), normal(4, 2), normal(2, 2, 2)
STATISTICS = X, V, normal(4, seed=1), normal(4, seed=2), abs(V)
CTC = normal(4, 2, 3), np.uint32([[1, 1], [2, 0]]), np.uint32([4, 3]), np.uint32([2, 1])

DIFFERENTIABLE = {
    "identityloss": (graphcore("identityloss"), [X], np.mean),
    "identityloss sum": (graphcore("identityloss", ReductionType.Sum), [X], np.sum),
    "l1loss": (graphcore("l1loss", 0.3), [X], lambda x: 0.3 * abs(x).mean()),
    "l1loss unreduced": (
        graphcore("l1loss", 0.3, ReductionType.NoReduction),
        [X],
        lambda x: 0.3 * abs(x),
    ),
    "nllloss": (
        graphcore("nllloss"),
        [PROBABILITIES, LABELS],
        lambda p, labels: -np.log(picked(p, labels)).mean(),
    ),
    "nllloss ignoring": (
        graphcore("nllloss", ignoreIndex=3, inputIsLogProbability=True),
        [X, LABELS],
        lambda p, labels: -picked(p, labels)[labels != 3].mean(),
    ),
    "ctcloss": (graphcore("ctcloss"), CTC, ctc),
    "scale": (graphcore("scale", 2.5), [X], lambda x: x * 2.5),
    "scaledadd": (graphcore("scaledadd", 0.5, -2), [X, Y], lambda x, y: 0.5 * x - 2 * y),
    "scaledadd by inputs": (
        graphcore("scaledadd"),
        [X, Y, normal(), normal(seed=1)],
        lambda x, y, a, b: a * x + b * y,
    ),
    "log1p": (graphcore("log1p"), [abs(X)], np.log1p),
    "expm1": (graphcore("expm1"), [X], np.expm1),
    "atan2": (graphcore("atan2"), [X, V], np.arctan2),
    "fmod": (graphcore("fmod"), [X, V], np.fmod),
    "remainder": (graphcore("remainder"), [X, V], np.remainder),
    "gelu": (
        graphcore("gelu"),
        [X],
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "geluerf": (
        graphcore("geluerf"),
        [X],
        lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    ),
    "swish": (graphcore("swish"), [X], lambda x: x * sigmoid(x)),
    "nop": (graphcore("nop"), [X], lambda x: x),
    "tensorremap": (graphcore("tensorremap"), [X], lambda x: x),
    "multiconv": (
        lambda builder, x, filters, bias: builder.aiGraphcore.multiconv(
            [[x, filters, bias], [x, filters]],
            dilations=[[1], [2]],
            inDilations=[[1], [2]],
            pads=[[1, 2], [0, 0]],
            outPads=[[0, 0], [1, 0]],
            strides=[[2], [1]],
        ),
        [normal(1, 2, 5), normal(3, 2, 2), normal(3)],
        two_convolutions,
    ),
    "init": (
        lambda builder, x: builder.aiOnnx.add(
            [builder.aiGraphcore.init([3, 4], popart.DataType.FLOAT, popart.InitType.Zero, "z"), x]
        ),
        [V],
        lambda x: np.tile(x, (3, 1)),
    ),
    "dynamicslice": (
        graphcore("dynamicslice", [1, 0], [2, 1]),
        [X, np.uint32([1, 2])],
        lambda x, _: x[2:3, 1:3],
    ),
    "dynamicslice shaped": (
        graphcore("dynamicslice", [0], [1], noOverlap=True),
        [X, np.uint32([2]), V],
        lambda x, *_: x[2],
    ),
    "dynamicupdate": (
        graphcore("dynamicupdate", [1], [2]),
        [X, np.uint32([1]), normal(3, 2)],
        lambda x, _, new: changed(x, np.s_[:, 1:3], new),
    ),
    "dynamicadd": (
        graphcore("dynamicadd", [1], [2]),
        [X, np.uint32([2]), normal(3, 2)],
        lambda x, _, more: changed(x, np.s_[:, 2:], x[:, 2:] + more),
    ),
    "dynamiczero": (
        graphcore("dynamiczero", [0], [2]),
        [X, np.uint32([1])],
        lambda x, _: changed(x, np.s_[1:], 0),
    ),
    **{
        f"scatterreduce {name} {len(arrays)}": (
            graphcore("scatterreduce", 5, 0, ScatterReduction[name]),
            arrays,
            scattered(combine, int(name == "Mul")),
        )
        for name, combine in {"Sum": sum, "Max": max, "Min": min, "Mul": math.prod}.items()
        for arrays in ([X, SLOTS], [X, SLOTS, normal(5, 4)])
    },
    "scatterreduce overwriting": (
        graphcore("scatterreduce", 5, 0, ScatterReduction.NoReduction),
        [X, LABELS, normal(5, 4)],
        lambda x, rows, initial: changed(initial, rows, x),
    ),
    "groupedscatterreduce": (
        graphcore("groupedscatterreduce", 4, 1, ScatterReduction.Sum, 3),
        [X, SLOTS],
        lambda x, slots: np.stack([np.bincount(s, row, 4) for s, row in zip(slots, x)]),
    ),
    "groupedgather": (
        graphcore("groupedgather", 1, 3),
        [normal(3, 4, 2), SLOTS],
        lambda x, slots: np.stack([group[s] for group, s in zip(x, slots)]),
    ),
    "reducemedian": (
        graphcore("reducemedian", axes=[1], keepdims=0),
        [X],
        lambda x: [np.sort(x)[:, 1], np.argsort(x)[:, 1].astype(np.int32)],
    ),
    "sort": (
        graphcore("sort", axis=0, descending=True),
        [X],
        lambda x: [-np.sort(-x, 0), np.argsort(-x, 0).astype(np.int32)],
    ),
    "groupnormalization": (graphcore("groupnormalization", 2), [IMAGE, V, -V], group_normalized),
    "batchnormalization": (graphcore("batchnormalization", 5), STATISTICS, batch_normalized(1)),
    "slice": (graphcore("slice", [3], [1], [1]), [X], lambda x: x[:, 1:3]),
    "reverse": (graphcore("reverse", [1]), [X], lambda x: x[:, ::-1]),
    "subsample": (graphcore("subsample", [2, 3]), [X], lambda x: x[::2, ::3]),
    "reshape": (
        lambda builder, x: builder.aiGraphcore.reshape(x, [0, 2, -1]),
        [X],
        lambda x: x.reshape(3, 2, 2),
    ),
    "depthtospace": (
        graphcore("depthtospace", 2, "CRD"),
        [IMAGE],
        lambda x: x.reshape(2, 2, 2, 3, 2).transpose(0, 3, 1, 4, 2).reshape(2, 1, 6, 4),
    ),
    "lstm": (graphcore("lstm"), RECURRENT, recurrence),
    "lstm last": (graphcore("lstm", 0), RECURRENT, lambda *x: recurrence(*x)[0][-1]),
    "sequenceslice": (
        graphcore("sequenceslice"),
        [X, normal(5, 4), np.uint32([2, 1]), np.uint32([1, 0]), np.uint32([0, 4])],
        lambda x, base, *_: changed(base, [0, 1, 4], x[[1, 2, 0]]),
    ),
    "splinebasis": (
        graphcore("splinebasis", 1),
        [np.float32([[0.1], [0.6], [0.9]]), np.int32([5]), np.uint8([1])],
        linear_spline,
    ),
    "splineweighting": (
        graphcore("splineweighting"),
        [normal(3, 2), normal(4, 2, 2), X, SLOTS.astype(np.int32)],
        lambda x, weights, basis, index: np.einsum("ei,esio,es->eo", x, weights[index], basis),
    ),
    "ai.onnx batchnormalization": (
        standard("batchnormalization", 5),
        STATISTICS,
        batch_normalized(0),
    ),
    "ai.onnx batchnormalization of one output": (
        lambda builder, x, *others: builder.aiOnnx.batchnormalization(
            [x, *others, *(builder.aiOnnx.constant(each) for each in STATISTICS[3:])], 1
        ),
        STATISTICS[:3],
        lambda x, gain, shift: (x - STATISTICS[3]) / np.sqrt(STATISTICS[4] + 1e-5) * gain + shift,
    ),
    "ai.onnx gemm": (
        standard("gemm", 2.0, 0.5, 1, 0),
        [X, Y, V],
        lambda a, b, c: 2 * a.T @ b + 0.5 * c,
    ),
    "ai.onnx clip": (standard("clip", 0.5, -0.25), [X], lambda x: x.clip(-0.25, 0.5)),
    "ai.onnx topk": (
        standard("topk", constants=[[2]]),
        [X],
        lambda x: [-np.sort(-x)[:, :2], np.argsort(-x)[:, :2].astype(np.int32)],
    ),
    "ai.onnx reducesum": (standard("reducesum"), [X], lambda x: x.sum(keepdims=True)),
    "ai.onnx reducel1 of no axes": (standard("reducel1", axes=[], keepdims=0), [X], abs),
    "ai.onnx unsqueeze": (standard("unsqueeze", [-1]), [X], lambda x: x[..., None]),
    "ai.onnx resize": (
        standard("resize", constants=[np.float32([1.5, 0.75])]),
        [X],
        lambda x: x[[0, 0, 1, 2]][:, [0, 1, 2]],
    ),
    "ai.onnx reshape to a computed shape": (
        lambda builder, x, y: builder.aiOnnx.reshape([x, builder.aiOnnx.shape([y])]),
        [X, np.zeros((2, 6), np.int32)],
        lambda x, y: x.reshape(y.shape),
    ),
}

FORWARD_ONLY = {
    "round": (graphcore("round"), [HALVES], lambda _: np.float32([-3, -1, 0, 1, 2, 3])),
    "nearbyint": (graphcore("nearbyint"), [HALVES], np.rint),
    "incrementmod": (graphcore("incrementmod", 2, 3), [LABELS], lambda x: (x + 2) % 3),
    "bitwiseand": (graphcore("bitwiseand"), BITS, np.bitwise_and),
    "bitwiseor": (graphcore("bitwiseor"), BITS, np.bitwise_or),
    "bitwisexor": (graphcore("bitwisexor"), BITS, np.bitwise_xor),
    "bitwisexnor": (graphcore("bitwisexnor"), BITS, lambda a, b: ~(a ^ b)),
    "bitwisenot": (graphcore("bitwisenot"), BITS[:1], np.invert),
    "bucketize": (
        graphcore("bucketize", right=True),
        [HALVES, HALVES[1::2].copy()],
        lambda x, edges: np.searchsorted(edges, x, "right").astype(np.int32),
    ),
    "normalize_image": (
        graphcore("normalize_image", 0.5),
        [normal(1, 2, 2, 3), normal(3), normal(3, seed=1)],
        lambda x, offsets, scales: np.pad((x * 0.5 - offsets) * scales, [(0, 0)] * 3 + [(0, 1)]),
    ),
    "nllloss of nothing": (
        graphcore("nllloss", ReductionType.NoReduction),
        [np.float32([[0, 1]]), np.int32([0])],
        lambda *_: -np.log([1e-7]),
    ),
    "nllloss with all ignored": (
        graphcore("nllloss", ignoreIndex=-1),
        [PROBABILITIES, np.int32([-1] * 3)],
        lambda *_: 0.0,
    ),
    "ctcloss of an impossible target": (
        graphcore("ctcloss", ReductionType.Sum, zeroInfinity=True),
        [CTC[0], CTC[1], np.uint32([2, 0]), CTC[3]],
        lambda *_: 0.0,
    ),
    "ai.onnx argmax": (
        standard("argmax", 1, 0),
        [X],
        lambda x: x.argmax(1).astype(np.int32),
    ),
    "ai.onnx argmin plus an int64": (
        lambda builder, x: standard("add", constants=[1])(builder, builder.aiOnnx.argmin([x])),
        [X],
        lambda x: x.argmin(0, keepdims=True).astype(np.int32) + 1,
    ),
    "ai.onnx logical_and of numbers": (
        standard("logical_and"),
        [LABELS, LABELS * 2],
        np.logical_and,
    ),
    "ai.onnx cast": (standard("cast", "INT8"), [X * 9], lambda x: x.astype(np.int8)),
    "ai.onnx dropout": (standard("dropout", 2, 0.5), [X], lambda x: [x, np.ones(x.shape, bool)]),
}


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
        (standard("matmul"), [X, Y]),
        (standard("reshape"), [X, np.int64([4, 3])]),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, arrays):
    with pytest.raises(popart.popart_exception):
        builder, _, outputs = built(build, arrays)
        constructed(builder, outputs)
