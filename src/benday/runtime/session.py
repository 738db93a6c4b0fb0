"""What inference and training sessions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.machine import usable_cpus
from benday.options import Options
from benday.runtime.feeds import Interface
from benday.runtime.ports import ValueInfo
from benday.runtime.program import Program
from benday.runtime.program_cache import ProgramCache
from benday.runtime.session_memory import SessionMemory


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


def checked_names(names: Sequence[str]) -> tuple[str, ...] | None:
    """An empty list means the model's outputs, as it does to ONNX Runtime."""
    try:
        listed = tuple(names)
        "".join(listed)
    except TypeError:
        listed = None
    if listed is None or isinstance(names, str):
        raise InputError(f"the outputs cannot be {names!r:.60}", "give a list of names, or None")
    return listed or None


class Session:
    """A subclass sets `_interface`, and keeps nothing that does not pickle outside its programs."""

    _interface: Interface

    def __init__(self, threads: int | None, options: Options | None, device: str) -> None:
        if threads is not None and (
            not isinstance(threads, int | np.integer) or isinstance(threads, bool) or threads < 1
        ):
            raise InputError(f"threads cannot be {threads!r}", "give a positive number, or None")
        if options is not None and not isinstance(options, Options):
            raise InputError(
                f"options cannot be a {type(options).__name__}", hint="give a benday.Options"
            )
        memory = SessionMemory(usable_cpus() if threads is None else int(threads), device)
        self._program_cache = ProgramCache(options or Options(), memory)

    @property
    def threads(self) -> int:
        return self._program_cache.memory.threads

    @property
    def device(self) -> str:
        return self._program_cache.memory.device

    @property
    def options(self) -> Options:
        return self._program_cache.options

    @property
    def compilations(self) -> int:
        """How many programs this session has compiled or loaded, segments included."""
        return self._program_cache.compilations

    @property
    def program(self) -> Program:
        """The `Program` that this thread ran or compiled last."""
        program: Program | None = getattr(self._program_cache.latest, "program", None)
        if program is None:
            raise InputError("this thread has no program yet", "call `run` or `compile` first")
        return program

    def get_inputs(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.inputs]

    def get_outputs(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.outputs]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return [port.info for port in self._interface.overridable]
