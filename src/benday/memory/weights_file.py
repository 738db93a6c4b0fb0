"""The weights file of a library: a header, an index in JSON, the weights, then the variables.

Only Python reads the index. By it, any later release finds the variables that C has saved.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, BinaryIO

import numpy as np
import xxhash

from benday.errors import CheckpointError
from benday.ir.types import Array, Bytes, as_dtype
from benday.memory.arena import aligned

VERSION = 1
HEADER_WORDS = 8
MAGIC = b"benday weights\n\0"


class Place(IntEnum):
    """Of the header's words, which are little-endian."""

    MAGIC = 0
    VERSION = 2
    SIZE = 3
    IDENTITY = 4
    """Two words: a digest of the library's code, the index and the weights."""
    INDEX_BYTES = 6
    VARIABLES_START = 7


class WeightsFile:
    """One that is about to be written. `facts` are for whoever reads its variables."""

    def __init__(
        self, weights: Sequence[Bytes], variables: Mapping[str, Array], facts: Mapping[str, Any]
    ) -> None:
        starts = [0, *itertools.accumulate(aligned(x.nbytes) for x in variables.values())]
        listed = {
            name: {"dtype": x.dtype.name, "shape": x.shape, "offset": start}
            for (name, x), start in zip(variables.items(), starts, strict=False)
        }
        index = np.frombuffer(json.dumps({"variables": listed, **facts}).encode(), np.uint8)
        self._fixed = [index, *weights]
        self._parts = [*self._fixed, *(x.reshape(-1).view(np.uint8) for x in variables.values())]
        sizes = (aligned(part.size) for part in self._parts)
        _, *offsets, self._size = itertools.accumulate(sizes, initial=8 * HEADER_WORDS)
        self.weights, self.variables = offsets[: len(weights)], offsets[len(weights) :]
        self.variables_start = self._size - starts[-1]

    def header(self, code: bytes) -> list[int]:
        digest = xxhash.xxh3_128(code)
        for part in self._fixed:
            digest.update(part.data)
        magic, identity = (np.frombuffer(x, "<i8").tolist() for x in (MAGIC, digest.digest()))
        return [*magic, VERSION, self._size, *identity, self._fixed[0].size, self.variables_start]

    def write(self, file: BinaryIO, header: Sequence[int]) -> None:
        file.write(np.array(header, "<i8").tobytes())
        for part in self._parts:
            file.writelines([part.data, bytes(aligned(part.size) - part.size)])


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The variables and the facts."""
    where = repr(os.fspath(path))
    try:
        contents = np.memmap(path, np.uint8, "r")
        if contents[: len(MAGIC)].tobytes() != MAGIC:
            raise CheckpointError(
                f"{where} is no weights file of an exported library",
                hint="give one that its `save` wrote; a checkpoint is for load_checkpoint",
            )
        header = np.ndarray(HEADER_WORDS, "<i8", contents).tolist()
        if header[Place.VERSION] != VERSION:
            raise CheckpointError(
                f"{where} has version {header[Place.VERSION]}, but this Benday reads {VERSION}",
                hint="load it with the Benday that exported the library, or a newer one",
            )
        if header[Place.SIZE] != contents.size:
            raise ValueError(f"it has {contents.size} bytes, not {header[Place.SIZE]}")
        facts = json.loads(contents[8 * HEADER_WORDS :][: header[Place.INDEX_BYTES]].tobytes())
        stored = contents[header[Place.VARIABLES_START] :]
        return {
            name: np.ndarray(x["shape"], as_dtype(x["dtype"]), stored, x["offset"]).copy()
            for name, x in facts.pop("variables").items()
        }, facts
    except OSError as error:
        raise CheckpointError(f"cannot read {where}: {error.strerror}", "check the path") from error
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"{where} is cut short or damaged: {error}", "copy it again"
        ) from error
