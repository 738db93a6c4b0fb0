"""Ops that call graphs: Call, If and Loop.

Each has the attributes `graphs` and `positions`, which `Op.calls` pairs up. What a graph captures
is passed as further operands, so a called graph reads nothing but its inputs and constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, maximum, prove
from benday.ir.editing import Copier
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind, primitive
from benday.ir.types import BOOL, INT64, TensorType, is_integer
from benday.ops import views
from benday.ops.apply import apply_in, as_tensor, graph_of, same_shape
from benday.ops.elementwise import converted
from benday.ops.folding import constant_value, known_dims

Positions = tuple[tuple[int, ...], ...]

_FOREVER = 2**63 - 1
_MOST_INLINED_OPS, _MOST_INLINED_CALLS = 4096, 64
"""For one Call. Calls of calls multiply, and only `simplify` sets a limit to that."""


def _check_types(what: str, given: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    if len(given) != len(wanted):
        raise ModelError(f"{what}: there are {len(given)}, but {len(wanted)} are needed")
    for actual, formal in zip(given, wanted, strict=True):
        if actual.dtype != formal.dtype or not same_shape(actual.shape, formal.shape):
            raise ShapeError(f"{what}: {actual.describe()} does not match {formal.describe()}")


def _check_calls(operands: Sequence[Tensor], graphs: Sequence[Graph], positions: Positions) -> None:
    for graph, taken in zip(graphs, positions, strict=True):
        given = [operands[position] for position in taken]
        _check_types(f"the inputs of graph {graph.name!r}", given, graph.inputs)


@primitive("Call", Kind.CONTROL)
def CALL(*operands: Tensor, graphs: Sequence[Graph], positions: Positions) -> list[TensorType]:
    _check_calls(operands, graphs, positions)
    return [tensor.type for tensor in graphs[0].outputs]


@primitive("If", Kind.CONTROL)
def IF(*operands: Tensor, graphs: Sequence[Graph], positions: Positions) -> list[TensorType]:
    """The first operand, a boolean scalar, chooses the first graph if it is true."""
    _check_calls(operands, graphs, positions)
    _check_types("the outputs of the two branches", graphs[1].outputs, graphs[0].outputs)
    return [tensor.type for tensor in graphs[0].outputs]


@primitive("Loop", Kind.CONTROL)
def LOOP(
    *operands: Tensor,
    graphs: Sequence[Graph],
    positions: Positions,
    carried: int,
    length: Dim,
    reverse: bool,
) -> list[TensorType]:
    """(trips, condition, *carried, *invariants) to (*carried, *stacked).

    The body takes (trip, condition, *carried, *invariants) and gives (condition, *carried,
    *stacked). If anything is stacked there are at most `length` trips, and each stacked result has
    `length` rows, of which those that no trip wrote are zero. With `reverse` the trips count down
    to 0, each still writing the row of its number, and the condition must stay true.
    """
    (body,) = graphs
    _check_calls(operands, graphs, positions)
    what = f"the condition and carried outputs of graph {body.name!r}"
    _check_types(what, body.outputs[: 1 + carried], body.inputs[1 : 2 + carried])
    stacked = [TensorType(x.dtype, (length, *x.shape)) for x in body.outputs[1 + carried :]]
    return [tensor.type for tensor in body.inputs[2 : 2 + carried]] + stacked


def _caller(graphs: Sequence[Graph], operands: Sequence[Any]) -> Graph:
    ir = graphs[0].ir
    known = [*operands, *(tensor for graph in graphs for tensor in graph.captures)]
    tensors = [operand for operand in known if isinstance(operand, Tensor)]
    caller = graph_of(tensors) if tensors else (ir._scopes or [ir.main])[-1]
    reached = dict.fromkeys(graphs)
    pending = list(graphs)
    for graph in pending:
        if graph is caller or graph is ir.main or graph.ir is not caller.ir:
            raise ModelError(
                f"graph {caller.name!r} cannot call graph {graphs[0].name!r}",
                hint="graphs must belong to one Ir, and cannot call themselves or the main graph",
            )
        fresh = {
            callee: None for op in graph.ops for callee, _ in op.calls if callee not in reached
        }
        reached.update(fresh)
        pending += fresh
    return caller


def _bind(
    leading: Sequence[Tensor], inputs: Sequence[Tensor], graphs: Sequence[Graph]
) -> tuple[list[Tensor], dict[str, Any]]:
    operands = [*leading, *inputs]
    shared, positions = tuple(range(len(leading), len(operands))), []
    for graph in graphs:
        positions.append(shared + tuple(range(len(operands), len(operands) + len(graph.captures))))
        operands += graph.captures
    return operands, {"graphs": tuple(graphs), "positions": tuple(positions)}


def _scalar(value: Any, graph: Graph, dtype: Any, what: str) -> Tensor:
    tensor = as_tensor(value, graph, dtype)
    fits = is_integer(tensor.dtype) if dtype == INT64 else tensor.dtype == dtype
    if not fits or not same_shape([tensor.size], [1]):
        raise ModelError(f"{what} must be one {dtype.name}, not {tensor.describe()}")
    return converted(views.reshape(tensor, ()) if tensor.rank else tensor, dtype)


def call(graph: Graph, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Run `graph` on `inputs`."""
    return tuple(apply_in(_caller([graph], inputs), CALL, *_bind([], inputs, [graph])))


