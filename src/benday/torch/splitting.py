"""A graph's forward and backward pass as two graphs, with explicit residuals between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from benday import ops
from benday.autodiff import grad
from benday.autodiff.activity import members, union
from benday.autodiff.recompute import recompute_cheap
from benday.ir.dimensions import guard, substitute
from benday.ir.editing import Copier
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import INT64, Array, is_float
from benday.ops import views
from benday.training.sources import Resizer

SIZES = "benday.sizes"
"""The residual that holds the value of each symbol."""


def seed_name(output: int) -> str:
    return f"benday.seed{output}"


class Split:
    """Differentiates `main`, whose ops so far are the forward pass.

    Sets of outputs are masks with a bit for each position.
    """

    def __init__(self, main: Graph, outputs: Sequence[Tensor], wrt: Sequence[Tensor]) -> None:
        self._main, self._symbols = main, list(main.ir.symbols.symbols)
        sizes = ops.dimensions(main, [symbol.dim for symbol in self._symbols])
        first, floats = len(main.ops), [n for n, x in enumerate(outputs) if is_float(x.dtype)]
        self._seeds = {n: Tensor(main, outputs[n].type, "input") for n in floats}
        self._gradients = grad([outputs[n] for n in floats], wrt, self._seeds.values())
        recompute_cheap(main, first, outputs[floats[0]])
        self._sources = {seed: 1 << n for n, seed in self._seeds.items()}
        """For each tensor of the backward pass, the outputs from whose gradients it comes."""
        for op in main.ops[first:]:
            if mask := union(self._sources.get(x, 0) for x in views.sources(op)):
                self._sources.update(dict.fromkeys(op.outputs, mask))
        self._ops = [op for op in main.ops[:first] if _takes_no_work(op)] + main.ops[first:]
        self.differentiable = union(self._sources.get(x, 0) for x in self._gradients)
        """The outputs that depend on some of `wrt`."""
        _, read = self._needed(self.differentiable)
        self.residuals = {SIZES: sizes}
        """What the forward pass computes for the backward pass."""
        self.residuals |= {f"benday.residual{x.name}": x for x in read if x.role == "result"}
        seeds = set(self._seeds.values())
        self.inputs = {
            x.name: x for x in read if x.role in ("input", "variable") and x not in seeds
        }
        """The inputs and variables that the backward pass reads as well."""

    def reached(self, given: int) -> list[int]:
        """The positions in `wrt` that the gradients of these outputs reach."""
        return [n for n, x in enumerate(self._gradients) if self._sources.get(x, 0) & given]

    def backward(self, given: int, sizes: Array) -> Ir:
        """It gives the gradients that are `reached`, and its examples are these `sizes`."""
        symbols = self._main.ir.symbols
        main = Ir(symbols).main
        listed = main.input(SIZES, INT64, [len(self._symbols)])
        listed.dims = np.array([symbol.dim for symbol in self._symbols], dtype=object)
        named = {name: x for name, x in self.residuals.items() if name != SIZES} | self.inputs
        named |= {seed_name(n): self._seeds[n] for n in members(given)}
        copy = Copier(main, {x: main.input(name, *x.type) for name, x in named.items()})
        needed, read = self._needed(given)
        copy.copies |= {x: main.zeros(*x.type) for x in read if self._is_zero(x, given)}
        for op in needed:
            if len(views.sources(op)) < len(op.inputs):
                copy.copies[op.result] = copy(op.inputs[0])
            else:
                copy.copy_ops([op])
        main.outputs = [copy(self._gradients[n]) for n in self.reached(given)]

        # The compiler decides by the examples, which must be those of the call that it is to serve.
        ir = Ir()
        new = {x: ir.symbols.new(x.name, int(size)) for x, size in zip(self._symbols, sizes)}
        resized = functools.partial(substitute, value_of=new.__getitem__)
        for each in symbols.guards:
            guard(resized(each.expression), each.relation, 0)
        Resizer(ir.main, resized).copy_graph(main)
        for old, tensor in zip(main.inputs, ir.main.inputs, strict=True):
            tensor.named(old.name)
        ir.main.volatile.update(self._main.volatile)
        return ir

    def _is_zero(self, tensor: Tensor, given: int) -> bool:
        """The backward pass is linear, and the gradients of the other outputs are zero."""
        return tensor in self._sources and not self._sources[tensor] & given

    def _needed(self, given: int) -> tuple[list[Op], list[Tensor]]:
        """The ops of the backward pass from these outputs, and what they read but do not make."""
        read, needed = dict.fromkeys(self._gradients[n] for n in self.reached(given)), []
        for op in reversed(self._ops):
            if any(x in read and not self._is_zero(x, given) for x in op.outputs):
                needed.append(op)
                for tensor in op.outputs:
                    read.pop(tensor, None)
                read.update(dict.fromkeys(views.sources(op)))
        return needed[::-1], list(read)


def _takes_no_work(op: Op) -> bool:
    """As a residual, a transposed weight or a broadcast would be a copy."""
    return op.kind is Kind.VIEW or (op.kind is Kind.INDEXED and not op.inputs)
