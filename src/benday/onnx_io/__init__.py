"""Loading, building and saving ONNX models."""

RANDOM_COUNTER = "benday.random_counter"
"""The hidden variable that makes random operators draw anew on each run."""
RANDOM_SEED = "benday.random_seed"
"""The hidden variable that a session fills, for the random operators that have no `seed`."""
RANDOM_VARIABLES = (RANDOM_COUNTER, RANDOM_SEED)
"""Training keeps them as variables. An inference session feeds them to each call."""

INT8_ACCURACY = 4
"""The `accuracy_level` that lets a product round its activations to eight bits."""
