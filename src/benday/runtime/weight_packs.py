"""Packed weights in the on-disk cache. A pack is one entry, and holds some of them side by side."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from benday.caching import entries
from benday.device import Backend, Block
from benday.memory.arena import aligned
from benday.runtime.session_memory import Pack, SessionMemory, Weight, parts

_SMALLEST_MAPPED = 1 << 21


def save(weights: Sequence[Weight], backend: Backend[Any]) -> list[Pack] | None:
    """The packs that hold these weights now, or None if they cannot be written.

    Only those that are in no pack yet are written, so a model's programs share theirs. Those that
    are made from variables are left out.
    """
    weights = [weight for weight in weights if weight.initializer is None]
    known = dict.fromkeys(weight.pack for weight in weights if weight.pack)
    packs = [pack for pack in known if _entry(pack).exists()]
    held = {key for pack in packs for key, _ in pack}
    rest = {weight.key: weight for weight in weights if weight.key not in held}
    if not rest:
        return packs
    pack = tuple((key, weight.block.size) for key, weight in rest.items())
    entry, length = _entry(pack), sum(aligned(size) for _, size in pack)
    if not (entry.exists() or entry.write_all(_pieces(rest.values(), backend), length)):
        return None
    for weight in rest.values():
        weight.pack = pack
    return [*packs, pack]


def load(
    keys: Collection[str], packs: Sequence[Pack], memory: SessionMemory
) -> dict[str, Weight] | None:
    """These weights, from the session's memory or else from the packs. None if one is gone."""
    found = {key: weight for key in keys if (weight := memory.weights.get(key))}
    missing = set(keys) - found.keys()
    for pack in packs:
        names, sizes = zip(*pack, strict=True)
        if missing.isdisjoint(names):
            continue
        if (block := _contents(_entry(pack), memory.backend)) is None:
            return None
        for key, part in zip(names, parts(block, sizes), strict=True):
            if key in missing:
                missing.remove(key)
                found[key] = memory.weights[key] = Weight(key, part, pack=pack)
    return found


def _entry(pack: Pack) -> entries.Entry:
    return entries.Entry("programs", pack)


def _pieces(weights: Collection[Weight], backend: Backend[Any]) -> Iterator[Any]:
    for weight in weights:
        yield backend.download(weight.block)
        yield bytes(aligned(weight.block.size) - weight.block.size)


def _contents(entry: entries.Entry, backend: Backend[Block]) -> Block | None:
    """Entries are replaced or deleted, never changed, so a mapping stays whole."""
    if opened := entry.open():
        file, length = opened
        with contextlib.suppress(OSError), file:
            if length >= _SMALLEST_MAPPED:
                pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
                # What has to come from the disk then comes in huge pages too.
                with contextlib.suppress(OSError, AttributeError):
                    pages.madvise(mmap.MADV_HUGEPAGE)
                return backend.upload(np.frombuffer(pages, np.uint8))
            block = backend.allocate(length)
            with backend.mapped(block, discard=True) as room:
                entries.read_fully(file, room, 0)
            return block
    return None
