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
    from benday.memory.weights import Recipe


class Weight:
    """Bytes that stay at one address. Those made from variables are made again when stale."""

    def __init__(self, key: str, data: Bytes, recipe: Recipe | None = None) -> None:
        self.key, self.data, self.recipe, self.stale = key, data, recipe, recipe is not None


class Store:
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
        self._homes: dict[str, Array] = {}
        self._unseeded = False
        _stores.add(self)

    def seed(self, seed: int | None) -> None:
        """Seed the random operators. With None, each fork or copy gets new entropy too."""
        self._unseeded = seed is None
        # Hashed, so that the draws of nearby seeds are not those of each other's nodes or trips.
        bits = os.urandom(8) if seed is None else hashlib.sha256(hex(seed).encode()).digest()
        value = np.frombuffer(bits, np.int64, 1).reshape(())
        self._first_values[RANDOM_SEED] = value.view
        if RANDOM_SEED in self._homes:
            self.write({RANDOM_SEED: value})

    def declare(self, ir: Ir) -> None:
        """Add the variables of `ir` that are not here yet. None is copied until it has to be."""
        for name, tensor in ir.main.variables.items():
            assert tensor.data is not None
            self._first_values.setdefault(name, tensor.data.read)

    def adopt(self, name: str, home: Array) -> None:
        """Add a variable that lives in this dense, aligned array."""
        self._first_values[name], self._homes[name] = home.view, home

    def names(self) -> list[str]:
        return list(self._first_values)

    def read(self, name: str) -> Array:
        """A copy of a variable."""
        with self.lock:
            return np.array(self._value(name), order="C")

    def write(self, values: Mapping[str, Any]) -> None:
        """Replace some variables: all of them, or none if any value does not fit."""
        with self.lock:
            checked = [(self.home(name), np.asarray(value)) for name, value in values.items()]
            for name, (home, value) in zip(values, checked):
                if value.shape != home.shape or not np.can_cast(value.dtype, home.dtype, "equiv"):
                    raise InputError(
                        f"variable {name!r} is {home.dtype.name}{list(home.shape)}, but the value "
                        f"for it is {value.dtype.name}{list(value.shape)}",
                        hint=f"give an array of that shape, cast with .astype({home.dtype.name!r})",
                    )
            self.changing(frozenset(values))
            for home, value in checked:
                home[...] = value

    def _value(self, name: str) -> Array:
        if name not in self._first_values:
            raise InputError(
                f"there is no variable named {name!r}", hint="use a name that the session lists"
            )
        return self._homes[name] if name in self._homes else self._first_values[name]()

    def home(self, name: str) -> Array:
        """The array that programs read and write."""
        with self.lock:
            if name not in self._homes:
                value = np.asarray(self._value(name))
                home = allocate(value.nbytes).view(value.dtype).reshape(value.shape)
                home[...] = value
                self._homes[name] = home
            return self._homes[name]

    def changing(self, names: frozenset[str]) -> None:
        """Call this, with the lock held, before these variables are written."""
        for weight in list(self._fresh) if self._fresh else ():
            assert weight.recipe is not None
            if not names.isdisjoint(weight.recipe.variables):
                weight.stale = True
                self._fresh.remove(weight)

    def refresh(self, weight: Weight) -> None:
        assert weight.recipe is not None
        weight.recipe.fill(weight.data, self._value)
        self._fresh.add(weight)
        weight.stale = False

    def provide(self, recipes: Sequence[Recipe]) -> list[Weight]:
        """The weights, of which those that no program holds yet are made, in one block."""
        found = {x.key: weight for x in recipes if (weight := self.weights.get(x.key))}
        missing = [recipe for recipe in recipes if recipe.key not in found]
        require_memory(sum(recipe.size for recipe in missing), "the weights", ModelError)
        for recipe in missing:
            if recipe.is_plain and recipe.size >= LARGE:
                assert recipe.tensor.data is not None
                value = recipe.tensor.data.read()
                # A table, of which a run may read only a few rows, is best left where it is.
                if value.flags.c_contiguous and value.flags.aligned:
                    found[recipe.key] = Weight(recipe.key, value.reshape(-1).view(np.uint8))
        missing = [recipe for recipe in missing if recipe.key not in found]
        block = allocate(sum(aligned(recipe.size) for recipe in missing))
        for recipe in missing:
            room, block = block[: recipe.size], block[aligned(recipe.size) :]
            if not recipe.variables:
                recipe.fill(room, self._value)
            found[recipe.key] = Weight(recipe.key, room, recipe if recipe.variables else None)
        self.weights.update(found)
        return [found[recipe.key] for recipe in recipes]

    def __getstate__(self) -> tuple[int, dict[str, Array], bool]:
        with self.lock:
            return self.threads, {name: self.read(name) for name in self.names()}, self._unseeded

    def __setstate__(self, state: tuple[int, dict[str, Array], bool]) -> None:
        threads, values, unseeded = state
        Store.__init__(self, threads)
        self._first_values = {name: value.view for name, value in values.items()}
        if unseeded:
            self.seed(None)


_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def _renew_after_fork() -> None:
    for store in _stores:
        store.lock = threading.RLock()
        if store._unseeded:
            store.seed(None)


os.register_at_fork(after_in_child=_renew_after_fork)
