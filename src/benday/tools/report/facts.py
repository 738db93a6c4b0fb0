"""The report's measurements, as the plain data that the page draws and `--json` prints."""

from __future__ import annotations

import statistics
import timeit
from typing import Any

import benday
from benday.tools.report.subjects import TIMED_RUNS, Subject

_EPILOGUE = "the other ops work on each tile of the result before it leaves the registers"
_WHY_FUSED = {
    "elements": "each element of the result needs only one of each operand, so one pass does all",
    "rows": "the ops share their rows, so each row is finished while it is in the cache",
    "attention": "only the second product reads the scores, so they are never stored whole",
}


def facts_of(subject: Subject) -> dict[str, Any]:
    runs = timeit.repeat(subject.once, number=1, repeat=TIMED_RUNS)
    explanation = subject.profile().explain()
    memory = explanation.memory
    working_set = memory.arena_bytes + memory.weight_bytes
    # Other work only ever lowers a measured limit, and two attempts that differ betray it.
    attempts = [vars(benday.measure_limits(subject.threads, working_set)) for _ in range(2)]
    rates = {name: [attempt[name] for attempt in attempts] for name in attempts[0]}
    setting = f"{subject.description}; threads: {subject.threads}; Benday {benday.__version__}"
    return {
        "subject": subject.kind,
        "setting": setting,
        "seconds": statistics.median(runs),
        "limits": {name: max(each) for name, each in rates.items()},
        "limits_spread": max(1 - min(each) / max(each) for each in rates.values()),
        "segments": explanation.segments,
        "memory": vars(memory),
        "kernels": list(map(_kernel_facts, explanation.kernels)),
        "buffers": list(map(vars, explanation.buffers)),
        "nodes": list(map(vars, explanation.nodes)),
        "tensors": list(map(vars, explanation.tensors)),
    }


def _kernel_facts(work: Any) -> dict[str, Any]:
    kernel = work.kernel
    return {
        "kind": kernel.kind,
        "ops": kernel.ops,
        "nodes": kernel.nodes,
        "copy": bool(kernel.reason),
        "why": _why(kernel),
        "phases": work.phases,
        "launches": work.launches,
        "seconds": work.seconds,
        "flops": work.flops,
        "bytes": work.bytes,
    }


def _why(kernel: Any) -> str:
    if kernel.reason:
        return f"Copied: {kernel.reason}."
    if kernel.kind == "host":
        return "Runs in NumPy, between two native segments."
    if len(kernel.ops) > 1:
        return f"Fused: {_WHY_FUSED.get(kernel.kind, _EPILOGUE)}."
    return ""
