"""Seeded random programs of views, in-place writes, products, calls, conditionals and loops.

program = generate(seed)       # `smooth=True`: float64, and differentiable everywhere
ir, expected = program.build(), program.run()
"""

import itertools
import math
import random
from collections import ChainMap

import numpy as np

from program_model import VIEWS, Block, Heap, Program, Statement

_LARGEST_VALUE = 300
"""Beyond this, rounding errors can grow until they look like faults."""
_LARGEST_TENSOR = 6000
_DEEPEST = 3


def generate(seed, *, smooth=False, square=False):
    """With `square` nearly all values have one shape, so that far more could share storage."""
    writer = _SquareWriter if square else _Writer
    for attempt in itertools.count():
        with np.errstate(all="ignore"):
            program = writer(random.Random(f"{seed}/{attempt}"), smooth).program()
        variables, tame = dict(program.variables), True
        for feeds in runs(program):
            program.run(feeds, variables)
            tame &= program.dtype.kind == "i" or program.largest < _LARGEST_VALUE
        if tame:
            return program


def runs(program):
    """Feeds for runs in a row, which take different branches and numbers of trips."""
    feeds = program.feeds
    other = {"flag": np.array(not feeds["flag"]), "count": np.array((feeds["count"] + 2) % 4)}
    return [feeds, {**feeds, **other}, feeds]


