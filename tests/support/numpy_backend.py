"""A second back end: it runs plans on the primitives' NumPy meanings, through `device.py` alone.

Like a GPU's, its memory cannot be read in place: `download` and `mapped` give copies.
"""

import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benday.device import Generated, Patch
from benday.errors import InputError
from benday.ir.dimensions import map_dimensions
from benday.ir.primitive import PRIMITIVES
from benday.memory import plan as steps
from benday.memory.placement import KernelSummary
from benday.ops.folding import evaluate, may_fail
from benday.passes.fuse import fuse
from benday.passes.layout import LayoutChooser
from benday.passes.layout_requests import LayoutRequests

GARBAGE = 0xFF


def choose_layouts(state):
    state.layouts = LayoutChooser(LayoutRequests(state.ir), state.options).choose(state.ir)


def group(state):
    state.groups = {graph: fuse(graph, state.options) for graph in state.ir.graph_schedule()}


@dataclass(frozen=True)
class NumpyTarget:
    rewrites = ()

    def stages(self):
        return choose_layouts, group


class OpaqueBlock:
    def __init__(self, data):
        self.__data, self.size = data, data.size

    def part(self, start, size):
        return OpaqueBlock(self.__data[start : start + size])


def _bytes_of(block):
    return block._OpaqueBlock__data


@dataclass(frozen=True)
class Number:
    formula: int


class Stored(NamedTuple):
    buffer: tuple
    dtype: np.dtype
    shape: tuple
    offset: object
    strides: tuple


class Computed(NamedTuple):
    primitive: str
    attributes: dict
    operands: list
    """Positions among the earlier values of the same launch."""


class Translator:
    """From a plan's steps to plain data, in which a `Number` stands for each symbolic size."""

    def __init__(self, placement):
        self.placement, self.plan, self.rows, self.kernels = placement, placement.plan, {}, []

    def numbers(self, value):
        return map_dimensions(value, lambda dim: Number(self.placement.formulas(dim)))

    def buffer(self, buffer):
        placement = self.placement
        numberings = {
            "arena": placement.arena.get,
            "weight": placement.weight,
            "variable": placement.variable,
            "row": lambda row: self.rows.setdefault(row, len(self.rows)),
        }
        return buffer.place, numberings.get(buffer.place, lambda x: x.position)(buffer)

    def stored(self, place, shape=()):
        sizes = self.numbers((tuple(shape), place.offset, tuple(place.strides)))
        return Stored(self.buffer(self.plan.buffers[place.root]), place.root.dtype, *sizes)

    def launch(self, group):
        values, positions = [], {}

        def value_of(tensor):
            if tensor not in positions:
                op = tensor.producer
                if op in group.ops or tensor.strided is None:
                    operands = [value_of(operand) for operand in op.inputs]
                    values.append(
                        Computed(op.primitive.name, self.numbers(op.attributes), operands)
                    )
                else:
                    values.append(self.stored(tensor.strided, tensor.shape))
                positions[tensor] = len(values) - 1
            return positions[tensor]

        stores = [(self.stored(x.strided, x.shape), value_of(x)) for x in group.results]
        checks = [op for op in group.ops if may_fail(op.primitive, op.attributes)]
        self.kernels.append(KernelSummary("numpy", 0, 0, checks))
        return "launch", len(self.kernels) - 1, values, stores

    def step(self, step):
        match step:
            case steps.Launch():
                return self.launch(step.group)
            case steps.LoopStart():
                rows = [
                    (self.buffer(a), self.buffer(b), self.numbers(a.size)) for a, b in step.rows
                ]
                trip = Stored(self.buffer(step.trip), np.dtype(np.int64), (), 0, ())
                tested = trip, self.stored(step.trips), self.stored(step.condition)
                return "loop", tested, self.numbers(step.limit), rows, step.reverse, step.end
            case steps.LoopEnd():
                return "again", step.start
            case steps.Branch():
                return "branch", self.stored(step.condition), step.otherwise
        return "jump", step.to


