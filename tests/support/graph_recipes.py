"""For each operator that has a gradient, how to add a valid node of it to a `RandomGraph`."""

import functools
import math

import numpy as np
from onnx import TensorProto

RECIPES = {}
ALL, PAST_BATCH = slice(None), slice(1, None)


def recipe(*operators):
    def register(function):
        RECIPES.update({name: functools.partial(function, name=name) for name in operators})
        return function

    return register


# Element-wise operators

DOMAINS = {
    **dict.fromkeys(["Acos", "Asin", "Atanh", "Tan", "Log1p"], (-0.9, 0.9)),
    **dict.fromkeys(["Log", "Sqrt", "Reciprocal"], (0.2, 5)),
    **dict.fromkeys(["Exp", "Expm1", "Cosh", "Sinh"], (-4, 4)),
    "Acosh": (1.2, 5),
}


@recipe(*DOMAINS)
def bounded(g, name):
    return g.add(name, g.within(g.pick(), *DOMAINS[name]))


@recipe("Abs", "Asinh", "Atan", "Cos", "Dropout", "Erf", "HardSwish", "Identity", "Mish", "Neg")
@recipe("Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Tanh")
def unary(g, name):
    return g.add(name, g.pick())


@recipe("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Swish", "ThresholdedRelu")
def with_alpha(g, name):
    return g.add(name, g.pick(), alpha=g.choice([0.25, 0.5, 1.5]))


@recipe("Shrink")
def shrink(g, name):
    return g.add(name, g.pick(), bias=0.25, lambd=0.375)


@recipe("Gelu", "GeGLU", "SwiGLU")
def gated(g, name):
    x = g.pick()
    settings = {"alpha": 1.5} if name == "SwiGLU" else {"approximate": g.choice(["none", "tanh"])}
    return g.add(name, x, *[g.operand(*x.shape)] * (name != "Gelu"), **settings)


@recipe("Add", "Sub", "Mul", "Max", "Min", "Mean", "Sum")
def combined(g, name):
    x = g.pick()
    operands = [x, g.operand(*g.compatible(x.shape))]
    if name not in ("Add", "Sub", "Mul") and g.maybe():
        operands.append(g.operand(*g.narrower(x.shape)))
    return g.add(name, *g.sample(operands, len(operands)))


@recipe("Div", "Mod")
def divided(g, name):
    x = g.pick()
    divisor = g.within(g.fresh(*g.compatible(x.shape)), 0.3, 3)
    return g.add(name, x, divisor, **({"fmod": 1} if name == "Mod" else {}))


@recipe("Pow")
def power(g, name):
    x = g.pick()
    if g.maybe():
        return g.add(name, x, g.data(g.numbers.integers(0, 4, g.narrower(x.shape))))
    exponent = g.within(g.operand(*g.compatible(x.shape)), -3, 3)
    return g.add(name, g.within(x, 0.3, 3), exponent)


@recipe("PRelu")
def sloped(g, name):
    x = g.pick()
    return g.add(name, x, g.operand(*g.narrower(x.shape)))


@recipe("Clip")
def clip(g, name):
    return g.add(name, g.pick(), *(g.operand() if g.maybe(0.7) else None for _ in range(2)))


@recipe("Where")
def where(g, name):
    x = g.pick()
    other = g.operand(*g.compatible(x.shape))
    chosen = g.mask(*g.narrower(x.shape)) if g.maybe() else g.add("Less", x, g.source(0.3))
    return g.add(name, chosen, *g.sample([x, other], 2))


@recipe("Cast", "CastLike")
def cast(g, name):
    x = g.pick()
    return g.add("CastLike", g.add("Sin", g.add("Cast", x, to=TensorProto.DOUBLE)), x)


# Views and indexing


@recipe("Reshape")
def reshape(g, name):
    x = g.pick()
    shape = g.sample(x.shape, x.rank) + [1] * g.flag()
    shape = [math.prod(shape[:2]), *shape[2:]] if g.maybe() else shape
    if shape and all(shape) and g.maybe():
        shape[g.randrange(len(shape))] = -1
    return g.add(name, x, np.array(shape, np.int64), allowzero=int(0 in shape))


