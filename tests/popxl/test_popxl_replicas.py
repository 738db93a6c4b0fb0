"""Groupings, collectives and sharded variables, in one process and in several."""

import functools
from pathlib import Path

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats, gradients_of, graph_of, store

import popxl
from popart import popart_exception, popart_runtime_error
from popxl import ops
from popxl.ops import collectives
from training_models import mpiexec

X = floats(4, 2, 3)
PAIRS = [[0, 2], [1, 3], [0, 2], [1, 3]]
"""Each replica's group, with stride 2."""


def pairs():
    return popxl.gir().replica_grouping(2)


def test_groupings():
    ir = popxl.Ir(8)
    grouping, of = ir.replica_grouping(2, 2), ir.replica_grouping_from_assignments
    assert grouping.assignment == [0, 1, 0, 1, 2, 3, 2, 3]
    assert (grouping.stride, grouping.group_size, grouping.num_groups) == (2, 2, 4)
    assert grouping == of(grouping.assignment) == grouping.const_rg != ir.replica_grouping(2)
    assert ir.replica_grouping(4, 1).stride == 1 and ir.replica_grouping().group_size == 8
    assert ir.replica_grouping(2).transpose() == ir.replica_grouping(1, 2)
    turned = grouping.transpose()
    assert turned.assignment == [0, 0, 1, 1, 0, 0, 1, 1] and not turned.is_const
    assert turned.const_rg == ir.replica_grouping(1, 2)
    assert of([0, 1, 1, 0, 2, 2, 3, 3]).const_rg.group_size == 1
    with pytest.raises(NotImplementedError):
        _ = turned.stride
    with pytest.raises(RuntimeError):
        popxl.ReplicaGrouping()
    for arguments in [(3,), (0,), (1, 3), (4, 4), (1, 0), (16,)]:
        with pytest.raises(ValueError, match="form no groups"):
            ir.replica_grouping(*arguments)
    for assignment in ([0] * 4, [0] * 5 + [1] * 3, [1, 0] * 4, [0, 2] * 4):
        with pytest.raises(ValueError, match="must"):
            of(assignment)


def test_reductions():
    x = np.round(X)
    meanings = {"add": np.sum, "mean": np.mean, "mul": np.prod, "min": np.min, "max": np.max}
    meanings |= {"and": np.all, "or": np.any, "square_add": lambda x, axis: (x * x).sum(axis)}

    def function(t):
        results = [collectives.replicated_all_reduce(t, op, pairs()) for op in meanings]
        collectives.replicated_all_reduce_(t)
        return *results, t

    expected = [meaning(x[PAIRS], axis=1) for meaning in meanings.values()]
    assert_close(evaluate(function, x, replicas=4), [*expected, [x.sum(0)] * 4])


def test_scatters_and_gathers():
    def function(t):
        shard = collectives.replicated_reduce_scatter(t, "add", None, True)
        assert (shard.meta_shape, collectives.replicated_reduce_scatter(t).meta_shape) == (
            (2, 3),
            (),
        )
        (passed,) = ops.call(graph_of(lambda s: ops.add_(ops.relu(s) * 2, s), shard), shard)
        return [
            shard,
            collectives.replica_sharded_slice(t, pairs()),
            collectives.replicated_all_gather(passed),
            collectives.replicated_all_gather(t, 1, pairs()),
            collectives.replicated_all_gather(t, group=pairs(), output_shape="new_axis"),
            collectives.replicated_all_gather(t[0, 0]),
            collectives.replicated_slice(t, 0, pairs()),
            collectives.replicated_slice(ops.concat([t, -t], 1), -1, pairs()),
        ]

    total, rows = X.sum(0), X[range(4), [0, 0, 1, 1]]
    expected = [
        np.pad(total.ravel(), (0, 2)).reshape(4, 2),
        rows,
        [np.maximum(total, 0) * 2 + total] * 4,
        [np.concatenate(X[pair], 1) for pair in PAIRS],
        X[PAIRS],
        [X[:, 0, 0]] * 4,
        rows,
        [X[0], X[1], -X[2], -X[3]],
    ]
    assert_close(evaluate(function, X, replicas=4), expected)


def test_gradients_of_collectives():
    wide = floats(4, 2, 6)

    def function(t, broad):
        cases = [
            (lambda x: collectives.replicated_all_reduce(x, "mean"), t, t),
            (lambda x: collectives.replicated_all_gather(x, 1, pairs()), t, broad),
            (lambda x: collectives.replicated_slice(x, 1, pairs()), broad, t),
            (lambda x: collectives.replicated_reduce_scatter(x, group=pairs()), t, t[0]),
        ]
        return [gradients_of(forward)(x, seed, count=1)[0] for forward, x, seed in cases]

    expected = [
        [X.mean(0)] * 4,
        [*wide[:2, :, :3], *wide[2:, :, 3:]],
        [np.concatenate(X[pair], 1) for pair in PAIRS],
        X[PAIRS, 0],
    ]
    assert_close(evaluate(function, X, wide, replicas=4), expected)


@pytest.mark.parametrize(
    ("op", "forward", "backward"),
    [
        (collectives.all_reduce, True, True),
        (collectives.all_reduce_identical_inputs, False, True),
        (collectives.all_reduce_identical_grad_inputs, True, False),
    ],
)
def test_reductions_within_a_replica(op, forward, backward):
    found = evaluate(lambda *ts: [*op(ts[:2]), *gradients_of(lambda *xs: op(xs))(*ts, count=2)], *X)
    halves = zip((forward, backward), (X[:2], X[2:]))
    assert_close(found, [half.sum(0) if sums else x for sums, half in halves for x in half])


