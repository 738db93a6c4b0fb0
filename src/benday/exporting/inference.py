"""What an `InferenceSession` puts in a library: its run, and its run with a state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benday.cpu.library import abi
from benday.cpu.library.abi import Hidden, Purpose
from benday.cpu.library.contents import Contents, Entry, Tensor
from benday.cpu.target import CpuTarget
from benday.errors import Error, InputError, UnsupportedError
from benday.exporting.variants import (
    Feeds,
    Recorder,
    Variants,
    needs_python,
    placed,
    require_plain,
    usual_feeds,
)
from benday.inference import InferenceSession
from benday.ir.types import INT64
from benday.onnx_io.pairs import LENGTH, CannotAppend, Pair
from benday.runtime.feeds import Interface, require_fed
from benday.runtime.pairing import chosen_pairs, first_shape
from benday.runtime.ports import Port
from benday.runtime.program import Program
from benday.runtime.random_stream import seed_bits
from benday.segments.models import OnnxModel
from benday.segments.runner import Runner
from benday.segments.segment_cache import Fetch, Handover, SegmentCache

_CAPACITY = 4096
"""Of the state that programs are compiled for. They serve any."""
_PASTS = (7, 128, 512, 2048, 4096, 32_768)
"""The first that the model takes stands for a filled cache. A sliding one must hold its window."""
_UNSERVED = (
    "the library has no program for these sizes. A state keeps its first batch size, its rows and "
    "the new ones must fit its capacity, and a mask must cover both"
)
_MARK = 30_000_001
"""A size that no model declares."""


def inference_contents(
    session: InferenceSession, target: CpuTarget, given_pairs: Mapping[str, str] | None
) -> Contents:
    interface, random = session._interface, session._program_cache.memory.random
    require_plain(interface)
    recorder = Recorder(session._program_cache, target)
    runner = Runner(session._model, recorder)
    try:
        pairs = chosen_pairs(interface, given_pairs)
    except InputError:
        if given_pairs is not None:
            raise
        pairs = ()
    seed = None if random.seed is None else int(seed_bits(random.seed))
    entries = {Purpose.RUN: _plain_entry(runner, recorder, pairs)}
    contents = Contents(entries, recorder.variables, seed=seed, draw=random._position)
    if pairs:
        try:
            contents.pairs = [_described(interface, pair, pairs) for pair in pairs]
            entries[Purpose.RUN_STATE] = _state_entry(runner, recorder, pairs)
        except Error as error:
            if given_pairs is not None:
                raise
            contents.pairs, contents.no_state = (), error.message
    return contents


def _plain_entry(runner: Runner, recorder: Recorder, pairs: Sequence[Pair]) -> Entry:
    interface, growing = runner.interface, [pair for pair in pairs if pair.axis is not None]

    usual = functools.partial(usual_feeds, interface, interface.inputs, growing=growing)

    def select(feeds: Feeds) -> Program:
        require_fed([port.name for port in interface.inputs], feeds)
        return _whole_program(runner, Fetch(None, ()), interface.stand_ins(_shapes(feeds)) | feeds)

    variants, (positions, outputs) = Variants(recorder, select), placed(interface)
    variants.add_seen(
        [x for x in recorder.seen if LENGTH not in x], interface.inputs, usual((1, 1))
    )
    taken = (x for x in _PASTS if variants.attempt(usual((2, 32), past=x), (Error,)))
    _add_guesses(variants, usual, next(taken, _PASTS[0]) if growing else 0)
    return variants.entry(interface.inputs, outputs, positions)


def _add_guesses(variants: Variants, usual: Callable[..., Feeds], filled: int) -> None:
    """`filled` is the rows of a past, or 0 for a model without one."""

    def feeds_for(sizes: tuple[int, int]) -> Iterator[Feeds]:
        for past in dict.fromkeys((filled, 0)):
            yield usual(sizes, past=past)

    variants.add_usual(feeds_for)
    variants.add_long(feeds_for)
    if filled:
        variants.add_long(lambda sizes: [usual((sizes[0], 1), past=max(filled, sizes[1]))])


def _shapes(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feeds.items()}


def _unpaired(interface: Interface, pairs: Sequence[Pair]) -> list[Port]:
    return [port for port in interface.inputs if all(port.name != x.input for x in pairs)]


def _state_entry(runner: Runner, recorder: Recorder, pairs: Sequence[Pair]) -> Entry:
    interface, (positions, outputs) = runner.interface, placed(runner.interface)
    inputs, by_name = _unpaired(interface, pairs), {tensor.name: tensor for tensor in outputs}
    growing = tuple(pair for pair in pairs if pair.axis is not None)
    returned = [x for x in outputs if all(x.name != pair.output for pair in pairs)]
    carried = [by_name[pair.output] for pair in pairs if pair.axis is None]
    fetch = Fetch(tuple(x.name for x in (*returned, *carried)), (), growing)

    def select(feeds: Feeds) -> Program:
        values, fed = dict(feeds), _shapes(feeds)
        capacity = max(_CAPACITY, 2 * int(feeds.get(LENGTH, 0)))
        fed.pop(LENGTH, None)
        for pair in pairs:
            shape = fed.get(pair.input) or _with_room(interface, pair, capacity, fed)
            values[pair.input] = np.broadcast_to(
                np.zeros((), interface.port(pair.input).dtype), shape
            )
        try:
            return _whole_program(runner, fetch, values)
        except CannotAppend:
            raise UnsupportedError(
                "no program can append to the model's caches in place",
                hint="leave out pairs, and feed the outputs back in your program",
            ) from None

    def usual(sizes: tuple[int, int], past: int = 0) -> Feeds:
        feeds = usual_feeds(interface, inputs, sizes, growing, past)
        return feeds | {LENGTH: np.array(past + 1)} if growing else feeds

    variants = Variants(recorder, select)
    seen = [x for x in recorder.seen if (LENGTH in x) == bool(growing)]
    variants.add_seen(seen, [*interface.inputs, Port(LENGTH, INT64, ())], usual((1, 1)))
    _add_guesses(variants, usual, _PASTS[0] if growing else 0)
    more = [*carried, *[Tensor(Hidden.NEW_LENGTH, "", INT64)] * bool(growing)]
    return variants.entry(inputs, returned, positions | {LENGTH: Hidden.LENGTH}, more, _UNSERVED)


def _with_room(
    interface: Interface, pair: Pair, capacity: int, fed: Mapping[str, Sequence[int]]
) -> list[int]:
    shape = first_shape(interface, pair, capacity, fed)
    if pair.axis is not None and not pair.fixed:
        shape[pair.axis] = capacity
    return shape


def _described(interface: Interface, pair: Pair, pairs: Sequence[Pair]) -> dict[str, Any]:
    """Each open size of the feeds is given a value of its own, which shows where it ends up."""
    positions, outputs = placed(interface)
    origins, feeds = {_MARK: (abi.CAPACITY, 0)}, {}
    for port in _unpaired(interface, pairs):
        shape = []
        for axis, size in enumerate(port.shape or ()):
            shape.append(size if isinstance(size, int) else _MARK + len(origins))
            origins[_MARK + len(origins)] = positions[port.name], axis
        feeds[port.name] = shape
    found = (origins.get(x, (abi.CONSTANT, x)) for x in _with_room(interface, pair, _MARK, feeds))
    dtype = interface.port(pair.input).dtype
    assert dtype is not None
    return {
        "input": positions[pair.input],
        "output": next(x.position for x in outputs if x.name == pair.output),
        "itemsize": dtype.itemsize,
        "axis": abi.OPEN if pair.axis is None else pair.axis,
        "fixed": pair.fixed,
        "name": pair.input,
        "shape": [{"tensor": tensor, "number": number} for tensor, number in found],
    }


def _whole_program(runner: Runner, fetch: Fetch, values: Feeds) -> Program:
    segments, segment, call = runner.first_segment(fetch, values)
    assert segment.specialization is not None
    if segment.cut is not None:
        assert isinstance(runner.model, OnnxModel)
        raise needs_python(_culprits(runner.model, segments, segment.cut.handover))
    if exact := [name for name, _ in segment.specialization.guards.exact]:
        raise UnsupportedError(
            f"the model cannot be exported, because each new value of the inputs {exact} needs "
            "a new program",
            hint="make them constants with Builder.fix_input",
        )
    return call.program


def _culprits(
    model: OnnxModel, segments: SegmentCache, cut: Handover
) -> list[tuple[str, str, str]]:
    assert segments.main is not None
    nodes, operators = segments.main.pruned().nodes, model._operators()
    reasons = {x: "NumPy computes it" for x in nodes if operators.host_op(x) is not None}
    if cut.end < len(nodes):
        why = "Python runs it" if cut.by_python else "its shapes depend on computed values"
        reasons = {nodes[cut.end]: why} | reasons
    found = reasons or {nodes[-1]: "Python converts its result"}
    return [(node.name, node.operator, reason) for node, reason in found.items()]
