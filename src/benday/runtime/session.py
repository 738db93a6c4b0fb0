"""What inference and training sessions share: compiling programs, and keeping a few of them."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from benday.errors import InputError
from benday.options import Options
from benday.runtime.binding import Binding
from benday.runtime.feeds import Interface, ValueInfo
from benday.runtime.machine import usable_cpus
from benday.runtime.program import Program, compile_program
from benday.runtime.store import Store

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor
    from benday.ir.types import Array

KEPT_KEYS = 16
KEPT_VARIANTS = 16

_WARN_IF_PINNED, _WARN_ANYWAY = 5, 12

Item = TypeVar("Item")
Found = TypeVar("Found")


def either_spelling(
    names: Sequence[str] | None,
    feeds: Mapping[str, Any] | None,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any] | None,
) -> tuple[Sequence[str] | None, Mapping[str, Any]]:
    """The arguments of `run`, by Benday's keywords or by ONNX Runtime's."""
    given = input_feed if feeds is None else feeds
    if given is None:
        raise InputError("`run` has no feeds", "call it as run(None, {input name: array})")
    if not (names is None or output_names is None) or not (feeds is None or input_feed is None):
        raise InputError(
            "`run` is given an argument twice", "leave out output_names and input_feed"
        )
    return output_names if names is None else names, given


class Variants(Generic[Item]):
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
        self.items = (item, *(other for other in self.items if other is not item))[:KEPT_VARIANTS]


def pinning_nodes(ir: Ir) -> list[str]:
    return [f"node {name!r}" if name else "the compiler" for name in ir.symbols.pinned_by]


class Workshop:
    """Compiles a session's programs, one at a time, and keeps what is in use."""

    def __init__(self, options: Options, store: Store) -> None:
        self.options, self.store = options, store
        self.compilations = 0
        self.lock = threading.RLock()
        self.latest = threading.local()
        self.kept: dict[Hashable, Any] = {}
        _workshops.add(self)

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

    def compile(self, ir: Ir, outputs: Sequence[Tensor] | None = None) -> Program:
        with self.lock:
            program = compile_program(ir, self.options, self.store, outputs)
            self.compilations += 1
            return program

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs do not pickle. They are compiled or loaded again when they are needed."""
        return Workshop, (self.options, self.store)


_workshops: weakref.WeakSet[Workshop] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    for workshop in _workshops:
        workshop.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)


class Session:
    """A subclass sets `_interface`, and keeps nothing that does not pickle outside `_workshop`."""

    _interface: Interface

    def __init__(self, threads: int | None, options: Options | None) -> None:
        if threads is not None and (
            not isinstance(threads, int | np.integer) or isinstance(threads, bool) or threads < 1
        ):
            raise InputError(f"threads cannot be {threads!r}", "give a positive number, or None")
        if options is not None and not isinstance(options, Options):
            raise InputError(
                f"options cannot be a {type(options).__name__}", hint="give a benday.Options"
            )
        store = Store(usable_cpus() if threads is None else int(threads))
        self._workshop = Workshop(options or Options(), store)

    @property
    def threads(self) -> int:
        return self._workshop.store.threads

    @property
    def options(self) -> Options:
        return self._workshop.options

    @property
    def compilations(self) -> int:
        """How many programs this session has compiled or loaded, segments included."""
        return self._workshop.compilations

    @property
    def program(self) -> Program:
        """The `Program` that this thread ran or compiled last."""
        program: Program | None = getattr(self._workshop.latest, "program", None)
        if program is None:
            raise InputError("this thread has no program yet", "call `run` or `compile` first")
        return program

    def get_inputs(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.inputs]

    def get_outputs(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.outputs]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.overridable]

    def _bound(
        self,
        key: Hashable,
        values: Mapping[str, Array],
        build: Callable[[], Ir | tuple[Ir, Sequence[Tensor]]],
    ) -> tuple[Program, Binding, tuple[Array, ...]]:
        """A program kept under `key` that serves `values`, with the arguments for its `run`.

        If there is none, `build` gives an `Ir` whose inputs are named in `values`, and may give
        the outputs to compute beside it.
        """
        workshop = self._workshop
        variants: Variants[tuple[Program, list[str]]] = workshop.keep(key, Variants)

        def fit(item: tuple[Program, list[str]]) -> tuple[Program, Binding, Any] | None:
            program, names = item
            arrays = tuple([values[name] for name in names])
            binding = program.bind(arrays)
            return None if binding is None else (program, binding, arrays)

        found = variants.find(fit)
        if found is None:
            with workshop.lock:
                found = variants.find(fit)
                if found is None:
                    built = build()
                    ir, outputs = built if isinstance(built, tuple) else (built, None)
                    item = workshop.compile(ir, outputs), [x.name for x in ir.main.inputs]
                    variants.add(item, pinning_nodes(ir))
                    found = fit(item)
                    assert found is not None
        workshop.latest.program = found[0]
        return found
