"""Measures this checkout beside another, in turns: python -m benchmarks.compare FOLDER [ROW ...]

Each checkout serves from a process of its own. A ratio above 1 means that this one is slower.
"""

import argparse
import fnmatch
import functools
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import engines, models, trainers
from benchmarks.timing import PAUSE, one_turn

ROWS = {
    "minilm-1x16": ("minilm", {"length": 16}),
    "minilm-1x128": ("minilm", {"length": 128}),
    "minilm-8x256": ("minilm", {"batch": 8, "length": 256}),
    "resnet50": ("resnet50", {}),
    "distilgpt2-1x64": ("distilgpt2", {"length": 64}),
    "resnet18": ("resnet18", {}),
    "mobilenet-v2": ("mobilenet", {}),
    "vit-base": ("vit", {}),
    "dinov2-small": ("dinov2", {}),
    "whisper-encoder": ("whisper-encoder", {}),
    "silero-vad": ("silero-vad", {}),
    "ocr-detector": ("ocr-detector", {}),
    "nhwc": ("nhwc", {}),
    "minilm-quantized-1x128": ("minilm-quantized", {"length": 128}),
    "piper": ("piper", {"length": 64}),
    "kokoro": ("kokoro", {"length": 16}),
    "distilgpt2-decoding": ("distilgpt2-cache", {"length": 8}),
    "train-mlp": ("train-mlp", {"batch": 128}),
    "train-cnn": ("train-cnn", {"batch": 32}),
    "train-bert": ("train-bert", {"batch": 8, "length": 64}),
    "train-vit": ("train-vit", {"batch": 16}),
}
# A last bit changes these models' outputs visibly. `python -m benchmarks` checks them in its way.
CHAOTIC = {"minilm-quantized", "kokoro"}


def job(model, shape, threads):
    feeds = models.feeds(model, **shape)
    if model.startswith("train-"):
        step = trainers.open_trainer("Benday", model, feeds, threads)
        return lambda: [step()]
    run = functools.partial(engines.benday_session(models.path(model), threads).run, None)
    if model == "distilgpt2-cache":
        return lambda: [list(models.decode(run, feeds, 16))]
    return functools.partial(run, feeds)


def serve(checkout, row, threads, pipe):
    sys.path.insert(0, str(checkout / "src"))
    call = job(*ROWS[row], threads)
    pipe.send([call() for _ in range(3)][-1])
    while pipe.recv():
        pipe.send(one_turn(call))


def measure(checkouts, row, threads, rounds):
    """The median seconds of a call in each checkout, and whether they give the same bits."""
    context, pipes, outputs = multiprocessing.get_context("fork"), [], []
    for checkout in checkouts:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(checkout, row, threads, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
        outputs.append(ours.recv())
    for found, expected in zip(*outputs, strict=True):
        np.testing.assert_equal(np.shape(found), np.shape(expected))
        if ROWS[row][0] not in CHAOTIC:
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    samples = [[] for _ in pipes]
    for _ in range(rounds):
        for pipe, times in zip(pipes, samples, strict=True):
            time.sleep(PAUSE)
            pipe.send(True)
            times += pipe.recv()
    for pipe in pipes:
        pipe.send(False)
    bits = [[np.asarray(output).tobytes() for output in each] for each in outputs]
    return *(statistics.median(times) for times in samples), bits[0] == bits[1]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", type=Path, metavar="FOLDER", help="another checkout of Benday")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="ROW", help="name or glob")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if not (arguments.other / "src" / "benday").is_dir():
        parser.error(f"{arguments.other} holds no src/benday")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    checkouts, ratios = [models.REPOSITORY, arguments.other], {}
    print("| Row | This checkout | The other | Ratio | Same bits |\n|---|---|---|---|---|")
    for row in ROWS:
        if any(fnmatch.fnmatch(row, pattern) for pattern in arguments.patterns):
            ours, theirs, same = measure(checkouts, row, arguments.threads, arguments.rounds)
            kind = "training" if row.startswith("train-") else "inference"
            ratios.setdefault(kind, []).append(ours / theirs)
            times = f"{ours * 1e3:.4g} ms | {theirs * 1e3:.4g} ms"
            print(
                f"| {row} | {times} | {ours / theirs:.3f} | {'yes' if same else 'no'} |", flush=True
            )
    for kind, each in ratios.items():
        print(f"| mean of {kind} | | | {statistics.geometric_mean(each):.3f} | |")


if __name__ == "__main__":
    main()
