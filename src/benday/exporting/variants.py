"""Which programs a library gets. It cannot compile, so sizes are tried beforehand."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from benday.cpu.library.abi import Hidden
from benday.cpu.library.contents import Entry, Tensor, Variant
from benday.cpu.library.recording import RecordingBackend
from benday.cpu.target import CpuTarget
from benday.errors import Error, InputError, ShapeError, UnsupportedError
from benday.ir.graph import Ir
from benday.ir.types import FLOAT32, INT32, INT64, STRING, Array, DType
from benday.onnx_io.pairs import Pair
from benday.runtime.feeds import Interface
from benday.runtime.ports import Port
from benday.runtime.program import Program
from benday.runtime.program_cache import ProgramCache
from benday.runtime.session_memory import SessionMemory

Feeds: TypeAlias = dict[str, Array]
FeedsFor: TypeAlias = Callable[[tuple[int, int]], Iterable[Feeds]]

UNSERVED = (
    "the library has no program for these sizes. Sizes of the same name must be equal; if the "
    "model takes these, run the session on them before it is exported"
)
_USUAL_SIZES = ((2, 32), (1, 32), (2, 1), (1, 1))
"""Of a first axis, and of the others. A size of 1 may broadcast, and so need its own program."""
_LARGE_SIZES = ((2, 224), (1, 224), (1, 16_000), (16_000, 1))
"""For a model of images or sound that takes none of those."""
_LONG = (300, 3000, 30_000)
"""Past a slice's bound or a window's width, a model may lower differently."""
_MISFITS = (ShapeError, InputError)
_DRAWN = (Tensor(Hidden.DRAW, "", INT64), Tensor(Hidden.SEED, "", INT64))


class Recorder(ProgramCache):
    """Compiles for the library, with a copy of a session's variables."""

    def __init__(self, session: ProgramCache, target: CpuTarget) -> None:
        memory = SessionMemory(session.memory.threads)
        memory.backend = RecordingBackend(memory.threads, target)
        with session.lock, session.memory.lock:
            self.variables = {x: session.memory.read(x) for x in session.memory.names()}
        memory.declare_values(self.variables)
        super().__init__(dataclasses.replace(session.options, cache=False, poison=False), memory)
        self.seen = [x._executable.example_inputs() for x in list(session.memory.programs)]
        self.changing: Collection[str] = ()
        """Variables that other programs write. A library cannot pack them again."""
        self.dtypes: dict[str, DType] = {}
        """Of the inputs. A loss's targets may be fed in any type, but a header names one."""
        self.has_pinned = False

    def compile(self, ir: Ir, *others: Any, **settings: Any) -> Program:
        before = ir.main.volatile
        ir.main.volatile = before | (ir.main.variables.keys() & self.changing)
        try:
            return super().compile(ir, *others, **settings)
        finally:
            ir.main.volatile = before
            self.has_pinned |= bool(ir.symbols.pinned_by)


def require_plain(interface: Interface) -> None:
    for port in (*interface.inputs, *interface.outputs):
        if port.wrappers or port.keys is not None or port.dtype == STRING:
            raise UnsupportedError(
                f"{port.name!r} is a {port.info.type}, and a library takes and gives only tensors "
                "of numbers",
                hint="export the model with numbers there, or cut it with Builder.keep",
            )


def usual_feeds(
    interface: Interface,
    ports: Sequence[Port],
    sizes: tuple[int, int],
    growing: Collection[Pair] = (),
    past: int = 0,
) -> Feeds:
    """Ones, which suit tokens, masks and counts. Those that are `growing` have `past` rows."""
    axes, feeds = {pair.input: pair.axis for pair in growing if not pair.fixed}, {}
    labelled: dict[str | None, int] = {}
    for port in ports:
        if port.shape is None or port.dtype is None:
            continue
        shape = []
        for axis, declared in enumerate(port.shape):
            size = sizes[axis > 0]
            if axis == axes.get(port.name):
                size = past
            elif axis == len(port.shape) - 1 and port.name in interface.head_sizes:
                size = interface.head_sizes[port.name]
            elif axis == len(port.shape) - 1 and port.name == "attention_mask" and axes:
                size += past
            elif isinstance(declared, str):
                size = labelled.setdefault(declared, size)
            shape.append(declared if isinstance(declared, int) else size)
        feeds[port.name] = np.broadcast_to(np.ones((), port.dtype), shape)
    return feeds


