"""Blocks of indices, and the loop of matrix instructions over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from benday.codegen.formats import register
from benday.codegen.indices import Index, unravel
from benday.cuda.codegen.builder import KernelBuilder
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.values import Value
from benday.cuda.kernels.products.blocks import Arithmetic, fitted
from benday.ir.dimensions import Dim, bounds, ceiling_divide, product
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, DType


class Span(NamedTuple):
    """`size` indices from `start` on, along one axis of a block, or else one index."""

    at: Dim
    mask: Mask = ()
    start: Dim = 0
    size: int = 1


Read: TypeAlias = Callable[[Span], Value]
"""Gives an operand's block for some terms, with zeros past the last."""


def block_numbers(code: KernelBuilder, counts: Sequence[Dim]) -> list[Dim]:
    """This block's index in a grid of that shape."""
    index = unravel(code.program(product(counts)), counts)
    return [
        0 if count == 1 else code.symbol(code.text(each), 0, bounds(count)[1] - 1, "number")
        for each, count in zip(index, counts)
    ]


def span(code: KernelBuilder, hint: str, start: Dim, size: int, extent: Dim, axis: int) -> Span:
    return Span(*code.span(hint, start, size, extent, axis, 2), start, size)


def terms_from(code: KernelBuilder, start: Dim, size: int, extent: Dim, axis: int) -> Span:
    """A `span` whose lanes stay apart from its start, and so drop out of most divisions."""
    at = start + code.span("lanes", 0, size, size, axis, 2)[0]
    is_whole = extent % size == 0 and start % size == 0 and bounds(extent)[0] > 0
    return Span(at, [] if is_whole else code.within(at, extent), start, size)


def operand(code: KernelBuilder, tensor: Tensor, index: Index, mask: Mask, other: int = 0) -> Value:
    """A block of bfloat16 stays as it is stored, and may then go straight to shared memory."""
    read = code.load if tensor.dtype.name == "bfloat16" else code.read
    return read(tensor, index, mask, other)


class Dots:
    """Products that give a block of one shape."""

    def __init__(
        self,
        code: KernelBuilder,
        arithmetic: Arithmetic,
        shape: tuple[int, int],
        dtype: DType = FLOAT32,
    ) -> None:
        self.code, self.arithmetic, self.shape = code, arithmetic, shape
        self.dtype = register(dtype)

    def zeros(self, hint: str = "sums") -> Value:
        return self.code.variable(hint, self.code.constant(0, self.dtype, self.shape))

    def _block(self, x: Value, shape: tuple[int, int], hint: str) -> str:
        dtype = self.arithmetic.dtype
        typed = x if x.dtype.name == dtype else f"{x}.to(tl.{dtype})"
        return self.code.let(f"tl.broadcast_to({typed}, {shape})", hint)

    def dot(self, left: Value, right: Value, depth: int, sums: Value | None = None) -> Value:
        (rows, columns), precision = self.shape, self.arithmetic.input_precision
        arguments = [
            self._block(left, (rows, depth), "left"),
            self._block(right, (depth, columns), "right"),
        ]
        arguments += [str(sums)] * (sums is not None)
        arguments += [f'input_precision="{precision}"'] * bool(precision)
        arguments += [f"out_dtype=tl.{self.dtype.name}"] * (self.dtype != FLOAT32)
        name = self.code.let(f"tl.dot({', '.join(arguments)})", "product")
        return Value(self.code, name, self.dtype)

    def over_steps(
        self, left: Read, right: Read, depth: Dim, size: int, steps: tuple[Dim, Dim]
    ) -> Value:
        """The sums over a range of steps, each of `size` of the `depth` terms."""
        code, sums = self.code, self.zeros()
        with code.loop(steps[1], steps[0]) as step:
            across, down = (terms_from(code, step * size, size, depth, axis) for axis in (1, 0))
            sums.set(self.dot(left(across), right(down), size, sums))
        return sums

    def by(self, left: Read, depth: Dim, most: int) -> Callable[[Read], Value]:
        """Multiplies one left operand by many right ones. It is read once, if it is one step."""
        code, size = self.code, fitted(depth, most)
        if bounds(depth)[1] > size:
            steps = 0, ceiling_divide(depth, size)
            return lambda right: self.over_steps(left, right, depth, size, steps)
        held = left(terms_from(code, 0, size, depth, 1))
        return lambda right: self.dot(held, right(terms_from(code, 0, size, depth, 0)), size)