@recipe("Flatten")
def flatten(g, name):
    x = g.pick(1)
    return g.add(name, x, axis=g.randint(-x.rank, x.rank))


@recipe("Transpose")
def transpose(g, name):
    x = g.pick(2)
    return g.add(name, x, perm=g.sample(range(x.rank), x.rank))


@recipe("Squeeze", "Unsqueeze")
def squeeze(g, name):
    x = g.pick()
    x = g.add("Unsqueeze", x, [g.randint(-x.rank - 1, x.rank)])
    return x if name == "Unsqueeze" else g.add(name, x, [x.shape.index(1)])


@recipe("Expand")
def expand(g, name):
    x = g.pick()
    return g.add(
        name, x, np.array([g.extent(), *x.shape] if g.maybe() else g.compatible(x.shape), np.int64)
    )


@recipe("Tile")
def tile(g, name):
    x = g.pick(1)
    return g.add(name, x, [min(g.extent(), 2) for _ in x.shape])


@recipe("Slice")
def sliced(g, name):
    x = g.pick(1)
    axes = g.axes(x)
    steps = [g.choice([1, 1, 2, 3, -1, -2]) for _ in axes]
    starts = [g.choice([0, 0, 1, -2] if step > 0 else [-1, -1, 1, 99]) for step in steps]
    ends = [g.choice([99, 99, -1, 3] if step > 0 else [-99, -99, 0]) for step in steps]
    return g.add(name, x, starts, ends, axes, steps)


def resized(shape, axis, extent):
    return [extent if at == axis % len(shape) else n for at, n in enumerate(shape)]


@recipe("Concat")
def concat(g, name):
    x = g.pick(1)
    axis = g.axis(x)
    parts = [x, g.operand(*resized(x.shape, axis, g.extent())), g.operand(*x.shape)]
    return g.add(name, *g.sample(parts, g.randint(2, 3)), axis=axis)


@recipe("Split")
def split(g, name):
    x = g.pick(1)
    axis = g.axis(x)
    first = g.randint(0, x.shape[axis])
    parts = g.add(name, x, [first, x.shape[axis] - first], axis=axis, outputs=2)
    return parts if g.maybe() else max(parts, key=lambda part: part.array.size)


@recipe("Pad")
def pad(g, name):
    mode = g.choice(["constant", "constant", "reflect", "edge", "wrap"])
    x = g.pick(1, filled=slice(0) if mode == "constant" else ALL)
    most = [2 if mode in ("constant", "edge") else min(n - 1, 2) for n in x.shape]
    pads = [g.randint(0, n) * g.flag() for n in most * 2]
    if mode == "constant" and x.shape[-1] > 1 and g.maybe(0.3):
        pads[-1] = -1
    return g.add(name, x, pads, g.operand() if mode == "constant" else None, mode=mode)


@recipe("CenterCropPad")
def crop(g, name):
    x = g.pick(1)
    axes = g.axes(x)
    return g.add(name, x, [g.extent(1) for _ in axes], axes=axes)


@recipe("Trilu")
def triangle(g, name):
    return g.add(name, g.pick(2), g.data(g.randint(-2, 2)), upper=g.flag())


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(g, name):
    x = g.pick(4, 4)
    tiled = g.add("Tile", x, [1, 4, 1, 1] if name == "DepthToSpace" else [1, 1, 2, 2])
    x = g.add("Mul", tiled, g.fresh(*tiled.shape[1:]))
    return g.add(name, x, blocksize=2, mode=g.choice(["DCR", "CRD"]))


@recipe("Gather")
def gather(g, name):
    x = g.pick(1, 3)
    axis = g.axis(x)
    shape = [g.extent() for _ in range(g.randrange(3))] if x.shape[axis] else [0]
    return g.add(name, x, g.indices(x.shape[axis], *shape), axis=axis)


def reduction(g):
    return g.choice(["none", "add", "mul", "max", "min"])


