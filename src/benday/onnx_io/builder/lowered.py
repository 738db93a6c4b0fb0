"""The shapes and values of a model's tensors, as the importer finds them.

ONNX's own inference knows no operator of other domains, and follows little arithmetic on shapes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from benday.errors import ShapeError
from benday.ir.dimensions import Dim, Shape, canonical, example, map_dimensions
from benday.ir.graph import Op, Tensor
from benday.ir.types import Array, DType
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.tensors import declared_shape
from benday.onnx_io.importer.control import CONTROL
from benday.onnx_io.importer.importer import Importer
from benday.onnx_io.importer.loading import lower_model
from benday.onnx_io.importer.resolver import Resolver
from benday.ops.folding import constant_value, evaluate, known_dims

_EXAMPLES = (32, 5, 448, 16_000)
"""For the sizes that a file leaves open, tried in turn: tokens, few tokens, pixels and samples."""


class Lowered:
    """The tensors `names`. `sizes` replaces the sizes of inputs, by name and axis."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        names: Iterable[str],
        sizes: Mapping[tuple[str, int], int] | None = None,
    ) -> None:
        model = Model(proto)
        source = model.graph
        defined = {*source.producers, *source.inputs, *source.initializers}
        wanted = [name for name in dict.fromkeys(names) if name in defined]
        self._fed = {name for name in source.inputs if name not in source.initializers}
        for node in source.nodes:
            if not self._fed.isdisjoint(node.reads):
                self._fed.update(node.outputs)
        errors = []
        for size in _EXAMPLES:
            importer = Importer(Resolver(model), CONTROL)
            shapes = _input_shapes(importer, sizes or {}, size)
            self.is_static = all(isinstance(n, int) for shape in shapes.values() for n in shape)
            try:
                results = lower_model(importer, shapes, wanted, {}, None).main.outputs
            except ShapeError as error:
                if self.is_static:
                    raise
                errors.append(error)
            else:
                self._tensors = dict(zip(wanted, results))
                return
        raise errors[0]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> Shape:
        return tuple(map(canonical, self._tensors[name].shape))

    def dtype(self, name: str) -> DType:
        return self._tensors[name].dtype

    def constant(self, name: str) -> Array | None:
        # The importer may decide a comparison of open sizes by their examples.
        is_certain = self.is_static or name not in self._fed
        return constant_value(self._tensors[name]) if is_certain else None

    def sizes(self, name: str) -> list[Dim] | None:
        """The elements of a shape, or of a list of axes."""
        dims = known_dims(self._tensors[name])
        return None if dims is None else [canonical(dim) for dim in dims.flat]

    def example(self, name: str) -> Array | None:
        """The value where the open sizes have their examples, unless it depends on a feed."""
        tensor = self._tensors[name]
        order: list[Op] = []
        wanted = {tensor}
        for op in reversed(tensor.graph.ops):
            if not wanted.isdisjoint(op.outputs):
                order.append(op)
                wanted.update(op.inputs)
        values: dict[Tensor, Array | None] = {each: constant_value(each) for each in wanted}
        for op in reversed(order):
            arrays = [array for each in op.inputs if (array := values[each]) is not None]
            if len(arrays) < len(op.inputs) or op.primitive.meaning_rule is None:
                return None
            attributes = {k: map_dimensions(x, example) for k, x in op.attributes.items()}
            values[op.result] = np.asarray(evaluate(op.primitive, arrays, attributes))
        return values[tensor]


def _input_shapes(
    importer: Importer, sizes: Mapping[tuple[str, int], int], size: int
) -> dict[str, list[Dim]]:
    source = importer.model.graph
    symbols: dict[str, Dim] = {}
    shapes: dict[str, list[Dim]] = {}
    for name in source.inputs:
        declared = declared_shape(source.declared[name].tensor_type)
        if declared is None or name in source.initializers:
            continue
        shapes[name] = []
        for axis, stated in enumerate(declared):
            label = sizes.get((name, axis), f"{name}[{axis}]" if stated is None else stated)
            if isinstance(label, str) and label not in symbols:
                symbols[label] = importer.ir.symbols.new(label, size)
            shapes[name].append(symbols[label] if isinstance(label, str) else label)
    return shapes
