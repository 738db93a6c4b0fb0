"""Values known while a graph is built: constants, and functions of symbolic dimensions."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benday.errors import Error
from benday.ir.constants import SMALL, Constant, Unrounded, digest
from benday.ir.dimensions import (
    Dim,
    Shape,
    Symbolic,
    Uncountable,
    abbreviated,
    canonical,
    guard,
    maximum,
    minimum,
)
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind, Primitive, primitive
from benday.ir.types import (
    BOOL,
    FLOAT32,
    Array,
    DType,
    TensorType,
    is_float,
    is_half,
    is_small_float,
)
from benday.machine import machine_memory
from benday.ops.precision import Effect, effect_of, for_float32

_DEEPEST_LAZY_CHAIN = 32
"""Each link may be read, so a longer one is computed and kept. Decoding any weight takes fewer."""
_GROWTH_IN_ONE_OP = 4
_GROWTH_IN_ALL = 64
"""Over the elements that a constant comes from. Unpacking bits and padding them stays under it."""
_MOST_ORIGINS = 64
"""More count as one, or else a chain of ops would take memory as the square of its length."""


@primitive("Dimensions", Kind.INDEXED, differentiable=False)
def DIMENSIONS(*, values: Shape, shape: tuple[int, ...], dtype: DType) -> TensorType:
    """Symbolic dimensions as the elements of a tensor."""
    return TensorType(dtype, shape)


@DIMENSIONS.meaning
def _(*, values: tuple[int, ...], shape: tuple[int, ...], dtype: DType) -> Array:
    return np.array(values).astype(dtype).reshape(shape)


def from_dims(graph: Graph, dims: Array, dtype: DType) -> Tensor:
    """A tensor that holds an object array of dimensions."""
    values = tuple(canonical(dim) for dim in dims.flat)
    if not any(isinstance(value, Symbolic) for value in values):
        exact = np.array([(int(value) + 2**63) % 2**64 - 2**63 for value in values], np.int64)
        return graph.constant(exact.astype(dtype).reshape(dims.shape))
    tensor = Tensor(graph, TensorType(dtype, dims.shape))
    tensor.dims = np.array(values, dtype=object).reshape(dims.shape)
    attributes = {"values": values, "shape": dims.shape, "dtype": dtype}
    graph.ops.append(Op(DIMENSIONS, [], [tensor], attributes, graph.ir.origin_nodes))
    return tensor


def constant_value(tensor: Tensor) -> Array | None:
    """What ops see of a constant: float32 numbers, if it is an unrounded small float."""
    if tensor.role != "constant" or tensor.data is None:
        return None
    return (tensor.data.wide if isinstance(tensor.data, Unrounded) else tensor.data).read()


def number(tensor: Tensor) -> float | None:
    """The value of a constant that has one element."""
    value = constant_value(tensor) if tensor.size == 1 else None
    return None if value is None else float(value.flat[0])


def known_dims(tensor: Tensor) -> Array | None:
    """The tensor as an object array of `Dim`, if it is small, whole-numbered and known."""
    if tensor.dims is not None:
        return tensor.dims
    if tensor.role != "constant" or int(tensor.size) > SMALL:
        return None
    value = constant_value(tensor)
    assert value is not None
    numbers = value.astype(np.float64) if is_float(value.dtype) else value
    if is_float(value.dtype) and not (np.isfinite(numbers) & (numbers == np.trunc(numbers))).all():
        return None
    return np.array([int(number) for number in numbers.flat], dtype=object).reshape(value.shape)


def evaluate(primitive: Primitive, arrays: Sequence[Array], attributes: dict[str, Any]) -> Array:
    """The NumPy meaning of an op that has one result."""
    assert primitive.meaning_rule is not None
    with np.errstate(all="ignore"):
        return np.asarray(primitive.meaning_rule(*arrays, **attributes))


class Folded:
    """Reads a folded constant by computing it again, so that it holds no memory of its own."""

    def __init__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any]) -> None:
        self.op, self.attributes = op, attributes
        self.data = data = [tensor.data for tensor in inputs if tensor.data is not None]
        self.shapes = [tuple(map(int, tensor.shape)) for tensor in inputs]
        self.dtypes = [tensor.dtype for tensor in inputs]
        self.depth: int = 1 + max((getattr(each.read, "depth", 0) for each in data), default=0)

    def __call__(self) -> Array:
        """Each constant on the way is computed once, and dropped after its last reader."""
        order = self._needs({})
        readers = Counter(x for each in order for x in _operands(each)) + Counter(self.data)
        arrays: dict[Constant, Array] = {}

        def apply(folded: Folded) -> Array:
            operands = [arrays[each] for each in folded.data]
            for each in folded.data:
                readers[each] -= 1
                if not readers[each]:
                    del arrays[each]
            return evaluate(folded.op, operands, folded.attributes)

        for each in order:
            arrays[each] = apply(each.read) if isinstance(each.read, Folded) else each.read()
        return apply(self)

    def _needs(self, found: dict[Constant, None]) -> dict[Constant, None]:
        """Add the constants that it is computed from, each after its own operands."""
        for each in self.data:
            if each not in found:
                if isinstance(each.read, Folded):
                    each.read._needs(found)
                found[each] = None
        return found


def _operands(constant: Constant) -> Sequence[Constant]:
    return constant.read.data if isinstance(constant.read, Folded) else ()


class _Application(NamedTuple):
    """An op that is not made if it folds. `type` is its result's."""

    graph: Graph
    primitive: Primitive
    inputs: Sequence[Tensor]
    attributes: dict[str, Any]
    type: TensorType

    @property
    def effect(self) -> Effect:
        return effect_of(self.primitive, self.attributes)


