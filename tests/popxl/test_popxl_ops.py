"""Each op against NumPy. tests/exporters has those that are checked against PyTorch."""

import math

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats

import popxl
from popart import popart_exception, popart_runtime_error
from popxl import ops
from popxl.ops import var_updates as updates

X, Y, ROW, CUBE = floats(3, 4), floats(3, 4, seed=1), floats(4), floats(2, 3, 4)
POSITIVE, ODD = abs(X) + 0.1, np.float32([0, -2, np.inf, -np.inf, np.nan])
WHOLE = np.int32([[7, -7, 0, 3], [2, 9, -4, 0], [5, 5, 1, -8]])
erf = np.vectorize(math.erf)


def softmax(x, axes=-1):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def agree(cases, *arrays):
    """One program for all cases, each a function of tensors and the array that it should give."""
    found = evaluate(lambda *ts: [function(*ts) for function, _ in cases], *arrays)
    for at, (actual, (_, expected)) in enumerate(zip(found, cases, strict=True)):
        assert actual.shape == np.shape(expected), at
        assert (actual.dtype == bool) == (np.asarray(expected).dtype == bool), at
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=f"case {at}")
    return found


WRITING = {
    "exp": np.exp,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "geluerf": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def test_functions_of_one_tensor():
    plain = {x: getattr(np, x) for x in ("abs", "ceil", "floor", "sign", "cos", "sin", "tanh")}
    plain |= {"negate": np.negative, "detach": np.copy, "flatten": np.ravel, **WRITING}
    plain |= {"identity": np.copy, "io_tile_copy": np.copy, "lamb_square": lambda x: (x * x).sum()}
    agree([(getattr(ops, name), meaning(X)) for name, meaning in plain.items()], X)
    agree([(getattr(ops, x), getattr(np, x)(POSITIVE)) for x in ("sqrt", "log", "log2")], POSITIVE)
    tests = ("isnan", "isinf", "isfinite", "logical_not")
    for array in (ODD, WHOLE):
        agree([(getattr(ops, x), getattr(np, x)(array)) for x in tests], array)


def test_their_forms_in_place():
    def function(x):
        copies = [ops.identity(x) for _ in WRITING]
        return copies + [getattr(ops, f"{name}_")(t) for name, t in zip(WRITING, copies)]

    assert_close(evaluate(function, X), [meaning(X) for meaning in WRITING.values()] * 2)


def test_functions_of_two_tensors():
    meanings = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    meanings |= {x: getattr(np, x) for x in ("fmod", "equal", "greater", "maximum", "matmul")}
    agree([(getattr(ops, name), meaning(X, ROW)) for name, meaning in meanings.items()], X, ROW)
    other = np.int32([2, -2, 3, 3])
    cases = [
        (ops.div, np.trunc(WHOLE / other)),
        (ops.fmod, np.fmod(WHOLE, other)),
        (ops.equal, other == WHOLE),
        (lambda a, b: ops.logical_and(a, b - 3), np.logical_and(WHOLE, other - 3)),
        (lambda a, b: ops.logical_or(a, b - 3), np.logical_or(WHOLE, other - 3)),
        (lambda a, b: ops.maximum(a, b, -a), np.maximum(abs(WHOLE), other)),
        (lambda a, b: ops.where(ops.greater(a, b), a, b), np.maximum(WHOLE, other)),
        (lambda a, _: ops.clip(a, max=4), np.minimum(WHOLE, 4)),
        (lambda a, _: ops.increment_mod(a, 2, 5), (WHOLE + 2) % 5),
        (lambda a, b: ops.scaled_add(a, b, 2, -1), 2 * WHOLE - other),
    ]
    assert {x.dtype.name for x in agree(cases, WHOLE, other)} == {"int32", "bool"}


def test_operators():
    cases = [
        lambda x, y: (x + y) * (x - y) / y,
        lambda x, y: 2 + 3 * (1 - x) + 1 / y,
        lambda x, y: -(x**2) + 2**y + abs(ROW) ** x,
        lambda x, y: x @ y.T,
        lambda x, y: ROW[:3] @ x + (x @ ROW)[0],
        lambda x, y: ROW - x + [1, 2, 3, 4],
    ]
    signed = [
        (lambda x, y: x % y, np.fmod(X, Y)),
        (lambda x, y: 2 % y, np.fmod(2, Y)),
        (lambda x, y: ~(ops.relu(x) & ops.relu(y)), ~((X > 0) & (Y > 0))),
        (lambda x, y: (0 | ops.relu(x)) | (1 & ops.greater(y, 0)), (X > 0) | (Y > 0)),
        (lambda x, y: x.diag(), np.diag(X)),
        (lambda x, y: x.T.diag(), np.diag(X)),
    ]
    agree([(case, case(X, Y)) for case in cases] + signed, X, Y)


def test_only_plus_equals_writes():
    def function(x):
        a = b = ops.identity(x)
        a *= 2
        c = d = ops.identity(x)
        c += 2
        return a, b, c, d

    assert_close(evaluate(function, X), [2 * X, X, X + 2, X + 2])


def test_indexing():
    keys = [1, -1, np.s_[::-1], np.s_[1:, 2], np.s_[:, ::-2, 1:3], np.s_[0, -1, np.int64(3)]]
    keys += [np.s_[5:], np.s_[:, -9::-1], [1, 0, 1], np.array([[1], [0]])]
    mask = ROW > 0
    cases = [(lambda t, _, key=key: t[key], CUBE[key]) for key in keys]
    cases += [(lambda t, i: t[i], CUBE[[1, 1]]), (lambda t, _: t[mask], CUBE * mask)]
    cases += [(lambda t, _: t[ops.greater(t, 0)], np.maximum(CUBE, 0))]
    agree(cases, CUBE, np.int32([1, 1]))


@pytest.mark.parametrize(
    ("axis", "keepdims"),
    [
        (None, False),
        ([0, -1], True),
        *(pytest.param(x, False, marks=pytest.mark.whole) for x in (1, [])),
    ],
)
def test_reductions(axis, keepdims):
    x, how = abs(CUBE) + 0.5, {"axis": tuple(axis) if np.iterable(axis) else axis}
    how["keepdims"] = keepdims
    expected = {name: getattr(np, name)(x, **how) for name in ("sum", "mean", "prod", "max", "min")}
    expected |= {
        "median": np.quantile(x, 0.5, method="lower", **how),
        "l1": x.sum(**how),
        "l2": np.sqrt((x * x).sum(**how)),
        "sumsquare": (x * x).sum(**how),
        "logsum": np.log(x.sum(**how)),
        "logsumexp": np.log(np.exp(x).sum(**how)),
    }
    agree([(lambda t, f=f: getattr(ops, f)(t, axis, keepdims), y) for f, y in expected.items()], x)


def test_selection():
    order = np.argsort(-X, 1)[:, :2]
    cases = [
        (ops.argmax, X.argmax(0)),
        (lambda t: ops.argmin(t, 1, True), X.argmin(1, keepdims=True)),
        (lambda t: ops.topk(t, 2, 1, True, True)[1], order),
        (lambda t: ops.topk(t, 2, 0, False, True)[0], np.sort(X, 0)[:2]),
        (lambda t: ops.cumsum(t, -1), X.cumsum(1)),
        (lambda t: ops.clamp(t, -0.5, 0.25), X.clip(-0.5, 0.25)),
        (lambda t: ops.cast(t * 3, popxl.int8), (X * 3).astype(np.int8)),
        (lambda t: ops.pow(t, 3), X**3),
        (lambda t: ops.init((2,), popxl.int32), [0, 0]),
        (lambda t: ops.ipu_copy(t, 1), X),
    ]
    assert [x.dtype for x in agree(cases, X)[:3]] == [np.int32] * 3
    cases = [
        (lambda t: ops.histogram(t, [0, 3, 7], False), [3, 4, 3, 2]),
        (lambda t: ops.histogram(t, [0, 3, 7], True), [0, 4, 4, 4]),
    ]
    agree(cases, WHOLE.astype(np.float32))


def test_shapes():
    cases = [
        (lambda t: ops.reshape(t, (4, -1)), CUBE.reshape(4, 6)),
        (lambda t: t.reshape_((-1, 2)).flatten_(), CUBE.ravel()),
        (lambda t: t.T_.detach_(), CUBE.T),
        (lambda t: ops.transpose(t, (1, 0, 2)), CUBE.transpose(1, 0, 2)),
        (lambda t: ops.squeeze(t[:1, :1]), CUBE[0, 0]),
        (lambda t: ops.squeeze(t[:1, :1], [-2]), CUBE[:1, 0]),
        (lambda t: ops.concat([t, -t], -1), np.concatenate([CUBE, -CUBE], -1)),
        (lambda t: ops.split(t, 2, 2)[1], CUBE[..., 2:]),
        (lambda t: ops.split(t, [1, 2], 1)[1], CUBE[:, 1:]),
        (lambda t: ops.slice(t, 1), CUBE[1:]),
        (lambda t: ops.slice(t, [0, -1], [1, None], [1, -1]), CUBE[:1, ::-1]),
        (lambda t: ops.slice_(t, stop=[-1, 9], axis=[2, 0]), CUBE[..., :-1]),
        (lambda t: ops.slice(t, step=-2, axis=-1), CUBE[..., ::-2]),
        (lambda t: ops.subsample(t, 2), CUBE[::2]),
        (lambda t: ops.subsample(t, [1, 2]), CUBE[:, ::2]),
    ]
    agree(cases, CUBE)


def test_gathers_and_scatters():
    index, wild = np.int32([[2, 0], [1, 1]]), np.int32([[2, -1], [3, 0]])
    valid, places = (wild >= 0) & (wild < 3), np.int32([[1, 0, 2, 1]])
    scattered, window = X.copy(), X.copy()
    np.put_along_axis(scattered, places, Y[:1], 0)
    window[1:, 2:] = Y[:2, :2]
    grouped = np.stack([CUBE[g][wild[g] % 3] * valid[g, :, None] for g in range(2)])
    c, rows, start = popxl.constant, [1, 1, 0], [1, 2]
    cases = [
        (lambda x, y, i, w: ops.gather(x, i, 1), X[:, index]),
        (lambda x, y, i, w: ops.tied_gather(x, i), X[index]),
        (lambda x, y, i, w: ops.gather(x, w, zero_OOR=True), X[wild % 3] * valid[..., None]),
        (lambda x, y, i, w: ops.gather(x, w * 999)[1, 1], X[0]),
        (lambda x, y, i, w: ops.groupedgather(c(CUBE), w, 1, 2, zero_OOR=True), grouped),
        (lambda x, y, i, w: ops.scatter(x, c(places), y[:1]), scattered),
        (lambda x, *_: ops.scatter_reduce(x, c(rows), "sum", axis_size=2), [X[2], X[0] + X[1]]),
        (lambda x, *_: ops.scatter_reduce(x, c(rows), "max"), [X[2], X[:2].max(0), 0 * ROW]),
        (lambda x, *_: ops.scatter_reduce(x, c([2, 0, 1]), "none"), X[[1, 2, 0]]),
        (
            lambda x, y, *_: ops.scatter_reduce(x, c(rows), "min", y[:2]),
            np.minimum([X[2], X[:2].min(0)], Y[:2]),
        ),
        (lambda x, y, i, w: ops.onehot(i, c(3), c([-1.0, 2.0]), -1), np.eye(3)[index] * 3 - 1),
        (lambda x, y, i, w: ops.dynamic_slice(x, i[0, 0], [1], [2], True), X[:, 2:]),
        (lambda x, y, *_: ops.dynamic_update(x, c(start), y[:2, :2], [0, 1], [2, 2], 0), window),
        (lambda x, y, *_: ops.dynamic_update_(x, c(start), y[:2, :2], [0, 1], [2, 2], 0), window),
    ]
    agree(cases, X, Y, index, wild)
    with pytest.raises(popart_runtime_error, match="out of the range"):
        evaluate(lambda x, i: ops.dynamic_slice(x, i, [1], [2], True), X, np.int32(3))


def test_normalizations():
    gain, shift = floats(3), floats(3, seed=1)

    def normalized(x, axes):
        standard = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
        return standard * gain[:, None] + shift[:, None]

    inferred = (CUBE - shift[:, None]) / np.sqrt(gain * gain + 1e-5)[:, None]
    cases = [
        (lambda t, *_: ops.softmax(t, 1), softmax(CUBE, (1, 2))),
        (lambda t, *_: ops.softmax(t, -1), softmax(CUBE)),
        (lambda *ts: ops.group_norm(*ts, 3), normalized(CUBE, 2)),
        (ops.layer_norm, normalized(CUBE, (1, 2))),
        (
            lambda t, g, s: ops.batch_norm_inference(t, g, s, s, g * g),
            inferred * gain[:, None] + shift[:, None],
        ),
    ]
    agree(cases, CUBE, gain, shift)


def test_losses():
    probs, labels = softmax(X), np.uint32([3, 0, 1])
    losses, errors = -np.log(probs[range(3), labels]), probs - np.eye(4)[labels]
    kept, fused = labels != 0, ops.nll_loss_with_softmax_grad
    cases = [
        (ops.nll_loss, losses.mean()),
        (lambda p, y: ops.nll_loss(p, y, 0), losses[kept].mean()),
        (lambda p, y: ops.nll_loss(p, y, y[1], "none"), losses * kept),
        (lambda p, y: ops.nll_loss(ops.log(p), y, None, "sum", True), losses.sum()),
        (lambda p, y: fused(p, y)[0], losses.mean()),
        (lambda p, y: fused(p, y, 4)[1], errors * 4 / 3),
        (lambda p, y: fused(p, y, ignore_index=0)[1], errors * kept[:, None] / 2),
        (lambda p, y: fused(p, y, popxl.constant(2.0), reduction="sum")[1], errors * 2),
    ]
    agree(cases, probs, labels)


def test_each_float16_tensor_is_rounded():
    x = np.float16([300, 0.1, 2048])
    square, total, product = evaluate(
        lambda t: [ops.isinf(t * t / 300), t + 1 + 1, ops.matmul(t, t, None, popxl.float32)], x
    )
    assert square.tolist() == [True, False, True]
    np.testing.assert_array_equal(total, x + 1 + 1, strict=True)
    assert product.dtype == np.float32 and product == pytest.approx(300**2 + 2048**2)


def test_updates():
    half, sparse = Y.astype(np.float16), X.copy()
    np.add.at(sparse, [2, 0, 2], 3 * Y)
    ratio = min(math.sqrt(9), 2) / math.sqrt(16)
    c, f = popxl.constant, 0.25
    cases = [
        (lambda t, x: updates.copy_var_update_(t, x), Y),
        (lambda t, x: updates.accumulate_(t, ops.cast(x, popxl.half)), X + half),
        (lambda t, x: updates.accumulate_(t, x, c(f)), X + f * Y),
        (lambda t, x: updates.accumulate_square_(t, x, f), X + f * Y * Y),
        (lambda t, x: updates.accumulate_mean_(t, x, c(3)), (3 * X + Y) / 4),
        (lambda t, x: updates.accumulate_moving_average_(t, x, f), f * X + (1 - f) * Y),
        (lambda t, x: updates.accumulate_moving_average_square_(t, x, c(f)), f * X + 0.75 * Y * Y),
        (lambda t, x: updates.accumulator_scale_(t, f), f * X),
        (lambda t, x: updates.accumulator_zero_(t), 0 * X),
        (lambda t, x: updates.sparse_accumulate_(t, x, c([2, 0, 2]), f=3), sparse),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(16.0), f, 2), X - f * ratio * Y),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(16.0)), X - 0.75 * Y),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(0.0), c(f)), X - f * Y),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(4.0), 1, 0), X - Y),
        (lambda t, x: ops.scaled_add_(t, x, c(f), -2), f * X - 2 * Y),
        (lambda t, x: ops.increment_mod_(t, 1, 2), (X + 1) % 2),
    ]

    def target_of(update):
        def function(t, x):
            update(target := ops.identity(t), x)
            return target

        return function

    agree([(target_of(update), expected) for update, expected in cases], X, Y)


