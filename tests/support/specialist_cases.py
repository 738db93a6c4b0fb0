"""Single nodes of the quantization, attention, signal, sampling and com.microsoft operators."""

import dataclasses
import itertools

import numpy as np
from onnx import helper

from single_nodes import Case, Fed, between, floats, ints, whole

RANDOM = np.random.default_rng(0)


@dataclasses.dataclass
class Microsoft(Case):
    unnamed: tuple = ()
    """Outputs that ONNX Runtime lists but does not compute."""

    def model(self, real="float32"):
        model = super().model(real)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        model.graph.node[0].domain = "com.microsoft"
        for position in sorted(self.unnamed, reverse=True):
            model.graph.node[0].output[position] = ""
            del model.graph.output[position]
        return model


def microsoft(operator, *inputs, outputs=1, unnamed=(), **attributes):
    return Microsoft(operator, 17, list(inputs), attributes, outputs, unnamed)


def standard(operator, opset, *inputs, outputs=1, **attributes):
    return Case(operator, opset, list(inputs), attributes, outputs)


def weights(*shape):
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.01, 0.03, shape), np.float32)


def codes(dtype, *shape, limit=None):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(RANDOM.integers(*(limit or (low, high)), shape, endpoint=True), dtype)


def fed_bytes(*shape):
    return whole(0, 256, *shape, dtype="uint8")


def padding_mask(*shape):
    def draw(random, sizes):
        return (random.random(sizes) < 0.7) | (np.arange(sizes[-1]) == 0)

    return Fed(shape, draw, "int32")


def regions(count):
    def draw(random, _):
        corners = random.uniform(-2, 9, (count, 2))
        return np.hstack([corners, corners + random.uniform(0, 12, (count, 2))])

    return Fed((count, 4), draw)


# On x86, ONNX Runtime's sums of uint8 by int8 saturate unless the weights have a bit to spare.
SPARE = (-64, 64)
BYTE = np.array(131, np.uint8)
CONVOLUTIONS = [
    {"pads": [1, 0, 2, 1], "strides": [2, 1]},
    {"group": 2, "auto_pad": "SAME_UPPER"},
    {"group": 4, "dilations": [1, 2]},
]

