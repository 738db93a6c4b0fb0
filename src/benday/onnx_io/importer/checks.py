"""Whether a node fits its operator's schema, and the parameters of its lowering.

For an operator with no schema, those parameters stand in for one.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from benday.errors import ModelError
from benday.onnx_io.file.protos import AttributeProto
from benday.onnx_io.file.structure import ModelNode, is_annotation
from benday.onnx_io.importer.registry import HOST_OPS, lowering_of
from benday.onnx_io.importer.schemas import is_from_the_future, schema_of, signature_of

if TYPE_CHECKING:
    from onnx.defs import OpSchema

# By a parameter's annotation, the types of attribute that can serve; the first is the proper one.
_TYPES = {
    "int": (AttributeProto.INT,),
    "float": (AttributeProto.FLOAT, AttributeProto.INT),
    "str": (AttributeProto.STRING,),
    "Sequence[int]": (AttributeProto.INTS,),
    "Sequence[float]": (AttributeProto.FLOATS, AttributeProto.INTS),
}


def check_signature(node: ModelNode) -> None:
    """Refuse what the schema forbids and a lowering might misread."""
    if (signature := _signature(*node.kind, node.opset)) is None:
        return
    required, types = signature
    _check_inputs(required, node)
    for name, attribute in node.attributes.items():
        if types.get(name, attribute.type) != attribute.type:
            raise _wrong_type(name, types[name], attribute.type)


@functools.lru_cache(1024)
def _signature(
    domain: str, operator: str, opset: int
) -> tuple[list[tuple[int, str]], dict[str, int]] | None:
    signature = signature_of(domain, operator, opset)
    if signature is None:
        lowering = lowering_of(domain, operator, opset)
        return None if lowering is None else (_required_inputs(lowering.function), {})
    return None if is_from_the_future(opset) else signature[:2]


def check_attribute_names(node: ModelNode) -> None:
    known, given = signature_of(*node.kind, node.opset), node.attributes.keys()
    if known and not set(known.required_attributes) <= given <= known.attributes.keys():
        _check_attributes(schema_of(*node.kind, node.opset), given)


def breach(node: ModelNode, failure: Exception) -> ModelError | None:
    """Asked only once a lowering has failed: exporters break schemas in ways that do no harm."""
    try:
        if schema := schema_of(*node.kind, node.opset):
            check_schema(schema, node.inputs, node.outputs, node.attributes)
        if own := lowering_of(*node.kind, node.opset) or HOST_OPS.get(node.kind):
            _check_parameters(own.function, node)
        _check_refused_keyword(failure, node)
    except ModelError as error:
        return error
    return None


def check_schema(
    schema: OpSchema, inputs: Sequence[str], outputs: Sequence[str], attributes: Collection[str]
) -> None:
    """Raise unless a node has the attributes and the numbers of tensors that its schema wants."""
    for what, count, low, high in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(outputs), schema.min_output, schema.max_output),
    ):
        if not low <= count <= high:
            bound = low if low == high else f"at least {low}" if count < low else f"at most {high}"
            raise ModelError(f"it has {count} {what} and needs {bound}")
    for formal, actual in zip(schema.inputs, inputs):
        if not actual and formal.option == schema.FormalParameterOption.Single:
            raise ModelError(f"input {formal.name!r} cannot be left out")
    _check_attributes(schema, attributes)


def _check_attributes(schema: OpSchema, given: Collection[str]) -> None:
    for name in given:
        if name not in schema.attributes and not is_annotation(name):
            raise ModelError(
                f"it has no attribute {name!r}",
                hint=f"its inputs are {[formal.name for formal in schema.inputs]} "
                f"and its attributes {sorted(schema.attributes)}",
            )
    for name, stated in schema.attributes.items():
        if stated.required and name not in given:
            raise ModelError(f"it needs the attribute {name!r}")


def _wrong_type(attribute: str, wanted: int, given: int) -> ModelError:
    proper, found = map(AttributeProto.AttributeType.Name, (wanted, given))
    return ModelError(f"its attribute {attribute!r} must be of type {proper}, not {found}")


def _required_inputs(lowering: Callable[..., Any]) -> list[tuple[int, str]]:
    """The position and name of each input that may not be left out."""
    return [
        (position, each.name)
        for position, each in enumerate(inspect.signature(lowering).parameters.values())
        if each.kind <= each.POSITIONAL_OR_KEYWORD and each.annotation == "Tensor"
    ]


def _check_inputs(required: Iterable[tuple[int, str]], node: ModelNode) -> None:
    for position, name in required:
        if position >= len(node.inputs) or not node.inputs[position]:
            raise ModelError(f"its input {position}, {name!r}, is missing")


def _check_parameters(lowering: Callable[..., Any], node: ModelNode) -> None:
    """Raise unless the node has the inputs, and only the attributes, that the function takes."""
    parameters = inspect.signature(lowering).parameters.values()
    kinds = {each.kind for each in parameters}
    inputs = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    attributes = {x.name: x for x in parameters if x.kind == x.KEYWORD_ONLY and x.name != "node"}
    if inspect.Parameter.VAR_POSITIONAL not in kinds and any(node.inputs[len(inputs) :]):
        raise ModelError(f"it has {len(node.inputs)} inputs and needs at most {len(inputs)}")
    _check_inputs(_required_inputs(lowering), node)
    if error := mistyped_attribute(node):
        raise error
    for name in node.attributes:
        if not (
            name in attributes or inspect.Parameter.VAR_KEYWORD in kinds or is_annotation(name)
        ):
            raise ModelError(
                f"it has no attribute {name!r}", hint=f"its attributes are {sorted(attributes)}"
            )


def mistyped_attribute(node: ModelNode) -> ModelError | None:
    """The likely cause of any error in a lowering, if an attribute has not its parameter's type."""
    own = lowering_of(*node.kind, node.opset) or HOST_OPS.get(node.kind)
    for each in inspect.signature(own.function).parameters.values() if own else ():
        if each.kind == each.KEYWORD_ONLY and (given := node.attributes.get(each.name)):
            types = _TYPES.get(each.annotation, (given.type,))
            if given.type not in types:
                return _wrong_type(each.name, types[0], given.type)
    return None


def _check_refused_keyword(failure: Exception, node: ModelNode) -> None:
    """Raise if `failure` is Python's word for a wrong or missing attribute.

    A lowering may hand its attributes on to another, so its own parameters do not tell.
    """
    text = str(failure) if isinstance(failure, TypeError) else ""
    unexpected = re.search(r"unexpected keyword argument '(.*?)'", text)
    if unexpected and unexpected[1] in node.attributes:
        raise ModelError(f"it has no attribute {unexpected[1]!r}", hint="check its spelling")
    if missing := re.search(r"required keyword-only arguments?: '(\w+)'", text):
        raise ModelError(f"it needs the attribute {missing[1]!r}")
