"""Which files a model on disk names as its external data, found without reading any weight."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from benday import files
from benday.onnx_io.file import text, wire
from benday.onnx_io.file.serialized import locations_in


def named_by(model: Path) -> list[Path]:
    """A file that is absent or no model names none. One that cannot be read raises OSError."""
    if not model.is_file() or not model.stat().st_size:
        return []
    with (
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        contextlib.suppress(wire.Malformed, ValueError),
    ):
        format = text.format_seen(data[:64]) or text.format_of(model, data[:1])
        # A large data set in JSON is not worth parsing.
        if format and not (re.search(b"ir_?[vV]ersion", data) and re.search(b"location", data)):
            return []
        binary = text.parse(data[:], format).SerializeToString() if format else data
        return [model.parent / each for each in sorted(locations_in(binary)) if "\0" not in each]
    return []


def remove_unnamed(paths: Iterable[Path], folder: Path) -> None:
    """Delete those of these files that no model in the folder names, whatever its extension."""
    unnamed = {Path(os.path.realpath(path)) for path in paths}
    # A file that cannot be read may be a model that needs them.
    with contextlib.suppress(OSError):
        for model in folder.iterdir() if unnamed else ():
            if not files.is_draft(model):
                unnamed -= {Path(os.path.realpath(path)) for path in named_by(model)}
        for path in unnamed:
            path.unlink(missing_ok=True)