def fold(
    graph: Graph,
    primitive: Primitive,
    inputs: Sequence[Tensor],
    attributes: dict[str, Any],
    type: TensorType,
) -> Tensor | None:
    """The op's result without the op, if it is known and not much larger than its operands."""
    if primitive is DIMENSIONS:
        values = np.array(attributes["values"], dtype=object)
        return from_dims(graph, values.reshape(attributes["shape"]), type.dtype)
    if any(tensor.role != "constant" and tensor.dims is None for tensor in inputs):
        return None
    if primitive.meaning_rule is None or is_symbolic((*type.shape, *attributes.values())):
        return None
    if is_ordered(attributes):
        return None
    op, size = _Application(graph, primitive, inputs, attributes, type), int(type.size)
    if any(tensor.dims is not None for tensor in inputs):
        try:
            return _fold_dims(op) if size <= SMALL else None
        except Uncountable:
            # The op itself wraps around, as dimensions do not.
            return None
    if size > SMALL and not _is_affordable(type, inputs):
        return None
    result = _fold_in_float32(op) if graph.ir.wide and _needs_float32(op) else _fold_constants(op)
    if graph.ir.trace and result is not None:
        graph.ir.trace.derived(result, inputs)
    return result


def _is_affordable(type: TensorType, inputs: Sequence[Tensor]) -> bool:
    size, given = int(type.size), [int(tensor.size) for tensor in inputs]
    if size > _GROWTH_IN_ONE_OP * sum(given) or size * type.dtype.itemsize > machine_memory():
        return False
    return size <= max(given) or size <= _GROWTH_IN_ALL * sum(_origins(inputs).values())


def _origins(constants: Sequence[Tensor]) -> dict[str, int]:
    """The sizes of the constants that these were folded from, by their keys."""
    origins: dict[str, int] = {}
    for tensor in constants:
        assert tensor.data is not None
        origins.update(tensor.data.origins or {tensor.data.key: int(tensor.size)})
    return origins


def _fold_constants(op: _Application) -> Tensor | None:
    graph, primitive, inputs, attributes, type = op
    lazy, size = Folded(primitive, inputs, attributes), int(type.size)
    key = digest(primitive.name, attributes, [each.key for each in lazy.data])
    # However small a view of a weight is, `Program.layout` must be able to trace it back.
    views = primitive.kind is Kind.VIEW or (primitive.name == "Cast" and is_half(inputs[0].dtype))
    traced = views and is_float(type.dtype) and len(type.shape) > 1
    shallow = lazy.depth <= _DEEPEST_LAZY_CHAIN
    if (size > SMALL or traced) and shallow and not may_fail(primitive, attributes):
        data = Constant(key, lazy)
    else:
        try:
            data = Constant.of(np.array(lazy()), key)
        except Error:
            # It fails when it runs, with its node's name; an If may never let it run.
            return None
    if size > SMALL and (total := sum((origins := _origins(inputs)).values())) <= size:
        data.origins = origins if len(origins) <= _MOST_ORIGINS else {key: total}
    return graph.stored(type, data)


def _needs_float32(op: _Application) -> bool:
    if any(isinstance(tensor.data, Unrounded) for tensor in op.inputs):
        return op.effect is not Effect.STORES
    return is_small_float(op.type.dtype) and op.effect is Effect.COMPUTES


