"""From an inference session's feeds to its results, by way of the first segment that fits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import ShapeError
from benday.runtime import buffers, device_arrays
from benday.runtime.feeds import clash
from benday.runtime.profiles import Profile
from benday.runtime.program import Call
from benday.runtime.program_cache import ProgramCache
from benday.segments.models import IrModel, OnnxModel
from benday.segments.segment_cache import Fetch, Segment, SegmentCache, Selected

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.segments.executor import SegmentExecutor

NONE_RESIDENT = range(0)
_OUTPUTS = Fetch(None, ())


class Runner:
    """`feeds` are as the user gave them, and `values` have been checked."""

    def __init__(self, model: IrModel | OnnxModel, program_cache: ProgramCache) -> None:
        self.model, self.interface, self.program_cache = model, model.interface, program_cache

    def checked(self, feeds: Mapping[str, Any], complete: bool = True) -> dict[str, Any]:
        if (accelerator := self.program_cache.memory.accelerator) is None:
            return self.interface.checked(feeds, complete)
        feeds = device_arrays.adopted(accelerator, feeds)
        return device_arrays.checked(self.interface, feeds, complete)

    def fetch(self, names: tuple[str, ...] | None, values: Mapping[str, Any]) -> Fetch:
        overridable = self.interface.overridable
        if names is None and not overridable:
            return _OUTPUTS
        return Fetch(names, tuple(port.name for port in overridable if port.name in values))

    def run(
        self,
        fetch: Fetch,
        values: Mapping[str, Any],
        targets: Sequence[Array | None] = (),
        resident: range = NONE_RESIDENT,
    ) -> list[Any]:
        """On an accelerator, the outputs at the positions `resident` stay there."""
        try:
            segments, segment, call = self.first_segment(fetch, values)
            if accelerator := self.program_cache.memory.accelerator:
                if segment.cut is None:
                    # Outputs are copied out after all is computed, so targets may overlap feeds.
                    offered = device_arrays.offers(accelerator, call.binding.footprint, resident)
                    return call.run(None, offered or dict(enumerate(targets)))
                values = device_arrays.on_host(values)
                results = self._executor(segments).results((segment, call), values)
                return device_arrays.with_uploads(accelerator, results, resident)
            if segment.cut is None:
                offered = buffers.writable_at_once(targets, call.arrays) if targets else None
                return call.run(None, offered)
            if (handover := segment.cut.handover).is_whole:
                return handover.converted(call.run())
            return self._executor(segments).results((segment, call), values)
        except ShapeError as error:
            raise clash(error, values) from None

    def profile(self, fetch: Fetch, values: Mapping[str, Any], runs: int) -> Profile:
        try:
            segments, segment, call = self.first_segment(fetch, values)
            if segment.cut is None:
                return call.time_kernels(runs)
            # A host op is timed once, so it is warmed up first.
            self._executor(segments).results((segment, call), values)
            executor = self._executor(segments, runs)
            executor.results((segment, call), values)
            return executor.profile
        except ShapeError as error:
            raise clash(error, values) from None

    def first_segment(
        self, fetch: Fetch, values: Mapping[str, Any], shapes_only: bool = False
    ) -> tuple[SegmentCache, Segment, Call]:
        """The segment that takes these feeds, compiled or loaded if need be."""
        program_cache = self.program_cache
        segments = program_cache.keep(fetch, SegmentCache)
        # Most calls fit the segment that was used last, and a small model's time is all overhead.
        kept = segments.first.items
        segment, call = (kept and kept[0].fit(values)) or program_cache.select(
            segments.first,
            lambda segment: segment.fit(values),
            lambda: self._new_segment(segments, fetch, values, shapes_only),
        )
        assert call is not None
        program_cache.latest.program = call.program
        return segments, segment, call

    def _new_segment(
        self, segments: SegmentCache, fetch: Fetch, values: Mapping[str, Any], shapes_only: bool
    ) -> Selected:
        program_cache = self.program_cache
        if program_cache.memory.accelerator is None:
            return self.model.first_segment(program_cache, segments, fetch, values, shapes_only)
        # The importer reads the feeds on the host, but for the elements of a state's rooms.
        rooms = {pair.input: values[pair.input] for pair in fetch.appended}
        blanks = {
            name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in rooms.items()
        }
        copies = device_arrays.on_host({**values, **blanks})
        segment, _ = self.model.first_segment(program_cache, segments, fetch, copies, shapes_only)
        selected = segment.fit(values)
        assert selected is not None
        return selected

    def _executor(self, segments: SegmentCache, timed_runs: int = 0) -> SegmentExecutor:
        assert isinstance(self.model, OnnxModel), "an Ir is never cut"
        return self.model.executor(self.program_cache, segments, timed_runs)
