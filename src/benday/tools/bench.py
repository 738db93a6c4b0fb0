"""`benday bench`."""

from __future__ import annotations

import functools
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import benday
from benday.tools import terminal
from benday.tools.comparing import differs
from benday.tools.feeds import Array, describe, make_feeds
from benday.tools.parameters import Device, Inputs, Json, ModelPath, Shapes, Threads

_PEER = "ONNX Runtime"
_TURNS = 4
_PAUSE = 0.1
"""Seconds for the other engine's idle threads to stop spinning."""


def bench(
    model: ModelPath,
    shapes: Shapes = None,
    inputs: Inputs = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="Time for each engine.")] = 2,
    top: Annotated[int, typer.Option(min=0, help="How many kernels to list.")] = 10,
    peer: Annotated[bool, typer.Option(help="Also time ONNX Runtime, if installed.")] = True,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Measure a model's latency and list its slowest kernels."""
    with terminal.working("Compiling"):
        start = time.perf_counter()
        session = benday.InferenceSession(model, threads=threads, device=device)
        feeds = make_feeds(session.get_inputs(), inputs, shapes)
        outputs = session.run(None, feeds)
        first_result = time.perf_counter() - start
        calls: dict[str, Callable[[], Any]] = {"Benday": lambda: session.run(None, feeds)}
        notes = []
        if peer and importlib.util.find_spec("onnxruntime"):
            try:
                call = _open_peer(model, session.threads, feeds)
                expected = call()
            # Its errors share no narrower class.
            except Exception as error:
                notes.append(f"{_PEER} cannot run this model: {error}")
            else:
                calls[_PEER] = call
                names = [each.name for each in session.get_outputs()]
                notes += [
                    f"Output {name!r} differs from {_PEER}'s {difference}"
                    for name, ours, theirs in zip(names, outputs, expected)
                    if (difference := differs(ours, theirs))
                ]

    # A spinner's thread would disturb the measurement.
    latencies = _take_turns(calls, seconds)
    timings = sorted(session.profile(feeds), key=lambda timing: -timing.seconds)
    total = sum(timing.seconds for timing in timings) or 1.0
    if as_json:
        kernels = [
            {"kind": x.kernel.kind, "ops": x.kernel.ops, "nodes": x.kernel.nodes}
            | {"seconds": x.seconds, "share": x.seconds / total, "flops": x.flops, "bytes": x.bytes}
            for x in timings[:top]
        ]
        terminal.print_json(
            {
                "shapes": {name: array.shape for name, array in feeds.items()},
                "threads": session.threads,
                "first_result_seconds": first_result,
                "latency_seconds": latencies,
                "kernels": kernels,
                "notes": notes,
            }
        )
        return

    terminal.say(f"{model.name}: {describe(feeds)}; threads: {session.threads}")
    terminal.say(f"First result after {terminal.duration(first_result)}")
    terminal.say()
    _print_latencies(latencies)
    for note in notes:
        terminal.say(note)
    if timings[:top]:
        terminal.say()
        terminal.say(f"Slowest of {len(timings)} kernels")
        terminal.print_table([_kernel_row(timing, total) for timing in timings[:top]], numbers=3)


def _open_peer(model: Path, threads: int, feeds: dict[str, Array]) -> Callable[[], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, feeds)


def _take_turns(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(_TURNS):
        for engine, call in calls.items():
            time.sleep(_PAUSE if len(calls) > 1 else 0)
            call()
            marks = [time.perf_counter()]
            while len(marks) < 2 or marks[-1] - marks[0] < seconds / _TURNS:
                call()
                marks.append(time.perf_counter())
            samples[engine] += np.diff(marks).tolist()
    return {
        engine: {f"p{rank}": float(np.percentile(times, rank)) for rank in (50, 90, 99)}
        | {"runs": len(times)}
        for engine, times in samples.items()
    }


def _print_latencies(latencies: dict[str, dict[str, float]]) -> None:
    ranks = ["p50", "p90", "p99"]
    rows = [
        [engine, *(terminal.duration(figures[rank]) for rank in ranks), figures["runs"]]
        for engine, figures in latencies.items()
    ]
    terminal.print_table([["", *ranks, "runs"], *rows], numbers=5)
    if _PEER in latencies:
        ratio = latencies[_PEER]["p50"] / latencies["Benday"]["p50"]
        terminal.say(f"Benday runs at {ratio:.2f}x the speed of {_PEER}")


def _kernel_row(timing: Any, total: float) -> list[str]:
    kernel = timing.kernel
    rate = f"{timing.gflops:.0f} GFLOP/s" if timing.flops else f"{timing.gbytes:.1f} GB/s"
    first, *others = kernel.nodes or [""]
    nodes = f"{first} and {len(others)} more" if others else first
    share = f"{timing.seconds / total:.1%}"
    return [terminal.duration(timing.seconds), share, rate, kernel.kind, nodes]
