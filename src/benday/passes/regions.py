"""Which parts of an input or a weight are laid out for which op: `Program.layout`.

A request is about all of an operand. It travels back through views as boxes, a box being a set of
indices for each axis. Sizes that change between runs have the values that were compiled for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.constants import Constant
from benday.ir.dimensions import Symbolic, example, map_dimensions
from benday.ir.graph import Ir, Op, Tensor
from benday.ir.primitive import Kind, Primitive
from benday.ir.types import Array
from benday.ops.elementwise import COPY
from benday.ops.folding import Folded
from benday.ops.views import BROADCAST, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE, sources
from benday.passes.rewrites.motion import matching_axes

Box: TypeAlias = tuple[Array, ...]
Sizes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """A part of a tensor, and the layout that it is read in."""

    slices: tuple[slice, ...]
    layout: str
    chosen_by: Op | None
    """The op whose request the layout follows. None for the linear fallback."""


class _Traced(NamedTuple):
    """A tensor, or a constant that another was folded from."""

    held: Tensor | Constant
    shape: Sizes


def regions(
    ir: Ir, requests: Sequence[tuple[Op, Tensor, str]], outer: Mapping[Tensor, Tensor], name: str
) -> list[Region]:
    """Disjoint regions that cover the tensor. Where requests overlap, the earlier one is shown."""
    if name not in ir.main or ir.main[name].role == "result":
        raise InputError(
            f"the program has no input or weight named {name!r}",
            hint="use the name of an input, an initializer or a variable that the program reads",
        )
    target = ir.main[name]
    whole = _whole(_value(target).shape)
    free, found = [whole], []
    for op, operand, layout in requests:
        for box in _unwind(operand, target, outer):
            taken = [tuple(map(np.intersect1d, box, each)) for each in free]
            found += [(each, layout, op) for each in taken if _has_elements(each)]
            free = [rest for each in free for rest in _without(each, box)]
    return [
        Region(slices, layout, op)
        for box, layout, op in [*found, *((each, "linear", None) for each in free)]
        for slices in itertools.product(*map(_slices, box, target.shape))
    ]


def _value(tensor: Tensor) -> _Traced:
    shape = tuple(map(example, tensor.shape))
    return _Traced(tensor.data if tensor.role == "constant" and tensor.data else tensor, shape)


def _whole(shape: Sizes) -> Box:
    return tuple(np.arange(extent) for extent in shape)


def _has_elements(box: Box) -> bool:
    return all(indices.size for indices in box)


def _without(box: Box, hole: Box) -> list[Box]:
    common = tuple(map(np.intersect1d, box, hole))
    if not _has_elements(common):
        return [box]
    parts = [
        (*common[:axis], np.setdiff1d(indices, common[axis]), *box[axis + 1 :])
        for axis, indices in enumerate(box)
    ]
    return [part for part in parts if _has_elements(part)]


def _slices(indices: Array, extent: Any) -> list[slice]:
    """Evenly spaced runs. One that reaches the end of an axis whose size changes is left open."""
    result, steps, first = [], np.diff(indices), 0
    changes = np.flatnonzero(np.diff(steps)) + 1
    while first < indices.size:
        later = changes[np.searchsorted(changes, first, side="right") :]
        last = int(later[0]) if later.size else indices.size - 1
        step = int(steps[first]) if last > first else 1
        stop = int(indices[last]) + 1
        opened = isinstance(extent, Symbolic) and stop == example(extent)
        result.append(
            slice(int(indices[first]), None if opened else stop, step if step > 1 else None)
        )
        first = last + 1
    return result or [slice(0, 0)]


def _unwind(operand: Tensor, target: Tensor, outer: Mapping[Tensor, Tensor]) -> Iterator[Box]:
    """The parts of `target` that are read through `operand`."""
    start, goal = _value(operand), _value(target)
    pending, seen = [(start, _whole(start.shape))], set()
    for value, box in pending:
        held = value.held
        identity = held.key if isinstance(held, Constant) else held
        visit = (identity, *(indices.tobytes() for indices in box))
        if visit in seen or not _has_elements(box):
            continue
        seen.add(visit)
        if identity == (goal.held.key if isinstance(goal.held, Constant) else goal.held):
            yield box
        elif isinstance(held, Constant):
            if isinstance(held.read, Folded):
                origin = held.read
                operands = list(map(_Traced, origin.data, origin.shapes))
                pending += _back(origin.op, origin.attributes, operands, value.shape, box)
        elif held in outer:
            pending.append((_value(outer[held]), box))
        elif (op := held.producer) and (op.kind is Kind.VIEW or op.primitive is COPY):
            attributes = map_dimensions(op.attributes, example)
            pending += _back(
                op.primitive, attributes, list(map(_value, sources(op))), value.shape, box
            )


def _back(
    primitive: Primitive, given: dict[str, Any], operands: list[_Traced], shape: Sizes, box: Box
) -> list[tuple[_Traced, Box]]:
    """The parts of the operands that a box of the result comes from."""
    x = operands[0]
    if primitive is CONCAT:
        axis = given["axis"]
        starts = itertools.accumulate((piece.shape[axis] for piece in operands), initial=0)
        return [
            (piece, (*box[:axis], _inside(box[axis] - start, piece.shape[axis]), *box[axis + 1 :]))
            for piece, start in zip(operands, starts)
        ]
    if primitive is RESHAPE:
        return [(x, part) for part in _unreshaped(box, x.shape, shape)]
    if primitive is TRANSPOSE:
        box = tuple(box[axis] for axis in np.argsort(given["order"]))
    elif primitive is SLICE:
        moves = zip(box, given["starts"], given["steps"])
        box = tuple(np.sort(start + indices * step) for indices, start, step in moves)
    elif primitive is PAD:
        moved = [indices - low for indices, low in zip(box, given["low"])]
        places = [at[at % (gap + 1) == 0] // (gap + 1) for at, gap in zip(moved, given["interior"])]
        box = tuple(map(_inside, places, x.shape))
    elif primitive is BROADCAST:
        trailing = box[len(box) - len(x.shape) :]
        box = tuple(np.arange(1) if n == 1 else at for at, n in zip(trailing, x.shape))
    else:
        same = primitive.kind in (Kind.VIEW, Kind.ELEMENTWISE)
        return [(operand, box) for operand in operands if same and operand.shape == shape]
    return [(x, box)]


def _inside(indices: Array, extent: int) -> Array:
    return indices[(indices >= 0) & (indices < extent)]


def _unreshaped(box: Box, old: Sizes, new: Sizes) -> Iterator[Box]:
    runs = matching_axes(old, new)
    choices = []
    for before, after in runs:
        extents = tuple(old[axis] for axis in before)
        if math.prod(box[axis].size for axis in after) == math.prod(extents):
            choices.append([_whole(extents)])
            continue
        chosen = np.zeros([new[axis] for axis in after], bool)
        chosen[np.ix_(*(box[axis] for axis in after))] = True
        choices.append(_boxes(chosen.reshape(extents)))
    for parts in itertools.product(*choices):
        placed = {a: at for (axes, _), part in zip(runs, parts) for a, at in zip(axes, part)}
        yield tuple(placed.get(axis, np.arange(1)) for axis in range(len(old)))


def _boxes(chosen: Array) -> list[Box]:
    """Disjoint boxes that hold exactly the chosen elements."""
    if chosen.ndim == 1:
        return [(np.flatnonzero(chosen),)]
    alike: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(chosen.reshape(len(chosen), -1).any(axis=1)):
        alike.setdefault(chosen[row].tobytes(), []).append(int(row))
    return [(np.array(rows), *rest) for rows in alike.values() for rest in _boxes(chosen[rows[0]])]
