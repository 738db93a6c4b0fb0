"""An `Ir` as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benday.ir.graph import Graph, Ir, Op, Tensor


def listing(ir: Ir) -> str:
    return "\n\n".join(_graph(graph) for graph in ir.graphs.values())


def _graph(graph: Graph) -> str:
    outputs = ", ".join(map(_operand, graph.outputs))
    return "\n".join(
        [
            f"graph {_printable(graph.name)}({', '.join(map(_declaration, graph.inputs))}):",
            *(f"  variable {_declaration(tensor)}" for tensor in graph.variables.values()),
            *(f"  {_op(op)}" for op in graph.ops),
            *(f"  {_printable(name)} <- {_operand(new)}" for name, new in graph.updates.items()),
            f"  return {outputs}",
        ]
    )


def _op(op: Op) -> str:
    arguments = [_operand(tensor) for tensor in op.inputs]
    arguments += [_printable(graph.name) for graph, _ in op.calls]
    arguments += [
        f"{name}={value}"
        for name, value in op.attributes.items()
        if name not in ("graphs", "positions")
    ]
    results = ", ".join(map(_declaration, op.outputs))
    return f"{results} = {op.type}({', '.join(arguments)})" + (op.reason and f"  # {op.reason}")


def _declaration(tensor: Tensor) -> str:
    return f"{_printable(tensor.name)}: {_printable(str(tensor.type))}"


def _operand(tensor: Tensor) -> str:
    if tensor.role != "constant" or tensor.data is None:
        return _printable(tensor.name)
    if tensor.size == 1:
        return str(tensor.data.read().ravel()[0])
    return f"<{_declaration(tensor)}>"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
