"""Programs as data, with two readings: as an `Ir`, and as a plain model of what they mean.

In the model a value is an array of cell numbers into one heap. An alias rearranges the numbers, a
write stores into the cells, and everything else makes new cells. It shares no code with Benday.
"""

from collections import ChainMap
from dataclasses import dataclass, field

import numpy as np

import benday
from benday import ops


def _cut(x, axis, start, stop, step):
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def _slice(x, axis, start, stop, step, **inplace):
    return ops.slice(x, [start], [-(2**62) if stop is None else stop], [axis], [step], **inplace)


def _put(x, updates, axis, places, reduction):
    result = np.moveaxis(x.copy(), axis, 0)
    for place, row in zip(places, np.moveaxis(updates, axis, 0)):
        result[place] = row + (result[place] if reduction == "add" else 0)
    return np.moveaxis(result, 0, axis)


def _put_op(x, updates, axis, places, reduction, **inplace):
    return ops.put(x, x.graph.constant(places), updates, axis, reduction=reduction, **inplace)


def _put_row(x, row, index, wrap):
    result = x.copy()
    result[index % len(x)] = row
    return result


def _wrapped(index, x, wrap):
    return index % x.shape[0] if wrap else index


def _conv(x, filters, pad, groups):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad)])
    (count, channels, taps), length = filters.shape, x.shape[2] - filters.shape[2] + 1
    result = np.zeros((len(x), count, length), x.dtype)
    for output, channel, tap in np.ndindex(count, channels, taps):
        source = output // (count // groups) * channels + channel
        result[:, output] += x[:, source, tap : tap + length] * filters[output, channel, tap]
    return result


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _same(name, meaning):
    return meaning, getattr(ops, name)


# Each kind of statement: what it means on arrays, and how it is written with `ops`.
VIEWS = {
    "identity": _same("identity", lambda x: x),
    "reshape": _same("reshape", lambda x, shape: x.reshape(shape)),
    "transpose": _same("transpose", lambda x, order: x.transpose(order)),
    "broadcast": _same("broadcast", lambda x, shape: np.broadcast_to(x, shape)),
    "slice": (_cut, _slice),
    "concat": (
        lambda *pieces, axis: np.concatenate(pieces, axis),
        lambda *pieces, **given: ops.concat(pieces, **given),
    ),
}
COMPUTING = {
    "neg": _same("neg", np.negative),
    "tanh": _same("tanh", np.tanh),
    "sin": _same("sin", np.sin),
    "relu": _same("relu", lambda x: np.maximum(x, 0)),
    "scale": _same("scale", lambda x, factor: x * factor),
    "add": _same("add", np.add),
    "sub": _same("sub", np.subtract),
    "mul": _same("mul", np.multiply),
    "maximum": _same("maximum", np.maximum),
    "matmul": _same("matmul", np.matmul),
    "cumsum": _same("cumsum", lambda x, axis: np.cumsum(x, axis)),
    "softmax": (_softmax, lambda x, axis: ops.softmax(x, axis)),
    "assign": (lambda x, y: np.broadcast_to(y, x.shape), lambda x, y, inplace: ops.assign(x, y)),
    "reduce_sum": _same("reduce_sum", lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims)),
    "reduce_max": _same("reduce_max", lambda x, axes, keepdims: x.max(axes, keepdims=keepdims)),
    "pad": _same("pad", lambda x, low, high: np.pad(x, list(zip(low, high)))),
    "where": (lambda a, b: np.where(a > 0.37, a, b), lambda a, b: ops.where(_above(a), a, b)),
    "widen": (lambda x: x + x, lambda x: ops.cast(ops.cast(x, "int64") * 2, x.dtype)),
    "take": (
        lambda x, places, axis: np.take(x, places, axis),
        lambda x, places, axis: ops.take(x, x.graph.constant(places), axis),
    ),
    "put": (_put, _put_op),
    "row": (
        lambda x, index, wrap: x[index % len(x)],
        lambda x, index, wrap: ops.take(x, _wrapped(index, x, wrap)),
    ),
    "put_row": (
        _put_row,
        lambda x, row, index, wrap, **given: ops.put(x, _wrapped(index, x, wrap), row, **given),
    ),
    "conv": (
        _conv,
        lambda x, filters, pad, groups: ops.conv(x, filters, pads=[(pad, pad)], groups=groups),
    ),
    "test": (lambda x: x.ravel()[0] > 0.37, lambda x: _above(_first(x))),
}


def _above(x):
    return x > (0.37 if x.dtype.kind == "f" else 0)


def _first(x):
    return ops.reshape(ops.slice(ops.reshape(x, [-1]), [0], [1]), ())


@dataclass
class Statement:
    kind: str
    results: list[str]
    operands: list[str]
    given: dict = field(default_factory=dict)
    inplace: bool = False
    blocks: tuple = ()


@dataclass(eq=False)
class Block:
    inputs: dict = field(default_factory=dict)
    """An example array for each name."""
    statements: list[Statement] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def lines(self):
        yield f"takes {[(name, array.shape) for name, array in self.inputs.items()]}"
        for each in self.statements:
            given = {key: getattr(value, "shape", value) for key, value in each.given.items()}
            yield f"{each.results} = {each.kind}{'!' * each.inplace} {each.operands} {given}"
            yield from ("    " + line for block in each.blocks for line in block.lines())
        yield f"gives {self.outputs}"


