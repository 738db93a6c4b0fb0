"""`export`: a session as a static C library."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from benday import files
from benday.cpu.library.contents import Library
from benday.cpu.library.processors import processor
from benday.cpu.target import CpuTarget
from benday.errors import InputError
from benday.exporting import sources
from benday.exporting.inference import inference_contents
from benday.exporting.training import training_contents
from benday.inference import InferenceSession
from benday.memory import weights_file
from benday.training.session import TrainingSession

_MARKED_BYTES = 4096


def export(
    session: InferenceSession | TrainingSession,
    folder: str | os.PathLike[str],
    name: str = "model",
    cpu: str | None = None,
    *,
    pairs: Mapping[str, str] | None = None,
) -> None:
    """Write `NAME.h`, `libNAME.a`, `NAME.weights` and `example.c`, for a C program to link.

    `cpu` is a name such as "x86-64-v3" or "neoverse-n1"; the default is this processor. `pairs` is
    as for `new_state`. The library serves the usual sizes, and all that the session has run.
    """
    if not isinstance(session, InferenceSession | TrainingSession):
        raise InputError(
            f"a {type(session).__name__} cannot be exported",
            hint="give a benday.InferenceSession or a benday.TrainingSession",
        )
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise InputError(
            f"a library cannot be named {name!r:.60}",
            hint="its functions begin with the name, so give a letter, then letters, digits and _",
        )
    folder = files.as_path(folder)
    for each, mark in (
        (f"{name}.h", sources.HEADER_MARK),
        (f"lib{name}.a", f"\0{name}.kernels\0".encode()),
        (f"{name}.weights", weights_file.MAGIC),
        ("example.c", sources.EXAMPLE_MARK),
    ):
        _require_replaceable(folder / each, mark)
    own = session._program_cache.memory.backend.target
    chosen = processor(cpu, own if isinstance(own, CpuTarget) else None)
    if isinstance(session, InferenceSession):
        contents = inference_contents(session, chosen.target, pairs)
    elif pairs is None:
        contents = training_contents(session, chosen.target)
    else:
        raise InputError("a training session has no state", "leave out pairs")
    library = Library(name, contents, chosen)
    texts = {
        f"lib{name}.a": library.archive,
        f"{name}.h": sources.header(name, contents, chosen.name).encode(),
        "example.c": sources.example(name, contents).encode(),
    }
    files.make_folder(folder)
    for each in (*texts, f"{name}.weights"):
        files.require_writable(folder / each)
    with files.replaced(folder / f"{name}.weights") as file:
        library.weights.write(file, library.header)
    for each, text in texts.items():
        with files.replaced(folder / each) as file:
            file.write(text)


def _require_replaceable(path: Path, mark: bytes) -> None:
    """A project's folder may well have a `model.h` or an `example.c` of its own."""
    start = b""
    # Writing says better what is wrong with a path that cannot be read.
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_MARKED_BYTES)
    if start and mark not in start:
        raise InputError(
            f"{str(path)!r} exists, and no export wrote it",
            hint="move it away, or export to another folder",
        )
