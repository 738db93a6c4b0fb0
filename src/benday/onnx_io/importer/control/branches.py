"""If, as both branches or as the one that is known to run."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.ir.graph import Tensor
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.control.bodies import (
    body_of,
    if_it_runs,
    inlining_may_help,
    single,
)
from benday.onnx_io.importer.importer import Operand, Scope, only_tensors
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue
from benday.ops.folding import constant_value


def branches_of(node: ModelNode) -> list[ModelGraph]:
    return [body_of(node, name, 0, len(node.outputs)) for name in ("then_branch", "else_branch")]


def lower_if(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    given = scope.tensor(node.inputs[0])
    condition = single(given, "the condition", boolean=True)
    branches = branches_of(node)
    if (
        scope.measurements
        and given.role == "input"
        and given.name in scope.importer.model.graph.inputs
    ):
        # A fed switch, as in a merged decoder, seldom changes. Through an If, the backward pass
        # would repeat the forward pass, and no rewrite could see into the branch.
        raise NeedsValue(given, exact=True)
    if (known := constant_value(condition)) is not None:
        return scope.inner(node, branches[0 if known else 1]).lower_all([])
    try:
        return _both_branches(scope, node, condition, branches)
    except (NeedsPython, NeedsValue) as need:
        if not (scope.measurements and inlining_may_help(scope, need)):
            raise
        holds = scope.measurements.holds(node.outputs, condition)
    return scope.inner(node, branches[0 if holds else 1]).lower_all([])


def _both_branches(
    scope: Scope, node: ModelNode, condition: Tensor, branches: Sequence[ModelGraph]
) -> Sequence[Tensor]:
    graphs = [scope.importer.ir.create_graph(branch.name or node.name) for branch in branches]
    with if_it_runs():
        for branch, graph in zip(branches, graphs):
            results = scope.inner(node, branch, graph).lower_all([])
            graph.outputs = only_tensors(results[: len(node.outputs)])
        return ops.cond(condition, graphs[0], graphs[1])
