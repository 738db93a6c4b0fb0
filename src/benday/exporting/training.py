"""What a `TrainingSession` puts in a library: its run, its steps, and their scalars."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import benday
from benday import ops
from benday.cpu.library.abi import Hidden, Purpose
from benday.cpu.library.contents import Contents, Entry, Tensor
from benday.cpu.target import CpuTarget
from benday.errors import InputError, UnsupportedError
from benday.exporting.variants import (
    Feeds,
    Recorder,
    Variants,
    needs_python,
    placed,
    require_plain,
    usual_feeds,
)
from benday.ir.graph import Ir
from benday.ir.types import FLOAT64, Array
from benday.runtime.feeds import require_fed
from benday.runtime.program import Program
from benday.training import decoders, graphs, resuming, state
from benday.training.programs import Programs
from benday.training.session import TrainingSession
from benday.training.sources import OnnxSource
from benday.training.step_builder import Request, Task
from benday.training.stepping import nth
from benday.training.updates import OwnNumbers

_RATE, _MOST_GUESSES = "rate", 256
_HIDDEN = {
    graphs.NUMBERS: Hidden.NUMBERS,
    graphs.SCALE: Hidden.SCALE,
    graphs.EVALUATIONS: Hidden.EVALUATION,
    _RATE: Hidden.RATE,
}


def training_contents(session: TrainingSession, target: CpuTarget) -> Contents:
    with session._program_cache.lock:
        step, builder = session._request((), last=True), session._builder
        _require_exportable(session)
        recorder = Recorder(session._program_cache, target)
        recorder.changing = recorder.variables
        hidden = session._numbers_for_step()
    programs = Programs(builder, recorder, session._programs.memory_limit)
    entry = functools.partial(_entry, session, programs, recorder)
    names = tuple(port.name for port in session._interface.outputs)
    entries = {
        Purpose.STEP: entry(step, hidden),
        Purpose.RUN: entry(Request(Task.RUN, names), nth(1)),
    }
    if builder.accumulate > 1:
        entries[Purpose.ACCUMULATE] = entry(step._replace(task=Task.ACCUMULATE), hidden)
    entries[Purpose.NUMBERS] = _numbers_entry(session, recorder)
    # The step's programs have declared what they need besides, such as pending gradients.
    variables = {name: recorder.memory.read(name) for name in recorder.memory.names()}
    return Contents(
        entries,
        variables,
        seed=0,
        scale=float(builder.loss_scale or 1),
        accumulate=builder.accumulate,
        phase=state.PHASE,
        facts=resuming.exported_facts(builder),
    )


def _require_exportable(session: TrainingSession) -> None:
    builder, optimizer = session._builder, session.optimizer
    assert optimizer is not None
    require_plain(session._interface)
    for is_refused, setting, mend in (
        (session._parallel is not None, "replicas", "load its checkpoint into a session without"),
        (builder.loss_scale == "dynamic", "a dynamic loss_scale", "give a number, or None"),
        (builder.accumulate_by == "targets", 'accumulate_by="targets"', 'give "batches"'),
        (
            any(callable(group.get("lr")) for group in (optimizer.groups or {}).values()),
            "a schedule for a group",
            "give the group an lr_scale, which multiplies the rate that the step is given",
        ),
    ):
        if is_refused:
            raise UnsupportedError(f"a session with {setting} cannot be exported", mend)


def _entry(
    session: TrainingSession,
    programs: Programs,
    recorder: Recorder,
    request: Request,
    hidden: Feeds,
) -> Entry:
    interface, own = session._interface, session._builder.source.interface
    is_run = request.task is Task.RUN
    inputs = own.inputs if is_run else interface.inputs

    def feeds_for(sizes: tuple[int, int]) -> Iterator[Feeds]:
        feeds = usual_feeds(own, inputs, sizes)
        tokens = {name: feeds[name] for name in decoders.TOKENS if name in feeds}
        yield feeds | decoders.left_out(own, tokens)

    def select(feeds: Feeds) -> Program:
        require_fed([port.name for port in own.inputs], feeds)
        if program := _serving(variants.programs, feeds | hidden):
            return program
        call, note = programs._select(request, feeds | hidden, ())
        if note.measurement is not None:
            raise needs_python(
                [(note.measurement.node, "", "its shapes depend on computed values")]
            )
        return call.program

    variants, (positions, outputs) = Variants(recorder, select), placed(interface)
    variants.add_seen(recorder.seen, inputs, next(feeds_for((1, 1))))
    variants.add_usual(feeds_for)
    # Unless it is known which sizes the programs serve, each long one would be compiled.
    is_known = _serving(variants.programs, next(feeds_for((4, 16))) | hidden)
    if is_known and programs.memory_limit is None:
        variants.add_long(feeds_for)
    if is_run:
        return variants.entry(inputs, outputs, _HIDDEN | positions)
    entry = variants.entry(inputs, [], _HIDDEN | positions, [Tensor(Hidden.LOSS, "", FLOAT64)])
    return entry._replace(paddings=_paddings(session, positions))


def _serving(programs: Iterable[Program], feeds: Feeds) -> Program | None:
    """The first that takes the feeds, with some shapes for the targets that those leave out.

    Each size of a target is guessed to be fixed, or to follow an axis that had the same example.
    """
    for program in programs:
        example = program._executable.example_inputs()
        fed = {name: feeds[name] for name in example if name in feeds}
        if any((x.dtype, x.ndim) != (example[n].dtype, example[n].ndim) for n, x in fed.items()):
            continue
        changes = {pair for n, x in fed.items() for pair in zip(example[n].shape, x.shape)}
        choices = (
            [fed[name]] if name in fed else _resized(x, changes) for name, x in example.items()
        )
        for arrays in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            if program._executable.values_for(arrays) is not None:
                return program
    return None


def _resized(example: Array, changes: Collection[tuple[int, int]]) -> list[Array]:
    sizes = ({size, *(new for old, new in changes if old == size)} for size in example.shape)
    return [np.broadcast_to(np.ones((), example.dtype), x) for x in itertools.product(*sizes)]


def _paddings(session: TrainingSession, positions: Mapping[str, int]) -> list[dict[str, Any]]:
    """What `decoders.require_right_padding` checks before a step."""
    source, mask = session._builder.source, session._interface.ports.get(decoders.MASK)
    tokens = decoders.tokens_among(positions)
    if not (isinstance(source, OnnxSource) and tokens and mask and mask.dtype is not None):
        return []
    return [
        {
            "mask": positions[mask.name],
            "tokens": positions[tokens],
            "itemsize": mask.dtype.itemsize,
            "message": f"{decoders.misread_padding(node)}; pad rows at their ends",
        }
        for node in itertools.islice(decoders.counting_nodes(source.model.graph), 1)
    ]


def _numbers_entry(session: TrainingSession, recorder: Recorder) -> Entry:
    """A program for what Python computes before each step: the same formulas, on tensors."""
    ir, builder, optimizer = Ir(), session._builder, session.optimizer
    assert optimizer is not None
    main = ir.main
    updates, phase, pending = (
        ops.cast(main.variable(name, recorder.variables[name]), FLOAT64)
        for name in (state.STATEFUL_UPDATES, state.PHASE, state.PENDING_WEIGHT)
    )
    total: Any = 1 + ops.where(phase > 0, pending, 0)
    own = OwnNumbers(1, total, 1 / total, builder.clip_norm or 0)
    rate = main.input(_RATE, FLOAT64, ())
    rates = [rate, *(group.get("lr", rate) for group in (optimizer.groups or {}).values())]
    try:
        numbers = [*own, *optimizer._scalars_at(rates, updates)]
    except (TypeError, InputError) as error:
        raise UnsupportedError(
            f"the scalars of {type(optimizer).__name__} cannot be exported: {error}",
            hint="write its `_numbers` with arithmetic operators alone",
        ) from error
    scalars = [
        x if isinstance(x, benday.Tensor) else main.constant(float(x), FLOAT64) for x in numbers
    ]
    main.outputs = [ops.concat([ops.reshape(x, [1]) for x in scalars], 0)]
    # No rewrite may change a bit.
    recorder.options = dataclasses.replace(recorder.options, rewrites=())
    variants = Variants(recorder, lambda _: recorder.compile(ir))
    variants.attempt({})
    return variants.entry([], [], _HIDDEN, [Tensor(Hidden.NUMBERS, "", FLOAT64)])
