"""Graphs of random shapes that reach every primitive, for any back end."""

import zlib

import numpy as np

import benday
from benday import ops
from benday.ops import indexing, sliding, trees, views
from benday.ops.apply import apply
from benday.ops.attention import attend_in_blocks, attend_in_place
from benday.ops.indexing import FIRST_EQUAL
from benday.ops.integers import byte_conv, byte_matmul
from benday.ops.quantized import Factor, WeightFormat, small_constant
from forests import LEAVES, random_forest
from reference import interpret

CASES = {}


class Draft:
    """A graph with random inputs. If `symbolic`, the sizes that `size` draws are symbols."""

    def __init__(self, seed, symbolic, empty):
        self.random, self.symbolic, self.empty = np.random.default_rng(seed), symbolic, empty
        self.ir, self.feeds = benday.Ir(), {}

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def size(self, low=1, high=70):
        value = self.number(low, high)
        if self.empty and low == 1:
            self.empty, value = False, 0
        return self.ir.symbols.new("n", value) if self.symbolic else value

    def array(self, shape, dtype, low=-4, high=4):
        shape = [benday.ir.dimensions.example(extent) for extent in shape]
        if np.dtype(dtype).kind == "f":
            return self.random.uniform(low / 2, high / 2, shape).astype(dtype)
        return self.random.integers(0 if dtype == "bool" else low, high, shape).astype(dtype)

    def input(self, *shape, dtype="float32", **limits):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(self.array(shape, dtype, **limits))
        return self.ir.main.input(name, dtype, shape)

    def weight(self, *shape, dtype="float32"):
        return self.ir.main.constant(self.array(shape, dtype))


def case(function):
    CASES[function.__name__] = function
    return function


@case
def float_elements(d):
    rows, columns = d.size(1, 40), d.size()
    x, y = d.input(rows, columns), d.input(columns)
    positive = ops.abs(x) + 0.5
    unary = "neg sign floor ceil round relu exp expm1 tanh sigmoid erf sin cos"
    binary = "add sub mul maximum minimum atan2 equal less less_equal"
    return [
        *(getattr(ops, name)(x) for name in unary.split()),
        *(getattr(ops, name)(x, y) for name in binary.split()),
        *(function(positive) for function in (ops.sqrt, ops.log, ops.log1p)),
        *(function(y, positive) for function in (ops.div, ops.fmod, ops.mod)),
        ops.pow(positive, y),
        ops.add_bias(ops.scale(x, 0.3), y),
        ops.require(ops.where(x < y, x, y), positive > 0, "never"),
        ops.bitcast(x, "int32"),
    ]


@case
def integer_elements(d):
    dtype = ["int64", "int32", "int8"][d.number(0, 2)]
    rows, columns = d.size(1, 9), d.size()
    x, y = d.input(rows, columns, dtype=dtype), d.input(rows, 1, dtype=dtype)
    names = "add mul div mod fmod pow bitwise_and bitwise_or bitwise_xor"
    counted = ops.iota(d.ir.main, columns, dtype) + ops.dimensions(d.ir.main, rows, dtype)
    shifts = [x << (y & 3), x >> (y & 3), ~x, ops.cast(x, "float16"), counted]
    nonzero = ops.where(ops.equal(y, 0), -1, y)
    return [getattr(ops, name)(x, nonzero) for name in names.split()] + shifts


@case
def strided_views(d):
    x = d.input(d.size(1, 5), d.size(9, 40), d.size(9, 80))
    turned = ops.transpose(x, d.random.permutation(3))
    sliced = ops.slice(x, [1, -1], [99, -99], [1, 2], [2, -d.number(1, 2)])
    spread = ops.broadcast(ops.narrow(x, 1, 2, 1), x.shape)
    plain = ops.stop_gradient(ops.identity(views.after(x, x)))
    return [ops.move_axis(x, 2, 0), turned * 2, sliced, sliced + 1, spread, plain + spread]


@case
def views_without_strides(d):
    rows, columns = d.size(1, 9), d.size(2, 30)
    x, y = d.input(rows, columns), d.input(rows, d.number(1, 20))
    flat = ops.reshape(ops.transpose(x), [-1])
    joined = ops.concat([x, -y, x], axis=1)
    padded = ops.pad(x, [1, -1], [2, 3], 7.5, interior=[d.number(0, 1), d.number(0, 2)])
    return [flat + 1, ops.relu(joined), ops.concat([x * 2, y], 1), padded, ops.concat([x, x]) * 3]


