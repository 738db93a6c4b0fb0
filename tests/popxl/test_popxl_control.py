"""Calls, loops, branches, streams, and the order of writes."""

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats, graph_of, store

import popxl
from popart import popart_exception, popart_runtime_error
from popxl import TensorByRef, ops

X, Y = floats(3), floats(3, seed=1)


def test_calls_bind_by_position_and_by_dict():
    def function(x, y):
        graph = graph_of(lambda a, b, c: a - b * c, x, y, y)
        _, b, c = graph.inputs
        return [
            *ops.call(graph, [x, y], Y),
            *ops.call(graph, y, inputs_dict={c: x, b: [1, 2, 3]}),
        ]

    assert_close(evaluate(function, X, Y), [X - Y * Y, Y - X * [1, 2, 3]])


def test_a_graph_may_grow_after_it_is_called():
    def function(x):
        graph = graph_of(ops.negate, x)
        plain, marked = (ops.call_with_info(graph, ops.identity(x)) for _ in range(2))
        marked.set_parent_input_modified(marked.parent_input(0))
        with graph:
            popxl.graph_output(ops.add_(graph.inputs[0], 1))
        return *plain.inputs, *marked.inputs, *marked.outputs

    assert_close(evaluate(function, X), [X, X + 1, -X, X + 1])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_repeat(count):
    def body(a, b, kept, total: TensorByRef):
        kept += 1
        total += kept
        return b, a + kept

    def function(*ts):
        return *ops.repeat(graph_of(body, *ts), count, *ts), *ts

    a, b, total = X, Y, X
    for trip in range(1, count + 1):
        a, b, total = b, a + Y + trip, total + Y + trip
    assert_close(evaluate(function, X, Y, Y, X), [a, b, X, Y, Y, total])


def test_each_replica_takes_its_own_branch():
    def function(chosen, x, y):
        both, other = graph_of(lambda a: a * 2, x), graph_of(ops.sub, x, y)
        return [
            *ops.conditional(chosen, both, both, [x], [y]),
            *ops.conditional(chosen, both, other, [x], [y], None, {other.inputs[1]: x}),
        ]

    found = evaluate(function, [True, False], [X, X], [Y, Y], replicas=2)
    assert_close(found, [[2 * X, 2 * Y], [2 * X, Y - X]])


def test_cursors_follow_the_transfers_that_run():
    ir = popxl.Ir(2)
    ir.num_host_transfers = 4
    with ir.main_graph:
        source, unused = (popxl.h2d_stream((), popxl.int32, name) for name in ("in", "unused"))
        even, every = (popxl.d2h_stream((), popxl.int32) for _ in range(2))

        def body():
            x = ops.host_load(source)
            keep = ir.create_graph(lambda t: ops.host_store(even, t), x)
            ops.conditional(ops.equal(x % 2, 0), keep, ir.create_empty_graph(), [x])
            ops.host_store(every, x)

        ops.host_load(source)
        ops.repeat(ir.create_graph(body), 5)
    assert (source.tensor_id, source.shape, source.spec.dtype) == ("in", (), popxl.int32)
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({source}, {even, every})
    with popxl.Session(ir) as session:
        for _ in range(2):
            outputs = session.run({source: np.int32([[1, 2, 3, 4], [10, 11, 13, 15]]).T})
            assert outputs[every].T.tolist() == [[2, 3, 4, 1], [11, 13, 15, 10]]
            assert outputs[even].T.tolist() == [[2, 4, 2, 0], [10, 0, 0, 0]]
        with pytest.raises(ValueError, match="no use for"):
            session.run({source: np.zeros((4, 2)), unused: np.zeros((4, 2))})


def test_remote_buffers_last_and_pass_through_loops():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((3,), popxl.float32, 3)
        first, last = (popxl.remote_variable(X, buffer, offset) for offset in (0, 2))
        offset = popxl.h2d_stream((), popxl.uint32)

        def body(i):
            ops.remote_store(buffer, i + 1, ops.remote_load(buffer, i) * 2)
            return i + 1

        ops.repeat(ir.create_graph(body, offset.spec), 2, ops.host_load(offset))
        ops.remote_load_(buffer, 2, t := ops.init((3,), popxl.float32))
        ops.remote_store(buffer, 0, t + 1)
    with popxl.Session(ir) as session:
        session.run({offset: 0})
        with pytest.raises(popart_runtime_error, match="none of the 3 entries"):
            session.run({offset: 1})
        session.run({offset: 0})
    assert_close([*session.get_tensors_data([first, last]).values()], [16 * X + 5, 16 * X + 4])


