"""What became of a model in a run. Only `Profile.explain` imports this."""