@case
def reductions(d):
    x = d.input(d.size(1, 6), d.size(1, 40), d.size())
    axes = [axis for axis in range(3) if d.number(0, 1)] or [d.number(0, 2)]
    whole = ops.cast(x * 2, "int64")
    functions = (ops.reduce_sum, ops.reduce_max, ops.reduce_min)
    products = ops.reduce_prod(x * 0.01 + 1, axes)
    return [function(each, axes) for function in functions for each in (x, whole)] + [products]


@case
def row_kernels(d):
    x = d.input(d.size(1, 4), d.size(2, 40), d.size(2, 150))
    normalized, mean, _ = ops.standardize(x + 1, [1, 2][d.number(0, 1) :], 1e-5)
    return [ops.softmax(x), ops.softmax(x * 2, 1), ops.log_softmax(x * 3), normalized, mean]


@case
def large_reductions(d):
    x = d.input(d.size(1, 9), 128, 130)
    return [ops.reduce_mean(x), ops.reduce_max(x, [0, 1]), ops.reduce_max(ops.reshape(x, [-1]))]


@case
def scans_and_sorts(d):
    x = d.input(d.size(1, 20), d.size(5, 40))
    ties = ops.round(x * 2)
    scans = [ops.cumsum(x, 0), ops.cumsum(x, 1), ops.cumprod(x * 0.1 + 1, d.number(0, 1))]
    repeats = apply(FIRST_EQUAL, ops.cast(ops.reshape(x, [-1]) * 3, "int64") << 40)
    return [
        *scans,
        repeats,
        ops.top_indices(ties, 3),
        ops.top_indices(ties, x.shape[1], largest=False),
    ]


@case
def gathers_and_scatters(d):
    count, columns = d.size(1, 30), d.size(2, 50)
    x, rows = d.input(6, columns), d.input(count, dtype="int64", low=-6, high=6)
    each = d.input(count, columns, dtype="int32", low=-6, high=6)
    updates = d.input(count, columns)
    how = ["none", "add", "mul", "max", "min"][d.number(0, 4)]
    patched = indexing.update_slice(x, d.input(2, 2), (1, 1), (2, -1))
    return [
        ops.take(x, rows) + 1,
        ops.take(ops.transpose(x), rows, 1),
        ops.take_along_axis(x, each, 0),
        ops.put(x, rows, updates, reduction=how),
        ops.scatter(x, updates, [each], [None, 1], reduction=how),
        ops.assign(ops.identity(x), patched),
    ]


@case
def pooling(d):
    x = d.input(d.size(1, 2), d.number(1, 40), d.size(7, 14), d.size(7, 20))
    x = ops.move_axis(ops.move_axis(x, 1, 3) * 2, 3, 1) if d.number(0, 1) else x
    sizes, strides, dilations = ([d.number(1, most) for _ in range(2)] for most in (3, 3, 2))
    padded = ops.pad(x, [0, 0, 1, 0], [0, 0, 1, 2], -9)
    framed = apply(
        sliding.WINDOWS, padded, sizes=(*sizes,), strides=(*strides,), dilations=(*dilations,)
    )
    steps = {"strides": (*strides,), "dilations": (*dilations,)}
    laid = apply(sliding.OVERLAP_ADD, framed * 2, extents=padded.shape[2:], **steps)
    return [ops.window_maximum(framed, 2), ops.reduce_sum(framed, [4, 5]), laid]


@case
def products(d):
    dtype = ["float32", "float32", "float64", "int32"][d.number(0, 3)]
    batch, rows, inner, columns = d.size(1, 3), d.size(1, 150), d.number(0, 600), d.number(1, 90)
    x = d.input(batch, rows, inner, dtype=dtype)
    turned = ops.transpose(d.input(batch, inner, rows, dtype=dtype), [0, 2, 1])
    return [
        ops.relu(x @ d.weight(inner, columns, dtype=dtype) + d.input(columns, dtype=dtype)),
        turned @ d.input(batch, inner, columns, dtype=dtype),
        x @ ops.transpose(d.input(columns, inner, dtype=dtype)),
        d.input(1, inner, dtype=dtype) @ d.weight(2, inner, 150, dtype=dtype),
    ]


@case
def products_of_symbolic_depth(d):
    rows, inner, columns = d.size(1, 20), d.size(1, 700), d.size()
    x = ops.transpose(d.input(inner, rows, dtype="float16"))
    return [
        ops.cast(x, "float32") @ d.input(inner, columns),
        x @ d.input(inner, 1, dtype="float16"),
    ]


