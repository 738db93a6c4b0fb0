"""What a training session adds to the forward pass: gradients, and which values it recomputes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto

import benday
from benday import Tensor, ops
from benday.training.updates.loss_scaling import scaled_seed
from popart import models
from popart.annotations import RECOMPUTE
from popart.enums import GradientTensorTrackingMethod, RecomputationType, RecomputeType
from popart.errors import popart_exception
from popart.models import is_graphcore
from popart.settings import AutomaticLossScalingSettings
from popart.tensors import is_float


def leading_to(graph: GraphProto, loss: str) -> set[str]:
    """The tensors that have a gradient, even if it is zero."""
    reached = {loss}
    for node in reversed(graph.node):
        if not reached.isdisjoint(node.output) and not is_graphcore(node, "Detach"):
            reached.update(models.reads(node))
    return reached


def tracked_by(settings: AutomaticLossScalingSettings, graph: GraphProto) -> list[str]:
    """The tensors whose gradients automatic loss scaling watches, where they are float16."""
    if not settings.enabled:
        return []
    method = GradientTensorTrackingMethod(settings.gradientTensorTrackingMethod).name
    if settings.toTrackTensors is not None or method == "GradientsOfUserSpecifiedTensors":
        if not settings.toTrackTensors:
            raise popart_exception("toTrackTensors must name at least one tensor")
        return list(settings.toTrackTensors)
    products = ("Conv", "MatMul", "Gemm", "MultiConv")
    watched = [x for x in graph.node if method != "ConvAndMatmulGradients" or x.op_type in products]
    return list(dict.fromkeys(name for node in watched for name in node.input if name))


def recomputed_nodes(
    graph: GraphProto,
    described: Mapping[str, tuple[str, Mapping[str, Any]]],
    mode: RecomputationType,
) -> set[str]:
    marks = {node.name: described[node.name][1].get(RECOMPUTE) for node in graph.node}
    manual = {name for name, mark in marks.items() if mark == RecomputeType.Recompute}
    if mode == RecomputationType.NoRecompute:
        return manual
    if manual:
        raise popart_exception("autoRecomputation cannot be combined with nodes marked Recompute")
    chosen = [node.name for node in graph.node]
    if mode == RecomputationType.NormOnly:
        chosen = [node.name for node in graph.node if node.op_type.endswith("Normalization")]
    elif mode != RecomputationType.RecomputeAll:
        # Keeping every root-n-th result stores the least for one extra forward pass.
        interval = math.isqrt(len(chosen)) + 1
        chosen = [name for index, name in enumerate(chosen, 1) if index % interval]
    return {name for name in chosen if marks[name] != RecomputeType.Checkpoint}


def gradients_of(
    losses: Sequence[Tensor],
    scale: Tensor,
    tensors: Sequence[Tensor],
    recomputed: Collection[str],
    shadows: Mapping[Tensor, Tensor],
) -> dict[Tensor, Tensor]:
    """Integers get a gradient too: that of their `shadows` or their casts to float, cast back."""
    casts = {
        x: [y for op in x.uses if op.type == "Cast" for y in op.outputs if is_float(y.dtype)]
        for x in tensors
        if not is_float(x.dtype)
    }
    casts |= {x: [shadows[x]] for x in casts if x in shadows}
    floats = [x for x in tensors if x not in casts] + [y for each in casts.values() for y in each]
    wanted = list(dict.fromkeys(floats))
    seeds = [scaled_seed(loss, scale) for loss in losses]
    results = benday.grad(losses, wanted, seeds, recompute=recomputed, wide=False)
    found = dict(zip(wanted, results))
    for x, converted in casts.items():
        terms = [ops.cast(found[each], np.float32) for each in converted]
        found[x] = ops.cast(sum(terms, x.graph.zeros(np.float32, x.shape)), x.dtype)
    return found
