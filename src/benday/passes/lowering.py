"""Applies a back end's rules, which restate ops as those that it has fast kernels for.

This follows differentiation and simplification, which are better served by the plain forms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benday.ir.editing import prune, redirect, substitute
from benday.ir.graph import Ir, Tensor
from benday.ops.views import AFTER
from benday.passes.sensitivity import Sensitivity


class Rule(NamedTuple):
    function: Callable[..., Tensor | None]
    """Gives what replaces an op's result, or None."""
    changes_rounding: bool = False
    """Another order of a sum does not count: ONNX fixes none, and exact sums stay exact."""


def apply_rules(ir: Ir, rules: Sequence[Rule], *context: object) -> None:
    """Each op gets the first rule that fits. A rule is called with the op and the `context`."""
    sensitivity = Sensitivity()
    sensitivity.analyze(ir.main)
    for graph in ir.graph_schedule():
        before, graph.ops = graph.ops, []
        replaced: dict[Tensor, Tensor] = {}
        exact = {op for op in before if not sensitivity.allows_rounding(op)}
        for op in before:
            if op.primitive is AFTER:
                # Its place in the order of ops now says all that its second operand did.
                op.replace_input(1, op.inputs[0])
            redirect([op], replaced)
            with graph, ir.origin(*op.nodes):
                allowed = (rule for rule, rounds in rules if not (rounds and op in exact))
                first, tried = len(graph.ops), ((rule(op, *context), rule) for rule in allowed)
                new, rule = next((each for each in tried if each[0] is not None), (None, None))
            if new is None:
                graph.ops.append(op)
            else:
                replaced[op.result], new.name = new, op.result.name
                if ir.trace and rule:
                    ir.trace.replaced(rule.__name__.lstrip("_"), [op], graph.ops[first:], [new])
        substitute(graph, replaced)
        prune(graph)
    ir.folding = False
