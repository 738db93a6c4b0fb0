"""`benday export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import benday
from benday.tools import terminal
from benday.tools.feeds import make_feeds
from benday.tools.models import model_file
from benday.tools.parameters import Shapes, Threads


def export(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.", show_default=False),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the four files go.")
    ],
    name: Annotated[str, typer.Option(help="Of the files, and the functions' prefix.")] = "model",
    cpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as x86-64-v3 or neoverse-n1. Default: this one."),
    ] = None,
    shapes: Shapes = None,
    threads: Threads = None,
) -> None:
    """Write a model as a static C library, with its header, its weights and an example."""
    path = model_file(model)
    with terminal.working("Compiling"):
        session = benday.InferenceSession(path, threads=threads)
        if shapes:
            session.run(None, make_feeds(session.get_inputs(), None, shapes))
        benday.export(session, output, name, cpu)
    terminal.say(f"Wrote {name}.h, lib{name}.a, {name}.weights and example.c to {output}.")
