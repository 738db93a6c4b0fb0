"""Join convolutions whose images would leave the cache between one and the next.

The kernel of a chain takes a band of the image through all its links: see `kernels/chain.py`.
"""

from __future__ import annotations

import math

from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, nominal, product
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.strides import Strided, dense_strides
from benday.ops.groups import Form, Group
from benday.ops.prepared import DEPTHWISE_CONV, PANEL_CONV, PANEL_INT8_CONV
from benday.options import Options
from benday.passes.layout_requests import channels_last

_OPEN_SIDE = 128
"""The least that an open height or width is taken for. Such networks are fed large images."""
_MOST_REPEATED = 0.08
"""Of a link's work."""


def window_lines(convolution: Op) -> int:
    """How many lines of its image a window spans. A line is an index on the first spatial axis."""
    given = convolution.attributes
    return int((given["sizes"][0] - 1) * given["dilations"][0] + 1)


def is_pointwise(convolution: Op) -> bool:
    given = convolution.attributes
    unpadded = all(pair == (0, 0) for pair in given["pads"])
    return unpadded and {*given["sizes"], *given["strides"]} == {1}


def chain_convolutions(
    graph: Graph, groups: list[Group], options: Options, target: CpuTarget
) -> list[Group]:
    """A chain runs where its last link did."""
    if not options.fuse:
        return groups
    returned = {*graph.outputs, *graph.updates.values()}
    chains: dict[Group, list[Group]] = {}
    makers: dict[Tensor, Group] = {}
    for group in groups:
        chains[group] = [group]
        if not _can_link(group, options):
            continue
        reader = group.product
        image = reader.inputs[0]
        if image in makers and image not in returned and _is_private(image, reader, makers[image]):
            links = [*chains[makers[image]], group]
            if _pays(links, target):
                del chains[makers[image]]
                chains[group] = links
        if len(group.results) == 1:
            makers[group.results[0]] = group
    return [links[0] if len(links) == 1 else _chain(links) for links in chains.values()]


def _chain(links: list[Group]) -> Group:
    # No shape: its results overwrite no operand, which a later band may still read.
    ops = [op for link in links for op in link.ops]
    return Group(Form.CHAIN, ops, results=links[-1].results, links=links)


def _can_link(group: Group, options: Options) -> bool:
    if group.form is not Form.PRODUCT or group.may_stop or not options._in_place(group.nodes):
        return False
    op = group.product
    dense = op.primitive in (PANEL_CONV, PANEL_INT8_CONV) and op.attributes["groups"] == 1
    return (dense or op.primitive is DEPTHWISE_CONV) and op.result.size != 0


def _is_private(image: Tensor, reader: Op, maker: Group) -> bool:
    """Whether only the reader needs it in memory, and its pixels lie there one after another."""
    others = [op for op in image.uses if op not in maker.ops]
    dense = Strided(image, 0, dense_strides(image.shape, channels_last(image.rank)))
    return others == [reader] and image.strided == dense and isinstance(image.shape[1], int)


def _sides(image: Tensor) -> list[int]:
    return [n if isinstance(n, int) else max(nominal(n), _OPEN_SIDE) for n in image.shape[2:]]


def _bytes(tensor: Tensor, count: Dim) -> int:
    return nominal(count) * tensor.dtype.itemsize


def _pays(links: list[Group], target: CpuTarget) -> bool:
    """Whether the latest image is too large for the caches, while the chain's needs fit in one."""
    convolutions = [link.product for link in links]
    image = convolutions[-1].inputs[0]
    # A batch of unknown size may well be one image.
    batch = image.shape[0] if isinstance(image.shape[0], int) else 1
    size = _bytes(image, batch * image.shape[1] * math.prod(_sides(image)))
    needs = sum(_bytes(op.inputs[1], op.inputs[1].size) for op in convolutions)
    halo = 0.0
    for op in convolutions[1:]:
        x, (height, *line) = op.inputs[0], _sides(op.inputs[0])
        if not is_pointwise(op):
            needs += _bytes(x, product([window_lines(op) + 1, x.shape[1], *line]))
            halo += max(window_lines(op) - op.attributes["strides"][0], 1) / (batch * height)
    # Each thread computes the lines above its first band again.
    few_repeated = halo * target.threads < _MOST_REPEATED
    return size > target.threads * target.cache and needs <= target.cache // 2 and few_repeated