def test_members_of_remote_buffers(ir):
    buffer, second = popxl.RemoteBuffer((2,), popxl.int32, 4), popxl.remote_buffer((), popxl.half)
    assert (buffer.remote_buffer_id, second.remote_buffer_id, second.entries) == (1, 2, 1)
    buffer.entries, buffer.meta_shape = 5, (7,)
    assert ops.remote_load(buffer, 4, "w").spec == popxl.TensorSpec((2,), popxl.int32, (7,))
    for member in ("tensor_shape", "tensor_dtype", "remote_buffer_id"):
        with pytest.raises(AttributeError):
            setattr(buffer, member, getattr(buffer, member))
    with pytest.raises(ValueError, match="at least one entry"):
        buffer.entries = 0
    t = popxl.variable(X)
    for use in (buffer.validate_tensor_matches_buffer, lambda t: ops.remote_store(buffer, 0, t)):
        with pytest.raises(ValueError, match="shape and type"):
            use(t)
    second.set_remote_buffer_info(popxl.float32, (3,), 2)
    second.validate_tensor_matches_buffer(t)
    misfit = popxl.remote_variable(X, buffer)
    with pytest.raises(popart_exception, match="only names a value"):
        ops.relu(misfit)
    with pytest.raises(popart_exception, match="does not fit an entry"):
        popxl.Session(ir)


@pytest.mark.parametrize("make", [ops.call_with_info, lambda g, *x: ops.repeat_with_info(g, 2, *x)])
def test_call_site_info(ir, make):
    x = popxl.variable(X)
    graph = graph_of(ops.add, x, x)
    info = make(graph, x, x)
    assert (info.called_graph, info.inputs, info.parent_input(1)) == (graph, (x, x), x)
    assert info.graph_to_parent(graph.outputs[0]) is info.parent_output(0) is info.outputs[0]
    assert info.graph_to_parent(graph.inputs[1]) is x and info.parent_to_graph(x) is graph.inputs[0]
    for way in ("graph_to_parent", "parent_to_graph"):
        for side, last in (("input", 1), ("output", 0)):
            assert getattr(info, f"{way}_{side}_index")(last) == last
            for ask in (getattr(info, f"{way}_{side}_index"), getattr(info, f"parent_{side}")):
                with pytest.raises(IndexError):
                    ask(last + 1)
    for ask in (info.graph_to_parent, info.parent_to_graph, info.set_parent_input_modified):
        with pytest.raises(ValueError, match="called here"):
            ask(info.outputs[0])


def test_conditional_site_info(ir):
    c, x, y, z = popxl.constant(True), *(popxl.variable(X) for _ in range(3))
    one, two = graph_of(ops.relu, x), graph_of(ops.add, y, z)
    info = ops.conditional_with_info(c, one, two, [x], [y, z])
    assert (info.called_graph, info.inputs) == ((one, two), (c, x, y, z))
    assert [info.is_parent_index_in_then_branch(i) for i in (1, 2, 3)] == [True, False, False]
    assert [info.parent_to_graph_input_index(i) for i in (1, 2, 3)] == [0, 0, 1]
    assert (info.graph_to_parent_input_index(0), info.graph_to_parent_input_index(1, False)) == (
        1,
        3,
    )
    assert info.graph_to_parent_output_index(0, False) == info.parent_to_graph_output_index(0, True)
    assert info.graph_to_parent(two.outputs[0]) is info.outputs[0]
    assert info.parent_to_graph(z) is two.inputs[1]
    for ask, index in [
        (info.is_parent_index_in_then_branch, 0),
        (info.parent_to_graph_input_index, 4),
        (info.graph_to_parent_input_index, 1),
        (info.graph_to_parent_output_index, -1),
    ]:
        with pytest.raises(IndexError):
            ask(index)


