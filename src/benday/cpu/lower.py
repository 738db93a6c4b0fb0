"""Restate ops whose kernels would be slow as ops whose kernels are fast."""

from __future__ import annotations

from benday import ops
from benday.cpu.int8 import conv_in_words, in_words, with_whole_words
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, nominal, product, prove
from benday.ir.graph import Ir, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32, compute_dtype
from benday.ops import winograd
from benday.ops.apply import apply
from benday.ops.integers import BYTE_CONV, BYTE_MATMUL
from benday.ops.prepared import DEPTHWISE_CONV
from benday.ops.products import CONV, CONV_FILTER_GRADIENT, padded_image
from benday.ops.views import RESHAPE
from benday.options import Options
from benday.passes.lowering import Rule, apply_rules
from benday.passes.small_weights import small_lookup, small_product

_GEOMETRY = "strides", "dilations", "pads"
_LARGE_REDUCTION = 1 << 16
_FEW_RESULTS = 256
_EXACT_IN_FLOAT32 = 512
"""Products of bytes whose sum is below 2²⁴. Floats multiply faster than int32 does."""
_ROWS_TO_HIDE_WEIGHTS = 13
"""A product with fewer rows takes as long as with these, waiting for its weights."""
_TRANSFORM_CYCLES = 1.0
"""For each element that goes into or comes out of Winograd's products."""


def lower(ir: Ir, options: Options, target: CpuTarget) -> None:
    apply_rules(ir, _RULES, options, target)


