"""Benday's own lowerings, for those of users to build on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import benday.onnx_io.lowerings  # noqa: F401  Fills the table.
from benday.errors import UnsupportedError
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import Deferred, Node, lowering_of


def lower(
    operator: str,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    node: Node,
    opset: int | None = None,
) -> list[Tensor]:
    """The outputs of a standard operator, inside a lowering that was given `node`.

    The operator has the meaning of `opset`, by default the node's own.
    """
    opset = node.opset if opset is None else opset
    if (lowering := lowering_of("", operator, opset)) is None:
        raise UnsupportedError(f"Benday has no lowering of {operator!r} for opset {opset}")
    extra = {"node": dataclasses.replace(node, opset=opset)} if lowering.takes_node else {}
    results = lowering.function(*inputs, **attributes, **extra)
    if isinstance(results, Deferred):
        raise UnsupportedError(f"{operator} makes strings here, which no tensor can hold")
    return [results] if isinstance(results, Tensor) else list(results)
