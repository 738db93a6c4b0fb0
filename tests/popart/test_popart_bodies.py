"""Effects, collectives and anchors inside If, Loop, Scan and Call."""

import numpy as np
import pytest
from popart_runs import (
    GRADIENT,
    assert_close,
    builder_of,
    constructed,
    inputs_like,
    normal,
    on_device,
    prepared,
    run,
    step,
    total,
)

import popart
from popart import popart_exception, poplar_application_runtime_error

X, ROWS = normal(3), normal(4, 3)


def branching(builder, flag, then, otherwise):
    """`then(branch)` and `otherwise(branch)` give the result."""
    branches = [builder.createSubgraphBuilder() for _ in range(2)]
    for branch, make, name in zip(branches, (otherwise, then), ("else", "then")):
        branch.setGraphName(name)
        branch.addOutputTensor(make(branch))
    return builder.aiOnnx.logical_if([flag], 1, *branches)[0]


def looping(builder, trips, first, trip, stacks=False, going=None):
    """`trip(body, number, carried)` gives the next value, and `going(body, number)` goes on."""
    body = builder.createSubgraphBuilder()
    number, condition, carried = (body.addUntypedInputTensor() for _ in range(3))
    body.addOutputTensor(going(body, number) if going else condition)
    for output in [trip(body, number, carried)] * (1 + stacks):
        body.addOutputTensor(output)
    count = trips if isinstance(trips, str) else builder.aiOnnx.constant(np.int64(trips))
    inputs = [count, builder.aiOnnx.constant(np.array(True)), first]
    return builder.aiOnnx.loop(inputs, 1 + stacks, body)[-1]


def scanning(builder, rows, each, **attributes):
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(each(body, body.addUntypedInputTensor()))
    return builder.aiOnnx.scan([rows], 1, body, 1, **attributes)[0]


def calling(builder, x, each):
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(each(body, body.addUntypedInputTensor()))
    return builder.aiGraphcore.call([x], 1, body)[0]


def adding_to(weight, body, x):
    body.aiGraphcore.copyvarupdate([weight, body.aiOnnx.add([weight, x])])
    return x


def test_abort_in_a_branch_ends_the_run_and_nothing_is_written():
    builder = popart.Builder()
    flag, x = inputs_like(builder, np.array(True), X)
    weight = builder.addInitializedInputTensor(0 * X)
    adding_to(weight, builder, x)
    branching(builder, flag, lambda b: b.aiGraphcore.abort([]) or x, lambda _: x)
    session = prepared(builder, [x])
    step(session, {flag: np.array(False), x: X})
    with pytest.raises(poplar_application_runtime_error):
        step(session, {flag: np.array(True), x: X})
    assert_close(on_device(session, weight), X)


@pytest.mark.parametrize("stacks", [False, True])
def test_abort_in_a_loop_counts_only_the_trips_that_run(stacks):
    builder = popart.Builder()
    last, x = inputs_like(builder, np.int64(0), X)

    def trip(body, number, carried):
        fatal = body.aiOnnx.equal([number, body.aiOnnx.constant(np.int64(3))])
        return calling(body, fatal, lambda b, y: b.aiGraphcore.abort([y]) or carried)

    y = looping(builder, 5, x, trip, stacks, lambda b, number: b.aiOnnx.less([number, last]))
    session = prepared(builder, [y])
    found = step(session, {last: np.int64(2), x: X})[y]
    assert_close(found, [X, X, X, 0 * X, 0 * X] if stacks else X)
    with pytest.raises(poplar_application_runtime_error):
        step(session, {last: np.int64(3), x: X})


def test_abort_in_a_loop_of_no_trips_and_in_an_endless_one():
    builder = popart.Builder()
    trips, x = inputs_like(builder, np.int64(0), X)
    y = looping(builder, trips, x, lambda b, _, carried: b.aiGraphcore.abort([]) or carried)
    session = prepared(builder, [y])
    assert_close(step(session, {trips: np.int64(0), x: X})[y], X)
    with pytest.raises(poplar_application_runtime_error):
        step(session, {trips: np.int64(2**62), x: X})


