"""What a GPU leaves to the CPU, for `benday check --device`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import benday
from benday.tools.comparing import SEED
from benday.tools.feeds import Array

_STEPPED = {
    "Loop": "the host starts each trip, and the body runs on the device",
    "If": "the host chooses the branch, which runs on the device",
}


@dataclasses.dataclass(frozen=True)
class HostWork:
    name: str
    operator: str
    reason: str


def host_work(model: Path, feeds: Mapping[str, Array], threads: int | None) -> list[HostWork]:
    """A model is cut alike for every device, so this follows a run on the CPU, which is quick."""
    session = benday.InferenceSession(model, threads=threads, seed=SEED)
    timings = session.profile(feeds, runs=1)
    found = [
        HostWork(", ".join(x.kernel.nodes), "+".join(x.kernel.ops), "Python computes it")
        for x in timings
        if x.kernel.kind == "host"
    ]
    programs = list(dict.fromkeys(x.program for x in timings if x.program))
    for program in programs:
        found += _stepped(program.ir)
    if len(programs) > 1:
        reason = "the tensors between them pass through the host"
        found.append(HostWork(f"{len(programs)} programs", "", reason))
    for output in session.get_outputs():
        if "string" in output.type or "map(" in output.type or "seq(" in output.type:
            found.append(HostWork(output.name, "output", f"Python makes this {output.type}"))
    return list(dict.fromkeys(found))


def _stepped(ir: Any) -> Iterator[HostWork]:
    for op in (op for graph in ir.graph_schedule() for op in graph.ops):
        if op.type in _STEPPED:
            yield HostWork(", ".join(op.nodes[:1]), op.type, _STEPPED[op.type])