@case
def attention(d):
    batch, queries, keys, width = d.size(1, 2), d.size(1, 70), d.size(2, 90), d.number(1, 40)
    q, k, v = (
        ops.transpose(d.input(batch, n, 3, width), [0, 2, 1, 3]) for n in (queries, keys, keys)
    )
    scores = q @ ops.transpose(k, [0, 1, 3, 2]) * 0.3 + d.input(batch, 1, 1, keys)
    return [
        ops.reshape(
            ops.transpose(ops.softmax(scores) @ v, [0, 2, 1, 3]), [batch, queries, 3 * width]
        )
    ]


def _convolution(d, groups, channels, outputs, rank):
    x = d.input(
        d.size(1, 2), groups * channels, *(d.size(5, [60, 14, 7][rank - 1]) for _ in range(rank))
    )
    shape = (groups * outputs, channels, *(d.number(1, 3) for _ in range(rank)))
    geometry = {
        "strides": [d.number(1, 2) for _ in range(rank)],
        "dilations": [d.number(1, 2) for _ in range(rank)],
        "pads": [(d.number(0, 2), d.number(0, 1)) for _ in range(rank)],
        "groups": groups,
    }
    filters = d.input(*shape)
    frozen = ops.add_bias(ops.conv(x, d.weight(*shape), **geometry), d.input(shape[0]))
    changing = ops.conv(x, filters, **geometry)
    op = changing.producer
    return [
        ops.relu(frozen),
        changing,
        *op.primitive.gradient_rule(frozen * 0.1, changing, *op.inputs, **op.attributes),
    ]


@case
def convolutions(d):
    return _convolution(d, d.number(1, 2), d.number(2, 40), d.number(1, 40), d.number(1, 3))


@case
def depthwise_convolutions(d):
    return _convolution(d, d.number(2, 40), 1, 1, d.number(1, 2))


