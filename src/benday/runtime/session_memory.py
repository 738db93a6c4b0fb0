"""What a session's programs share: its back end, and the variables and packed weights on it."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from benday.device import Accelerator, Backend, Block, open_device
from benday.errors import InputError, ModelError
from benday.ir.types import Array, Bytes, DType
from benday.machine import require_memory
from benday.memory.arena import aligned
from benday.onnx_io import RANDOM_SEED
from benday.runtime.random_stream import RandomStream, seed_bits

if TYPE_CHECKING:
    from benday.ir.graph import Ir
    from benday.memory.weights import WeightInitializer
    from benday.runtime.program import Program


_LARGE_TABLE = 1 << 17

Pack: TypeAlias = tuple[tuple[str, int], ...]
"""The keys and sizes of the weights in one entry of the disk cache, which is named by them."""


class Weight:
    """Bytes that stay in one block. Those made from variables are made again when stale."""

    def __init__(
        self, key: str, block: Block, initializer: WeightInitializer | None = None, pack: Pack = ()
    ) -> None:
        self.key, self.block, self.initializer = key, block, initializer
        self.stale = initializer is not None
        self.pack = pack
        """Where the disk cache has it, if it does."""


class Storage(NamedTuple):
    """A dense array on the device."""

    block: Block
    dtype: DType
    shape: tuple[int, ...]

    def array(self, data: Bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, data)


class SessionMemory:
    """Variables by name, and weights by key. A weight lives for as long as some program holds it.

    A variable takes memory on the device only once something needs its storage.
    """

    def __init__(self, threads: int = 1, device: str = "cpu") -> None:
        self.device = device
        self.backend: Backend[Any] = open_device(device, threads)
        self.accelerator = self.backend if isinstance(self.backend, Accelerator) else None
        self.threads = min(threads, self.backend.most_threads)
        self.lock = threading.RLock()
        """Held by whoever reads or writes variables."""
        self.weights: weakref.WeakValueDictionary[str, Weight] = weakref.WeakValueDictionary()
        self.programs: weakref.WeakKeyDictionary[Program, None] = weakref.WeakKeyDictionary()
        """Those that are in use, the oldest first."""
        self._fresh: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._first_values: dict[str, Callable[[], Array]] = {}
        self._storages: dict[str, Storage] = {}
        self.random = RandomStream()
        _memories.add(self)

    def seed(self, seed: int) -> None:
        """Seed the programs that draw from variables, as in training, and not from `random`."""
        value = seed_bits(seed)
        self._first_values[RANDOM_SEED] = value.view
        if RANDOM_SEED in self._storages:
            self.write({RANDOM_SEED: value})

    def declare(self, ir: Ir) -> None:
        """Add the variables of `ir` that are not here yet. None is copied until it has to be."""
        for name, tensor in ir.main.variables.items():
            assert tensor.data is not None
            self._first_values.setdefault(name, tensor.data.read)

    def declare_values(self, values: Mapping[str, Array]) -> None:
        """As `declare`, for variables with these first values."""
        for name, value in values.items():
            self._first_values.setdefault(name, np.asarray(value).view)

    def adopt(self, name: str, storage: Storage) -> None:
        """Add a variable that lives in this aligned storage."""
        self._storages[name] = storage

    def names(self) -> list[str]:
        return list(self._first_values | self._storages)

    def read(self, name: str) -> Array:
        """A copy of a variable."""
        with self.lock:
            return np.array(self._value(name), order="C")

    def peek(self, name: str) -> Array:
        """A variable's dense value, which may be no copy: read it before the variable changes."""
        storage = self.storage(name)
        return storage.array(self.backend.download(storage.block))

    @contextlib.contextmanager
    def mapped(self, storages: Sequence[Storage]) -> Iterator[list[Array]]:
        """Arrays whose changes reach the storages. See also `changing`."""
        with contextlib.ExitStack() as stack:
            yield [x.array(stack.enter_context(self.backend.mapped(x.block))) for x in storages]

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
                self._overwrite(storage, value)

    def _overwrite(self, storage: Storage, value: Array) -> None:
        with self.backend.mapped(storage.block, discard=True) as data:
            storage.array(data)[...] = value

    def _value(self, name: str) -> Array:
        if name in self._storages:
            return self.peek(name)
        if name not in self._first_values:
            raise InputError(
                f"there is no variable named {name!r}", hint="use a name that the session lists"
            )
        return self._first_values[name]()

    def storage(self, name: str) -> Storage:
        """What programs read and write."""
        with self.lock:
            if name not in self._storages:
                value = np.asarray(self._value(name))
                storage = Storage(self.backend.allocate(value.nbytes), value.dtype, value.shape)
                self._overwrite(storage, value)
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
        self._fill(weight.block, weight.initializer)
        self._fresh.add(weight)
        weight.stale = False

    def _fill(self, block: Block, initializer: WeightInitializer) -> None:
        with self.backend.mapped(block, discard=True) as room:
            initializer.fill(room, self._value)

    def provide(self, initializers: Sequence[WeightInitializer]) -> list[Weight]:
        """The weights, of which those that no program holds yet are made, in one block."""
        found = {x.key: weight for x in initializers if (weight := self.weights.get(x.key))}
        missing = [x for x in initializers if x.key not in found]
        require_memory(
            sum(x.size for x in missing), "the weights", ModelError, self.backend.capacity
        )
        for each in missing:
            if each.is_plain and each.size >= _LARGE_TABLE:
                assert each.tensor.data is not None
                value = each.tensor.data.read()
                # A table, of which a run may read only a few rows, is best left where it is.
                if value.flags.c_contiguous and value.flags.aligned:
                    data = value.reshape(-1).view(np.uint8)
                    found[each.key] = Weight(each.key, self.backend.upload(data))
        missing = [x for x in missing if x.key not in found]
        sizes = [x.size for x in missing]
        block = self.backend.allocate(sum(map(aligned, sizes)))
        for each, part in zip(missing, parts(block, sizes), strict=True):
            if not each.variables:
                self._fill(part, each)
            found[each.key] = Weight(each.key, part, each if each.variables else None)
        self.weights.update(found)
        return [found[x.key] for x in initializers]

    def __getstate__(self) -> tuple[int, str, dict[str, Array], RandomStream]:
        with self.lock:
            values = {name: self.read(name) for name in self.names()}
            return self.threads, self.device, values, self.random

    def __setstate__(self, state: tuple[int, str, dict[str, Array], RandomStream]) -> None:
        threads, device, values, random = state
        SessionMemory.__init__(self, threads, device)
        self._first_values = {name: value.view for name, value in values.items()}
        self.random = random


def parts(block: Block, sizes: Sequence[int]) -> Iterator[Block]:
    """Blocks of these sizes that lie side by side in `block`, each of them aligned."""
    start = 0
    for size in sizes:
        yield block.part(start, size)
        start += aligned(size)


_memories: weakref.WeakSet[SessionMemory] = weakref.WeakSet()


def _renew_after_fork() -> None:
    for memory in _memories:
        memory.lock = threading.RLock()
        memory.random.renew()


os.register_at_fork(after_in_child=_renew_after_fork)
