"""Finding the pixels that a convolution's windows meet, for its table of pointers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benday.codegen.indices import Index
from benday.cpu.codegen.values import Value
from benday.cpu.kernels.access import TensorAccess
from benday.ir.dimensions import Dim
from benday.ir.graph import Op

POINTERS_AT_ONCE = 8


def place_met(convolution: Op, place: Index, tap: Index) -> list[Dim]:
    """In the image, for a tap of the window at this place of the result."""
    given = convolution.attributes
    steps = zip(place, given["strides"], tap, given["dilations"], given["pads"])
    return [i * stride + t * dilation - low for i, stride, t, dilation, (low, _) in steps]


def pixel_address(
    access: TensorAccess, convolution: Op, index: Sequence[Dim], unsure: Iterable[int], blank: Value
) -> Value:
    """`blank` where `index` lies outside the image, as it can only on the `unsure` axes."""
    x = convolution.inputs[0]
    pointer = access.address(x, index)
    for axis in unsure:
        for inside in access.within(index[axis], x.shape[axis]):
            pointer = inside.select(pointer, blank)
    return pointer
