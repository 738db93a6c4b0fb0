"""What stands behind each operator of a model: a lowering, a function or a host op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benday.errors import Error, InputError, ModelError, UnsupportedError
from benday.onnx_io.file import protos
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.serialized import MOST_NODES
from benday.onnx_io.file.structure import (
    DEEPEST_NESTING,
    ModelGraph,
    ModelNode,
    read_function,
    too_deep,
)
from benday.onnx_io.importer import by_positions, checks, eliminate_sequences
from benday.onnx_io.importer.registry import (
    HOST_OPS,
    LOWERINGS,
    ML,
    PROBED,
    TEXT_OPS,
    HostOp,
    Lowering,
    NeedsPython,
    NeedsValue,
    TextOp,
    Unmeasured,
    lowering_of,
)
from benday.onnx_io.importer.schemas import (
    definition,
    definition_versions,
    schema_of,
)
from benday.onnx_io.lowerings import probed
from benday.onnx_io.objects import is_text
from benday.ops.host import NumpyOperator

Custom = Mapping[str | tuple[str, str], Callable[..., Any]]

_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
_LISTED_KINDS, _LISTED_NODES = 40, 5


@contextlib.contextmanager
def blamed(node: ModelNode) -> Iterator[None]:
    """Errors name the node. A lowering meets malformed attributes as whatever Python raises."""
    try:
        yield
    except (NeedsValue, Unmeasured):
        raise
    except NeedsPython as need:
        need.culprit = need.culprit or node.describe()
        raise
    except Error as error:
        cause = checks.mistyped_attribute(node) or error
        error.message, error.hint = f"{node.describe()}: {cause.message}", cause.hint
        error.args = (error.message,)
        raise
    except Exception as error:
        from onnx.shape_inference import InferenceError

        if isinstance(error, InferenceError):
            reason = str(error).partition("] ")[2] or error
            raise ModelError(f"{node.describe()}: {reason}") from error
        cause = checks.breach(node, error) or ModelError(
            f"{type(error).__name__}: {error}",
            hint="check its inputs and attributes against the operator's specification",
        )
        raise ModelError(f"{node.describe()}: {cause.message}", cause.hint) from error


class Resolver:
    """The operators of one model. `custom` ones come before the model's functions and Benday's.

    Their keys are "Operator", "domain.Operator" or (domain, operator).
    """

    def __init__(self, model: Model, custom: Custom | None = None) -> None:
        self.model = model
        self._custom: dict[str, Lowering | HostOp] = {}
        self._probed: dict[HostOp, Callable[..., Any]] = {}
        self._bodies: dict[Any, ModelGraph] = {}
        for key, function in (custom or {}).items():
            if not callable(function):
                raise InputError(f"the lowering of {key!r} is no function")
            name = key if isinstance(key, str) else ".".join(filter(None, key))
            if isinstance(function, NumpyOperator) and function.result_type is None:
                self._custom[name] = host_op = HostOp(function.function)
                self._probed[host_op] = functools.partial(probed.custom, function)
            else:
                self._custom[name] = Lowering(function, 1)

    def is_replaced(self, node: ModelNode) -> bool:
        """Whether the user or the model says what the operator means."""
        function = (node.domain, node.operator, node.overload) in self.model.functions
        return function or node.qualified_operator in self._custom or node.operator in self._custom

    def host_op(self, node: ModelNode) -> HostOp | None:
        if node.rows_along is not None and node.operator == "SplitToSequence":
            return HostOp(eliminate_sequences.listed_on_host)
        if not self.is_replaced(node):
            return HOST_OPS.get(node.kind)
        custom = self._custom.get(node.qualified_operator) or self._custom.get(node.operator)
        return custom if isinstance(custom, HostOp) else None

    def probed(self, node: ModelNode) -> Callable[..., Any] | None:
        """How training states the node, if it is a host op."""
        if not self.is_replaced(node):
            return PROBED.get(node.kind)
        host_op = self.host_op(node)
        return self._probed[host_op] if host_op else None

    def text_op(self, node: ModelNode) -> TextOp | None:
        is_rewritten = node.lowered_by is not None or node.rows_along is not None
        return None if is_rewritten or self.is_replaced(node) else TEXT_OPS.get(node.kind)

    def attributes(self, node: ModelNode) -> dict[str, Any]:
        return self.model.attributes(node, node.domain == ML and not self.is_replaced(node))

    def is_control_flow(self, node: ModelNode) -> bool:
        return not node.domain and node.operator in _CONTROL_FLOW and not self.is_replaced(node)

    def lowering(self, node: ModelNode) -> Lowering | None:
        if node.lowered_by is not None:
            return Lowering(node.lowered_by, 1)
        if node.rows_along is not None:
            return Lowering(
                functools.partial(eliminate_sequences.READERS[node.operator], node.rows_along), 1
            )
        if self.is_replaced(node):
            custom = self._custom.get(node.qualified_operator) or self._custom.get(node.operator)
            return custom if isinstance(custom, Lowering) else None
        return lowering_of(*node.kind, node.opset)

    def function(self, node: ModelNode) -> ModelGraph | None:
        """The body of the model's own function that the node calls."""
        name = node.domain, node.operator, node.overload
        if (proto := self.model.functions.get(name)) is None:
            return None
        given = [(key, value.SerializeToString()) for key, value in node.attributes.items()]
        key = (name, len(node.inputs), len(node.outputs), *given)
        if key not in self._bodies:
            body = read_function(proto, node, proto.attribute_proto, (name,))
            self._bodies[key] = eliminate_sequences.with_stacks(body)
        return self._bodies[key]

    def expansion(self, node: ModelNode, operands: Sequence[Any]) -> ModelGraph:
        """The function body that the operator's schema gives for these tensors or arrays."""
        if any(isinstance(x, dict) or is_text(x) for x in operands):
            if self.is_replaced(node) or not by_positions.applies_to(node):
                raise ModelError("it takes numbers, not strings or maps", "convert them first")
            return by_positions.body(node, operands)
        from onnx import helper

        schema = schema_of(*node.kind, node.opset)
        versions = definition_versions(schema)
        if not versions:
            raise unsupported([(node, _reason(node))])
        version = max([n for n in versions if n <= node.opset] or [min(versions)])
        call = helper.make_node(node.operator, node.inputs, node.outputs, domain=node.domain)
        call.attribute.extend(node.attributes.values())
        body = definition(schema, version, call, map(_type_proto, operands))
        defaults = [each.default_value for each in schema.attributes.values()]
        return read_function(protos.FunctionProto.FromString(body), node, defaults)

    def check(self, nodes: Iterable[ModelNode]) -> None:
        """Refuse all unsupported nodes at once, those of subgraphs and functions too."""
        refused: list[tuple[ModelNode, str]] = []
        sizes: dict[tuple[ModelGraph, int], int] = {}

        def size_of(node: ModelNode, depth: int) -> int:
            """In nodes, with all calls expanded. The recursion is as deep as the nesting."""
            bodies = list(node.bodies.values())
            if not (self.lowering(node) or self.host_op(node) or self.text_op(node)):
                with blamed(node):
                    function = self.function(node)
                if function:
                    bodies = [function]
                elif not (self.is_control_flow(node) or _has_definition(node)):
                    refused.append((node, _reason(node)))
                else:
                    # No lowering takes these attributes, so a misspelt one would be passed over.
                    with blamed(node):
                        checks.check_attribute_names(node)
            for body in bodies:
                if depth == DEEPEST_NESTING:
                    raise too_deep(node.describe())
                if (body, depth) not in sizes:
                    inner = body.needed(body.outputs)
                    sizes[body, depth] = sum(size_of(each, depth + 1) for each in inner)
            return 1 + sum(sizes[body, depth] for body in bodies)

        total = 0
        for node in nodes:
            total += size_of(node, 0)
            if total > MOST_NODES:
                raise ModelError(
                    f"the model has more than {MOST_NODES:,} nodes once its functions are expanded",
                    hint="express repetition as a Loop",
                )
        if refused:
            raise unsupported(list(dict.fromkeys(refused)))


def _has_definition(node: ModelNode) -> bool:
    return bool(definition_versions(schema_of(*node.kind, node.opset)))


def _type_proto(tensor: Any) -> protos.TypeProto:
    from onnx import helper

    if tensor is None:
        return protos.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _reason(node: ModelNode) -> str:
    if node.domain == "com.microsoft.nchwc":
        return "ORT_ENABLE_ALL laid it out for one processor; optimize with ORT_ENABLE_EXTENDED"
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
