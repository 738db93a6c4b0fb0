"""What the standard's node cases miss: old opsets, sizes that change, and mixed attributes."""

import numpy as np

from single_nodes import Case, Fed, between, floats, ints, whole

IMAGE, LINE, ROWS, CUBE = ("N", 4, "H", "W"), ("N", 4, "W"), ("N", "W"), ("N", "H", "W")
NOTHING = floats()


def elementwise():
    for name in ("Sinh", "Cosh", "Asinh", "Atan", "Softplus", "Softsign", "Selu", "HardSigmoid"):
        yield Case(name, 9, [between(-6, 6, *ROWS)])
    for name in ("Asin", "Acos", "Atanh", "Tan"):
        yield Case(name, 9, [between(-0.95, 0.95, *ROWS)])
    yield Case("Acosh", 9, [between(1.1, 9, *ROWS)])
    yield Case("Mish", 18, [between(-30, 30, *ROWS)])
    yield Case("HardSwish", 14, [between(-5, 5, *ROWS)])
    yield Case("Celu", 12, [ROWS], {"alpha": 0.5})
    yield Case("Elu", 8, [between(-5, 1000, *ROWS)], {"alpha": 2.0})
    yield Case("Gelu", 20, [ROWS], {"approximate": "tanh"})
    yield Case("Shrink", 9, [ROWS], {"bias": 0.25})
    yield Case("PRelu", 9, [IMAGE, (4, 1, 1)])
    yield Case("Clip", 8, [ROWS], {"min": -0.5})
    yield Case("Clip", 11, [ROWS, None, ()])
    yield Case("Mean", 8, [CUBE, ("W",), ("H", 1)])
    for exponent in (-2, -0.5, 0.5, 3, 2.5):
        yield Case("Pow", 11, [between(0.5, 2, *ROWS), np.array(exponent, np.float32)])
    yield Case("Pow", 12, [between(0.5, 2, *ROWS), whole(-3, 4, "W")])
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield Case(name, 11, [CUBE])
        yield Case(name, 13, [CUBE], {"axis": 1})


def moving():
    yield Case("Reshape", 8, [CUBE, ints(0, -1)])
    yield Case("Flatten", 11, [IMAGE], {"axis": -1})
    yield Case("Squeeze", 11, [("N", 1, "W", 1)])
    yield Case("Unsqueeze", 11, [ROWS], {"axes": [-1, 0]})
    yield Case("Slice", 9, [CUBE], {"starts": [1, -3], "ends": [2**62, -1], "axes": [2, 1]})
    yield Case("Slice", 10, [CUBE, ints(-1, 1), ints(-(2**63), 2**31), ints(2, 1), ints(-2, 3)])
    yield Case("Split", 11, [LINE], {"axis": 1, "split": [1, 0, 3]}, 3)
    yield Case("Split", 18, [ROWS], {"axis": 1, "num_outputs": 2}, 2)
    yield Case("Tile", 8, [CUBE, ints(1, 2, 3)])
    yield Case("Expand", 8, [("N", 1, "W"), ints(2, 1, 3, 1)])
    yield Case("DepthToSpace", 11, [("N", 8, "H", "W")], {"blocksize": 2, "mode": "CRD"})
    yield Case("SpaceToDepth", 8, [("N", 3, 4, 6)], {"blocksize": 2})
    yield Case("Pad", 10, [CUBE], {"pads": [0, 1, -1, 0, -2, 3], "value": 1.5})
    yield Case("Pad", 11, [CUBE, ints(0, 1, -1, 0, -2, 3), ()])
    for mode in ("reflect", "edge", "wrap"):
        yield Case("Pad", 19, [CUBE, ints(2, -1, 3, 2), None, ints(-1, 1)[::-1]], {"mode": mode})
    yield Case("CenterCropPad", 18, [CUBE, ints(3, 30)], {"axes": [1, 2]})
    yield Case("Gather", 11, [CUBE, np.array(-2)], {"axis": 1})
    yield Case("Gather", 8, [LINE, whole(0, 4, "H", 2, dtype="int32")], {"axis": 1})
    yield Case("GatherElements", 11, [LINE, whole(-4, 4, "N", "H", 2)], {"axis": 1})
    yield Case("GatherND", 12, [("N", 4, 4, "W"), whole(-4, 4, "N", "H", 2)], {"batch_dims": 1})
    yield Case("Scatter", 9, [LINE, whole(0, 4, "N", 1, "W"), ("N", 1, "W")], {"axis": 1})
    for how in ("add", "mul", "max"):
        yield Case(
            "ScatterND", 18, [(4, "W"), whole(-4, 4, "H", 1), ("H", "W")], {"reduction": how}
        )
    yield Case("ReverseSequence", 10, [("H", "N", 3), whole(1, 6, "N")])
    yield Case("Trilu", 14, [CUBE, whole(-2, 3)], {"upper": 0})
    yield Case("OneHot", 11, [whole(-7, 7, *ROWS), ints(5), (2,)], {"axis": 1})
    yield Case("EyeLike", 9, [("H", "W")], {"k": -1})


