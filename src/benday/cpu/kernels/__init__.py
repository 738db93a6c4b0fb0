"""The kernel generators. `describe` picks the one for a group."""

from __future__ import annotations

from collections.abc import Callable

from benday.cpu.kernel import Kernel
from benday.cpu.kernels import outliers, winograd
from benday.cpu.kernels.attention import Attention
from benday.cpu.kernels.convolution import Conv, FilterGradient
from benday.cpu.kernels.host import describe_host
from benday.cpu.kernels.matmul import MatMul
from benday.cpu.kernels.matrices import describe_transposition
from benday.cpu.kernels.rows import describe_rows
from benday.cpu.kernels.serial import describe_running_total, describe_top_indices, describe_update
from benday.ops.fused import Form, Group
from benday.target import Target

_BY_PRIMITIVE: dict[str, Callable[[Group, Target], Kernel]] = {
    "MatMul": lambda group, target: MatMul(group, target).kernel(),
    "WordMatMul": lambda group, target: MatMul(group, target).kernel(),
    "Conv": lambda group, target: Conv(group, target).kernel(),
    "ConvFilterGradient": lambda group, target: FilterGradient(group, target).kernel(),
    "WinogradOutliers": outliers.describe_search,
    "WinogradDirectGradient": outliers.describe_direct_gradient,
    "WinogradInput": winograd.describe_input,
    "WinogradOutput": winograd.describe_output,
    "Scatter": describe_update,
    "UpdateSlice": describe_update,
    "CumSum": describe_running_total,
    "CumProd": describe_running_total,
    "TopIndices": describe_top_indices,
    "Host": describe_host,
}


def describe(group: Group, target: Target) -> Kernel:
    if group.form is Form.ATTENTION:
        return Attention(group, target).kernel()
    for op in group.ops:
        if op.primitive.name in _BY_PRIMITIVE:
            return _BY_PRIMITIVE[op.primitive.name](group, target)
    return describe_transposition(group, target) or describe_rows(group, target)
