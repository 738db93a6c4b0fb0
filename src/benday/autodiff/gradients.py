"""`benday.grad`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, overload

from benday import ops
from benday.autodiff.activity import Activity, union
from benday.autodiff.backward import backward_pass
from benday.autodiff.bodies import Bodies
from benday.autodiff.recompute import recompute_nodes
from benday.errors import ModelError
from benday.ir.editing import prune_tail
from benday.ir.graph import Graph, Tensor
from benday.ir.types import is_float
from benday.ops.aliases import original
from benday.ops.apply import as_tensor


@overload
def grad(
    loss: Tensor | Sequence[Tensor],
    wrt: Tensor,
    seed: Any = None,
    *,
    recompute: Collection[str] = (),
    wide: bool = True,
) -> Tensor: ...
@overload
def grad(
    loss: Tensor | Sequence[Tensor],
    wrt: Sequence[Tensor],
    seed: Any = None,
    *,
    recompute: Collection[str] = (),
    wide: bool = True,
) -> list[Tensor]: ...
def grad(
    loss: Tensor | Sequence[Tensor],
    wrt: Tensor | Sequence[Tensor],
    seed: Any = None,
    *,
    recompute: Collection[str] = (),
    wide: bool = True,
) -> Tensor | list[Tensor]:
    """Add the gradient of `loss` for each tensor of `wrt` to the loss's graph.

    `seed` is the gradient of the loss itself: by default ones, which sums a loss that is no scalar.
    Several losses take a list of seeds, and their gradients add up. A tensor that the loss does
    not depend on gets zeros. An input or variable that is written in place stands for its value
    before the first write. The results of the nodes named in `recompute` are not stored for the
    backward pass, which computes them again. Gradients pass through small floats as float32;
    without `wide`, each tensor of this graph rounds its own.
    """
    losses, sources = _floats(loss, "the loss"), _floats(wrt, "wrt")
    seeds = [seed] * len(losses) if seed is None or isinstance(loss, Tensor) else list(seed)
    if not losses or len(seeds) != len(losses):
        raise ModelError(
            f"there are {len(losses)} losses and {len(seeds)} seeds",
            hint="give at least one loss, and one seed for each",
        )
    graph = losses[0].graph
    with graph:
        pairs = [
            (graph.capture(each), _seed(given, each, graph))
            for each, given in zip(losses, seeds, strict=True)
        ]
        starts = [_source(tensor, graph) for tensor in sources]
        first = len(graph.ops)
        found = backward_pass(graph, pairs, starts, Bodies(), wide)
        # Each result is a tensor of its own, which the caller may name or write to.
        results = [ops.identity(ops.cast(g.full(), g.like.dtype)) for g in found]
    prune_tail(graph, first, results)
    if recompute:
        recompute_nodes(graph, first, pairs[-1][0], frozenset(recompute))
    return results[0] if isinstance(wrt, Tensor) else results


def has_gradient(loss: Tensor | Sequence[Tensor], wrt: Sequence[Tensor]) -> list[bool]:
    """For each tensor of the loss's graph in `wrt`, whether any gradient flows to it."""
    losses = _floats(loss, "the loss")
    marks = {original(tensor): 1 << at for at, tensor in enumerate(_floats(wrt, "wrt"))}
    own = [marks[original(tensor)] for tensor in wrt]
    for graph in {each.graph for each in losses}:
        Activity().spread(graph.ops, marks)
    reached = union(marks.get(each._current(), 0) for each in losses)
    return [bool(mark & reached) for mark in own]


def _floats(given: Any, what: str) -> list[Tensor]:
    tensors = list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ModelError(
                f"{what} must be made of tensors, not of a {type(tensor).__name__}",
                hint="look a tensor up with graph[name]",
            )
        if not is_float(tensor.dtype):
            raise ModelError(
                f"{tensor.describe()} has no gradient", hint="only float tensors have one"
            )
    return tensors


def _seed(given: Any, loss: Tensor, graph: Graph) -> Tensor:
    seed = as_tensor(1 if given is None else given, graph, loss.dtype)
    return ops.broadcast(ops.cast(graph.capture(seed), loss.dtype), loss.shape)


def _source(tensor: Tensor, graph: Graph) -> Tensor:
    # Folding and called graphs both read a constant's value without an op that names it.
    if tensor.role == "constant" and (graph.ir.folding or len(graph.ir.graphs) > 1):
        raise ModelError(
            f"{tensor.describe()} is a constant, and has no gradient",
            hint="make it a variable; benday.load does that for weights with training=True",
        )
    return original(tensor) if tensor.graph is graph else graph.capture(tensor)
