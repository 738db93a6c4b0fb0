"""What stands behind each operator of a model: a lowering, a function or a host op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

import benday.onnx_io.lowerings  # noqa: F401  Fills the tables.
from benday.errors import InputError, UnsupportedError
from benday.ir.graph import Tensor
from benday.onnx_io.model import Model
from benday.onnx_io.registry import LOWERINGS, Lowering
from benday.onnx_io.structure import DEEPEST_NESTING, ModelGraph, ModelNode, read_function, too_deep

Custom = Mapping[str | tuple[str, str], Callable[..., Any]]

CONTROL_FLOW = ("If", "Loop", "Scan")
_LISTED_KINDS, _LISTED_NODES = 40, 5


@functools.cache
def schema_of(domain: str, operator: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(operator, min(max(opset, 0), 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


class Operators:
    """The operators of one model. `custom` ones come before the model's functions and Benday's.

    Their keys are "Operator", "domain.Operator" or (domain, operator).
    """

    def __init__(self, model: Model, custom: Custom | None = None) -> None:
        self.model = model
        self._custom: dict[Any, Lowering] = {}
        self._bodies: dict[Any, ModelGraph] = {}
        for key, function in (custom or {}).items():
            if not callable(function):
                raise InputError(f"the lowering of {key!r} is no function")
            name = key if isinstance(key, str) else ".".join(filter(None, key))
            self._custom[name] = Lowering(function, 1)

    def lowering(self, node: ModelNode) -> Lowering | None:
        custom = self._custom.get(node.qualified_operator) or self._custom.get(node.operator)
        if custom or (node.domain, node.operator, node.overload) in self.model.functions:
            return custom
        versions = reversed(LOWERINGS.get(node.kind, ()))
        return next((each for each in versions if each.since <= node.opset), None)

    def function(self, node: ModelNode) -> ModelGraph | None:
        """The body of the model's own function that the node calls."""
        name = node.domain, node.operator, node.overload
        if (proto := self.model.functions.get(name)) is None:
            return None
        given = [(key, value.SerializeToString()) for key, value in node.attributes.items()]
        key = (name, len(node.inputs), len(node.outputs), *given)
        if key not in self._bodies:
            self._bodies[key] = read_function(proto, node, proto.attribute_proto)
        return self._bodies[key]

    def expansion(self, node: ModelNode, operands: Sequence[Tensor | None]) -> ModelGraph:
        """The function body that the operator's schema gives for these operands."""
        schema = schema_of(*node.kind, node.opset)
        versions = _body_versions(node)
        if not versions:
            raise unsupported([(node, _reason(node))])
        version = max([n for n in versions if n <= node.opset] or [min(versions)])
        if schema.has_function:
            body = schema.get_function_with_opset_version(version)
        else:
            call = helper.make_node(node.operator, node.inputs, node.outputs, domain=node.domain)
            call.attribute.extend(node.attributes.values())
            types = [_type_proto(operand).SerializeToString() for operand in operands]
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        defaults = [each.default_value for each in schema.attributes.values()]
        return read_function(onnx.FunctionProto.FromString(body), node, defaults)

    def check(self, nodes: Iterable[ModelNode]) -> None:
        """Refuse all unsupported nodes at once, those of subgraphs and functions too."""
        refused: list[tuple[ModelNode, str]] = []
        pending, seen = [(node, 0) for node in nodes], set()
        for node, depth in pending:
            if depth > DEEPEST_NESTING:
                raise too_deep(node.describe())
            bodies = list(node.bodies.values())
            if self.lowering(node) is None:
                if function := self.function(node):
                    bodies = [function]
                elif not (_is_control_flow(node) or _body_versions(node)):
                    refused.append((node, _reason(node)))
            for body in bodies:
                if (body, depth) not in seen:
                    seen.add((body, depth))
                    pending += [(inner, depth + 1) for inner in body.needed(body.outputs)]
        if refused:
            raise unsupported(list(dict.fromkeys(refused)))


def _is_control_flow(node: ModelNode) -> bool:
    return not node.domain and node.operator in CONTROL_FLOW


def _body_versions(node: ModelNode) -> list[int]:
    schema = schema_of(*node.kind, node.opset)
    if schema is None:
        return []
    return [*(schema.function_opset_versions or schema.context_dependent_function_opset_versions)]


def _type_proto(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _reason(node: ModelNode) -> str:
    if node.domain == "ai.onnx.ml":
        return "the classical models of ai.onnx.ml are not supported"
    if node.operator.startswith(("String", "Regex")):
        return "strings are not supported"
    if node.kind in LOWERINGS:
        return f"supported from opset {LOWERINGS[node.kind][0].since}, not in opset {node.opset}"
    return "not implemented" if schema_of(*node.kind, node.opset) else "unknown operator"


def unsupported(refused: Sequence[tuple[ModelNode, str]]) -> UnsupportedError:
    kinds: dict[tuple[str, str], list[str]] = {}
    for node, reason in refused:
        kinds.setdefault((repr(node.qualified_operator)[1:-1], reason), []).append(repr(node.name))
    lines = [
        f"  {operator} ({reason}): {_shortened(names, _LISTED_NODES, ', ')}"
        for (operator, reason), names in kinds.items()
    ]
    error = UnsupportedError(
        "the model has unsupported operators:\n" + _shortened(lines, _LISTED_KINDS, "\n"),
        hint="export the model without them, or supply them with lowerings={name: function}",
    )
    error.nodes = tuple((node.name, node.qualified_operator, reason) for node, reason in refused)
    return error


def _shortened(items: Sequence[str], most: int, separator: str) -> str:
    return separator.join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
