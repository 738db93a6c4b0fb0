"""Weights of which groups of replicas have values of their own."""

import numpy as np
import onnx
import pytest
from popart_runs import assert_close, constructed, normal, on_device, prepared, run, step, total

import popart
from popart import CommGroup, CommGroupType, VariableRetrievalMode, VariableSettings

ACCL1 = popart.reservedAccl1Prefix()
UNGROUPED = VariableSettings(CommGroup(CommGroupType.Ungrouped, 0))
PAIRS = CommGroup(CommGroupType.Consecutive, 2)
VALUES = normal(4, 3, seed=1)


def squares(first, settings=None):
    """The loss is the sum of (w x)^2."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3], "x")
    y = builder.aiOnnx.mul(
        [builder.addInitializedInputTensor(first, settings or VariableSettings(), "w"), x]
    )
    return builder, y, total(builder, builder.aiOnnx.mul([y, y]))


def read(session, name, *shape):
    array = np.empty(shape, np.float32)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


@pytest.mark.parametrize(
    ("kind", "size", "numbers", "reduction"),
    [
        ("Consecutive", 2, [0, 0, 1, 1], "Mean"),
        ("Orthogonal", 2, [0, 1, 0, 1], "Sum"),
        ("Ungrouped", 0, [0, 1, 2, 3], "Sum"),
    ],
)
def test_each_group_sums_its_own_gradients(kind, size, numbers, reduction):
    first = normal(max(numbers) + 1, 3)
    builder, y, loss = squares(first, VariableSettings(CommGroup(CommGroupType[kind], size)))
    assert builder.getTensorShape(y) == [3]
    options = {"accumulationAndReplicationReductionType": popart.ReductionType[reduction]}
    updated = popart.reservedUpdatedVarPrefix() + "w"
    session = prepared(builder, [y, "w", updated], loss, replicas=4, **options)
    anchors, expected = step(session, {"x": VALUES}), first.copy()
    share = 0.1 / size if reduction == "Mean" else 0.1
    np.add.at(expected, numbers, -share * 2 * first[numbers] * VALUES**2)
    assert_close(anchors[y], first[numbers] * VALUES)
    assert_close(anchors["w"], expected[numbers])
    assert_close(anchors[updated], expected[numbers])
    assert_close(read(session, "w", *first.shape), expected)
    assert session.getInfo("w").shape() == [3]


def test_groups_train_as_separate_sessions_do_and_resume(tmp_path):
    def adam():
        return popart.Adam({}, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(0.5)])

    first, batches = normal(2, 3), normal(2, 2, 4, 3)
    builder, _, loss = squares(first, VariableSettings(PAIRS, VariableRetrievalMode.AllReplicas))
    model, path = builder, tmp_path / "model.onnx"
    for batch in batches:
        session = prepared(model, [loss], loss, adam(), replicas=4, accumulation=2)
        step(session, {"x": batch})
        session.modelToHost(model := str(path))
    shapes = {x.name: list(x.dims) for x in onnx.load(path).graph.initializer}
    assert (shapes["w"], shapes[ACCL1 + "w"]) == ([2, 3], [2, 3])
    for group in range(2):
        members = slice(2 * group, 2 * group + 2)
        alone = prepared(
            squares(first[group])[0], [loss], loss, adam(), 2, replicas=2, accumulation=2
        )
        step(alone, {"x": batches[:, :, members].copy()})
        for name in ("w", ACCL1 + "w"):
            assert_close(read(session, name, 4, 3)[members], [on_device(alone, name)] * 2)


def test_clipping_measures_what_each_replica_holds():
    builder, y, _ = squares(np.zeros((2, 3), "f"), UNGROUPED)
    bias = builder.addInitializedInputTensor(np.zeros(3, "f"))
    loss = total(builder, builder.aiOnnx.add([y, bias]))
    optimizer = popart.ConstSGD(1, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1)])
    anchors = run(builder, {"x": VALUES[:2]}, ["w", bias], loss, optimizer, replicas=2)
    norms = np.sqrt((VALUES[:2] ** 2).sum(1, keepdims=True) + 3 * 2**2)
    assert_close(anchors["w"], -VALUES[:2] / norms)
    assert_close(anchors[bias], -2 / norms * np.ones(3))


@pytest.mark.parametrize("mode", ["OnePerGroup", "AllReplicas"])
def test_writing_and_resetting(mode):
    settings = VariableSettings(PAIRS, VariableRetrievalMode[mode])
    builder, y, _ = squares(normal(2, 3), settings)
    session = prepared(builder, [y], replicas=4, constantWeights=False)

    def on_replicas():
        session.weightsFromHost()
        return step(session, {"x": np.ones((4, 3), "f")})[y]

    session.writeWeights(popart.PyWeightsIO({"w": VALUES[:2]}))
    assert_close(on_replicas(), VALUES[[0, 0, 1, 1]])
    session.resetHostWeights(squares(VALUES[2:], settings)[0].getModelProto())
    assert_close(on_replicas(), VALUES[[2, 2, 3, 3]])
    if mode == "AllReplicas":
        session.writeWeights(popart.PyWeightsIO({"w": VALUES}))
        assert_close(on_replicas(), VALUES)
    else:
        with pytest.raises(popart.popart_runtime_error, match="bytes"):
            session.writeWeights(popart.PyWeightsIO({"w": VALUES}))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("OnePerGroup", VALUES[0]), ("AllReduceReplicas", VALUES.mean(0)), ("AllReplicas", VALUES)],
)
def test_retrieving_what_the_replicas_wrote(mode, expected):
    settings = VariableSettings(VariableRetrievalMode[mode])
    builder, y, _ = squares(normal(3), settings)
    builder.aiGraphcore.copyvarupdate(["w", "x"])
    step(session := prepared(builder, [y], replicas=4), {"x": VALUES})
    assert_close(read(session, "w", *settings.shapeOnHost([3], 4)), expected)


def test_constant_weights_differ_by_group():
    first = normal(2, 3)
    builder, y, _ = squares(first, VariableSettings(PAIRS, VariableRetrievalMode.AllReplicas))
    session = prepared(builder, [y], replicas=4)
    assert_close(step(session, {"x": VALUES})[y], first[[0, 0, 1, 1]] * VALUES)
    assert_close(read(session, "w", 4, 3), first[[0, 0, 1, 1]])


def test_one_group_has_no_axis():
    builder, y, _ = squares(VALUES[0], VariableSettings(PAIRS))
    assert_close(run(builder, {"x": VALUES[:2]}, [y], replicas=2)[y], VALUES[0] * VALUES[:2])
    for replicas, cause in [(4, "first axis of 2"), (3, "groups of 2")]:
        with pytest.raises(popart.popart_exception, match=cause):
            constructed(builder, [y], replicas=replicas)


def test_what_the_settings_tell():
    domain = CommGroup(CommGroupType.Orthogonal, 2)
    settings = VariableSettings(domain)
    assert settings.getSharedVariableDomain() == domain
    assert settings.getRetrievalMode() is VariableRetrievalMode.OnePerGroup
    assert settings.groups(6) == [[0, 3], [1, 4], [2, 5]]
    assert (settings.getGroupCount(6), settings.getRealGroupSize(6)) == (3, 2)
    assert settings.numReplicasReturningVariable(6) == 3
    assert settings.shapeOnReplica([3, 5], 6, "w") == [5]