def by_reference(t: TensorByRef):
    return t


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (ValueError, "ops.call(g)"),
        (ValueError, "ops.call(g, t, t)"),
        (ValueError, "ops.call(g, t, inputs_dict={g.inputs[0]: t})"),
        (ValueError, "ops.call(g, inputs_dict={t: t})"),
        (ValueError, "ops.call(g, g.inputs[0])"),
        (TypeError, "ops.call(g, 'text')"),
        (TypeError, "ops.call(g, None)"),
        (popart_exception, "ops.call(g, t[1:])"),
        (popart_exception, "ops.call(g, ops.cast(t, popxl.half))"),
        (popart_exception, "ops.call(ir.main_graph)"),
        (popart_exception, "graph_of(lambda: ops.call(popxl.gcg()))"),
        (popart_exception, "ops.call_with_info(g, check_inputs=False), popxl.Session(ir)"),
        (ValueError, "ops.repeat(g, -1, t)"),
        (ValueError, "ops.repeat(graph_of(lambda x: (x, x), t), 2, t)"),
        (popart_exception, "ops.repeat(graph_of(ops.sum, t), 2, t)"),
        (ValueError, "ops.conditional(True, g, ir.create_empty_graph(), [t])"),
        (popart_exception, "ops.conditional(True, g, graph_of(ops.sum, t), [t], [t])"),
        (NotImplementedError, "ops.conditional(True, g, graph_of(by_reference, t), [t], [t])"),
        (ValueError, "ops.host_store(popxl.d2h_stream((2,), popxl.float), t)"),
        (ValueError, "ops.host_store(popxl.d2h_stream((3,), popxl.half), t)"),
    ],
)
def test_faults(ir, kind, code):
    t = popxl.variable(X)
    with pytest.raises(kind):
        eval(code, globals() | {"t": t, "ir": ir, "g": graph_of(ops.relu, t)})


def bump(t: TensorByRef):
    t += 1


def blocks(t, outer, inner):
    with popxl.in_sequence(outer), popxl.in_sequence(inner):
        store(t)
        bump(t)


def around_a_block(t):
    with popxl.in_sequence():
        bump(t)
        with popxl.in_sequence(False):
            store(t), store(t)
        last = ops.init((), popxl.float32)
    ops.add_(t, last)


@pytest.mark.parametrize(
    ("code", "ambiguous"),
    [
        ("store(t), bump(t)", True),
        ("bump(t), store(t)", True),
        ("bump(t), bump(t)", True),
        ("store(ops.add_(t, ops.relu(t)))", False),
        ("ops.add_(t, t), t.T_, t.reshape_((3, 1))", False),
        ("bump(t.reshape_((3, 1))), t.T", True),
        ("bump(t.reshape((3, 1))), t.T", False),
        ("bump(ops.slice_(t, 0, 2)), bump(ops.slice_(t, 2))", False),
        ("bump(ops.slice_(t, 0, 2)), store(ops.slice_(t, 1))", True),
        ("bump(ops.slice_(ops.concat_([t, u]), 3)), store(t)", False),
        ("bump(ops.slice_(ops.concat_([t, u]), 2)), store(t)", True),
        ("bump(ops.concat_([t, u])), store(u)", True),
        ("ops.call(graph_of(bump, t), t), store(t)", True),
        ("ops.call(graph_of(lambda x: bump(x), t), t), store(t)", False),
        ("ops.repeat(graph_of(lambda x: (store(x), bump(x))[1], t), 2, t)", True),
        ("blocks(t, True, 'pass')", False),
        ("blocks(t, False, True)", False),
        ("blocks(t, True, False)", True),
        ("around_a_block(t)", False),
    ],
)
def test_writes_must_be_ordered(ir, code, ambiguous):
    eval(code, globals() | {"t": popxl.variable(X), "u": popxl.variable(Y)})
    if ambiguous:
        with pytest.raises(popart_exception, match="nothing orders"):
            popxl.Session(ir)
        ir._pb_ir.getSessionOptions().enableInplaceAmbiguityChecking = False
    assert popxl.Session(ir).ir is ir


def test_a_loop_that_changes_one_row_copies_no_table():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        table, row = popxl.variable(np.zeros((512, 256), np.float32)), popxl.constant(0)

        def body(i, rows: TensorByRef):
            ops.dynamic_update_(rows, i, ops.dynamic_slice(rows, i, [0], [1], 1) + 1, [0], [1], 1)
            bump(ops.slice_(rows.T_, 0, 1))
            return i + 1

        ops.repeat(ir.create_graph(body, row, table), 300, row, table)
    with popxl.Session(ir) as session:
        session.run()
    expected = np.zeros((512, 256))
    expected[:300] += 1
    expected[:, 0] += 300
    assert_close(session.get_tensor_data(table), expected)
    assert session._native.program.memory.arena_bytes < 1.1 * table.nelms * 4


def test_a_function_is_no_graph(ir):
    graph = graph_of(lambda: None)
    for site in (ops.call, lambda x: ops.repeat(x, 1), lambda x: ops.conditional(True, graph, x)):
        with pytest.raises(TypeError, match="create_graph"):
            site(lambda: None)
