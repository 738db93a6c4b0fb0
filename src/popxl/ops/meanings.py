"""The ONNX and Graphcore operators that ops borrow their meanings from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import benday
from popart.lowerings import LOWERINGS
from popart.models import GRAPHCORE
from popxl.op import Native, several


@dataclass(frozen=True)
class _Node:
    """What a lowering may ask about its node."""

    name: str
    graph: benday.Graph
    opset: int = 11
    outputs: tuple[bool, ...] = (True,)
    dropout: bool = True
    random_key: Callable[[], Native] | None = None
    measure: None = None


def node(x: Native, **settings: Any) -> Any:
    """For ops in the graph of `x`."""
    return _Node(x.name, x.graph, **settings)


def onnx(operator: str, x: Native, *others: Native | None, **attributes: Any) -> Native:
    """The first result of an operator of opset 11."""
    return benday.lower(operator, [x, *others], attributes, node(x))[0]


def as_in_popart(operator: str, x: Native, *others: Native | None, **attributes: Any) -> Native:
    """The same, for a standard operator that PopART reads in its own way."""
    return several(LOWERINGS["", operator](x, *others, **attributes, node=node(x)))[0]


def graphcore(operator: str, *inputs: Native | None, **attributes: Any) -> Native:
    return several(LOWERINGS[GRAPHCORE, operator](*inputs, **attributes))[0]
