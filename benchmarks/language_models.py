"""The language models' folders, each made once: SmolLM2 by GenAI's builder, and random ones."""

import itertools
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.models import FOLDER

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT = {"smollm2": "int4", "smollm2-float": "fp32"}
CONTEXT = 4096


@dataclass(frozen=True)
class Llama:
    """The sizes of a model whose embedding table is its output layer too."""

    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    block: int

    @property
    def matrices(self):
        """The outputs and inputs of a layer's products, by llama.cpp's names."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.inner, self.width),
            "ffn_up": (self.inner, self.width),
            "ffn_down": (self.width, self.inner),
        }

    def cache_bytes(self, tokens):
        """At two bytes a number."""
        return 2 * self.layers * 2 * self.key_heads * self.head_size * tokens


SIZES = {
    "smollm2": Llama(30, 576, 1536, 9, 3, 64, 49_152, 32),
    "wide": Llama(6, 1536, 4096, 16, 4, 128, 32_000, 128),
    "large": Llama(20, 4096, 11_008, 32, 8, 128, 32_000, 32),
}


def folder(name):
    return _made_once(name, _build if name in BUILT else _write_random)


def gguf_file(name):
    """A model of the same sizes in llama.cpp's Q4_0, with random weights."""
    return _made_once(f"{name}-gguf", lambda _, staged: _write_gguf(SIZES[name], staged)) / "model"


def expanded_folder(name, dtype):
    """A folder for transformers with the weights that the int4 file stands for."""
    return _made_once(f"{name}-as-{dtype}", lambda _, staged: _expand(name, dtype, staged))


def _expand(name, dtype, staged):
    import torch
    import transformers

    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(folder(name) / "model.onnx").graph.initializer
    }

    def matrix(module):
        packed, scales = (stored[f"{module}.MatMul.weight_{x}"] for x in ("Q4", "scales"))
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)
        weights = (codes - np.float32(8)) * scales.reshape(*packed.shape[:2], 1)
        return torch.from_numpy(weights.reshape(len(packed), -1))

    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    network.requires_grad_(False).lm_head.weight.copy_(matrix("lm_head"))
    for number, layer in enumerate(network.model.layers):
        attention, prefix = layer.self_attn, f"model.layers.{number}"
        joint = [attention.q_proj, attention.k_proj, attention.v_proj]
        parts = matrix(f"{prefix}.attn.qkv_proj").split([x.out_features for x in joint])
        for linear, part in zip(joint, parts):
            linear.weight.copy_(part)
        attention.o_proj.weight.copy_(matrix(f"{prefix}.attn.o_proj"))
        for role in ("gate_proj", "up_proj", "down_proj"):
            getattr(layer.mlp, role).weight.copy_(matrix(f"{prefix}.mlp.{role}"))
    network.to(getattr(torch, dtype)).save_pretrained(staged)


