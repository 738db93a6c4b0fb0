"""What a generator asks about the tensors of a group."""

from __future__ import annotations

from collections.abc import Iterable

from benday.ir.dimensions import Dim, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import apparent_strides, axis_order, placement
from benday.ir.types import is_float
from benday.ops.folding import constant_value, may_fail
from benday.ops.groups import Group

_LARGEST_IMMEDIATE = 256


def immediate(tensor: Tensor) -> float | int | None:
    """A small whole number, or a power of two, is built into the code.

    Other scalars differ from layer to layer, and may be secrets, while all code is cached on disk.
    """
    root = placement(tensor).root
    value = constant_value(root) if root.size == 1 else None
    if value is None:
        return None
    number = float(value.flat[0]) if is_float(value.dtype) else int(value.flat[0])
    if not float(number).is_integer():
        return None
    return number if abs(number) <= _LARGEST_IMMEDIATE or int(number).bit_count() == 1 else None


def checks(group: Group) -> list[Op]:
    """The ops that may fail. A failure record holds a position among them."""
    return [op for op in group.ops if may_fail(op.primitive, op.attributes)]


def loop_order(group: Group) -> tuple[int, ...]:
    """The memory order of what is written or, if only sums are, of what is read."""
    tensors = [x for x in (*group.results, *group.operands) if x.shape == group.shape]
    tensors = tensors or [op.result for op in group.ops if op.result.shape == group.shape]
    candidates = [apparent_strides(tensor) for tensor in tensors]
    return axis_order(max(candidates, key=lambda strides: sum(each != 0 for each in strides)))


def traffic(group: Group, stored: Iterable[Tensor]) -> Dim:
    """The bytes that the group reads and writes of these tensors."""
    counts = {
        x: product(n for n, stride in zip(x.shape, placement(x).strides) if stride != 0)
        for x in stored
    }
    for op in group.ops:
        if op.primitive.name == "Gather" and op.inputs[0] in counts:
            counts[op.inputs[0]] = op.result.size
        elif op.kind is Kind.UPDATE:
            counts.update({op.inputs[0]: 0, op.result: op.inputs[1].size})
    return sum(count * x.dtype.itemsize for x, count in counts.items())


def first_byte(tensor: Tensor) -> tuple[Tensor, Dim]:
    """The owner of its storage, and how many bytes into that it begins."""
    place = placement(tensor)
    return place.root, place.offset * tensor.dtype.itemsize