def reducing():
    for name in ("Sum", "Mean", "Max", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        yield Case(f"Reduce{name}", 11, [CUBE], {"axes": [-1, 0], "keepdims": 0})
    yield Case("ReduceLogSum", 8, [between(1, 2, *CUBE)])
    yield Case("ReduceMean", 11, [whole(-9, 30, *CUBE, dtype="int32")], {"axes": [1]})
    yield Case("ArgMax", 12, [whole(0, 3, *CUBE, dtype="int32")], {"select_last_index": 1})
    yield Case("ArgMin", 8, [CUBE], {"axis": 2, "keepdims": 0})
    yield Case("CumSum", 11, [CUBE, np.array(1)], {"exclusive": 1, "reverse": 1})
    yield Case("TopK", 9, [CUBE], {"k": 3, "axis": 1}, 2)
    yield Case("TopK", 11, [whole(0, 4, *ROWS), ints(4)], {"largest": 0}, 2)


def products():
    yield Case("Gemm", 7, [(5, "N"), ("W", 5), ("W",)], {"transA": 1, "transB": 1, "beta": 0.5})
    yield Case("MatMul", 9, [("W",), ("N", "W", "H")])
    for equation, *shapes in [
        ("bhd,bwd->bwh", ("N", "H", 3), ("N", "W", 3)),
        ("...ii->...i", ("N", "W", "W")),
        ("ij,kl,jk", ("N", 3), (4, "W"), (3, 4)),
        ("a...b,...c->c...a", (2, "N", 1, 3), (1, "H", "W")),
        ("ba,a", ("N", "W"), ("W",)),
        ("ij,ij->", ("N", "W"), ("N", "W")),
    ]:
        yield Case("Einsum", 12, shapes, {"equation": equation})


def windows():
    filters, spread = (6, 2, 3, 2), (4, 3, 3, 2)
    for settings in [
        {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [1, 2]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
    ]:
        yield Case("Conv", 8, [IMAGE, filters, (6,)], {"group": 2, **settings})
    for settings in [
        {"pads": [1, 0, 2, 1], "strides": [2, 3], "output_padding": [1, 2], "group": 2},
        {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
        {"dilations": [2, 3], "strides": [3, 1]},
    ]:
        yield Case("ConvTranspose", 11, [IMAGE, spread], settings)
    shaped = {"strides": [2], "output_shape": [10]}
    yield Case("ConvTranspose", 11, [("N", 4, 5), (4, 2, 5), (2,)], shaped)
    for settings in [
        {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "strides": [3, 2], "dilations": [2, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 4], "strides": [2, 1], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [5, 6], "pads": [2, 3, 2, 1]},
    ]:
        yield Case("MaxPool", 12, [IMAGE], settings)
        yield Case("AveragePool", 19, [IMAGE], settings)
        yield Case("AveragePool", 19, [IMAGE], {"count_include_pad": 1, **settings})
    for order in (0, 1):
        settings = {"storage_order": order, "kernel_shape": [3, 2], "pads": [1, 0, 0, 1]}
        yield Case("MaxPool", 8, [IMAGE], settings, 2)
    yield Case(
        "MaxPool", 12, [whole(-9, 0, *LINE, dtype="int8")], {"kernel_shape": [3], "pads": [2, 2]}
    )
    yield Case("LpPool", 11, [LINE], {"kernel_shape": [3], "p": 3, "pads": [1, 2]})
    for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield Case(name, 8, [IMAGE])
    blocks = {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    yield Case("Col2Im", 18, [("N", 12, 15), ints(6, 6), ints(3, 2)], blocks)
    corners = [[0, 1, 2, 9, 7], [1, 3, 3, 3, 3], [1, -4, 2, 60, 60]]
    regions = Fed((3, 5), lambda *_: corners, "float32")
    yield Case("MaxRoiPool", 8, [IMAGE, regions], {"pooled_shape": [2, 3], "spatial_scale": 0.5})


def normalizations():
    channels = [(4,), (4,), (4,), between(0.5, 2, 4)]
    yield Case("BatchNormalization", 7, [IMAGE, *channels], {"epsilon": 0.01})
    yield Case("BatchNormalization", 15, [LINE, *channels], {"training_mode": 1}, 3)
    each = [(4, 3), (4, 3), (4, 3), between(0.5, 2, 4, 3)]
    yield Case("BatchNormalization", 7, [("N", 4, 3), *each], {"spatial": 0})
    yield Case("InstanceNormalization", 8, [LINE, (4,), (4,)])
    yield Case("GroupNormalization", 21, [IMAGE, (4,), (4,)], {"num_groups": 2})
    yield Case("LayerNormalization", 17, [CUBE, ("H", "W"), ("H", "W")], {"axis": 1})
    yield Case("RMSNormalization", 23, [CUBE, ("W",)])
    yield Case("MeanVarianceNormalization", 9, [IMAGE])
    yield Case("LpNormalization", 8, [CUBE], {"axis": 1, "p": 1})
    yield Case("LRN", 8, [IMAGE], {"size": 3, "alpha": 0.5})
    yield Case("LRN", 8, [IMAGE], {"size": 5, "alpha": 0.5, "beta": 0.6})
    scored = [LINE, whole(0, 4, *ROWS), between(0.5, 2, 4)]
    yield Case("SoftmaxCrossEntropyLoss", 13, scored, {"ignore_index": 2}, 2)
    yield Case("NegativeLogLikelihoodLoss", 13, scored[:2], {"reduction": "none"})


def resizing():
    yield Case("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]})
    yield Case("Upsample", 9, [IMAGE, floats(1, 1, 2, 2.5)], {"mode": "linear"})
    yield Case("Resize", 10, [IMAGE, floats(1, 1, 0.6, 1.75)])
    transform = "coordinate_transformation_mode"
    for name in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        for mode in ("nearest", "linear", "cubic"):
            inputs = [IMAGE, NOTHING, floats(1, 1, 0.75, 2)]
            yield Case("Resize", 11, inputs, {"mode": mode, transform: name})
    yield Case("Resize", 13, [("N", 1, 3, 16), None, floats(1, 1, 1, 1.3)])
    for rounding in ("floor", "ceil", "round_prefer_ceil"):
        settings = {"nearest_mode": rounding, transform: "asymmetric", "axes": [2, 3]}
        yield Case("Resize", 18, [IMAGE, None, None, ints(5, 23)], settings)
    for settings in [
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "exclude_outside": 1},
        {"mode": "linear", transform: "half_pixel_symmetric"},
    ]:
        yield Case("Resize", 19, [IMAGE, None, None, ints(3, 5)], {"axes": [2, 3], **settings})
    cropped = {"mode": "linear", transform: "tf_crop_and_resize", "extrapolation_value": 7.0}
    region = floats(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9)
    yield Case("Resize", 13, [IMAGE, region, floats(1, 1, 1.5, 0.75)], cropped)


def recurrent():
    def layer(name, gates, opset, direction, lengths=None, states=0, extra=(), **settings):
        count = 2 if direction == "bidirectional" else 1
        shapes = [(count, gates * 3, 4), (count, gates * 3, 3), (count, gates * 6)]
        initial = [(count, "N", 3)] * states
        inputs = [("H", "N", 4), *shapes, lengths, *initial, *extra]
        settings.update(direction=direction, hidden_size=3)
        return Case(name, opset, inputs, settings, 3 if name == "LSTM" else 2)

    lengths = whole(0, 6, "N", dtype="int32")
    yield layer("RNN", 1, 7, "reverse", lengths, 1)
    yield layer(
        "RNN",
        1,
        14,
        "bidirectional",
        activations=["LeakyRelu", "ScaledTanh"],
        activation_alpha=[0.3, 0.8],
        activation_beta=[0.5],
    )
    yield layer("GRU", 3, 7, "bidirectional", lengths, 1, linear_before_reset=1)
    yield layer("GRU", 3, 14, "forward", clip=0.8)
    yield layer("LSTM", 4, 7, "bidirectional", lengths, 2, [(2, 9)], clip=1.5)
    yield layer("LSTM", 4, 14, "forward", input_forget=1)


FAMILIES = (elementwise, moving, reducing, products, windows, normalizations, resizing, recurrent)
CASES = [case for family in FAMILIES for case in family()]