def test_updaters():
    first, second = X / (1 - 0.9**3), POSITIVE / (1 - 0.999**4)

    def function(m, v, w, step):
        return [
            updates.lamb_updater(m, v, w, weight_decay=0.1),
            updates.adamax_updater(m, v, time_step=step),
            updates.adam_updater(m, v, w, step, popxl.constant(0.5), 0.9, 0.999, 1e-3),
            step,
        ]

    expected = [
        X / (np.sqrt(POSITIVE) + 1e-7) + 0.1 * Y,
        first / (POSITIVE + 1e-7),
        X / (1 - 0.9**4) / (np.sqrt(second) + 1e-3) + 0.5 * Y,
        4,
    ]
    assert_close(evaluate(function, X, POSITIVE, Y, np.int32(2)), expected)


def test_updates_of_integers_are_exact_unless_they_need_roots():
    def function(large, small):
        norms = popxl.constant(1), popxl.constant(4)
        return ops.scaled_add(large, large, 2), updates.adam_var_update(small, small, *norms, 1, 9)

    assert evaluate(function, np.int64(2**60 + 1), np.int32(8)) == [3 * (2**60 + 1), 4]


def test_randomness_follows_only_the_seed():
    def function(seed, x):
        first, second, third = ops.split_random_seed(seed, 3)
        return [
            ops.random_uniform(first, [4000], 2, 4),
            ops.random_uniform(first, [4000], 2, 4),
            ops.random_uniform(second, [4000], 2, 4),
            ops.random_normal(third, [4000], 1, 3, popxl.float16),
            ops.dropout(x, seed, 0.25),
            ops.shaped_dropout(x, seed, [1, 40], 0.5),
        ]

    seeds, ones = popxl.create_seeds(7, batches_per_step=2), np.ones((2, 100, 40), np.float32)
    uniform, again, other, normal, dropped, shaped = evaluate(function, seeds, ones, replicas=2)
    assert (uniform == again).all() and 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() < 4
    assert abs(np.corrcoef([*uniform, *other]) - np.eye(4)).max() < 0.06
    assert normal.dtype == np.float16
    assert [normal.mean(dtype="f"), normal.std(dtype="f")] == pytest.approx([1, 3], abs=0.15)
    assert_close(np.unique(dropped), [0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    assert set(shaped.flat) == {0, 2} and (shaped == shaped[:, :1]).all()


def test_prints_come_in_order_on_every_trip(capfd):
    def body(x):
        ops.print_tensor(popxl.constant([1, 2]), "fixed", separator=",", open_bracket="<")
        ops.print_tensor(x, "silent", print_self=False)
        return ops.print_tensor(x, digits=2, float_format="fixed") * 2

    result = evaluate(
        lambda x: ops.repeat(popxl.gir().create_graph(body, x), 2, x), np.float32([1])
    )
    lines = ["fixed: <1,2]", "print_x: [1.00]", "fixed: <1,2]", "print_x: [2.00]"]
    assert result == [4] and capfd.readouterr().err.splitlines() == lines


FAULTS = {
    ValueError: [
        "ops.reshape(t, (0, 4))",
        "ops.reshape_(t, (-2, 6))",
        "ops.reshape(t, (-1, -1))",
        "ops.transpose(t, (0, 2))",
        "ops.transpose_(t, (0, 0))",
        "ops.squeeze(t, [0])",
        "ops.squeeze(t, [5])",
        "ops.split(t, 2)",
        "ops.slice(t, [0, 1], [2])",
        "ops.slice_(t, 0, axis=[0, 1])",
        "ops.subsample(t, [1, 0])",
        "ops.init((1,), popxl.float, init_type='ones')",
        "ops.nll_loss(t, i[0, :3], reduction='most')",
        "ops.nll_loss_with_softmax_grad(t, i[0, :3], reduction='most')",
        "ops.remote_code_load(popxl.gcg(), 'executable')",
        "updates.adam_updater(t, t, weight_decay=0.1)",
        "updates.lamb_updater(t, t, time_step=t[0, 0], beta1=0.9)",
        "updates.adamax_updater(t, t)",
        "t[0].diag()",
        "t + []",
        "len(t[0, 0])",
    ],
    TypeError: [
        "ops.concat([t, i])",
        "ops.cast(t, popxl.float8_143)",
        "ops.relu(1.0)",
        "list(t)",
        "1 in t",
        "t[True]",
        "t[0.5]",
        "t[None]",
        "t[t]",
        "t[0, i]",
        "t + 'one'",
    ],
    IndexError: ["t[3]", "t[0, 0, 0]"],
    popart_exception: [
        "t + i",
        "t + t.T",
        "t @ t",
        "ops.add_(t[0], t)",
        "ops.reshape(t, (5, 2))",
        "ops.concat([t, t.T])",
        "ops.split(t, [1, 1])",
        "ops.gather(t, t)",
        "ops.dropout(t, i[0, :2], 0.5)",
        "updates.accumulate_(t, t, t)",
    ],
}


@pytest.mark.parametrize(("kind", "code"), [(k, x) for k, codes in FAULTS.items() for x in codes])
def test_faults(ir, kind, code):
    with pytest.raises(kind):
        eval(code, globals(), {"t": popxl.variable(X), "i": popxl.variable(WHOLE)})


def test_a_slice_without_bounds_is_its_tensor(ir):
    t = popxl.variable(X)
    assert ops.slice(t) is ops.slice_(t, axis=0) is t
    assert ops.rename(t, "other").name == "other"
    assert ops.remote_code_load(ir.create_empty_graph(), "executable") is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64", "float16"])
def test_bounds_beyond_a_type_clip_nothing(dtype):
    def clipped(t):
        return [ops.clip(t, -1e30, 3), ops.clip(t, 2, 1e30), ops.clip(t, -1), ops.clip(t)]

    x = np.array([0, 2, 255], dtype)
    assert_close(evaluate(clipped, x), [[0, 2, 3], [2, 2, 255], x, x])


def test_a_tensor_names_the_ignored_label_of_a_narrow_type():
    def loss(probs, labels, ignored):
        return ops.nll_loss(probs, labels, ignore_index=ignored)

    found = evaluate(loss, softmax(X), np.uint8([3, 1, 0]), np.uint8(1))
    assert_close(found, -np.log(softmax(X)[[0, 2], [3, 0]]).mean())


def test_a_sparse_update_of_integers_keeps_the_fraction_of_its_factor():
    def updated(t, x, half):
        rows = popxl.constant([1, 1])
        return [updates.sparse_accumulate_(t + 0, x, rows, f=f) for f in (half, 0.5, 2, None)]

    found = evaluate(updated, np.int32([1, 1]), np.int32([4, 6]), np.float32(0.5))
    assert_close(found, [[1, 6], [1, 6], [1, 21], [1, 11]])
