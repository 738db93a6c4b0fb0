"""`Builder.open_batch`: from a model for one batch size to one for any."""
