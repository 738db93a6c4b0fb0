"""The products of an ONNX model that have a constant matrix, float or quantized."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benday.ir.types import FLOAT32, DType, is_float
from benday.onnx_io.file import constants, protos, tensors
from benday.onnx_io.file.structure import domain_of


class Matrix(NamedTuple):
    """How a product's right operand, of [depth, columns], comes from a constant."""

    constant: str
    depth: int
    columns: int
    dtype: DType
    transposed: bool = False
    quantized: bool = False
    shared: bool = False
    """Whether a value on the way from the constant has several readers."""

    def transpose(self) -> Matrix:
        return self._replace(depth=self.columns, columns=self.depth, transposed=not self.transposed)


class Product(NamedTuple):
    graph: protos.GraphProto
    node: protos.NodeProto
    rows: str
    """The floats that are multiplied."""
    result: str
    """The floats that come of it, which a later node may have scaled."""
    matrix: Matrix
    factor: float = 1.0
    """What the node multiplies the product by."""


def graphs_of(graph: protos.GraphProto) -> Iterator[protos.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_of(attribute.g)


def products_of(main: protos.GraphProto) -> list[Product]:
    """Also those of subgraphs, such as both branches of a merged decoder."""
    return list(_Scope(main, {}, {}, set()).products())


def reader_counts(main: protos.GraphProto) -> collections.Counter[str]:
    return collections.Counter(
        name
        for graph in graphs_of(main)
        for names in (*(node.input for node in graph.node), [x.name for x in graph.output])
        for name in names
    )


def _attributes(node: protos.NodeProto) -> dict[str, Any]:
    kinds = protos.AttributeProto
    return {
        x.name: x.f if x.type == kinds.FLOAT else list(x.ints) if x.type == kinds.INTS else x.i
        for x in node.attribute
    }


class _Scope:
    """A graph, with the constants and the nodes of those around it."""

    def __init__(
        self,
        graph: protos.GraphProto,
        held: Mapping[str, Any],
        producers: Mapping[str, Any],
        shared: set[str],
    ) -> None:
        self.graph = graph
        self.held = {**held, **constants.held_in(graph)}
        self.producers = {**producers, **{x: node for node in graph.node for x in node.output}}
        counts = reader_counts(graph)
        self.shared = shared | {x for node in graph.node for x in node.output if counts[x] > 1}
        """The results that are read more than once, also by subgraphs and as outputs."""
        self.readers: dict[str, list[protos.NodeProto]] = collections.defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def products(self) -> Iterator[Product]:
        for node in self.graph.node:
            if len(node.input) > 1 and node.output and (product := self._product(node)):
                yield product
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from _Scope(
                        attribute.g, self.held, self.producers, self.shared
                    ).products()

    def _product(self, node: protos.NodeProto) -> Product | None:
        rows, result, given = node.input[0], node.output[0], _attributes(node)
        matrix, factor = self._matrix(node.input[1]), 1.0
        match domain_of(node.domain), node.op_type:
            case ("", "MatMul" | "Gemm") | ("com.microsoft", "FusedMatMul"):
                if any(given.get(x) for x in ("transA", "transBatchA", "transBatchB")):
                    return None
                matrix = matrix and (matrix.transpose() if given.get("transB") else matrix)
                matrix = matrix if matrix and is_float(matrix.dtype) else None
                factor = given.get("alpha", 1.0)
            case "com.microsoft", "MatMulNBits" | "MatMulBnb4":
                scales = self._type(node.input[2]) if len(node.input) > 2 else None
                if not (scales and {"K", "N"} <= given.keys() and given.get("transB", 1)):
                    return None
                matrix = Matrix(node.input[1], given["K"], given["N"], scales[0], quantized=True)
            case "com.microsoft", "DynamicQuantizeMatMul":
                matrix = matrix and matrix._replace(dtype=FLOAT32, quantized=True)
            case ("", "MatMulInteger") | ("com.microsoft", "MatMulIntegerToFloat"):
                rows = self._before_quantizing(rows)
                result = self._after_scaling(result) if node.op_type == "MatMulInteger" else result
                matrix = matrix and matrix._replace(dtype=FLOAT32, quantized=True)
            case _:
                return None
        if not (matrix and rows and result):
            return None
        return Product(self.graph, node, rows, result, matrix, factor)

    def _type(self, name: str) -> tuple[DType, tuple[int, ...]] | None:
        tensor = self.held.get(name)
        if not isinstance(tensor, protos.TensorProto):
            return None
        return tensors.element_type(tensor.data_type), tuple(tensor.dims)

    def _matrix(self, name: str) -> Matrix | None:
        if type := self._type(name):
            dtype, shape = type
            return Matrix(name, shape[0], shape[1], dtype) if len(shape) == 2 else None
        node = self.producers.get(name)
        operators = ("Identity", "Transpose", "Cast", "DequantizeLinear", "QuantizeLinear")
        if node is None or node.op_type not in operators or not node.input:
            return None
        if (matrix := self._matrix(node.input[0])) is None:
            return None
        matrix = matrix._replace(shared=matrix.shared or name in self.shared)
        if node.op_type == "Transpose" and _attributes(node).get("perm") != [0, 1]:
            return matrix.transpose()
        if node.op_type == "Cast":
            dtype = tensors.element_type(_attributes(node).get("to", 0))
            return matrix._replace(
                dtype=dtype, quantized=matrix.quantized or not is_float(matrix.dtype)
            )
        if node.op_type.endswith("Linear"):
            scale = self._type(node.input[1]) if len(node.input) > 1 else None
            return matrix._replace(dtype=scale[0] if scale else FLOAT32, quantized=True)
        return matrix

    def _before_quantizing(self, name: str) -> str:
        node = self.producers.get(name)
        return node.input[0] if node and node.op_type == "DynamicQuantizeLinear" else ""

    def _after_scaling(self, name: str) -> str:
        """ONNX Runtime's quantizer follows each MatMulInteger by these two."""
        for operator in ("Cast", "Mul"):
            if [node.op_type for node in self.readers[name]] != [operator]:
                return ""
            name = self.readers[name][0].output[0]
        return name
