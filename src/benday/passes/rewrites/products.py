"""Work that a MatMul or a Conv can take over from the ops around it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from benday.ir.dimensions import prove
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32, FLOAT64
from benday.ops.elementwise import ADD_BIAS
from benday.ops.folding import constant_value
from benday.ops.products import CONV, MATMUL
from benday.ops.quantized import stored_small
from benday.ops.views import PAD, RESHAPE, TRANSPOSE
from benday.passes.attention_forms import scaling
from benday.passes.rewrites.arithmetic import ADD, DIV, MUL, SUB
from benday.passes.rewrites.table import padded_shape, remake, reshaped, rewrites, sole

_MODEST = 2.0**24
"""Constants up to this size can change places without causing an overflow of their own."""


@rewrites(CONV)
def pad_in_convolution(op: Op) -> Tensor | None:
    """Zeros around the spatial axes are the convolution's own padding."""
    pad = op.inputs[0].produced_by(PAD)
    if pad is None or pad.attributes["value"] != 0:
        return None
    x, lows = pad.inputs[0], pad.attributes["low"]
    highs = [grown - n - low for grown, n, low in zip(pad.result.shape, x.shape, lows)]
    if any(amount != 0 for amount in (*lows[:2], *highs[:2], *pad.attributes["interior"])):
        return None
    own = op.attributes["pads"]
    if not all(prove(n, ">=", 0) for n in (*lows, *highs, *(end for pair in own for end in pair))):
        return None
    pads = tuple((a + low, b + high) for (a, b), low, high in zip(own, lows[2:], highs[2:]))
    return remake(op, [x, op.inputs[1]], pads=pads)


def _split_constant(op: Op) -> tuple[Tensor, Tensor] | None:
    """(x, constant) if the op applies a constant to an unshared `x` of its own shape."""
    x, constant = op.inputs
    if x.role == "constant" and op.primitive in (ADD, MUL):
        x, constant = constant, x
    fits = constant.role == "constant" and x.shape == op.result.shape and len(x.uses) == 1
    return (x, constant) if fits and x.dtype in (FLOAT32, FLOAT64) else None


def _is_per_channel(constant: Tensor, product: Op) -> bool:
    rank = product.result.rank
    channel = 1 if product.primitive is CONV else rank - 1
    return all(n == 1 or axis == channel for axis, n in enumerate(padded_shape(constant, rank)))


class _Layer(NamedTuple):
    """A product, and the op that adds a constant bias to it, if there is one."""

    product: Op
    shift: Op | None = None
    bias: Tensor | None = None


def _layer_and_constant(op: Op) -> tuple[_Layer, Tensor] | None:
    """What the op's operands are, if its constant and the bias have one number for each channel."""
    parts = _split_constant(op)
    if parts is None:
        return None
    x, constant = parts
    shift, bias = x.produced_by(ADD, ADD_BIAS), None
    if shift is not None and (shifted := _split_constant(shift)):
        x, bias = shifted
    product = x.produced_by(MATMUL, CONV)
    if product is None or not all(_is_per_channel(y, product) for y in (constant, bias) if y):
        return None
    return _Layer(product, shift, bias), constant


def _is_modest(constant: Tensor, *, inverse: bool = False) -> bool:
    value = constant_value(constant)
    assert value is not None
    return bool((np.abs(value) >= 1 / _MODEST if inverse else np.abs(value) <= _MODEST).all())


@rewrites(MUL, DIV, changes_rounding=True)
def scale_in_weights(op: Op) -> Tensor | None:
    """A constant factor for each channel of a product goes into its constant weights and bias."""
    if (found := _layer_and_constant(op)) is None:
        return None
    (product, shift, bias), factor = found
    x, weights = product.inputs
    if weights.role != "constant" or stored_small(weights, transposed=True):
        return None
    # A quotient may be exact where the scaled weights are not, and the caller may round it down.
    if op.primitive is DIV and product.primitive is not CONV:
        return None
    if not _is_modest(factor, inverse=op.primitive is DIV):
        return None
    trailing = (1,) * (weights.rank - 1) if product.primitive is CONV else ()
    scaled = remake(op, [weights, reshaped(factor, (factor.size, *trailing))])
    result = remake(product, [x, scaled])
    if shift is None or bias is None:
        return result
    return remake(shift, [result, remake(op, [bias, factor])])


@rewrites(ADD, SUB, changes_rounding=True)
def shift_in_bias(op: Op) -> Tensor | None:
    """A constant added to each channel of a product joins its bias."""
    if (found := _layer_and_constant(op)) is None:
        return None
    (product, shift, bias), amount = found
    if not all(_is_modest(x) for x in (amount, bias) if x):
        return None
    if shift is None or bias is None:
        return product.result + -amount if op.primitive is SUB else None
    return remake(shift, [product.result, remake(op, [bias, amount])])


def _unscaled(operand: Tensor) -> tuple[Tensor, float, list[Op]] | None:
    """For a scaling that would be a kernel of its own: its source, factor, and later views."""
    views: list[Op] = []
    while len(views) < 3 and (view := sole(operand, RESHAPE, TRANSPOSE)):
        views.insert(0, view)
        operand = view.inputs[0]
    scale = sole(operand, MUL, DIV)
    found = scaling(scale) if scale and operand.dtype in (FLOAT32, FLOAT64) else None
    if scale is None or found is None:
        return None
    x, value = found
    alone = x.producer is None or x.producer.kind is Kind.VIEW
    if not alone or not 1 / _MODEST <= abs(value) <= _MODEST:
        return None
    return x, value if scale.primitive is MUL else value**-1, views


@rewrites(MATMUL, changes_rounding=True)
def scale_after_product(op: Op) -> Tensor | None:
    """A scalar factor of an operand, as on attention's queries and keys, moves to the epilogue."""
    operands, factor = list(op.inputs), 1.0
    for position, found in enumerate([_unscaled(operand) for operand in op.inputs]):
        if found is not None:
            x, own, views = found
            for view in views:
                x = remake(view, [x])
            operands[position], factor = x, factor * own
    return None if operands == op.inputs else remake(op, operands) * factor
