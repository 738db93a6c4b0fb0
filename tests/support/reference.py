"""Runs an `Ir` on the primitives' NumPy meanings: the oracle for native code."""

import numpy as np

from benday.ir.dimensions import Symbolic, example, map_dimensions, substitute
from benday.ops.folding import evaluate


def interpret(ir, feeds=None, variables=None, outputs=None):
    """The main graph's outputs. `variables`, if given, is read and updated."""
    main, feeds = ir.main, feeds or {}
    variables = {} if variables is None else variables
    inputs = [np.asarray(feeds[tensor.name]) for tensor in main.inputs]
    sizes = {}
    for tensor, array in zip(main.inputs, inputs, strict=True):
        pairs = list(zip(tensor.shape, array.shape, strict=True))
        if tensor.dims is not None:
            pairs += zip(tensor.dims.flat, array.flat, strict=True)
        sizes.update({dim: int(size) for dim, size in pairs if isinstance(dim, Symbolic)})

    def size_of(dim):
        return substitute(dim, lambda symbol: sizes.get(symbol.dim, example(symbol.dim)))

    wanted = list(main.outputs if outputs is None else outputs)
    held = {main.variables[name]: value for name, value in variables.items()}
    results = _graph(main, inputs, size_of, wanted + list(main.updates.values()), held)
    variables.update(zip(main.updates, results[len(wanted) :], strict=True))
    return results[: len(wanted)]


def _graph(graph, inputs, size_of, wanted=None, held=None):
    wanted = [tensor._current() for tensor in (graph.outputs if wanted is None else wanted)]
    values = {**dict(zip(graph.inputs, inputs, strict=True)), **(held or {})}
    needed, live = set(wanted), []
    for op in reversed(graph.ops):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
            live.append(op)

    def read(tensor):
        return values[tensor] if tensor in values else tensor.data.read()

    for op in reversed(live):
        operands = [read(tensor) for tensor in op.inputs]
        attributes = map_dimensions(op.attributes, size_of)
        if op.calls:
            results = _control(op, operands, attributes, size_of)
        else:
            results = [evaluate(op.primitive, operands, attributes)]
        for tensor, array in zip(op.outputs, results, strict=True):
            assert (array.dtype, array.shape) == (
                tensor.dtype,
                tuple(map(size_of, tensor.shape)),
            ), op
            values[tensor] = array
    return [np.array(read(tensor)) for tensor in wanted]


def _control(op, operands, attributes, size_of):
    name = op.primitive.name
    graph, positions = op.calls[int(name == "If" and not operands[0])]
    inputs = [operands[position] for position in positions]
    if name != "Loop":
        return _graph(graph, inputs, size_of)
    count = attributes["carried"]
    stacks = [np.zeros(tuple(map(size_of, x.shape)), x.dtype) for x in op.outputs[count:]]
    trips = min(int(inputs[0]), attributes["length"]) if stacks else int(inputs[0])
    for trip in range(trips)[:: -1 if attributes["reverse"] else 1]:
        if not inputs[1]:
            break
        results = _graph(graph, [np.array(trip, np.int64), *inputs[1:]], size_of)
        inputs[1 : 2 + count] = results[: 1 + count]
        for stack, row in zip(stacks, results[1 + count :], strict=True):
            stack[trip] = row
    return inputs[2 : 2 + count] + stacks
