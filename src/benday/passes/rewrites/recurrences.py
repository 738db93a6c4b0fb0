"""Moving out of a Loop what no later trip waits for, so that small products become one large one.

A recurrent layer keeps only its recurrence: the inputs' projection goes before the loop, and the
outputs' projection and each weight's gradient after it. Sums change their order, and nothing else.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from benday.ir.dimensions import nominal, product
from benday.ir.editing import replace_ops, substitute
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.types import is_integer
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.control import LOOP, reapply, trip_count
from benday.ops.elementwise import converted
from benday.ops.indexing import take
from benday.ops.products import MATMUL, swap_last
from benday.passes.rewrites.arithmetic import ADD
from benday.passes.rewrites.control import new_input, remake_loop
from benday.passes.rewrites.table import reshaped, rewrites
from benday.passes.vectorize import Vectorizer

_FEW_ROWS = 256
"""A product of more rows than this is as fast as a larger one."""
_MOVES = (views.IDENTITY, views.RESHAPE, views.TRANSPOSE)


def _vectorizer(op: Op) -> Vectorizer | None:
    count = trip_count(Loop(op))
    return None if count is None or count in (0, 1) else Vectorizer(Loop(op), count)


def _rebuild(body: Graph, replacements: Mapping[Op, Callable[[], Tensor]]) -> None:
    """Compute the results of some of the body's ops in another way."""
    replace_ops(body, lambda op: replacements[op]() if op in replacements else None)


def _step_of(current: Tensor, following: Tensor) -> Tensor | None:
    """The constant by which an integer grows on each trip."""
    addition = views.without_identities(following).produced_by(ADD)
    if addition is None or not is_integer(current.dtype) or current not in addition.inputs:
        return None
    step = addition.inputs[addition.inputs[0] is current]
    return step if step.role == "constant" else None


@rewrites(LOOP)
def counters_from_trips(op: Op) -> list[Tensor] | None:
    """A carried counter follows from the trip's number, and so is no state."""
    loop = Loop(op)
    counters = [
        (current, first, step)
        for current, first, following in zip(loop.current, loop.initial, loop.next)
        if not loop.reverse and (step := _step_of(current, following))
    ]
    if not counters:
        return None
    body, replaced = loop.body, {}
    ops, body.ops = body.ops, []
    with body:
        for current, first, step in counters:
            replaced[current] = new_input(body, first) + converted(loop.trip, step.dtype) * step
    body.ops += ops
    substitute(body, replaced)
    operands = [*op.inputs, *(first for _, first, _ in counters)]
    return remake_loop(op, operands, op.outputs, loop.carried)


def _is_projection(op: Op, trips: Vectorizer) -> bool:
    """Whether it multiplies a few varying rows by a matrix that is the same on every trip."""
    if op.primitive is not MATMUL or op.inputs[0] not in trips.varying:
        return False
    few = nominal(product(op.result.shape[:-1])) <= _FEW_ROWS
    return few and op.inputs[1] not in trips.varying and trips.accepts(op)


def _awaited(loop: Loop) -> set[Op]:
    """The ops that the next trip needs."""
    return set(loop.body.needed_ops(following for _, following in loop.updates))


def _by_runs(op: Op, runs: Sequence[Sequence[Tensor]]) -> Tensor:
    lefts = [views.concat(run, -1) for run in runs]
    rights = views.split(op.inputs[1], [left.shape[-1] for left in lefts], -2)
    first, *others = (left @ right for left, right in zip(lefts, rights, strict=True))
    return sum(others, first)


def _of_columns(cut: Op, op: Op) -> Tensor:
    left, right = op.inputs
    columns = views.narrow(right, -1, cut.attributes["starts"][-1], cut.result.shape[-1])
    return left @ columns


def _cuts_columns(op: Op) -> bool:
    if op.primitive is not views.SLICE or any(step != 1 for step in op.attributes["steps"]):
        return False
    return op.result.shape[:-1] == op.inputs[0].shape[:-1]


