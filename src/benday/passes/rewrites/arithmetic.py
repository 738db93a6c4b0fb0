"""Element-wise ops and reductions that can be done with less."""

from __future__ import annotations

import math

import numpy as np

from benday.ir.dimensions import nominal
from benday.ir.editing import replace_ops
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind
from benday.ir.types import BOOL, FLOAT32, FLOAT64, DType, extreme, is_float
from benday.ops import elementwise
from benday.ops.apply import broadcast_shapes
from benday.ops.elementwise import BITCAST, CAST, COPY, REQUIRE, WHERE
from benday.ops.folding import constant_value, number
from benday.ops.reductions import REDUCE_MAX, REDUCE_SUM
from benday.ops.views import BROADCAST
from benday.passes.rewrites.table import remake, rewrites, rewrites_graph, spread, uniform
from benday.passes.sensitivity import Level, Sensitivity

ADD, SUB, MUL, DIV = (PRIMITIVES[name] for name in ("Add", "Sub", "Mul", "Div"))
_POW, _SQRT, _EXP, _NEG = (PRIMITIVES[name] for name in ("Pow", "Sqrt", "Exp", "Neg"))
_AND, _OR, _NOT = (PRIMITIVES[name] for name in ("And", "Or", "Not"))


def _on_smaller_operands(op: Op, operands: list[Tensor]) -> Tensor | None:
    if operands == op.inputs or op.primitive is COPY:
        return None
    # A check of no elements passes, whatever was broadcast to them.
    shapes = (operand.shape for operand in operands)
    if op.primitive is REQUIRE and broadcast_shapes(*shapes) != op.result.shape:
        return None
    return spread(remake(op, operands), op.result.shape)


@rewrites(Kind.ELEMENTWISE)
def drop_broadcasts(op: Op) -> Tensor | None:
    """Element-wise ops broadcast their operands themselves."""
    views = [tensor.produced_by(BROADCAST) for tensor in op.inputs]
    return _on_smaller_operands(op, [v.inputs[0] if v else x for v, x in zip(views, op.inputs)])


@rewrites(Kind.ELEMENTWISE)
def uniform_constants(op: Op) -> Tensor | None:
    """A constant that holds one value throughout is a scalar."""
    if op.primitive is REQUIRE:
        return None
    values = [uniform(x) if x.role == "constant" and x.rank else None for x in op.inputs]
    constant = op.result.graph.constant
    operands = [x if value is None else constant(value) for x, value in zip(op.inputs, values)]
    return _on_smaller_operands(op, operands)


@rewrites(ADD, SUB, MUL, DIV, _AND, _OR)
def neutral_operands(op: Op) -> Tensor | None:
    """x + 0, x - 0, x * 1, x / 1, and their like for booleans. Floats times 0 may be NaN."""
    if op.primitive in (_AND, _OR) and op.result.dtype != BOOL:
        return None
    neutral = int(op.primitive in (MUL, DIV, _AND))
    for position in (1,) if op.primitive in (SUB, DIV) else (1, 0):
        value = number(op.inputs[position])
        if value == neutral:
            return spread(op.inputs[1 - position], op.result.shape)
        if value is not None and op.result.dtype == BOOL:
            return spread(op.inputs[position], op.result.shape)
    return None


@rewrites(WHERE, REQUIRE)
def known_conditions(op: Op) -> Tensor | None:
    if op.primitive is REQUIRE:
        holds = constant_value(op.inputs[1])
        return spread(op.inputs[0], op.result.shape) if holds is not None and holds.all() else None
    condition, left, right = op.inputs
    chosen = uniform(condition)
    if chosen is not None or left is right:
        return spread(left if chosen else right, op.result.shape)
    negation = condition.produced_by(_NOT)
    return remake(op, [negation.inputs[0], right, left]) if negation else None


@rewrites(_NEG, _NOT)
def double_negation(op: Op) -> Tensor | None:
    inner = op.inputs[0].produced_by(op.primitive)
    return inner.inputs[0] if inner else None


@rewrites(_POW)
def small_powers(op: Op) -> Tensor | None:
    x, exponent = op.inputs[0], number(op.inputs[1])
    floats = x.dtype in (FLOAT32, FLOAT64)
    if exponent in (1, 2):
        power = x if exponent == 1 else x * x
    elif exponent in (3, 4) and (floats or not is_float(x.dtype)):
        square = x * x
        power = square * (x if exponent == 3 else square)
    elif floats and exponent == 0.5:
        power = _square_root(x)
    elif floats and exponent == -1:
        power = 1 / x
    else:
        return None
    return spread(power, op.result.shape)


