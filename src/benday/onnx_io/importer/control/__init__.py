"""Functions, If, Loop and Scan as native control flow.

What does not fit one program raises `NeedsPython`, and the host interpreter then runs it.
"""

from __future__ import annotations

from collections.abc import Sequence

from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.control.bodies import body_of
from benday.onnx_io.importer.control.branches import branches_of, lower_if
from benday.onnx_io.importer.control.calls import lower_call
from benday.onnx_io.importer.control.loops import counter_shapes, loop_chunk, lower_loop
from benday.onnx_io.importer.control.scans import lower_scan, scan_form
from benday.onnx_io.importer.importer import ControlLowerings, Operand, Scope
from benday.onnx_io.importer.registry import NeedsPython

__all__ = ["CONTROL", "body_of", "branches_of", "counter_shapes", "loop_chunk", "scan_form"]


def _sequence_map(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    raise NeedsPython("it runs once for each element of a sequence")


CONTROL = ControlLowerings(
    lower_call,
    {"If": lower_if, "Loop": lower_loop, "Scan": lower_scan, "SequenceMap": _sequence_map},
)