@rewrites(LOOP)
def split_joint_products(op: Op) -> list[Tensor] | None:
    """A cell's product of its input and its state side by side is two, and so is its gradient."""
    trips = _vectorizer(op)
    if trips is None:
        return None
    loop, replacements = trips.loop, dict[Op, Callable[[], Tensor]]()
    awaited = _awaited(loop)
    for inner in (x for x in loop.body.ops if x in awaited and _is_projection(x, trips)):
        joint, result = inner.inputs[0].produced_by(views.CONCAT), inner.result
        if joint and joint.attributes["axis"] == joint.result.rank - 1:
            runs = [list(run) for _, run in itertools.groupby(joint.inputs, trips.is_stateless)]
            if len(runs) > 1:
                replacements[inner] = functools.partial(_by_runs, inner, runs)
        elif result not in loop.body.outputs and all(map(_cuts_columns, result.uses)):
            widths = [cut.result.shape[-1] for cut in result.uses if cut in awaited]
            if nominal(sum(widths)) < nominal(result.shape[-1]):
                for cut in result.uses:
                    replacements[cut] = functools.partial(_of_columns, cut, inner)
    if not replacements:
        return None
    _rebuild(loop.body, replacements)
    return remake_loop(op, op.inputs, op.outputs, loop.carried)


@rewrites(LOOP)
def hoist_products(op: Op) -> list[Tensor] | None:
    """A product that does not depend on the state is made for all trips before the first."""
    trips = _vectorizer(op)
    if trips is None:
        return None
    loop, body = trips.loop, trips.loop.body
    products = [x for x in body.ops if x in trips.stateless and _is_projection(x, trips)]
    if not products:
        return None
    stacks = trips([each.result for each in products])
    rows = [functools.partial(take, new_input(body, x), loop.trip, checked=False) for x in stacks]
    _rebuild(body, dict(zip(products, rows)))
    return remake_loop(op, [*op.inputs, *stacks], op.outputs, loop.carried)


def _finish(trips: Vectorizer, following: Sequence[Tensor]) -> list[Tensor]:
    """Make the loop that yields the stacks, ahead of the ops that have been made to read them."""
    loop = trips.loop
    finals = [Tensor(trips.graph, tensor.type) for tensor in loop.final]
    if finals or trips.stacks:
        loop.body.outputs = [loop.body.outputs[0], *following, *trips.stacks]
        attributes = {**loop.op.attributes, "length": trips.count}
        outputs = [*finals, *trips.stacks.values()]
        trips.graph.ops.insert(0, Op(LOOP, loop.op.inputs, outputs, attributes, loop.op.nodes))
    return finals


def _moves_to(tensors: Sequence[Tensor], trips: Vectorizer) -> set[Op]:
    """The views at the end of these values, which cost nothing outside the loop."""
    moved = set()
    for tensor in tensors:
        while (view := tensor.produced_by(*_MOVES)) and tensor in trips.varying:
            if not trips.accepts(view):
                break
            moved.add(view)
            tensor = view.inputs[0]
    return moved


def _late_products(trips: Vectorizer) -> set[Op]:
    """The projections that lead only to rows, and the ops between."""
    body, awaited = trips.loop.body, _awaited(trips.loop)
    movable: set[Op] = set()
    for op in reversed(body.ops):
        fits = all(trips.can_stack(x) for x in op.inputs if x in trips.varying)
        if op not in awaited and fits and trips.accepts(op) and movable.issuperset(op.result.uses):
            movable.add(op)
    late: set[Op] = set()
    for op in body.ops:
        if op in movable and (
            _is_projection(op, trips) or any(x.producer in late for x in op.inputs)
        ):
            late.add(op)
    return late


