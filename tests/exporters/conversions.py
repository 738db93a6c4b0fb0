"""The forms that ONNX Runtime's tools give an exported file. Each function writes one to `path`."""

from functools import partial

import onnx
import onnxruntime
from batches import PADDINGS, peer
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer
from onnxruntime.transformers.onnx_model import OnnxModel

PRODUCTS = ["Conv", "Gemm", "MatMul"]
TRANSFORMER_TYPES = {
    **dict.fromkeys(["llama", "qwen2", "gemma", "gpt2"], "gpt2"),
    **dict.fromkeys(["bart", "whisper"], "bart"),
    **{name: name for name in ["gpt_neox", "swin", "t5", "vit"]},
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, architecture):
        self.batches = (architecture.feeds(100 + n, PADDINGS[n % 2], batch=8) for n in range(8))

    def get_next(self):
        return next(self.batches, None)


def without_shapes(export):
    """The quantizers transpose the weights of Gemm, and then reject the shapes on record."""
    model = onnx.load(export.path())
    del model.graph.value_info[:]
    return model


def to_float16(export, path):
    model = OnnxModel(
        float16.convert_float_to_float16(onnx.load(export.path()), keep_io_types=True)
    )
    model.save_model_to_file(str(path))


def quantize_dynamically(export, path):
    # One of wav2vec2's filters is computed in the graph, which this quantizer rejects.
    operators = ["MatMul"] if export.name == "wav2vec2" else None
    quantization.quantize_dynamic(without_shapes(export), path, operators)


def quantize_statically(export, path, **settings):
    # Additive masks hold -3e38. Quantizing their sums too would leave no model to compare.
    if any(x.kind == "mask" for x in export.architecture.inputs):
        settings["op_types_to_quantize"] = PRODUCTS
    calibration = Calibration(export.architecture)
    quantization.quantize_static(without_shapes(export), path, calibration, **settings)


def quantize_to_4_bits(export, path):
    quantizer = MatMulNBitsQuantizer(onnx.load(export.path()), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def optimize(export, path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(path)
    peer(onnx.load(export.path()).SerializeToString(), options)


def fuse_transformer(export, path):
    model_type = TRANSFORMER_TYPES.get(export.name, "bert")
    fused = optimizer.optimize_model(onnx.load(export.path()), model_type, opt_level=0)
    fused.save_model_to_file(str(path))


CONVERSIONS = {
    "float16": to_float16,
    "dynamic": quantize_dynamically,
    "qdq": quantize_statically,
    "qdq_float_weights": partial(
        quantize_statically,
        per_channel=True,
        extra_options={"AddQDQPairToWeight": True, "QuantizeBias": False},
    ),
    "qoperator": partial(
        quantize_statically,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
    "4_bits": quantize_to_4_bits,
    "basic": partial(optimize, level="ORT_ENABLE_BASIC"),
    "extended": partial(optimize, level="ORT_ENABLE_EXTENDED"),
    "transformer": fuse_transformer,
}


def converted(export, form, folder):
    path = folder / f"{form}.onnx"
    CONVERSIONS[form](export, path)
    return path
