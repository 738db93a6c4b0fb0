"""Writes a model's QDQ form by ONNX Runtime: `python -m benchmarks.quantizing NAME FILE`."""

import sys

from onnxruntime import quantization

from benchmarks import models

SEEDS = range(1000, 1008)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name):
        self._feeds = (models.feeds(name, seed=seed) for seed in SEEDS)

    def get_next(self):
        return next(self._feeds, None)


def main(name, file):
    source = name.removesuffix("-qdq")
    quantization.quantize_static(models.path(source), file, Calibration(source), per_channel=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
