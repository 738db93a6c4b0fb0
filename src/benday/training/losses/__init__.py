"""What a training session minimizes, unless that is a tensor of the model."""

from benday.training.losses.comparisons import L1, BinaryCrossEntropy, Comparison, MeanSquaredError
from benday.training.losses.cross_entropy import CrossEntropy
from benday.training.losses.ctc import CTC
from benday.training.losses.function import Loss

__all__ = [
    "CTC",
    "L1",
    "BinaryCrossEntropy",
    "Comparison",
    "CrossEntropy",
    "Loss",
    "MeanSquaredError",
]
