"""Products, convolutions and attention on a GPU, against NumPy and the CPU, as sizes change."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import benday
from benday import ops
from benday.cuda import emulator, interpreter
from benday.cuda.codegen import indices
from benday.cuda.target import H100
from benday.ops.attention import attend_in_blocks, attend_in_place
from benday.ops.integers import byte_matmul
from benday.runtime.compile import compile_program
from benday.runtime.session_memory import SessionMemory
from gpus import DEVICE, sources_of
from kernel_cases import assert_meaning, drafted
from real_layers import Network, built, encoder_layer
from reference import interpret
from sampling import sampled

RANDOM = np.random.default_rng(0)
WITH_PRODUCTS = [
    "attention",
    "products",
    "convolutions",
    "depthwise_convolutions",
    "byte_convolutions",
    "attention_in_place",
    "attention_and_its_gradient",
]


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """Small tensors fill it, and so reach the kernels for large ones."""
    target = dataclasses.replace(H100, multiprocessors=4)
    monkeypatch.setattr(emulator.the_emulator(), "target", target)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def session_of(ir, device=DEVICE, **options):
    return benday.InferenceSession(
        ir, device=device, options=benday.Options(poison=True, **options)
    )


def feeds_of(*arrays):
    return {f"x{position}": array for position, array in enumerate(arrays)}


def assert_close(found, expected, tolerance=1e-5):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-9)
    np.testing.assert_allclose(found, expected, 0, tolerance * scale)


def assert_as_on_cpu(function, *runs, tolerance=1e-5, **options):
    gpu, cpu = session_of(built(function), **options), session_of(built(function), "cpu")
    for arrays in runs:
        results = (session.run(None, feeds_of(*arrays)) for session in (gpu, cpu))
        for found, expected in zip(*results, strict=True):
            assert_close(found, expected, tolerance)
    return gpu


def kinds(session):
    return [kernel.kind for kernel in session.program.kernels]


def test_one_program_has_a_form_for_each_number_of_rows(monkeypatch):
    launched, run = [], interpreter.interpret
    monkeypatch.setattr(interpreter, "interpret", lambda *x: [launched.append(x[0]), run(*x)])
    network, weights = Network(), normal(300, 70)
    x, residual = network.input(rows := network.size(9), 300), network.input(rows, 70)
    network.ir.main.outputs = [ops.relu(x @ network.ir.main.constant(weights)) + residual]
    session, counts = session_of(network.ir, "cuda-emulator"), []
    for count in 1, 4, 5, 130, 385:
        before, x, residual = len(launched), normal(count, 300), normal(count, 70)
        (y,) = session.run(None, feeds_of(x, residual))
        assert_close(y, np.maximum(x.astype(float) @ weights, 0) + residual)
        counts.append(len(launched) - before)
    # Only 5 rows leave so many multiprocessors idle that their sums are split.
    assert counts == [1, 1, 2, 1, 1]
    assert set(launched) == set(sources_of(session.program))
    assert session.compilations == 1 and len(kinds(session)) == 1


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    sampled([(2, 9001, 7), (1, 9001, 1), (20, 700, 20), (100, 4100, 100)], 2),
)
def test_a_split_sum_has_the_same_bits_each_time(rows, depth, columns):
    x, weights = normal(rows, depth), normal(depth, columns)
    session = session_of(
        built(lambda n: [ops.tanh(n.input(*x.shape) @ n.input(*weights.shape) / 99)])
    )
    first, second = (session.run(None, feeds_of(x, weights))[0] for _ in range(2))
    assert_close(first, np.tanh(x.astype(float) @ weights / 99))
    np.testing.assert_array_equal(first, second)
    assert len(sources_of(session.program)) == 2


@pytest.mark.parametrize("dtype", sampled(["int64", "uint8", "int32", "uint64", "int16"], 2))
def test_integers_wrap_as_in_numpy(dtype):
    limits = np.iinfo(dtype)
    session = session_of(
        built(lambda n: [n.input(n.size(3), 37, dtype=dtype) @ n.input(37, 21, dtype=dtype)])
    )
    for rows in 2, 35:
        x, y = (RANDOM.integers(limits.min, limits.max, s, dtype) for s in ((rows, 37), (37, 21)))
        np.testing.assert_array_equal(session.run(None, feeds_of(x, y))[0], x @ y, strict=True)


def test_bytes_are_exact_at_their_extremes():
    weights = RANDOM.choice(np.array([-128, 127], np.int8), (1100, 20))
    weights[:, :2] = -128, 127

    def function(n):
        return [byte_matmul(n.input(n.size(3), 1100, dtype="uint8"), n.ir.main.constant(weights))]

    session = session_of(built(function))
    for rows in 1, 17, 400:
        x = RANDOM.choice(np.array([0, 255, 255, 255], np.uint8), (rows, 1100))
        np.testing.assert_array_equal(session.run(None, feeds_of(x))[0], x.astype(int) @ weights)


def _cut(array, precision):
    if precision == "tf32":
        return (array.view(np.int32) >> 13 << 13).view(np.float32).astype(float)
    return array.astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_precision_rounds_the_operands_and_not_the_sums(precision):
    x, weights, fed = normal(33, 45), normal(45, 18), normal(45, 18)

    def function(n):
        left = ops.relu(n.input(33, 45))
        return [left @ n.ir.main.constant(weights), left @ n.input(45, 18)]

    results = session_of(built(function), precision=precision).run(None, feeds_of(x, fed))
    for found, right in zip(results, (weights, fed), strict=True):
        assert_close(found, _cut(np.maximum(x, 0), precision) @ _cut(right, precision))
        assert abs(found - np.maximum(x, 0) @ right).max() > 1e-3


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_product_whose_last_bits_matter_is_not_rounded(precision):
    """Three products of tf32 would lose the last bits of a number that a mask picks."""
    x, picks = RANDOM.integers(1 << 24, size=(20, 32)).astype(np.float32), np.eye(32)[::-1]

    def function(n):
        return [ops.cast(n.input(20, 32) @ n.ir.main.constant(picks, "float32"), "int64")]

    session = session_of(built(function), precision=precision)
    np.testing.assert_array_equal(session.run(None, feeds_of(x))[0], x[:, ::-1])
    assert "mma" not in session.program.kernels[0].ptx("sm_80")


@pytest.mark.parametrize(
    ("groups", "channels", "outputs", "precision"),
    sampled(
        [
            (1, 32, 20, "float32"),
            (1, 5, 17, "bfloat16"),
            (2, 3, 9, "tf32"),
            (3, 4, 4, "bfloat16"),
            (1, 1, 1, "float32"),
            (6, 1, 2, "float32"),
        ],
        5,
    ),
)
def test_convolutions_and_their_gradients_as_images_change(groups, channels, outputs, precision):
    shape = (groups * outputs, channels, 3, 2)

    def function(n):
        x, filters = n.input(n.size(2), groups * channels, n.size(9), n.size(8)), n.input(*shape)
        given = {
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [(1, 2), (-1, 1)],
            "groups": groups,
        }
        y = ops.conv(x, filters, **given)
        frozen = ops.conv(x, n.weight(*shape), **given)
        return [y, ops.relu(frozen), *benday.grad(y * y, [x, filters])]

    runs = [
        (normal(batch, groups * channels, *image), normal(*shape))
        for batch, *image in ((2, 9, 8), (1, 2, 3), (3, 15, 8))
    ]
    tolerance = {"float32": 1e-5, "tf32": 5e-3, "bfloat16": 2e-2}[precision]
    assert_as_on_cpu(function, *runs, tolerance=tolerance, precision=precision)


@pytest.mark.parametrize("groups", [1, 12])
def test_a_nan_stays_in_the_windows_that_hold_it(groups):
    x = normal(1, 12, 7, 7)
    x[0, 3, 0, 6], x[0, 5, 6, 0] = np.nan, np.nan

    def function(n):
        filters = n.weight(12, 12 // groups, 3, 3)
        return [ops.conv(n.input(*x.shape), filters, pads=[(1, 1)] * 2, groups=groups)]

    (y,) = assert_as_on_cpu(function, [x]).run(None, feeds_of(x))
    assert np.isnan(y).sum() == 8 * 12 // groups


def _attention(n, size=24, value_size=24, after=lambda weights: weights):
    queries, keys = n.size(5), n.size(7)
    query, key = n.input(2, queries, size), n.input(2, keys, size)
    scores = query @ ops.transpose(key, [0, 2, 1]) * size**-0.5 + n.input(queries, keys)
    return [after(ops.softmax(scores)) @ n.input(2, keys, value_size) + 1]


def _attention_feeds(queries, keys, size=24, value_size=24):
    bias = normal(queries, keys)
    return [normal(2, queries, size), normal(2, keys, size), bias, normal(2, keys, value_size)]


@pytest.mark.parametrize(
    ("sizes", "precision"),
    sampled([((24, 24), "float32"), ((150, 140), "float32"), ((24, 9), "bfloat16")], 2),
)
def test_attention_is_one_kernel_at_any_length(sizes, precision):
    runs = [_attention_feeds(*lengths, *sizes) for lengths in ((5, 7), (1, 150), (70, 33))]
    tolerance = 1e-5 if precision == "float32" else 2e-2
    session = assert_as_on_cpu(
        lambda n: _attention(n, *sizes), *runs, tolerance=tolerance, precision=precision
    )
    assert kinds(session).count("attention") == 1 and "matmul" not in kinds(session)


@pytest.mark.parametrize("guarded", [False, True])
def test_queries_that_see_no_key_or_a_nan(guarded):
    def after(weights):
        return ops.where(ops.equal(weights, weights), weights, 0) if guarded else weights

    arrays = _attention_feeds(20, 40)
    bias = arrays[2]
    bias[0], bias[1], bias[2, :35] = -np.inf, np.finfo(np.float32).min, -np.inf
    bias[3, 20], bias[4, 39] = np.nan, np.inf
    session = assert_as_on_cpu(lambda n: _attention(n, after=after), arrays)
    assert kinds(session) == ["attention"]


def test_other_rows_between_two_products_are_stored():
    session = assert_as_on_cpu(lambda n: _attention(n, after=ops.sqrt), _attention_feeds(20, 40))
    assert kinds(session).count("matmul") == 2


def test_a_cache_is_read_only_where_some_query_sees_it():
    def function(n):
        queries, keys = n.size(2), n.size(9)
        operands = n.input(1, 6, queries, 20), *(n.input(1, 2, keys, 20) for _ in range(2))
        ends = (n.input(queries, dtype="int64") for _ in range(2))
        return [attend_in_place(*operands, *ends, scale=0.3)]

    session = session_of(ir := built(function))
    for queries, keys in (1, 300), (25, 70), (2, 12):
        query, key, value = normal(1, 6, queries, 20), *normal(2, 1, 2, keys, 20)
        ends = np.full(queries, 5), keys - 3 - np.arange(queries)[::-1]
        reference = benday.InferenceSession(ir).run(None, feeds_of(query, key, value, *ends))
        for cache in key, value:
            cache[:, :, :5] = cache[:, :, -3:] = np.nan
        assert_close(session.run(None, feeds_of(query, key, value, *ends))[0], reference[0])


@pytest.mark.parametrize(
    ("size", "value_size", "precision"),
    sampled([(20, 12, "float32"), (70, 140, "float32"), (20, 20, "bfloat16")], 3),
)
def test_gradients_of_attention_through_a_window(size, value_size, precision):
    def function(n):
        length = n.size(9)
        operands = [n.input(1, *x) for x in ((2, length, size), (1, length, size))]
        operands.append(n.input(1, 1, length, value_size))
        stop = ops.iota(n.ir.main, length)
        y = attend_in_blocks(*operands, ops.maximum(stop - 30, 0), stop, scale=0.2, softcap=4.0)
        return [y, *benday.grad(ops.sin(y), operands)]

    runs = [
        [normal(1, 2, n, size), normal(1, 1, n, size), normal(1, 1, n, value_size)]
        for n in (3, 131)
    ]
    tolerance = 1e-5 if precision == "float32" else 3e-2
    assert_as_on_cpu(function, *runs, tolerance=tolerance, precision=precision)


@pytest.mark.parametrize("name", sampled(WITH_PRODUCTS, every=len(WITH_PRODUCTS)))
def test_with_indices_of_64_bits_and_no_shared_storage(name, monkeypatch):
    monkeypatch.setattr(indices, "LARGEST_NARROW", 0)
    draft = drafted(name, 1, symbolic=True)
    options = benday.Options(poison=True, inplace=False, rewrites=[])
    assert_meaning(draft, compile_program(draft.ir, options, SessionMemory(1, DEVICE)))


def test_twelve_equal_layers_compile_once():
    def encoder(n, layers):
        x, mask = n.input(1, 20, 32), n.input(1, 1, 1, 20)
        for _ in range(layers):
            x = encoder_layer(n, x, mask, 2)
        return [x]

    feeds, names = feeds_of(normal(1, 20, 32) / 99, normal(1, 1, 1, 20)), []
    for layers in 1, 12:
        session = session_of(ir := built(encoder, layers))
        (y,) = session.run(None, feeds)
        names.append({source.name for source in sources_of(session.program)})
        if layers == 1:
            assert_close(y, interpret(ir, feeds)[0], 1e-4)
    assert names[0] == names[1] and kinds(session).count("attention") == 12
