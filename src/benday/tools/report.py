"""`benday report`: the facts for the page in `page/`, which draws them."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import statistics
import string
import timeit
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.destinations import check_destination
from benday.files import replaced
from benday.tools import terminal
from benday.tools.feeds import describe, make_feeds
from benday.tools.parameters import Inputs, Json, ModelPath, Shapes, Threads, input_paths

_EPILOGUE = "the other ops work on each tile of the result before it leaves the registers"
_WHY_FUSED = {
    "elements": "each element of the result needs only one of each operand, so one pass does all",
    "rows": "the ops share their rows, so each row is finished while it is in the cache",
    "attention": "only the second product reads the scores, so they are never stored whole",
}


def report(
    model: ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")
    ] = Path("report.html"),
    shapes: Shapes = None,
    inputs: Inputs = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Write a web page that shows a model's arena, kernel times, fusions and copies."""
    check_destination(output, *input_paths(inputs), model=model)
    with terminal.working("Compiling"):
        session = benday.InferenceSession(model, threads=threads)
        feeds = make_feeds(session.get_inputs(), inputs, shapes)
        session.run(None, feeds)
    facts = _run_facts(session.profile(feeds))
    runs = timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=5)
    working_set = facts["memory"]["arena_bytes"] + facts["memory"]["weight_bytes"]
    facts |= {
        "model": model.name,
        "setting": f"{describe(feeds)}; threads: {session.threads}; Benday {benday.__version__}",
        "seconds": statistics.median(runs),
        "limits": dataclasses.asdict(benday.measure_limits(session.threads, working_set)),
    }
    with replaced(output) as file:
        file.write(render(facts).encode())
    if as_json:
        terminal.print_json({"file": str(output), **facts})
    else:
        terminal.say(f"Saved {output}")


def _run_facts(timings: Sequence[Any]) -> dict[str, Any]:
    """Segments follow each other in one arena. One that ran many times appears once."""
    segments: dict[Any, list[Any]] = {}
    for timing in timings:
        segments.setdefault(timing.program or timing.kernel, []).append(timing)
    kernels: list[dict[str, Any]] = []
    buffers, memories = [], []
    for own in segments.values():
        program, start, count = own[0].program, len(kernels), 1
        if program is not None:
            count = len(program.kernels)
            memories.append(program.memory)
            buffers += [
                dataclasses.asdict(x) | {"first": start + x.first, "last": start + x.last}
                for x in program.buffers
            ]
        kernels += [_kernel_facts(own[position::count]) for position in range(count)]
    memory = {
        "arena_bytes": max((each.arena_bytes for each in memories), default=0),
        "lower_bound_bytes": max((each.lower_bound_bytes for each in memories), default=0),
        "weight_bytes": sum(each.weight_bytes for each in memories),
    }
    return {"segments": len(memories), "memory": memory, "kernels": kernels, "buffers": buffers}


def _kernel_facts(timings: Sequence[Any]) -> dict[str, Any]:
    kernel = timings[0].kernel
    return {
        "kind": kernel.kind,
        "ops": kernel.ops,
        "nodes": kernel.nodes,
        "copy": bool(kernel.reason),
        "why": _why(kernel),
        "seconds": sum(timing.seconds for timing in timings),
        "flops": sum(timing.flops for timing in timings),
        "bytes": sum(timing.bytes for timing in timings),
    }


def _why(kernel: Any) -> str:
    if kernel.reason:
        return f"Copied: {kernel.reason}."
    if kernel.kind == "host":
        return "Runs in NumPy, between two native segments."
    if len(kernel.ops) > 1:
        return f"Fused: {_WHY_FUSED.get(kernel.kind, _EPILOGUE)}."
    return ""


def render(facts: dict[str, Any]) -> str:
    template, style, script = (
        (resources.files(__package__) / "page" / f"report.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    return string.Template(template).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can close the element that holds it.
        data=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
    )