@case
def deep_convolutions(d):
    x = d.input(d.size(1, 2), 600, 4, 3)
    return [ops.conv(x, d.weight(20, 600, n, n), pads=[(n // 2, 0)] * 2) for n in (1, 3)]


@case
def winograd_convolutions(d):
    x = d.input(d.size(1, 2), d.number(32, 40), d.size(8, 15), d.size(8, 15))
    filters, pads = d.input(50, x.shape[1], 3, 3), [(1, 1), (d.number(0, 2), 1)]
    changing = ops.conv(x, filters, pads=pads)
    small = ops.conv(d.input(1, 128, 7, 7), d.weight(128, 128, 3, 3), pads=[(1, 1)] * 2)
    return [
        ops.relu(changing),
        small,
        *benday.grad(ops.reduce_sum(changing * changing), [x, filters]),
    ]


@case
def byte_products(d):
    rows, columns, depth = d.size(1, 30), d.size(), d.size()
    unsigned = {"dtype": "uint8", "low": 0, "high": 256}
    long, across = d.input(2, rows, 2101, **unsigned), d.input(depth, rows, **unsigned)
    fed = d.input(2, columns, depth, dtype="int8", low=-128, high=128)
    small, large = (d.ir.main.constant(d.array((2101, 70), "int8", -n, n)) for n in (64, 128))
    return [
        ops.cast(byte_matmul(long, large), "float32") * 0.5,
        byte_matmul(long, small),
        byte_matmul(ops.transpose(across), ops.transpose(fed, [0, 2, 1])),
        byte_matmul(ops.transpose(d.input(12, rows, **unsigned)), d.weight(12, 9, dtype="int8")),
        byte_matmul(d.input(1, 30, **unsigned), d.weight(30, 150, dtype="int8")),
    ]


@case
def byte_convolutions(d):
    results = []
    for groups, channels, size in (1, 3, 3), (1, 40, 3), (1, 64, 1), (2, 6, 2), (20, 1, 3):
        image = d.input(
            d.size(1, 2), groups * channels, d.size(5, 14), 9, dtype="uint8", low=0, high=256
        )
        outputs = groups * (d.number(1, 50) if channels > 1 else 1)
        filters = d.array((outputs, channels, size, size), "int8", low=-128, high=128)
        steps = {"strides": (d.number(1, 2), 1), "dilations": (1, d.number(1, 2))}
        given = {"pads": ((1, 0), (d.number(0, 1),) * 2), "padding": d.number(0, 255), **steps}
        results.append(byte_conv(image, d.ir.main.constant(filters), groups=groups, **given))
    return results


@case
def numpy_operators(d):
    outer = benday.NumpyOperator(np.add.outer, lambda x, y: (x.dtype, (*x.shape, *y.shape)))
    return [outer(ops.transpose(d.input(d.size(1, 9), 5)), d.input(d.size())) * 2]


@case
def small_weights(d):
    depth, columns, graph = 32 * d.number(1, 5) + 8 * d.number(0, 2), d.number(40, 90), d.ir.main
    blocks = -(-depth // 32)
    codes = graph.constant(d.array((columns, 16 * blocks), "uint8", low=0, high=256))
    format = WeightFormat(4, (Factor(np.dtype("float32"), 32),), 8)
    fields = [codes, d.weight(columns, blocks)]
    exact, coarse = (
        small_constant(graph, format, (columns, depth), fields, packed=True, int8_inputs=rounds)
        for rounds in (False, True)
    )
    # Whole numbers with a peak of 127 in every block survive their rounding to eight bits.
    whole = ops.where(
        ops.equal(ops.iota(graph, depth) % 32, 0),
        127,
        ops.round(d.input(d.size(1, 20), depth) * 50),
    )
    tokens = d.size(1, 700)
    routes = d.input(tokens, 2, dtype="int32", low=-1, high=3)
    chosen = ops.take(d.weight(5, depth, 20), d.input(3, 2, dtype="int64"))
    return [
        ops.relu(d.input(2, d.size(1, 150), depth) @ ops.transpose(exact)),
        ops.transpose(d.input(depth, 1)) @ ops.transpose(exact),
        whole @ ops.transpose(coarse),
        ops.relu(d.input(2, d.size(1, 150), columns) @ coarse),
        ops.take(exact, d.input(d.size(1, 9), dtype="int64")),
        d.input(3, 1, 1, depth) @ chosen,
        ops.tanh(d.input(tokens, 2, 1, 40) @ ops.take(d.weight(3, 40, 70), routes)),
    ]


@case
def attention_in_place(d):
    shared, size, keys = d.number(1, 2), d.number(1, 70), d.size(2, 300)
    heads, results = shared * d.number(1, 5), []
    for queries, dtype in (d.size(2, 3), "float16"), (d.size(20, 60), "float32"):
        key, value = (d.input(2, shared, keys, n, dtype=dtype) for n in (size, 20))
        first = d.input(2, queries, dtype="int64", low=0, high=5)
        stop = ops.minimum(d.input(queries, dtype="int64", low=0, high=400), keys)
        extras = {"bias": d.input(heads, 1, keys), "sink": d.input(heads), "softcap": 3.0}
        query, given = d.input(2, heads, queries, size), extras if d.number(0, 1) else {}
        results.append(attend_in_place(query, key, value, first, stop, scale=0.3, **given))
    return results


@case
def attention_and_its_gradient(d):
    shared, keys, queries = d.number(1, 2), d.size(2, 120), d.size(1, 150)
    heads, sizes = shared * d.number(1, 3), (d.number(1, 90), d.number(1, 40))
    query = d.input(2, heads, queries, sizes[0])
    key, value = (d.input(2, shared, keys, size) for size in sizes)
    first = d.input(2, queries, dtype="int64", low=0, high=5)
    stop = ops.minimum(d.input(queries, dtype="int64", low=0, high=150), keys)
    kept = d.input(queries, keys, dtype="bool", high=2)
    extras = {"bias": d.input(heads, 1, keys), "kept": kept, "softcap": 3.0}
    given = extras if d.number(0, 1) else {}
    result = attend_in_blocks(query, key, value, first, stop, scale=0.3, **given)
    return [result, *benday.grad(ops.sin(result), [query, key, value])]


def drafted(name, seed, *, symbolic=False, empty=False):
    draft = Draft([zlib.crc32(name.encode()), seed], symbolic, empty)
    draft.ir.main.outputs = CASES[name](draft)
    return draft


@case
def forests(d):
    return [
        trees.tree_scores(
            d.input(d.size(), 5),
            *random_forest(d.random, "float32", 11, 3)[:3],
            leaves=LEAVES,
            targets=3,
        )
    ]


def assert_meaning(draft, program):
    arrays = list(draft.feeds.values())
    results = program.run(program.bind(arrays), arrays)
    for position, expected in enumerate(interpret(draft.ir, draft.feeds)):
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}.get(expected.dtype.name, 0)
        np.testing.assert_allclose(
            results[position],
            expected,
            0,
            tolerance * scale,
            err_msg=f"output {position}",
            strict=True,
        )
