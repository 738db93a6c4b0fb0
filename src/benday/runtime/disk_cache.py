"""A model's programs in the on-disk cache."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from benday.caching import entries
from benday.memory.executable import Executable
from benday.options import Options
from benday.runtime import weight_packs
from benday.runtime.program import Program
from benday.runtime.program_cache import KEPT_SPECIALIZATIONS, Guards, Specialization
from benday.runtime.replanning import Replan, planner
from benday.runtime.session_memory import Pack, SessionMemory, Weight

if TYPE_CHECKING:
    from benday.ir.graph import Ir
    from benday.ir.types import Array
    from benday.memory.plan import Plan


class _CachedProgram(NamedTuple):
    executable: Executable
    guards: Guards
    weights: list[str]
    """Their keys."""
    packs: list[Pack]
    derived: dict[str, bytes]
    """The pickled initializers of the weights that are made from variables."""
    scalars: dict[str, Array]
    """The first values of the variables that a session may lack."""
    examples: dict[str, Any]
    """The inputs that it was compiled for: their values where those mattered, else their types."""

    def is_like(self, other: _CachedProgram) -> bool:
        mine, others = self.executable.formulas, other.executable.formulas
        return (mine.without_example, self.guards) == (others.without_example, other.guards)


_Listed: TypeAlias = tuple[_CachedProgram | None, Any]


class DiskCache:
    """What the cache holds for one model, and any settings, which `identity` stands for.

    Under a key lies a list of programs, each with a *note*: plain data that its caller needs.
    """

    def __init__(self, identity: object, options: Options, memory: SessionMemory) -> None:
        self._model, self._memory = (identity, options, memory.backend.target), memory

    def _file(self, key: object) -> entries.Entry:
        return entries.Entry("programs", self._model, key)

    def get(self, key: object) -> Any:
        """The plain data that was put under `key`, or None."""
        contents = self._file(key).read()
        return None if contents is None else pickle.loads(contents)

    def put(self, key: object, value: Any) -> None:
        self._file(key).write(pickle.dumps(value))

    def save(
        self,
        key: object,
        specialization: Specialization | None,
        ir: Ir,
        values: Mapping[str, Any],
        note: Any,
    ) -> None:
        """Add the program that `ir` was compiled to for `values`. None is one that does nothing."""
        saved = specialization and self._cached(specialization, ir, values)
        if specialization is None:
            self.put(key, [(None, note)])
        elif saved is not None:
            listed: list[_Listed] = self.get(key) or []
            others = [each for each in listed if each[0] and not saved.is_like(each[0])]
            self.put(key, [(saved, note), *others][:KEPT_SPECIALIZATIONS])

    def _cached(
        self, specialization: Specialization, ir: Ir, values: Mapping[str, Any]
    ) -> _CachedProgram | None:
        from benday.runtime.pickling import pickled_initializer

        program, guards = specialization
        executable, weights = program._executable, program._weights
        if (packs := weight_packs.save(weights, self._memory.backend)) is None:
            return None
        derived = {x.key: pickled_initializer(x.initializer) for x in weights if x.initializer}
        variables = ir.main.variables.items()
        scalars = {name: x.data.read() for name, x in variables if x.data and not x.shape}
        keys, examples = [weight.key for weight in weights], specialization.examples(values)
        return _CachedProgram(executable, guards, keys, packs, derived, scalars, examples)

    def restore(
        self, key: object, values: Mapping[str, Any], replan: Replan
    ) -> Iterator[tuple[Specialization | None, Any]]:
        """The programs that serve `values` and whose weights are still there, with their notes."""
        listed: list[_Listed] = self.get(key) or []
        for saved, note in listed:
            if saved is None:
                yield None, note
                continue
            arrays = saved.guards.arrays_from(values)
            if arrays is None or saved.executable.values_for(arrays) is None:
                continue
            plan = planner(replan, saved.examples, note)
            if program := self._program(saved, functools.cache(plan)):
                program._replan = plan
                yield Specialization(program, saved.guards), note

    def _program(self, saved: _CachedProgram, plan: Callable[[], Plan]) -> Program | None:
        memory = self._memory
        constant = [key for key in saved.weights if key not in saved.derived]
        if (found := weight_packs.load(constant, saved.packs, memory)) is None:
            return None
        memory.declare_values(saved.scalars)
        needed = set(saved.executable.variables)
        for key, contents in saved.derived.items():
            found[key] = weight = memory.weights.get(key) or self._derived(key, contents)
            needed |= weight.initializer.variables if weight.initializer else set()
        if not needed.issubset(memory.names()):
            return None
        return Program(saved.executable, memory, [found[key] for key in saved.weights], plan)

    def _derived(self, key: str, pickled: bytes) -> Weight:
        initializer, memory = pickle.loads(pickled), self._memory
        weight = Weight(key, memory.backend.allocate(initializer.size), initializer)
        memory.weights[key] = weight
        return weight
