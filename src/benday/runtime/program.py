"""A compiled program: binding it to shapes, running it, and looking into it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.memory.arena import lower_bound
from benday.memory.checker import check_placement
from benday.memory.executable import Executable, Footprint
from benday.runtime.feeds import require_fed
from benday.runtime.inspection import BufferInfo, KernelInfo, MemoryInfo, Timing
from benday.runtime.ports import Port
from benday.runtime.profiles import Profile, Visit
from benday.runtime.random_stream import Draws, Tally
from benday.runtime.session_memory import SessionMemory, Weight

if TYPE_CHECKING:
    from benday.ir.graph import Ir
    from benday.ir.types import Array
    from benday.memory.plan import Plan

Offered: TypeAlias = "Mapping[int, Array] | None"
"""Arrays that outputs may be written into: see `Loaded.run`."""

_KEPT_BINDINGS = 128
_KEPT_LAUNCHES = 1 << 14
"""Of all the kept bindings together, which grow with the program."""


class Binding(NamedTuple):
    """A program's numbers for one set of shapes."""

    footprint: Footprint
    arguments: Any
    """The back end's form of them."""


class Call(NamedTuple):
    """A program, ready to run on these arrays."""

    program: Program
    binding: Binding
    arrays: tuple[Array, ...]

    def run(self, draws: Draws | None = None, offered: Offered = None) -> list[Array]:
        return self.program.run(self.binding, self.arrays, draws, offered)

    def time_kernels(self, runs: int) -> Profile:
        return self.program.time_kernels(self.binding, self.arrays, runs)