def resolved(value, numbers):
    if isinstance(value, Number):
        return numbers[value.formula]
    if isinstance(value, dict):
        return {name: resolved(item, numbers) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [resolved(item, numbers) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


class NumpyProgram:
    def __init__(self, executable, weights, variables):
        self.executable, self.held = executable, {}
        for place, blocks in ("weight", weights), ("variable", variables):
            self.held |= {(place, n): _bytes_of(block) for n, block in enumerate(blocks)}

    def bind(self, footprint, threads):
        return footprint, resolved(self.executable.code, footprint.values), None

    def patch(self, arguments, formulas, values):
        """Any change needs new arguments."""
        return Patch(None, dict.fromkeys(formulas, -1))

    def timed(self, arguments, timers):
        return *arguments[:2], timers

    def run(self, arguments, inputs, offered=None):
        footprint, code, timers = arguments
        arena = np.full(footprint.arena_bytes, GARBAGE, np.uint8)
        outputs = [np.empty(shape, dtype) for shape, dtype, _ in footprint.outputs]
        buffers = self.held | {("arena", n): arena[at:] for n, at in enumerate(footprint.offsets)}
        for place, arrays in ("input", inputs), ("output", outputs):
            buffers |= {(place, n): x.reshape(-1).view(np.uint8) for n, x in enumerate(arrays)}

        def array(stored):
            buffer, dtype, shape, offset, strides = stored
            if 0 in shape:
                return np.empty(shape, dtype)
            strides = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, buffers[buffer], offset * dtype.itemsize, strides)

        def next_trip(start, is_first):
            _, tested, limit, rows, reverse, end = code[start]
            trip, trips, condition = map(array, tested)
            trips = max(trips if limit is None else min(trips, limit), 0)
            first, step = (trips - 1, -1) if reverse else (0, 1)
            trip[...] = first if is_first else trip + step
            going = condition and 0 <= trip < trips
            for row, stack, size in rows:
                buffers[row] = buffers[stack][(trip if going or not reverse else trips) * size :]
                if not going:
                    buffers[row][: (limit - (trips if reverse else trip)) * size] = 0
            return start + 1 if going else end + 1

        position = 0
        while position < len(code):
            match code[position]:
                case "launch", number, values, stores:
                    started = time.perf_counter_ns()
                    self.launch(number, values, stores, array)
                    if timers is not None:
                        timers[number] += time.perf_counter_ns() - started, 1
                    position += 1
                case "loop", *_:
                    position = next_trip(position, True)
                case "again", start:
                    position = next_trip(start, False)
                case "branch", condition, otherwise:
                    position = position + 1 if array(condition) else otherwise
                case "jump", target:
                    position = target
        return outputs

    def launch(self, number, values, stores, array):
        found = []
        for value in values:
            if isinstance(value, Stored):
                # A copy, since a result may overwrite its operand.
                found.append(array(value).copy())
                continue
            operands = [found[position] for position in value.operands]
            try:
                found.append(evaluate(PRIMITIVES[value.primitive], operands, value.attributes))
            except InputError as error:
                checks = self.executable.kernels[number].checks
                raise InputError(checks[0].place + error.message, error.hint) from None
        for stored, position in stores:
            array(stored)[...] = found[position]


class NumpyBackend:
    target, capacity, most_threads, shares_memory = NumpyTarget(), 1 << 30, 1, False

    def __init__(self, threads):
        pass

    def compile(self, placement, options):
        translator = Translator(placement)
        code = [translator.step(step) for step in placement.plan.steps]
        return Generated(translator.kernels, lambda: code)

    def load(self, executable, weights, variables):
        return NumpyProgram(executable, weights, variables)

    def allocate(self, size):
        return OpaqueBlock(np.full(size, GARBAGE, np.uint8))

    def upload(self, data):
        return OpaqueBlock(data.copy())

    def download(self, block):
        return np.frombuffer(_bytes_of(block).tobytes(), np.uint8)

    @contextlib.contextmanager
    def mapped(self, block, *, discard=False):
        data = np.full(block.size, GARBAGE, np.uint8) if discard else _bytes_of(block).copy()
        yield data
        _bytes_of(block)[:] = data
