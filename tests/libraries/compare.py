"""Run unedited libraries on ONNX Runtime and on Benday, and compare. See `make test-libraries`."""

import argparse
import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from cases import CASES

HERE = Path(__file__).resolve().parent
TURNS = 5


class Workers(contextlib.ExitStack):
    """This environment has the libraries and no ONNX Runtime; optimum's has both it and PyTorch."""

    def __init__(self, optimum):
        super().__init__()
        self.ours, self.optimum = Path(sys.prefix), optimum
        self.inputs = self.ours / "inputs"

    def start(self, name, engine):
        is_optimum = name in CASES and CASES[name].with_optimum
        home, other = (self.optimum, self.ours) if is_optimum else (self.ours, self.optimum)
        borrowed = other.glob("lib/*/site-packages") if is_optimum or engine != "benday" else []
        worker = subprocess.Popen(
            [home / "bin/python", HERE / "worker.py", name, engine, self.inputs, *borrowed],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": HERE.parents[1] / "src", "ORT_DISABLE_TELEMETRY": "1"},
        )
        self.enter_context(worker)
        self.callback(worker.kill)
        return worker


def reply(worker):
    try:
        return pickle.load(worker.stdout)
    except EOFError:
        raise AssertionError(f"its process on {worker.args[3]} failed; see above") from None


def difference(results, expected, tolerance):
    """The largest among the floats, as a share of the largest magnitude."""
    largest = 0.0
    for name, value in expected.items():
        ours, theirs = np.asarray(results[name]), np.asarray(value)
        assert theirs.size and value is not None, f"{name} is empty on ONNX Runtime"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{name} has another type"
        if theirs.dtype.kind == "f":
            share = np.abs(ours - theirs).max() / np.abs(theirs).max()
            assert share <= tolerance, f"{name} differs by {share:.1e}"
            largest = max(largest, share)
        else:
            assert (ours == theirs).all(), f"{name} is {ours}, not {theirs}"
    return largest


def timed(worker):
    # The other engine's threads spin for a while after its turn.
    time.sleep(0.5)
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    return reply(worker)


def compare(name, optimum, with_times):
    with Workers(optimum) as workers:
        if not (workers.inputs / "speech.npy").exists():
            workers.inputs.mkdir(exist_ok=True)
            reply(workers.start("inputs", "onnxruntime"))
        version, expected = reply(theirs := workers.start(name, "onnxruntime"))
        _, results = reply(ours := workers.start(name, "benday"))
        largest = max(difference(*pair, CASES[name].tolerance) for pair in zip(results, expected))
        line = f"{version:8} agrees within {largest:.0e}"
        if with_times:
            turns = [(timed(theirs), timed(ours)) for _ in range(TURNS)]
            before, after = (1000 * statistics.median(times) for times in zip(*turns))
            line += f"  ONNX Runtime {before:.1f} ms, Benday {after:.1f} ms: {before / after:.2f}x"
        return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--optimum", type=Path, required=True, help="optimum's environment")
    parser.add_argument("--time", action="store_true", help="also time both engines, in turns")
    arguments, failed = parser.parse_args(), False
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}; use some of {', '.join(CASES)}")
    for name in arguments.names or CASES:
        try:
            outcome = compare(name, arguments.optimum.absolute(), arguments.time)
        except AssertionError as error:
            outcome, failed = f"FAILED: {error}", True
        print(f"{name:23}{outcome}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