class Heap:
    """Counters and conditions are held as they are, in a tuple, since nothing writes to them."""

    def __init__(self, dtype):
        self.cells = np.zeros(0, dtype)
        self.largest = 0

    def new(self, array):
        array = np.asarray(array)
        if array.dtype != self.cells.dtype:
            return (array,)
        numbers = len(self.cells) + np.arange(array.size).reshape(array.shape)
        self.cells = np.concatenate([self.cells, array.ravel()])
        return np.asarray(numbers)

    def read(self, value):
        return value[0] if isinstance(value, tuple) else np.asarray(self.cells[value])

    def run(self, block, arrays, outer):
        scope = outer.new_child(dict(zip(block.inputs, map(self.new, arrays), strict=True)))
        for statement in block.statements:
            self.execute(statement, scope)
        return [self.read(scope[name]) for name in block.outputs]

    def execute(self, statement, scope):
        kind, given, blocks = statement.kind, statement.given, statement.blocks
        held = [scope[name] for name in statement.operands]
        arrays = [self.read(value) for value in held]
        if kind in VIEWS and statement.inplace:
            scope[statement.results[0]] = np.asarray(VIEWS[kind][0](*held, **given))
            return
        if kind == "constant":
            results = [given["value"]]
        elif kind == "call":
            results = self.run(blocks[0], arrays, scope)
        elif kind == "cond":
            results = self.run(blocks[0 if arrays[0] else 1], arrays[1:], scope)
        elif kind == "loop":
            results = self._loop(blocks[0], arrays, scope, **given)
        else:
            result = np.asarray((VIEWS | COMPUTING)[kind][0](*arrays, **given))
            results = [result if kind == "test" else result.astype(self.cells.dtype)]
        if statement.inplace:
            self.largest = max(self.largest, np.abs(results[0]).max(initial=0))
            self.cells[held[0]] = results[0]
        values = held[:1] if statement.inplace else map(self.new, results)
        scope.update(zip(statement.results, values, strict=True))

    def _loop(self, body, arrays, scope, carried, rows, limit):
        trips, going, *values = arrays
        stacks = [np.zeros((limit, *shape), self.cells.dtype) for shape in rows]
        for trip in range(min(trips, limit) if rows else trips):
            if not going:
                break
            going, *results = self.run(body, [np.int64(trip), going, *values], scope)
            values[:carried] = results[:carried]
            for stack, row in zip(stacks, results[carried:], strict=True):
                stack[trip] = row
        return values[:carried] + stacks


@dataclass
class Program:
    main: Block
    variables: dict
    dtype: np.dtype
    symbolic: bool
    """Whether the inputs' first axes are symbols, on which the ops then put guards."""
    largest: float = 0
    """The greatest magnitude in the last run."""

    @property
    def feeds(self):
        return dict(self.main.inputs)

    def run(self, feeds=None, variables=None):
        """The outputs, by the model. `variables`, if given, is read and updated."""
        heap, feeds = Heap(self.dtype), {**self.main.inputs, **(feeds or {})}
        variables = dict(self.variables) if variables is None else variables
        scope = ChainMap({name: heap.new(value) for name, value in variables.items()})
        with np.errstate(all="ignore"):
            outputs = heap.run(self.main, [feeds[name] for name in self.main.inputs], scope)
        variables.update({name: heap.read(scope[name]) for name in variables})
        self.largest = max(heap.largest, np.abs(heap.cells).max(initial=0))
        return outputs

    def build(self):
        ir = benday.Ir()
        scope = {name: ir.main.variable(name, value) for name, value in self.variables.items()}
        _build(self.main, ir.main, scope, {}, self.symbolic)
        return ir

    def __str__(self):
        shapes = {name: value.shape for name, value in self.variables.items()}
        return "\n".join([f"{self.dtype} variables {shapes}", *self.main.lines()])


def _build(block, graph, scope, graphs, symbolic=False):
    for name, array in block.inputs.items():
        shape = list(array.shape)
        if symbolic and shape:
            shape[0] = graph.ir.symbols.new(name, shape[0])
        scope[name] = graph.input(name, array.dtype, shape)
    for statement in block.statements:
        for inner in statement.blocks:
            if inner not in graphs:
                graphs[inner] = _build(inner, graph.ir.create_graph("body"), scope, graphs)
        with graph:
            results = _emit(statement, graph, scope, [graphs[inner] for inner in statement.blocks])
        scope.update(zip(statement.results, results, strict=True))
    graph.outputs = [scope[name] for name in block.outputs]
    return graph


def _emit(statement, graph, scope, called):
    kind, given = statement.kind, statement.given
    operands = [scope[name] for name in statement.operands]
    if kind == "constant":
        return [graph.constant(given["value"])]
    if kind == "call":
        return ops.call(*called, *operands)
    if kind == "cond":
        return ops.cond(operands[0], *called, *operands[1:])
    if kind == "loop":
        trips, going, *values = operands
        carried, fixed = values[: given["carried"]], values[given["carried"] :]
        return ops.loop(*called, carried, trips, going, invariants=fixed, max_trips=given["limit"])
    inplace = {"inplace": True} if statement.inplace else {}
    return [(VIEWS | COMPUTING)[kind][1](*operands, **given, **inplace)]
