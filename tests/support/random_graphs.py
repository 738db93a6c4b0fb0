"""Seeded random ONNX graphs with a scalar "loss". `graph_recipes.py` says how to add each node."""

import itertools
import random
import re
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import benday
from reference import interpret

OPSETS = {"": onnx.defs.onnx_opset_version(), "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
_EXTENTS = [1, 1, 1, 2, 2, 2, 3, 3, 4, 5]
_PAST_A_VECTOR = [9, 17, 19]
_LARGEST_VALUE, _MOST_ELEMENTS = 20, 4000


class Value(NamedTuple):
    name: str
    array: np.ndarray

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim


class RandomGraph(random.Random):
    """A graph under construction, which knows the float64 value of each of its tensors."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.values, self.results = [], {}, []
        self.sources = {}
        """The float tensors that no node makes. A gradient may be asked for each."""
        self.settings, self.fed = {}, {}
        """Other stored tensors, and other inputs."""
        self.ties = [0, *self.numbers.normal(size=2)] if self.maybe(0.25) else []
        """Values that half of all elements have."""
        self.has_empty_axes = self.maybe(0.25)
        self._serials = itertools.count()

    def maybe(self, probability=0.5):
        return self.random() < probability

    def flag(self):
        return self.randrange(2)

    def extent(self, least=0):
        if least == 0 and self.has_empty_axes and self.maybe(0.25):
            return 0
        return max(least, self.choice(_PAST_A_VECTOR if self.maybe(0.06) else _EXTENTS))

    def axis(self, x):
        return self.randrange(-x.rank, x.rank)

    def axes(self, x):
        chosen = self.sample(range(x.rank), self.randint(1, x.rank))
        return [axis - x.rank * self.flag() for axis in chosen]

    def name(self):
        return f"t{next(self._serials)}"

    def _enter(self, array, table):
        value = Value(self.name(), np.asarray(array))
        self.values[value.name] = table[value.name] = value.array
        return value

    def source(self, array):
        """Its elements are float32 numbers, so the graph means the same in both precisions."""
        return self._enter(np.asarray(array, np.float32).astype(np.float64), self.sources)

    def constant(self, array):
        return self._enter(array, self.settings)

    def data(self, array):
        """Integers or booleans, stored or fed."""
        return self._enter(array, self.choice([self.settings, self.fed]))

    def indices(self, extent, *shape):
        return self.data(self.numbers.integers(-extent, max(extent, 1), shape))

    def mask(self, *shape):
        return self.data(self.numbers.random(shape) < self.choice([0.2, 0.5, 0.9]))

    def fresh(self, *shape):
        array = self.numbers.normal(size=shape)
        if self.ties:
            tied = self.numbers.choice(self.ties, shape)
            array = np.where(self.numbers.random(shape) < 0.5, tied, array)
        return self.source(array)

    def operand(self, *shape):
        """A float tensor of this shape, often one that is already in use."""
        known = [Value(*pair) for pair in self.sources.items()] + self.results
        fitting = [x for x in known if x.shape == shape and np.isfinite(x.array).all()]
        if fitting and self.maybe(0.6):
            return self.choice(fitting)
        return self.add("Sin", self.fresh(*shape)) if self.maybe(0.15) else self.fresh(*shape)

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = shape[self.choice([0, 0, self.randint(0, len(shape))]) :]
        return [1 if self.maybe(0.25) else extent for extent in kept]

    def compatible(self, shape):
        """A shape that broadcasts with `shape`, in either direction."""
        wider = [self.extent() if n == 1 and self.maybe(0.3) else n for n in shape]
        return self.narrower([1] * self.maybe(0.2) + wider)

    def pick(self, least=0, most=4, filled=slice(0)):
        """A recent result, of a rank in this range, whose `filled` axes are not empty."""
        if self.results:
            x = self.results[-1] if self.maybe(0.7) else self.choice(self.results)
            if x.rank < least:
                x = self.add("Unsqueeze", x, sorted(self.sample(range(least), least - x.rank)))
            if x.rank > most:
                x = self.add("ReduceSum", x, self.sample(range(x.rank), x.rank - most), keepdims=0)
            if all(x.shape[filled]):
                return x
        rank = self.randint(least, most)
        return self.fresh(*(self.extent(int(a in range(rank)[filled])) for a in range(rank)))

    def within(self, x, low, high):
        """`x`, or a function of it that lies between the bounds."""
        if ((x.array > low) & (x.array < high)).all():
            return x
        spread = self.add("Mul", self.add("Sigmoid", x), self.source(high - low))
        return self.add("Add", spread, self.source(low))

    def add(self, operator, *inputs, outputs=1, domain=None, **attributes):
        """A node's result or results. Inputs that are lists or numbers become constants."""
        given = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        names = [self.name() for _ in range(outputs)]
        reads = [x.name if x else "" for x in given]
        node = helper.make_node(operator, reads, names, domain=domain, **attributes)
        results = self.extend([node], names)
        return results[0] if outputs == 1 else results

    def write(self, text, **operands):
        """The result `$y` of nodes in ONNX's text form. `$name` is an operand, or a new name."""
        prefix = self.name()
        names = {key: x.name for key, x in operands.items()}
        body = re.sub(r"\$(\w+)", lambda found: names.get(found[1], prefix + found[1]), text)
        nodes = onnx.parser.parse_graph(f"g () => () {{ {body} }}").node
        return self.extend(list(nodes), [f"{prefix}y"])[0]

    def extend(self, nodes, outputs):
        reads = {name: self.values[name] for name in _reads(nodes) if name in self.values}
        stored = {name: x for name, x in reads.items() if name in self.settings}
        fed = {name: x for name, x in reads.items() if name not in stored}
        self.nodes += nodes
        ir = benday.load(model_of(nodes, fed, stored, outputs), examples=fed)
        self.values.update(zip(outputs, interpret(ir, fed)))
        return [Value(name, self.values[name]) for name in outputs]

    def grow(self, recipe):
        """Add the recipe's nodes, and keep those of its results that suit further ones."""
        results = recipe(self)
        for x in [results] if isinstance(results, Value) else results:
            largest = abs(x.array).max(initial=0)
            if (
                np.isfinite(largest)
                and x.array.size <= _MOST_ELEMENTS
                and x.array.dtype.kind == "f"
            ):
                small = largest <= _LARGEST_VALUE
                self.results.append(x if small else self.add("Mul", x, self.source(1 / largest)))

    def finish(self, positive=False):
        """Add the loss: a weighted sum of the last result, and of those that nothing reads."""
        read = set(_reads(self.nodes))
        terms = []
        for x in (x for x in self.results if x is self.results[-1] or x.name not in read):
            weights = self.numbers.normal(size=x.shape)
            weighted = self.add("Mul", x, self.source(abs(weights) if positive else weights))
            terms.append(self.add("ReduceSum", weighted, keepdims=0).name)
        self.nodes.append(helper.make_node("Sum", terms, ["loss"]))
        needed, live = {"loss"}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(_reads([node]))
                live.append(node)
        self.nodes = live[::-1]
        for table in (self.sources, self.settings, self.fed):
            for name in table.keys() - needed:
                del table[name]


def _reads(nodes):
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _reads(attribute.g.node)


def model_of(nodes, fed, stored, outputs, open_sizes=()):
    """Each of `open_sizes` gets a name, wherever an input has it."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"n{n}" if n in open_sizes else n for n in x.shape],
        )
        for name, x in fed.items()
    ]
    graph = helper.make_graph(
        nodes,
        "random",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in stored.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
