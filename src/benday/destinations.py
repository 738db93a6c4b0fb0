"""Refusing, before any long work, a file that the work could not or must not write."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from benday import files
from benday.errors import InputError


def check_destination(
    output: Path, *sources: Path, model: Path | None = None, saves_model: bool = False
) -> None:
    """`sources` are the files that the work reads, besides `model` and its external data.

    With `saves_model`, `output` is to hold that model, so it may replace it, and the format that
    its name asks for must be able to hold it.
    """
    files.require_writable(output)
    read = list(sources)
    if model is not None:
        from benday.onnx_io.file.data_files import named_by

        read += [] if saves_model else [model]
        # Loading says better what is wrong with a model that cannot be read.
        with contextlib.suppress(OSError):
            read += named_by(model)
    if any(_same(output, source) for source in read):
        raise InputError(
            f"{str(output)!r} is read by this command, and would be overwritten",
            hint="choose another name",
        )
    if model is not None and saves_model:
        from benday.onnx_io.file.writer import require_format

        require_format(model, output)


def _same(first: Path, second: Path) -> bool:
    """Names can differ in more than links, as where case does not count."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)
