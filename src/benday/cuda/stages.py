"""A GPU's stages, from a simplified `Ir` to groups. `CudaTarget.stages` gives their order."""

from __future__ import annotations

import dataclasses

from benday.cuda.target import CudaTarget
from benday.passes.fuse import fuse
from benday.passes.layout import LayoutChooser
from benday.passes.layout_requests import LayoutRequests
from benday.passes.stages import Compilation
from benday.passes.widen import has_small_floats, read_halves_as_stored


@dataclasses.dataclass
class CudaStages:
    target: CudaTarget

    def widen_on_load(self, state: Compilation) -> None:
        if has_small_floats(state.ir):
            read_halves_as_stored(state.ir)
            # Where each op rounds, it is the store of its result that does.
            fusing = state.options.fuse and state.source.wide
            state.options = dataclasses.replace(state.options, fuse=fusing)

    def choose_layouts(self, state: Compilation) -> None:
        state.layouts = LayoutChooser(LayoutRequests(state.ir), state.options).choose(state.ir)

    def fuse(self, state: Compilation) -> None:
        for graph in state.ir.graph_schedule():
            state.groups[graph] = fuse(graph, state.options)
