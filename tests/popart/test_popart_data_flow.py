"""Anchors, and the arrays and callbacks that feed a run."""

import numpy as np
import pytest
from popart_runs import GRADIENT, assert_close, constructed, normal, prepared, run, step

import popart
from popart import AnchorReturnType

WEIGHT = normal(1, 2)


def model(settings=()):
    """The gradient of the weight is the input."""
    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [1, 2], *settings, "x")
    y = builder.aiOnnx.mul(["x", builder.addInitializedInputTensor(WEIGHT, "w")])
    return builder, y, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def test_queries():
    flow = popart.DataFlow(4, {"b": AnchorReturnType("everyn", 2), "a": AnchorReturnType("SUM")})
    assert (flow.anchors(), flow.nAnchors(), flow.batchesPerStep()) == (["a", "b"], 2, 4)
    assert (flow.art("a").id(), flow.art("b").rp()) == (popart.AnchorReturnTypeId.Sum, 2)
    assert flow.isAnchored("a") and not flow.isAnchored("c")
    assert popart.DataFlow(1, ["a"]).art("a").id() == popart.AnchorReturnTypeId.All
    listed = popart.DataFlow(1, ["a"], AnchorReturnType("Final"))
    assert listed.art("a").id() == popart.AnchorReturnTypeId.Final


@pytest.mark.parametrize(
    ("batches", "kind"),
    [(0, ["All"]), (4, ["Some"]), (4, ["All", 2]), (4, ["EveryN"])]
    + [(4, ["EveryN", period]) for period in (0, 3, 8)],
)
def test_bad_flows(batches, kind):
    with pytest.raises(popart.popart_exception):
        popart.DataFlow(batches, {"a": AnchorReturnType(*kind)})


