"""A static library, in the `ar` format of GNU and System V."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Mapping, Sequence

_MAGIC = b"!<arch>\n"


def _member(name: str, contents: bytes) -> bytes:
    header = f"{name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(contents):<10}`\n"
    return header.encode() + contents + b"\n" * (len(contents) % 2)


def archive(objects: Mapping[str, tuple[bytes, Sequence[str]]]) -> bytes:
    """By its short file name, each object has its contents and the symbols that it defines."""
    members = [_member(name, contents) for name, (contents, _) in objects.items()]
    owners = {x: n for n, (_, symbols) in enumerate(objects.values()) for x in symbols}

    def index(start: int) -> bytes:
        """Linkers look for symbols only here."""
        offsets = list(itertools.accumulate(map(len, members), initial=start))
        numbers = struct.pack(
            f">{1 + len(owners)}I", len(owners), *(offsets[n] for n in owners.values())
        )
        return _member("", numbers + b"".join(symbol.encode() + b"\0" for symbol in owners))

    return b"".join([_MAGIC, index(len(_MAGIC) + len(index(0))), *members])
