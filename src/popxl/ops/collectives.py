"""Ops across the replicas of a group. With `group=None`, all replicas are one group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from benday import ops
from benday.training.parallel.replicas import OPERATORS, Groups, Replicas
from popart import popart_exception
from popxl.context import gir
from popxl.op import Function, Gradient, Native, Op, compute_all, result_specs
from popxl.replica_grouping import ReplicaGrouping
from popxl.scope import Scope
from popxl.tensor import Tensor, TensorSpec

__all__ = [
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_reduce_scatter",
    "replicated_slice",
]

Across: TypeAlias = Callable[[Replicas, list[Native], Groups], Sequence[Native]]
Group: TypeAlias = ReplicaGrouping | None


class _Collective(Op):
    def __init__(self, type: str, across: Across, t: Tensor, group: Group) -> None:
        super().__init__(type, [t])
        self.across, self.group, self.connects = across, group, (group,)
        self.size = _size(group)

    def results(self, scope: Scope, rows: list[list[Native]]) -> Sequence[Sequence[Native]]:
        job, groups = scope.job, [list(range(scope.job.count))]
        groups = groups if self.group is None else self.group._groups
        resized = len(groups[0]) != self.size and not self.type.startswith("replicated_all_reduce")
        if resized or sum(map(len, groups)) != job.count:
            raise popart_exception(f"the replication factor has changed since `{self}` was made")
        if len(scope.replicas) < len(job.local):
            # In a branch, the replicas that take it together are a job of their own.
            places = {replica: at for at, replica in enumerate(scope.replicas)}
            groups = [[places[x] for x in group] for group in groups if group[0] in places]
            job = Replicas(len(places))
        return [[x] for x in self.across(job, [x for (x,) in rows], groups)]


def _size(group: Group) -> int:
    return gir().replication_factor if group is None else group.group_size


def _collective(
    type: str,
    across: Across,
    t: Tensor,
    group: Group,
    gradient: Gradient | None = None,
    meta_shape: tuple[int, ...] = (),
) -> Tensor:
    op = _Collective(type, across, t, group)
    (spec,) = result_specs(type, lambda x: across(Replicas(op.size), [x] * op.size, None)[0], [t])
    op.gradient = gradient
    if type.endswith("_"):
        op.overwrite(t)
    else:
        op.add_output(TensorSpec(spec.shape, spec.dtype, meta_shape))
    return op.finish()[0]


def _check_operator(op: str) -> None:
    if op not in OPERATORS:
        raise ValueError(f"op is one of {', '.join(OPERATORS)}, not {op!r}")


def _all_reduce(type: str, t: Tensor, op: str, group: Group) -> Tensor:
    _check_operator(op)

    def gradient(x: Tensor) -> list[Tensor]:
        return [replicated_all_reduce(x, op, group)]

    return _collective(
        type,
        lambda job, xs, groups: job.all_reduce(xs, op, groups),
        t,
        group,
        gradient if op in ("add", "mean") else None,
        t.meta_shape,
    )


def replicated_all_reduce(t: Tensor, op: str = "add", group: Group = None) -> Tensor:
    return _all_reduce("replicated_all_reduce", t, op, group)


def replicated_all_reduce_(t: Tensor, op: str = "add", group: Group = None) -> Tensor:
    return _all_reduce("replicated_all_reduce_", t, op, group)


def _gather(t: Tensor, group: Group, join: Function, cut: Function) -> Tensor:
    """`join` makes the result of a stack of the members' tensors, and `cut` undoes that."""

    def across(job: Replicas, xs: list[Native], groups: Groups) -> list[Native]:
        return [join(stack) for stack in job.all_gather(xs, groups)]

    def gradient(x: Tensor) -> list[Tensor]:
        return [_own_part("replicated_slice", x, group, join, cut, t.meta_shape)]

    return _collective("replicated_all_gather", across, t, group, gradient)


def _own_part(
    type: str, t: Tensor, group: Group, join: Function, cut: Function, meta_shape: tuple[int, ...]
) -> Tensor:
    def across(job: Replicas, xs: list[Native], groups: Groups) -> list[Native]:
        return job.own_row([cut(x) for x in xs], groups)

    return _collective(type, across, t, group, lambda x: [_gather(x, group, join, cut)], meta_shape)


