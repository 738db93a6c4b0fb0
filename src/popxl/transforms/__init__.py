"""Functions from graphs to graphs, and the IPU's hints on transfers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from popxl.context import io_tiles
from popxl.graph import Graph
from popxl.transforms.autodiff import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
    autodiff,
)

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "autodiff",
    "decompose_sum",
    "io_tile_exchange",
    "merge_exchange",
]


def decompose_sum(graph: Graph) -> Graph:
    """Benday already adds each term of a sum as soon as it has it."""
    return graph


@contextlib.contextmanager
def merge_exchange() -> Iterator[None]:
    yield


@contextlib.contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    with io_tiles():
        yield
