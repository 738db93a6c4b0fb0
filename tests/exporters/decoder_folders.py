"""Tiny random language models as onnxruntime-genai's builder writes them, kept between runs."""

import copy
import hashlib
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from exports import FOLDER, definitions
from filelock import FileLock

TOOLS = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-genai", "torch", "transformers")
VOCABULARY = 256
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {
    "head_dim": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA = WINDOWED | {"query_pre_attn_scalar": 32}
EXPERTS = WINDOWED | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}


@dataclass(frozen=True)
class Decoder:
    name: str
    model_type: str
    precision: str
    sizes: dict = field(default_factory=dict)
    options: tuple = ()

    def __str__(self):
        return self.name

    def folder(self):
        """It must not be changed."""
        parts = [*map(version, TOOLS), repr(self), *definitions(write)]
        digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]
        folder = FOLDER / f"{self}-builder-{digest}"
        FOLDER.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                    write(self, Path(scratch)).rename(folder)
        return folder


# CI runs every other one.
DECODERS = [
    Decoder("llama-int4", "llama", "int4", {"tie_word_embeddings": True}),
    Decoder("llama", "llama", "fp32"),
    Decoder("qwen3", "qwen3", "fp32", {"head_dim": 32}),
    Decoder("qwen3-int4", "qwen3", "int4", {"head_dim": 32}),
    Decoder("gemma2", "gemma2", "fp32", GEMMA),
    Decoder("gemma2-int4", "gemma2", "int4", GEMMA),
    Decoder("gemma3-int4", "gemma3_text", "int4", GEMMA),
    Decoder("gemma3", "gemma3_text", "fp32", GEMMA),
    Decoder("phi", "phi", "fp32", {"hidden_size": 128, "num_key_value_heads": 4}),
    Decoder("phi3-int4", "phi3", "int4", {"original_max_position_embeddings": 512}),
    Decoder("experts-int4", "gpt_oss", "int4", EXPERTS),
    Decoder("convolutions", "lfm2", "fp32", {"layer_types": ["conv", "full_attention"]}),
    Decoder("experts", "gpt_oss", "fp32", EXPERTS),
    Decoder("llama-last-logits", "llama", "fp32", options=("prune_lm_head=true",)),
]
FACTORS = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [7.0] * 8}
LONG_ROPE = Decoder(
    "phi3-long",
    "phi3",
    "fp32",
    {
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 4096,
        "rope_scaling": FACTORS,
    },
)


def write(decoder, scratch):
    from onnxruntime_genai.models import builder

    source, written = scratch / "source", scratch / "written"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        decoder.model_type, **copy.deepcopy(SIZES | decoder.sizes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases and norms start as zeros and ones, which would hide their being left out.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(source)
    if decoder.model_type == "gpt_oss":
        add_four_bit_experts(source / "model.safetensors")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    tokenizer = tokenizers.ByteLevelBPETokenizer(vocabulary, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(
        source
    )

    (source / "chat_template.jinja").write_text("{{ messages | map(attribute='content') | join }}")

    arguments = None, str(source), str(written), decoder.precision, "cpu", str(scratch / "cache")
    options = builder.parse_extra_options(*arguments, ["hf_token=false", *decoder.options])
    if decoder.model_type == "gemma3_text":
        # The builder reads Gemma 3's two rotations as transformers 4 spelled them.
        read = options["hf_details"]["hf_config"]
        read.rope_local_base_freq = read.rope_parameters["sliding_attention"]["rope_theta"]
        read.rope_parameters = read.rope_parameters["full_attention"]
    builder.create_model(*arguments, **options)
    return written


def add_four_bit_experts(path):
    """The builder quantizes GPT-OSS's experts from MXFP4, in which that model was published."""
    tensors = safetensors.torch.load_file(path)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, rows = tensors[name].shape
        blocks = experts, rows, depth // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
