"""Which of a model's tensors are trained."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benday.autodiff.editing import needed
from benday.errors import InputError, UnsupportedError
from benday.ir.graph import Ir, Tensor
from benday.ir.types import TensorType, is_float
from benday.onnx_io.structure import ModelGraph, ModelNode

# Inputs from this position on say how a node works, such as its scales, and are no weights.
_FIRST_SETTING = {
    "BatchNormalization": 3,
    **dict.fromkeys(["ConstantOfShape", "Range", "Shape", "Size"], 0),
    **dict.fromkeys(["Dropout", "Expand", "OneHot", "Reshape", "Resize", "Slice"], 1),
    **dict.fromkeys(["QuantizeLinear", "Tile", "TopK", "Upsample"], 1),
}


@dataclass
class Census:
    """The stored tensors that a loss depends on."""

    users: dict[str, list[str]] = field(default_factory=dict)
    """For each one that could be trained, the names of the nodes that read it."""
    statistics: list[str] = field(default_factory=list)
    """Those that the forward pass itself writes."""


def census_of_model(graph: ModelGraph, results: Iterable[str], live: bool) -> Census:
    results = list(results)
    users = _users(graph, results)
    census = Census({name: users[name] for name in graph.initializers if name in users})
    for node in graph.needed(results) if live else ():
        if node.kind == ("", "BatchNormalization"):
            for name in node.inputs[3:]:
                if name not in graph.initializers or name in users or name in census.statistics:
                    raise UnsupportedError(
                        f"{node.describe()} cannot keep live statistics: {name!r} is no "
                        "initializer that it alone uses",
                        hint='export the model without merging equal weights, or use "frozen"',
                    )
                census.statistics.append(name)
    return census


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


def census_of_ir(ir: Ir, ends: Sequence[Tensor]) -> Census:
    main = ir.main
    live = set(needed(main.ops, ends))
    census = Census(statistics=list(main.updates))
    for name, variable in main.variables.items():
        readers = [op for op in variable.uses if op in live]
        if (readers or variable in ends) and name not in main.updates:
            census.users[name] = [node for op in readers for node in op.nodes]
    return census


def select(
    census: Census, types: Mapping[str, TensorType], patterns: Iterable[str] | str | None
) -> list[str]:
    """The names of the weights to train, in the model's order."""
    floats = [name for name in census.users if is_float(types[name].dtype)]
    # A scalar is more likely an exponent or an epsilon than a weight, so it must be named in full.
    usual = [name for name in floats if types[name].shape]
    if patterns is None:
        return usual
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"trainable holds {pattern!r}", hint="give names or glob patterns")
        found = {name for name in floats if name == pattern}
        for name in usual:
            labels = (name, *census.users[name])
            if pattern in labels or any(fnmatch.fnmatchcase(x, pattern) for x in labels):
                found.add(name)
        if not found:
            near = difflib.get_close_matches(pattern, usual, 3, 0)
            raise InputError(
                f"the pattern {pattern!r} in trainable matches no float weight that the loss "
                "depends on, and no node that reads one",
                hint=f"the nearest names are {near}" if near else "the loss depends on no weight",
            )
        chosen |= found
    return [name for name in floats if name in chosen]
