"""Converting a model to another version of the standard operators."""
