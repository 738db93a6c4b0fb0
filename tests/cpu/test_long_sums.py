"""Long sums are at least as accurate as ONNX Runtime's, and the same on any number of threads."""

import numpy as np
import onnxruntime
import pytest

import benday
from benday import ops
from benday.runtime.compile import compile_program
from benday.runtime.session_memory import SessionMemory
from onnx_text import POISONED, parse, session_of

F = np.float32
LONG = 1_000_000
ROUNDING = 128 * 2.0**-26
"""What the serial sum in a block of 128 loses, when all its terms round the same way."""


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


SUMS = {
    "pool after conv": (
        "c = Conv(a, b)  y = GlobalAveragePool(c)",
        [(1, 1, 1024, 1024), (8, 1, 1, 1)],
        lambda a, b: a.mean() * b.reshape(1, 8, 1, 1),
    ),
    "row": ("y = ReduceSum(a)", [(LONG + 3,)], lambda a: a.sum(keepdims=True)),
    "columns": (
        "axes = Constant<value_ints = [0]>()  y = ReduceMean(a, axes)",
        [(100_003, 20)],
        lambda a: a.mean(0, keepdims=True),
    ),
    "softmax": ("y = Softmax(a)", [(2, LONG)], softmax),
    "product": ("y = MatMul(a, b)", [(2, LONG), (LONG, 3)], np.matmul),
    "dot": ("y = MatMul(a, b)", [(1, LONG), (LONG, 1)], np.matmul),
    "attention": (
        "s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, c)",
        [(2, 2), (2, 300_000), (300_000, 3)],
        lambda a, b, c: softmax(a @ b) @ c,
    ),
    "deep conv": (
        "y = Conv(a, b)",
        [(1, 300_000, 1), (2, 300_000, 1)],
        lambda a, b: np.einsum("nck,ock->no", a, b)[..., None],
    ),
}


def filled(shapes, uniform):
    random = np.random.default_rng(0)
    return [np.full(x, 0.1, F) if uniform else random.uniform(0.5, 1, x).astype(F) for x in shapes]


def error(actual, exact):
    return np.abs(actual / exact - 1).max()


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("name", SUMS)
def test_long_sums(name, is_open):
    nodes, shapes, meaning = SUMS[name]
    declared = [
        f"float[{', '.join(f'n{n}' if is_open and n > 999 else str(n) for n in shape)}] {x}"
        for x, shape in zip("abc", shapes)
    ]
    model = parse(f"g ({', '.join(declared)}) => (y) {{ {nodes} }}")
    one, three = (benday.InferenceSession(model, threads=n, options=POISONED) for n in (1, 3))
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for uniform in (False, True):
        feeds = dict(zip("abc", filled(shapes, uniform)))
        exact = meaning(*(x.astype(float) for x in feeds.values()))
        (y,) = one.run(None, feeds)
        assert error(y, exact) <= min(ROUNDING, max(error(peer.run(None, feeds)[0], exact), 4e-7))
        np.testing.assert_array_equal(three.run(None, feeds)[0], y)


def test_one_program_serves_short_and_long_products():
    session = session_of("g (float[30, k] a, float[k, 40] b) => (y) { y = MatMul(a, b) }")
    for depth in (5, 8192, 8193, 20_001):
        a, b = filled([(30, depth), (depth, 40)], uniform=False)
        assert error(session.run(None, {"a": a, "b": b})[0], a.astype(float) @ b) < ROUNDING


def computed(ir, *arrays):
    program = compile_program(ir, POISONED, SessionMemory(2))
    return program.run(program.bind(arrays), arrays)


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize(
    ("image", "filters"),
    [
        ((1, 2, 400_000), (3, 2, 3)),
        ((40, 2, 100, 100), (3, 2, 3, 3)),
        ((2, 2, 600, 600), (2, 1, 3, 3)),
    ],
    ids=["one long line", "many lines", "depthwise"],
)
def test_the_gradients_of_filters_and_biases(image, filters, is_open):
    ir = benday.Ir()
    shape = [ir.dimension(f"n{n}", n) if is_open and n > 9 else n for n in image]
    x = ir.main.input("x", "float32", shape)
    w, b = (ir.main.input(name, "float32", s) for name, s in [("w", filters), ("b", filters[:1])])
    y = ops.add_bias(ops.conv(x, w, groups=image[1] // filters[1]), b)
    ir.main.outputs = benday.grad(ops.reduce_sum(y * 0.3), [w, b])
    of_filters, of_bias = computed(ir, *filled([image, filters, filters[:1]], uniform=True))
    count = image[0] * np.prod(np.array(image[2:]) - 2)
    assert error(of_filters, 0.03 * count) < ROUNDING
    assert error(of_bias, 0.3 * count) < ROUNDING


def test_the_mean_of_as_many_ones_as_a_tensor_can_hold():
    session = session_of(
        "g (float[1] x, int64[1] n) => (y) { many = Expand(x, n)  y = ReduceMean(many) }"
    )
    (y,) = session.run(None, {"x": np.ones(1, F), "n": np.array([2**31 - 2])})
    assert error(y, 1) < 2e-7


@pytest.mark.parametrize("special", [[np.inf], [np.inf, -np.inf], [np.nan], [3e38, 3e38]])
def test_a_long_sum_keeps_infinities_and_nans(special):
    x = np.ones(50_000, F)
    x[[0, 25_600][: len(special)]] = special
    (y,) = session_of("g (float[n] x) => (y) { y = ReduceSum(x) }").run(None, {"x": x})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, [x.sum()])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int32", [60_000] * 40_000),
        ("int32", [-(2**31), -(2**31), -3]),
        ("uint32", [2**32 - 1] * 3),
        ("int64", [1_700_000_000 * 10**9 + n**3 for n in range(9)]),
        ("int64", [-(2**63), -(2**63), 7]),
        ("int64", [-3, -4, 2]),
        ("int64", [-3, -5, 2]),
        ("uint64", [2**64 - 1, 2**64 - 2, 5]),
    ],
)
def test_a_mean_of_integers_does_not_overflow(dtype, values):
    session = session_of(f"g ({dtype}[n] x) => (y) {{ y = ReduceMean(x) }}")
    (y,) = session.run(None, {"x": np.array(values, dtype)})
    total = sum(values)
    assert y.dtype == dtype
    assert y.tolist() == [abs(total) // len(values) * (1 if total > 0 else -1)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [5, 9, 10, 17, 18, 33])
def test_the_masked_lanes_of_a_quotient_stay_out_of_its_sum(rows, dtype):
    ir, random = benday.Ir(), np.random.default_rng(0)
    a, b = (ir.main.input(name, dtype, (rows, 2)) for name in "ab")
    ir.main.outputs = [ops.reduce_sum(a / b, 0)]
    feeds = {name: random.uniform(1, 2, (rows, 2)).astype(dtype) for name in "ab"}
    (found,) = benday.InferenceSession(ir, options=POISONED).run(None, feeds)
    np.testing.assert_allclose(found, (feeds["a"] / feeds["b"]).sum(0), rtol=1e-5)
