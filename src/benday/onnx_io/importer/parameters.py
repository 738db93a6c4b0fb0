"""Why a node does not fit its lowering. For an operator with no schema, the parameters are one."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from benday.errors import ModelError
from benday.onnx_io.file.protos import AttributeProto
from benday.onnx_io.file.structure import ModelNode, is_annotation

# By a parameter's annotation, the types of attribute that can serve; the first is the proper one.
_TYPES = {
    "int": (AttributeProto.INT,),
    "float": (AttributeProto.FLOAT, AttributeProto.INT),
    "str": (AttributeProto.STRING,),
    "Sequence[int]": (AttributeProto.INTS,),
    "Sequence[float]": (AttributeProto.FLOATS, AttributeProto.INTS),
}


def required_inputs(lowering: Callable[..., Any]) -> list[tuple[int, str]]:
    """The position and name of each input that may not be left out."""
    return [
        (position, each.name)
        for position, each in enumerate(inspect.signature(lowering).parameters.values())
        if each.kind <= each.POSITIONAL_OR_KEYWORD and each.annotation == "Tensor"
    ]


def check_inputs(required: Iterable[tuple[int, str]], node: ModelNode) -> None:
    for position, name in required:
        if position >= len(node.inputs) or not node.inputs[position]:
            raise ModelError(f"its input {position}, {name!r}, is missing")


def check(lowering: Callable[..., Any], node: ModelNode) -> None:
    """Raise unless the node has the inputs, and only the attributes, that the function takes."""
    parameters = inspect.signature(lowering).parameters.values()
    kinds = {each.kind for each in parameters}
    inputs = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    attributes = {x.name: x for x in parameters if x.kind == x.KEYWORD_ONLY and x.name != "node"}
    if inspect.Parameter.VAR_POSITIONAL not in kinds and any(node.inputs[len(inputs) :]):
        raise ModelError(f"it has {len(node.inputs)} inputs and needs at most {len(inputs)}")
    check_inputs(required_inputs(lowering), node)
    for name, given in node.attributes.items():
        if name in attributes:
            types = _TYPES.get(attributes[name].annotation, (given.type,))
            if given.type not in types:
                wanted, found = map(AttributeProto.AttributeType.Name, (types[0], given.type))
                raise ModelError(f"its attribute {name!r} must be of type {wanted}, not {found}")
        elif inspect.Parameter.VAR_KEYWORD not in kinds and not is_annotation(name):
            raise ModelError(
                f"it has no attribute {name!r}", hint=f"its attributes are {sorted(attributes)}"
            )


def check_refused_keyword(failure: Exception, node: ModelNode) -> None:
    """Raise if `failure` is Python's word for a wrong or missing attribute.

    A lowering may hand its attributes on to another, so its own parameters do not tell.
    """
    text = str(failure) if isinstance(failure, TypeError) else ""
    unexpected = re.search(r"unexpected keyword argument '(.*?)'", text)
    if unexpected and unexpected[1] in node.attributes:
        raise ModelError(f"it has no attribute {unexpected[1]!r}", hint="check its spelling")
    if missing := re.search(r"required keyword-only arguments?: '(\w+)'", text):
        raise ModelError(f"it needs the attribute {missing[1]!r}")
