"""What every PopART program does between building a model and reading its anchors."""

import json

import numpy as np

import popart

GRADIENT = popart.reservedGradientPrefix()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def builder_of(opset):
    return popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})


def inputs_like(builder, *arrays):
    return {builder.addInputTensor(popart.TensorInfo(array)): array for array in arrays}


def total(builder, name):
    return builder.aiGraphcore.identityloss([name], popart.ReductionType.Sum)


def options_with(accumulation=1, replicas=1, **others):
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = accumulation > 1, accumulation
    options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
    for name, value in others.items():
        setattr(options, name, value)
    return options


def only_patterns(*names):
    return popart.Patterns(list(names)).enableRuntimeAsserts(False)


def constructed(model, anchors, loss=None, optimizer=None, batches=1, patterns=None, **options):
    """A training session if there is a `loss`. `model` may be a builder."""
    given = {
        "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
        "dataFlow": popart.DataFlow(batches, anchors),
        "deviceInfo": popart.DeviceManager().createCpuDevice(),
        "patterns": patterns,
        "userOptions": options_with(**options),
    }
    if loss is None:
        return popart.InferenceSession(**given)
    return popart.TrainingSession(loss=loss, optimizer=optimizer or popart.ConstSGD(0.1), **given)


def prepared(*arguments, **keywords):
    session = constructed(*arguments, **keywords)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, feeds):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feeds, anchors))
    return anchors


def run(model, feeds, *arguments, **keywords):
    return step(prepared(model, *arguments, **keywords), feeds)


def on_host(session, name):
    info = session.getInfo(name)
    array = np.empty(info.shape(), info.data_type_lcase())
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def on_device(session, name):
    session.weightsToHost()
    return on_host(session, name)


def graphs_of(session):
    return json.loads(session._serializeIr(popart.IrSerializationFormat.JSON))


def op_types(session, graph="maingraph"):
    return [op["type"] for op in graphs_of(session)[graph]]


def slopes(function, arrays, position):
    """Central differences, in float64, of the scalar `function(*arrays)` for one array."""
    arrays = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    result = np.zeros(arrays[position].shape)
    for index in np.ndindex(result.shape):
        for sign in (1, -1):
            moved = [x.copy() for x in arrays]
            moved[position][index] += sign * 1e-6
            result[index] += sign * function(*moved) / 2e-6
    return result


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol, atol)
