"""The pieces of a training graph: its variables, its scalar loss and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benday import ops
from benday.autodiff.backward import backward_pass
from benday.autodiff.bodies import Bodies
from benday.autodiff.recompute import (
    recompute_cheap,
    recompute_segments,
    store_slices,
    stored_bytes,
)
from benday.autodiff.sums import Gradient
from benday.errors import InputError
from benday.ir.dimensions import example, product
from benday.ir.editing import prune_tail
from benday.ir.graph import Graph, Tensor
from benday.ir.types import INT64, TensorType, is_float
from benday.onnx_io.importer.importer import mixed
from benday.ops.aliases import original
from benday.ops.elementwise import to_compute_type
from benday.training import state
from benday.training.updates.gradients import required_finite
from benday.training.updates.tables import Lookups

NUMBERS = f"{state.PREFIX}numbers"
"""The input that holds a step's scalars: the updater's own, then the optimizer's."""

SCALE = f"{state.PREFIX}scale"
"""The input that holds the factor on the loss, if there is one."""
EVALUATIONS = f"{state.PREFIX}evaluations"
"""The input that tells one evaluation's random numbers from another's."""
COUNTED = f"{state.PREFIX}counted"
"""The input that says which rows count, in a batch that was filled up to the model's size."""


def variable(main: Graph, name: str, type: TensorType) -> Tensor:
    """A variable whose value the session has already declared."""
    if name in main:
        return main[name]
    return main.stored(type, state.filled(type, 0), name)


def counter(main: Graph, name: str) -> Tensor:
    return variable(main, name, TensorType(INT64, ()))


def random_key(main: Graph, rank: int) -> Tensor:
    return mixed(mixed(counter(main, state.SEED), counter(main, state.STEPS)), str(rank))


def evaluation_key(main: Graph, rank: int) -> Tensor:
    number = main[EVALUATIONS] if EVALUATIONS in main else main.input(EVALUATIONS, INT64, ())
    return mixed(mixed(random_key(main, rank), "evaluation"), number)


def rounding_key(main: Graph) -> Tensor:
    """The same on every rank, since all of them must keep the same weights."""
    return mixed(mixed(counter(main, state.SEED), counter(main, state.UPDATES)), "rounding")


def total(tensor: Tensor, counted: Tensor | None) -> Tensor:
    """A named loss as a scalar."""
    if not is_float(tensor.dtype):
        raise InputError(f"the loss {tensor.describe()} is no float tensor")
    mask = row_mask(counted, tensor)
    terms = to_compute_type(tensor)
    return ops.reduce_sum(terms if mask is None else ops.where(mask, terms, 0))


def row_mask(counted: Tensor | None, like: Tensor) -> Tensor | None:
    """Which elements of `like` are of rows that count. None if all are, or it has no rows."""
    if counted is None:
        return None
    rows, extents = example(counted.size), [example(extent) for extent in like.shape]
    # Rows may have been merged with a later axis, as tokens often are.
    axes = [axis for axis, extent in enumerate(extents) if extent and extent % rows == 0]
    if not axes:
        return None
    if extents[axes[0]] != rows and rows in extents:
        raise InputError(
            f"a batch has fewer than the model's {rows} rows, and the loss's terms, of shape "
            f"{extents}, do not show which axis holds the rows",
            hint=f"reshape them so that the first axis has the {rows} rows, or give whole batches",
        )
    outer, inner = product(like.shape[: axes[0]]), product(like.shape[axes[0] :]) // rows
    mask = ops.broadcast(ops.reshape(counted, (1, rows, 1)), (outer, rows, inner))
    return ops.reshape(mask, like.shape)


def checked(loss: Tensor) -> Tensor:
    return required_finite(
        loss,
        "the loss is not finite (NaN or infinite), so this step changed nothing; check the feeds "
        "for such values, and if the loss has been rising, lower the learning rate",
    )


class Backward(NamedTuple):
    gradients: list[Tensor]
    """As float32 at least."""
    lookups: dict[int, Lookups]
    """By position, for the gradients that hold only the rows that were read."""
    stored_bytes: int
    """How much of the forward pass they would read, without any segments."""


def backward(
    loss: Tensor,
    wrt: Sequence[Tensor],
    segment_bytes: int | None,
    seed: Tensor | None = None,
    as_rows: Callable[[Gradient], tuple[Tensor, Lookups] | None] = lambda _: None,
) -> Backward:
    main = loss.graph
    seed = seed or main.constant(1, loss.dtype)
    sources = [original(tensor) for tensor in wrt]
    first = len(main.ops)
    gradients, lookups = [], {}
    for position, found in enumerate(backward_pass(main, [(loss, seed)], sources, Bodies())):
        if rows := as_rows(found):
            lookups[position] = rows[1]
        # A gradient may be a forward value itself; a reader keeps it in view of the recomputation.
        gradients.append(ops.identity(rows[0] if rows else found.full()))
    results = [*gradients, *(x for each in lookups.values() for x in each.tensors)]
    prune_tail(main, first, results)
    first = store_slices(main, first)
    recompute_cheap(main, first, loss)
    stored = sum(stored_bytes(main, first))
    if segment_bytes is not None:
        recompute_segments(main, first, loss, segment_bytes)
    if main.ir.trace:
        main.ir.trace.differentiated(loss, dict(zip(sources, gradients)), results)
    return Backward(gradients, lookups, stored)