def test_only_a_group_must_agree_on_a_branch_with_a_collective():
    def function(chosen, t):
        reduce = graph_of(functools.partial(collectives.replicated_all_reduce, group=pairs()), t)
        return ops.conditional(chosen, reduce, graph_of(ops.negate, t), [t], [t])[0]

    found = evaluate(function, [False, True] * 2, X, replicas=4)
    assert_close(found, [-X[0], X[1] + X[3], -X[2], X[1] + X[3]])
    with pytest.raises(popart_runtime_error, match="same branch"):
        evaluate(function, [True, True, False, True], X, replicas=4)


def test_variables_of_groups():
    ir = popxl.Ir(4)
    with ir.main_graph:
        source = popxl.h2d_stream((2, 3), popxl.float32)
        grouped = popxl.variable(X[:2], replica_grouping=pairs())
        every = popxl.variable(X[0], retrieval_mode="all_replicas")
        alone = popxl.variable(X, None, "w", True, ir.replica_grouping(1, 1), "all_replicas")
        x = ops.host_load(source)
        sink, *_ = (store(ops.add_(w, x)) for w in (grouped, every, alone))
        with pytest.raises(ValueError, match="first axis"):
            popxl.variable(X, replica_grouping=pairs())
        assert grouped.replica_grouping == pairs() and every.replica_grouping.num_groups == 1
    assert (grouped.shape, grouped.shape_on_replica) == ((2, 3), (2, 3))
    assert grouped.shape_on_host == (2, 2, 3)
    with popxl.Session(ir) as session:
        session.write_variable_data(alone, -X)
        assert_close(session.run({source: X})[sink], X[[0, 1, 0, 1]] + X)
        with pytest.raises(NotImplementedError):
            session.write_variable_data(every, X)
    found = session.get_tensors_data([grouped, every, alone])
    assert_close([*found.values()], [2 * X[:2], X[0] + X, 0 * X])


def test_sharded_variables():
    ir, odd = popxl.Ir(4), floats(2, 5)
    with ir.main_graph, popxl.in_sequence():
        halves = popxl.replica_sharded_buffer((2, 3), popxl.float32, shard_over=2, entries=2)
        remote = popxl.remote_replica_sharded_variable(X[0], halves, 1)
        piece = ops.remote_load(halves, 1)
        assert (piece.shape, piece.meta_shape, halves.meta_shape) == ((3,), (2, 3), (2, 3))
        ops.remote_store(halves, 1, piece * 2)
        handle, shard = popxl.replica_sharded_variable(odd, replica_grouping=pairs())
        ops.var_updates.accumulate_(shard, shard)
        whole = collectives.replicated_all_gather(shard, group=pairs())
        streams = [store(t) for t in (piece, shard, whole)]
        assert popxl.replica_sharded_buffer((2, 5), popxl.half, pairs()).tensor_shape == (3,)
    with popxl.Session(ir) as session:
        outputs = session.run()
        session.run()
    shards = np.pad(2 * odd, [(0, 0), (0, 1)]).reshape(2, 2, 3)[[0, 1, 0, 1], [0, 0, 1, 1]]
    assert_close([outputs[x] for x in streams], [X[0, [0, 1, 0, 1]], shards, 2 * odd[[0, 1, 0, 1]]])
    assert_close([*session.get_tensors_data([remote, handle]).values()], [4 * X[0], 4 * odd])


@pytest.mark.parametrize(
    ("replicas", "code"),
    [
        (4, "collectives.replicated_all_reduce(t, 'sum')"),
        (4, "collectives.replicated_reduce_scatter(t, 'local')"),
        (4, "collectives.all_reduce([t, t], op='sum')"),
        (4, "collectives.replicated_all_gather(t, output_shape='meta_shape')"),
        (4, "collectives.replicated_all_gather(t, output_shape='flat')"),
        (4, "collectives.replicated_slice(t, 2)"),
        (4, "popxl.replica_sharded_buffer((8,), popxl.float, shard_over=3)"),
        (4, "popxl.replica_sharded_variable(X, shard_over=8)"),
        (4, "popxl.remote_replica_sharded_variable(X, popxl.remote_buffer((5,), popxl.float))"),
        (1, "popxl.remote_replica_sharded_variable(X, popxl.remote_buffer((24,), popxl.float))"),
        (1, "popxl.variable(X, retrieval_mode='first')"),
        (1, "popxl.Ir(0)"),
    ],
)
def test_faults(ir, replicas, code):
    ir.replication_factor = replicas
    with pytest.raises(ValueError):
        eval(code, globals(), {"t": popxl.constant(X)})
    assert not ir.main_graph.variables


def test_the_number_of_replicas_cannot_change_under_a_shape(ir):
    store(collectives.replicated_all_gather(popxl.constant(X)))
    ir.replication_factor = 2
    with pytest.raises(popart_exception, match="replication factor has changed"):
        popxl.Session(ir)


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.whole)])
def test_popdist(processes):
    job = mpiexec(processes, Path(__file__).with_name("popxl_ranks.py"))
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("passed") == processes


def test_each_run_of_shard_over_replicas_holds_the_whole():
    """Three pieces would do, and three divides the twelve replicas, but not the four."""

    def whole():
        _, shard = popxl.replica_sharded_variable(np.arange(9), shard_over=4)
        return ops.collectives.replicated_all_gather(
            shard, group=popxl.gir().replica_grouping(1, 4)
        )

    assert evaluate(whole, replicas=12).tolist() == [list(range(9))] * 12


def test_an_empty_tensor_has_equal_parts():
    with popxl.Ir(2).main_graph:
        empty = ops.init((4, 0), popxl.float32)
        assert collectives.replicated_slice(empty).shape == (2, 0)
        graph = graph_of(collectives.replicated_all_gather, empty)
        assert popxl.transforms.autodiff(graph).graph.outputs[0].shape == (4, 0)