@rewrites(_POW, changes_rounding=True)
def inverse_powers(op: Op) -> Tensor | None:
    """These round twice: (1 / 10) * (1 / 10) is just above 0.01."""
    x, exponent = op.inputs[0], number(op.inputs[1])
    if x.dtype not in (FLOAT32, FLOAT64) or exponent not in (-0.5, -2):
        return None
    inverse = 1 / (x if exponent == -2 else _square_root(x))
    return spread(inverse * inverse if exponent == -2 else inverse, op.result.shape)


def _square_root(x: Tensor) -> Tensor:
    """Unlike Sqrt, the power 0.5 takes minus infinity to infinity and -0 to 0."""
    return elementwise.where(elementwise.equal(x, -math.inf), math.inf, abs(elementwise.sqrt(x)))


def _holds_every_value(wide: DType, narrow: DType) -> bool:
    if narrow == BOOL or wide == BOOL:
        return narrow == BOOL and wide.kind in "biuf" and wide.itemsize > 1
    if is_float(narrow):
        return wide in (FLOAT32, FLOAT64) and wide.itemsize >= narrow.itemsize
    low, high = extreme(narrow, highest=False), extreme(narrow, highest=True)
    if is_float(wide):
        return wide in (FLOAT32, FLOAT64) and high < 2 ** np.finfo(wide).nmant
    return extreme(wide, highest=False) <= low and high <= extreme(wide, highest=True)


@rewrites(CAST, BITCAST)
def merge_casts(op: Op) -> Tensor | None:
    """A cast that loses nothing need not precede another."""
    x, wanted = op.inputs[0], op.result.dtype
    if x.dtype == wanted:
        return x
    inner = x.produced_by(op.primitive)
    if inner is None:
        return None
    first = inner.inputs[0]
    if op.primitive is BITCAST:
        plain = all(dtype.kind in "iuf" for dtype in (first.dtype, x.dtype, wanted))
        return remake(op, [first]) if plain else None
    if not _holds_every_value(x.dtype, first.dtype):
        return None
    # Floats saturate on their way to an integer type, where integers wrap.
    same_way = is_float(first.dtype) == is_float(x.dtype) or first.dtype in (BOOL, wanted)
    return remake(op, [first]) if same_way or wanted in (FLOAT32, FLOAT64) else None


@rewrites(Kind.REDUCTION)
def idle_reductions(op: Op) -> Tensor | None:
    x = op.inputs[0]
    return x if x.shape == op.result.shape else None


def _reciprocal(divisor: Tensor) -> np.ndarray | None:
    """1 over a constant, if that is a normal number throughout."""
    value = constant_value(divisor)
    if value is None or divisor.dtype not in (FLOAT32, FLOAT64):
        return None
    tiny, size = np.finfo(value.dtype).tiny, np.abs(value)
    return 1 / value if ((size >= tiny) & (size <= 1 / tiny)).all() else None


@rewrites(DIV)
def exact_reciprocals(op: Op) -> Tensor | None:
    """Dividing by a power of two is multiplying by another."""
    x, divisor = op.inputs
    value = number(divisor)
    if value is None or abs(math.frexp(value)[0]) != 0.5:
        return None
    inverse = _reciprocal(divisor)
    return None if inverse is None else x * inverse


def _has_safe_reciprocal(divisor: Tensor) -> bool:
    """Whether 1 / divisor neither overflows nor underflows."""
    if divisor.produced_by(_SQRT) or _reciprocal(divisor) is not None:
        return True
    # Softmax's sum lies between 1 and the number of its terms.
    total = divisor.produced_by(REDUCE_SUM)
    weights = total and total.inputs[0].produced_by(_EXP)
    shifted = weights and weights.inputs[0].produced_by(SUB)
    peak = shifted and shifted.inputs[1].produced_by(REDUCE_MAX)
    if total is None or shifted is None or peak is None:
        return False
    return peak.inputs[0] is shifted.inputs[0] and peak.attributes == total.attributes


def _is_worth_a_product(op: Op, returned: bool) -> bool:
    x, divisor = op.inputs
    if x.dtype not in (FLOAT32, FLOAT64) or nominal(divisor.size) >= nominal(op.result.size):
        return False
    # The mean of equal numbers must equal them, or normalizing magnifies the difference.
    exact = divisor.role == "constant" and (returned or x.produced_by(REDUCE_SUM))
    return not exact and _has_safe_reciprocal(divisor)


@rewrites_graph
def multiply_by_reciprocals(graph: Graph, sensitivity: Sensitivity) -> bool:
    """Many divisions by one number become products, where the last bit cannot matter."""
    chosen = {
        op
        for op in graph.ops
        if op.primitive is DIV
        and sensitivity.allows_rounding(op)
        and _is_worth_a_product(op, sensitivity[op.result] is Level.RETURNED)
    }
    if not chosen:
        return False
    replaced = replace_ops(
        graph, lambda op: op.inputs[0] * (1 / op.inputs[1]) if op in chosen else None
    )
    for old, new in replaced.items():
        new.name = old.name
        sensitivity.inherit(old, new)
    return True
