"""What a session's programs share: variables, packed weights and spare memory."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cpu.driver.abi import MOST_THREADS
from benday.errors import InputError, ModelError
from benday.memory.arena import aligned
from benday.onnx_io import RANDOM_SEED
from benday.runtime.blocks import LARGE, Bytes, Recycler, allocate, require_memory

if TYPE_CHECKING:
    from benday.ir.graph import Ir
    from benday.ir.types import Array
    from benday.memory.weights import WeightInitializer


class Weight:
    """Bytes that stay at one address. Those made from variables are made again when stale."""

    def __init__(self, key: str, data: Bytes, initializer: WeightInitializer | None = None) -> None:
        self.key, self.data, self.initializer, self.stale = (
            key,
            data,
            initializer,
            initializer is not None,
        )


class SessionMemory:
    def __init__(self, threads: int = 1) -> None:
        self.threads = min(threads, MOST_THREADS)
        self.lock = threading.RLock()
        """Held by whoever reads or writes variables."""
        self.workspaces: list[tuple[int, int, Bytes]] = []
        """The free list: the size, address and bytes of each workspace that no call is using."""
        self.outputs = Recycler()
        self.weights: weakref.WeakValueDictionary[str, Weight] = weakref.WeakValueDictionary()
        self._fresh: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._first_values: dict[str, Callable[[], Array]] = {}
        self._storages: dict[str, Array] = {}
        self._unseeded = False
        _memories.add(self)

    def seed(self, seed: int | None) -> None:
        """Seed the random operators. With None, each fork or copy gets new entropy too."""
        self._unseeded = seed is None
        # Hashed, so that the draws of nearby seeds are not those of each other's nodes or trips.
        bits = os.urandom(8) if seed is None else hashlib.sha256(hex(seed).encode()).digest()
        value = np.frombuffer(bits, np.int64, 1).reshape(())
        self._first_values[RANDOM_SEED] = value.view
        if RANDOM_SEED in self._storages:
            self.write({RANDOM_SEED: value})

    def declare(self, ir: Ir) -> None:
        """Add the variables of `ir` that are not here yet. None is copied until it has to be."""
        for name, tensor in ir.main.variables.items():
            assert tensor.data is not None
            self._first_values.setdefault(name, tensor.data.read)

    def adopt(self, name: str, storage: Array) -> None:
        """Add a variable that lives in this dense, aligned array."""
        self._first_values[name], self._storages[name] = storage.view, storage

    def names(self) -> list[str]:
        return list(self._first_values)

    def read(self, name: str) -> Array:
        """A copy of a variable."""
        with self.lock:
            return np.array(self._value(name), order="C")

    def write(self, values: Mapping[str, Any]) -> None:
        """Replace some variables: all of them, or none if any value does not fit."""
        with self.lock:
            checked = [(self.storage(name), np.asarray(value)) for name, value in values.items()]
            for name, (storage, value) in zip(values, checked):
                if value.shape != storage.shape or not np.can_cast(
                    value.dtype, storage.dtype, "equiv"
                ):
                    raise InputError(
                        f"variable {name!r} is {storage.dtype.name}{list(storage.shape)}, but the "
                        f"value for it is {value.dtype.name}{list(value.shape)}",
                        hint="give an array of that shape, cast with "
                        f".astype({storage.dtype.name!r})",
                    )
            self.changing(frozenset(values))
            for storage, value in checked:
                storage[...] = value

    def _value(self, name: str) -> Array:
        if name not in self._first_values:
            raise InputError(
                f"there is no variable named {name!r}", hint="use a name that the session lists"
            )
        return self._storages[name] if name in self._storages else self._first_values[name]()

    def storage(self, name: str) -> Array:
        """The array that programs read and write."""
        with self.lock:
            if name not in self._storages:
                value = np.asarray(self._value(name))
                storage = allocate(value.nbytes).view(value.dtype).reshape(value.shape)
                storage[...] = value
                self._storages[name] = storage
            return self._storages[name]

    def changing(self, names: frozenset[str]) -> None:
        """Call this, with the lock held, before these variables are written."""
        for weight in list(self._fresh) if self._fresh else ():
            assert weight.initializer is not None
            if not names.isdisjoint(weight.initializer.variables):
                weight.stale = True
                self._fresh.remove(weight)

    def refresh(self, weight: Weight) -> None:
        assert weight.initializer is not None
        weight.initializer.fill(weight.data, self._value)
        self._fresh.add(weight)
        weight.stale = False

    def provide(self, initializers: Sequence[WeightInitializer]) -> list[Weight]:
        """The weights, of which those that no program holds yet are made, in one block."""
        found = {x.key: weight for x in initializers if (weight := self.weights.get(x.key))}
        missing = [initializer for initializer in initializers if initializer.key not in found]
        require_memory(sum(initializer.size for initializer in missing), "the weights", ModelError)
        for initializer in missing:
            if initializer.is_plain and initializer.size >= LARGE:
                assert initializer.tensor.data is not None
                value = initializer.tensor.data.read()
                # A table, of which a run may read only a few rows, is best left where it is.
                if value.flags.c_contiguous and value.flags.aligned:
                    found[initializer.key] = Weight(
                        initializer.key, value.reshape(-1).view(np.uint8)
                    )
        missing = [initializer for initializer in missing if initializer.key not in found]
        block = allocate(sum(aligned(initializer.size) for initializer in missing))
        for initializer in missing:
            room, block = block[: initializer.size], block[aligned(initializer.size) :]
            if not initializer.variables:
                initializer.fill(room, self._value)
            found[initializer.key] = Weight(
                initializer.key, room, initializer if initializer.variables else None
            )
        self.weights.update(found)
        return [found[initializer.key] for initializer in initializers]

    def __getstate__(self) -> tuple[int, dict[str, Array], bool]:
        with self.lock:
            return self.threads, {name: self.read(name) for name in self.names()}, self._unseeded

    def __setstate__(self, state: tuple[int, dict[str, Array], bool]) -> None:
        threads, values, unseeded = state
        SessionMemory.__init__(self, threads)
        self._first_values = {name: value.view for name, value in values.items()}
        if unseeded:
            self.seed(None)


_memories: weakref.WeakSet[SessionMemory] = weakref.WeakSet()


def _renew_after_fork() -> None:
    for memory in _memories:
        memory.lock = threading.RLock()
        if memory._unseeded:
            memory.seed(None)


os.register_at_fork(after_in_child=_renew_after_fork)
