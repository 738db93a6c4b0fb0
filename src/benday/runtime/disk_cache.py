"""A model's programs and packed weights in the on-disk cache."""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday.caching import entries
from benday.device import Backend, Block
from benday.memory.arena import ALIGNMENT
from benday.memory.executable import Executable
from benday.options import Options
from benday.runtime.program import Program
from benday.runtime.program_cache import KEPT_SPECIALIZATIONS, Guards, Specialization
from benday.runtime.session_memory import SessionMemory, Weight, parts

if TYPE_CHECKING:
    from benday.ir.types import Array, DType
    from benday.memory.plan import Plan

_SMALLEST_MAPPED = 1 << 24


class CachedProgram(NamedTuple):
    """A program that does a whole run by itself."""

    executable: Executable
    weights: tuple[tuple[str, int], ...]
    """Keys and sizes. They name the entry that holds the weights, which programs thereby share."""
    guards: Guards
    examples: dict[str, Array | tuple[DType, tuple[int, ...]]]
    """The inputs that it was compiled for: their values where those mattered, else their types."""

    def example_feeds(self) -> dict[str, Array]:
        return {
            name: np.broadcast_to(np.zeros((), x[0]), x[1]) if isinstance(x, tuple) else x
            for name, x in self.examples.items()
        }


class DiskCache:
    """What the cache holds for one model, whose contents `identity` stands for."""

    def __init__(self, identity: str, options: Options, memory: SessionMemory) -> None:
        self._model, self._memory = (identity, options, memory.backend.target), memory

    def _file(self, key: object) -> entries.Entry:
        return entries.Entry("programs", self._model, key)

    def get(self, key: object) -> Any:
        """The plain data that was put under `key`, or None."""
        contents = self._file(key).read()
        return None if contents is None else pickle.loads(contents)

    def put(self, key: object, value: Any) -> None:
        self._file(key).write(pickle.dumps(value))

    def save(self, key: object, specialization: Specialization, feeds: Mapping[str, Array]) -> None:
        """Add a program that was compiled for `feeds` to the list under `key`."""
        program, guards = specialization
        executable = program._executable
        if program._uses_variables or not _write_weights(program._weights, self._memory.backend):
            return
        telling = {*dict(guards.exact), *(x.name for x in executable.inputs if x.holds_sizes)}
        examples = {
            name: value if name in telling else (value.dtype, value.shape)
            for name, value in feeds.items()
            if isinstance(value, np.ndarray)
        }
        saved = CachedProgram(executable, _listed(program._weights), guards, examples)
        others = [
            other
            for other in self.get(key) or ()
            if (other.executable.formulas.without_example, other.guards)
            != (executable.formulas.without_example, guards)
        ]
        self.put(key, [saved, *others][:KEPT_SPECIALIZATIONS])

    def restore(
        self, saved: CachedProgram, feeds: Mapping[str, Any], plan: Callable[[], Plan]
    ) -> Specialization | None:
        """The program, if it serves `feeds` and its weights are still there."""
        memory, (executable, listed, guards, _) = self._memory, saved
        arrays = guards.arrays_from(feeds)
        if arrays is None or executable.values_for(arrays) is None:
            return None
        found = {key: weight for key, _ in listed if (weight := memory.weights.get(key))}
        if len(found) < len(listed):
            block = _contents(_weights_file(listed), memory.backend)
            if block is None:
                return None
            keys, sizes = zip(*sorted(listed), strict=True)
            for key, part in zip(keys, parts(block, sizes), strict=True):
                found.setdefault(key, Weight(key, part))
        memory.weights.update(found)
        weights = [found[key] for key, _ in listed]
        return Specialization(Program(executable, memory, weights, functools.cache(plan)), guards)


def _listed(weights: Sequence[Weight]) -> tuple[tuple[str, int], ...]:
    return tuple((weight.key, weight.block.size) for weight in weights)


def _weights_file(listed: Sequence[tuple[str, int]]) -> entries.Entry:
    return entries.Entry("programs", sorted(listed))


def _write_weights(weights: Sequence[Weight], backend: Backend[Any]) -> bool:
    """Whether the cache holds these weights now, in the order of their keys."""
    if not weights:
        return True
    entry = _weights_file(_listed(weights))
    if opened := entry.open():
        opened[0].close()
        return True
    ordered = (backend.download(x.block) for x in sorted(weights, key=lambda x: x.key))
    return entry.write(*(x for data in ordered for x in (data, bytes(-data.size % ALIGNMENT))))


def _contents(entry: entries.Entry, backend: Backend[Block]) -> Block | None:
    """Entries are replaced or deleted, never changed, so a mapping stays whole."""
    if opened := entry.open():
        file, length = opened
        with contextlib.suppress(OSError), file:
            if length >= _SMALLEST_MAPPED:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return backend.upload(np.frombuffer(pages, np.uint8, length, entries.HEADER_BYTES))
            block = backend.allocate(length)
            with backend.mapped(block, discard=True) as room:
                return block if file.readinto(room) == length else None  # type: ignore[attr-defined]
    return None
