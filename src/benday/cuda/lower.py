"""The precision of each product, and the forms in which the GPU's kernels take them."""

from __future__ import annotations

import numpy as np

from benday import ops
from benday.ir.constants import SMALL
from benday.ir.dimensions import nominal
from benday.ir.graph import Ir, Op, Tensor
from benday.ir.types import FLOAT32, INT32, TensorType
from benday.ops.apply import apply
from benday.ops.attention import ATTENTION_GRADIENT, PARTIAL_ATTENTION
from benday.ops.folding import Folded
from benday.ops.integers import BYTE_CONV, BYTE_MATMUL
from benday.ops.products import CONV, CONV_FILTER_GRADIENT, MATMUL, swap_last
from benday.ops.views import TRANSPOSE
from benday.passes.lowering import Rule
from benday.passes.precision import choose_precision
from benday.passes.sensitivity import Sensitivity
from benday.passes.small_weights import small_lookup, small_product

_PRODUCTS = MATMUL, CONV, CONV_FILTER_GRADIENT
_PANEL = 32
"""Columns of small weights that lie side by side: their words fill a line of the cache."""
_NARROW_GROUP = 8
"""A group with no more outputs would leave most of a matrix instruction empty."""
_MIDDLE_BYTE = 128


def has_narrow_groups(op: Op) -> bool:
    """Whether it is a convolution, or its filters' gradient, with few outputs in each group."""
    groups = op.attributes.get("groups", 1)
    outputs = op.inputs[1].shape[int(op.primitive is CONV_FILTER_GRADIENT)]
    return bool(groups > 1 and nominal(outputs // groups) <= _NARROW_GROUP)


def mark_precision(ir: Ir, precision: str) -> None:
    """A product with no mark is as accurate as float32, but may miss even an exact result by a bit.

    So one whose last bits matter is marked "float32", and does without matrix instructions.
    """
    if precision != "float32":
        choose_precision(ir, precision, _PRODUCTS)
    sensitivity = Sensitivity()
    sensitivity.analyze(ir.main)
    for op in (op for graph in ir.graph_schedule() for op in graph.ops):
        if op.primitive in (PARTIAL_ATTENTION, ATTENTION_GRADIENT) and precision != "float32":
            op.attributes = {**op.attributes, "precision": precision}
        elif op.primitive not in _PRODUCTS or op.result.dtype != FLOAT32:
            continue
        elif has_narrow_groups(op):
            op.attributes = {name: x for name, x in op.attributes.items() if name != "precision"}
        elif "precision" not in op.attributes and not sensitivity.allows_rounding(op):
            op.attributes = {**op.attributes, "precision": "float32"}


def _signed_bytes(op: Op) -> Tensor | None:
    """Triton multiplies only int8 by int8. What that leaves out is constant if the weights are."""
    if op.primitive not in (BYTE_MATMUL, BYTE_CONV) or op.inputs[0].dtype != np.uint8:
        return None
    (x, weights), given = op.inputs, dict(op.attributes)
    wide = ops.cast(weights, INT32)
    if op.primitive is BYTE_CONV:
        given["padding"] -= _MIDDLE_BYTE
        sums = ops.reduce_sum(wide, range(1, wide.rank))
        sums = ops.reshape(sums, (wide.shape[0], *[1] * (wide.rank - 2)))
    else:
        sums = ops.reduce_sum(wide, wide.rank - 2, keepdims=True)
    signed = ops.bitcast(x ^ _MIDDLE_BYTE, "int8")
    return apply(op.primitive, signed, weights, **given) + sums * _MIDDLE_BYTE


def _weights_as_stored(op: Op) -> Tensor | None:
    """A matrix of [out, in] is in the right order already, and a lookup may share its bytes."""
    right = op.inputs[1] if op.primitive is MATMUL else None
    if right is None or right.role != "constant" or right.data is None or right.rank != 2:
        return None
    origin = right.data.read
    if not isinstance(origin, Folded) or origin.op is not TRANSPOSE or int(right.size) <= SMALL:
        return None
    if origin.attributes["order"] != (1, 0):
        return None
    stored = right.graph.stored(TensorType(right.dtype, origin.shapes[0]), origin.data[0])
    right.graph.ir.folding = False
    view = swap_last(stored)
    right.graph.ir.folding = True
    return apply(MATMUL, op.inputs[0], view, **op.attributes)


RULES = [
    Rule(lambda op: small_product(op, _PANEL, keeps_precision=True)),
    Rule(lambda op: small_lookup(op, _PANEL)),
    Rule(_signed_bytes),
    Rule(_weights_as_stored),
]
