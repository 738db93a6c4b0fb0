"""Finding attention in the ops by which exporters spell it out, simplified or not."""

from __future__ import annotations

import math
from typing import NamedTuple

from benday.ir.graph import Op, Tensor
from benday.ir.primitive import PRIMITIVES
from benday.ir.types import FLOAT32, is_half
from benday.ops.elementwise import CAST, converted, where
from benday.ops.folding import number
from benday.ops.products import MATMUL
from benday.ops.views import IDENTITY, RESHAPE, STOP_GRADIENT, reshape


class Mask(NamedTuple):
    """A term to add to the scores; or a condition, and the score where it is not `keeps`."""

    tensor: Tensor
    filler: float | None = None
    keeps: bool = True


class Scores(NamedTuple):
    """A product that is scaled, capped and masked, in that order."""

    product: Op
    scale: float
    softcap: float
    masks: list[Mask]

    def bias(self) -> Tensor:
        """What the scores would be if the product were 0. It has four axes."""
        bias = self.product.result.graph.constant(0, FLOAT32)
        for tensor, filler, keeps in self.masks:
            if filler is None:
                bias = bias + converted(tensor, FLOAT32)
            else:
                bias = where(tensor, bias, filler) if keeps else where(tensor, filler, bias)
        return reshape(bias, (1,) * (4 - bias.rank) + bias.shape)

    def kept(self) -> Tensor | None:
        """Where the product counts, unless the bias alone hides it everywhere else."""
        kept = None
        for tensor, filler, keeps in self.masks:
            if filler not in (None, -math.inf):
                own = tensor if keeps else ~tensor
                kept = own if kept is None else kept & own
        return kept


class Weights(NamedTuple):
    scores: Scores
    blind_is_zero: bool
    """PyTorch makes zeros of the NaNs of a query that sees no key."""


def _same(x: Tensor) -> Tensor:
    """Before the ops that keep every element in its place. Half precision is a form of storage."""
    while op := x.produced_by(IDENTITY, CAST, RESHAPE):
        source = op.inputs[0]
        if source.shape != x.shape or not all(
            y.dtype == FLOAT32 or is_half(y.dtype) for y in (x, source)
        ):
            break
        x = source
    return x


def _made_by(tensor: Tensor, name: str) -> list[Tensor]:
    """The operands of its producer, if that is this primitive."""
    op = _same(tensor).produced_by(PRIMITIVES[name])
    return [_same(x) for x in op.inputs] if op else []


def scaling(op: Op) -> tuple[Tensor, float] | None:
    """The operands of a Mul or a Div, if it applies a nonzero number to a tensor of its shape."""
    x, constant = op.inputs
    if op.primitive.name == "Mul" and not number(constant):
        x, constant = constant, x
    value = number(constant)
    return (x, value) if value and x.shape == op.result.shape else None


def unscaled(x: Tensor) -> tuple[Tensor, float]:
    """`x` without its constant factors, and their product."""
    factor = 1.0
    while (op := x.produced_by(PRIMITIVES["Mul"], PRIMITIVES["Div"])) and (found := scaling(op)):
        x, value = found
        factor = factor / value if op.primitive.name == "Div" else factor * value
    return x, factor


def weights_of(x: Tensor) -> Weights | None:
    """`x` as a softmax of scores, along its last axis."""
    masked, is_guarded = softmax_of(x)
    scores = _scores(masked) if masked else None
    return Weights(scores, is_guarded) if scores else None


def softmax_of(x: Tensor) -> tuple[Tensor | None, bool]:
    """What `x` is the softmax of, along its last axis, and whether its NaNs are made zeros."""
    test, kept, zero = _made_by(x, "Where") or (x,) * 3
    if negated := _made_by(test, "Not"):
        (test,), kept, zero = negated, zero, kept
    is_guarded = _made_by(test, "Equal") == [kept, kept] and number(zero) == 0
    return _softmax_of(kept if is_guarded else x), is_guarded


def _softmax_of(weights: Tensor) -> Tensor | None:
    def along_keys(x: Tensor, name: str) -> list[Tensor]:
        return _made_by(x, name) if x.shape == (*weights.shape[:-1], 1) else []

    powers, inverse = _made_by(weights, "Mul") or (weights, weights)
    one, total = _made_by(inverse, "Div") or (weights, weights)
    if number(one) != 1 or along_keys(total, "ReduceSum") != [powers]:
        return None
    (shifted,) = _made_by(powers, "Exp") or (weights,)
    if (through := shifted.produced_by(STOP_GRADIENT)) and len(through.inputs) == 2:
        shifted = through.inputs[0]
    scores, peak = _made_by(shifted, "Sub") or (weights, weights)
    return scores if along_keys(peak, "ReduceMax") == [scores] else None


def _scores(x: Tensor) -> Scores | None:
    if op := _same(x).produced_by(PRIMITIVES["Add"]):
        # The bias is read as it is: a gradient may be asked for, or stopped, at any of its casts.
        for inner, bias in (op.inputs, op.inputs[::-1]):
            if inner.shape == x.shape and (found := _scores(inner)):
                return found._replace(masks=[*found.masks, Mask(bias)])
        return None
    if choice := _made_by(x, "Where"):
        condition, *branches = choice
        keeps = branches[1].role == "constant"
        inner, filler = branches if keeps else branches[::-1]
        found = _scores(inner) if inner.shape == x.shape and number(filler) is not None else None
        return found and found._replace(
            masks=[*found.masks, Mask(condition, number(filler), keeps)]
        )
    (x, scale), softcap = unscaled(_same(x)), 0.0
    if capped := _made_by(x, "Tanh"):
        (x, factor), softcap = unscaled(capped[0]), scale
        scale *= factor
    product = _same(x).produced_by(MATMUL)
    return Scores(product, scale, softcap, []) if product else None