def test_each_trip_and_each_body_sees_the_last_write():
    builder = popart.Builder()
    flag, rows = inputs_like(builder, np.array(True), ROWS)
    weight = builder.addInitializedInputTensor(X)
    seen = scanning(builder, rows, lambda b, row: b.aiOnnx.mul([adding_to(weight, b, row), weight]))

    def doubling(body, _, carried):
        return branching(body, flag, lambda b: adding_to(weight, b, weight), lambda _: carried)

    looping(builder, 3, builder.aiOnnx.constant(X), doubling)
    session = prepared(builder, [seen])
    found = step(session, {flag: np.array(False), rows: ROWS})[seen]
    assert_close(found, (ROWS * (X + ROWS.cumsum(0) - ROWS)).ravel())
    step(session, {flag: np.array(True), rows: ROWS})
    assert_close(on_device(session, weight), 8 * (X + 2 * ROWS.sum(0)))


@pytest.mark.parametrize("invariant", [False, True])
def test_a_weight_among_the_inputs_of_a_loop(invariant):
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, X)
    weight, body = builder.addInitializedInputTensor(X), builder.createSubgraphBuilder()
    _, going, carried, inner = (body.addUntypedInputTensor() for _ in range(4))
    for output in [going, adding_to(inner, body, carried)] + [carried] * (not invariant):
        body.addOutputTensor(output)
    limits = [builder.aiOnnx.constant(np.array(each)) for each in (2, True)]
    outputs = builder.aiOnnx.loop([*limits, x, weight], 2 - invariant, body)
    if invariant:
        step(session := prepared(builder, outputs), feeds)
        assert_close(on_device(session, weight), 3 * X)
    else:
        with pytest.raises(popart_exception, match="no initializers"):
            constructed(builder, outputs)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.whole)])
def test_running_statistics_take_every_trip(replicas):
    builder, batches = popart.Builder(), normal(replicas, 3, 5, 2).astype("d")
    x = builder.addInputTensor("FLOAT", [3, 5, 2])
    weights = [builder.addInitializedInputTensor(np.ones(2, "f")) for _ in range(4)]
    y = scanning(builder, x, lambda b, row: b.aiOnnx.batchnormalization([row, *weights], 5)[0])
    session = prepared(builder, weights[2:], total(builder, y), replicas=replicas)
    anchors = step(session, {x: batches.astype("f")})
    shares = 0.1 * 0.9 ** np.arange(2, -1, -1)
    for name, statistic in zip(weights[2:], (batches.mean(2), batches.var(2))):
        assert_close(anchors[name], (0.9**3 + shares @ statistic).squeeze())
    assert_close(on_device(session, weights[1]), [1 - 0.1 * 15 * replicas] * 2)


def summed(body, x):
    return body.aiGraphcore.replicatedallreduce([x])


def test_a_collective_in_a_loop_and_its_gradient():
    builder, values = popart.Builder(), normal(2, 3)
    x = builder.addInputTensor("FLOAT", [3])
    y = looping(builder, 2, x, lambda b, _, old: b.aiOnnx.mul([summed(b, old), x]), stacks=True)
    anchors = run(builder, {x: values}, [y, GRADIENT + x], total(builder, y), replicas=2)
    whole = values.sum(0)
    assert_close(anchors[y], np.stack([whole * values, whole**2 * values], 1))
    assert_close(anchors[GRADIENT + x], [2 * whole + 3 * whole**2] * 2)


