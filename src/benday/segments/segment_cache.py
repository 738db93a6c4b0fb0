"""A session's compiled segments. This module needs neither `onnx` nor the compiler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from benday.runtime.program_cache import Specialization, Specializations

if TYPE_CHECKING:
    from benday.onnx_io.file.structure import ModelGraph, ModelNode
    from benday.onnx_io.pairs import Pair
    from benday.runtime.disk_cache import CachedProgram
    from benday.runtime.program import Call
    from benday.segments.partition import BoundaryInfo, Cut, PrunedGraph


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


class Segment(NamedTuple):
    """Some consecutive nodes of a pruned graph, as one program."""

    specialization: Specialization | None
    """None if the nodes leave nothing to compute."""
    cut: Cut | None = None
    """None if the program takes the feeds to exactly the fetched tensors."""
    known_before: str = ""
    """The key of the `BoundaryInfo` that it was compiled with."""

    def fit(self, values: Mapping[str, Any]) -> tuple[Segment, Call | None] | None:
        if self.specialization is None:
            return self, None
        call = self.specialization.fit(values)
        return None if call is None else (self, call)


class SegmentCache:
    """The segments compiled for one `Fetch`, in the main graph and in its bodies."""

    def __init__(self) -> None:
        self.first: Specializations[Segment] = Specializations()
        """Those that take the feeds. For most models, each is the whole run."""
        self.later: dict[tuple[PrunedGraph, int], Specializations[Segment]] = {}
        """By the position of their first node."""
        self.start: tuple[PrunedGraph, BoundaryInfo] | None = None
        """The nodes that are needed, and what the feeds are like, once the model is parsed."""
        self.on_disk: list[CachedProgram] | None = None
        """What the disk cache held when it was first asked."""
        self.bodies: dict[ModelGraph, PrunedGraph] = {}
        self.loop_chunks: dict[ModelNode, ModelGraph] = {}
