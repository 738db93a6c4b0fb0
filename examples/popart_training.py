"""A PopART program: train a small convolutional network, save it, and serve the saved file.

The images are noise with one bright row or column, and the task is to tell which.
"""

import numpy as np

import popart

SIDE, CLASSES = 6, 12
MICRO_BATCH, ACCUMULATION, BATCHES_PER_STEP = 8, 2, 10
CHECKPOINT = "stripes.onnx"


def examples(random, *shape):
    labels = random.integers(CLASSES, size=shape, dtype=np.int32)
    rows, columns = np.indices((1, SIDE, SIDE))[1:]
    chosen = labels[..., None, None, None]
    stripes = (rows == chosen) | (columns + SIDE == chosen)
    return (stripes + random.normal(0, 0.3, stripes.shape)).astype(np.float32), labels


def build(random):
    builder = popart.Builder()
    op = builder.aiOnnx

    def weight(name, *shape):
        values = random.normal(0, 0.1, shape).astype(np.float32)
        return builder.addInitializedInputTensor(values, name)

    images = builder.addInputTensor(popart.TensorInfo("FLOAT", [MICRO_BATCH, 1, SIDE, SIDE]))
    labels = builder.addInputTensor(popart.TensorInfo("INT32", [MICRO_BATCH]))
    with builder.virtualGraph(0), builder.nameScope("features"):
        x = op.conv([images, weight("filters", 8, 1, 3, 3), weight("bias", 8)], pads=[1, 1, 1, 1])
        x = op.flatten([builder.aiGraphcore.gelu([x])])
    with builder.virtualGraph(1), builder.nameScope("classifier"):
        (x,) = op.dropout([x], 1, 0.1)
        logits = op.gemm([x, weight("matrix", 8 * SIDE * SIDE, CLASSES), weight("bias", CLASSES)])
        probabilities = op.softmax([logits])
        loss = builder.aiGraphcore.nllloss([probabilities, labels], popart.ReductionType.Mean)
    builder.addOutputTensor(probabilities)
    return builder.getModelProto(), images, labels, probabilities, loss


def adam(rate):
    return popart.Adam({"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.01, True)})


def main():
    random = np.random.default_rng(0)
    model, images, labels, probabilities, loss = build(random)
    options = popart.SessionOptions()
    options.virtualGraphMode = popart.VirtualGraphMode.Manual
    options.enableGradientAccumulation = True
    options.accumulationFactor = ACCUMULATION
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean

    with popart.DeviceManager().acquireAvailableDevice(2) as device:
        session = popart.TrainingSession(
            fnModel=model,
            dataFlow=popart.DataFlow(BATCHES_PER_STEP, {loss: popart.AnchorReturnType("All")}),
            loss=loss,
            optimizer=adam(0.01),
            deviceInfo=device,
            userOptions=options,
        )
        anchors = session.initAnchorArrays()
        session.prepareDevice()
        session.setRandomSeed(0)
        session.weightsFromHost()
        for step in range(8):
            session.updateOptimizerFromHost(adam(0.01 * 0.8**step))
            data = examples(random, BATCHES_PER_STEP, ACCUMULATION, MICRO_BATCH)
            session.run(popart.PyStepIO(dict(zip((images, labels), data)), anchors))
            print(f"step {step}: loss {anchors[loss].mean():.3f}")
        session.modelToHost(CHECKPOINT)

    with popart.DeviceManager().createCpuDevice() as device:
        session = popart.InferenceSession(CHECKPOINT, popart.DataFlow(50, [probabilities]), device)
        anchors = session.initAnchorArrays()
        session.prepareDevice()
        unseen, answers = examples(random, 50, MICRO_BATCH)
        session.run(popart.PyStepIO({images: unseen}, anchors))
    accuracy = np.mean(anchors[probabilities].argmax(-1) == answers)
    print(f"accuracy on new images: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
