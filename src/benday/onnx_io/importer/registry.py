"""The table of lowerings, and what a lowering may ask of the importer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from benday.errors import Error
from benday.ir.dimensions import Dim, pin
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import Array, is_half
from benday.ops.folding import constant_value, known_dims

if TYPE_CHECKING:
    from benday.onnx_io.importer.measuring import Measurement

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

ML = "ai.onnx.ml"
"""The domain of the classical models. Its own lowerings get their lists as arrays."""


@dataclass(frozen=True)
class Node:
    """Given to a lowering that has a keyword parameter `node`."""

    name: str
    graph: Graph
    opset: int
    outputs: tuple[bool, ...]
    """For each output that the node lists, whether it has a name."""
    dropout: bool | None = None
    """Whether Dropout drops. None, here and below, leaves it to the node's `training_mode`."""
    live_statistics: bool | None = None
    """Whether BatchNormalization uses the batch's statistics, and assigns the running ones."""
    random_key: Callable[[], Tensor] | None = None
    """An int64 scalar for `ops.random_bits`, different for each node, trip and run.

    It follows the session's seed, unless the node has an attribute `seed`.
    """
    measure: Callable[..., list[Dim]] | None = None
    """In training, `measure(function, *operands)` gives the integers that a NumPy function makes
    of the operands' values, as sizes. So other values need no other program. A node may ask once.
    """


@dataclass(frozen=True)
class Lowering:
    """One meaning of an operator, from opset `since` until the next.

    The function takes the inputs by position, None for one that is left out, and the attributes by
    keyword: numbers, `str`, lists of those, or arrays for tensors. It returns a tensor or a
    sequence of them, which may be longer than the node's list of outputs.
    """

    function: Callable[..., Any]
    since: int

    @functools.cached_property
    def takes_node(self) -> bool:
        return "node" in inspect.signature(self.function).parameters


LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}
"""By (domain, operator), oldest first. The standard domain is the empty string."""


def lowering_of(domain: str, operator: str, opset: int) -> Lowering | None:
    versions = reversed(LOWERINGS.get((domain, operator), ()))
    return next((each for each in versions if each.since <= opset), None)


_ROUNDING = ("Cast", "CastLike", "QuantizeLinear")
"""Operators whose specification says where they round to half precision."""


def without_rounding(function: Callable[..., Result]) -> Callable[..., Result]:
    """An operator on half precision casts to it only to give its results their declared types."""

    @functools.wraps(function)
    def lowering(*operands: Any, **attributes: Any) -> Result:
        halves = [x for x in operands if isinstance(x, Tensor) and is_half(x.dtype)]
        if not halves:
            return function(*operands, **attributes)
        ir = halves[0].graph.ir
        before, ir.casts_round = ir.casts_round, False
        try:
            return function(*operands, **attributes)
        finally:
            ir.casts_round = before

    return lowering


def lowers(*operators: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for operator in operators:
            versions = LOWERINGS.setdefault((domain, operator), [])
            assert all(each.since != since for each in versions), f"{operator} is lowered twice"
            applied = function if operator in _ROUNDING else without_rounding(function)
            versions.append(Lowering(applied, since))
            versions.sort(key=lambda lowering: lowering.since)
        return function

    return register


@dataclass(frozen=True)
class HostOp:
    """An operator that NumPy computes between two segments, unless a lowering can do it.

    The function is called as a lowering is, but with arrays, lists for sequences and None for an
    absent optional. It returns one such value, or a tuple of them.
    """

    function: Callable[..., Any]
    shape: tuple[int | None, ...] = ()
    """Of the first result: any number for a size that never changes, and None for the others."""


HOST_OPS: dict[tuple[str, str], HostOp] = {}


def runs_on_host(
    operator: str, shape: tuple[int | None, ...] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        HOST_OPS["", operator] = HostOp(function, shape)
        return function

    return register


class OnHost(Protocol):
    def __call__(self, function: Callable[..., Any], *operands: Tensor | None) -> list[Tensor]:
        """The results of a NumPy function that pickles, with open sizes and no gradient."""


PROBED: dict[tuple[str, str], Callable[..., Any]] = {}
"""How training states a host op. Each is a lowering that takes an `OnHost` first, to call once."""


def probed(operator: str, *, domain: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        PROBED[domain, operator] = function
        return function

    return register


class TextOp(NamedTuple):
    """What Python does for an operator that is given strings or a map."""

    function: Callable[..., Any]
    prepares: bool
    """Whether it takes only the attributes, and gives a function of the inputs that pickles."""

    def bound(self, attributes: dict[str, Any]) -> Callable[..., Any]:
        if not self.prepares:
            return functools.partial(self.function, **attributes)
        prepared: Callable[..., Any] = self.function(**attributes)
        return prepared


TEXT_OPS: dict[tuple[str, str], TextOp] = {}


def runs_on_text(
    operator: str, *, domain: str = "", prepares: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TEXT_OPS[domain, operator] = TextOp(function, prepares)
        return function

    return register


class Deferred(NamedTuple):
    """Strings or maps that Python makes of a tensor once the segment has run.

    A lowering may return one. It cuts the graph only where a node other than Identity reads it.
    """

    tensor: Tensor
    convert: Callable[[Array], Any]
    """It pickles, and its result shares no memory with anything."""


class NeedsPython(Exception):
    """A node cannot be part of a native program. `cause` is what a single graph would report.

    `mend` says how the model could be written to be one graph.
    """

    def __init__(self, reason: str, cause: Error | None = None, mend: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.cause, self.mend = reason, cause, mend
        self.culprit: str | None = None
        """The innermost node that was being lowered."""


class NeedsText(NeedsPython):
    """A node takes or makes strings or maps."""

    def __init__(self) -> None:
        super().__init__(
            "it works on strings or maps, which only Python holds",
            mend="convert text to numbers outside the model",
        )


class NeedsValue(Exception):
    """A lowering needs a tensor's value, which only running the graph so far can give.

    The importer cuts the graph before the node and lowers it again with the value known: as
    symbols, or with `exact` as a constant.
    """

    def __init__(self, tensor: Tensor, exact: bool) -> None:
        super().__init__(tensor.name)
        self.tensor, self.exact = tensor, exact


class Unmeasured(Exception):
    """Loading has ended with a probe: `ir`, whose outputs `tensors` go to the `measurement`."""

    def __init__(self, measurement: Measurement, ir: Ir, tensors: Sequence[Tensor]) -> None:
        super().__init__(measurement.name)
        self.measurement, self.ir, self.tensors = measurement, ir, tensors


def sizes(tensor: Tensor) -> list[Dim]:
    """The elements of an input that gives sizes or positions, which may stay symbolic."""
    dims = known_dims(tensor)
    if dims is None:
        if tensor.role == "constant":
            return [int(number) for number in fixed(tensor).flat]
        raise NeedsValue(tensor, exact=False)
    return list(dims.flat)


def fixed(tensor: Tensor) -> Array:
    """The value of an input that decides the graph's structure, such as axes or scales."""
    if tensor.dims is not None:
        pinned = [pin(dim) for dim in tensor.dims.flat]
        return np.array(pinned).astype(tensor.dtype).reshape(tensor.dims.shape)
    value = constant_value(tensor)
    if value is None:
        raise NeedsValue(tensor, exact=True)
    return value
