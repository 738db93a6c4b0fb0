"""A GPU's stages, from a simplified `Ir` to groups. `CudaTarget.stages` gives their order."""

from __future__ import annotations

import dataclasses

from benday.cuda.kernels.products.attention import is_softmax_attention
from benday.cuda.lower import RULES, mark_precision
from benday.cuda.packing import ProductLayouts, ProductRequests
from benday.cuda.target import CudaTarget
from benday.passes.fuse import fuse
from benday.passes.lowering import apply_rules
from benday.passes.precision import narrow_operands
from benday.passes.stages import Compilation
from benday.passes.widen import has_small_floats, read_halves_as_stored

_WIDEST_HEADS = 512
"""Of a key and a value together. Wider ones would have their scores computed many times."""


@dataclasses.dataclass
class CudaStages:
    target: CudaTarget

    def choose_precision(self, state: Compilation) -> None:
        mark_precision(state.ir, state.options.precision)

    def lower(self, state: Compilation) -> None:
        apply_rules(state.ir, RULES)

    def narrow_operands(self, state: Compilation) -> None:
        if state.options.precision == "bfloat16":
            narrow_operands(state.ir, state.options.precision)

    def widen_on_load(self, state: Compilation) -> None:
        if has_small_floats(state.ir):
            read_halves_as_stored(state.ir)
            # Where each op rounds, it is the store of its result that does.
            fusing = state.options.fuse and state.source.wide
            state.options = dataclasses.replace(state.options, fuse=fusing)

    def choose_layouts(self, state: Compilation) -> None:
        state.layouts = ProductLayouts(ProductRequests(state.ir), state.options).choose(state.ir)

    def fuse(self, state: Compilation) -> None:
        for graph in state.ir.graph_schedule():
            state.groups[graph] = fuse(graph, state.options, _WIDEST_HEADS, is_softmax_attention)