class Program:
    """The compiler's result. Sizes are those of the shapes that it ran or was compiled for last."""

    def __init__(
        self,
        executable: Executable,
        memory: SessionMemory,
        weights: list[Weight],
        plan: Callable[[], Plan],
    ) -> None:
        self._executable, self._memory = executable, memory
        self._weights, self._plan = weights, plan
        self._replan: Callable[[], Plan] | None = None
        """Imports and plans its part of a model anew. A hand-written graph's program has none."""
        constants = [weight.block for weight in weights]
        variables = [memory.storage(name).block for name in executable.variables]
        self._loaded = memory.backend.load(executable, constants, variables)
        self._weight_bytes = sum(block.size for block in (*constants, *variables))
        self._derived = [weight for weight in weights if weight.initializer is not None]
        self._uses_variables = bool(variables or self._derived)
        self._sized = [n for n, each in enumerate(executable.inputs) if each.holds_sizes]
        self._bindings: dict[Any, Binding] = {}
        self._capacity = max(
            4, min(_KEPT_BINDINGS, _KEPT_LAUNCHES // (len(executable.kernels) + 1))
        )
        self._latest: Binding | None = None
        memory.programs[self] = None

    def bind(self, arrays: Sequence[Array]) -> Binding | None:
        """What `run` needs for inputs of these shapes, or None if they are not served."""
        key: tuple[Any, ...] = tuple([array.shape for array in arrays])
        if self._sized:
            key += tuple([np.asarray(arrays[position]).tobytes() for position in self._sized])
        binding = self._bindings.get(key)
        if binding is None:
            values = self._executable.values_for(arrays)
            if values is None:
                return None
            binding = self._new_binding(Footprint(self._executable, values))
            for stale in list(self._bindings)[: 1 - self._capacity]:
                self._bindings.pop(stale, None)
            self._bindings[key] = binding
        self._latest = binding
        return binding

    def _new_binding(self, footprint: Footprint) -> Binding:
        footprint.check(self._memory.backend.capacity)
        if self._executable.poison:
            lifetimes = self._executable.lifetimes
            check_placement(lifetimes, footprint.sizes, footprint.offsets, footprint.arena_bytes)
        return Binding(footprint, self._loaded.bind(footprint, self._memory.threads))

    def run(
        self,
        binding: Binding,
        arrays: Sequence[Array],
        draws: Draws | None = None,
        offered: Offered = None,
    ) -> list[Array]:
        """`arrays` must be dense, aligned, of the inputs' types and the bound shapes.

        `draws` are those of the run that this call is part of, if it is not the whole run.
        """
        if not self._executable.draws:
            return self._launch(binding, arrays, offered)
        if draws is None:
            with Draws(self._memory.random, Tally(1)) as own:
                return self.run(binding, arrays, own, offered)
        # Calls that take turns at the variables get their numbers in the same order.
        with self._turn():
            results = self._launch(binding, (*arrays, *draws.inputs()), offered)
            draws.advance()
        return results

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        return self._memory.lock if self._uses_variables else contextlib.nullcontext()

    def _launch(
        self, binding: Binding, arrays: Sequence[Array], offered: Offered = None
    ) -> list[Array]:
        if not self._uses_variables:
            return self._loaded.run(binding.arguments, arrays, offered)
        with self._memory.lock:
            for weight in self._derived:
                if weight.stale:
                    self._memory.refresh(weight)
            self._memory.changing(self._executable.written)
            return self._loaded.run(binding.arguments, arrays, offered)

    def timed(self, binding: Binding) -> tuple[Binding, Array]:
        """A binding whose runs add each kernel's nanoseconds and launches to a row of the array.

        The caller keeps the array for as long as it uses the binding.
        """
        timers = np.zeros((len(self._executable.kernels), 2), np.int64)
        return Binding(binding.footprint, self._loaded.timed(binding.arguments, timers)), timers

    @property
    def _footprint(self) -> Footprint:
        return self._latest.footprint if self._latest else self._executable.example_footprint()

    @property
    def ir(self) -> Ir:
        """The prepared `Ir`. Its ops show the decisions that the native code follows."""
        return self._plan().ir

    @property
    def memory(self) -> MemoryInfo:
        return self._memory_at(self._footprint)

    def _memory_at(self, footprint: Footprint) -> MemoryInfo:
        bound = lower_bound(self._executable.lifetimes, footprint.sizes)
        return MemoryInfo(footprint.arena_bytes, bound, self._weight_bytes)

    @property
    def kernels(self) -> list[KernelInfo]:
        values, ptx = self._footprint.values, getattr(self._loaded, "ptx", None)
        return [
            KernelInfo(
                *(x.kind, x.nodes, x.ops, values[x.operations], values[x.traffic], x.reason),
                ptx and functools.partial(ptx, number),
            )
            for number, x in enumerate(self._executable.kernels)
        ]

    @property
    def buffers(self) -> list[BufferInfo]:
        """The parts of the arena."""
        return self._buffers_at(self._footprint)

    def _buffers_at(self, footprint: Footprint) -> list[BufferInfo]:
        return [
            BufferInfo(offset, size, *record.kernels, record.tensors)
            for offset, size, record in zip(
                footprint.offsets, footprint.sizes, self._executable.buffers
            )
        ]

    def layout(self, name: str) -> list[Any]:
        """Disjoint regions that cover an input or weight, each with the layout that it has."""
        from benday.passes.regions import regions

        plan = self._plan()
        return list(regions(plan.ir, plan.requests, plan.outer, name))

    def profile(self, feeds: Mapping[str, Any], runs: int = 5) -> Profile:
        """Each kernel's median time over `runs` runs, after one to warm up. No variable changes."""
        ports = [Port(each.name, each.dtype, None) for each in self._executable.inputs]
        require_fed([port.name for port in ports], feeds)
        arrays = tuple(port.converted(feeds[port.name]) for port in ports)
        binding = self.bind(arrays)
        if binding is None:
            raise InputError(
                "this program does not serve feeds of these shapes",
                hint="run the session on them first, then profile session.program",
            )
        return self.time_kernels(binding, arrays, runs)

    def time_kernels(self, binding: Binding, arrays: Sequence[Array], runs: int) -> Profile:
        """As `profile`, with the arguments of `run`."""
        memory, counts = self._memory, []
        stand_ins = [
            np.array(x) if port.holds_sizes else np.broadcast_to(0, x.shape)
            for x, port in zip(arrays, self._executable.inputs, strict=True)
        ]
        if self._executable.draws:
            arrays = (*arrays, *memory.random.inputs(0))
        with self._turn():
            before = {name: memory.read(name) for name in self._executable.written}
            for _ in range(1 + max(runs, 1)):
                timed, timers = self.timed(binding)
                counts.append(timers)
                try:
                    self._launch(timed, arrays)
                finally:
                    memory.write(before)
        self._latest = binding
        timings = [
            Timing(kernel, int(launches), float(nanoseconds) / 1e9, self)
            for kernel, (nanoseconds, launches) in zip(self.kernels, np.median(counts[1:], axis=0))
        ]
        return Profile(Visit(self, timings, self._replan, self, binding.footprint, stand_ins))

    def __repr__(self) -> str:
        return f"<Program of {len(self._executable.kernels)} kernels>"
