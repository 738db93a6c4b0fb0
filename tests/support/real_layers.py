"""Layers of real networks at their real sizes, for tests that only compile."""

import numpy as np

import benday
from benday import ops
from benday.ops.attention import attend_in_blocks, attend_in_place
from benday.ops.integers import byte_conv, byte_matmul
from benday.ops.quantized import Factor, WeightFormat, small_constant

LAYERS = {}
_HALF, _BYTE = np.dtype(np.float16), np.dtype(np.uint8)


class Network:
    def __init__(self):
        self.ir, self.random = benday.Ir(), np.random.default_rng(0)

    def size(self, example):
        return self.ir.symbols.new("n", example)

    def input(self, *shape, dtype="float32"):
        return self.ir.main.input(f"x{len(self.ir.main.inputs)}", dtype, shape)

    def weight(self, *shape, dtype="float32"):
        numbers = self.random.standard_normal(shape, np.float32)
        return self.ir.main.constant(numbers.astype(dtype))

    def small(self, format, columns, depth):
        fields = [self.ir.main.constant(np.ones((columns, depth), _BYTE))]
        fields += [self.weight(columns, depth // x.block, dtype=x.dtype) for x in format.factors]
        return small_constant(self.ir.main, format, (columns, depth), fields)


def layer(function):
    LAYERS[function.__name__] = function
    return function


def built(function, *arguments):
    network = Network()
    network.ir.main.outputs = function(network, *arguments)
    return network.ir


def encoder_layer(n, x, mask, heads):
    batch, length, width = x.shape

    def dense(x, outputs):
        return x @ n.weight(x.shape[-1], outputs) + n.weight(outputs)

    def split(x):
        return ops.transpose(ops.reshape(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])

    query, key, value = (split(dense(x, width)) for _ in range(3))
    mixed = ops.softmax(query @ ops.transpose(key, [0, 1, 3, 2]) * 0.125 + mask) @ value
    x = x + dense(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), x.shape), width)
    hidden = dense(ops.standardize(x, [2], 1e-5)[0], 4 * width)
    return x + dense(hidden * 0.5 * (1 + ops.erf(hidden * 0.70710678)), width)


@layer
def bert(n):
    """With open sizes, and so with every form of each product."""
    batch, length = n.size(32), n.size(128)
    return [encoder_layer(n, n.input(batch, length, 768), n.input(batch, 1, 1, length), 12)]


@layer
def dense_gradients(n):
    x, weights = n.input(32, 128, 768), n.input(768, 3072)
    return benday.grad(ops.tanh(x @ weights), [x, weights])


def _conv(n, x, outputs, size, stride=1, groups=1, filters=None):
    filters = filters or n.weight(outputs, x.shape[1] // groups, size, size)
    return ops.conv(x, filters, strides=[stride] * 2, pads=[(size // 2,) * 2] * 2, groups=groups)


@layer
def resnet(n):
    def layer(x, outputs, *geometry):
        return ops.relu(ops.add_bias(_conv(n, x, outputs, *geometry), n.weight(outputs)))

    first = layer(n.input(32, 3, 224, 224), 64, 7, 2)
    inner = layer(layer(n.input(n.size(32), 512, 28, 28), 256, 1), 256, 3, 2)
    last = layer(n.input(1, 512, 7, 7), 512, 3)
    return [first, ops.relu(_conv(n, inner, 1024, 1) + _conv(n, inner, 1024, 1, groups=4)), last]


@layer
def convolution_gradients(n):
    results = []
    for channels, side, size, stride, groups in (
        (256, 14, 3, 1, 1),
        (128, 56, 3, 2, 1),
        (96, 56, 7, 1, 96),
    ):
        x, filters = (
            n.input(32, channels, side, side),
            n.input(channels, channels // groups, size, size),
        )
        results += benday.grad(
            ops.tanh(_conv(n, x, channels, size, stride, groups, filters)), [x, filters]
        )
    return results


@layer
def bytes_(n):
    image, given = n.input(32, 128, 28, 28, dtype="uint8"), {"strides": (1, 1), "dilations": (1, 1)}
    filters = n.weight(128, 128, 3, 3, dtype="int8")
    return [
        byte_matmul(n.input(n.size(128), 768, dtype="uint8"), n.weight(768, 3072, dtype="int8")),
        byte_conv(image, filters, pads=((1, 1),) * 2, groups=1, padding=3, **given),
    ]


@layer
def doubles(n):
    return [n.input(n.size(512), 512, dtype="float64") @ n.input(512, 512, dtype="float64")]


@layer
def int4_decoder(n):
    """Its products, a gradient through one, and attention over a cache."""
    tokens, keys = n.size(1), n.size(300)
    weights = n.small(WeightFormat(4, (Factor(_HALF, 32),), Factor(_BYTE, 32)), 4864, 896)
    hidden = n.input(1, tokens, 896) @ ops.transpose(weights)
    key, value = (n.input(1, 8, keys, 128, dtype="float16") for _ in range(2))
    first, stop = (n.input(1, tokens, dtype="int64") for _ in range(2))
    return [
        hidden * ops.sigmoid(hidden),
        n.input(8, 512, 4864) @ weights,
        attend_in_place(n.input(1, 32, tokens, 128), key, value, first, stop, scale=0.1),
    ]


@layer
def other_formats(n):
    """Two planes with scales and offsets in two steps, a codebook, bytes, and halves."""
    nested = Factor(_HALF, 256), Factor(_BYTE, 32)
    formats = [
        WeightFormat(5, nested, 0, nested),
        WeightFormat(4, (Factor(_HALF, 64),), codebook=tuple(np.linspace(-1, 2, 16) ** 3)),
        WeightFormat(8, (Factor(_HALF, 32),), 128),
    ]
    x, halves = n.input(n.size(1), 2048), ops.cast(n.weight(2048, 2048, dtype="float16"), "float32")
    return [x @ halves, *(x @ ops.transpose(n.small(each, 2048, 2048)) for each in formats)]


def _trained_attention(n, size):
    length = n.size(2048)
    query, key, value = (n.input(2, heads, length, size) for heads in (8, 2, 2))
    first, stop = (n.input(2, length, dtype="int64") for _ in range(2))
    result = attend_in_blocks(
        query, key, value, first, stop, scale=0.1, bias=n.input(length, length)
    )
    return benday.grad(ops.tanh(result), [query, key, value])


for _size in 64, 128, 256:
    LAYERS[f"attention_of_{_size}"] = lambda n, size=_size: _trained_attention(n, size)


@layer
def heavy_epilogues(n):
    """Adam's update after a weight's gradient, and GELU's slope after that of an activation."""
    x, seed = n.input(4096, 768), n.input(4096, 3072)
    weights, mean, square = (n.input(768, 3072) for _ in range(3))
    gradient = ops.transpose(x) @ seed
    mean, square = mean * 0.9 + gradient * 0.1, square * 0.99 + gradient * gradient * 0.01
    before, gate = n.input(4096, 3072), n.input(4096, 3072)
    slope = 0.5 * (1 + ops.erf(before * 0.7)) + before * ops.exp(before * before * -0.5) * 0.4
    back = x @ weights
    hidden = x @ n.input(768, 3072) + gate
    return [
        hidden,
        hidden * (1 + ops.erf(hidden)),
        (x @ n.input(768, 3072)) * slope * seed,
        mean,
        square,
        weights - mean / (ops.sqrt(square) + 1e-8),
        back * slope * gate,
        back * before,
    ]
