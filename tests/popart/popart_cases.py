"""For each operator: how to add it, its inputs, and its meaning in NumPy."""

import itertools
import math

import numpy as np
from popart_runs import (
    normal,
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
