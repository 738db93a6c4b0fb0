"""The kernel generators. `generate` picks the one for a group."""

from __future__ import annotations

from collections.abc import Callable

from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels import outliers, winograd
from benday.cpu.kernels.attention import Attention
from benday.cpu.kernels.attention_gradient import AttentionGradient
from benday.cpu.kernels.block_matmul import Int8BlockMatMul, generate_block_product
from benday.cpu.kernels.cached_attention import CachedAttention
from benday.cpu.kernels.chain import Chain
from benday.cpu.kernels.convolution import Conv, FilterGradient
from benday.cpu.kernels.depthwise import Depthwise
from benday.cpu.kernels.host import generate_host
from benday.cpu.kernels.interleave import generate_interleaving
from benday.cpu.kernels.matmul import MatMul
from benday.cpu.kernels.matrices import generate_transposition
from benday.cpu.kernels.panels import generate_lookup
from benday.cpu.kernels.quantize import generate_quantization
from benday.cpu.kernels.rows import generate_rows
from benday.cpu.kernels.serial import (
    generate_first_equal,
    generate_running_total,
    generate_top_indices,
    generate_update,
)
from benday.cpu.kernels.trees import generate_tree_scores
from benday.cpu.target import CpuTarget
from benday.ops.groups import Form, Group

_BY_PRIMITIVE: dict[str, Callable[[Group, CpuTarget], NativeKernel]] = {
    "MatMul": lambda group, target: MatMul(group, target).kernel(),
    "PackedInt8MatMul": lambda group, target: MatMul(group, target).kernel(),
    "PanelMatMul": lambda group, target: MatMul(group, target).kernel(),
    "PanelInt8MatMul": lambda group, target: MatMul(group, target).kernel(),
    "BlockMatMul": generate_block_product,
    "Int8BlockMatMul": lambda group, target: Int8BlockMatMul(group, target).kernel(),
    "QuantizeRows": generate_quantization,
    "BlockGather": generate_lookup,
    "PanelConv": lambda group, target: Conv(group, target).kernel(),
    "PanelInt8Conv": lambda group, target: Conv(group, target).kernel(),
    "DepthwiseConv": lambda group, target: Depthwise(group, target).kernel(),
    "ConvFilterGradient": lambda group, target: FilterGradient(group, target).kernel(),
    "WinogradOutliers": outliers.generate_search,
    "WinogradDirectGradient": outliers.generate_direct_gradient,
    "WinogradInput": winograd.generate_input,
    "WinogradOutput": winograd.generate_output,
    "Scatter": generate_update,
    "UpdateSlice": generate_update,
    "CumSum": generate_running_total,
    "CumProd": generate_running_total,
    "FirstEqual": generate_first_equal,
    "TopIndices": generate_top_indices,
    "TreeScores": generate_tree_scores,
    "Host": generate_host,
    "PartialAttention": lambda group, target: CachedAttention(group, target).kernel(),
    "AttentionGradient": lambda group, target: AttentionGradient(group, target).kernel(),
}


def generate(group: Group, target: CpuTarget) -> NativeKernel:
    if group.form is Form.ATTENTION:
        return Attention(group, target).kernel()
    if group.form is Form.CHAIN:
        return Chain(group, target).kernel()
    for op in group.ops:
        if op.primitive.name in _BY_PRIMITIVE:
            return _BY_PRIMITIVE[op.primitive.name](group, target)
    copy = generate_interleaving(group, target) or generate_transposition(group, target)
    return copy or generate_rows(group, target)