QUANTIZED = [
    standard("QuantizeLinear", 21, ("N", 3, "W"), scales(3), codes("int8", 3)),
    standard("QuantizeLinear", 21, ("N", 10), scales(), codes("uint16")),
    standard(
        "QuantizeLinear", 21, (3, 10), scales(3, 3), codes("uint8", 3, 3), axis=-1, block_size=4
    ),
    standard("DequantizeLinear", 21, fed_bytes("N", 3, "W"), scales(3), codes("uint8", 3)),
    standard("DequantizeLinear", 21, fed_bytes(10, 3), scales(4, 3), axis=0, block_size=3),
    standard("DynamicQuantizeLinear", 11, ("N", "H", "W"), outputs=3),
    standard("DynamicQuantizeLinear", 11, between(0, 0, "N", "W"), outputs=3),
    standard(
        "MatMulInteger",
        10,
        fed_bytes("N", "H", 37),
        codes("uint8", 37, 19),
        BYTE,
        codes("uint8", 19),
    ),
    standard("MatMulInteger", 10, fed_bytes("N", "H", "W"), fed_bytes("N", "W", 5), BYTE, BYTE),
    standard(
        "QLinearMatMul",
        10,
        *(fed_bytes("H", 40), scales(), BYTE),
        *(codes("int8", 40, 7, limit=SPARE), scales(7), np.zeros(7, np.int8)),
        *(np.array(0.4, np.float32), BYTE),
    ),
    *(
        standard(
            "ConvInteger",
            10,
            *(fed_bytes("N", 4, "H", "W"), codes("uint8", 4, 4 // given.get("group", 1), 3, 2)),
            *(BYTE, BYTE),
            **given,
        )
        for given in CONVOLUTIONS
    ),
    standard(
        "QLinearConv",
        10,
        *(fed_bytes("N", 4, "H", "W"), scales(), BYTE),
        *(codes("int8", 5, 4, 3, 3, limit=SPARE), scales(5), np.zeros(5, np.int8)),
        *(np.array(0.4, np.float32), BYTE, codes("int32", 5, limit=(-9000, 9000))),
        pads=[1, 1, 1, 1],
    ),
    microsoft(
        "DynamicQuantizeMatMul",
        *(("N", "H", 33), codes("uint8", 33, 20), scales(20), codes("uint8", 20), weights(20)),
    ),
    microsoft(
        "MatMulIntegerToFloat",
        *(fed_bytes("H", 33), codes("int8", 33, 20, limit=SPARE), scales(), scales(20)),
        *(BYTE, None, weights(20)),
    ),
    *(
        microsoft(
            "MatMulNBits",
            *(
                ("N", "H", 72),
                codes("uint8", 9, 3, 4 * bits),
                scales(9, 3),
                zeros,
                None,
                weights(9),
            ),
            K=72,
            N=9,
            bits=bits,
            block_size=32,
        )
        for bits, zeros in [
            (4, None),
            (4, codes("uint8", 9, 2)),
            (4, weights(9, 3) + 8),
            (8, codes("uint8", 9, 3)),
            (2, None),
        ]
    ),
    *(
        microsoft(
            "GatherBlockQuantized",
            *(codes("uint8", 6, 24), whole(-6, 6, "N", "W"), scales(6, 3), zeros),
            block_size=16,
        )
        for zeros in (None, codes("uint8", 6, 2))
    ),
]

TOKENS, PAST = ("N", "H", 16), ("N", 2, "W", 8)
ROTATIONS = [np.cos(weights(40, 4) * 9), np.sin(weights(40, 4) * 9)]

ATTENTION = [
    standard("Attention", 23, ("N", 4, "H", 8), PAST, PAST, ("N", 1, "H", "W"), softcap=2.0),
    standard("Attention", 23, TOKENS, TOKENS, TOKENS, is_causal=1, q_num_heads=2, kv_num_heads=2),
    standard("Attention", 23, *[("N", 2, "H", 8)] * 3, None, PAST, PAST, outputs=3, is_causal=1),
    *(
        standard(
            "RotaryEmbedding",
            23,
            *(("N", "H", 24), *ROTATIONS, whole(0, 40, "N", "H")),
            num_heads=2,
            rotary_embedding_dim=8,
            interleaved=interleaved,
        )
        for interleaved in (0, 1)
    ),
    microsoft("RotaryEmbedding", TOKENS, whole(0, 9, 1), *ROTATIONS),
    microsoft("RotaryEmbedding", PAST, whole(0, 40, "N", "W"), *ROTATIONS, interleaved=1),
    *(
        microsoft("Attention", TOKENS, weights(16, 48), weights(48), mask, num_heads=2)
        for mask in (
            padding_mask("N", "H"),
            padding_mask("N", "H", "H"),
            whole(1, 6, "N", dtype="int32"),
        )
    ),
    microsoft(
        "Attention",
        *((2, "H", 16), weights(16, 48), weights(48), np.array([5, 4, 1, 2], np.int32)),
        num_heads=2,
    ),
    microsoft(
        "Attention",
        *(TOKENS, weights(16, 48), weights(48), None, (2, *PAST)),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    microsoft(
        "Attention",
        *(TOKENS, weights(16, 28), weights(28), None, None, (1, 2, "H", "H")),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 12],
        scale=0.2,
    ),
    microsoft(
        "MultiHeadAttention",
        *(TOKENS, ("N", "W", 16), ("N", "W", 6), weights(38), padding_mask("N", "W")),
        ("N", 2, "H", "W"),
        num_heads=2,
    ),
    microsoft("MultiHeadAttention", TOKENS, PAST, PAST, num_heads=2),
    microsoft(
        "MultiHeadAttention",
        *(TOKENS, TOKENS, TOKENS, None, None, None, PAST, PAST),
        outputs=3,
        num_heads=2,
        unidirectional=1,
    ),
]

FUSED = [
    microsoft("Gelu", TOKENS),
    microsoft("BiasGelu", TOKENS, weights(16)),
    microsoft("FastGelu", TOKENS, weights(16)),
    microsoft("QuickGelu", TOKENS),
    standard("SimplifiedLayerNormalization", 17, TOKENS, weights(16), outputs=2),
    microsoft(
        "SkipLayerNormalization",
        *(TOKENS, (1, "H", 16), weights(16), weights(16), weights(16)),
        outputs=4,
        unnamed=(1, 2),
    ),
    microsoft(
        "SkipSimplifiedLayerNormalization",
        *(TOKENS, TOKENS, weights(16), weights(16)),
        outputs=4,
        unnamed=(1, 2),
        epsilon=0.1,
    ),
    microsoft(
        "EmbedLayerNormalization",
        *(whole(0, 9, "N", "H", dtype="int32"), whole(0, 2, "N", "H", dtype="int32")),
        *(weights(9, 16), weights(20, 16), weights(2, 16), weights(16), weights(16)),
        padding_mask("N", "H"),
        outputs=3,
    ),
    microsoft("FusedMatMul", ("N", "W", "H"), ("N", 5, "W"), transA=1, transB=1, alpha=0.5),
    microsoft(
        "FusedMatMul", ("H", "N", "W"), (5, "N", "W"), transBatchA=1, transBatchB=1, transB=1
    ),
    microsoft(
        "FusedConv",
        *(("N", 3, "H", "W"), weights(4, 3, 3, 3), weights(4), ("N", 4, "H", "W")),
        pads=[1] * 4,
        activation="Clip",
        activation_params=[0.0, 1.0],
    ),
    microsoft(
        "FusedGemm",
        ("H", 6),
        weights(6, 4),
        weights(4),
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
]

SIGNALS = [
    standard("STFT", 17, ("N", 700, 1), ints(160).reshape(()), weights(256)),
    standard("STFT", 17, ("N", 50, 2), ints(5).reshape(()), None, ints(16).reshape(()), onesided=0),
    standard(
        "MelWeightMatrix",
        17,
        *(np.array(n) for n in (80, 400, 16000)),
        *(floats(hertz).reshape(()) for hertz in (20, 7600)),
    ),
]

IMAGE = ("N", 4, "H", "W")
SAMPLING = [
    *(
        standard(
            "GridSample",
            20,
            *(IMAGE, between(-2.5, 2.5, "N", 5, "W", 2)),
            mode=mode,
            padding_mode=padding,
            align_corners=aligned,
        )
        for (mode, padding), aligned in zip(
            itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"]),
            itertools.cycle([0, 1]),
        )
    ),
    standard("GridSample", 20, ("N", 2, 3, "H", "W"), between(-1.2, 1.2, "N", 2, 3, 4, 3)),
    standard("AffineGrid", 20, (2, 3, 4), ints(2, 1, 3, 4, 5), align_corners=1),
    standard(
        "RoiAlign",
        16,
        *(IMAGE, regions(6), whole(0, 2, 6)),
        output_height=2,
        output_width=3,
        spatial_scale=0.7,
    ),
    standard(
        "RoiAlign",
        10,
        IMAGE,
        regions(6),
        whole(0, 2, 6),
        output_height=3,
        mode="max",
        sampling_ratio=2,
    ),
    standard(
        "MaxRoiPool",
        17,
        *(
            IMAGE,
            Fed(
                (4, 5),
                lambda *_: [
                    [0, 1, 1, 6, 5],
                    [1, -3, 2.5, 30, 4],
                    [1, 40, 40, 50, 50],
                    [0, 3, 3, 3, 3],
                ],
            ),
        ),
        pooled_shape=[2, 3],
    ),
    standard(
        "DeformConv",
        19,
        *(IMAGE, weights(6, 2, 3, 2), ("N", 24, "H", "W"), weights(6), ("N", 12, "H", "W")),
        group=2,
        offset_group=2,
        pads=[1, 2, 1, 0],
        dilations=[1, 2],
    ),
]


def coded(*shape):
    """Fed bytes, with their scale and zero point."""
    return fed_bytes(*shape), scales(), codes("uint8")


def columns(*shape):
    """Constant bytes, with a scale and a zero point for each column."""
    return codes("uint8", *shape), scales(shape[-1]), codes("uint8", shape[-1])


STEP, FINE = (scales(), BYTE), (np.array(1 / 256, np.float32), np.array(0, np.uint8))
QUANTIZER_OUTPUT = [
    microsoft("QLinearAdd", *coded("N", "H", 5), *coded("H", 1), *STEP),
    microsoft("QLinearMul", *coded("N", "W"), *coded(), *STEP),
    microsoft(
        "QLinearSigmoid", whole(-128, 128, "W", dtype="int8"), scales(), None, scales(), None
    ),
    microsoft("QLinearLeakyRelu", *coded("N", "W"), *STEP, alpha=0.3),
    *(microsoft("QLinearSoftmax", *coded("N", "H", 2), *FINE, axis=1, opset=n) for n in (11, 13)),
    microsoft("QLinearGlobalAveragePool", *coded(*IMAGE), *STEP, channels_last=0),
    *(
        microsoft(
            "QLinearAveragePool", *coded(*IMAGE), *STEP, kernel_shape=[3, 2], pads=[1] * 4, **given
        )
        for given in ({"count_include_pad": 1}, {"channels_last": 1})
    ),
    microsoft("QLinearConcat", *STEP, *coded("N", "H"), *coded("N", "W"), axis=-1),
    microsoft("QLinearWhere", whole(0, 2, "W", dtype="bool"), *coded("N", "W"), *coded("W"), *STEP),
    microsoft(
        "QLinearConv",
        *(*coded("N", "H", "W", 4), codes("uint8", 5, 4, 3, 3), scales(), BYTE),
        *(np.array(0.4, np.float32), BYTE),
        channels_last=1,
    ),
    microsoft("QGemm", *coded(9, "H"), *columns(9, 6), codes("int32", 6, limit=(0, 999)), transA=1),
    microsoft(
        "QGemm", *coded("H", 6), *columns(6, 6), None, floats(0.2), BYTE, transB=1, alpha=0.5
    ),
    microsoft(
        "QAttention",
        *(fed_bytes(*TOKENS), codes("uint8", 16, 48), weights(48), scales(), scales(48) / 9),
        *(padding_mask("N", "H"), BYTE, codes("uint8", 48)),
        num_heads=2,
    ),
    microsoft(
        "QEmbedLayerNormalization",
        *(whole(0, 9, "N", "H", dtype="int32"), whole(0, 2, "N", "H", dtype="int32")),
        *(codes("uint8", *shape) for shape in [(9, 8), (20, 8), (2, 8), (8,), (8,)]),
        padding_mask("N", "H"),
        *(scales() for _ in range(5)),
        *(codes("uint8") for _ in range(5)),
        outputs=2,
    ),
    *(
        microsoft(
            "MatMulBnb4",
            *(("N", "H", 23), codes("uint8", 104), scales(13) * 30),
            K=23,
            N=9,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
]

CASES = QUANTIZED + ATTENTION + FUSED + SIGNALS + SAMPLING + QUANTIZER_OUTPUT
