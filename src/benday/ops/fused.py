"""What the passes hand to the back end: packed weights, and groups of ops that form one kernel."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from benday.ir.dimensions import Shape, ceiling_divide
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import Array, DType, TensorType
from benday.ops.folding import may_fail
from benday.ops.views import sources


@primitive("Pack", Kind.OPAQUE, differentiable=False)
def PACK(x: Tensor, *, panel: int, dtype: DType) -> TensorType:
    """[..., K, N] as [..., panels, K, panel], the last panel filled up with zeros.

    The operand is a view of weights that the program does not write, so this is no kernel: it is
    done once, when the weights are loaded.
    """
    *batch, depth, columns = x.shape
    return TensorType(dtype, (*batch, ceiling_divide(columns, panel), depth, panel))


@PACK.meaning
def _(x: Array, *, panel: int, dtype: DType) -> Array:
    *batch, depth, columns = x.shape
    whole, rest = divmod(columns, panel)
    packed = np.empty((*batch, whole + bool(rest), depth, panel), dtype)
    panels = x[..., : whole * panel].reshape(*batch, depth, whole, panel)
    packed[..., :whole, :, :] = panels.swapaxes(-2, -3)
    packed[..., whole:, :, rest:] = 0
    packed[..., whole:, :, :rest] = x[..., None, :, whole * panel :]
    return packed


class Form(enum.Enum):
    """The loop nest of a group."""

    ELEMENTS = enum.auto()
    """One pass over `shape`."""
    ROWS = enum.auto()
    """Several passes over the `axes` of `shape`, with a reduction between each and the next."""
    PRODUCT = enum.auto()
    """A product, and an epilogue over its result."""
    ATTENTION = enum.auto()
    """A product, passes over the rows of its result, and a second product, a block at a time."""
    ALONE = enum.auto()
    """One op."""


@dataclass(eq=False)
class Group:
    """Ops that run as one kernel, or one control op."""

    form: Form
    ops: list[Op]
    shape: Shape = ()
    axes: tuple[int, ...] = ()
    results: list[Tensor] = field(default_factory=list)
    """The tensors that it stores. The others never leave registers."""

    @property
    def operands(self) -> list[Tensor]:
        made = {tensor for op in self.ops for tensor in op.outputs}
        read = (tensor for op in self.ops for tensor in sources(op))
        return list(dict.fromkeys(tensor for tensor in read if tensor not in made))

    @property
    def may_fail(self) -> bool:
        return any(map(op_may_fail, self.ops))

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node for op in self.ops for node in op.nodes))


def op_may_fail(op: Op) -> bool:
    inner = (each for graph, _ in op.calls for each in graph.ops)
    return may_fail(op.primitive, op.attributes) or any(map(op_may_fail, inner))


def stored_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors with strides that a read of `tensor` reaches, through views that have none."""
    pending, seen = [tensor], {tensor}
    for part in pending:
        if part.strided is not None:
            yield part
        else:
            assert part.producer is not None
            fresh = [each for each in dict.fromkeys(sources(part.producer)) if each not in seen]
            seen.update(fresh)
            pending += fresh
