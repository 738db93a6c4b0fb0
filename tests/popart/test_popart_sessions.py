"""Sessions, their two copies of the weights, devices, patterns and options."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from popart_runs import (
    GRADIENT,
    assert_close,
    constructed,
    normal,
    on_device,
    on_host,
    only_patterns,
    prepared,
    step,
)

import benday
import popart
from popart import PatternsLevel, popart_exception, popart_runtime_error

WEIGHT, FEEDS = normal(3), {"x": normal(3, seed=1)}


def model(weight=WEIGHT):
    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [3], "x")
    y = builder.aiOnnx.mul(["x", builder.addInitializedInputTensor(weight, "w")])
    return builder, y, builder.aiOnnx.reducesumsquare([y], keepdims=0)


def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "popart_training.py"))
    assert script["main"]() > 0.95


def test_the_order_of_calls():
    builder, y, loss = model()
    session = constructed(builder, [y], loss)
    assert session.initAnchorArrays()[y].shape == (3,)
    assert session.getInfo(y) == popart.TensorInfo("FLOAT", [3])
    assert session.dataFlow.anchors() == [y]
    for early in (session.weightsFromHost, session.weightsToHost, session.getRandomSeed):
        with pytest.raises(popart_runtime_error, match="prepareDevice"):
            early()
    session.prepareDevice()
    for _ in range(2):
        with pytest.raises(popart_runtime_error, match="weightsFromHost"):
            step(session, FEEDS)
        session.weightsFromHost()
        assert_close(step(session, FEEDS)[y], WEIGHT * FEEDS["x"])
        session.resetHostWeights(builder.getModelProto())


def test_the_host_and_the_device_have_their_own_weights():
    builder, y, loss = model()
    session = prepared(builder, [y], loss)
    step(session, FEEDS)
    trained = WEIGHT * (1 - 0.2 * FEEDS["x"] ** 2)
    assert_close(on_host(session, "w"), WEIGHT)
    assert_close(on_device(session, "w"), trained)
    session.writeWeights(popart.PyWeightsIO({"w": np.ones(3, np.float32)}))
    assert_close(step(session, FEEDS)[y], trained * FEEDS["x"])
    session.weightsFromHost()
    assert_close(step(session, FEEDS)[y], FEEDS["x"])
    with pytest.raises(popart_runtime_error, match="bytes"):
        session.readWeights(popart.PyWeightsIO({"w": np.zeros(3)}))


def test_inference_takes_new_weights_only_if_they_are_not_constant():
    (builder, y, _), (other, _, _) = model(), model(-WEIGHT)
    other.addInitializedInputTensor(WEIGHT, "extra")
    frozen, session = prepared(builder, [y]), prepared(builder, [y], constantWeights=False)
    for change in (
        lambda: frozen.writeWeights(popart.PyWeightsIO({"w": WEIGHT})),
        lambda: frozen.resetHostWeights(builder.getModelProto()),
        lambda: session.resetHostWeights(other.getModelProto()),
    ):
        with pytest.raises(popart_runtime_error):
            change()
    session.resetHostWeights(other.getModelProto(), True)
    session.weightsFromHost()
    assert_close(step(session, FEEDS)[y], -WEIGHT * FEEDS["x"])


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        (popart.Adam({}), ["Accl1___w", "Accl2___w", "Accum___w", "Step___w"]),
        (popart.SGD({"defaultMomentum": (0.9, True)}), ["Accl___w"]),
    ],
)
def test_a_saved_model_resumes(optimizer, state, tmp_path):
    (builder, y, loss), path = model(), str(tmp_path / "saved.onnx")
    factors, feeds = {"accumulation": 2, "replicas": 2}, {"x": normal(2, 2, 3)}
    first = prepared(builder, [y], loss, optimizer, **factors)
    step(first, feeds)
    first.modelToHost(path)
    saved = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    assert sorted(saved) == [*state, "w"]
    assert (on_host(first, "w") == saved["w"]).all() and (saved["w"] != WEIGHT).all()
    second = prepared(path, [y], loss, optimizer, **factors)
    for session in (first, second):
        step(session, feeds)
    np.testing.assert_array_equal(on_device(first, "w"), on_device(second, "w"))
    assert_close(step(prepared(path, [y]), FEEDS)[y], saved["w"] * FEEDS["x"])


def test_only_initializers_that_get_a_gradient_are_trained():
    builder = popart.Builder()
    used, detached, idle = (builder.addInitializedInputTensor(WEIGHT) for _ in range(3))
    constant = builder.aiOnnx.constant(WEIGHT)
    total = builder.aiOnnx.sum([used, builder.aiGraphcore.detach([detached]), constant])
    loss = builder.aiGraphcore.identityloss([total], popart.ReductionType.Sum)
    session = prepared(builder, [constant], loss, popart.ConstSGD(0.1, weight_decay=1))
    assert_close(step(session, {})[constant], WEIGHT)
    weights = [on_device(session, name) for name in (used, detached, idle)]
    assert_close(np.stack(weights), [0.9 * WEIGHT - 0.1, WEIGHT, WEIGHT])


def test_seeds():
    builder = popart.Builder()
    drawn = builder.aiOnnx.randomnormal([8])
    session = prepared(builder, [drawn], batches=2, replicas=2)
    session.setRandomSeed(2**63 + 5)
    assert session.getRandomSeed() == 2**63 + 5
    first, state = step(session, {})[drawn], session.getRNGState()
    second = step(session, {})[drawn]
    assert len({*first.flat, *second.flat}) == 64
    session.setRNGState(state)
    np.testing.assert_array_equal(step(session, {})[drawn], second)
    session.setRandomSeed(2**63 + 5)
    np.testing.assert_array_equal(step(session, {})[drawn], first)
    builder, y, _ = model()
    plain = prepared(builder, [y])
    plain.setRandomSeed(7)
    assert plain.getRandomSeed() == 0


def test_what_the_constructor_refuses():
    builder, y, loss = model()
    with_integers, _, _ = model()
    with_integers.aiOnnx.gather(["w", with_integers.addInitializedInputTensor(np.int32([0]))])
    flow = popart.DataFlow(1, [y])
    for make, cause in [
        (lambda: constructed(builder, ["absent"]), "absent"),
        (lambda: constructed(builder, [GRADIENT + "x"]), "only in training"),
        (lambda: constructed(builder, [y], "absent"), "loss"),
        (lambda: constructed(builder, [y], y), "one number"),
        (lambda: constructed(with_integers, [y], loss), "int32"),
        (lambda: constructed(builder, [y], accumulation=2), "TrainingSession"),
        (lambda: constructed(builder, [y], loss, accumulationFactor=2), "enableGradientAcc"),
        (lambda: constructed(builder, [y], replicatedGraphCount=2), "enableReplicatedGraphs"),
        (lambda: constructed(builder, [y], aliasZeroCopy=True), "explicitRecomputation"),
        (lambda: constructed(builder, [y], patterns=popart.Patterns(["InPlace"])), "mandatory"),
        (lambda: popart.InferenceSession(builder.getModelProto(), flow, None), "device"),
    ]:
        with pytest.raises(popart_exception, match=cause):
            make()


def test_input_shape_info_supplies_a_missing_shape():
    builder, y, _ = model()
    proto = onnx.load_from_string(builder.getModelProto())
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    given = (
        proto.SerializeToString(),
        popart.DataFlow(1, [y]),
        popart.DeviceManager().createCpuDevice(),
    )
    with pytest.raises(popart_exception, match="InputShapeInfo"):
        popart.InferenceSession(*given)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [2, 3]))
    assert popart.InferenceSession(*given, shapes).getInfo(y).shape() == [2, 3]


def test_a_session_from_an_ir():
    ir = benday.Ir()
    ir.main.outputs = [
        (ir.main.input("x", "float32", [3]) * ir.main.variable("w", WEIGHT)).named("y")
    ]
    session = popart.InferenceSession.fromIr(ir, popart.DeviceManager().createCpuDevice())
    session.prepareDevice()
    assert_close(step(session, FEEDS)["y"], WEIGHT * FEEDS["x"])


def test_reports_of_an_ipu_are_refused():
    builder, y, _ = model()
    session = prepared(builder, [y])
    assert "Mul" in session.getSummaryReport()
    for ask in (session.getReport, session.getCycleCount, lambda: session.compileAndExport("x")):
        with pytest.raises(popart_exception, match="IPU"):
            ask()


def test_devices():
    manager, (builder, y, _) = popart.DeviceManager(), model()
    given = builder.getModelProto(), popart.DataFlow(1, [y])
    devices = {
        "IpuModel": manager.createIpuModelDevice({"numIPUs": "2", "compileIPUCode": False}),
        "Sim": manager.createSimDevice({"numIPUs": 2}),
        "Ipu": manager.acquireAvailableDevice(
            2, connectionType=popart.DeviceConnectionType.OnDemand
        ),
    }
    for kind, device in devices.items():
        with device as entered:
            session = popart.InferenceSession(*given, entered)
            session.prepareDevice()
            assert_close(step(session, FEEDS)[y], WEIGHT * FEEDS["x"])
            assert (device.type.name, device.numIpus, device.isAttached) == (kind, 2, True)
        assert not device.isAttached
    offline = popart.InferenceSession(*given, manager.createOfflineIPUDevice({}))
    offline.prepareDevice()
    with pytest.raises(popart_runtime_error, match="offline"):
        step(offline, FEEDS)
    assert manager.acquireDeviceById(manager.enumerateDevices()[0].id).attach()
    assert manager.tryAcquireDeviceById(99) is None
    with pytest.raises(popart_exception):
        manager.acquireDeviceById(99)


def test_patterns():
    names = ["MatMulOp", "InPlace", "SplitGather", "UpdateInplacePrioritiesForIpu"]
    for count, level in enumerate(PatternsLevel):
        enabled = [popart.Patterns(level).isPatternEnabled(name) for name in names]
        assert enabled == [position < count for position in range(4)]
    patterns = only_patterns("SoftmaxGradDirect").enablePattern("MatMulOp", False)
    patterns.InPlace = True
    assert patterns.SoftMaxGradDirect and patterns.InPlace and not patterns.PostNRepl
    for mistake in (
        lambda: popart.Patterns(["Absent"]),
        lambda: popart.Patterns().enablePattern("MatMulOp", False),
    ):
        with pytest.raises(popart_exception):
            mistake()


def test_options():
    options = popart.SessionOptions()
    options.engineOptions["debug.instrument"] = "true"
    options.weightTensorLocationSettings.location.storage = popart.TensorStorage.OffChip
    options.enableExplicitIR(True)
    assert options.explicitRecomputation and options.useHostCopyOps
    assert popart.SessionOptions().engineOptions == {}
    for owner in (options, options.batchSerializationSettings):
        with pytest.raises(AttributeError):
            owner.absent = 1


def test_the_logger(caplog):
    logger = popart.getLogger("mine")
    logger.setLevel("INFO")
    logger.debug("hidden")
    logger.info("100% shown")
    assert caplog.messages == ["100% shown"]
    with pytest.raises(popart_exception):
        logger.setLevel("LOUD")


@pytest.mark.parametrize(
    "add",
    [
        lambda builder, x: builder.aiOnnx.add([x, builder.aiOnnx.constant(normal(2))]),
        lambda builder, x: builder.customOp("Unheard", 1, "com.example", [x], {}),
    ],
)
def test_the_constructor_checks_nodes_that_no_anchor_needs(add):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3])
    add(builder, x)
    with pytest.raises(popart_exception):
        constructed(builder, [x])


def test_a_node_that_no_anchor_needs_has_a_shape_but_does_not_run():
    builder = popart.Builder()
    x, label = builder.addInputTensor("FLOAT", [3], "x"), builder.addInputTensor("INT32", [])
    unused, wanted = builder.aiGraphcore.nllloss([x, label]), builder.aiOnnx.neg([x])
    builder.aiOnnx.randomnormal([2])
    session = prepared(builder, [wanted])
    assert session.getRandomSeed() == 0
    assert session.getInfo(unused) == popart.TensorInfo("FLOAT", [])
    assert not session.hasInfo(GRADIENT + x)
    assert_close(step(session, FEEDS | {label: np.int32(9)})[wanted], -FEEDS["x"])


def test_an_option_must_be_a_member_of_its_enumeration():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3])
    with pytest.raises(popart_exception, match="must be a ReductionType"):
        constructed(builder, [x], accumulationAndReplicationReductionType="Mean")
