"""A program's words with all addresses filled in, and the graphs that hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from benday.cuda.code import CudaCode, Region, Run
from benday.cuda.devices import Device, Dispatch, Graph

if TYPE_CHECKING:
    from benday.cuda.binding import BoundCode
    from benday.ir.types import Array


class _Recorded(NamedTuple):
    graph: Graph
    words: Array
    """Those that it has now."""
    runs: list[Run]
    starts: Array
    """Of each one's words."""
    is_launched: Array
    """Whether each has any blocks, and so a place in the graph."""


class LinkedCode:
    """For one workspace. Launches go one by one at first, since most shapes come only once."""

    def __init__(
        self, device: Device, code: CudaCode, functions: Sequence[Any], held: Mapping[Region, int]
    ) -> None:
        self._device, self._code, self._functions, self._held = device, code, functions, held
        self.words: Array = code.constants
        self._values: Array | None = None
        self._offsets: Mapping[Region, int] | None = None
        self._updated: list[int] = []
        self._bases: Array = code.constants
        self._graphs: dict[int, _Recorded | None] = {}
        """By the start of each stretch that has been reached."""

    def link(self, bound: BoundCode, workspace: int, updated: list[int]) -> None:
        """`updated` has the addresses of the inputs that are written."""
        code, offsets = self._code, bound.offsets
        if offsets is not self._offsets or updated != self._updated:
            fixed = {**self._held, **{("input", n): x for n, x in zip(code.updated, updated)}}
            addresses = [fixed[x] if x in fixed else workspace + offsets[x] for x in code.regions]
            self._values = None
            self._bases = code.constants + np.array(addresses, np.int64)[code.region_of]
            self._offsets, self._updated = offsets, updated
        if bound.values is not self._values:
            self.words = self._bases + bound.values[code.formula_of]
            self._values = bound.values

    def dispatch(self, run: Run) -> Dispatch:
        words = self.words[run.words]
        return Dispatch(self._functions[run.source], int(words[0]), words[1:])

    def has_reached(self, start: int) -> bool:
        return start in self._graphs

    def graph(self, start: int) -> Graph | None:
        """The stretch that starts here, unless this is the first time that it is reached."""
        if start not in self._graphs:
            self._graphs[start] = None
            return None
        recorded = self._graphs[start]
        if recorded is None or recorded.words is not self.words:
            # One that is interrupted in its update is not kept.
            self._graphs[start] = None
            recorded = (recorded and self._updated_graph(recorded)) or self._recorded(start)
            self._graphs[start] = recorded
        return recorded.graph

    def _recorded(self, start: int) -> _Recorded:
        runs = cast(list[Run], self._code.instructions[start : self._code.stretches[start]])
        starts = np.array([run.words.start for run in runs])
        graph = self._device.graph([x for x in map(self.dispatch, runs) if x.blocks > 0])
        return _Recorded(graph, self.words, runs, starts, self.words[starts] > 0)

    def _updated_graph(self, recorded: _Recorded) -> _Recorded | None:
        graph, old, runs, starts, is_launched = recorded
        if ((self.words[starts] > 0) != is_launched).any():
            return None
        differs = (old != self.words)[: runs[-1].words.stop]
        is_changed = np.logical_or.reduceat(differs, starts)[is_launched]
        launched = np.flatnonzero(is_launched)
        for position in np.flatnonzero(is_changed).tolist():
            graph.update(position, self.dispatch(runs[launched[position]]))
        return recorded._replace(words=self.words)
