"""Train a small convolutional network on handwritten digits, save it, and load it again.

The 1,797 images of 8 x 8 pixels come with scikit-learn, from the extra `demo`. They are saved
beside the model, as an `.npz` file that `benday train` can read.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import benday

HELD_OUT = 360


def untrained_network(random):
    """An ordinary inference model, as any exporter might write it."""
    builder = benday.Builder(opset=21)
    op, x = builder.op, builder.input("images", "float32", ["batch", 1, 8, 8])

    def weights(name, *shape):
        values = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        bias = np.zeros(shape[0], np.float32)
        return builder.weight(f"{name}.weight", values), builder.weight(f"{name}.bias", bias)

    for name, before, after in [("first", 1, 16), ("second", 16, 32)]:
        x = op.Relu(op.Conv(x, *weights(name, after, before, 3, 3), pads=[1, 1, 1, 1]))
        x = op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    builder.output(op.Gemm(op.Flatten(x), *weights("head", 10, 32 * 2 * 2), transB=1), "logits")
    return builder.model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/digits.onnx"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)

    random, digits = np.random.default_rng(arguments.seed), load_digits()
    order = random.permutation(len(digits.target))
    images, labels = digits.images[order, None].astype(np.float32) / 16, digits.target[order]
    np.savez(arguments.output.with_suffix(".npz"), images=images, labels=labels)

    trainer = benday.TrainingSession(
        untrained_network(random),
        loss=benday.CrossEntropy("logits", "labels", label_smoothing=0.1),
        optimizer=benday.AdamW(lr=5e-3),
        seed=arguments.seed,
    )
    trainer.fit({"images": images[HELD_OUT:], "labels": labels[HELD_OUT:]}, epochs=15)
    trainer.save(arguments.output)

    session = benday.InferenceSession(arguments.output)
    (logits,) = session.run(None, {"images": images[:HELD_OUT]})
    accuracy = np.mean(logits.argmax(1) == labels[:HELD_OUT])
    print(f"Saved {arguments.output}. Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
