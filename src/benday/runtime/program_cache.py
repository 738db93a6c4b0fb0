"""A session's compiled programs, and the choice of one for some feeds."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from benday.ir.types import FLOAT32
from benday.options import Options
from benday.runtime.compile import compile_program
from benday.runtime.device_arrays import ARRAYS
from benday.runtime.program import Call, Program
from benday.runtime.replanning import Replan, examples_of, planner
from benday.runtime.session_memory import SessionMemory

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor
    from benday.ir.types import Array, DType

KEPT_KEYS = 16
KEPT_SPECIALIZATIONS = 16

_WARN_IF_PINNED, _WARN_ANYWAY = 5, 12

Item = TypeVar("Item")
Found = TypeVar("Found")


class Guards(NamedTuple):
    """What a program asks of its inputs, besides the shapes that `Program.bind` checks."""

    inputs: tuple[tuple[str, DType], ...]
    exact: tuple[tuple[str, tuple[tuple[int, ...], bytes]], ...] = ()
    """Inputs that were compiled in as constants."""
    whole_numbers: tuple[str, ...] = ()
    """Inputs of floats that give sizes."""
    carriers: tuple[tuple[str, DType], ...] = ()
    """Inputs that are unrounded, which the program takes as float32, and their arrays' types."""

    def arrays_from(self, values: Mapping[str, Any]) -> tuple[Array, ...] | None:
        """The program's inputs, if `values` pass."""
        if self.carriers:
            if any(getattr(values.get(name), "dtype", None) != x for name, x in self.carriers):
                return None
            values = {**values, **{name: values[name].view(FLOAT32) for name, _ in self.carriers}}
        arrays = []
        for name, dtype in self.inputs:
            array: Any = values.get(name)
            if type(array) not in ARRAYS or array.dtype != dtype:
                return None
            arrays.append(array)
        for name, content in self.exact:
            if (values[name].shape, np.asarray(values[name]).tobytes()) != content:
                return None
        for name in self.whole_numbers:
            if not all(x.is_integer() for x in np.ravel(values[name]).tolist()):
                return None
        return tuple(arrays)


class Specialization(NamedTuple):
    """A program, with its guards."""

    program: Program
    guards: Guards

    @staticmethod
    def of(program: Program, ir: Ir) -> Specialization:
        """One that asks only for the types of the inputs."""
        return Specialization(program, Guards(tuple((x.name, x.dtype) for x in ir.main.inputs)))

    def examples(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What planning it again needs of the values that it was compiled for."""
        sizes = (x.name for x in self.program._executable.inputs if x.holds_sizes)
        return examples_of(values, {*dict(self.guards.exact), *sizes})

    def plan_again_by(self, replan: Replan, values: Mapping[str, Any], note: Any = None) -> None:
        """Let a fresh program be explained in the same way as one from the disk cache."""
        self.program._replan = planner(replan, self.examples(values), note)

    def fit(self, values: Mapping[str, Any]) -> Call | None:
        arrays = self.guards.arrays_from(values)
        if arrays is None:
            return None
        binding = self.program.bind(arrays)
        return None if binding is None else Call(self.program, binding, arrays)


class Specializations(Generic[Item]):
    """What has been compiled for one purpose, for different shapes. The latest used comes first.

    Readers take no lock: `items` is only ever replaced.
    """

    def __init__(self) -> None:
        self.items: tuple[Item, ...] = ()
        self._added = 0
        self._warned = False

    def find(self, fit: Callable[[Item], Found | None]) -> Found | None:
        for position, item in enumerate(self.items):
            found = fit(item)
            if found is not None:
                if position:
                    self.put_first(item)
                return found
        return None

    def add(self, item: Item, pinned_by: Sequence[str]) -> None:
        self.put_first(item)
        self._added += 1
        if not self._warned and self._added >= (_WARN_IF_PINNED if pinned_by else _WARN_ANYWAY):
            self._warned = True
            culprits = ", ".join(list(dict.fromkeys(pinned_by))[:4])
            cause = f"because of {culprits}" if pinned_by else "because they lower differently"
            warnings.warn(
                f"the model has been compiled {self._added} times, for new shapes or values, "
                f"{cause}; padding the inputs to a few sizes avoids this",
                RuntimeWarning,
                stacklevel=2,
            )

    def put_first(self, item: Item) -> None:
        self.items = (item, *(other for other in self.items if other is not item))[
            :KEPT_SPECIALIZATIONS
        ]


def pinning_nodes(ir: Ir) -> list[str]:
    return [f"node {name!r}" if name else "the compiler" for name in ir.symbols.pinned_by]


class ProgramCache:
    """Compiles a session's programs, one at a time, and keeps what is in use."""

    def __init__(self, options: Options, memory: SessionMemory) -> None:
        self.options, self.memory = options, memory
        self.compilations = 0
        self.lock = threading.RLock()
        self.latest = threading.local()
        self.kept: dict[Hashable, Any] = {}
        _caches.add(self)

    def keep(self, key: Hashable, make: Callable[[], Item]) -> Item:
        """The object under `key`, made if there is none. The one used longest ago makes way."""
        item: Item | None = self.kept.get(key)
        if item is None:
            item = self.kept.setdefault(key, make())
            for stale in list(self.kept)[:-KEPT_KEYS]:
                self.kept.pop(stale, None)
        elif len(self.kept) == KEPT_KEYS:
            self.kept[key] = self.kept.pop(key, item)
        return item

    def select(
        self,
        specializations: Specializations[Item],
        fit: Callable[[Item], Found | None],
        compile: Callable[[], Found],
    ) -> Found:
        """The one way to a program: the first item that fits, or else what `compile` gives.

        `compile` runs under the lock, and adds to `specializations` whatever is worth keeping.
        """
        found = specializations.find(fit)
        if found is not None:
            return found
        with self.lock:
            # Another thread may have compiled it while this one waited.
            return specializations.find(fit) or compile()

    def compile(
        self,
        ir: Ir,
        outputs: Sequence[Tensor] | None = None,
        *,
        cached: bool = False,
        feed_random: bool = False,
    ) -> Program:
        with self.lock:
            program = compile_program(
                ir, self.options, self.memory, outputs, cached=cached, feed_random=feed_random
            )
            self.compilations += 1
            return program

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs do not pickle. They are compiled or loaded again when they are needed."""
        return ProgramCache, (self.options, self.memory)


_caches: weakref.WeakSet[ProgramCache] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    for program_cache in _caches:
        program_cache.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
