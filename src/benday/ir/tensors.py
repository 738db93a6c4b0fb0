"""`Tensor` and `Op`: a value in a graph, and what computes it. Import them from `graph.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from benday.errors import ModelError
from benday.ir.constants import Constant
from benday.ir.dimensions import Dim, Shape, product
from benday.ir.operators import Operators
from benday.ir.primitive import Kind, Primitive
from benday.ir.types import Array, DType, TensorType

if TYPE_CHECKING:
    from benday.ir.graph import Graph
    from benday.ir.strides import Strided


Role: TypeAlias = Literal["input", "variable", "constant", "result"]


class Tensor(Operators):
    """A value in a graph. Tensors compare by identity; `ops.equal` compares elements."""

    def __init__(self, graph: Graph, type: TensorType, role: Role = "result") -> None:
        self.graph, self.role = graph, role
        self.dtype: DType = type.dtype
        self.shape: Shape = type.shape
        self.name = f"%{next(graph.ir._serials)}"
        self.producer: Op | None = None
        self.uses: list[Op] = []
        self.data: Constant | None = None
        """The value of a constant, or the first value of a variable."""
        self.dims: Array | None = None
        """For a small integer tensor that is a function of symbols: an object array of `Dim`.

        On an input, this makes its elements the source of those symbols.
        """
        self.strided: Strided | None = None
        """Set by the layout pass. It stays None for a view that no strides describe."""
        self._alias: Any = None
        self._refresh: Callable[[], None] | None = None

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def named(self, name: str) -> Self:
        """Give the tensor a name. Earlier names still find it."""
        if self.graph.names.setdefault(name, self) is not self:
            raise ModelError(
                f"graph {self.graph.name!r} already has a tensor named {name!r}",
                hint="choose another name",
            )
        if self.role in ("result", "constant") or self.name.startswith("%"):
            self.name = name
        return self

    def produced_by(self, *primitives: Primitive) -> Op | None:
        op = self.producer
        return op if op is not None and op.primitive in primitives else None

    def describe(self) -> str:
        return str(self.type) if self.name.startswith("%") else f"{self.name!r} {self.type}"

    def _current(self) -> Self:
        """This tensor, brought up to date with writes to the storage that it aliases."""
        if self._refresh is not None:
            self._refresh()
        return self

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.type}>"


class Op:
    """One application of a primitive."""

    def __init__(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        attributes: dict[str, Any],
        nodes: tuple[str, ...] = (),
    ) -> None:
        self.primitive, self.attributes = primitive, attributes
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.nodes = nodes
        """The names of the model's nodes that this op came from."""
        self.inplace = False
        """Set by the compiler: a view that aliases, or an op that needs no copy of its operand."""
        self.reason = ""
        """Why the compiler added this op, if it is a copy."""
        for tensor in self.inputs:
            tensor.uses.append(self)
        for tensor in self.outputs:
            tensor.producer = self

    @property
    def type(self) -> str:
        return self.primitive.shown_as + "Inplace" * self.inplace

    @property
    def kind(self) -> Kind:
        return self.primitive.kind

    @property
    def result(self) -> Tensor:
        return self.outputs[0]

    @property
    def calls(self) -> list[tuple[Graph, tuple[int, ...]]]:
        """Each graph that the op calls, with the op's input position for each of its inputs."""
        if self.kind is not Kind.CONTROL:
            return []
        return list(zip(self.attributes["graphs"], self.attributes["positions"], strict=True))

    def replace_input(self, position: int, tensor: Tensor) -> None:
        self.inputs[position].uses.remove(self)
        self.inputs[position] = tensor
        tensor.uses.append(self)

    def __repr__(self) -> str:
        return f"<Op {self.type} {[tensor.name for tensor in self.outputs]}>"
