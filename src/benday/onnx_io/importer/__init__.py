"""From a model's nodes to ops."""
