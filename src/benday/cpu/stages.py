"""The CPU's stages, from a simplified `Ir` to groups."""

from __future__ import annotations

import dataclasses

from benday.cpu.chains import chain_convolutions
from benday.cpu.loop_packing import pack_before_loops
from benday.cpu.lower import lower
from benday.cpu.packing import Packer, ProductRequests
from benday.cpu.target import CpuTarget
from benday.passes.fuse import fuse
from benday.passes.precision import choose_precision, narrow_operands
from benday.passes.stages import Compilation, Stage, widen_on_load

_WIDEST_HEADS = 512
"""Of a key and a value together. Each thread packs all of a head's, and reads them often."""


@dataclasses.dataclass
class CpuStages:
    target: CpuTarget

    def in_order(self) -> list[Stage]:
        return [
            self.choose_precision,
            self.lower,
            widen_on_load,
            self.narrow_operands,
            self.pack_before_loops,
            self.choose_layouts,
            self.fuse,
        ]

    def choose_precision(self, state: Compilation) -> None:
        if self._narrows(state):
            choose_precision(state.ir, state.options.precision)

    def narrow_operands(self, state: Compilation) -> None:
        if self._narrows(state):
            narrow_operands(state.ir, state.options.precision)

    def _narrows(self, state: Compilation) -> bool:
        return state.options.precision == "bfloat16" and self.target.bfloat16

    def lower(self, state: Compilation) -> None:
        lower(state.ir, state.options, self.target)

    def pack_before_loops(self, state: Compilation) -> None:
        pack_before_loops(state.ir, self.target)

    def choose_layouts(self, state: Compilation) -> None:
        packer = Packer(ProductRequests(state.ir), state.options, self.target)
        state.layouts = packer.choose(state.ir)

    def fuse(self, state: Compilation) -> None:
        for graph in state.ir.graph_schedule():
            groups = fuse(graph, state.options, _WIDEST_HEADS)
            state.groups[graph] = chain_convolutions(graph, groups, state.options, self.target)
