"""Sequences and optionals.

A sequence that a graph builds from a known number of tensors is a list of them while the graph is
lowered, and costs nothing. Any other is a list of arrays between two segments, or a `Rope` of them
once it has been edited.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from benday import ops
from benday.errors import InputError, ModelError, ShapeError
from benday.ir.dimensions import Dim, canonical, substitute
from benday.ir.graph import Tensor
from benday.ir.types import INT64, Array, DType
from benday.onnx_io.importer import unrounded
from benday.onnx_io.importer.registry import NeedsPython, Node, fixed, lowers, runs_on_host, sizes
from benday.onnx_io.ropes import Rope
from benday.ops.apply import normalize_axis

_MOST_PIECES = 256
"""A tensor is split into more pieces than this on the host, to keep the graph small."""

TAKE_ROPES = frozenset(
    [
        *("SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"),
        *("Identity", "Optional", "OptionalGetElement", "OptionalHasElement"),
    ]
)
"""The host ops that take ropes and unrounded arrays as they are, and visit no other elements."""


class OpenLength(NeedsPython):
    """A sequence's length follows from an open size. A single graph must pin that `size`."""

    def __init__(self, size: Dim) -> None:
        super().__init__("the number of its pieces is open")
        self.size = size


def _check_count(size: Dim, most: int) -> int:
    known = substitute(canonical(size), lambda symbol: canonical(symbol.dim))
    if not isinstance(known, int):
        raise OpenLength(known)
    if known > most:
        raise NeedsPython(f"it has over {_MOST_PIECES} pieces")
    return known


def _sequence(value: Any) -> list[Any] | Rope:
    if not isinstance(value, list | Rope):
        raise ModelError("its first input must be a sequence")
    return value


def _element(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray):
        raise ModelError("the elements of a sequence must be tensors")
    return value


def _number(position: Tensor | Array) -> int:
    if isinstance(position, Tensor):
        if position.role != "constant":
            raise NeedsPython("its position is known only at run time")
        position = fixed(position)
    if position.size != 1 or position.dtype.kind not in "iu":
        raise ModelError("the position must be one integer")
    return int(position.item())


def _position(position: Tensor | Array | None, length: int, last: int) -> int:
    number = last if position is None else _number(position)
    if not -length <= number <= last or last < 0:
        raise InputError(f"position {number} is out of the range [{-length}, {last}]")
    return number + length if number < 0 else number


@lowers("SequenceEmpty", since=11)
@runs_on_host("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> tuple[list[Any]]:
    return ([],)


@lowers("SequenceConstruct", since=11)
@runs_on_host("SequenceConstruct")
def sequence_construct(*elements: Any) -> tuple[list[Any]]:
    return (list(map(_element, elements)),)


def _check_types(first: DType, added: DType) -> None:
    if first != added:
        raise ModelError(f"cannot add {added} to a sequence of {first}")


@lowers("SequenceInsert", since=11)
def sequence_insert(sequence: Any, element: Any, position: Any = None) -> tuple[list[Any]]:
    at = _position(position, len(_sequence(sequence)), len(sequence))
    if sequence:
        _check_types(sequence[0].dtype, _element(element).dtype)
    return ([*sequence[:at], _element(element), *sequence[at:]],)


@runs_on_host("SequenceInsert")
def sequence_insert_on_host(sequence: Any, element: Any, position: Any = None) -> Rope:
    rope, element = Rope.of(_sequence(sequence)), _element(element)
    at = _position(position, len(rope), len(rope))
    if rope and (first := rope[0]).dtype != element.dtype:
        _check_types(unrounded.declared(first.dtype), unrounded.declared(element.dtype))
        if first.dtype.names:
            _, element = unrounded.alike([first, element])
        else:
            rope = Rope.of(unrounded.alike([element, *rope])[1:])
    return rope.inserted(at, element)


@lowers("SequenceErase", since=11)
def sequence_erase(sequence: Any, position: Any = None) -> tuple[list[Any]]:
    at = _position(position, len(_sequence(sequence)), len(sequence) - 1)
    return ([*sequence[:at], *sequence[at + 1 :]],)


@runs_on_host("SequenceErase")
def sequence_erase_on_host(sequence: Any, position: Any = None) -> Rope:
    rope = Rope.of(_sequence(sequence))
    return rope.erased(_position(position, len(rope), len(rope) - 1))


@lowers("SequenceAt", since=11)
@runs_on_host("SequenceAt")
def sequence_at(sequence: Any, position: Any) -> Any:
    return sequence[_position(position, len(_sequence(sequence)), len(sequence) - 1)]


@lowers("SequenceLength", since=11)
def sequence_length(sequence: Any, *, node: Node) -> Tensor:
    return node.graph.constant(len(_sequence(sequence)), INT64)


@runs_on_host("SequenceLength")
def sequence_length_on_host(sequence: Any) -> Array:
    return np.array(len(_sequence(sequence)), INT64)


def _even_pieces(extent: int, size: int) -> list[int]:
    if size < 1:
        raise ShapeError(f"cannot split into pieces of size {size}")
    return [min(size, extent - start) for start in range(0, extent, size)]


def _drops_axis(split: Tensor | Array | None, keepdims: int) -> bool:
    # The specification ignores keepdims beside a split. But PyTorch writes `unbind` with a split
    # of 1 and keepdims=0, and ONNX Runtime reads it as it is meant.
    return not keepdims and (split is None or (not split.shape and _number(split) == 1))


@lowers("SplitToSequence", since=11)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> tuple[list[Tensor]]:
    extent = _element(x).shape[normalize_axis(axis, x.rank)]
    lengths: Sequence[Dim]
    if split is not None and split.rank:
        _check_count(split.size, _MOST_PIECES)
        lengths = sizes(split)
    else:
        size = 1 if split is None else _number(split)
        lengths = _even_pieces(_check_count(extent, _MOST_PIECES * max(size, 1)), size)
    pieces = ops.split(x, lengths, axis)
    return ([ops.squeeze(x, axis) for x in pieces] if _drops_axis(split, keepdims) else pieces,)


@runs_on_host("SplitToSequence")
def split_to_sequence_on_host(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    extent = x.shape[normalize_axis(axis, x.ndim)]
    if split is None or not split.ndim:
        lengths = _even_pieces(extent, 1 if split is None else _number(split))
    elif sum(lengths := split.tolist()) != extent or min(lengths, default=0) < 0:
        raise InputError(f"cannot split an axis of size {extent} into {lengths}")
    pieces = np.split(x, list(itertools.accumulate(lengths)), axis)[:-1]
    return [piece.squeeze(axis) for piece in pieces] if _drops_axis(split, keepdims) else pieces


@lowers("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> Tensor:
    return ops.concat(
        [ops.unsqueeze(x, axis) if new_axis else x for x in _sequence(sequence)], axis
    )


@runs_on_host("ConcatFromSequence")
def concat_from_sequence_on_host(sequence: Any, *, axis: int, new_axis: int = 0) -> Array:
    try:
        return (np.stack if new_axis else np.concatenate)(list(_sequence(sequence)), axis)
    except ValueError as error:
        raise InputError(f"cannot join the sequence's elements: {error}") from None


@runs_on_host("Identity")
@runs_on_host("Optional")
def unchanged(value: Any = None, *, type: Any = None) -> Any:
    return value


@runs_on_host("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@runs_on_host("OptionalGetElement")
def optional_get_element(value: Any = None) -> Any:
    if value is None:
        raise InputError("the optional is absent", hint="feed it, or test it first")
    return value
