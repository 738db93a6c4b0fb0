"""Measures Benday beside its peers and prints a Markdown table. Needs Linux.

A score with a lower target (≥) is a speed-up over the fastest peer. One with an upper target (≤)
is a cost: the first value as a multiple of the second, or the value itself.
"""

import argparse
import dataclasses
import fnmatch
import importlib
import json
import os
import re
import sys
import traceback
from importlib import metadata
from pathlib import Path

from benchmarks import results
from benchmarks.isolation import isolated
from benchmarks.rows import ROWS, Settings

FAMILIES = [
    "inference",
    "trees",
    "loops",
    "overheads",
    "schedule",
    "training",
    "adapters",
    "replicas",
    "popxl_programs",
    "growth",
    "training_growth",
    "generation",
    "exported",
]
PEERS = ["onnxruntime", "onnxruntime-genai", "openvino", "torch"]


def measure(name, settings):
    return list(ROWS[name](settings))


def fma_limit(threads):
    import benday

    return benday.measure_limits(threads).flops / 1e9


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog="rows: " + ", ".join(ROWS)
    )
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="ROW", help="name or glob")
    parser.add_argument("--quick", action="store_true", help="fewer turns, and no torch.compile")
    parser.add_argument("--threads", type=int, default=2, help="and as many CPUs (default: 2)")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"), metavar="FILE")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(ROWS)}")
    return arguments


def main():
    # NumPy's own pool would spin beside the engines after each check.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for family in FAMILIES:
        importlib.import_module(f"benchmarks.{family}")
    arguments = parse_arguments()
    settings = Settings(arguments.threads, arguments.quick)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: settings.threads])

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {
        "processor": processor[1] if processor else os.uname().machine,
        "threads": settings.threads,
        "FMA limit in GFLOP/s": round(limit := isolated(fma_limit, settings.threads)),
        **{peer: metadata.version(peer) for peer in PEERS},
    }
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n")
    print(results.HEADER, flush=True)

    figures, failed = [], []

    def record(new):
        for figure in new:
            figures.append(figure)
            print(results.table_line(figure, limit), flush=True)
        records = [dataclasses.asdict(figure) for figure in figures]
        document = {"version": 1, "machine": machine, "figures": records, "failed": failed}
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(document, indent=1))

    for name in ROWS:
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            try:
                record(isolated(measure, name, settings))
            except Exception:
                traceback.print_exc()
                failed.append(name)
                print(f"| {name} | failed | | | **no** |", flush=True)
    record(list(results.means(figures)))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
