"""Walking decision trees. A block's lanes are some rows in some trees.

A walker stays at its leaf until the others have reached theirs.
"""

from __future__ import annotations

from benday.codegen.indices import unravel
from benday.cuda.codegen import elements
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel
from benday.cuda.kernels.tiles import WARP, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import ceiling_divide, product
from benday.ops.groups import Group
from benday.ops.trees import AGGREGATES, Field

_MOST_WALKERS = 256
_MOST_TARGETS = 16


def generate_tree_scores(group: Group, target: CudaTarget) -> CudaKernel:
    (op,) = group.ops
    (keys, records, roots, weights, firsts), scores = op.inputs, op.result
    (rows, targets), aggregate = scores.shape, op.attributes["aggregate"]
    code, neutral = KernelBuilder(group, target), AGGREGATES[aggregate][1]
    unsigned = f"uint{8 * keys.dtype.itemsize}"
    abreast, width = covering(roots.size, WARP), covering(targets, _MOST_TARGETS)
    count = filling(rows, 4 * WARP // abreast, _MOST_WALKERS // abreast, target)
    grid = ceiling_divide(rows, count), ceiling_divide(targets, width)
    down, along = unravel(code.program(product(grid)), grid)
    row, mask = code.span("rows", down * count, count, rows, 0, 3)
    column, wanted = code.span("targets", along * width, width, targets, 2, 3)
    totals = code.variable("totals", code.constant(neutral, scores.dtype, (count, abreast, width)))
    with code.loop(ceiling_divide(roots.size, abreast)) as turn:
        tree, exists = code.span("trees", turn * abreast, abreast, roots.size, 1, 3)
        walking = [*mask, *exists]
        root = code.read(roots, [tree], exists).to(code.index_type)
        node = code.variable("node", root.broadcast((count, abreast, 1)))

        def field(which: Field, other: int | None = None) -> Value:
            return code.read(records, [code.symbol(node, hint="at") + int(which)], walking, other)

        with code.repeat(lambda: code.any(field(Field.SPAN, -1).differs(-1))):
            key = code.read(keys, [row, code.symbol(field(Field.COLUMN), hint="feature")], walking)
            outside = (key - field(Field.LOW)).view(unsigned) > field(Field.SPAN).view(unsigned)
            node.set(field(Field.NEXT).to(node.dtype) + outside.to(node.dtype) * len(Field))
        leaf, place, voting = (
            code.symbol(field(Field.LOW), hint="leaf"),
            column,
            [*walking, *wanted],
        )
        if weights.shape[1] != targets:
            place -= code.symbol(code.read(firsts, [leaf], walking), hint="first")
            voting += code.within(place, weights.shape[1])
        votes = code.read(weights, [leaf, place], voting, neutral)
        totals.set(elements.combine(aggregate, totals, votes))
    code.write(scores, [row, column], [*mask, *wanted], elements.reduce(aggregate, totals, 1))
    launch = code.launch("trees", product(grid), warps=warps_for(4 * count * abreast))
    return kernel_of(group, "trees", [launch])