class _Writer:
    """Writes statements and runs each on the model at once, to learn its shape and its aliases."""

    def __init__(self, chance, smooth):
        self.chance, self.smooth = chance, smooth
        self.numbers = np.random.default_rng(chance.getrandbits(32))
        # Integers wrap around, so they are exact in any order and at any size.
        self.dtype = np.dtype("float64" if smooth or chance.random() < 0.6 else "int32")
        self.extents = chance.choice([[2], [2, 3], [1, 2, 3, 4], [2, 4], [3, 9], [2, 17]])
        self.heap, self.scope, self.block = Heap(self.dtype), ChainMap(), Block()
        self.writable = set()
        self.indices = {"count": 4}
        """The integer scalars in reach, each with a bound."""
        self.names = (f"v{serial}" for serial in itertools.count())
        self.depth = 0

    def program(self):
        chance = self.chance
        variables = {next(self.names): self.array() for _ in range(chance.randrange(3))}
        self.scope.update({name: self.heap.new(value) for name, value in variables.items()})
        self.writable.update(variables)
        self.take({"flag": np.array(chance.random() < 0.5), "count": np.array(chance.randrange(4))})
        self.take({next(self.names): self.array() for _ in range(chance.randint(1, 3))})
        self.write(chance.randint(2, 12))
        self.block.outputs = [self.pick() for _ in range(chance.randint(1, 4))]
        return Program(self.block, variables, self.dtype, symbolic=chance.random() < 0.2)

    def take(self, arrays):
        self.block.inputs.update(arrays)
        self.scope.update({name: self.heap.new(array) for name, array in arrays.items()})
        self.writable.update(arrays)

    def array(self, shape=None):
        if shape is None:
            shape = self.chance.choices(self.extents, k=self.chance.choice([1, 2, 2, 2, 3]))
        if self.dtype.kind == "i":
            return np.asarray(self.numbers.integers(-9, 10, shape), self.dtype)
        return np.asarray(self.numbers.uniform(-1, 1, shape))

    def shape(self, name):
        return self.scope[name].shape

    def pick(self, wanted=lambda shape: True):
        """A value whose shape is wanted, more likely a recent one, or None."""
        held = [item for level in reversed(self.scope.maps) for item in level.items()]
        names = [name for name, x in held if not isinstance(x, tuple) and wanted(x.shape)]
        recent = names[-3:] if self.chance.random() < 0.55 else names
        return self.chance.choice(recent) if names else None

    def can_write(self, name):
        return name in self.writable and np.unique(self.scope[name]).size == self.scope[name].size

    def emit(self, kind, *operands, inplace=False, **given):
        if kind in VIEWS:
            inplace = self.chance.random() < 0.65
        elif inplace:
            inplace = self.can_write(operands[0]) and (
                kind == "assign" or self.chance.random() < 0.6
            )
        name = next(self.names)
        self.add(Statement(kind, [name], list(operands), given, inplace))
        aliased = kind in VIEWS and inplace
        if kind != "constant" and (not aliased or self.writable.issuperset(operands)):
            self.writable.add(name)
        return name

    def add(self, statement):
        self.block.statements.append(statement)
        self.heap.execute(statement, self.scope)

    def constant(self, shape):
        uniform = self.chance.random() < 0.25
        value = (
            np.full(shape, self.chance.randrange(3), self.dtype) if uniform else self.array(shape)
        )
        return self.emit("constant", value=value)

    def fitted(self, shape):
        """Some value of this shape, through views if need be."""
        shape, size, roll = tuple(shape), math.prod(shape), self.chance.random()
        if roll < 0.6 and (name := self.pick(lambda other: other == shape)):
            return name
        if roll < 0.75 and (name := self.pick(lambda other: other == shape[::-1])):
            return self.emit("transpose", name, order=tuple(reversed(range(len(shape)))))
        name = self.pick(lambda other: math.prod(other) * 4 >= size)
        if name is None or roll > 0.92:
            return self.constant(shape)
        if (have := self.scope[name].size) != size:
            name = self.emit("reshape", name, shape=(have,))
            if have < size:
                name = self.emit("concat", *[name] * -(-size // have), axis=0)
            start = self.chance.randint(0, self.scope[name].size - size)
            name = self.emit("slice", name, axis=0, start=start, stop=start + size, step=1)
        return self.emit("reshape", name, shape=shape)

    def write(self, count):
        kinds = [self.view, self.elementwise, self.reduction, self.indexing, self.product]
        for _ in range(count):
            control = 0 if self.depth == _DEEPEST else 3.5 / 2**self.depth
            (kind,) = self.chance.choices([*kinds, self.control], [6, 7, 1.5, 2, 1.5, control])
            kind(self.pick(lambda shape: math.prod(shape) <= _LARGEST_TENSOR))

    def view(self, x):
        chance, shape = self.chance, self.shape(x)
        kinds = ["reshape", "transpose", "slice", "concat"] * 3 + ["identity", "broadcast", "pad"]
        kind = chance.choice(kinds) if shape else "reshape"
        axis = chance.randrange(len(shape)) if shape else 0
        if kind == "reshape":
            rest, extents = math.prod(shape), []
            for _ in range(chance.randrange(3)):
                extents.append(chance.choice([n for n in range(1, rest + 1) if rest % n == 0]))
                rest //= extents[-1]
            self.emit(kind, x, shape=(*extents, rest))
        elif kind == "transpose":
            self.emit(kind, x, order=tuple(chance.sample(range(len(shape)), len(shape))))
        elif kind == "slice":
            start, step = chance.randrange(shape[axis]), chance.choice([1, 1, 1, 2, -1, -1, -2])
            stop = chance.randint(start + 1, shape[axis]) if step > 0 else None
            start = shape[axis] - 1 if step < 0 and chance.random() < 0.6 else start
            self.emit(kind, x, axis=axis, start=start, stop=stop, step=step)
        elif kind == "concat":
            other = (*shape[:axis], chance.choice([shape[axis], 1, 2]), *shape[axis + 1 :])
            pieces = [x, *(self.fitted(other) for _ in range(chance.choice([1, 1, 1, 2, 4])))]
            self.emit(kind, *chance.sample(pieces, len(pieces)), axis=axis)
        elif kind == "broadcast":
            self.emit(kind, x, shape=(2,) * (len(shape) < 4) + tuple(n + (n == 1) for n in shape))
        elif kind == "pad":
            low, high = (chance.choices([0, 0, 1, 2], k=len(shape)) for _ in range(2))
            self.emit(kind, x, low=low, high=high)
        else:
            self.emit(kind, x)

    def elementwise(self, x):
        chance, shape = self.chance, self.shape(x)
        kinds = ["neg", "add", "add", "sub", "mul", "mul", "assign"]
        kinds += ["tanh", "sin", "scale"] if self.dtype.kind == "f" else ["widen"]
        kind = chance.choice(kinds + ([] if self.smooth else ["relu", "maximum", "where"]))
        if kind == "scale":
            self.emit(kind, x, factor=chance.choice([0.5, 2.0, -1.25]), inplace=True)
        elif kind in ("neg", "tanh", "sin", "relu", "widen"):
            self.emit(kind, x, inplace=kind != "widen")
        elif kind != "assign" or self.can_write(x):
            if chance.random() < 0.3:
                shape = [chance.choice([1, n]) for n in shape][chance.randint(0, len(shape)) :]
            self.emit(kind, x, self.fitted(shape), inplace=kind != "where")

    def reduction(self, x):
        chance, rank = self.chance, len(self.shape(x))
        if not rank:
            return
        kinds = ["reduce_sum", "reduce_sum", "cumsum"] + ["reduce_max"] * (not self.smooth)
        kind = chance.choice(kinds + ["softmax"] * (self.dtype.kind == "f"))
        if kind in ("cumsum", "softmax"):
            self.emit(kind, x, axis=chance.randrange(rank))
            return
        axes, keepdims = chance.sample(range(rank), chance.randint(1, rank)), chance.random() < 0.6
        total = self.emit(kind, x, axes=tuple(axes), keepdims=keepdims)
        if keepdims and chance.random() < 0.6:
            self.emit("sub", x, total, inplace=True)

    def indexing(self, x):
        chance, shape = self.chance, self.shape(x)
        if not shape:
            return
        kind, axis = chance.choice(["take", "put", "row", "put_row"]), chance.randrange(len(shape))
        places = chance.choices(range(-shape[axis], shape[axis]), k=chance.randint(1, 3))
        index = chance.choice(list(self.indices)[-2:])
        wrap = self.indices[index] > shape[0]
        if kind == "take":
            self.emit(kind, x, places=places, axis=axis)
        elif kind == "put":
            updates = self.fitted((*shape[:axis], len(places), *shape[axis + 1 :]))
            reduction = chance.choice(["none", "add"])
            self.emit(kind, x, updates, axis=axis, places=places, reduction=reduction, inplace=True)
        elif kind == "row":
            self.emit(kind, x, index, wrap=wrap)
        else:
            self.emit(kind, x, self.fitted(shape[1:]), index, wrap=wrap, inplace=True)

    def product(self, x):
        chance, shape = self.chance, self.shape(x)
        if not shape or max(shape) > 40:
            return
        operand = self.constant if chance.random() < 0.4 else self.fitted
        if len(shape) == 3 and chance.random() < 0.6:
            groups, taps = chance.choice([1, 1, shape[1]]), chance.choice([1, 3])
            filters = operand((shape[1], shape[1] // groups, taps))
            result = self.emit("conv", x, filters, pad=taps // 2, groups=groups)
        else:
            columns = chance.choice([shape[-1], *self.extents])
            right = operand((*shape[:-2][: chance.choice([0, 4])], shape[-1], columns))
            result = self.emit("matmul", x, right, inplace=columns == shape[-1])
        if chance.random() < 0.6:
            self.elementwise(result)

    def condition(self):
        if self.smooth or self.chance.random() < 0.5:
            return "flag"
        return self.emit("test", self.pick())

    def body(self, arrays, outputs, trips=None):
        """A block that takes `arrays`. `outputs(inputs)` writes and names what it gives."""
        outer = self.block, self.scope, self.writable, self.indices
        self.block, self.scope, self.writable = Block(), self.scope.new_child(), set()
        inputs = [next(self.names) for _ in arrays]
        self.take(dict(zip(inputs, arrays)))
        self.indices = self.indices | ({} if trips is None else {inputs[0]: trips})
        self.depth += 1
        self.write(self.chance.randint(0, 5))
        self.block.outputs = outputs(inputs)
        self.depth -= 1
        block, shapes = (
            self.block,
            [getattr(self.scope[x], "shape", ()) for x in self.block.outputs],
        )
        self.block, self.scope, self.writable, self.indices = outer
        return block, shapes

    def control(self, x):
        chance = self.chance
        operands = [x] + [
            self.fitted(self.shape(x)) if chance.random() < 0.5 else self.pick()
            for _ in range(chance.randrange(3))
        ]
        arrays = [self.heap.read(self.scope[name]) for name in operands]
        kind, given = chance.choice(["call", "cond", "loop", "loop"]), {}
        if kind == "loop":
            leading, blocks, given, count = self.loop(arrays)
        else:
            count = chance.randint(1, 3)
            first, shapes = self.body(arrays, lambda _: [self.pick() for _ in range(count)])
            leading, blocks = [], [first]
            if kind == "cond":
                blocks.append(self.body(arrays, lambda _: [self.fitted(s) for s in shapes])[0])
                leading = [self.condition()]
        for again in range(chance.choice([1, 1, 1, 1, 2])):
            operands = [self.fitted(array.shape) for array in arrays] if again else operands
            results = [next(self.names) for _ in range(count)]
            self.add(Statement(kind, results, leading + operands, given, blocks=tuple(blocks)))
            self.writable.update(results)

    def loop(self, arrays):
        chance = self.chance
        carried, stacked = chance.randint(0, len(arrays)), chance.choice([0, 0, 1, 2])
        carried = len(arrays) if not carried + stacked or chance.random() < 0.5 else carried
        limit = chance.choice([0, 1, 2, 3, 3, 3, 3, 3])

        def outputs(inputs):
            going = inputs[1] if chance.random() < 0.75 else self.condition()
            values = [self.fitted(array.shape) for array in arrays[:carried]]
            for position, array in enumerate(arrays[:carried]):
                if chance.random() < 0.35:
                    alike = [name for name in inputs[2:] if self.shape(name) == array.shape]
                    values[position] = chance.choice(alike)
            return [going, *values, *(self.pick() for _ in range(stacked))]

        body, shapes = self.body([np.array(0), np.array(True), *arrays], outputs, trips=3)
        fixed = chance.random() < 0.65
        trips = self.emit("constant", value=np.array(limit)) if fixed else "count"
        always = chance.random() < 0.8
        going = self.emit("constant", value=np.array(True)) if always else self.condition()
        given = {"carried": carried, "rows": shapes[1 + carried :], "limit": max(limit, 1)}
        return [trips, going], [body], given, carried + stacked


class _SquareWriter(_Writer):
    def __init__(self, chance, smooth):
        super().__init__(chance, smooth)
        self.side = chance.choice([4, 4, 4, 9, 40])
        self.extents = [self.side]

    def array(self, shape=None):
        return super().array((self.side, self.side) if shape is None else shape)

    def pick(self, wanted=None):
        return super().pick(wanted or (lambda shape: shape == (self.side, self.side)))

    def write(self, count):
        kinds = [self.view, self.elementwise, self.reduction, self.indexing, self.product]
        for _ in range(count + 1):
            control = 0 if self.depth == _DEEPEST else 6 / 2**self.depth
            (kind,) = self.chance.choices([*kinds, self.control], [5, 7, 1.5, 2.5, 1.5, control])
            kind(self.pick())

    def view(self, x):
        side, axis, roll = self.side, self.chance.randrange(2), self.chance.random()
        cut = self.chance.randrange(1, side)

        def part(name, start, stop):
            return self.emit("slice", name, axis=axis, start=start, stop=stop, step=1)

        if roll < 0.3:
            self.emit("transpose", x, order=(1, 0))
        elif roll < 0.45:
            self.emit("slice", x, axis=axis, start=side - 1, stop=None, step=-1)
        elif roll < 0.55:
            self.emit("broadcast", part(x, cut, cut + 1), shape=(side, side))
        elif roll < 0.7:
            self.elementwise(part(x, cut, side))
        elif roll < 0.8:
            part(self.emit("concat", x, self.pick(), axis=axis), cut, cut + side)
        else:
            pieces = [part(x, cut, side), part(self.pick(), 0, cut)]
            pieces = [self.emit("neg", p) if self.chance.random() < 0.5 else p for p in pieces]
            self.emit("concat", *pieces, axis=axis)
