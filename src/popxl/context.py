"""What the enclosing `with` blocks say about new ops."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir


@dataclass(eq=False)
class Block:
    """One `in_sequence` block. If it is `ordered`, its ops and inner blocks follow each other."""

    ordered: bool


class _Context(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.blocks: tuple[Block, ...] = ()
        self.scopes: tuple[tuple[Graph | None, str], ...] = ()
        """Each name scope, with the graph that it was opened in."""
        self.ipu = 0
        self.tile_set = "compute"


current = _Context()


@contextlib.contextmanager
def changed(**settings: Any) -> Iterator[None]:
    before = {name: getattr(current, name) for name in settings}
    vars(current).update(settings)
    try:
        yield
    finally:
        vars(current).update(before)


def get_current_graph() -> Graph:
    if not current.graphs:
        raise RuntimeError("there is no current graph; do this inside `with ir.main_graph:`")
    return current.graphs[-1]


def get_ir() -> Ir:
    return get_current_graph().ir


def get_main_graph() -> Graph:
    return get_ir().main_graph


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


def in_sequence(mode: bool | Literal["pass"] = True) -> contextlib._GeneratorContextManager[None]:
    """Declare that ops run in the order of their creation, or with False that they need not."""
    if mode not in (True, False, "pass"):
        raise TypeError(f'in_sequence takes True, False or "pass", not {mode!r}')
    return _inside(() if mode == "pass" else (bool(mode),))


@contextlib.contextmanager
def _inside(modes: tuple[bool, ...]) -> Iterator[None]:
    with changed(blocks=(*current.blocks, *map(Block, modes))):
        yield


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefix the names of the current graph's new tensors with `name/`."""
    graph = current.graphs[-1] if current.graphs else None
    with changed(scopes=(*current.scopes, (graph, name))):
        yield


def scoped(name: str, graph: Graph) -> str:
    return "/".join([*(scope for own, scope in current.scopes if own in (None, graph)), name])


def ipu(ipu: int) -> contextlib._GeneratorContextManager[None]:
    return changed(ipu=ipu)


def io_tiles() -> contextlib._GeneratorContextManager[None]:
    return changed(tile_set="io")
