"""What a session runs: one `benday.Ir`, which takes one micro-batch on every replica."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import benday
from benday import Tensor
from popart import ids
from popart.dataflow import DataFlow, Factors
from popart.errors import popart_exception
from popart.lowerings.table import sizes
from popart.stepio import Stream, Streams
from popart.variables import Layout

SEED = ids.HIDDEN + "seed"


class Program:
    """An `Ir` as it stands: each output is an anchor, and each variable a weight."""

    def __init__(self, ir: benday.Ir, dataFlow: DataFlow, factors: Factors, layout: Layout) -> None:
        self.ir, self.dataFlow, self.factors = ir, dataFlow, factors
        self.layout, self.replicas = layout, layout.replicas
        self.name = "maingraph"
        self.options = benday.Options()
        self.feeds = {tensor.name: [tensor.name] for tensor in ir.main.inputs}
        """By id, the inputs of the `Ir`: one for each replica, or one for all."""
        self.fetches = {tensor.name: [index] for index, tensor in enumerate(ir.main.outputs)}
        """By anchor, each replica's position among the outputs."""
        self.variables = {name: layout.variable(name, [name]) for name in ir.main.variables}
        self.initializers: dict[str, Stream] = {}
        """What each would be if it were streamed."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        self.described: dict[str, tuple[str, dict[str, Any]]] = {}
        self.recomputed: set[str] = set()
        self.seeded = False
        """Whether anything draws from the variable `SEED`."""

    def tensor(self, name: str) -> Tensor:
        """The tensor with that id, on the first replica."""
        for candidate in (name, self.layout.copies(name)[0]):
            if candidate in self.ir.main:
                return self.ir.main[candidate]
        raise popart_exception(f"the session has no tensor {name!r}")

    def streams(self) -> Streams:
        inputs = self._input_streams()
        unused = self.feeds.keys() - inputs.keys()
        return Streams(inputs, self._anchor_streams(), unused, self.initializers)

    def _input_streams(self) -> dict[str, Stream]:
        """The inputs that something reads."""
        main = self.ir.main
        live = needed(main, main.updates.values())
        read = {tensor.name for tensor in main.inputs if tensor in live}
        return {
            name: self._stream(name, main[copies[0]], self.factors.micro_batches * len(copies))
            for name, copies in self.feeds.items()
            if not read.isdisjoint(copies)
        }

    def _anchor_streams(self) -> dict[str, Stream]:
        factors, outputs = self.factors, self.ir.main.outputs
        return {
            name: self._stream(
                name,
                outputs[positions[0]],
                factors.micro_batches // factors.period(self.dataFlow.art(name)) * len(positions),
            )
            for name, positions in self.fetches.items()
        }

    def _stream(self, name: str, tensor: Tensor, transfers: int) -> Stream:
        return Stream(name, tensor.dtype, tuple(sizes(tensor)), transfers)


def needed(main: benday.Graph, stored: Iterable[Tensor]) -> set[Tensor]:
    """What the outputs, and the values that variables take, are computed from."""
    wanted = {*main.outputs, *stored}
    return wanted.union(*(op.inputs for op in main.needed_ops(wanted)))
