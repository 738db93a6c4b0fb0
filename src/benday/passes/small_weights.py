"""Products and lookups that read weights at the size at which the file stores them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from benday import ops
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import FLOAT32, INT64
from benday.ops.apply import apply, apply_in
from benday.ops.elementwise import converted
from benday.ops.indexing import GATHER
from benday.ops.prepared_blocks import (
    BLOCK_GATHER,
    BLOCK_MATMUL,
    INT8_BLOCK_MATMUL,
    PACK_BLOCKS,
    QUANTIZE_ROWS,
    SHORTEST_SPAN,
    PanelLayout,
    input_order,
    span_of,
)
from benday.ops.products import MATMUL, swap_last
from benday.ops.quantized import Factor, Matrices, float_matrices, stored_small


def _in_panels(graph: Graph, matrices: Matrices, panel: int) -> tuple[Tensor, PanelLayout]:
    *leading, columns, depth = matrices.shape
    layout = PanelLayout(matrices.format, columns, depth, panel)
    fields = [graph.stored(*field) for field in matrices.fields]
    fields = [swap_last(field) for field in fields] if matrices.swapped else fields
    attributes = {"layout": layout, "count": math.prod(leading), "packed": matrices.packed}
    # As an op it is packed straight into its place, where a folded constant would be copied.
    graph.ir.folding = False
    (panels,) = apply_in(graph, PACK_BLOCKS, fields, attributes)
    graph.ir.folding = True
    return panels, layout


def _has_kernels(matrices: Matrices | None) -> bool:
    if matrices is None:
        return False
    format = matrices.format
    return not format.bits or all(span_of(x) >= SHORTEST_SPAN for x in format.factors)


def _whole_rows(gather: Op) -> Tensor | None:
    """The indices, if it takes whole slices on the first axis."""
    table, *indices = gather.inputs
    leading = gather.result.rank - table.rank + 1
    if leading < 0 or gather.attributes["follows"] != (None, *range(leading, gather.result.rank)):
        return None
    shape = (1,) * (gather.result.rank - indices[0].rank) + indices[0].shape
    if gather.result.shape[leading:] != table.shape[1:] or any(n != 1 for n in shape[leading:]):
        return None
    return ops.broadcast(ops.reshape(indices[0], shape[:leading]), gather.result.shape[:leading])


class _Operand(NamedTuple):
    matrices: Matrices
    gather: Op | None = None
    """It chooses among them, as among experts."""
    transposed: bool = False
    """Whether the product runs across their blocks, as the gradient of a usual one does."""


def _right_operand(op: Op) -> _Operand | None:
    left, right = op.inputs
    gather = right.produced_by(GATHER)
    if gather is None:
        matrices = stored_small(right, transposed=True)
        operand = _Operand(matrices) if matrices else None
        if matrices is None and (matrices := stored_small(right, transposed=False)):
            operand = _Operand(matrices, transposed=True)
        single = all(n == 1 for n in right.shape[:-2]) and right.rank <= left.rank
        return operand if _has_kernels(matrices) and single else None
    stack = gather.inputs[0]
    if stack.role != "constant" or stack.data is None or stack.rank != 3 or stack.size == 0:
        return None
    matrices = stored_small(stack, transposed=True)
    if matrices is None or not _has_kernels(matrices):
        matrices = float_matrices(stack.type, stack.data, transposed=True)
    return _Operand(matrices, gather)


def small_product(
    op: Op, panel: int, *, rounds: bool = False, keeps_precision: bool = False
) -> Tensor | None:
    """From panels of so many columns. With `rounds`, the left operand is rounded to bytes."""
    is_product = op.primitive is MATMUL and op.result.dtype == FLOAT32
    found = _right_operand(op) if is_product and op.result.size != 0 else None
    if found is None or (rounds and (found.transposed or not _takes_int8(found.matrices))):
        return None
    (matrices, gather, transposed), left, choice = found, op.inputs[0], []
    if op.attributes.get("precision") == "bfloat16" and gather is None and not matrices.format.bits:
        return None
    if gather is not None:
        if (indices := _whole_rows(gather)) is None:
            return None
        # Looking the numbers up checks them, and counts negative ones from the end.
        numbers = ops.iota(left.graph, matrices.shape[0])
        chosen = ops.take(numbers, indices, checked=gather.attributes["checked"])
        choice = [ops.reshape(chosen, (1,) * (op.result.rank - 2 - chosen.rank) + chosen.shape)]
    panels, layout = _in_panels(left.graph, matrices, panel)
    if rounds:
        left = _quantized(left, layout)
    if left.shape[:-1] != op.result.shape[:-1]:
        left = ops.broadcast(left, (*op.result.shape[:-1], left.shape[-1]))
    if rounds:
        return apply(INT8_BLOCK_MATMUL, left, panels, *choice, layout=layout)
    attributes: dict[str, Any] = {"transposed": True} if transposed else {}
    if "precision" in op.attributes and gather is None and keeps_precision:
        attributes["precision"] = op.attributes["precision"]
    return apply(BLOCK_MATMUL, left, panels, *choice, layout=layout, **attributes)


def _takes_int8(matrices: Matrices) -> bool:
    format = matrices.format
    return matrices.int8_inputs and span_of(format.scales[0]) * format.bits >= 32


def _quantized(x: Tensor, layout: PanelLayout) -> Tensor:
    order, zero = tuple(input_order(layout)), layout.format.zero
    attributes = {
        "order": order,
        "blocks": layout.records * layout.step // len(order),
        "zero": 1 if isinstance(zero, Factor) else zero,
    }
    done = (op for op in x.uses if op.primitive is QUANTIZE_ROWS and op.attributes == attributes)
    return next((op.result for op in done), None) or apply(QUANTIZE_ROWS, x, **attributes)


def small_lookup(op: Op, panel: int) -> Tensor | None:
    """Floats are read as they are, unless a product has them in panels already."""
    table = op.inputs[0] if op.primitive is GATHER and op.result.size != 0 else None
    matrices = stored_small(table, transposed=False) if table and table.rank == 2 else None
    if matrices is None or not _has_kernels(matrices):
        return None
    if not matrices.format.bits and not _is_multiplied(op.result.graph, matrices):
        return None
    if (indices := _whole_rows(op)) is None:
        return None
    panels, layout = _in_panels(op.result.graph, matrices, panel)
    rows = apply(
        BLOCK_GATHER,
        panels,
        converted(indices, INT64),
        layout=layout,
        checked=op.attributes["checked"],
    )
    return converted(rows, op.result.dtype)


def _is_multiplied(graph: Graph, matrices: Matrices) -> bool:
    """Whether a product that leads to an output reads them, as a tied output layer does."""
    key = matrices.fields[0][1].key
    for tensor in graph.outputs:
        while (op := tensor.producer) and op.inputs and op.primitive is not MATMUL:
            tensor = next((x for x in op.inputs if x.role != "constant"), op.inputs[0])
        other = stored_small(op.inputs[1], transposed=True) if op and op.inputs else None
        if other and not (other.swapped or matrices.swapped) and other.fields[0][1].key == key:
            return True
    return False
