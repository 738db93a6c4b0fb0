"""The kernel generators. `generate` picks the one for a group."""

from __future__ import annotations

import re
from collections.abc import Callable

from benday.cuda.codegen.builder import kernel_of
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.elements import generate_elements
from benday.cuda.kernels.products.attention import FusedAttention, PartialAttention
from benday.cuda.kernels.products.attention_gradient import AttentionGradient
from benday.cuda.kernels.products.convolution import Conv, FilterGradient
from benday.cuda.kernels.products.matmul import MatMul
from benday.cuda.kernels.products.panels import BlockMatMul, generate_lookup
from benday.cuda.kernels.rows import Rows
from benday.cuda.kernels.scans import generate_running_total
from benday.cuda.kernels.sorting import generate_first_equal, generate_top_indices
from benday.cuda.kernels.trees import generate_tree_scores
from benday.cuda.kernels.updates import generate_update
from benday.cuda.target import CudaTarget
from benday.ops.groups import Form, Group

_BY_PRIMITIVE: dict[str, Callable[[Group, CudaTarget], CudaKernel]] = {
    "Scatter": generate_update,
    "UpdateSlice": generate_update,
    "CumSum": generate_running_total,
    "CumProd": generate_running_total,
    "FirstEqual": generate_first_equal,
    "TopIndices": generate_top_indices,
    "TreeScores": generate_tree_scores,
    "MatMul": lambda group, target: MatMul(group, target).kernel(),
    "ByteMatMul": lambda group, target: MatMul(group, target).kernel(),
    "BlockMatMul": lambda group, target: BlockMatMul(group, target).kernel(),
    "Conv": lambda group, target: Conv(group, target).kernel(),
    "ByteConv": lambda group, target: Conv(group, target).kernel(),
    "ConvFilterGradient": lambda group, target: FilterGradient(group, target).kernel(),
    "PartialAttention": lambda group, target: PartialAttention(group, target).kernel(),
    "AttentionGradient": lambda group, target: AttentionGradient(group, target).kernel(),
    "BlockGather": generate_lookup,
}

_GUARD = "    if tl.load(failure) != 0:\n        return\n"


def generate(group: Group, target: CudaTarget, *, guarded: bool = False) -> CudaKernel:
    """If `guarded`, it does nothing after a failure."""
    if all(tensor.size == 0 for tensor in group.results):
        return kernel_of(group, "elements", [])
    kernel = _generator(group)(group, target)
    return kernel._replace(launches=list(map(_guarded, kernel.launches))) if guarded else kernel


def _generator(group: Group) -> Callable[[Group, CudaTarget], CudaKernel]:
    if group.form is Form.ATTENTION:
        return lambda group, target: FusedAttention(group, target).kernel()
    for op in group.ops:
        if op.primitive.name in _BY_PRIMITIVE:
            return _BY_PRIMITIVE[op.primitive.name]
    if group.form is Form.ROWS:
        return lambda group, target: Rows(group, target).kernel()
    return generate_elements


def _guarded(launch: Launch) -> Launch:
    source = launch.source
    text = re.sub(rf"def {source.name}\(.*\):\n", lambda header: header[0] + _GUARD, source.text)
    return launch._replace(source=source.changed(text=text))
