"""An inference session's runs with a `State`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from benday.errors import InputError, ShapeError
from benday.onnx_io.pairs import CannotAppend
from benday.runtime import device_arrays
from benday.runtime.feeds import clash
from benday.runtime.profiles import Profile
from benday.runtime.rerun import Rerun
from benday.runtime.state import State
from benday.segments.models import OnnxModel
from benday.segments.runner import Runner
from benday.segments.segment_cache import Fetch, Selected


class StateRunner:
    """`last_position` is a `Fetch`'s."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._fed_back: set[Fetch] = set()
        """Those for which no program appends in place."""

    def run(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool = False,
        on_device: bool = False,
    ) -> list[Any]:
        if getattr(state, "_interface", None) is not self._runner.interface:
            raise _foreign_state()
        count = len(state._unpaired_outputs if names is None else names)
        resident = range(0 if on_device else count, count + len(state._replaced))
        if accelerator := self._runner.program_cache.memory.accelerator:
            feeds = device_arrays.adopted(accelerator, feeds)
        with state._lock:
            was_empty = not state._values
            try:
                results = self._run_again(state, (names, last_position), feeds, resident)
                if results is None:
                    results = self._run_anew(state, names, feeds, last_position, resident)
                state._commit(results[count:], in_place=state._rerun is not None)
            except BaseException:
                state._roll_back(was_empty)
                raise
        return results[:count]

    def profile(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        runs: int,
        last_position: bool = False,
    ) -> Profile:
        if getattr(state, "_interface", None) is not self._runner.interface:
            raise _foreign_state()
        with state._lock:
            was_empty = not state._values
            try:
                fetch, values, appending = self._next_run(state, names, feeds, last_position)
                if appending and (call := appending[1]):
                    return call.time_kernels(runs)
                return self._runner.profile(fetch, device_arrays.on_host(values), runs)
            finally:
                state._roll_back(was_empty)

    def _run_again(
        self, state: State, key: object, feeds: Mapping[str, Any], resident: range
    ) -> list[Any] | None:
        if state._rerun is None or state._rerun[0] != key or type(feeds) is not dict:
            return None
        if not state._values.keys().isdisjoint(feeds.keys()):
            return None
        self._runner.program_cache.latest.program = state._rerun[1].program
        return state._rerun[1](state._changing(feeds), resident)

    def _run_anew(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool,
        resident: range,
    ) -> list[Any]:
        """In place if a program can do that, and else with the state's tensors as plain feeds."""
        fetch, values, appending = self._next_run(state, names, feeds, last_position)
        if appending is None:
            resident = range(resident.start, resident.stop + len(state._growing))
            return self._runner.run(fetch, values, (), resident)
        segment, call = appending
        assert segment.specialization is not None and call is not None
        changing = values.keys() - {pair.input for pair in state._growing}
        state._rerun = (names, last_position), Rerun(call, segment.specialization.guards, changing)
        offered = device_arrays.offers(state._accelerator, call.binding.footprint, resident)
        return call.run(None, offered)

    def _next_run(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool,
    ) -> tuple[Fetch, dict[str, Any], Selected | None]:
        """What a run with the state asks for and feeds, and its segment if that appends."""
        given = self._runner.checked(feeds, complete=False)
        wanted = state._unpaired_outputs if names is None else names
        returned = (*wanted, *(pair.output for pair in state._replaced))
        fetch, state._rerun = self._runner.fetch(returned, given), None
        appending = fetch._replace(appended=state._growing, last_position=last_position)
        state._begin(given, complete=names is None)
        is_onnx = isinstance(self._runner.model, OnnxModel)
        if is_onnx and state._can_append() and appending not in self._fed_back:
            values = state._feeds(given, in_place=True)
            try:
                _, segment, call = self._runner.first_segment(appending, values)
            except ShapeError as error:
                raise clash(error, given | state._used_rows()) from None
            except CannotAppend:
                self._fed_back.add(appending)
            else:
                return appending, values, (segment, call)
        fetch = fetch._replace(names=(*returned, *(pair.output for pair in state._growing)))
        return fetch, state._feeds(given, in_place=False), None


def _foreign_state() -> InputError:
    return InputError("the state is not this session's", "make one with new_state()")
