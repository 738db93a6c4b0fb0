"""Where the last bit of a result matters, so that rewrites that change rounding can keep away.

41 * (1 / 41) is just below 1, which is harmless until it is floored or compared. Each op asks
something of its operands, given what is asked of its result, and these demands travel back through
views, arithmetic and called graphs. They end at a product with learned weights: its sums round in
any order, ONNX fixes none, and so no bit of what went into it can be relied on.

A tensor's level only rises, and there are four, so the analysis takes linear time.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, Array, is_float
from benday.ops.control import CALL, LOOP
from benday.ops.folding import number
from benday.ops.quantized import stored_small
from benday.ops.views import CONCAT, sources


class Level(enum.IntEnum):
    NONE = 0
    RETURNED = 1
    """The caller sees it, and would notice a quotient that is not quite whole."""
    TIES = 2
    """It decides a choice or is rounded to nearest: only a value that can be exact is at risk."""
    EXACT = 3
    """It is floored or truncated, or the outcome of comparing it is used as data."""


_DISCONTINUOUS = {
    **dict.fromkeys(("Floor", "Ceil", "Mod", "Fmod", "Bitcast", "Host"), Level.EXACT),
    **dict.fromkeys(("Round", "Sign", "TopIndices"), Level.TIES),
}
_COMPARISONS = ("Equal", "Less", "LessEqual")
_TRANSCENDENTAL = ("Exp", "Expm1", "Log", "Log1p", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Atan2")
_SHIFTS = ("Add", "AddBias", "Sub")

_ROUNDING_SHIFT = 2.0**10
"""Adding a constant of this size drops so many bits that it may be there to drop them."""
_OVERFLOWING = 2.0**60
"""A comparison with a number of this size looks for an overflow."""
_BITS_OF_DESIGNED_WEIGHTS = 16
_SAMPLED_WEIGHTS = 4096
_LONGEST_TRACE = 8


class Sensitivity:
    """The level of each tensor of an `Ir`. It must be told of ops that are made later."""

    def __init__(self) -> None:
        self._levels: dict[Tensor, Level] = {}
        self._passed: dict[Tensor, list[Tensor]] = {}
        """For a graph's input or a control op's result, the tensors whose value it may take."""
        self._verdicts: dict[tuple[object, str], bool] = {}
        self._trained: set[Tensor] = set()

    def __getitem__(self, tensor: Tensor) -> Level:
        return self._levels.get(tensor, Level.NONE)

    def analyze(self, main: Graph) -> None:
        """Start afresh: a simpler graph may show that less is at stake."""
        self._levels, self._passed = {}, {}
        self._trained = {
            x for name, x in main.variables.items() if name in main.updates or name in main.volatile
        }
        self._trained.update(x for x in main.inputs if x.name in main.volatile)
        returned = Level.TIES if main.ir.continued else Level.RETURNED
        results = main.outputs_and_updates
        self._raise((x, Level.EXACT if x.dtype == BOOL else returned) for x in results)
        self.add(main.ops)

    def add(self, ops: Sequence[Op]) -> None:
        """Take account of these ops, and of the graphs that they call."""
        pending, reached = list(ops), set()
        while pending:
            op = pending.pop()
            if op.kind is not Kind.CONTROL:
                self._raise(self._demands(op))
                continue
            self._connect(op)
            for graph, _ in op.calls:
                if graph not in reached:
                    reached.add(graph)
                    pending += graph.ops

    def inherit(self, old: Tensor, new: Tensor) -> None:
        if self[old] > self[new]:
            self._raise([(new, self[old])])

    def allows_rounding(self, op: Op) -> bool:
        """Whether a rewrite may change the last bits of the op's result."""
        level = self[op.result]
        if op.kind is not Kind.PRODUCT:
            shifts = (op, *(x.producer for x in op.inputs))
            return level < Level.TIES and not any(map(self._is_shift, shifts))
        if level < Level.TIES or self._is_training(op):
            return True
        # Even with learned weights, equal windows give equal sums and zeros give zero.
        return level < Level.EXACT and self._is_inexact(op)

    def allows_narrowing(self, product: Op) -> bool:
        """Whether its operands may lose most of their bits.

        A mask, a stencil or a Fourier basis would pass all of them on.
        """
        # An optimizer chooses by the size of a gradient, but never has a tie to break.
        in_training = bool(self._trained) and self[product.result] < Level.EXACT
        if not (in_training or self.allows_rounding(product)):
            return False
        if self._is_quantized(product):
            return True
        origins = [self._source(x) for x in product.inputs if not x.produced_by(CONCAT)]
        constants = [x for x in origins if x.role == "constant"]
        if any(self._holds(_peak_at_one, x) for x in constants):
            return False
        return not constants or self._is_inexact(product)

    def _raise(self, demands: Iterable[tuple[Tensor, Level]]) -> None:
        pending, levels = list(demands), self._levels
        while pending:
            tensor, level = pending.pop()
            if level <= levels.get(tensor, Level.NONE):
                continue
            levels[tensor] = level
            if tensor in self._passed:
                pending += ((source, level) for source in self._passed[tensor])
            elif tensor.producer is not None:
                pending += self._demands(tensor.producer)

    def _connect(self, op: Op) -> None:
        pairs: list[tuple[Tensor, Tensor]] = []
        conditions = [] if op.primitive is CALL else op.inputs[: 1 + (op.primitive is LOOP)]
        for graph, positions in op.calls:
            results = graph.outputs
            pairs += zip(graph.inputs, (op.inputs[position] for position in positions))
            if op.primitive is LOOP:
                carried = Loop(op).current
                conditions, results = [*conditions, results[0]], results[1:]
                pairs += [*zip(carried, results), *zip(op.outputs, carried)]
            pairs += zip(op.outputs, results)
        for tensor, source in pairs:
            self._passed.setdefault(tensor, []).append(source)
        self._raise((source, self[tensor]) for tensor, source in pairs)
        self._raise((condition, Level.EXACT) for condition in conditions)

    def _demands(self, op: Op) -> Iterator[tuple[Tensor, Level]]:
        name, level, operands = op.primitive.name, self[op.result], sources(op)
        if op.kind is Kind.CONTROL:
            return
        if name in _DISCONTINUOUS:
            level = _DISCONTINUOUS[name]
        elif name in ("PartialAttention", "AttentionGradient"):
            level = Level.NONE
        elif name in _TRANSCENDENTAL:
            # These are exact at a few points, such as tanh(0), which a threshold may single out.
            level = level if level is Level.EXACT else Level.NONE
        elif name in _COMPARISONS:
            level = min(level, _compared(*operands))
        elif name == "Cast":
            level = _converted(op, level)
        elif name == "Where":
            yield operands[0], Level.NONE if _is_continuous(op) else Level.TIES
            operands = operands[1:]
        elif name == "Require":
            yield operands[1], Level.TIES
        elif op.kind is Kind.PRODUCT:
            level = Level.NONE if level < Level.TIES or self._is_inexact(op) else level
        elif level < Level.TIES and self._is_shift(op):
            level = Level.TIES
        if level:
            yield from ((operand, level) for operand in operands)

    def _holds(self, test: Callable[[Array], bool], tensor: Tensor) -> bool:
        """Whether it is a stored tensor of floats whose value passes the test."""
        if tensor.data is None or not is_float(tensor.dtype) or tensor.size == 0:
            return False
        key = test, tensor.data.key
        if key not in self._verdicts:
            self._verdicts[key] = test(tensor.data.read())
        return self._verdicts[key]

    def _source(self, tensor: Tensor) -> Tensor:
        """What a tensor is a view or a conversion of."""
        for _ in range(_LONGEST_TRACE):
            op = tensor.producer
            if op is not None and (op.kind is Kind.VIEW or op.primitive.name == "Cast"):
                tensor = op.inputs[0]
            elif op is None and tensor in self._passed:
                tensor = self._passed[tensor][0]
            else:
                break
        return tensor

    def _is_training(self, product: Op) -> bool:
        """Whether the product's bits change with every step anyway."""
        weights = (self._source(x) in self._trained for x in product.inputs)
        return product.primitive.name == "ConvFilterGradient" or any(weights)

    def _is_quantized(self, product: Op) -> bool:
        """It is asked before any test of the weights' values, for which they would expand."""
        weights = self._source(product.inputs[-1])
        forms = (stored_small(weights, transposed=transposed) for transposed in (True, False))
        return any(form is not None and form.format.bits for form in forms)

    def _is_inexact(self, product: Op) -> bool:
        if self._is_quantized(product):
            return True
        learned = (self._holds(_look_learned, self._source(x)) for x in reversed(product.inputs))
        return self._is_training(product) or any(learned)

    def _is_shift(self, op: Op | None) -> bool:
        """Whether it may be half of x + k - k, which rounds x to the spacing of floats near k."""
        if op is None or op.primitive.name not in _SHIFTS:
            return False
        return any(x.role == "constant" and self._holds(_are_large, x) for x in op.inputs)


