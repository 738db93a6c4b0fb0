"""A copy whose result has a very short innermost axis, such as an image's colours.

Vectors lie along the next axis, and are interleaved in registers.
"""

from __future__ import annotations

from benday.codegen.indices import unravel
from benday.cpu.codegen import formats
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.point import Point
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum, nominal, product
from benday.ir.strides import axis_order, placement
from benday.ops.elementwise import COPY
from benday.ops.groups import Form, Group

_MOST_INTERLEAVED = 4
_UNIT_LENGTH = 512


def generate_interleaving(group: Group, target: CpuTarget) -> NativeKernel | None:
    if group.form is not Form.ELEMENTS or group.ops[0].primitive is not COPY:
        return None
    result, *others = group.results
    shape, strides = result.shape, placement(result).strides
    axes = [axis for axis in axis_order(strides) if shape[axis] != 1]
    if others or len(axes) < 2 or shape != group.shape:
        return None
    long, short = axes[-2:]
    count = shape[short]
    if not isinstance(count, int) or not 1 < count <= _MOST_INTERLEAVED:
        return None
    if (strides[long], strides[short]) != (count, 1) or nominal(shape[long]) < target.lanes:
        return None
    blocks = [1 if axis == short else extent for axis, extent in enumerate(shape)]
    blocks[long] = ceiling_divide(shape[long], _UNIT_LENGTH)

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        with code.loop(last, first) as unit:
            corner = [code.symbol(i) for i in unravel(unit, blocks)]
            start = corner[long] * _UNIT_LENGTH

            def at(along: Dim, within: int) -> list[Dim]:
                return [
                    {long: start + along, short: within}.get(a, i) for a, i in enumerate(corner)
                ]

            def step(along: Dim, lanes: Lanes) -> None:
                points = (Point(access, at(along + lanes.offset, n), lanes) for n in range(count))
                parts = [formats.encode(x[result], result.dtype).splat(lanes.count) for x in points]
                parts += parts[:1] * (_MOST_INTERLEAVED - count)
                low, high = (
                    a.shuffle(range(2 * lanes.count), b) for a, b in (parts[:2], parts[2:])
                )
                for offset in range(0, count * lanes.count, lanes.count):
                    places = [divmod(offset + lane, count) for lane in range(lanes.count)]
                    value = low.shuffle((n * lanes.count + lane for lane, n in places), high)
                    mask = None if lanes.mask is None else lanes.mask.shuffle(x for x, _ in places)
                    code.store(access.address(result, at(along, 0)), value, offset, mask)

            length = code.symbol(minimum(shape[long] - start, _UNIT_LENGTH), 0, _UNIT_LENGTH)
            access.vector_loop(length, target.lanes, step)

    return KernelSignature(group).kernel(
        "interleave", body, units=product(blocks), work=result.size
    )