def _int8_product(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """Rounding would hide small changes of a program's variables from its results."""
    allowed = options._allows("int8_inputs") and not op.result.graph.ir.main.has_changing_weights
    return small_product(op, target.panel, rounds=True) if allowed else None


def _small_product(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """Generation's single rows gain nothing by bfloat16. A training step has many."""
    trains = "precision" in op.attributes and op.result.graph.ir.main.has_changing_weights
    return small_product(op, target.panel, keeps_precision=trains)


def _small_lookup(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    return small_lookup(op, target.panel)


def _depthwise(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """A group that fills little of a vector leaves the register tile little to reuse."""
    if op.primitive not in (CONV, BYTE_CONV):
        return None
    (x, filters), groups = op.inputs, op.attributes["groups"]
    (outputs, width, *sizes), dtype = filters.shape, compute_dtype(op.result.dtype)
    widest = target.lanes // 2 if op.primitive is CONV else 1
    if groups == 1 or outputs != x.shape[1] or width not in (1, 2, 4, 8) or int(width) > widest:
        return None
    if 2 * nominal(outputs) < target.lanes:
        return None
    if op.primitive is BYTE_CONV and prove(product(sizes), "<=", _EXACT_IN_FLOAT32):
        dtype = FLOAT32
    taps = ops.transpose(
        ops.reshape(ops.cast(filters, dtype), (outputs, width, product(sizes))), (2, 1, 0)
    )
    given = {name: op.attributes[name] for name in _GEOMETRY}
    given["padding"] = op.attributes.get("padding", 0)
    return apply(DEPTHWISE_CONV, x, taps, sizes=tuple(sizes), dtype=op.result.dtype, **given)


def _sums_of_windows(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """Depthwise filters' gradients, and depthwise convolutions of too few channels for a vector."""
    if op.primitive not in (CONV, BYTE_CONV, CONV_FILTER_GRADIENT):
        return None
    x, other = op.inputs
    filters = op.result if op.primitive is CONV_FILTER_GRADIENT else other
    if not 1 != op.attributes["groups"] == x.shape[1] == filters.shape[0]:
        return None
    rank, sizes, dtype = x.rank - 2, filters.shape[2:], compute_dtype(op.result.dtype)
    given = op.attributes
    padded = padded_image(x, given["pads"], given.get("padding", 0))
    framed = ops.cast(ops.windows(padded, sizes, given["strides"], given["dilations"]), dtype)
    other = ops.cast(other, dtype)
    if op.primitive is not CONV_FILTER_GRADIENT:
        weights = ops.reshape(other, (x.shape[1], *[1] * rank, *sizes))
        total = ops.reduce_sum(framed * weights, range(x.rank, framed.rank), keepdims=True)
    else:
        terms = framed * ops.reshape(other, (*other.shape, *[1] * rank))
        total = ops.reduce_sum(terms, [0, *range(2, x.rank)], keepdims=True)
    return ops.reshape(ops.cast(total, op.result.dtype), op.result.shape)


def _after_windows(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """An element-wise op joins the kernel that sums windows, by taking on their unit axes."""
    if op.kind is not Kind.ELEMENTWISE:
        return None
    sources = {x: view.inputs[0] for x in op.inputs if (view := x.produced_by(RESHAPE))}
    units = (1,) * (op.result.rank - 2)
    summed = {
        x: source
        for x, source in sources.items()
        if units and source.shape == (*op.result.shape, *units) and source.producer is not None
    }
    if not summed:
        return None
    operands = [summed[x] if x in summed else ops.reshape(x, x.shape + units) for x in op.inputs]
    return ops.reshape(apply(op.primitive, *operands, **op.attributes), op.result.shape)


def _two_stage_reduction(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """A large reduction to a few results: partial results can be shared out between threads."""
    if op.kind is not Kind.REDUCTION or not options._allows("split_reductions"):
        return None
    (x,) = op.inputs
    if nominal(x.size) < _LARGE_REDUCTION or x.dtype != compute_dtype(x.dtype):
        return None
    axes = [axis for axis in op.attributes["axes"] if x.shape[axis] != 1]
    kept = [nominal(extent) for axis, extent in enumerate(x.shape) if axis not in axes]
    leading = product(kept[: axes[0]]) if axes else 0
    if not axes or nominal(product(kept)) > _FEW_RESULTS or nominal(leading) >= 8:
        return None
    if len(axes) > 1:
        partial = apply(op.primitive, x, axes=tuple(axes[1:]))
        return apply(op.primitive, partial, axes=(axes[0],))
    (axis,) = axes
    extent: Dim = x.shape[axis]
    parts = next((n for n in (64, 50, 32, 16, 10, 8) if extent % n == 0), None)
    if parts is None:
        return None
    split = ops.reshape(x, (*x.shape[:axis], parts, extent // parts, *x.shape[axis + 1 :]))
    partial = apply(op.primitive, split, axes=(axis + 1,))
    return ops.reshape(apply(op.primitive, partial, axes=(axis,)), op.result.shape)


def _winograd(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    if op.primitive not in (CONV, CONV_FILTER_GRADIENT) or not options._allows("winograd"):
        return None
    (x, other), given = op.inputs, op.attributes
    filters, image = (other, op.result) if op.primitive is CONV else (op.result, other)
    plain = given["groups"] == 1 and given["strides"] == given["dilations"] == (1, 1)
    if not plain or filters.shape[2:] != (3, 3) or x.dtype != FLOAT32 or image.size == 0:
        return None
    outputs, channels = filters.shape[:2]
    if not (isinstance(outputs, int) and isinstance(channels, int)) or min(outputs, channels) < 16:
        return None
    # A batch of unknown size may well be one image.
    images = image.shape[0] if isinstance(image.shape[0], int) else 1
    height, width = map(nominal, image.shape[2:])

    def cycles(tile: int) -> float:
        tiles = images * -(-height // tile) * -(-width // tile)
        products = max(tiles, _ROWS_TO_HIDE_WEIGHTS) * outputs * channels / (2 * target.lanes)
        return (tile + 2) ** 2 * (products + tiles * (outputs + channels) * _TRANSFORM_CYCLES)

    tile = min((2, 4), key=cycles)
    direct = (
        max(images * height * width, _ROWS_TO_HIDE_WEIGHTS)
        * 9
        * outputs
        * channels
        / (2 * target.lanes)
    )
    # Winograd's method would magnify the error of bfloat16, so it stays in float32.
    if cycles(tile) > (0.4 if "precision" in given else 0.85) * direct:
        return None
    if op.primitive is CONV:
        return winograd.convolve(x, filters, given["pads"], image.shape, tile)
    return winograd.filter_gradient(x, image, given["pads"], tile)


def _byte_product(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    if op.primitive is BYTE_CONV:
        return conv_in_words(op, target)
    return in_words(op, target) if op.primitive is BYTE_MATMUL else None


def _paired_channels(op: Op, options: Options, target: CpuTarget) -> Tensor | None:
    """In bfloat16, a Conv reads two channels of a group at a time."""
    if op.primitive is not CONV or "precision" not in op.attributes:
        return None
    x, filters = op.inputs
    if filters.shape[1] % 2 == 0:
        return None
    return apply(CONV, *with_whole_words(x, filters, op.attributes["groups"], 2), **op.attributes)


_RULES = [
    Rule(_int8_product, changes_rounding=True),
    Rule(_small_product),
    Rule(_small_lookup),
    Rule(_depthwise),
    Rule(_sums_of_windows),
    Rule(_byte_product),
    Rule(_after_windows),
    Rule(_winograd, changes_rounding=True),
    Rule(_paired_channels),
    Rule(_two_stage_reduction),
]
