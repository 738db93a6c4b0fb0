"""The pieces of a training graph: its variables, its scalar loss and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benday import ops
from benday.autodiff.backward import backward_pass
from benday.autodiff.bodies import Bodies
from benday.autodiff.recompute import recompute_cheap, recompute_segments, stored_bytes
from benday.errors import InputError
from benday.ir.dimensions import example, product
from benday.ir.editing import prune_tail
from benday.ir.graph import Graph, Tensor
from benday.ir.types import INT64, TensorType, is_float
from benday.onnx_io.importer.importer import mixed
from benday.ops.aliases import original
from benday.ops.elementwise import to_compute_type
from benday.training import state

NUMBERS = f"{state.PREFIX}numbers"
"""The input that holds a step's scalars: the updater's own, then the optimizer's."""

EVALUATIONS = f"{state.PREFIX}evaluations"
"""The input that tells one evaluation's random numbers from another's."""
COUNTED = f"{state.PREFIX}counted"
"""The input that says which rows count, in a batch that was filled up to the model's size."""


def variable(main: Graph, name: str, type: TensorType) -> Tensor:
    """A variable whose value the session has already put in its store."""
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


def is_finite(tensor: Tensor) -> Tensor:
    return abs(tensor) < np.inf


def checked(loss: Tensor) -> Tensor:
    return ops.require(
        loss,
        is_finite(loss),
        "the loss is not finite (NaN or infinite), so this step changed nothing; check the feeds "
        "for such values, and if the loss has been rising, lower the learning rate",
    )


def backward(
    loss: Tensor, wrt: Sequence[Tensor], segment_bytes: int | None, seed: Tensor | None = None
) -> tuple[list[Tensor], int]:
    """The gradients, as float32 at least, and how many bytes they read without any segments."""
    main = loss.graph
    seed = seed or main.constant(1, loss.dtype)
    sources = [original(tensor) for tensor in wrt]
    first = len(main.ops)
    found = backward_pass(main, [(loss, seed)], sources, Bodies())
    # A gradient may be a forward value itself; a reader keeps it in view of the recomputation.
    gradients = [ops.identity(gradient) for gradient in found]
    prune_tail(main, first, gradients)
    recompute_cheap(main, first, loss)
    stored = sum(stored_bytes(main, first))
    if segment_bytes is not None:
        recompute_segments(main, first, loss, segment_bytes)
    return gradients, stored