def _are_large(values: Array) -> bool:
    return abs(float(values.flat[0])) >= _ROUNDING_SHIFT <= float(np.abs(values).min())


def _peak_at_one(values: Array) -> bool:
    """As cosines do, windowed or not, and learned weights all but never."""
    return max(float(values.max()), -float(values.min())) == 1


def _look_learned(weights: Array) -> bool:
    """Masks, averages and stencils have one sign, or are small multiples of a power of two."""
    sample = weights.flat[:: weights.size // _SAMPLED_WEIGHTS | 1].astype(np.float64)
    if not (np.isfinite(sample).all() and sample.min() < 0 < sample.max()):
        return False
    _, exponent = np.frexp(np.abs(sample).max())
    return bool((np.ldexp(sample, _BITS_OF_DESIGNED_WEIGHTS - exponent) % 1).any())


def _is_extreme_of(tensor: Tensor, x: Tensor) -> bool:
    op = tensor.producer
    return op is not None and op.primitive.name in ("ReduceMax", "ReduceMin") and x in op.inputs


def _compared(left: Tensor, right: Tensor) -> Level:
    """The most that a comparison asks of its operands."""
    if left is right or any(abs(number(x) or 0) >= _OVERFLOWING for x in (left, right)):
        return Level.NONE
    # Finding a maximum, whether by x == max(x) or by x - max(x) == 0, can only go wrong at a tie.
    shift = left.producer if number(right) == 0 else None
    if shift is not None and shift.primitive.name == "Sub":
        left, right = shift.inputs
    return Level.TIES if _is_extreme_of(right, left) else Level.EXACT


def _converted(cast: Op, level: Level) -> Level:
    source, wanted = cast.inputs[0].dtype, cast.result.dtype
    if source == BOOL or not is_float(wanted):
        return Level.EXACT if source == BOOL or is_float(source) else Level.NONE
    if wanted.itemsize >= source.itemsize:
        return level
    return max(level, Level.TIES if wanted.itemsize == 1 else Level.RETURNED)


def _is_continuous(where: Op) -> bool:
    """Whether both branches agree where the condition changes, as in Clip and LeakyRelu."""
    comparison, branches = where.inputs[0].producer, where.inputs[1:]
    if comparison is None or comparison.primitive.name not in _COMPARISONS:
        return False
    for x, bound in (comparison.inputs, comparison.inputs[::-1]):
        if x not in branches:
            continue
        other, value = branches[branches[0] is x], number(bound)
        if other is bound or (value is not None and value == number(other)):
            return True
        slope = other.producer
        if value == 0 and slope is not None and slope.primitive.name == "Mul" and x in slope.inputs:
            return True
    return False
