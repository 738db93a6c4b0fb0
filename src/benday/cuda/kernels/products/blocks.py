"""The shapes of the blocks into which products are cut, by architecture and size."""

from __future__ import annotations

from typing import NamedTuple

from benday.cuda.kernels.tiles import covering
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, maximum, minimum

SMALLEST = 16
"""The rows and the columns of one matrix instruction."""
WIDEST_SUMS = 128
"""The elements of a head that a block of attention sums. Those of a wider head go to several."""


class Blocks(NamedTuple):
    """A block of threads sums `rows` x `columns` results, `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    """How many steps' operands are on their way to shared memory."""


class Arithmetic(NamedTuple):
    """How `tl.dot` multiplies."""

    dtype: str
    """Of its operands, as Triton names it."""
    bytes: int
    input_precision: str = ""


ARITHMETIC = {
    None: Arithmetic("float32", 4, "tf32x3"),
    "float32": Arithmetic("float32", 4, "ieee"),
    "tf32": Arithmetic("float32", 4, "tf32"),
    "bfloat16": Arithmetic("bfloat16", 2),
    "float64": Arithmetic("float64", 8, "ieee"),
    "int8": Arithmetic("int8", 1),
}
"""By a product's `precision` or, if its result is not float32, by the type of its operands."""

_LARGE_AND_SMALL = {
    None: (Blocks(128, 128, 32, 8, 3), Blocks(64, 64, 32, 4, 3)),
    "float32": (Blocks(64, 64, 16, 4, 3), Blocks(32, 32, 16, 4, 3)),
    "tf32": (Blocks(128, 128, 32, 8, 4), Blocks(64, 64, 32, 4, 4)),
    "bfloat16": (Blocks(128, 128, 64, 8, 4), Blocks(64, 64, 64, 4, 4)),
    "float64": (Blocks(64, 64, 16, 8, 3), Blocks(32, 32, 16, 4, 3)),
    "int8": (Blocks(128, 128, 128, 8, 3), Blocks(64, 64, 128, 4, 3)),
}
_LARGE_IN_REGISTERS = {None: Blocks(128, 64, 32, 8, 3), "tf32": Blocks(128, 128, 16, 8, 4)}
"""Without `wgmma` the registers hold both operands too, and in tf32x3 two halves of each."""

VECTOR_ALONG = Blocks(1, 8, 1024, 8, 1)
"""For one row by columns whose terms are side by side."""
VECTOR_ACROSS = Blocks(1, 64, 64, 4, 1)
VECTOR_OF_PANELS = Blocks(1, 16, 128, 8, 1)
"""Its depth counts words of codes."""
TERM_BY_TERM = Blocks(32, 64, 1, 4, 1)


class AttentionBlocks(NamedTuple):
    """Their `columns` are what one step takes. Rows stay in registers if `depth` covers a head."""

    many_queries: Blocks
    few_queries: Blocks
    gradient: Blocks


_NARROW_HEAD = 64
_FEW = Blocks(SMALLEST, 64, 64, 4, 2), Blocks(SMALLEST, 32, 128, 4, 2)
_ATTENTION = {
    None: (
        AttentionBlocks(Blocks(64, 16, 64, 4, 2), _FEW[0], Blocks(64, 16, 32, 4, 2)),
        AttentionBlocks(
            Blocks(64, 16, 16, 4, 2), Blocks(SMALLEST, 64, 128, 8, 2), Blocks(64, 16, 16, 4, 2)
        ),
    ),
    "tf32": (
        AttentionBlocks(Blocks(64, 32, 64, 4, 2), _FEW[0], Blocks(64, 16, 64, 4, 2)),
        AttentionBlocks(Blocks(64, 16, 128, 4, 2), _FEW[1], Blocks(64, 16, 32, 8, 2)),
    ),
    "bfloat16": (
        AttentionBlocks(Blocks(128, 32, 64, 8, 2), _FEW[0], Blocks(64, 32, 64, 4, 2)),
        AttentionBlocks(Blocks(128, 32, 128, 8, 2), _FEW[1], Blocks(64, 16, 32, 8, 2)),
    ),
}
"""For narrow heads and for wide ones: the largest that spill no register, even with a bias."""


def fitted(extent: Dim, most: int, least: int = SMALLEST) -> int:
    """A block's length along an axis, which a matrix instruction must fit into."""
    return max(covering(extent, most), least)


def at_most(value: Dim, limit: Dim) -> Dim:
    """1 if it is, and else 0. A launch's blocks times this choose it when the sizes are known."""
    return minimum(maximum(limit + 1 - value, 0), 1)


def matrix_blocks(precision: str | None, itemsize: int, target: CudaTarget) -> list[Blocks]:
    """For a product that fills the GPU, and for one that does not.

    Operands that are stored wider than they are multiplied, by `itemsize`, get shorter steps.
    """
    (large, small), least = _LARGE_AND_SMALL[precision], ARITHMETIC[precision].bytes
    if target.architecture // 10 != 9:
        large = _LARGE_IN_REGISTERS.get(precision, large)
    step = (large.rows + large.columns) * large.depth * least
    large = large._replace(stages=min(large.stages, target.shared_memory // step))
    return [x._replace(depth=x.depth * least // max(itemsize, least)) for x in (large, small)]


def attention_blocks(precision: str | None, size: Dim, value_size: Dim) -> AttentionBlocks:
    narrow, wide = _ATTENTION.get(precision, _ATTENTION[None])
    return narrow if covering(maximum(size, value_size), WIDEST_SUMS) <= _NARROW_HEAD else wide
