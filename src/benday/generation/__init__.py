"""Text from decoder-only language models: their folders, caches, sampling and tokenizers."""