@recipe("GatherElements", "ScatterElements")
def by_elements(g, name):
    x = g.pick(1)
    axis = g.axis(x)
    indices = g.indices(x.shape[axis], *resized(x.shape, axis, x.shape[axis] and g.extent()))
    if name == "GatherElements":
        return g.add(name, x, indices, axis=axis)
    return g.add(name, x, indices, g.operand(*indices.shape), axis=axis, reduction=reduction(g))


@recipe("GatherND", "ScatterND")
def by_tuples(g, name):
    x = g.pick(2, filled=slice(2))
    batch = g.flag() * (name == "GatherND")
    depth, count = g.randint(1, 2 - batch), g.extent()
    indices = g.indices(min(x.shape[batch : batch + depth]), *x.shape[:batch], count, depth)
    if name == "GatherND":
        return g.add(name, x, indices, batch_dims=batch)
    return g.add(name, x, indices, g.operand(count, *x.shape[depth:]), reduction=reduction(g))


@recipe("TensorScatter")
def cache(g, name):
    x = g.pick(3, filled=slice(-2, -1))
    length = g.randint(1, x.shape[-2])
    starts = g.data(g.numbers.integers(0, x.shape[-2] - length + 1, x.shape[0]))
    update = g.operand(*resized(x.shape, -2, length))
    return g.add(name, x, update, starts, mode=g.choice(["linear", "circular"]))


@recipe("ReverseSequence")
def reverse(g, name):
    x = g.pick(2, filled=slice(1))
    return g.add(name, x, g.data(g.numbers.integers(1, x.shape[0] + 1, x.shape[1])))


@recipe("OneHot")
def one_hot(g, name):
    depth = g.extent(1)
    return g.add(name, g.indices(depth, g.extent()), depth, g.operand(2), axis=g.flag())


# Reductions


@recipe("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean")
@recipe("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare")
def reduce(g, name):
    x = g.pick(1)
    x = g.within(x, 0.2, 5) if name == "ReduceLogSum" else x
    return g.add(name, x, g.axes(x) if g.maybe(0.8) else None, keepdims=g.flag())


@recipe("CumSum", "CumProd")
def running(g, name):
    x = g.pick(1)
    return g.add(name, x, g.axis(x), exclusive=g.flag(), reverse=g.flag())


@recipe("Softmax", "LogSoftmax", "LogCumSumExp")
def along_an_axis(g, name):
    x = g.pick(1)
    return g.add(name, x, axis=g.axis(x))


@recipe("masked Softmax")
def masked_softmax(g, name):
    x = g.pick(1)
    return without_masked(g, x, g.axis(x))


def without_masked(g, x, axis):
    """A softmax as PyTorch's exporter writes it, in which a whole row may be masked."""
    kept = g.mask(*g.narrower(x.shape))
    lowest, zero = (g.add("CastLike", np.float32(n), x) for n in (-np.inf, 0))
    if g.maybe():
        masked = g.add("Where", kept, x, lowest)
    else:
        masked = g.add("Add", x, g.add("Where", kept, zero, lowest))
    weights = g.add("Softmax", masked, axis=axis)
    return g.add("Where", g.add("IsNaN", weights), zero, weights)


@recipe("TopK")
def top(g, name):
    x = g.pick(1, filled=ALL)
    axis = g.axis(x)
    return g.add(name, x, [g.randint(1, x.shape[axis])], axis=axis, largest=g.flag(), outputs=2)


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def classified(g, name):
    x = g.pick(2, filled=slice(1, 2))
    labels = g.data(g.numbers.integers(-1, x.shape[1], (x.shape[0], *x.shape[2:])))
    weights = g.within(g.operand(x.shape[1]), 0.3, 3) if g.maybe() else None
    how = g.choice(["none", "sum", "mean"])
    return g.add(name, x, labels, weights, ignore_index=-1, reduction=how)


# Normalizations, with an epsilon at which a constant row is still well conditioned

EPSILON = 1 / 16


@recipe("LayerNormalization", "RMSNormalization")
def layer_norm(g, name):
    x = g.pick(1, filled=slice(-2, None))
    axis = -g.randint(1, min(x.rank, 2))
    count = 1 if name == "RMSNormalization" else g.randint(1, 2)
    parameters = [g.operand(*x.shape[axis:]) for _ in range(count)]
    return g.add(name, x, *parameters, axis=axis, epsilon=EPSILON)


