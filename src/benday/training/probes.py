"""Probes: the programs that run ahead of one whose shapes depend on data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from benday.ir.graph import Ir
from benday.ir.types import Array
from benday.onnx_io.importer.measuring import Measurement
from benday.onnx_io.importer.registry import Unmeasured
from benday.runtime.program import Call
from benday.training.weights import ties


class _Note(Protocol):
    @property
    def measurement(self) -> Measurement | None:
        """For a probe, what Python makes of its outputs."""


Note = TypeVar("Note", bound=_Note)


def after_probes(
    select: Callable[[Mapping[str, Array], tuple[str, ...]], tuple[Call, Note]],
    values: Mapping[str, Array],
) -> tuple[Call, Note]:
    """Run probes until `select(values, names of what was measured)` gives a call that is none."""
    measured: dict[str, Array] = {}
    while True:
        known = {**values, **measured}
        call, note = select(known, tuple(measured))
        if note.measurement is None:
            return call, note
        measured |= note.measurement.take(call.run(), known)


def probe_for(need: Unmeasured, values: Mapping[str, Array], tied: Mapping[str, ties.Tie]) -> Ir:
    """It reads the weights as the step does, and writes nothing."""
    main = need.ir.main
    main.inputs = [tensor for tensor in main.inputs if tensor.name in values]
    ties.apply(main, tied)
    main.updates.clear()
    return need.ir
