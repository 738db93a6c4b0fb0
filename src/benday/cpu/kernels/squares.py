"""The pixels that one of Winograd's tiles reads, through a table of pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benday.codegen.indices import unravel
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernels.access import TensorAccess
from benday.ir.dimensions import Dim, Shape, ceiling_divide
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32


class Tile(NamedTuple):
    image: Dim
    corner: Sequence[Dim]
    """Its first output."""

    @staticmethod
    def at(access: TensorAccess, number: Dim, images: Dim, counts: Shape, size: int) -> Tile:
        image, *place = map(access.code.symbol, unravel(number, [images, *counts]))
        return Tile(image, [i * size for i in place])


class Square:
    """`side` x `side` pixels of `x`, row by row. Those in the padding point to `zeros`."""

    def __init__(
        self, access: TensorAccess, x: Tensor, side: int, low: Shape, zeros: Value
    ) -> None:
        self.access, self.x, self.side, self.low, self.zeros = access, x, side, low, zeros
        code, lanes = access.code, access.code.target.lanes
        self.table = code.allocate(POINTER, side * side)
        with code.loop(ceiling_divide(x.shape[1], lanes)) as step:
            code.store(zeros, code.constant(0, FLOAT32, lanes), step * lanes)

    @staticmethod
    def room(x: Tensor, lanes: int) -> Dim:
        """The bytes of `zeros`."""
        return ceiling_divide(x.shape[1], lanes) * lanes * FLOAT32.itemsize

    def move_to(self, tile: Tile, *, blank: Value | None = None) -> None:
        """If `blank` holds, every pixel is zero."""
        access, code = self.access, self.access.code
        with code.loop(self.side) as down, code.loop(self.side) as across:
            place = [i + step - low for i, step, low in zip(tile.corner, (down, across), self.low)]
            pointer = access.address(self.x, [tile.image, 0, *place])
            pointer = pointer if blank is None else blank.select(self.zeros, pointer)
            for position, extent in zip(place, self.x.shape[2:]):
                for inside in access.within(position, extent):
                    pointer = inside.select(pointer, self.zeros)
            code.store(self.table, pointer, down * self.side + across)

    def pixel(self, down: Dim, across: Dim) -> Value:
        return self.access.code.load(self.table, POINTER, down * self.side + across)