def cond(
    condition: Tensor | bool, then_graph: Graph, else_graph: Graph, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Run one of two graphs on `inputs`. Their outputs must have the same types and shapes."""
    graphs = [then_graph, else_graph]
    caller = _caller(graphs, [condition, *inputs])
    chosen = _scalar(condition, caller, BOOL, "the condition")
    return tuple(apply_in(caller, IF, *_bind([chosen], inputs, graphs)))


def loop(
    body: Graph,
    carried: Sequence[Tensor] = (),
    trips: Tensor | Dim | None = None,
    condition: Tensor | bool = True,
    *,
    invariants: Sequence[Tensor] = (),
    max_trips: Dim | None = None,
) -> tuple[Tensor, ...]:
    """Run `body` until `trips` are done or its condition is false.

    The body takes (trip, condition, *carried, *invariants) and gives (condition, *carried,
    *stacked). The result is (*carried, *stacked). A stacked result has a row for each of `trips`,
    or of `max_trips` where `trips` is known only at run time; rows that no trip wrote are zero.
    """
    caller = _caller([body], [trips, condition, *carried, *invariants])
    count = _scalar(_FOREVER if trips is None else trips, caller, INT64, "the trip count")
    going = _scalar(condition, caller, BOOL, "the condition")
    length: Dim = 0
    if len(body.outputs) > 1 + len(carried):
        known = None if trips is None else known_dims(count)
        limit = known.item() if max_trips is None and known is not None else max_trips
        if limit is None:
            raise ModelError(
                f"graph {body.name!r} has stacked outputs, but their length is not known",
                hint="give max_trips, or a number for trips",
            )
        length = maximum(limit, 0)
    return tuple(_loop(caller, body, [count, going, *carried, *invariants], len(carried), length))


def bounded_loop(
    body: Graph, carried: Sequence[Tensor], trips: Tensor | Dim, length: Dim, reverse: bool
) -> list[Tensor]:
    """A Loop whose body never stops it. `length` is as `Loop.length` has it."""
    caller = _caller([body], [trips, *carried])
    leading = [_scalar(trips, caller, INT64, "the trip count"), caller.constant(True)]
    return _loop(caller, body, [*leading, *carried], len(carried), length, reverse)


def _loop(
    caller: Graph,
    body: Graph,
    inputs: Sequence[Tensor],
    carried: int,
    length: Dim,
    reverse: bool = False,
) -> list[Tensor]:
    operands, attributes = _bind([], inputs, [body])
    attributes |= {"carried": carried, "length": length, "reverse": reverse}
    return apply_in(caller, LOOP, operands, attributes)


def most_trips(loop: Loop) -> list[Dim]:
    """Numbers that the count of trips does not exceed."""
    trips = known_dims(loop.trips)
    return ([] if trips is None else [trips.item()]) + ([loop.length] if loop.stacks else [])


def _starts(loop: Loop) -> bool:
    return known_dims(loop.trips) is not None and bool(constant_value(loop.condition))


def surely_runs(loop: Loop) -> bool:
    """Whether there is at least one trip."""
    return _starts(loop) and all(prove(limit, ">", 0) for limit in most_trips(loop))


def trip_count(loop: Loop) -> Dim | None:
    """The number of trips, if sizes alone decide it and every row of a stack is written."""
    going = views.without_identities(loop.body.outputs[0])
    if not (_starts(loop) and (going is loop.body.inputs[1] or constant_value(going))):
        return None
    trips, *length = most_trips(loop)
    if not length:
        return maximum(trips, 0)
    return length[0] if length[0] == maximum(trips, 0) or prove(trips, ">=", length[0]) else None


def reapply(op: Op, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The same op on other inputs, in `graph`."""
    with graph.ir.origin(*op.nodes):
        return apply_in(graph, op.primitive, inputs, op.attributes)


class Replayer(Copier):
    """Applies each op anew, so that it takes its types from its new operands and may fold."""

    def copy_op(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        return reapply(op, self.graph, inputs)

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        return self.graph.capture(tensor)


class _Inliner(Replayer):
    def copy_op(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        if op.primitive is not CALL or not _expands_little(op):
            return super().copy_op(op, inputs)
        ((callee, positions),) = op.calls
        mapped = replay(callee, self.graph, [inputs[at] for at in positions], inline=True)
        return [mapped[tensor] for tensor in callee.outputs]


def _expands_little(call: Op) -> bool:
    calls, size = [call], 0
    for op in calls:
        inner = op.calls[0][0].ops
        calls += [each for each in inner if each.primitive is CALL]
        size += len(inner)
        if size > _MOST_INLINED_OPS or len(calls) > _MOST_INLINED_CALLS:
            return False
    return True


def replay(
    source: Graph, graph: Graph, inputs: Sequence[Tensor], inline: bool = False
) -> dict[Tensor, Tensor]:
    """Copy the ops of `source` into `graph`, on `inputs`. The result maps old tensors to new."""
    outputs = source.outputs
    copy = (_Inliner if inline else Replayer)(graph, dict(zip(source.inputs, inputs, strict=True)))
    copy.copy_ops(list(source.ops))
    return copy.copies | {tensor: copy(tensor) for tensor in outputs}
