"""Writes tiny random language models with optimum, into the folder that is named.

optimum needs an older transformers than the other tests, so `make test-optimum` runs this in an
environment of its own.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import export, main_export
from optimum.exporters.tasks import TasksManager
from optimum.onnx import merge_decoders

TOKENS = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
LLAMA = transformers.LlamaConfig(
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    **TOKENS,
)
GPT2 = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=512, **TOKENS)


def export_halves(model, folder):
    """As earlier releases did: one file for the prompt, and one for each later token."""
    kind = TasksManager.get_exporter_config_constructor("onnx", model, task="text-generation")
    for name, has_past in [("decoder_model", False), ("decoder_with_past_model", True)]:
        settings = kind(model.config, use_past=True, use_past_in_inputs=has_past)
        export(model, settings, folder / f"{name}.onnx", opset=settings.DEFAULT_ONNX_OPSET)
    model.config.save_pretrained(folder)


def merge(halves, folder):
    """As the hub's folders have it: one file under onnx/, whose If chooses between the halves."""
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    merge_decoders(
        halves / "decoder_model.onnx",
        halves / "decoder_with_past_model.onnx",
        save_path=folder / "onnx/decoder_model_merged.onnx",
    )
    shutil.copy(halves / "config.json", folder)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, config in {"llama": LLAMA, "gpt2": GPT2}.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with tempfile.TemporaryDirectory() as source:
            model.save_pretrained(source)
            main_export(source, root / name, "text-generation-with-past", do_validation=False)
            main_export(source, root / f"{name}-no-past", "text-generation", do_validation=False)
        export_halves(model, root / f"{name}-halves")
        merge(root / f"{name}-halves", root / f"{name}-merged")
