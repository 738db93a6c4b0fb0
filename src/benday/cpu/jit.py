"""From routines to object code, and from object code to addresses in this process."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from llvmlite import binding

from benday.caching import entries
from benday.cpu.target import CpuTarget, host_arm_features
from benday.machine import cache_sizes
from benday.meanwhile import Meanwhile

if TYPE_CHECKING:
    from benday.cpu.codegen.builder import Routine

_MATHS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "erf", "erfc", "fmod", "fma"),
    *("floor", "ceil", "trunc", "rint", "nearbyint", "round", "roundeven", "ldexp"),
)
C_FUNCTIONS = (
    *("memcpy", "memmove", "memset", "bzero", "fegetenv", "fesetenv"),
    *("clock_gettime", "sched_yield"),
    *(f"pthread_mutex_{name}" for name in ("init", "lock", "unlock")),
    *(f"pthread_cond_{name}" for name in ("init", "wait", "broadcast")),
    *(name + suffix for name in _MATHS for suffix in ("", "f")),
)
"""All that kernels and the driver may call."""

_KEPT_ROUTINES = 2048
_recent: collections.OrderedDict[tuple[str, CpuTarget], bytes] = collections.OrderedDict()

# LLVM compiles on one thread at a time, and a fork must not copy it in the middle of that.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def host_target() -> CpuTarget:
    """This processor. A copy with other `lanes` or `registers` also runs on it."""
    triple, name = binding.get_process_triple(), binding.get_host_cpu_name()
    features, cache = binding.get_host_cpu_features().flatten(), cache_sizes().get(2)
    if triple.startswith("aarch64") and "linux" in triple:
        features += f",{host_arm_features()}"
    return CpuTarget.with_features(triple, name, features, cache or CpuTarget.cache)


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def _source(routine: Routine, target: CpuTarget) -> str:
    from llvmlite import ir as llvm

    written = llvm.Module()
    written.triple = target.triple
    routine.emit(written, target)
    return str(written)


@contextlib.contextmanager
def _module(name: str, text: str, target: CpuTarget) -> Iterator[tuple[Any, Any]]:
    # A context of its own takes the module's types and constants with it when it goes.
    with _lock, binding.create_context() as context:
        machine = _machine(target.triple, target.cpu, target.features)
        with _parsed(name, text, machine, context) as module:
            yield machine, module


def _parsed(name: str, text: str, machine: Any, context: Any) -> Any:
    """A module whose one function has its variables in registers."""
    module = binding.parse_assembly(text, context)
    module.data_layout = str(machine.target_data)
    module.verify()
    with (
        binding.create_pipeline_tuning_options() as tuning,
        binding.create_pass_builder(machine, tuning) as builder,
        binding.create_new_function_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.run(module.get_function(name), builder)
    return module


def assembly(routine: Routine, target: CpuTarget) -> str:
    """The routine's instructions, for people to read."""
    with _module(routine.name, _source(routine, target), target) as (machine, module):
        return str(machine.emit_assembly(module))


def compile_routines(
    routines: Iterable[Routine], target: CpuTarget, *, on_disk: bool = False
) -> dict[str, bytes]:
    """Object files, by name, for the routines and all that they need."""
    return _object_files(_with_needs(routines), target, on_disk)


def linked_object(
    routines: Iterable[Routine], target: CpuTarget, public: Collection[str], more: str
) -> bytes:
    """One object file, which shows only the `public` names.

    `more` is LLVM assembly for what is no routine.
    """
    with _lock, binding.create_context() as context, binding.parse_assembly(more, context) as whole:
        machine = _machine(target.triple, target.cpu, target.features)
        whole.triple, whole.data_layout = target.triple, str(machine.target_data)
        for routine in _with_needs(routines):
            whole.link_in(_parsed(routine.name, _source(routine, target), machine, context))
        for value in (*whole.functions, *whole.global_variables):
            if not (value.is_declaration or value.name in public):
                value.linkage = "internal"
        return bytes(machine.emit_object(whole))


def _with_needs(routines: Iterable[Routine]) -> list[Routine]:
    distinct: dict[str, Routine] = {}
    pending = list(routines)
    for routine in pending:
        if routine.name not in distinct:
            distinct[routine.name] = routine
            pending += routine.needs
    return list(distinct.values())


def _object_files(routines: list[Routine], target: CpuTarget, on_disk: bool) -> dict[str, bytes]:
    def entry(name: str) -> entries.Entry:
        return entries.Entry("kernels", name, target)

    # Not keyed by the routine, whose body refers to its graph and would keep the weights alive.
    images = {x.name: _recent.pop((x.name, target), b"") for x in routines}
    if on_disk:
        images = {name: image or entry(name).read() or b"" for name, image in images.items()}
    for name, image in _compiled([x for x in routines if not images[x.name]], target):
        images[name] = image
        if on_disk:
            entry(name).write(image)
    with _lock:
        _recent.update({(name, target): image for name, image in images.items()})
        while len(_recent) > _KEPT_ROUTINES:
            _recent.popitem(last=False)
    return images


def _compiled(routines: list[Routine], target: CpuTarget) -> Iterator[tuple[str, bytes]]:
    """While LLVM compiles one routine, without the GIL, this thread writes the next."""
    sources = (_source(routine, target) for routine in routines)
    text = next(sources, "")
    for routine in routines:
        with _module(routine.name, text, target) as (machine, module):
            with Meanwhile(functools.partial(machine.emit_object, module)) as emission:
                text = next(sources, "")
            image = bytes(emission.result())
        yield routine.name, image


class Library:
    """Loaded object files. `library[name]` is an address, valid for as long as this object is."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        builder = binding.JITLibraryBuilder().add_current_process()
        for name, image in objects.items():
            builder.add_object_img(image).export_symbol(name)
        with _lock:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            # An engine of its own, because an engine never quite forgets a library.
            engine = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            self._tracker = builder.link(engine, "program")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def load(routine: Routine, target: CpuTarget | None = None) -> Any:
    """The routine as a function that Python can call. Pointers are passed as integers."""
    import numpy as np

    def c_type(dtype: Any) -> Any:
        return ctypes.c_void_p if dtype.hasobject else np.ctypeslib.as_ctypes_type(dtype)

    library = Library(compile_routines([routine], target or host_target()))
    returns = None if routine.returns is None else c_type(routine.returns)
    function: Any = ctypes.CFUNCTYPE(returns, *map(c_type, routine.parameters))(
        library[routine.name]
    )
    function.library = library
    return function
