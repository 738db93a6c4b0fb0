"""A model's forward and backward programs, on arrays. The weights are inputs like any other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benday.errors import ShapeError
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import INT64, Array, TensorType, is_float
from benday.onnx_io.importer.measuring import Measurement
from benday.onnx_io.importer.registry import Unmeasured
from benday.ops.control import CALL, replay
from benday.options import Options
from benday.runtime.feeds import clash
from benday.runtime.program import Call
from benday.runtime.program_cache import Specialization, Specializations, pinning_nodes
from benday.runtime.session import Session
from benday.torch.splitting import SIZES, Split, seed_name
from benday.training.forward import Forward
from benday.training.probes import after_probes, probe_for
from benday.training.sources import OnnxSource
from benday.training.weights import ties

_KEY = "benday.key"


class Trained(NamedTuple):
    """A model, and what training changes in it."""

    source: OnnxSource
    outputs: tuple[str, ...]
    weights: dict[str, TensorType]
    statistics: dict[str, TensorType]
    """Those of BatchNormalization, if they are live."""
    ties: dict[str, ties.Tie]
    stopped: Sequence[str]
    """The tensors through which no gradient flows."""
    dropout: bool


class Request(NamedTuple):
    training: bool
    wrt: tuple[str, ...]
    """The inputs and weights that need gradients."""


class Run(NamedTuple):
    """What a forward pass leaves."""

    inputs: Mapping[str, Array]
    """All that its program was given."""
    outputs: list[Array]
    statistics: dict[str, Array]
    """The new values of those that change."""
    residuals: dict[str, Array]
    backward: Backward | None


class _Stage(NamedTuple):
    """A forward program, or a probe."""

    specialization: Specialization
    draws: bool
    measurement: Measurement | None = None
    updated: Sequence[str] = ()
    backward: Backward | None = None


class Passes(Session):
    """Compiles and runs the programs. No value lasts from one call to the next."""

    def __init__(self, trained: Trained, threads: int | None, options: Options | None) -> None:
        super().__init__(threads, options, "cpu")
        self.trained, self._interface = trained, trained.source.interface

    def __deepcopy__(self, _: Any) -> Passes:
        return self

    def forward(
        self,
        request: Request,
        feeds: Mapping[str, Array],
        state: Mapping[str, Array],
        draw: Callable[[], int],
    ) -> Run:
        """`state` has the weights and the statistics.

        `draw` gives a random key, and is called only if the model needs one.
        """
        key, drawn = np.zeros((), INT64), functools.cache(draw)
        known: Mapping[str, Array] = {}

        def select(values: Mapping[str, Array], measured: tuple[str, ...]) -> tuple[Call, _Stage]:
            nonlocal known
            known = {**values, **state, _KEY: key}
            stages: dict[tuple[str, ...], Specializations[_Stage]]
            stages = self._program_cache.keep((request, frozenset(feeds)), dict)
            kept = stages.get(measured) or stages.setdefault(measured, Specializations())

            def fit(stage: _Stage) -> tuple[Call, _Stage] | None:
                call = stage.specialization.fit(known)
                return None if call is None else (call, stage)

            def add() -> tuple[Call, _Stage]:
                stage, ir = self._stage(request, values)
                kept.add(stage, pinning_nodes(ir))
                fitted = fit(stage)
                assert fitted is not None
                return fitted

            call, stage = self._program_cache.select(kept, fit, add)
            if stage.draws:
                key[...] = drawn()
            return call, stage

        call, stage = after_probes(select, feeds)
        results = iter(call.run())
        outputs = [next(results) for _ in self.trained.outputs]
        statistics = {name: next(results) for name in stage.updated}
        residuals = dict(zip(stage.backward.split.residuals, results)) if stage.backward else {}
        return Run(known, outputs, statistics, residuals, stage.backward)

    def _stage(self, request: Request, values: Mapping[str, Array]) -> tuple[_Stage, Ir]:
        source, names, weights, statistics, tied, stopped, dropout = self.trained
        how = {
            "dropout": request.training and dropout,
            "live_statistics": request.training and bool(statistics),
            "random_key": lambda main: main.input(_KEY, INT64, ()),
        }
        try:
            forward = Forward(source, values, {*weights, *statistics, *tied}, tied, stopped, how)
            main, tensors, sources = forward.lower(names)
        except Unmeasured as need:
            ir = probe_for(need, {**values, _KEY: np.zeros((), INT64)}, tied)
            return self._compiled(ir)._replace(measurement=need.measurement), ir
        except ShapeError as error:
            fed = {name: x for name, x in values.items() if name in self._interface.ports}
            raise clash(error, fed) from None
        updates = {name: x._current() for name, x in main.updates.items() if request.training}
        main.outputs, backward = [*(tensors[x] for x in names), *updates.values()], None
        main.updates.clear()
        if request.wrt and any(is_float(x.dtype) for x in main.outputs[: len(names)]):
            _inline_calls(main)
            split = Split(main, main.outputs[: len(names)], [sources[x] for x in request.wrt])
            main.outputs, backward = (
                [*main.outputs, *split.residuals.values()],
                Backward(self, split),
            )
        return self._compiled(main.ir)._replace(updated=[*updates], backward=backward), main.ir

    def _compiled(self, ir: Ir) -> _Stage:
        main = ir.main
        for tensor in main.variables.values():
            tensor.role, tensor.data = "input", None
            main.inputs.append(tensor)
        main.volatile.update(main.variables)
        main.variables.clear()
        draws = any(main[_KEY] in op.inputs for op in main.needed_ops(main.outputs))
        return _Stage(Specialization.of(self._program_cache.compile(ir), ir), draws)


def _inline_calls(main: Graph) -> None:
    """The backward graph of a function would compute its forward pass again."""
    if any(op.primitive is CALL for op in main.ops):
        first = len(main.ops)
        copies: Mapping[Tensor, Tensor] = replay(main, main, main.inputs, inline=True)
        main.ops, main.outputs = main.ops[first:], [copies[x] for x in main.outputs]


class Backward:
    """The backward programs of one forward program, by the outputs that have gradients."""

    def __init__(self, passes: Passes, split: Split) -> None:
        self._program_cache, self.split = passes._program_cache, split
        self._kept: dict[int, Specializations[Specialization]] = {}

    def run(self, saved: Mapping[str, Array], seeds: Mapping[int, Array]) -> dict[int, Array]:
        """The gradients by their positions in `wrt`, from those of outputs by theirs."""
        given = sum(1 << position for position in seeds) & self.split.differentiable
        if not given:
            return {}
        values = {**saved, **{seed_name(position): x for position, x in seeds.items()}}
        kept = self._kept.setdefault(given, Specializations())

        def add() -> Call:
            ir = self.split.backward(given, saved[SIZES])
            specialization = Specialization.of(self._program_cache.compile(ir), ir)
            kept.add(specialization, pinning_nodes(ir))
            call = specialization.fit(values)
            assert call is not None
            return call

        call = self._program_cache.select(kept, lambda each: each.fit(values), add)
        return dict(zip(self.split.reached(given), call.run(), strict=True))
