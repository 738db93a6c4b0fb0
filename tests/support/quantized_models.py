"""Small models whose weights are quantized, for any back end."""

import numpy as np
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import benday
from benday.onnx_io.lowerings.gguf import _FORMATS

RANDOM = np.random.default_rng(0)


def model_of(nodes, inputs, outputs, opset=21, **weights):
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info(name, *type) for name, type in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [from_array(value, name) for name, value in weights.items()],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports)


def node(operator, inputs, output, **attributes):
    standard = operator in ("MatMul", "Gather", "Transpose", "Reshape") or "Dequantize" in operator
    domain = "" if standard else "com.microsoft"
    return helper.make_node(operator, inputs.split(), [output], domain=domain, **attributes)


def rows_of(depth, dtype=TensorProto.FLOAT):
    return {"x": (dtype, ["rows", depth])}


def packed(codes, bits):
    each = 8 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)])
    return sum(codes[:, n::each] << n * bits for n in range(each)).astype(np.uint8)


def in_blocks(bits, block, zeros, level, depth=200, columns=70):
    """A MatMulNBits, and its weights as [depth, columns]."""
    count = -(-depth // block)
    codes = RANDOM.integers(1 << bits, size=(columns, count * block))
    codes[:2] = [[0], [(1 << bits) - 1]]
    scales = RANDOM.normal(size=(columns, count)).astype(np.float32)
    weights = {"b": packed(codes, bits).reshape(columns, count, -1), "s": scales}
    zero = np.full(scales.shape, 1 << bits - 1)
    if zeros == "packed":
        zero = RANDOM.integers(1 << bits, size=scales.shape)
        weights["z"] = packed(zero, bits)
    elif zeros == "floats":
        weights["z"] = zero = RANDOM.uniform(0, 1 << bits, scales.shape).astype(np.float32)
    given = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    nodes = [node("MatMulNBits", " ".join(["x", *weights]), "y", **given)]
    # Rounded as the operator rounds them: a last bit may decide which bfloat16 is nearest.
    steps = (codes - zero.repeat(block, 1)).astype(np.float32)
    dense = (steps * scales.repeat(block, 1)).astype(float)
    return model_of(nodes, rows_of(depth), ["y"], **weights), dense[:, :depth].T


def in_gguf(format, depth=512, columns=64):
    """A product by such weights, those as [depth, columns], and their bytes in the file.

    A fed payload is decoded by plain ops, which other tests hold to the specification.
    """
    elements, fields, _ = _FORMATS[format]
    payload = RANDOM.integers(256, size=(columns * depth // elements, sum(fields)), dtype=np.uint8)
    decoding = node("DequantizePacked", "p", "w", format=format, shape=[columns, depth])
    fed = {"p": (TensorProto.UINT8, [payload.size])}
    expanding = benday.InferenceSession(model_of([decoding], fed, ["w"], 29))
    while True:
        (weights,) = expanding.run(None, {"p": payload.ravel()})
        wild = ~(abs(weights.reshape(len(payload), -1)) < 1e7).all(1)
        if not wild.any():
            break
        payload[wild] = RANDOM.integers(256, size=(wild.sum(), sum(fields)))
    nodes = [decoding, node("Transpose", "w", "t"), node("MatMul", "x t", "y")]
    return model_of(nodes, rows_of(depth), ["y"], 29, p=payload.ravel()), weights.T, payload.size
