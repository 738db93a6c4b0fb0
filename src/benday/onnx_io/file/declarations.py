"""What a model says about itself: its metadata, and the shapes of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from benday.errors import InputError

if TYPE_CHECKING:
    import onnx

Declared: TypeAlias = tuple[int | str | None, ...]

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class ModelMetadata:
    """Spelled as ONNX Runtime spells it, down to the version of a model that has none."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def _of(model: onnx.ModelProto) -> ModelMetadata:
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )


def fix_sizes(graph: onnx.GraphProto, sizes: Mapping[str, int]) -> None:
    """Give a number to each axis of an input whose name or denotation is in `sizes`."""
    by_denotation = {key.upper(): size for key, size in sizes.items() if key}
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            size = sizes.get(dim.dim_param) if dim.dim_param else None
            if size is None and (size := by_denotation.get(dim.denotation.upper())) is None:
                continue
            if dim.HasField("dim_value") and 0 <= dim.dim_value != size:
                raise InputError(
                    f"axis {axis} of input {value.name!r}, {dim.denotation}, cannot be {size}: "
                    f"the model fixes it at {dim.dim_value}",
                    hint="leave that size out",
                )
            dim.dim_value = size


def inferred_shapes(model: onnx.ModelProto) -> list[Declared | None]:
    """Those of the outputs: what the file declares, and what ONNX's inference adds to that."""
    import onnx

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    open_negative_sizes(copy.graph)
    names = {dim.dim_param for dim in _dimensions(copy.graph)}
    shapes, is_consistent = _output_shapes(copy, strict=True)
    if not is_consistent:
        # Converters declare some outputs wrongly, and ONNX Runtime then tells the true shape.
        declared = _output_shapes(copy)[0]
        for value in copy.graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        shapes = [y if _clash(x, y) else x for x, y in zip(declared, _output_shapes(copy)[0])]
    # Inference makes up a name for each size that it cannot tell.
    return [
        shape and tuple(x if isinstance(x, int) or x in names else None for x in shape)
        for shape in shapes
    ]


def _output_shapes(
    model: onnx.ModelProto, strict: bool = False
) -> tuple[list[Declared | None], bool]:
    """And whether inference succeeded. If not, they are as declared."""
    import onnx

    from benday.onnx_io.file.tensors import declared_shape

    try:
        model, succeeded = onnx.shape_inference.infer_shapes(model, strict_mode=strict), True
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        succeeded = False
    return [declared_shape(value.type.tensor_type) for value in model.graph.output], succeeded


def _clash(left: Declared | None, right: Declared | None) -> bool:
    if left is None or right is None:
        return False
    sizes = [(a, b) for a, b in zip(left, right) if isinstance(a, int) and isinstance(b, int)]
    return len(left) != len(right) or any(a != b for a, b in sizes)


def open_negative_sizes(graph: onnx.GraphProto) -> None:
    """Inference would do arithmetic on the -1 that some exporters write for an open size."""
    for dim in _dimensions(graph):
        if dim.dim_value < 0:
            dim.ClearField("dim_value")


def _dimensions(graph: onnx.GraphProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    from benday.onnx_io.file.structure import all_graphs

    for each in all_graphs(graph):
        for value in (*each.input, *each.value_info, *each.output):
            yield from value.type.tensor_type.shape.dim
