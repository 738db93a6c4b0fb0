"""Writes Keras' recurrent layers through tf2onnx, with feeds and Keras' own results and gradients.

    python tests/exporters/keras_cases.py FOLDER

Each case is a folder that holds `model.onnx` and, for each size, an archive with the input `x`,
the `target` of a mean squared error, the result `y`, and the flat `weights` and their `gradients`.
No two weights are equal, so each can be found by its value however the converter arranges them.
"""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras

ROWS, IMAGES, TOKENS = (3,), (4, 4, 2), ()
WORDS = 9

LAYERS = {
    "gru": (ROWS, lambda k: [k.GRU(4, return_sequences=True)]),
    "gru-last": (ROWS, lambda k: [k.GRU(4, reset_after=False)]),
    "gru-both-ways": (ROWS, lambda k: [k.Bidirectional(k.GRU(4, return_sequences=True))]),
    "simple": (ROWS, lambda k: [k.SimpleRNN(4, return_sequences=True), k.SimpleRNN(3)]),
    "simple-backwards": (ROWS, lambda k: [k.SimpleRNN(4, go_backwards=True)]),
    "conv-lstm": (IMAGES, lambda k: [k.ConvLSTM2D(2, 3, padding="same", return_sequences=True)]),
    "conv-lstm-last": (IMAGES, lambda k: [k.ConvLSTM2D(2, 3, go_backwards=True)]),
    "masked-lstm": (
        TOKENS,
        lambda k: [k.Embedding(WORDS, 3, mask_zero=True), k.LSTM(4, return_sequences=True)],
    ),
    "masked-lstm-both-ways": (ROWS, lambda k: [k.Masking(), k.Bidirectional(k.LSTM(4))]),
}
SIZES = {"fixed": [(2, 5)], "open": [(2, 5), (3, 7), (1, 1)]}


def padded(random, batch, length, step):
    """Each row but the first ends in the zeros that a mask leaves out."""
    shape = (batch, length, *step)
    x = random.standard_normal(shape, np.float32) if step else random.integers(1, WORDS, shape)
    for row in range(1, batch):
        x[row, length - row :] = 0
    return x if step else x.astype(np.int32)


def write(folder, library, step, layers, sizes):
    random = np.random.default_rng(0)
    batch, length = sizes[0] if len(sizes) == 1 else (None, None)
    dtype = "float32" if step else "int32"
    x = y = library.Input((length, *step), batch, dtype=dtype)
    for layer in [*layers(library.layers), library.layers.Dense(2)]:
        y = layer(y)
    model = library.Model(x, y)
    shapes = [tuple(weight.shape) for weight in model.weights]
    counts = [np.prod(shape) for shape in shapes]
    weights = random.permutation(np.linspace(-0.5, 0.6, sum(counts), dtype=np.float32))
    model.set_weights(list(map(np.reshape, np.split(weights, np.cumsum(counts)), shapes)))
    signature = [tf.TensorSpec((batch, length, *step), dtype, "x")]
    if library is keras:
        function = tf.function(lambda x: model(x))
        proto, _ = tf2onnx.convert.from_function(function, signature)
    else:
        proto, _ = tf2onnx.convert.from_keras(model, signature)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for size in sizes:
        x = padded(random, *size, step)
        with tf.GradientTape() as tape:
            y = model(x)
            target = random.standard_normal(y.shape, np.float32)
            loss = tf.reduce_mean((y - target) ** 2)
        found = tape.gradient(loss, model.weights)
        gradients = np.concatenate([np.ravel(tf.convert_to_tensor(each)) for each in found])
        name = folder / "{}x{}.npz".format(*size)
        np.savez(name, x=x, target=target, y=y, weights=weights, gradients=gradients)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())


if __name__ == "__main__":
    for version, library in (("keras3", keras), ("keras2", tf_keras)):
        for name, (step, layers) in LAYERS.items():
            for kind, sizes in SIZES.items():
                write(Path(sys.argv[1], f"{name}-{kind}-{version}"), library, step, layers, sizes)
