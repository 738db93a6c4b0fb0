"""The first release's rule for weights. Its checkpoints do not say by which rule they were made.

Nothing is trained by this rule. It only tells such a checkpoint from one of another problem.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benday.ir.types import is_float
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.training.weights.usage import matches

_FIRST_SETTING = {
    "BatchNormalization": 3,
    **dict.fromkeys(["ConstantOfShape", "Range", "Shape", "Size"], 0),
    **dict.fromkeys(["Dropout", "Expand", "OneHot", "Reshape", "Resize", "Slice"], 1),
    **dict.fromkeys(["QuantizeLinear", "Tile", "TopK", "Upsample"], 1),
}


def trained(model: Model, results: Sequence[str], patterns: Sequence[str] | None) -> list[str]:
    users, names = _users(model.graph, results), []
    for name, proto in model.graph.initializers.items():
        if name in users and is_float((type := model.stored(proto)[0]).dtype):
            matched = patterns is None or any(matches(x, (name, *users[name])) for x in patterns)
            if (type.shape and matched) or name in (patterns or ()):
                names.append(name)
    return names


def _users(graph: ModelGraph, results: Iterable[str]) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {name: [] for name in results}
    for node in reversed(graph.nodes):
        if any(name in users for name in node.outputs):
            for name, readers in _data_reads(node):
                users.setdefault(name, []).extend(readers)
    return users


def _data_reads(node: ModelNode) -> Iterable[tuple[str, list[str]]]:
    count = None if node.domain else _FIRST_SETTING.get(node.operator)
    yield from ((name, [node.name]) for name in node.inputs[:count] if name)
    for body in node.bodies.values():
        inner = _users(body, body.outputs)
        yield from ((name, [node.name, *inner[name]]) for name in body.free if name in inner)