def _as_shards(whole: Sequence[int], piece: Sequence[int], count: int) -> tuple[Function, Function]:
    """Flat pieces, of which the last may be padding."""
    size, room = math.prod(whole), math.prod(piece) * count

    def join(stack: Native) -> Native:
        return ops.reshape(ops.narrow(ops.reshape(stack, [room]), 0, 0, size), whole)

    def cut(x: Native) -> Native:
        return ops.reshape(ops.pad(ops.reshape(x, [size]), [0], [room - size]), [count, *piece])

    return join, cut


def _along(
    axis: int, whole: Sequence[int], piece: Sequence[int], count: int
) -> tuple[Function, Function]:
    """Equal parts of one axis."""

    def cut(x: Native) -> Native:
        parts = ops.reshape(x, [*whole[:axis], count, whole[axis] // count, *whole[axis + 1 :]])
        return ops.reshape(ops.move_axis(parts, axis, 0), [count, *piece])

    return lambda stack: ops.reshape(ops.move_axis(stack, 0, axis), whole), cut


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Member k's piece k of the reduction, which is flattened and padded with zeros."""
    _check_operator(op)
    count = _size(group)

    def gradient(x: Tensor) -> list[Tensor]:
        whole = _gather(x, group, *_as_shards(t.shape, x.shape, count))
        return [whole / count if op == "mean" else whole]

    return _collective(
        "replicated_reduce_scatter",
        lambda job, xs, groups: job.reduce_scatter(xs, op, groups),
        t,
        group,
        gradient if op in ("add", "mean") else None,
        t.shape if configure_output_for_replicated_tensor_sharding else (),
    )


def replica_sharded_slice(t: Tensor, group: Group = None) -> Tensor:
    ways = _as_shards(t.shape, [-(-t.nelms // _size(group))], _size(group))
    return _own_part("replica_sharded_slice", t, group, *ways, t.shape)


def _axis(t: Tensor, axis: int) -> int:
    rank = max(t.rank, 1)
    if not -rank <= axis < rank:
        raise ValueError(f"{t} has no axis {axis}")
    return axis % rank


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: Group = None, output_shape: str = "auto"
) -> Tensor:
    """A new axis comes first. The gradient is the member's own piece, and is not summed."""
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    if output_shape == "new_axis":
        return _gather(t, group, ops.identity, ops.identity)
    if output_shape == "concat":
        whole = list(t.shape or [1])
        whole[_axis(t, axis)] *= _size(group)
        return _gather(t, group, *_along(_axis(t, axis), whole, t.shape, _size(group)))
    if output_shape != "meta_shape":
        raise ValueError(
            f'output_shape is "auto", "new_axis", "concat" or "meta_shape", not {output_shape!r}'
        )
    if not t.meta_shape:
        raise ValueError(f"{t} is no shard, so it has no meta_shape to take")
    return _gather(t, group, *_as_shards(t.meta_shape, t.shape, _size(group)))


def replicated_slice(t: Tensor, axis: int = 0, group: Group = None) -> Tensor:
    """Member k's equal part of `axis`, which disappears if that is one element."""
    axis = _axis(t, axis)
    if not t.rank or t.shape[axis] % _size(group):
        raise ValueError(f"axis {axis} of {t} does not split into {_size(group)} equal parts")
    length = t.shape[axis] // _size(group)
    piece = [*t.shape[:axis], *([] if length == 1 else [length]), *t.shape[axis + 1 :]]
    return _own_part("replicated_slice", t, group, *_along(axis, t.shape, piece, _size(group)), ())


def _within(ts: Sequence[Tensor], op: str, forward: bool, backward: bool) -> list[Tensor]:
    """A reduction of tensors of one replica, in either direction or both."""
    _check_operator(op)

    def function(*xs: Native) -> Sequence[Native]:
        return Replicas(len(xs)).all_reduce(xs, op) if forward else xs

    def gradient(*xs: Tensor) -> Sequence[Tensor]:
        return _within(xs, op, backward, forward)

    rule = None if forward and backward else gradient
    return compute_all("all_reduce", function, *ts, elementwise=True, gradient=rule)


def all_reduce(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: str = "add"
) -> list[Tensor]:
    return _within(ts, op, forward=True, backward=True)


def all_reduce_identical_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: str = "add"
) -> list[Tensor]:
    return _within(ts, op, forward=False, backward=True)


def all_reduce_identical_grad_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: str = "add"
) -> list[Tensor]:
    return _within(ts, op, forward=True, backward=False)
