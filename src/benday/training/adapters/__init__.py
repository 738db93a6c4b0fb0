"""Low-rank adapters: which products get one, their nodes, and the model that is saved."""

from benday.training.adapters.lora import LoRA, adapted

__all__ = ["LoRA", "adapted"]
