"""A product's wish travels back through nested slices, and the rest of the weight stays linear."""

import numpy as np
import pytest

import benday
from benday import ops
from every_option import EVERY_OPTION, option_id

LARGE, SQUARE = (12, 1, 12, 518, 64), (1, 1, 1, 64, 64)
READ = np.s_[10:11, :, :, 0:517, :]


def sliced_product(a, d, *, on_the_right=False):
    ir = benday.Ir()
    part = ops.slice(ops.slice(ir.main.variable("A", a), [10], [11], [0]), [0], [517], [3])
    other = ir.main.variable("D", d)
    ir.main.outputs = [ops.matmul(other, part) if on_the_right else ops.matmul(part, other)]
    return ir


@pytest.fixture(scope="module")
def data():
    chance = np.random.default_rng(0)
    return chance.random(LARGE, np.float32), chance.random(SQUARE, np.float32)


def chosen(program, name, shape):
    """Which elements follow a wish. The regions must cover each element once."""
    covered, wished = np.zeros(shape, np.int8), np.zeros(shape, bool)
    for region in program.layout(name):
        covered[region.slices] += 1
        wished[region.slices] = region.chosen_by is not None
        assert (region.chosen_by is None) == (region.layout == "linear")
        assert region.chosen_by is None or region.chosen_by.type == "MatMul"
    assert (covered == 1).all()
    return wished


def assert_only_the_slice_is_chosen(program):
    wished = chosen(program, "A", LARGE)
    assert wished[READ].all()
    assert wished.sum() == wished[READ].size
    assert len(program.kernels) == 1
    assert program.ir.ops_of_type("Copy") == program.ir.ops_of_type("Slice") == []


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_values(options, data):
    (product,) = benday.InferenceSession(sliced_product(*data), options=options).run(None, {})
    np.testing.assert_allclose(product, data[0][READ] @ data[1], rtol=1e-5, strict=True)


def test_slices_of_the_left_operand():
    ones = (np.ones(shape, np.float32) for shape in (LARGE, SQUARE))
    session = benday.InferenceSession(sliced_product(*ones))
    (product,) = session.run(None, {})
    assert product.shape == (1, 1, 12, 517, 64)
    assert (product == 64).all()
    assert_only_the_slice_is_chosen(session.program)
    assert chosen(session.program, "D", SQUARE).all()
    assert "panels" in session.program.layout("D")[0].layout


def test_slices_of_the_right_operand_are_packed_once(data):
    a, d = data[0], data[0][0, 0, 0, :517, :3].T
    session = benday.InferenceSession(sliced_product(a, d, on_the_right=True))
    np.testing.assert_allclose(session.run(None, {})[0], d @ a[READ], rtol=1e-5)
    assert_only_the_slice_is_chosen(session.program)
    assert a[READ].nbytes <= session.program.memory.weight_bytes < 1.1 * a[READ].nbytes


def joined(x):
    return ops.slice(ops.concat([x.graph.constant(np.zeros((2, 60)), x.dtype), x]), [1], [30])


@pytest.mark.parametrize("kind", ["variable", "constant", "input"])
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: ops.slice(x, [30, 1], [2, 99], [0, 1], [-1, 1]),
        lambda x: ops.slice(x, [0], [60], [1], [2]),
        lambda x: ops.slice(ops.transpose(x), [5], [50]),
        lambda x: ops.reshape(ops.slice(ops.reshape(x, [-1]), [70], [1570]), (30, 50)),
        lambda x: ops.slice(ops.pad(x, [3, 0], [0, 2]), [0], [30]),
        joined,
    ],
)
def test_the_chosen_regions_are_the_elements_that_the_product_reads(view, called, kind):
    numbers = np.arange(1, 2401, dtype=np.float32).reshape(40, 60)
    ir = benday.Ir()
    weight = {
        "variable": lambda: ir.main.variable("W", numbers),
        "constant": lambda: ir.main.constant(numbers).named("W"),
        "input": lambda: ir.main.input("W", "float32", numbers.shape),
    }[kind]()
    graph = ir.create_graph("body") if called else ir.main
    with graph:
        right = view(graph.capture(weight))
        left = ir.main.input("x", "float32", (right.shape[0],) * 2)
        graph.outputs = [left @ right]
    if called:
        ir.main.outputs = ops.call(graph)
    session = benday.InferenceSession(ir, options=benday.Options(rewrites=[]))
    feeds = {"x": np.eye(right.shape[0], dtype=np.float32)}
    (read,) = session.run(None, feeds | ({"W": numbers} if kind == "input" else {}))
    # A right operand that is fed is read where it lies.
    expected = np.isin(numbers, read) & (kind != "input")
    np.testing.assert_array_equal(chosen(session.program, "W", numbers.shape), expected)
    assert chosen(session.program, "x", feeds["x"].shape).all()


def test_only_inputs_and_weights_have_a_layout(data):
    with pytest.raises(benday.InputError, match="no input or weight named 'E'"):
        benday.InferenceSession(sliced_product(*data)).compile({}).layout("E")


def test_a_small_weight_is_traced_through_a_folded_transpose():
    ir = benday.Ir()
    weight = ir.main.constant(np.arange(6, dtype=np.float32).reshape(2, 3)).named("W")
    ir.main.outputs = [ir.main.input("x", "float32", (4, 3)) @ ops.transpose(weight)]
    (region,) = benday.InferenceSession(ir).compile({}).layout("W")
    assert region.layout.startswith("panels")
