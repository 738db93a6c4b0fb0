"""What tells one installation of Benday from another."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_LIBRARIES = ("onnx", "onnx_weekly"), ("ml_dtypes",)
"""Each under the names that it is distributed by."""


@functools.cache
def code_identity() -> str:
    """A digest of all that decides what a model compiles to, but for the model and the target."""
    records = _records()
    libraries = [_versions(names, records) for names in _LIBRARIES]
    sources = b"".join(_sources(_package()))
    if not (all(libraries) and sources):
        # Nothing tells one version of a frozen application from the next.
        return os.urandom(32).hex()
    versions = sys.version, np.__version__, libraries
    return xxhash.xxh3_128_hexdigest(repr(versions).encode() + sources)


def installed_versions(names: tuple[str, ...]) -> list[str]:
    """What tells apart the releases of a library that goes by these names. It is not imported."""
    return _versions(names, _records())


def _records() -> list[str]:
    """The names of the installers' records, such as `onnx-1.24.0.dist-info`."""
    folders = (folder or os.curdir for folder in sys.path)
    listed = (x for x in folders if os.path.isdir(x) and os.access(x, os.R_OK))
    return [name for folder in listed for name in os.listdir(folder) if name.endswith(".dist-info")]


def _versions(names: tuple[str, ...], records: list[str]) -> list[str]:
    """Importing the library would take longer than all the rest of a start from the cache."""
    if found := sorted(record for record in records if record.partition("-")[0] in names):
        return found
    # It finds eggs and archives too, but is itself slow to import.
    from importlib import metadata

    return [each.version for name in names for each in metadata.distributions(name=name)]


def _package() -> Traversable:
    if (folder := Path(__file__).parent.parent).is_dir():
        return folder
    from importlib import resources

    return resources.files("benday")


def _sources(package: Traversable) -> Iterator[bytes]:
    """The names and contents of the modules and their tables, from a folder or an archive."""
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc", ".json")):
            yield entry.name.encode() + entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry)
