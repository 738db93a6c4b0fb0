"""A GPU's stages, from a simplified `Ir` to groups."""

from __future__ import annotations

from benday.cuda.kernels.products.attention import is_softmax_attention
from benday.cuda.lower import RULES, mark_precision
from benday.cuda.packing import ProductLayouts, ProductRequests
from benday.passes import fuse as fusion
from benday.passes import precision
from benday.passes.lowering import apply_rules
from benday.passes.stages import Compilation, widen_on_load

_WIDEST_HEADS = 512
"""Of a key and a value together. Wider ones would have their scores computed many times."""


def choose_precision(state: Compilation) -> None:
    mark_precision(state.ir, state.options.precision)


def lower(state: Compilation) -> None:
    apply_rules(state.ir, RULES)


def narrow_operands(state: Compilation) -> None:
    if state.options.precision == "bfloat16":
        precision.narrow_operands(state.ir, state.options.precision)


def choose_layouts(state: Compilation) -> None:
    state.layouts = ProductLayouts(ProductRequests(state.ir), state.options).choose(state.ir)


def fuse(state: Compilation) -> None:
    for graph in state.ir.graph_schedule():
        state.groups[graph] = fusion.fuse(graph, state.options, _WIDEST_HEADS, is_softmax_attention)


STAGES = choose_precision, lower, widen_on_load, narrow_operands, choose_layouts, fuse
