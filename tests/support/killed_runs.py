"""Kills runs of `fit` at random moments, starts them again, and compares them with a whole one.

`python tests/support/killed_runs.py FOLDER RUNS`.
"""

import os
import pickle
import random
import signal
import sys
import traceback
from pathlib import Path

import benday
from benday.training.fitting import run_folders
from token_models import PAD, tagger, timeless, token_rows, token_trainer

MODEL, ROWS = tagger(dropout=0.1), token_rows(24)
# Only these modules' calls count as moments, so that kills fall among their writes.
MODULES = ("epochs", "early_stopping", "logs", "run_folders", "checkpoints", "files")
WATCHED = tuple(f"{os.sep}{name}.py" for name in MODULES)


def script(folder):
    optimizer = benday.AdamW(benday.Cosine(0.05, steps=60, warmup=3))
    adapters = benday.LoRA(["head"], rank=2)
    session = token_trainer(optimizer, MODEL, adapters=adapters, accumulate=2)
    files = {"checkpoint": folder, "log": folder / "log.csv"}
    history = session.fit(ROWS, 20, 4, 0.25, pad=PAD, patience=2, progress=False, **files)
    weights = {name: value.tobytes() for name, value in session.weights().items()}
    return timeless(history), weights, files["log"].read_bytes(), sorted(os.listdir(folder))


def counting(last):
    """Counts the moments, and kills the process at the last."""
    moments = [0]

    def profile(frame, event, argument):
        if frame.f_code.co_filename.endswith(WATCHED) and frame.f_code.co_name != "<genexpr>":
            moments[0] += 1
            if moments[0] == last:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(profile)
    return moments


def survives(folder, last, result):
    if not (child := os.fork()):
        try:
            counting(last)
            result.write_bytes(pickle.dumps(script(folder)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def main(root, runs):
    script(root / "warm")
    moments = counting(None)
    expected = script(root / "whole")
    sys.setprofile(None)
    assert 3 < len(expected[0]) < 20, "the run must stop early"
    kills, run_folders._LARGEST_SHARE_OF_TIME = 0, float("inf")
    for seed in range(runs):
        run_folders._INTERVAL_SECONDS = 60 * (seed % 2)
        chance, most = random.Random(seed), moments[0] // 2 * (1 if seed % 2 else 3)
        while not survives(root / str(seed), chance.randint(1, most), root / "result"):
            # Starting again reads the log, so a fixed bound might never let the last epoch end.
            kills, most = kills + 1, most + most // 8
        assert pickle.loads((root / "result").read_bytes()) == expected, seed
    print(kills, "kills")
    assert kills >= runs


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