@pytest.mark.parametrize("factors", [(4, 3, 2), (2, 1, 3), (4, 2, 1), (2, 1, 1)])
def test_each_kind_of_anchor(factors):
    batches, accumulation, replicas = factors
    builder, _, loss = model()
    names = [builder.aiOnnx.identity(["x"]) for _ in range(3)]
    kinds = dict(zip([*names, GRADIENT + "w"], [["Final"], ["Sum"], ["EveryN", 2], ["All"]]))
    anchored = {name: AnchorReturnType(*kind) for name, kind in kinds.items()}
    session = prepared(
        builder, anchored, loss, batches=batches, accumulation=accumulation, replicas=replicas
    )
    assert (session.accumulationFactor, session.replicationFactor) == factors[1:]
    for seed in range(2):
        rows = normal(batches * accumulation, replicas, 2, seed=seed)
        anchors = step(session, {"x": rows})
        expected = [
            (rows[-1], [replicas]),
            (rows.sum(0), [replicas]),
            (rows[1::2], [batches // 2, accumulation, replicas]),
            (rows, factors),
        ]
        for name, (values, leading) in zip(kinds, expected):
            assert_close(anchors[name], values.reshape(*(n for n in leading if n > 1), 1, 2))


def test_a_broadcast_input_has_no_axis_of_replicas():
    builder, y, _ = model([popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)])
    rows = normal(2, 1, 2)
    result = run(builder, {"x": rows}, [y], batches=2, replicas=3)[y]
    assert_close(result, np.repeat(rows[:, None] * WEIGHT, 3, 1))


def test_a_weight_shows_after_its_update():
    builder, y, loss = model()
    rows, updated = normal(3, 1, 2), popart.reservedUpdatedVarPrefix() + "w"
    anchors = run(
        builder, {"x": rows}, ["w", updated, GRADIENT + "x", GRADIENT + y], loss, batches=3
    )
    after = WEIGHT - 0.1 * rows.cumsum(0)
    assert_close(anchors["w"], after)
    assert_close(anchors[updated], after)
    assert_close(anchors[GRADIENT + "x"], [WEIGHT, *after[:-1]])
    assert_close(anchors[GRADIENT + y], np.ones((3, 1, 2)))


def test_with_accumulation_a_weight_shows_before_its_update():
    builder, _, loss = model()
    rows, accumulator = normal(2, 3, 1, 2), popart.reservedAccumPrefix() + "w"
    anchors = run(builder, {"x": rows}, ["w", accumulator], loss, batches=2, accumulation=3)
    assert_close(anchors["w"], [[WEIGHT] * 3, [WEIGHT - 0.1 * rows[0].sum(0)] * 3])
    assert_close(anchors[accumulator], rows.cumsum(1))


def test_prefixes_are_reserved():
    names = "Gradient Accum Accl Accl1 Accl2 Accl3 Step UpdatedVar Restored Stashed RemoteArg"
    for name in names.split():
        prefix = getattr(popart, f"reserved{name}Prefix")()
        assert prefix == f"{name}___"
        builder = popart.Builder()
        with pytest.raises(popart.popart_exception, match="reserved"):
            constructed(builder, [builder.addInputTensor("FLOAT", [1], f"my{prefix}x")])


def test_step_io_keeps_references_and_wraps_round():
    builder, y, _ = model()
    session, rows = prepared(builder, [y], batches=2), normal(4, 2)
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO({"x": rows}, anchors)
    with pytest.raises(popart.popart_runtime_error, match="elements"):
        session.run(stepio)
    stepio.enableRuntimeAsserts(False)
    for start in (0, 2, 0):
        rows += 1
        session.run(stepio)
        assert_close(anchors[y], rows[start : start + 2, None] * WEIGHT)


def test_arrays_that_do_not_fit():
    builder, y, _ = model()
    session, x, out = prepared(builder, [y]), normal(2), np.zeros(2, np.float32)
    for inputs, outputs in [
        ({}, {y: out}),
        ({"x": x}, {}),
        ({"x": x, "absent": x}, {y: out}),
        ({"x": x.astype(np.float16)}, {y: out}),
        ({"x": x}, {y: out.astype(np.float64)}),
        ({"x": normal(3)}, {y: out}),
    ]:
        with pytest.raises(popart.popart_runtime_error):
            session.run(popart.PyStepIO(inputs, outputs))
    for make in (lambda arrays: popart.PyStepIO(arrays, {}), popart.PyWeightsIO):
        with pytest.raises(popart.popart_exception, match="contiguous"):
            make({"x": normal(2, 2).T})


def test_int64_feeds_int32_and_an_unread_input_only_warns(caplog):
    builder = popart.Builder()
    x, unread = (builder.addInputTensor("INT32", [2]) for _ in range(2))
    y = builder.aiOnnx.neg([x])
    session = prepared(builder, [y])
    result = step(session, {x: np.int64([1, 2]), unread: np.int32([0, 0])})[y]
    np.testing.assert_array_equal(result, np.int32([-1, -2]), strict=True)
    assert unread in caplog.text
    with pytest.raises(popart.popart_runtime_error):
        step(session, {x: np.int64([1, 2**40])})


def test_callbacks():
    builder, y, _ = model()
    session = prepared(builder, [y], batches=2, replicas=2)
    rows, results, events = normal(4, 1, 2), np.zeros((4, 1, 2), np.float32), []
    sources, targets = iter(rows), iter(results)
    session.run(
        popart.PyStepIOCallback(
            lambda name, prefetch: next(sources),
            events.append,
            lambda _: next(targets),
            events.append,
        )
    )
    assert events == ["x", "x", y, y] * 2
    assert_close(results, rows * WEIGHT)
    with pytest.raises(popart.popart_runtime_error):
        session.run(popart.PyStepIOCallback(lambda *_: None, print, print, print))


@pytest.mark.parametrize(
    ("mode", "spread"), [("Zeros", 0), ("RandomNormal", 1), ("RandomUniform", 0.577)]
)
def test_synthetic_data_needs_no_arrays(mode, spread):
    builder = popart.Builder()
    stored = builder.addInitializedInputTensor(np.full(20000, 9, np.float32))
    builder.aiGraphcore.copyvarupdate([stored, builder.addInputTensor("FLOAT", [20000])])
    session = prepared(builder, [], syntheticDataMode=popart.SyntheticDataMode[mode])
    session.run(popart.PyStepIO({}, {}))
    session.weightsToHost()
    seen = np.empty(20000, np.float32)
    session.readWeights(popart.PyWeightsIO({stored: seen}))
    assert [seen.mean(), seen.std()] == pytest.approx([0, spread], abs=0.1)
