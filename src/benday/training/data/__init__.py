"""The forms of data that `fit` and `evaluate` take, and the batches that they make of them."""
