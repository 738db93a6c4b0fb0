"""Attention as exporters spell it out, where its keys and values lie in a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from benday.ir.graph import Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind
from benday.ir.types import FLOAT32
from benday.ops.attention import HIDDEN, attend_in_place, visible_span
from benday.ops.elementwise import CAST, where
from benday.ops.products import MATMUL
from benday.ops.views import BROADCAST, IDENTITY, RESHAPE, SLICE, TRANSPOSE
from benday.passes.rewrites.table import number, padded_shape, reshaped, rewrites, transposed


class _Scores(NamedTuple):
    product: Op
    scale: float
    softcap: float
    masks: list[Callable[[Tensor], Tensor]]
    """Each takes the bias so far, and gives the next."""


def _made_by(tensor: Tensor, name: str) -> list[Tensor]:
    """The operands of its producer, if that is this primitive."""
    op = tensor.produced_by(PRIMITIVES[name])
    return op.inputs if op else []


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """`x` without its constant factors, and their product."""
    factor = 1.0
    while op := x.produced_by(PRIMITIVES["Mul"], PRIMITIVES["Div"]):
        divides = op.primitive.name == "Div"
        inner, constant = op.inputs[:: 1 if divides or number(op.inputs[1]) else -1]
        if not (value := number(constant)) or inner.shape != x.shape:
            break
        x, factor = inner, factor / value if divides else factor * value
    return x, factor


def _held(x: Tensor, *, swapped: bool) -> tuple[Tensor, float] | None:
    """The rows of a cache that `x` is, with its heads repeated, and a factor."""
    scale = 1.0
    while True:
        x, factor = _unscaled(x)
        scale *= factor
        op = x.produced_by(CAST, IDENTITY, RESHAPE, BROADCAST, TRANSPOSE)
        if op is None:
            break
        source = op.inputs[0]
        if op.primitive is TRANSPOSE:
            if op.attributes["order"] != (*range(x.rank - 2), x.rank - 1, x.rank - 2):
                return None
            swapped = not swapped
        elif op.primitive is CAST:
            if x.dtype != FLOAT32:
                return None
        elif (
            source.rank < 4
            or (source.shape[0], *source.shape[-2:])
            != (
                x.shape[0],
                *x.shape[-2:],
            )
            or (op.primitive is BROADCAST and source.shape[:-3] != x.shape[:-3])
        ):
            return None
        x = source
    room = cut.inputs[0] if (cut := x.produced_by(SLICE)) else x
    while room.producer is not None and room.producer.kind is Kind.UPDATE:
        room = room.producer.inputs[0]
    is_cache = room.role == "input" and room.name in room.graph.updates
    return (x, scale) if is_cache and x.rank == 4 and not swapped else None


def _softmax_of(weights: Tensor) -> Tensor | None:
    def along_keys(x: Tensor, name: str) -> list[Tensor]:
        return _made_by(x, name) if x.shape == (*weights.shape[:3], 1) else []

    powers, inverse = _made_by(weights, "Mul") or (weights, weights)
    one, total = _made_by(inverse, "Div") or (weights, weights)
    if number(one) != 1 or along_keys(total, "ReduceSum") != [powers]:
        return None
    (shifted,) = _made_by(powers, "Exp") or (weights,)
    scores, peak = _made_by(shifted, "Sub") or (weights, weights)
    return scores if along_keys(peak, "ReduceMax") == [scores] else None


def _scores(x: Tensor) -> _Scores | None:
    """`x` as a product that is scaled, capped and masked, in that order."""
    if terms := _made_by(x, "Add"):
        for inner, bias in (terms, terms[::-1]):
            if inner.shape == x.shape and (found := _scores(inner)):
                return found._replace(masks=[*found.masks, bias.__add__])
        return None
    if choice := _made_by(x, "Where"):
        condition, *branches = choice
        inner, filler = branches if branches[1].role == "constant" else branches[::-1]
        found = (
            _scores(inner) if inner.shape == x.shape and (number(filler) or 0) < HIDDEN else None
        )

        def choose(bias: Tensor) -> Tensor:
            return where(condition, *(bias if branch is inner else filler for branch in branches))

        return found and found._replace(masks=[*found.masks, choose])
    (x, scale), softcap = _unscaled(x), 0.0
    if capped := _made_by(x, "Tanh"):
        (x, factor), softcap = _unscaled(capped[0]), scale
        scale *= factor
    product = x.produced_by(MATMUL)
    return _Scores(product, scale, softcap, []) if product else None


@rewrites(MATMUL, changes_rounding=True)
def attend_to_cache(op: Op) -> Tensor | None:
    """The cache is then neither packed nor repeated for the heads that share it."""
    weights, values = op.inputs
    held = (
        _held(values, swapped=False) if op.result.dtype == FLOAT32 and weights.rank == 4 else None
    )
    if held is None:
        return None
    # PyTorch makes zeros of the NaNs of a query that sees no key.
    test, kept, zero = _made_by(weights, "Where") or (weights,) * 3
    is_guarded = _made_by(test, "Equal") == [kept, kept] and number(zero) == 0
    masked = _softmax_of(kept if is_guarded else weights)
    scores = _scores(masked) if masked else None
    keys = _held(scores.product.inputs[1], swapped=True) if scores else None
    if scores is None or keys is None:
        return None
    (query, factor), (key, key_factor), value = _unscaled(scores.product.inputs[0]), keys, held[0]
    if query.shape[:3] != op.result.shape[:3] or key.shape[:3] != value.shape[:3] or held[1] != 1:
        return None
    if (key.shape[0], key.shape[2]) != (query.shape[0], weights.shape[3]):
        return None
    bias = op.result.graph.constant(0, FLOAT32)
    for mask in scores.masks:
        bias = mask(bias)
    bias = reshaped(bias, padded_shape(bias, 4))
    result = attend_in_place(
        query,
        key,
        value,
        *visible_span(bias, key.shape[2]),
        scale=scores.scale * factor * key_factor,
        softcap=scores.softcap,
        bias=bias if scores.masks else None,
        blind_is_zero=is_guarded,
    )
    return transposed(result, (0, 2, 1, 3))
