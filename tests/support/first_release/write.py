"""Writes the files beside it. Run it with commit 01fba76 of Benday first on the path.

The tests read those files, since no later Benday can write such checkpoints.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from problems import PROBLEMS, TIED

HERE = Path(__file__).parent


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def export_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=8, num_hidden_layers=1, use_cache=False, attn_implementation="eager", **sizes
    )
    llama = Logits(transformers.LlamaForCausalLM(config)).eval()
    for parameter in llama.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    example = torch.from_numpy(np.zeros((2, 5), np.int64))
    names = {"input_names": ["ids"], "output_names": ["logits"]}
    model = torch.onnx.export(llama, (example,), **names).model_proto
    for node in model.graph.node:
        # The rest is long, and holds this machine's paths.
        kept = [entry for entry in node.metadata_props if entry.key.endswith("name_scopes")]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
    onnx.save(model, HERE / "llama.onnx")


if __name__ == "__main__":
    export_llama()
    for name, problem in {**PROBLEMS, "tied": TIED}.items():
        session = problem.session()
        for _ in range(3):
            session.step(problem.batch)
        session.save_checkpoint(HERE / f"{name}.safetensors")
