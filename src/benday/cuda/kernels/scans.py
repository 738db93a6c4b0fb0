"""Running totals. A block takes some rows, a piece at a time, and carries each one's total on."""

from __future__ import annotations

from benday.cuda.codegen import elements
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.kernel import CudaKernel
from benday.cuda.kernels.tiles import WARP, Axes, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import ceiling_divide
from benday.ir.strides import apparent_strides, axis_order
from benday.ops.groups import Group

_TILE = 2048


def generate_running_total(group: Group, target: CudaTarget) -> CudaKernel:
    (op,) = group.ops
    x, axis, code = op.inputs[0], op.attributes["axis"], KernelBuilder(group, target)
    name, start = ("Add", 0) if op.primitive.name == "CumSum" else ("Mul", 1)
    order = [each for each in axis_order(apparent_strides(x)) if x.shape[each] != 1]
    rows, extent = Axes(x.shape, [each for each in order if each != axis]), x.shape[axis]
    # The tile's last axis is the one that is contiguous in memory.
    along = int(order[-1:] == [axis])
    length = covering(extent, _TILE // covering(rows.size, 2 if along else WARP))
    count = filling(
        rows.size, max(4 * WARP // length, 1 if along else WARP), _TILE // length, target
    )
    shape = (count, length) if along else (length, count)
    blocks = ceiling_divide(rows.size, count)
    row, mask = code.span("rows", code.program(blocks) * count, count, rows.size, 1 - along, 2)
    carried = code.constant(start, x.dtype, (count, 1) if along else (1, count))
    carried = code.variable("carried", carried)
    with code.loop(ceiling_divide(extent, length)) as turn:
        place, inside = code.span("places", turn * length, length, extent, along, 2)
        index, both = Axes(x.shape, [axis]).at(place, rows.at(row)), [*mask, *inside]
        piece = code.read(x, index, both, start).broadcast(shape)
        totals = piece.like(f"tl.{op.primitive.name.lower()}({piece}, {along})", hint="totals")
        # Triton sums short integers as int32.
        totals = totals.like(f"{totals}.to({piece}.dtype)") if piece.dtype.itemsize < 4 else totals
        totals = elements.combine(name, carried, totals)
        code.write(op.result, index, both, totals)
        last = code.value(place - turn * length).equals(length - 1)
        carried.set(elements.reduce("Add", last.select(totals, 0), along))
    launch = code.launch("scan", blocks, warps=warps_for(count * length))
    return kernel_of(group, "scan", [launch])
