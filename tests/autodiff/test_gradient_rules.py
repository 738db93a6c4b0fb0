"""Every gradient rule against finite differences, and its own gradient too."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.ir.primitive import PRIMITIVES, Kind
from benday.ops import elementwise, views
from benday.ops.apply import apply
from benday.ops.attention import ATTENTION_GRADIENT, PARTIAL_ATTENTION
from differences import by_numpy, check_gradients, natively
from reference import interpret

_random = np.random.default_rng(7)


def normal(*shape):
    return _random.normal(size=shape)


def positive(*shape):
    return _random.uniform(0.5, 2, size=shape)


def written_through_a_slice(x, y):
    ops.mul(ops.slice(x, [4], [0], [1], [-2], inplace=True), y, inplace=True)
    return x


def pooled(x, sizes, strides, dilations):
    return ops.window_maximum(ops.windows(x, sizes, strides, dilations), len(sizes))


def convolution(shape, filters, **geometry):
    return lambda x, w: ops.conv(x, w, **geometry), normal(*shape), normal(*filters)


def scattered(reduction):
    def function(x, updates, indices):
        return ops.put(x, indices, updates, reduction=reduction)

    return function, normal(4, 2), normal(5, 2), np.array([1, -1, 1, 0, 3])


IN_NUMPY = benday.NumpyOperator(
    lambda x, y: x * np.sin(y),
    lambda x, y: (x.dtype, x.shape),
    lambda gradient, result, x, y: (gradient * np.sin(y), gradient * x * np.cos(y)),
)
ON_ANY = ["neg", "abs", "relu", "exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos", "identity"]
BINARY = ["add", "sub", "mul", "div", "mod", "fmod", "pow", "maximum", "minimum", "atan2"]
REDUCTIONS = ["reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_mean"]
CASES = {
    **{name: (getattr(ops, name), normal(2, 3)) for name in ON_ANY},
    **{name: (getattr(ops, name), positive(2, 3)) for name in ("sqrt", "log", "log1p")},
    **{name: (getattr(ops, name), positive(2, 1, 3), normal(4, 1)) for name in BINARY},
    **{
        name: (lambda x, name=name: getattr(ops, name)(x, (0, 2)), normal(2, 3, 4))
        for name in REDUCTIONS
    },
    **{f"scatter {how}": scattered(how) for how in ("none", "add", "mul", "max", "min")},
    "negative base": (lambda x: x**3, normal(5)),
    "scale": (lambda x: ops.scale(x, -2.5), normal(3)),
    "add_bias": (ops.add_bias, normal(2, 3, 4), normal(3)),
    "copy": (lambda x: apply(elementwise.COPY, x), normal(3)),
    "cast": (lambda x: apply(elementwise.CAST, x, dtype=x.dtype), normal(3)),
    "where": (lambda x, y: ops.where(x > 0, x * x, y), normal(2, 3), normal(3)),
    "require": (lambda x: ops.require(x, x < 100, "too large"), normal(3)),
    "after": (lambda x, y: views.after(x, y) * y, normal(3), normal(3)),
    "steps": (lambda x: ops.floor(x) * x + ops.sign(x), normal(4)),
    "reshape": (lambda x: ops.reshape(x, (3, -1)), normal(2, 6)),
    "transpose": (lambda x: ops.transpose(x, (2, 0, 1)), normal(2, 3, 4)),
    "slice": (lambda x: ops.slice(x, [1, 5], [4, 0], steps=[2, -2]), normal(5, 7)),
    "empty slice": (lambda x: ops.slice(x, [3], [1]), normal(5)),
    "broadcast": (lambda x: ops.broadcast(x, (2, 3, 4)), normal(3, 1)),
    "sum of a broadcast": (lambda x, y: ops.reduce_sum(x + y, 0), normal(3, 2), normal(2)),
    "concat": (lambda x, y: ops.concat([x, y, x], 1), normal(2, 1), normal(2, 3)),
    "pad": (lambda x: ops.pad(x, [1, 0], [2, 1], 3.0, interior=[0, 2]), normal(2, 3)),
    "crop": (lambda x: ops.pad(x, [-1, 2], [1, -3], interior=[1, 1]), normal(3, 4)),
    "write": (written_through_a_slice, normal(2, 5), normal(2, 2)),
    "matmul": (ops.matmul, normal(2, 1, 3, 4), normal(3, 4, 2)),
    "matmul by a weight": (ops.matmul, normal(2, 3, 4), normal(4, 5)),
    "matmul by a transposed weight": (
        lambda x, w: x @ ops.transpose(w),
        normal(2, 3, 4),
        normal(5, 4),
    ),
    "a weight by a batch": (ops.matmul, normal(3, 4), normal(2, 4, 5)),
    "matmul of vectors": (ops.matmul, normal(4), normal(4)),
    "conv": convolution((2, 3, 5, 4), (4, 3, 3, 2), pads=[(1, 1), (0, 2)]),
    "strided conv": convolution((1, 4, 8, 7), (6, 2, 3, 2), strides=[2, 3], groups=2),
    "dilated conv": convolution(
        (2, 2, 11), (2, 1, 3), strides=[2], dilations=[3], pads=[(4, -1)], groups=2
    ),
    "conv_transpose": (
        lambda x, w: ops.conv_transpose(x, w, [8], strides=[3], dilations=[2], crops=[1]),
        normal(2, 2, 3),
        normal(2, 3, 2),
    ),
    "tiled windows": (lambda x: pooled(x, (2, 2), (2, 2), (1, 1)), normal(2, 3, 5, 4)),
    "overlapping windows": (lambda x: pooled(x, (3, 2), (2, 1), (1, 2)), normal(2, 7, 5)),
    "average of windows": (lambda x: ops.reduce_mean(ops.windows(x, [3], [2], [1]), -1), normal(8)),
    "product with a zero": (lambda x: ops.reduce_prod(x, 1), np.array([[2, 0, 3.0], [0, 0, 2]])),
    "cumsum": (lambda x: ops.cumsum(x, 1), normal(2, 4)),
    "cumprod": (lambda x: ops.cumprod(x, 1), normal(2, 4)),
    "cumprod with zeros": (lambda x: ops.cumprod(x), np.array([2, 0, 3, 0, 1.5])),
    "take": (lambda x, i: [ops.take(x, i, 1), x], normal(2, 4), np.array([[0, -1], [3, 0]])),
    "take twice": (lambda x, i: ops.take(x, i) * ops.take(x, i - 1), normal(4), np.array([0, 2])),
    "take_along_axis": (
        lambda x, i: ops.take_along_axis(x, i, 1),
        normal(2, 3),
        np.array([[2], [0]]),
    ),
    "softmax": (lambda x: ops.softmax(x, 1), normal(2, 4, 3)),
    "softmax by hand": (
        lambda x: (e := ops.exp(x)) / ops.reduce_sum(e, 1, keepdims=True) + e,
        normal(2, 4),
    ),
    "in NumPy": (IN_NUMPY, normal(3), normal(3)),
    "log_softmax": (ops.log_softmax, normal(2, 4)),
    "standardize": (lambda x: ops.standardize(x, -1, 1e-5), normal(2, 5)),
    "layer norm": (lambda x, w: ops.standardize(x, -1, 1e-5)[0] * w + x, normal(2, 5), normal(5)),
}
# Two rules select on exact zeros, where only the first derivative holds. NumPy's is opaque.
FIRST_ORDER_ONLY = {"product with a zero", "cumprod with zeros", "in NumPy"}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    check_gradients(*CASES[name])
    if name not in FIRST_ORDER_ONLY:
        check_gradients(*CASES[name], order=2)


@pytest.mark.parametrize("name", CASES)
def test_rule_keeps_dimensions_symbolic(name):
    function, *arrays = CASES[name]
    ir = benday.Ir()
    shapes = [[ir.symbols.new("size", n) for n in array.shape] for array in arrays]
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}
    inputs = [ir.main.input(n, feeds[n].dtype, s) for n, s in zip(feeds, shapes, strict=True)]
    results = function(*inputs)
    pinned = len(ir.symbols.pinned_by)
    gradients = benday.grad(results, inputs[:1])
    assert len(ir.symbols.pinned_by) == pinned
    assert interpret(ir, feeds, outputs=gradients)[0].shape == arrays[0].shape


@pytest.mark.parametrize(
    "name", ["conv", "strided conv", "tiled windows", "overlapping windows", "take", "layer norm"]
)
def test_rule_in_native_code(name):
    check_gradients(*CASES[name], runner=natively)


def test_every_differentiable_primitive_has_a_rule_that_is_checked(monkeypatch):
    wanted = {p for p in PRIMITIVES.values() if p.differentiable and p.kind is not Kind.CONTROL}
    # These are float32 only, and tests/autodiff/test_attention_in_blocks.py checks them.
    wanted -= {PARTIAL_ATTENTION, ATTENTION_GRADIENT}
    assert [p for p in wanted if p.gradient_rule is None] == []
    used = set()
    for primitive in wanted:

        def spy(*operands, _primitive=primitive, _rule=primitive.gradient_rule, **attributes):
            used.add(_primitive)
            return _rule(*operands, **attributes)

        monkeypatch.setattr(primitive, "gradient_rule", spy)
    for name, (function, *arrays) in CASES.items():
        ir = benday.Ir()
        inputs = [ir.main.input(None, array.dtype, array.shape) for array in arrays]
        results, wrt = function(*inputs), [x for x in inputs if x.dtype == np.float64]
        results = results if isinstance(results, list | tuple) else [results]
        gradients = benday.grad([ops.sin(x) for x in results], wrt)
        if name not in FIRST_ORDER_ONLY:
            benday.grad(gradients, wrt)
    assert wanted - used == set()


def gradient_of(function, value, seed=None, shape=None, runner=by_numpy):
    ir = benday.Ir()
    x = ir.main.input("x", "float32", shape or np.shape(value))
    ir.main.outputs = benday.grad(function(x), [x], seed=seed)
    run = runner(ir)
    return [run({"x": np.float32(value)})[0].tolist() for _ in range(3)]


def test_max_pool_assumes_no_cleared_arena():
    image = [[1, 5, 2, 0], [3, 4, 8, 7]]
    runs = gradient_of(
        lambda x: pooled(x, (2, 2), (2, 2), (1, 1)), image, [[10, 20]], runner=natively
    )
    assert runs == [[[0, 10, 0, 0], [0, 0, 20, 0]]] * 3


@pytest.mark.parametrize("shape", [(2, 1), (2, "columns")])
def test_an_extent_that_is_one_only_at_run_time_is_summed_in_native_code(shape):
    from onnx import TensorProto, helper, numpy_helper

    table = numpy_helper.from_array(np.float32([[1, 2, 3], [4, 5, 6]]), "table")
    graph = helper.make_graph(
        [helper.make_node("Mul", ["table", "m"], ["y"])],
        "broadcast",
        [helper.make_tensor_value_info("m", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [table],
    )
    session = benday.TrainingSession(helper.make_model(graph), loss="y")
    assert session.gradients({"m": np.float32([[10], [20]])}, ["m"])["m"].tolist() == [[6], [15]]
    if shape[1] != 1:
        wide = session.gradients({"m": np.ones((2, 3), np.float32)}, ["m"])
        assert wide["m"].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_ties_share_a_maximum_but_a_pool_gives_all_to_the_first():
    assert gradient_of(ops.reduce_max, [3, 1, 3])[0] == [0.5, 0, 0.5]
    assert gradient_of(lambda x: ops.maximum(x, x), [2])[0] == [1]
    assert gradient_of(lambda x: pooled(x, [2], [2], [1]), [0, 0, 1, 1])[0] == [1, 0, 1, 0]


def test_stop_gradient_and_unused_inputs_give_zeros():
    assert gradient_of(lambda x: ops.stop_gradient(x) * x, [3])[0] == [3]
    assert gradient_of(lambda x: ops.stop_gradient(x), [3])[0] == [0]


def test_a_written_input_stands_for_its_first_value():
    assert gradient_of(lambda x: ops.scale(x, 3, inplace=True) * x, [2])[0] == [36]


def test_only_active_paths_cost_work():
    ir = benday.Ir()
    x, frozen, w = (ir.main.input(name, "float32", (4, 4)) for name in ("x", "frozen", "w"))
    benday.grad(ops.tanh(x @ frozen) @ w, [w])
    assert len(ir.ops_of_type("MatMul")) == 3


def test_gradient_of_an_intermediate_result():
    ir = benday.Ir()
    x = ir.main.input("x", "float64", (2,))
    weights = ops.exp(x)
    y = weights / ops.reduce_sum(weights, keepdims=True)
    ir.main.outputs = benday.grad(y, [weights], seed=[1, 0])
    np.testing.assert_allclose(interpret(ir, {"x": np.zeros(2)})[0], [0.25, -0.25])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: benday.grad(x, ["x"]), "made of tensors"),
        (lambda x: benday.grad(x, [ops.cast(x, "int32")]), "has no gradient"),
        (lambda x: benday.grad(x, [x], seed=[1, 2, 3]), "broadcast"),
        (lambda x: benday.grad([x, x], [x], seed=[1]), "2 losses and 1 seeds"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(benday.ModelError, match=message):
        call(benday.Ir().main.input("x", "float32", (2,)))