class Variants:
    """The programs for one kind of call. `select` gives the one for some feeds."""

    def __init__(self, recorder: Recorder, select: Callable[[Feeds], Program]) -> None:
        self._recorder, self._select = recorder, select
        self.programs: dict[Program, Feeds] = {}
        self._failure: Error | None = None

    def add_seen(self, examples: Iterable[Feeds], ports: Sequence[Port], others: Feeds) -> None:
        """Those for the shapes that the session has compiled for. `others` fills in the rest."""
        for seen in examples:
            own = {port.name: seen[port.name] for port in ports if port.name in seen}
            if own:
                self.attempt(others | own)

    def add_usual(self, feeds_for: FeedsFor) -> None:
        # The sizes that the session has run may be the only ones that make sense for the model.
        tolerated = (Error,) if self.programs else _MISFITS
        for tier in (_USUAL_SIZES, _LARGE_SIZES):
            if sum(self.attempt(x, tolerated) for sizes in tier for x in feeds_for(sizes)):
                return

    def add_long(self, feeds_for: FeedsFor) -> None:
        """As far as the model goes. A size that a program already serves costs nothing."""
        for ladder in ([(rows, n) for n in _LONG for rows in (2, 1)], [(n, 32) for n in _LONG]):
            for sizes in ladder:
                # A program for one guessed size is of no use.
                if self._recorder.has_pinned or not self.programs:
                    return
                if not sum(self.attempt(feeds, (Error,)) for feeds in feeds_for(sizes)):
                    break

    def attempt(self, feeds: Feeds, tolerated: tuple[type[Error], ...] = _MISFITS) -> bool:
        try:
            program, dtypes = self._select(feeds), self._recorder.dtypes
            example = program._executable.example_inputs()
            if any(dtypes.setdefault(name, x.dtype) != x.dtype for name, x in example.items()):
                feeds = feeds | {n: x.astype(dtypes.get(n, x.dtype)) for n, x in example.items()}
                program = self._select(feeds)
            self.programs.setdefault(program, feeds)
        except tolerated as error:
            self._failure = self._failure or error
            return False
        return True

    def entry(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Tensor],
        positions: Mapping[str, int],
        more_outputs: Sequence[Tensor] = (),
        advice: str = UNSERVED,
    ) -> Entry:
        """`positions` has every input of the programs, whose outputs end with `more_outputs`."""
        if not self.programs:
            assert self._failure is not None
            raise InputError(
                f"the model takes none of the sizes that were tried: {self._failure.message}",
                hint="run or compile the session on inputs of your own before it is exported",
            )
        variants = [self._variant(x, positions, [*outputs, *more_outputs]) for x in self.programs]
        program, feeds = next(iter(self.programs.items()))
        example = feeds | program._executable.example_inputs()
        ports = [_known(port, positions[port.name], example.get(port.name)) for port in inputs]
        shapes = [example[x.name].shape if x.name in example else () for x in inputs]
        return Entry(ports, variants[0].outputs[: len(outputs)], variants, advice, shapes)

    def _variant(
        self, program: Program, positions: Mapping[str, int], outputs: Sequence[Tensor]
    ) -> Variant:
        executable, memory = program._executable, self._recorder.memory
        if hosted := [
            x for kernel in executable.kernels if kernel.kind == "host" for x in kernel.nodes
        ]:
            raise needs_python([(node, "", "it is a NumPy operator") for node in hosted])
        for record in executable.inputs:
            if record.holds_sizes and record.dtype not in (INT32, INT64):
                raise UnsupportedError(
                    f"the {record.dtype} values of input {record.name!r} decide sizes",
                    hint="make it a constant with Builder.fix_input",
                )
        for weight in program._weights:
            if weight.stale:
                memory.refresh(weight)
        inputs = [Tensor(positions[x.name], x.name, x.dtype) for x in executable.inputs]
        return Variant(
            executable,
            [*inputs, *_DRAWN[: 2 * executable.draws]],
            [x._replace(dtype=y.dtype) for x, y in zip(outputs, executable.outputs, strict=True)],
            [(weight.key, memory.backend.download(weight.block)) for weight in program._weights],
        )


def _known(port: Port, position: int, example: Array | None) -> Tensor:
    """What the model leaves open of its type and rank is as in the example."""
    dtype = port.dtype or (FLOAT32 if example is None else example.dtype)
    rank = 0 if example is None else example.ndim
    return Tensor(position, port.name, dtype, (None,) * rank if port.shape is None else port.shape)


def placed(interface: Interface) -> tuple[dict[str, int], list[Tensor]]:
    """The inputs' positions in a session's table of tensors, and the outputs with theirs."""
    positions = {port.name: n for n, port in enumerate(interface.inputs, len(Hidden))}
    return positions, [
        Tensor(position, port.name, port.dtype or FLOAT32, port.shape or ())
        for position, port in enumerate(interface.outputs, len(Hidden) + len(positions))
    ]


def needs_python(nodes: Sequence[tuple[str, str, str]]) -> UnsupportedError:
    """For each node: its name, its operator if that is known, and the reason."""
    nodes = list(dict.fromkeys(nodes))
    lines = (f"\n  node {name!r}{kind and f' ({kind})'}: {reason}" for name, kind, reason in nodes)
    has_if = any(kind == "If" for _, kind, _ in nodes)
    error = UnsupportedError(
        f"the model cannot be exported, because it needs Python:{''.join(lines)}",
        hint="export the part before these nodes, with Builder.keep, and do the rest yourself"
        + "; or make an If's condition a constant, with Builder.fix_input" * has_if,
    )
    error.nodes = tuple(nodes)
    return error