def _made_once(name, make):
    if not (FOLDER / name).exists():
        print(f"preparing {name}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            staged = Path(scratch, name)
            staged.mkdir()
            make(name, staged)
            staged.rename(FOLDER / name)
    return FOLDER / name


def _build(name, staged):
    from huggingface_hub import constants

    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2]
    command += ["-o", staged, "-p", BUILT[name], "-e", "cpu", "-c", constants.HF_HUB_CACHE]
    command += ["--extra_options", "hf_token=false"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class _Writer:
    """A graph whose weights go to the data file as they are drawn."""

    def __init__(self, data, block):
        self.nodes, self.initializers = [], []
        self._data, self._block, self._random = data, block, np.random.default_rng(0)
        self._names = (f"tensor{count}" for count in itertools.count())

    def node(self, operator, *inputs, outputs=(None,), domain="", **attributes):
        """An output of None gets a name of its own. The result is the outputs' names."""
        names = [next(self._names) if name is None else name for name in outputs]
        self.nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names if len(names) > 1 else names[0]

    def microsoft(self, *arguments, **keywords):
        return self.node(*arguments, domain="com.microsoft", **keywords)

    def weight(self, array):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=next(self._names), dims=array.shape, data_type=dtype)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": "model.onnx.data", "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(array.data)
        self.initializers.append(tensor)
        return tensor.name

    def matrix(self, rows, depth):
        """Codes, and scales of both signs that keep a row's size from layer to layer."""
        blocks = rows, depth // self._block
        codes = self._random.integers(256, size=(*blocks, self._block // 2), dtype=np.uint8)
        scales = self._random.standard_normal(blocks, np.float32) / (5 * depth**0.5)
        return self.weight(codes), self.weight(scales)

    def product(self, x, rows, depth, matrix=None, outputs=(None,)):
        settings = {"K": depth, "N": rows, "block_size": self._block, "accuracy_level": 4}
        operands = x, *(matrix or self.matrix(rows, depth))
        return self.microsoft("MatMulNBits", *operands, outputs=outputs, bits=4, **settings)


def _write_nodes(graph, sizes):
    """Those that the builder writes for a Llama."""
    one = graph.node("Constant", value_ints=[1])
    last = graph.node("Sub", graph.node("ReduceSum", "attention_mask", one, keepdims=0), one)
    axis = graph.node("Constant", value_int=1)
    total = graph.node("Gather", graph.node("Shape", "attention_mask"), axis)
    lengths = [graph.node("Cast", each, to=onnx.TensorProto.INT32) for each in (last, total)]
    speeds = 1e4 ** -(np.arange(0, sizes.head_size, 2) / sizes.head_size)
    angles = np.outer(np.arange(CONTEXT), speeds)
    rotations = [graph.weight(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]

    def ones():
        return graph.weight(np.ones(sizes.width, np.float32))

    def normalized(stream, addend):
        operator, outputs = "SkipSimplifiedLayerNormalization", (None, "", "", None)
        return graph.microsoft(operator, stream, addend, ones(), outputs=outputs, epsilon=1e-5)[::3]

    table = graph.matrix(sizes.vocabulary, sizes.width)
    shape = graph.node("Constant", value_ints=[sizes.vocabulary, sizes.width // 2])
    rows = graph.node("Reshape", table[0], shape)
    stream = graph.microsoft(
        "GatherBlockQuantized", rows, "input_ids", table[1], bits=4, block_size=sizes.block
    )
    x = graph.node("SimplifiedLayerNormalization", stream, ones(), epsilon=1e-5)
    for layer in range(sizes.layers):
        projected = graph.product(
            x, (sizes.heads + 2 * sizes.key_heads) * sizes.head_size, sizes.width
        )
        attended, _, _ = graph.microsoft(
            "GroupQueryAttention",
            *(projected, "", "", *_caches("past_key_values", layer), *lengths, *rotations),
            outputs=(None, *_caches("present", layer)),
            num_heads=sizes.heads,
            kv_num_heads=sizes.key_heads,
            do_rotary=1,
        )
        x, stream = normalized(stream, graph.product(attended, *sizes.matrices["attn_output"]))
        gate, up = (graph.product(x, sizes.inner, sizes.width) for _ in range(2))
        gated = graph.node("Mul", graph.node("Mul", gate, graph.node("Sigmoid", gate)), up)
        x, stream = normalized(stream, graph.product(gated, sizes.width, sizes.inner))
    graph.product(x, sizes.vocabulary, sizes.width, table, outputs=["logits"])


def _caches(prefix, layer):
    return [f"{prefix}.{layer}.{part}" for part in ("key", "value")]


def _write_random(name, staged):
    sizes = SIZES[name]
    with open(staged / "model.onnx.data", "wb") as data:
        _write_nodes(graph := _Writer(data, sizes.block), sizes)

    def port(name, dtype, *shape):
        return helper.make_tensor_value_info(name, dtype, ["batch_size", *shape])

    def caches(prefix, length):
        names = (name for layer in range(sizes.layers) for name in _caches(prefix, layer))
        return [port(name, real, sizes.key_heads, length, sizes.head_size) for name in names]

    whole, real = onnx.TensorProto.INT64, onnx.TensorProto.FLOAT
    inputs = [
        port("input_ids", whole, "sequence_length"),
        port("attention_mask", whole, "total_sequence_length"),
        *caches("past_key_values", "past_sequence_length"),
    ]
    outputs = [
        port("logits", real, "sequence_length", sizes.vocabulary),
        *caches("present", "total_sequence_length"),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, name, inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    (staged / "model.onnx").write_bytes(model.SerializeToString())
    (staged / "genai_config.json").write_text(json.dumps(_genai_config(sizes), indent=1))


def _genai_config(sizes):
    decoder = {
        "filename": "model.onnx",
        "head_size": sizes.head_size,
        "hidden_size": sizes.width,
        "num_attention_heads": sizes.heads,
        "num_hidden_layers": sizes.layers,
        "num_key_value_heads": sizes.key_heads,
        "inputs": dict(
            zip(["past_key_names", "past_value_names"], _caches("past_key_values", "%d"))
        ),
        "outputs": dict(
            zip(["present_key_names", "present_value_names"], _caches("present", "%d"))
        ),
    }
    model = {"type": "llama", "context_length": CONTEXT, "vocab_size": sizes.vocabulary}
    model |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "decoder": decoder}
    return {"model": model, "search": {"past_present_share_buffer": True}}


def _write_gguf(sizes, staged):
    import gguf

    writer = gguf.GGUFWriter(staged / "model", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices, norms = {"token_embd": (sizes.vocabulary, sizes.width)}, ["output_norm"]
    for layer in range(sizes.layers):
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in sizes.matrices.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    random, q4_0 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_0
    for name, shape in matrices.items():
        values = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, q4_0), raw_dtype=q4_0)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(sizes.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