def _fold_in_float32(op: _Application) -> Tensor | None:
    op = op._replace(inputs=[_in_float32(x) if is_small_float(x.dtype) else x for x in op.inputs])
    dtype, shape = op.type
    if not is_small_float(dtype) or op.effect is Effect.ROUNDS:
        return _fold_constants(op)
    wide = op._replace(attributes=for_float32(op.attributes), type=TensorType(FLOAT32, shape))
    result = _fold_constants(wide)
    if result is None or result.data is None:
        return None
    return op.graph.stored(op.type, Unrounded(result.data, dtype))


def _in_float32(constant: Tensor) -> Tensor:
    graph, type = constant.graph, TensorType(FLOAT32, constant.shape)
    if isinstance(constant.data, Unrounded):
        return graph.stored(type, constant.data.wide)
    cast = _Application(graph, PRIMITIVES["Cast"], [constant], {"dtype": FLOAT32}, type)
    result = _fold_constants(cast)
    assert result is not None
    return result


def may_fail(primitive: Primitive, attributes: dict[str, Any]) -> bool:
    """Whether the op checks its operands' values at run time."""
    return bool(attributes.get("checked")) or primitive.name == "Require"


def is_ordered(attributes: dict[str, Any]) -> bool:
    """Whether the op is a host op that must run at its place among the others of its kind."""
    return "invocation" in attributes and attributes["invocation"].is_ordered


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Symbolic) or (type(value) is tuple and any(map(is_symbolic, value)))


def _truncating_divide(left: Dim, right: Dim) -> Dim:
    signs = [1 if guard(side, ">=", 0) else -1 for side in (left, right)]
    quotient = 0 if guard(right, "==", 0) else (left * signs[0]) // (right * signs[1])
    return quotient * (signs[0] * signs[1])


_ON_ANY_DIMS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: maximum(a, -a),
    "Relu": lambda a: maximum(a, 0),
    "Max": maximum,
    "Min": minimum,
    "Floor": lambda a: a,
    "Ceil": lambda a: a,
    "Equal": lambda a, b: guard(a, "==", b),
    "Less": lambda a, b: guard(a, "<", b),
    "LessEqual": lambda a, b: guard(a, "<=", b),
    "Where": lambda condition, a, b: a if condition else b,
}
_ON_INTEGER_DIMS: dict[str, Callable[..., Any]] = {
    "Div": _truncating_divide,
    "Mod": lambda a, b: 0 if guard(b, "==", 0) else a % b,
    "Fmod": lambda a, b: 0 if guard(b, "==", 0) else a - b * _truncating_divide(a, b),
}
_REDUCING_DIMS: dict[str, Callable[..., Any]] = {
    "ReduceSum": operator.add,
    "ReduceProd": operator.mul,
    "ReduceMax": maximum,
    "ReduceMin": minimum,
}


def _abbreviating(function: Callable[..., Dim]) -> Callable[..., Dim]:
    return lambda *dims: abbreviated(function(*dims))


def _fold_dims(op: _Application) -> Tensor | None:
    graph, primitive, inputs, attributes, type = op
    operands = [dims for tensor in inputs if (dims := known_dims(tensor)) is not None]
    holds_sizes = type.dtype.kind in "if" and type.dtype.itemsize >= 4
    holds_sizes |= not attributes.get("rounds", True)
    if len(operands) < len(inputs) or not (holds_sizes or type.dtype == BOOL):
        return None
    name = primitive.name
    function = _ON_ANY_DIMS.get(name) or (type.dtype.kind == "i" and _ON_INTEGER_DIMS.get(name))
    result: Any
    if function:
        result = np.frompyfunc(_abbreviating(function), len(operands), 1)(*operands)
    elif name == "Cast" and holds_sizes:
        result = operands[0]
    elif name in _REDUCING_DIMS and type.size == 1 and operands[0].size:
        result = functools.reduce(_abbreviating(_REDUCING_DIMS[name]), operands[0].flat)
    elif primitive.kind is Kind.VIEW and name != "Pad":
        result = evaluate(primitive, operands, attributes)
    elif name in ("Gather", "Scatter") and attributes.get("reduction", "none") == "none":
        first = 1 if name == "Gather" else 2
        if any(tensor.dims is not None for tensor in inputs[first:]):
            return None
        indices = [dims.astype(np.int64) for dims in operands[first:]]
        result = evaluate(primitive, operands[:first] + indices, attributes)
    else:
        return None
    shape = tuple(map(int, type.shape))
    return from_dims(graph, np.asarray(result, dtype=object).reshape(shape), type.dtype)