def test_a_collective_in_a_call_in_a_scan():
    builder, values = builder_of(11), normal(2, 4, 3)
    x = builder.addInputTensor("FLOAT", [4, 3])

    def each(body, column):
        return body.aiOnnxOpset11.sub([calling(body, column, summed), column])

    y = scanning(builder, x, each, scan_input_axes=[1], scan_output_directions=[1])
    expected = values[::-1, :, ::-1].transpose(0, 2, 1).reshape(2, 12)
    assert_close(run(builder, {x: values}, [y], replicas=2)[y], expected)


def test_replicas_must_agree_on_a_branch_that_holds_a_collective():
    builder, values = popart.Builder(), normal(2, 3)
    flag, x = inputs_like(builder, np.array(True), X)
    y = branching(builder, flag, lambda b: summed(b, x), lambda _: x)
    session = prepared(builder, [y], replicas=2)
    assert_close(step(session, {flag: np.ones(2, bool), x: values})[y], [values.sum(0)] * 2)
    assert_close(step(session, {flag: np.zeros(2, bool), x: values})[y], values)
    with pytest.raises(popart.popart_runtime_error, match="replicas differ"):
        step(session, {flag: np.array([True, False]), x: values})


def test_an_anchor_in_a_branch_is_zeros_unless_it_runs():
    builder = popart.Builder()
    flag, x = inputs_like(builder, np.array(True), X)
    then, otherwise = (
        lambda b, op=op: getattr(b.aiOnnx, op)([b.aiOnnx.neg([x])]) for op in ("exp", "abs")
    )
    branching(builder, flag, then, otherwise)
    feeds = {flag: np.array([True, False]), x: np.stack([X, X])}
    anchors = run(builder, feeds, ["Exp:0", "else/Neg:0"], batches=2)
    assert_close(anchors["Exp:0"], [np.exp(-X), 0 * X])
    assert_close(anchors["else/Neg:0"], [0 * X, -X])
    with pytest.raises(popart_exception, match="then/Neg:0"):
        constructed(builder, ["Neg:0"])


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_anchor_in_a_loop_has_the_last_value_and_the_summed_gradient(replicas):
    builder, values, inner = popart.Builder(), normal(replicas, 3).squeeze(), []
    x = builder.addInputTensor("FLOAT", [3])

    def trip(body, number, carried):
        inner.extend([number, carried])
        return calling(body, carried, lambda b, old: b.aiOnnx.mul([old, x]))

    loss = total(builder, looping(builder, 2, x, trip))
    wanted = [*inner, "Mul:0", GRADIENT + "Mul:0", GRADIENT + x]
    anchors = run(builder, {x: values}, wanted, loss, replicas=replicas)
    assert (anchors[inner[0]] == 1).all()
    for name, expected in zip(wanted[1:], (values**2, values**3, values + 1, 3 * values**2)):
        assert_close(anchors[name], expected)


def test_an_anchor_needs_one_type_and_a_branch_that_can_run():
    builder = popart.Builder()
    x, rows = inputs_like(builder, X, ROWS)
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.neg([body.addUntypedInputTensor()]))
    for each in (x, rows):
        builder.aiGraphcore.call([each], 1, body)
    with pytest.raises(popart_exception, match="another type or shape"):
        constructed(builder, ["Neg:0"])
    branching(
        builder, builder.aiOnnx.constant(np.array(False)), lambda b: b.aiOnnx.exp([x]), lambda _: x
    )
    with pytest.raises(popart_exception, match="never runs"):
        constructed(builder, ["Exp:0"])


@pytest.mark.parametrize(
    "each", [summed, lambda body, x: body.aiGraphcore.abort([x]) or x], ids=["collective", "effect"]
)
def test_the_batched_scan_of_opset_8_holds_neither(each):
    builder = builder_of(8)
    x, body = builder.addInputTensor("FLOAT", [1, 4, 3]), builder.createSubgraphBuilder()
    body.addOutputTensor(each(body, body.addInputTensor("FLOAT", [3])))
    with pytest.raises(popart_exception, match="Scan of opset 9"):
        constructed(builder, builder.aiOnnx.scan(["", x], 1, body, 1), replicas=2)