@rewrites(LOOP)
def sink_rows(op: Op) -> list[Tensor] | None:
    """What only goes into a stack is computed after the loop, if that is faster than storing it."""
    trips = _vectorizer(op) if Loop(op).stacks else None
    if trips is None:
        return None
    loop = trips.loop
    rows = [views.without_identities(row) for row in loop.rows]
    moved = _late_products(trips) | _moves_to(rows, trips)
    stays = (x in trips.varying and not trips.is_stateless(x) for x in rows)
    if not moved and all(stays) and len(set(rows)) == len(rows):
        return None
    stacks = trips(rows, moved)
    return [*_finish(trips, loop.next), *stacks]


def _addends(total: Tensor, body: Graph) -> list[Tensor]:
    """The terms of a sum whose partial sums nothing else reads."""
    found, pending = [], [total]
    while pending:
        tensor = pending.pop()
        inner = tensor.produced_by(ADD, views.IDENTITY)
        private = len(tensor.uses) + body.outputs.count(tensor) == 1
        if inner and private and all(x.shape == total.shape for x in inner.inputs):
            pending += reversed(inner.inputs)
        else:
            found.append(tensor)
    return found


def _summable(term: Tensor, trips: Vectorizer) -> list[Op] | None:
    """A product of two thin varying matrices and the views after it, if that is all `term` is."""
    chain: list[Op] = []
    while (op := term.produced_by(MATMUL, *_MOVES)) and len(term.uses) == 1:
        if term in trips.loop.body.outputs:
            break
        chain.insert(0, op)
        if op.primitive is MATMUL:
            fit = all(x in trips.varying and trips.can_stack(x) for x in op.inputs)
            return chain if fit and nominal(op.inputs[0].shape[-1]) <= _FEW_ROWS else None
        term = op.inputs[0]
    return None


def _rows_of_all_trips(stack: Tensor) -> Tensor:
    """[trips, ..., K, N] as [..., trips * K, N]."""
    trips, *batch, rows, columns = stack.shape
    return reshaped(views.move_axis(stack, 0, -3), (*batch, trips * rows, columns))


@rewrites(LOOP)
def sink_sums_of_products(op: Op) -> list[Tensor] | None:
    """A sum of products over the trips, such as a weight's gradient, is one longer product."""
    trips = _vectorizer(op)
    if trips is None:
        return None
    loop, body = trips.loop, trips.loop.body
    following, sunk = list(loop.next), []
    for at, current in enumerate(loop.current):
        terms = _addends(following[at], body)
        if len(current.uses) != 1 or current not in terms or current in body.outputs:
            continue
        chains = {term: chain for term in terms if (chain := _summable(term, trips))}
        if chains:
            sunk += [(at, chain) for chain in chains.values()]
            with body:
                following[at] = functools.reduce(
                    operator.add, (x for x in terms if x not in chains)
                )
    if not sunk:
        return None
    factors = [x for _, chain in sunk for x in chain[0].inputs]
    joints = {x for x in body.ops if x.kind is Kind.VIEW and x.result in trips.varying}
    moved = {x for x in joints if trips.accepts(x) and _reads_no_more(x, trips)}
    rows = [views.without_identities(row) for row in loop.rows]
    values = iter(trips(factors, moved))
    sums = []
    for at, (multiplication, *after) in sunk:
        with trips.graph.ir.origin(*multiplication.nodes):
            left, right = map(_rows_of_all_trips, (swap_last(next(values)), next(values)))
            total = apply(MATMUL, swap_last(left), right)
        for view in after:
            (total,) = reapply(view, trips.graph, [total])
        sums.append((at, total))
    finals = _finish(trips, following)
    for at, total in sums:
        finals[at] = finals[at] + total
    return [*finals, *(trips.stacks[row] for row in rows)]


def _reads_no_more(view: Op, trips: Vectorizer) -> bool:
    """Whether stacking the view's sources, in place of the view, adds no rows of data."""
    if view.result in trips.stacks:
        return False
    if view.primitive is views.SLICE:
        return view.inputs[0] in trips.stacks
    return view.primitive in _MOVES or any(map(trips.is_stateless, view.inputs))
