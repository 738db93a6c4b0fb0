"""Groups of ops that form one kernel, and the storage that their reads reach."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from benday.ir.dimensions import Shape
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import placement
from benday.ops.folding import is_ordered, may_fail
from benday.ops.views import sources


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
    CHAIN = enum.auto()
    """Convolutions with their epilogues, each of the one before, a band of the image at a time."""
    ALONE = enum.auto()
    """One op."""
    FREE = enum.auto()
    """One op that runs no code: a view that aliases, or a Pack."""


@dataclass(eq=False)
class Group:
    """Ops that run as one kernel, or one control op."""

    form: Form
    ops: list[Op]
    shape: Shape = ()
    axes: tuple[int, ...] = ()
    results: list[Tensor] = field(default_factory=list)
    """The tensors that it stores. The others never leave registers."""
    links: list[Group] = field(default_factory=list)
    """Of a chain: the groups that hold its ops. All but the last store only to scratch memory."""

    @property
    def operands(self) -> list[Tensor]:
        made = {tensor for op in self.ops for tensor in op.outputs}
        read = (tensor for op in self.ops for tensor in sources(op))
        return list(dict.fromkeys(tensor for tensor in read if tensor not in made))

    @property
    def product(self) -> Op:
        """Of a group of the form PRODUCT."""
        return next(op for op in self.ops if op.kind is Kind.PRODUCT)

    @property
    def may_stop(self) -> bool:
        """Whether a run can end inside it: by a failed check, or by Ctrl-C in a loop."""
        return any(
            op.primitive.name == "Loop" or may_fail(op.primitive, op.attributes)
            for op in _with_called(self.ops)
        )

    @property
    def is_ordered(self) -> bool:
        """Whether it holds an exchange with other processes."""
        return any(is_ordered(op.attributes) for op in _with_called(self.ops))

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node for op in self.ops for node in op.nodes))


def _with_called(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for graph, _ in op.calls:
            yield from _with_called(graph.ops)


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


def roots_read(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The owners of the storage that reads of `tensors` reach."""
    parts = (part for tensor in tensors for part in stored_parts(tensor))
    return list(dict.fromkeys(placement(part).root for part in parts))
