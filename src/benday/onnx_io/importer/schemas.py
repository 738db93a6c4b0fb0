"""What ONNX's schemas ask of a node.

Every node is checked against its signature, and importing `onnx` for that would double a cold
start. So `signatures.json` holds those of the standard opsets, which never change once released.
`scripts/signature_table.py` writes it.
"""

from __future__ import annotations

import functools
import json
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from onnx import NodeProto, TypeProto

_WITHOUT_SCHEMAS = ("com.microsoft",)


class Signature(NamedTuple):
    required_inputs: list[tuple[int, str]]
    """Their positions and names."""
    attributes: dict[str, int]
    """Their types, as numbers of `AttributeProto.AttributeType`."""
    required_attributes: list[str]

    @staticmethod
    def of(schema: Any) -> Signature:
        single, attributes = schema.FormalParameterOption.Single, sorted(schema.attributes.items())
        return Signature(
            [(n, each.name) for n, each in enumerate(schema.inputs) if each.option == single],
            {name: int(each.type) for name, each in attributes},
            [name for name, each in attributes if each.required],
        )


@functools.lru_cache(1024)
def schema_of(domain: str, operator: str, opset: int) -> Any:
    from onnx import defs

    try:
        return defs.get_schema(operator, min(max(opset, 0), 2**31 - 1), domain)
    except defs.SchemaError:
        return None


def definition_versions(schema: Any) -> list[int]:
    """The opsets in whose other operators the schema, if there is one, defines its own."""
    if schema is None:
        return []
    return [*(schema.function_opset_versions or schema.context_dependent_function_opset_versions)]


def definition(schema: Any, version: int, node: NodeProto, types: Iterable[TypeProto]) -> bytes:
    """A serialized function. The `types` of the node's inputs are read only if it needs them."""
    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(version))
    serialized = [type.SerializeToString() for type in types]
    return bytes(
        schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), serialized
        )
    )


def newest_opset() -> int:
    from onnx import defs

    return defs.onnx_opset_version()


def is_from_the_future(opset: int) -> bool:
    """Whether operators may have changed in it, in ways that no schema here knows of."""
    return opset > _table()["domains"][""] and opset > newest_opset()


@functools.lru_cache(1024)
def signature_of(domain: str, operator: str, opset: int) -> Signature | None:
    """None for an operator that has no schema."""
    if domain in _WITHOUT_SCHEMAS:
        return None
    if opset > _table()["domains"].get(domain, -1):
        schema = schema_of(domain, operator, opset)
        return None if schema is None else Signature.of(schema)
    name = f"{domain}.{operator}" if domain else operator
    for since, inputs, *attributes in reversed(_table()["operators"].get(name, ())):
        if since <= opset:
            return Signature(list(map(tuple, inputs)), *attributes)
    return None


@functools.cache
def _table() -> Any:
    return json.loads(pkgutil.get_data(__name__, "signatures.json") or b"")
