"""A session's compiled segments. This module needs neither `onnx` nor the compiler."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from benday.runtime.program_cache import Specialization, Specializations
from benday.runtime.random_stream import Tally

if TYPE_CHECKING:
    from benday.ir.types import Array, DType
    from benday.onnx_io.file.structure import ModelGraph, ModelNode
    from benday.onnx_io.pairs import Pair
    from benday.runtime.program import Call
    from benday.segments.host_call import HostCall
    from benday.segments.partition import BoundaryInfo, PrunedGraph


class Fetch(NamedTuple):
    """What a call of `run` asks for."""

    names: tuple[str, ...] | None
    """None for the model's outputs."""
    overridden: tuple[str, ...]
    """The initializers that are fed."""
    appended: tuple[Pair, ...] = ()
    """Inputs that are fed with room to grow, and the outputs that are written there."""
    last_position: bool = False
    """Whether the first tensor is wanted only at the last position of its second axis."""


class Route(NamedTuple):
    """A pruned graph, which is parsed only when somebody needs its nodes."""

    name: str
    """The same in every process: empty for the main graph, and else a digest of the graph."""
    pruned: Callable[[], PrunedGraph]


class Boundary(NamedTuple):
    """A `BoundaryInfo`, which is read only when somebody needs more than its key."""

    key: str
    info: Callable[[], BoundaryInfo]

    @staticmethod
    def of(info: BoundaryInfo) -> Boundary:
        return Boundary(info.key, lambda: info)


class Handover(NamedTuple):
    """What a run does at a `Cut`, whose first four fields it has, as plain data."""

    end: int
    by_python: bool
    outputs: list[tuple[str, int | None]]
    carriers: tuple[tuple[int, DType], ...]
    host_call: HostCall | None
    """The node at `end`, if it is a host op."""
    results: tuple[str, ...]
    """The outputs of that node, if Python runs it."""
    dead: list[str]
    """The values that nothing reads after that."""
    wanted: tuple[str, ...] | None
    """The graph's results, if it ends here."""
    conversions: tuple[tuple[int, Callable[[Array], Any]], ...]
    is_whole: bool
    """These two are the `Cut`'s as well."""

    def converted(self, results: list[Any]) -> list[Any]:
        for position, convert in self.conversions:
            results[position] = convert(results[position])
        return results


class Junction:
    """A cut in a session, with what is the same each time that Python runs the node there."""

    def __init__(self, handover: Handover, boundary: Boundary) -> None:
        self.handover, self.boundary = handover, boundary
        self.expansions: dict[Hashable, ModelGraph] = {}
        """The operator's definition in other operators, by the types and ranks of its operands."""
        self.body_boundaries: dict[ModelGraph, Boundary] = {}


class Segment(NamedTuple):
    """Some consecutive nodes of a pruned graph, as one program."""

    specialization: Specialization | None
    """None if the nodes leave nothing to compute."""
    cut: Junction | None = None
    """None if the program takes the feeds to exactly the fetched tensors."""
    known_before: str = ""
    """The key of the `BoundaryInfo` that it was compiled with."""

    def fit(self, values: Mapping[str, Any]) -> Selected | None:
        if self.specialization is None:
            return self, None
        call = self.specialization.fit(values)
        return None if call is None else (self, call)


Selected: TypeAlias = "tuple[Segment, Call | None]"


class SegmentCache:
    """The segments compiled for one `Fetch`, in the main graph and in its bodies."""

    def __init__(self) -> None:
        self.first: Specializations[Segment] = Specializations()
        """Those that take the feeds. For most models, each is the whole run."""
        self.later: dict[tuple[str, int], Specializations[Segment]] = {}
        """By the name of their route and the position of their first node."""
        self.main: Route | None = None
        self.fetch: Fetch | None = None
        """Both are set with the first segment."""
        self.draws = Tally()
        self.bodies: dict[ModelGraph, Route] = {}
        self.loop_chunks: dict[ModelNode, ModelGraph] = {}
