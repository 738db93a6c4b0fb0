"""What `Profile.explain` gives. A number refers to a position in one of the explanation's lists."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from benday.runtime.inspection import BufferInfo, KernelInfo, MemoryInfo

NodeFate: TypeAlias = Literal[
    "host",
    "computed",
    "view",
    "shape",
    "folded",
    "merged",
    "removed",
    "probed",
    "skipped",
    "unused",
]
TensorFate: TypeAlias = Literal[
    "stored",
    "view",
    "fused",
    "host",
    "input",
    "variable",
    "constant",
    "shape",
    "removed",
    "probed",
    "skipped",
    "unused",
]
"""Where a function's calls or a run's segments differ, the earliest of these fates is given."""


@dataclass
class NodeInfo:
    name: str
    operator: str
    graph: str
    """Empty for the main graph."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    fate: NodeFate = "unused"
    kernels: tuple[int, ...] = ()
    """Those that hold its ops, or those of its bodies."""
    rewrites: tuple[str, ...] = ()
    """Those that changed or removed its ops. The importer's own are called "import"."""
    heir: int | None = None
    """The node that it was merged with, or into which a rewrite has absorbed it."""


@dataclass
class TensorInfo:
    name: str
    graph: str
    fate: TensorFate = "unused"
    type: str = ""
    """As in "float32[1, 128]". Empty if the compiler has not seen the tensor."""
    bytes: int = 0
    place: str = ""
    """Where it lies, if anywhere: "arena", "input", "output", "variable" or "weight"."""
    buffer: int | None = None
    """Its part of the arena."""
    writers: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()
    """Kernels, also those that read it through a view, or folded into another constant."""
    packed: bool = False
    """Whether a kernel reads it as part of a weight that was rearranged beforehand."""
    same_as: int | None = None
    """The tensor that has the same value and stands for both."""
    view_of: int | None = None
    overwrites: int | None = None
    """The tensor whose storage it takes over in place."""
    gradient_buffer: int | None = None
    """For a trained weight: the part of the arena where its gradient is stored."""


@dataclass
class KernelWork:
    """The figures are summed over the run."""

    kernel: KernelInfo
    launches: int
    seconds: float
    flops: int
    bytes: int
    phases: tuple[str, ...] = ()
    """In a training step: some of "forward", "backward" and "update", the main one first."""


@dataclass
class Explanation:
    """Segments follow each other in one arena, and one that ran many times appears once."""

    memory: MemoryInfo
    segments: int = 0
    kernels: list[KernelWork] = field(default_factory=list)
    buffers: list[BufferInfo] = field(default_factory=list)
    nodes: list[NodeInfo] = field(default_factory=list)
    tensors: list[TensorInfo] = field(default_factory=list)
