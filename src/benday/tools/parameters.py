"""The arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE.npy",
        help="An input's value. A FILE.npz gives several, by their names. May be repeated.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        "-s",
        metavar="NAME=1x128",
        help="The shape of a generated input, or the size of a named dimension. May be repeated.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Default: all CPUs that may be used.")
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on, or cuda-emulator.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def input_paths(options: Inputs) -> list[Path]:
    """Every file that the options may mean: both a name and a path can hold "="."""
    pieces = [option.split("=") for option in options or ()]
    return [Path("=".join(each[start:])) for each in pieces for start in range(len(each))]
