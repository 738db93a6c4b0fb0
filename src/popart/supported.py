"""The lists of the operators that a session takes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from popart.enums import DataType
from popart.graphcore import OUTPUT_COUNTS
from popart.ids import HIDDEN
from popart.lowerings import LOWERINGS
from popart.models import GRAPHCORE
from popart.opsets import OPSETS

_NOT_STATIC = ("Compress", "Det", "NonMaxSuppression", "NonZero", "Unique")
_NOT_OF_NUMBERS = re.compile("^Sequence|(To|From)Sequence|String|TfIdf")

_ANY_NUMBER = [
    each for each in DataType if not each.name.startswith(("COMPLEX", "STRING", "UNDEFINED"))
]
_REGEXES = {"int": r"-?\d+", "Sequence[int]": r"\[(-?\d+,? ?)*\]"}
_WITH_BODIES = {
    "Call": ["callee"],
    "PackedDataBlock": ["callback", "callbackBatchSize", "maxSequenceLengths", "resultSize"],
}


@dataclass(frozen=True, order=True)
class OperatorIdentifier:
    domain: str
    type: str
    version: int


@dataclass
class Operand:
    name: str
    supportedTensors: list[DataType]


@dataclass
class Attribute:
    supportedValuesRegex: str = ".*"


@dataclass
class OpDefinition:
    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Attribute]


def _operands(formals: Any) -> list[Operand]:
    return [
        Operand(each.name, [x for x in _ANY_NUMBER if f"tensor({x.name.lower()})" in each.types])
        for each in formals
    ]


def _standard() -> Iterator[tuple[OperatorIdentifier, OpDefinition]]:
    schemas = onnx.defs.get_all_schemas_with_history()
    for name in {x.name for x in schemas if not x.domain and x.since_version <= OPSETS[-1]}:
        if name in _NOT_STATIC or _NOT_OF_NUMBERS.search(name):
            continue
        for schema in (onnx.defs.get_schema(name, x) for x in OPSETS if onnx.defs.has(name, x)):
            attributes = {key: Attribute() for key in schema.attributes}
            definition = OpDefinition(
                _operands(schema.inputs), _operands(schema.outputs), attributes
            )
            yield OperatorIdentifier("ai.onnx", name, schema.since_version), definition


def _of_graphcore(op_type: str) -> OpDefinition:
    inputs, attributes = ["inputs"], {key: Attribute() for key in _WITH_BODIES.get(op_type, ())}
    if op_type not in _WITH_BODIES:
        parameters = inspect.signature(LOWERINGS[GRAPHCORE, op_type]).parameters.values()
        inputs = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]
        attributes = {
            each.name: Attribute(_REGEXES.get(each.annotation, ".*"))
            for each in parameters
            if each.kind is each.KEYWORD_ONLY and each.name != "node"
        }
    outputs = [f"output_{index}" for index in range(OUTPUT_COUNTS.get(op_type, 1))]
    taken, given = ([Operand(name, [*_ANY_NUMBER]) for name in side] for side in (inputs, outputs))
    return OpDefinition(taken, given, attributes)


def getSupportedOperationsDefinition(
    includeInternal: bool,
) -> dict[OperatorIdentifier, OpDefinition]:
    found = dict(_standard())
    own = [key[1] for key in LOWERINGS if key[0] == GRAPHCORE]
    for op_type in (*own, *_WITH_BODIES):
        if includeInternal or not op_type.startswith(HIDDEN):
            found[OperatorIdentifier(GRAPHCORE, op_type, 1)] = _of_graphcore(op_type)
    return {key: found[key] for key in sorted(found)}


def getSupportedOperations(includeInternal: bool) -> list[OperatorIdentifier]:
    return list(getSupportedOperationsDefinition(includeInternal))