@recipe("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def channel_norm(g, name):
    x = g.pick(3, filled=PAST_BATCH)
    parameters, settings = [g.operand(x.shape[1]) for _ in range(2)], {}
    if name == "BatchNormalization":
        parameters += [g.operand(x.shape[1]), g.within(g.operand(x.shape[1]), 0.3, 3)]
    if name == "GroupNormalization":
        settings["num_groups"] = divisor(g, x.shape[1])
    return g.add(name, x, *parameters, epsilon=EPSILON, **settings)


def divisor(g, number):
    return g.choice([n for n in range(1, number + 1) if number % n == 0])


@recipe("MeanVarianceNormalization")
def mean_variance(g, name):
    return g.add(name, g.add("Sin", g.fresh(g.extent(), g.extent(9))), axes=[1])


@recipe("LpNormalization")
def unit_norm(g, name):
    x = g.within(g.pick(1), 0.2, 5)
    return g.add(name, x, axis=g.axis(x), p=g.randint(1, 2))


@recipe("LRN")
def local_response(g, name):
    return g.add(name, g.pick(4, 4, PAST_BATCH), size=g.choice([1, 3, 5]), alpha=0.5)


# Products


@recipe("MatMul", "MatMul of a result")
def matmul(g, name):
    x = g.pick(1)
    batch = g.choice([g.compatible(x.shape[:-2]), [1] * g.randint(0, 2)])
    if g.maybe(0.15):
        return g.add("MatMul", x, g.operand(x.shape[-1]))
    if name == "MatMul":
        return g.add("MatMul", x, g.operand(*batch, x.shape[-1], g.extent()))
    return g.add("MatMul", g.operand(*batch, g.extent(), x.shape[-min(x.rank, 2)]), x)


@recipe("Gemm")
def gemm(g, name):
    x, first, second, columns = g.pick(2, 2), g.flag(), g.flag(), g.extent()
    rows, depth = x.shape[:: -1 if first else 1]
    right = g.operand(*(depth, columns)[:: -1 if second else 1])
    addend = g.operand(*g.narrower([rows, columns])) if g.maybe(0.7) else None
    factors = {"alpha": g.choice([1.0, 0.5]), "beta": g.choice([1.0, -2.0])}
    return g.add(name, x, right, addend, transA=first, transB=second, **factors)


@recipe("Einsum")
def einsum(g, name):
    x = g.pick(1, 3)
    extents = dict(zip("abcde", [*x.shape, g.extent(), g.extent()]))
    terms = ["abc"[: x.rank]]
    terms += ["".join(g.choices(list(extents), k=g.randint(1, 3))) for _ in range(g.randrange(3))]
    letters = sorted(set("".join(terms)))
    kept = "".join(g.sample(letters, g.randint(0, len(letters))))
    others = [g.operand(*(extents[letter] for letter in term)) for term in terms[1:]]
    return g.add(name, x, *others, equation=f"{','.join(terms)}->{kept}")


@recipe("GroupedMatMul")
def grouped(g, name):
    x, groups, columns = g.pick(2, 2), g.extent(1), g.extent()
    chosen = g.data(g.numbers.integers(0, groups, (x.shape[0], g.extent(1))))
    bias = g.operand(groups, columns) if g.maybe() else None
    return g.add(name, x, g.operand(groups, x.shape[1], columns), chosen, bias)


# Windows


def window(g, extents, dilates=True):
    """Its sizes, and attributes with which it fits and is never all padding."""
    sizes, dilations, low, high = [], [], [], []
    for extent in extents:
        size = g.randint(1, min(3, extent + 1))
        dilation = g.randint(1, 2) if dilates and extent > 2 * size else 1
        low.append(g.randint(size > extent, size - 1))
        high.append(g.randint(0, size - 1))
        sizes.append(size)
        dilations.append(dilation)
    strides = [g.choice([1, 1, 2, 3]) for _ in extents]
    return sizes, {"strides": strides, "dilations": dilations, "pads": low + high}


@recipe("Conv")
def conv(g, name):
    x = g.pick(3, 5, PAST_BATCH)
    (sizes, settings), groups = window(g, x.shape[2:]), divisor(g, x.shape[1])
    outputs = groups * g.extent(1)
    filters = g.operand(outputs, x.shape[1] // groups, *sizes)
    bias = g.operand(outputs) if g.maybe() else None
    return g.add(name, x, filters, bias, group=groups, **settings)


@recipe("wide Conv")
def wide_conv(g, name):
    """Enough channels for Winograd's method."""
    x = g.pick(4, 4, PAST_BATCH)
    x = g.add("Conv", x, g.fresh(32, x.shape[1], 1, 1))
    return g.add("Conv", x, g.source(g.numbers.normal(0, 0.05, (32, 32, 3, 3))), pads=[1] * 4)


@recipe("ConvTranspose")
def conv_transpose(g, name):
    x = g.pick(3, 4, PAST_BATCH)
    (sizes, settings), groups = window(g, x.shape[2:]), divisor(g, x.shape[1])
    settings["pads"][len(sizes) :] = [0] * len(sizes)
    extra = [g.randrange(stride) for stride in settings["strides"]]
    filters = g.operand(x.shape[1], g.extent(1), *sizes)
    bias = g.operand(groups * filters.shape[1]) if g.maybe() else None
    return g.add(name, x, filters, bias, group=groups, output_padding=extra, **settings)


@recipe("DeformConv")
def deformed(g, name):
    x = g.pick(4, 4, ALL)
    sizes = [g.randint(1, min(n, 2)) for n in x.shape[2:]]
    places = [n - size + 1 for n, size in zip(x.shape[2:], sizes)]
    filters = g.operand(g.randint(1, 2), x.shape[1], *sizes)
    offsets = g.source(g.numbers.normal(size=(x.shape[0], 2 * math.prod(sizes), *places)))
    mask = g.operand(x.shape[0], math.prod(sizes), *places)
    return g.add(name, x, filters, offsets, g.operand(filters.shape[0]), mask)


@recipe("CausalConvWithState")
def causal_conv(g, name):
    x, size = g.pick(3, 3, PAST_BATCH), g.randint(1, 3)
    batch, channels, _ = x.shape
    past = g.operand(batch, channels, size - 1) if g.maybe() else None
    inputs = x, g.operand(channels, 1, size), g.operand(channels), past
    return g.add(name, *inputs, activation=g.choice(["none", "silu"]), outputs=2)


@recipe("MaxPool", "AveragePool", "LpPool")
def pool(g, name):
    x = g.pick(3, 4, PAST_BATCH)
    sizes, settings = window(g, x.shape[2:])
    if name == "AveragePool":
        settings["count_include_pad"] = g.flag()
    if name == "LpPool":
        settings["p"] = g.randint(1, 3)
    return g.add(name, x, kernel_shape=sizes, ceil_mode=g.flag(), **settings)


@recipe("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(g, name):
    return g.add(name, g.pick(3, 4, PAST_BATCH))


@recipe("MaxUnpool")
def unpool(g, name):
    x = g.pick(3, 3, PAST_BATCH)
    places = 2 * np.arange(x.array.size).reshape(x.shape) + g.numbers.integers(0, 2, x.shape)
    return g.add(name, x, g.data(places), kernel_shape=[2], strides=[2])


@recipe("Col2Im")
def columns_to_image(g, name):
    image = [g.extent(2), g.extent(2)]
    x = g.operand(g.extent(), 4 * g.randint(1, 2), (image[0] - 1) * (image[1] - 1))
    return g.add(name, x, image, [2, 2])


# Sampling


@recipe("Resize")
def resize(g, name):
    x = g.pick(2, filled=slice(-2, None))
    mode = g.choice(["nearest", "linear", "cubic"])
    transform = g.choice(["half_pixel", "align_corners", "asymmetric"])
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    settings["antialias"] = int(mode != "nearest" and g.maybe(0.3))
    sizes = [*x.shape[:-2], g.randint(2, 5), g.randint(2, 5)]
    return g.add(name, x, None, None, sizes[-2:], axes=[x.rank - 2, x.rank - 1], **settings)


@recipe("GridSample")
def grid_sample(g, name):
    x = g.pick(4, 4, PAST_BATCH)
    grid = g.source(g.numbers.normal(size=(x.shape[0], g.randint(1, 2), min(g.extent(), 3), 2)))
    mode, padding = g.choice(["linear", "nearest", "cubic"]), ["zeros", "border", "reflection"]
    return g.add(name, x, grid, mode=mode, padding_mode=g.choice(padding), align_corners=g.flag())


@recipe("AffineGrid")
def affine_grid(g, name):
    batch = g.extent()
    size = [batch, 1, g.extent(2), g.extent(2)]
    return g.add(name, g.operand(batch, 2, 3), size, align_corners=g.flag())


@recipe("RoiAlign", "MaxRoiPool")
def regions(g, name):
    x, count = g.pick(4, 4, ALL), min(g.extent(), 2)
    corners = np.sort(g.numbers.uniform(0, 4, (count, 2, 2)), 1).reshape(count, 4)
    images = g.numbers.integers(0, x.shape[0], count)
    if name == "MaxRoiPool":
        boxes = g.add("CastLike", np.float32(np.column_stack([images, corners])), x)
        return g.add(name, x, boxes, pooled_shape=[2, 1])
    settings = {
        "output_height": 2,
        "sampling_ratio": g.randrange(3),
        "mode": g.choice(["avg", "max"]),
    }
    return g.add(name, x, g.add("CastLike", np.float32(corners), x), g.data(images), **settings)


@recipe("DFT")
def fourier(g, name):
    x = g.operand(g.extent(), g.extent(1), g.randint(1, 2))
    inverse = g.flag()
    one_sided = g.flag() * (x.shape[2] == 1 and not inverse)
    return g.add(
        name, x, g.extent(1) if g.maybe() else None, 1, inverse=inverse, onesided=one_sided
    )


@recipe("STFT")
def short_fourier(g, name):
    x = g.pick(2, 2, PAST_BATCH)
    length = g.randint(1, x.shape[1])
    return g.add(name, g.add("Unsqueeze", x, [2]), g.randint(1, 2), g.operand(length), length)


# Sequence models


@recipe("Attention", "FlexAttention")
def attention(g, name):
    query = g.pick(4, 4, slice(1, None, 2))
    batch, heads, length, size = query.shape
    shared, keys = divisor(g, heads), g.extent(1)
    key, value = g.operand(batch, shared, keys, size), g.operand(batch, shared, keys, g.extent(1))
    if name == "FlexAttention":
        return g.add(name, query, key, value, domain="ai.onnx.preview", scale=0.5)
    shape = [*g.narrower([batch, heads]), length, keys]
    mask = g.choice([None, g.mask(*shape), g.operand(*shape)])
    settings = {"is_causal": g.flag(), "softcap": g.choice([0.0, 2.0]), "scale": 0.25}
    return g.add(name, query, key, value, mask, **settings)


@recipe("attention in nodes")
def spelled_attention(g, name):
    query = g.pick(3, 4)
    *batch, _, size = query.shape
    key = g.operand(*g.narrower(batch), g.extent(1), size)
    order = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
    weights = without_masked(g, g.add("MatMul", query, g.add("Transpose", key, perm=order)), -1)
    return g.add("MatMul", weights, g.operand(*key.shape[:-1], g.extent()))


@recipe("LinearAttention")
def linear_attention(g, name):
    query = g.add("Tanh", g.pick(3, 3, PAST_BATCH))
    batch, length, size = query.shape
    rule = g.choice(["linear", "gated", "delta", "gated_delta"])
    key, value = g.within(g.operand(*query.shape), -0.5, 0.5), g.operand(batch, length, 2)
    decay = g.within(g.operand(batch, length, 1), -2, 0) if "gated" in rule else None
    rate = g.within(g.operand(batch, length, 1), 0, 1) if "delta" in rule else None
    inputs = query, key, value, g.operand(batch, 1, size, 2), decay, rate
    return g.add(name, *inputs, q_num_heads=1, kv_num_heads=1, update_rule=rule, outputs=2)


@recipe("RotaryEmbedding")
def rotary(g, name):
    x = g.pick(4, 4, PAST_BATCH)
    x = g.add("Concat", x, g.operand(*x.shape), axis=3)
    pairs = g.randint(1, x.shape[3] // 2)
    cos, sin = (g.operand(x.shape[0], x.shape[2], pairs) for _ in range(2))
    return g.add(name, x, cos, sin, interleaved=g.flag(), rotary_embedding_dim=2 * pairs)


@recipe("RNN", "GRU", "LSTM")
def recurrent(g, name):
    x, direction = (
        g.pick(3, 3, slice(0, None, 2)),
        g.choice(["forward", "reverse", "bidirectional"]),
    )
    count, hidden = 1 + (direction == "bidirectional"), g.randint(1, 3)
    rows = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    weights = g.operand(count, rows, x.shape[2]), g.operand(count, rows, hidden)
    lengths = np.int32(g.numbers.integers(0, x.shape[0] + 1, x.shape[1]))
    inputs = x, *weights, g.operand(count, 2 * rows), g.data(lengths) if g.maybe(0.3) else None
    settings = {"linear_before_reset": g.flag()} if name == "GRU" else {}
    state = g.operand(count, x.shape[1], hidden)
    return g.add(
        name, *inputs, state, direction=direction, hidden_size=hidden, outputs=2, **settings
    )


@recipe("Adagrad", "Adam", "Momentum")
def optimizer(g, name):
    x = g.pick()
    states = [g.within(g.operand(*x.shape), 0.3, 3) for _ in range(1 + (name == "Adam"))]
    settings = {"norm_coefficient": 0.25}
    if name == "Momentum":
        settings.update(alpha=0.5, beta=0.75, mode=g.choice(["standard", "nesterov"]))
    inputs = g.source(0.5), g.randrange(3), x, g.operand(*x.shape), *states
    domain = "ai.onnx.preview.training"
    return g.add(name, *inputs, domain=domain, outputs=1 + len(states), **settings)


# Control flow and sequences

CONTROL_FLOW = {
    "If": """$y = If ($flag) <
        then_branch = a () => ($p) { $p = Mul($x, $w) },
        else_branch = b () => ($q) { $q = Sin($x) }>""",
    "Loop": """$y = Loop ($trips, $yes, $x) <body = l (int64 $i, bool $go, $v) => ($on, $next) {
        $on = Identity($go) $m = Mul($v, $w) $a = Add($m, $x) $next = Sin($a) }>""",
    "Scan": """$last, $rows = Scan <num_scan_inputs = 1, body = s ($v, $row) => ($next, $out) {
            $a = Add($v, $row) $next = Sin($a) $out = Mul($v, $row) }> ($first, $x)
        $y = Add($rows, $last)""",
    "sequences": """$rows = SplitToSequence($x) $row = SequenceAt($rows, $zero)
        $one = SequenceConstruct($x, $x) $two = SequenceInsert($one, $row)
        $rest = SequenceErase($two, $zero) $y = ConcatFromSequence <axis = 0> ($rest)""",
}


@recipe(*CONTROL_FLOW)
def control_flow(g, name):
    x = g.pick(1, filled=slice(name == "sequences"))
    operands = {"w": g.operand(*g.narrower(x.shape)), "first": g.operand(*x.shape[1:])}
    operands.update(flag=g.mask(), trips=g.data(g.randrange(4)))
    return g.write(CONTROL_FLOW[name], x=x, yes=g.constant(True), zero=g.constant(0), **operands)


CONVEX_OR_CONCAVE = [
    *("Abs", "Relu", "LeakyRelu", "Max", "Min", "MaxPool", "GlobalMaxPool", "GlobalLpPool"),
    *("LpPool", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMin", "MaxRoiPool"),
]
"""With positive weights on their results, these have a subgradient to check at every corner."""
