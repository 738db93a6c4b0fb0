"""Walking decision trees. A unit is some rows, which go down a few trees at a time.

Each step waits for two loads, so those of several trees overlap. A walker stays at its leaf until
the others have reached theirs.
"""

from __future__ import annotations

import functools
import operator

from benday.cpu.codegen import elements
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import block_length
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum
from benday.ir.types import BOOL, INT64
from benday.ops.groups import Group
from benday.ops.trees import AGGREGATES, TREES_ABREAST, Field

_MOST_ROWS = 512
_CYCLES_PER_TREE = 24


def generate_tree_scores(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    (keys, records, roots, weights, firsts), scores = op.inputs, op.result
    (rows, targets), width, aggregate = (
        scores.shape,
        int(weights.shape[1]),
        op.attributes["aggregate"],
    )
    block = block_length(rows, maximum(ceiling_divide(rows, _MOST_ROWS), 4 * target.threads))
    lanes = min(target.lanes, 1 << max(width - 1, 0).bit_length())
    unsigned = f"uint{8 * keys.dtype.itemsize}"

    def walk(access: TensorAccess, row: Dim, first_tree: Dim) -> list[Dim]:
        code = access.code

        def field(at: Value, which: Field) -> Value:
            record = code.address(access.pointers[records], records.dtype, at)
            return code.load(record, records.dtype, int(which))

        def position(value: Value) -> Value:
            return value.to(unsigned).to(INT64)

        starts = (access.read(roots, [first_tree + n], Lanes()) for n in range(TREES_ABREAST))
        walkers, going = (
            [Variable(position(x)) for x in starts],
            Variable(code.constant(True, BOOL)),
        )
        with code.repeat(going.get):
            for walker in walkers:
                column, low, span, following = (field(walker.get(), which) for which in Field)
                key = access.read(keys, [row, code.symbol(position(column))], Lanes())
                outside = (key - low).to(unsigned) > span.to(unsigned)
                walker.set(position(following) + outside.to(INT64) * len(Field))
            spans = (field(walker.get(), Field.SPAN) for walker in walkers)
            going.set(functools.reduce(operator.and_, spans).differs(-1))
        return [code.symbol(position(field(walker.get(), Field.LOW))) for walker in walkers]

    def vote(access: TensorAccess, row: Dim, leaves: list[Dim], first: Dim) -> None:
        def step(start: Dim, active: Lanes) -> None:
            place = start + active.offset
            total = access.read(scores, [row, first + place], active)
            for leaf in leaves:
                total = elements.combine(
                    aggregate, total, access.read(weights, [leaf, place], active)
                )
            access.write(scores, [row, first + place], active, total)

        access.vector_loop(width, lanes, step)

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code, neutral = access.code, access.constant(AGGREGATES[aggregate][1], scores.dtype)
        with code.loop(last, first) as unit:
            start = code.symbol(unit * block)
            count = code.symbol(minimum(rows - start, block))
            with code.loop(count) as row, code.loop(targets) as column:
                access.write(scores, [start + row, column], Lanes(), neutral)
            with code.loop(roots.size // TREES_ABREAST) as trees, code.loop(count) as row:
                leaves = walk(access, start + row, trees * TREES_ABREAST)
                if width == targets:
                    vote(access, start + row, leaves, 0)
                else:
                    for leaf in leaves:
                        own = code.symbol(access.read(firsts, [leaf], Lanes()).to(INT64))
                        vote(access, start + row, [leaf], own)

    units, work = ceiling_divide(rows, block), rows * roots.size * _CYCLES_PER_TREE
    return KernelSignature(group).kernel("trees", body, units=units, work=work)
