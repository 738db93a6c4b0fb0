"""Each rewrite changes the ops as it should, and keeps the values of the reference interpreter."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.ir.verifier import faults
from benday.ops.indexing import update_slice
from benday.ops.views import after
from benday.passes.rewrites import names
from benday.passes.simplify import simplify
from reference import interpret

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -1.0, 41.0, 1e-40, 3e38]
CASES = []


def case(rewrite, left, *shapes, dtype="float32", special=False):
    """The decorated function of the inputs must simplify to the ops `left`, thanks to `rewrite`."""

    def register(function):
        given = function, rewrite, left.split(), shapes, dtype, special
        CASES.append(pytest.param(*given, id=f"{rewrite}-{len(CASES)}"))

    return register


def weight(x, *shape):
    return x.graph.constant(np.random.default_rng(len(shape)).uniform(0.5, 2, shape), x.dtype)


def narrow(x, axis, start, stop):
    return ops.slice(x, [start], [stop], [axis])


def pick(x, places, axis=0):
    return ops.take(x, x.graph.constant(places), axis)


def grow(x, value=0):
    return ops.pad(x, [0] * (x.rank - 1) + [1], [0] * (x.rank - 1) + [2], value)


def heads(x):
    return ops.transpose(ops.reshape(x, (2, 3, 2, 4)), (0, 2, 1, 3))


def graph(x, name, function, *types):
    made = x.graph.ir.create_graph(name)
    inputs = [made.input(None, *each) for each in types]
    with made:
        made.outputs = function(*inputs)
    return made


def looped(x, function, *carried, trips=3):
    types = [("int64", ()), ("bool", ()), *(each.type for each in carried)]
    body = graph(x, "body", lambda trip, going, *rest: [going, *function(trip, *rest)], *types)
    return ops.loop(body, carried, trips)


M = (2, 3)
case("remove_identity", "Neg", M)(lambda x: -ops.identity(x))
case("common_subexpressions", "Sin Add", M)(lambda x: ops.sin(x) + ops.sin(x))
case("empty_tensors", "", (3, 0), (0, 2))(lambda a, b: a @ b)
case("empty_tensors", "", (3, 0))(lambda x: ops.reduce_max(x, 1))
case("empty_tensors", "", M, (0, 3))(lambda a, b: ops.concat([b, a, b]))
case("empty_tensors", "", (2, 0))(lambda x: grow(x, 7))
case("idle_views", "", M)(lambda x: narrow(ops.reshape(ops.transpose(x, (0, 1)), M), 0, 0, 9))
case("idle_views", "Reshape", (1, 3))(lambda x: ops.transpose(x))
case("merge_reshapes", "Reshape", M)(lambda x: ops.reshape(ops.reshape(x, [6]), (3, 2)))
case("merge_reshapes", "ReduceSum", M)(lambda x: ops.unsqueeze(ops.reduce_sum(x, 1), 1))
case("merge_transposes", "Transpose", (2, 3, 4))(
    lambda x: ops.transpose(ops.transpose(x, (1, 2, 0)), (0, 2, 1))
)
case("merge_slices", "", M)(lambda x: ops.flip(ops.flip(x, 1), 1))
case("broadcast_last", "Reshape Broadcast", (3,))(lambda x: ops.transpose(ops.broadcast(x, M)))
case("broadcast_last", "Reshape Slice Broadcast", (3,))(
    lambda x: narrow(ops.broadcast(x, M), 1, 1, 3)
)
case("broadcast_last", "Reshape Broadcast", (3,))(lambda x: ops.unsqueeze(ops.broadcast(x, M), 2))
case("slice_of_pieces", "Slice", M, M)(lambda a, b: narrow(ops.concat([a, b], 1), 1, 4, 6))
case("slice_of_pieces", "", M)(lambda x: narrow(grow(x), 1, 1, 4))
case("merge_concats", "Concat", M, M)(lambda a, b: ops.concat([a, ops.concat([b, a]), b]))
case("rejoin_slices", "", M)(lambda x: ops.concat(ops.split(x, [1, 2], 1), 1))
case("merge_pads", "Pad", M)(lambda x: grow(grow(x, 5), 5))
case("drop_broadcasts", "Exp Broadcast", (3,))(lambda x: ops.exp(ops.broadcast(x, M)))
case("uniform_constants", "", (40, 40))(lambda x: x * np.ones((40, 40), np.float32))
case("neutral_operands", "", (8,), special=True)(lambda x: (1 * (x + 0) - 0) / 1)
case("neutral_operands", "Less", M)(lambda x: ((x < 0) & True) | False)
case("known_conditions", "", M, M)(lambda a, b: ops.where(a.graph.constant([False] * 3), a, b))
case("known_conditions", "Less Where", M, M)(lambda a, b: ops.where(~(a < b), a, b))
case("known_conditions", "", M)(lambda x: ops.require(x, x.graph.constant(True), "never"))
case("double_negation", "", M)(lambda x: ops.neg(-x))
for exponent, left in {
    1: "",
    2: "Mul",
    3: "Mul Mul",
    4: "Mul Mul",
    -1: "Div",
    0.5: "Equal Sqrt Abs Where",
}.items():
    case("small_powers", left, (8,), special=True)(lambda x, n=exponent: x**n)
case("inverse_powers", "Div Mul", (8,), special=True)(lambda x: x**-2)
case("inverse_powers", "Equal Sqrt Abs Where Div", (8,), special=True)(lambda x: x**-0.5)
case("merge_casts", "", M)(lambda x: ops.cast(ops.cast(x, "float64"), "float32"))
case("merge_casts", "Cast", M, dtype="int8")(lambda x: ops.cast(ops.cast(x, "int64"), "uint16"))
case("merge_casts", "", M)(lambda x: ops.bitcast(ops.bitcast(x, "int32"), "float32"))
case("idle_reductions", "", (2, 1))(lambda x: ops.reduce_sum(x, 1, keepdims=True))
case("exact_reciprocals", "Mul", (8,), special=True)(lambda x: x / 8)
case("multiply_by_reciprocals", "Mul Tanh", (8,), special=True)(lambda x: ops.tanh(x / 3))
case("multiply_by_reciprocals", "Sqrt Div Mul", (8, 8), (8, 1), special=True)(
    lambda a, b: a / ops.sqrt(b)
)
case("gather_as_slice", "Slice", (5, 2))(lambda x: pick(x, [-1, 2, 0]))
case("gather_as_slice", "Slice Reshape", (2, 5, 3))(lambda x: pick(x, -2, 1))
case("gather_as_slice", "Slice", ("n", 2))(lambda x: ops.take(x, ops.iota(x.graph, x.shape[0] - 1)))
case("whole_updates", "", M, M)(lambda a, b: update_slice(a, b, (0, 0), (1, 1)))
case("whole_updates", "", M)(lambda x: update_slice(x, narrow(x, 1, 1, 3), (0, 1), (1, 1)))
case("read_back_update", "", M, (2, 2))(
    lambda a, b: narrow(update_slice(a, b, (0, 1), (1, 1)), 1, 1, 3)
)
case("pad_in_convolution", "Conv", (1, 2, 5))(lambda x: ops.conv(grow(x), weight(x, 3, 2, 3)))
case("scale_in_weights", "MatMul Add", M)(lambda x: (x @ weight(x, 3, 4) + weight(x, 4)) * 0.3)
case("shift_in_bias", "MatMul Add", M)(lambda x: x @ weight(x, 3, 4) + weight(x, 4) - 3)
case("scale_after_product", "Transpose MatMul Mul", M, M)(
    lambda q, k: (q * 0.3) @ ops.transpose(k / 3)
)
case("lift_views", "Reshape Neg Add", M, (6,))(lambda a, b: ops.reshape(-a, [6]) + b)
case("lift_views", "Transpose Neg Add", M, (3, 2))(lambda a, b: ops.transpose(-a) + b)
case("lift_views", "Transpose MatMul Add", (4, 2), (4, 3), (3, 2))(
    lambda x, g, w: w + ops.transpose(ops.transpose(x) @ g)
)
case("lift_views", "ReduceMax Sub Exp ReduceSum Div Mul", ("n", 3, 4))(
    lambda x: ops.reshape(ops.softmax(ops.reshape(x, (x.shape[0] * 3, 4))), x.shape)
)
case("lift_views", "ReduceMax Sub Exp ReduceSum Div Mul", (2, 3, 4))(
    lambda x: ops.reshape(ops.softmax(ops.reshape(x, (2, 12))), x.shape)
)
case("sink_views", "MatMul Mul Reshape Transpose", (2, 3, 5), (5, 8))(lambda x, w: heads(x @ w) * 3)
case("transpose_merged_axes", "Transpose", (2, 3, 4, 5))(
    lambda x: ops.reshape(ops.transpose(ops.reshape(x, (6, 4, 5)), (0, 2, 1)), (2, 3, 5, 4))
)
case("inline_calls", "Neg", M)(lambda x: ops.call(graph(x, "f", lambda y: [-y], x.type), x))
case("known_branches", "Sin", M)(
    lambda x: ops.cond(False, graph(x, "a", lambda: [-x]), graph(x, "b", lambda: [ops.sin(x)]))
)
case("loops_without_trips", "", M)(lambda x: looped(x, lambda trip, y: [-y, y], x, trips=0))
case("unchanged_carried_values", "Sin Loop Mul", M, M)(
    lambda a, b: looped(a, lambda trip, x, y: [x, y * ops.sin(x)], a, b)
)
case("hoist_invariants", "Sin Loop Mul", M, M)(
    lambda a, b: looped(a, lambda trip, y: [y * ops.sin(a)], b)
)


@case("scale_in_weights", "Conv AddBias", (1, 2, 5))
def _(x):
    y = ops.add_bias(ops.conv(x, weight(x, 3, 2, 3)), weight(x, 3))
    return (y - weight(x, 3, 1)) / weight(x, 1, 3, 1) * weight(x, 3, 1) + weight(x, 3, 1)


@case("lift_views", "MatMul Add Tanh MatMul Add", ("n", 3, 4))
def _(x):
    def dense(y, width):
        product = ops.reshape(y, (-1, y.shape[-1])) @ weight(x, y.shape[-1], width)
        return ops.reshape(product, (*y.shape[:2], width))

    return dense(ops.tanh(dense(x, 5) + weight(x, 5)), 4) + x


@case("scatter_as_sum", "Slice Transpose Add", ("n", 3), (3, "n"))
def _(x, rows):
    backwards = ops.sub(x.shape[0] - 1, ops.iota(x.graph, x.shape[0]))
    return ops.scatter(x, rows, [backwards], [None, 0], reduction="add")


@case("slice_before_gather", "Cast Slice Gather", (5, 4), ())
def _(x, place):
    return narrow(ops.take(x, ops.cast(place, "int64")), 0, 1, 3)


@case("counters_from_trips", "Loop Gather Add Tanh", (3, 2), (2,))
def _(x, h):
    def step(_, counter, h):
        return [counter + 1, ops.tanh(ops.take(x, counter) + h)]

    return looped(x, step, x.graph.constant(0), h)[1]


@case("hoist_products", "Dimensions MatMul Loop Gather Mul", ("n", 2, 3), (3, 3), M)
def _(x, w, h):
    return looped(x, lambda trip, h: [(ops.take(x, trip) @ w) * h], h, trips=x.shape[0])


@case("split_joint_products", "Slice MatMul Loop Slice MatMul Gather Add", (3, 2, 3), (6, 3), M)
def _(x, w, h):
    return looped(x, lambda trip, h: [ops.concat([ops.take(x, trip), h], 1) @ w], h)


@case("split_joint_products", "Loop Slice MatMul Slice MatMul", M, (3, 5))
def _(h, w):
    return looped(h, lambda _, h: ops.split(h @ w, [3, 2], 1), h)


@case("sink_rows", "Loop Sin MatMul Tanh", M, (3, 4))
def _(h, w):
    return looped(h, lambda _, h: [ops.sin(h), ops.tanh(h @ w)], h)


@case("sink_rows", "Sin", ("n", 3))
def _(x):
    return looped(x, lambda trip: [ops.sin(ops.take(x, trip))], trips=x.shape[0])


@case(
    "sink_sums_of_products", "Loop Sin Reshape Reshape Transpose MatMul Add", (3, 2, 3), M, (3, 3)
)
def _(x, h, total):
    def step(trip, h, total):
        return [ops.sin(h), total + ops.transpose(ops.take(x, trip)) @ h]

    return looped(x, step, h, total)


def built(function, shapes, dtype="float32", special=False):
    ir, chance, feeds = benday.Ir(), np.random.default_rng(0), {}
    for index, shape in enumerate(shapes):
        sizes = [7 if extent == "n" else extent for extent in shape]
        values = np.resize(SPECIAL, sizes) if special else chance.uniform(-4, 4, sizes)
        feeds[ir.main.input(f"x{index}", dtype, shape).name] = values.astype(dtype)
    results = function(*ir.main.inputs)
    ir.main.outputs = results if isinstance(results, tuple) else [results]
    return ir, feeds


def simplified(ir, rewrites=None, outputs=None):
    result = simplify(ir, benday.Options(rewrites=rewrites), outputs)
    assert faults(result, simplified=True) == []
    return result


def types(ir):
    return [op.type for graph in ir.graph_schedule() for op in graph.ops]


def assert_same_values(ir, other, feeds):
    for actual, wanted in zip(interpret(other, feeds), interpret(ir, feeds), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("function", "rewrite", "left", "shapes", "dtype", "special"), CASES)
def test_rewrite(function, rewrite, left, shapes, dtype, special):
    ir, feeds = built(function, shapes, dtype, special)
    listing = str(ir)
    with_all = simplified(ir)
    without = simplified(ir, [name for name in names() if name != rewrite])
    assert sorted(types(with_all)) == sorted(left)
    assert types(without) != types(with_all)
    for result in (with_all, without, simplified(ir, [rewrite])):
        assert_same_values(ir, result, feeds)
    assert str(ir) == listing


def test_every_rewrite_has_a_case():
    tested_below = {"check_before_writing", "unchecked_indices", "unchecked_trip_indices"}
    # This one needs a state: see tests/runtime/test_state.py.
    tested_below.add("attend_to_cache")
    covered = {each.values[1] for each in CASES} | tested_below
    assert covered == set(names())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: ops.floor(x / 41),
        lambda x: x / 41,
        lambda x: ops.tanh(x / 1e-40),
        lambda x: ops.tanh(ops.reshape(x, (8, 1)) / ops.reshape(x, (8, 1, 1))),
        lambda x: ops.cast(ops.cast(x, "float16"), "float32"),
        lambda x: ops.cast(ops.cast(x, "int32"), "float32"),
        lambda x: ops.cast(ops.cast(ops.cast(x, "int16"), "float32"), "int8"),
        lambda x: grow(grow(x, 1), 2),
        lambda x: grow(ops.pad(x, [-2], [-1])),
        lambda x: ops.conv(grow(ops.reshape(x, (1, 1, 8)), 1), weight(x, 1, 1, 1)),
        lambda x: ops.scale(ops.scale(x, 1), 0.0) + ops.scale(ops.scale(x, 1), -0.0),
        lambda x: ops.sin(x) + ops.sin(after(x, x)),
        lambda x: pick(x, [0, 1, 3]),
    ],
)
def test_what_would_change_a_value_is_left_alone(function):
    ir, feeds = built(function, [(8,)], special=True)
    result = simplified(ir)
    assert types(result) == types(simplified(ir, ["common_subexpressions"]))
    np.testing.assert_array_equal(interpret(result, feeds), interpret(ir, feeds))


def test_the_mean_of_equal_numbers_stays_exact():
    ir, _ = built(lambda x: ops.tanh(ops.standardize(x, 1, 1e-12)[0]), [(2, 41)])
    assert not interpret(simplified(ir), {"x0": np.ones((2, 41), np.float32)})[0].any()


def checks(ir):
    return [op.attributes["checked"] for op in ir.ops_of_type("Gather")]


@pytest.mark.parametrize(("places", "checked"), [([0, 1, -4], False), ([0, 1, 4], True)])
def test_only_indices_that_may_be_wrong_are_checked(places, checked):
    ir, _ = built(lambda x: pick(x, places), [(4,)])
    assert checks(simplified(ir)) == [checked]


@pytest.mark.parametrize(
    ("index", "trips", "checked"),
    [
        (lambda trip: trip, 4, False),
        (lambda trip: trip, 5, True),
        (lambda trip: 3 - trip, 8, False),
        (lambda trip: 3 - trip, 9, True),
        (lambda trip: trip + 1, 4, True),
    ],
)
def test_a_trip_counter_is_checked_only_if_it_may_leave_the_range(index, trips, checked):
    def function(x, y):
        return looped(x, lambda trip, y: [y * ops.take(x, index(trip))], y, trips=trips)

    assert checks(simplified(built(function, [(4,), ()])[0])) == [checked]


def test_a_write_to_a_variable_is_checked_first_and_copies_nothing():
    ir = benday.Ir()
    table, ids = ir.main.variable("table", np.zeros((1000, 4))), ir.main.input("ids", "int32", [2])
    for places in (ids, ids + 1):
        ops.put(table, places, ir.main.constant(1.0), reduction="add", inplace=True)
    ir.main.outputs = [ops.take(table, ir.main.constant([1, 2, 3, 5]))]
    session = benday.InferenceSession(ir)
    assert sum(kernel.bytes for kernel in session.compile().kernels) < 1000
    with pytest.raises(benday.InputError, match=r"index 1000 .*999"):
        session.run(None, {"ids": np.int32([1, 999])})
    assert session.run(None, {"ids": np.int32([1, 2])})[0][:, 0].tolist() == [1, 2, 1, 0]


@pytest.mark.parametrize(("width", "moved"), [(64, True), (4096, False)])
def test_a_product_leaves_its_loop_only_if_its_stack_is_not_much_larger_than_the_data(width, moved):
    def function(x, w, h):
        return looped(x, lambda trip, h: [(ops.take(x, trip) @ w) * h], h, trips=x.shape[0])

    ir, _ = built(function, [("n", 1, 8), (8, width), (1, width)])
    assert ("MatMul" in [op.type for op in simplified(ir).main.ops]) == moved


def test_what_can_fail_or_is_large_stays_in_a_loop_that_may_not_run():
    def function(x, trips):
        def step(trip, y):
            large = ops.reshape(x, (-1, 1)) * x
            return [y + ops.take(x, trips + 5000) + ops.reduce_sum(large * y)]

        return looped(x, step, ops.reduce_sum(x), trips=trips)

    ir = benday.Ir()
    ir.main.outputs = function(
        ir.main.input("x", "float32", [999]), ir.main.input("n", "int64", [])
    )
    result = simplified(ir)
    assert {"Gather", "Mul"}.isdisjoint(op.type for op in result.main.ops)
    assert_same_values(ir, result, {"x": np.ones(999, np.float32), "n": np.array(0)})


def test_an_unused_stack_still_limits_the_trips():
    ir = benday.Ir()
    x, trips = ir.main.input("x", "float32", []), ir.main.input("n", "int64", [])
    body = graph(x, "body", lambda _, on, y: [on, y + 1, y], trips.type, ("bool", ()), x.type)
    ir.main.outputs = ops.loop(body, [x], trips, max_trips=3)[:1]
    assert interpret(simplified(ir), {"x": np.float32(0), "n": np.array(9)}) == [3]


def test_names_nodes_inputs_and_variables():
    ir = benday.Ir()
    x, _ = ir.main.input("x", "float32", M), ir.main.input("idle", "bool", [])
    kept, same, _ = (ir.main.variable(name, np.ones(M, np.float32)) for name in "abc")
    with ir.origin("first"):
        first = ops.sin(x).named("s1")
    with ir.origin("second"):
        second = ops.sin(x).named("s2")
    ops.cos(x).named("dead")
    ops.add(kept, first, inplace=True)
    ops.assign(same, same * 1)
    result = simplified(ir, outputs=[second])
    main = result.main
    assert [tensor.name for tensor in main.inputs] == ["x", "idle"]
    assert list(main.variables) == list(main.updates) == ["a"]
    assert main["s1"] is main["s2"] is main.outputs[0]
    assert main["a"] is main.variables["a"]
    assert "dead" not in main
    assert main["s1"].producer.nodes == ("first", "second")


def test_each_call_gets_its_own_graph_with_its_constants():
    def function(x):
        shared = graph(x, "f", lambda a, b, unused: [a * b], x.type, x.type, x.type)
        return ops.call(shared, x, weight(x, *M), x) + ops.call(shared, -x, x, x)

    ir, feeds = built(function, [M])
    result = simplified(ir, [])
    assert [len(each.inputs) for each in result.graph_schedule()] == [1, 1, 2]
    assert "f" in result.graphs
    assert_same_values(ir, result, feeds)


def nested(depth, calls):
    ir = benday.Ir()
    x = ir.main.input("x", "float32", [])
    inner = graph(x, "f", lambda y: [-y], x.type)
    for _ in range(depth):
        inner = graph(x, "f", lambda y, f=inner: [sum(ops.call(f, y)[0] for _ in calls)], x.type)
    ir.main.outputs = ops.call(inner, x)
    return ir


def test_calls_that_multiply_or_nest_without_bound_are_refused():
    assert len(simplified(nested(90, "1"), []).graphs) == 92
    with pytest.raises(benday.UnsupportedError, match="at most 1,000,000"):
        simplified(nested(60, "12"))
    with pytest.raises(benday.UnsupportedError, match="more than 100 deep"):
        simplified(nested(150, "1"))


def test_an_unknown_rewrite_is_named_beside_the_known_ones():
    with pytest.raises(benday.InputError, match=r"(?s)'inline'.*inline_calls.*remove_identity"):
        benday.InferenceSession(benday.Ir(), options=benday.Options(rewrites=["inline"])).compile()


def test_the_verifier_notices_order_types_and_uses():
    ir, _ = built(lambda x: ops.sin(-x), [M])
    assert faults(ir) == []
    ir.main.ops.reverse()
    ir.main.inputs[0].uses.clear()
    ir.main.outputs[0].shape = (3, 2)
    report = "\n".join(faults(ir))
    assert all(words in report for words in ("before it is defined", "its rule says", "the uses"))
