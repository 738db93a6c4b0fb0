"""Which of the variables of an `Ir` are weights."""

from __future__ import annotations

from collections.abc import Sequence

from benday.ir.graph import Ir, Tensor
from benday.ir.loops import invariant_inputs
from benday.ir.types import is_float
from benday.ops.elementwise import CAST
from benday.ops.indexing import GATHER
from benday.ops.views import IDENTITY
from benday.training.weights.usage import ONLY_TARGET, SCALAR, UNUSED, Origin, Verdict, WeightUsage


def usage_in_ir(
    ir: Ir, ends: Sequence[Tensor], targets: Sequence[Tensor], stopped: Sequence[Tensor] = ()
) -> WeightUsage:
    main = ir.main
    live, reached = set(main.needed_ops(ends)), set(ends).difference(stopped)
    for op in reversed(main.ops):
        if not reached.isdisjoint(op.outputs):
            reached.update(x for x in op.inputs if x not in stopped)
    for_targets = {*targets, *(x for op in main.needed_ops(targets) for x in op.inputs)}
    usage = WeightUsage(statistics=list(main.updates), normalizes_batches=bool(main.updates))
    for name, variable in main.variables.items():
        readers = [op for op in variable.uses if op in live]
        if name in main.updates:
            verdict = Verdict("the graph writes it", False)
        elif not is_float(variable.dtype):
            verdict = Verdict(f"it holds {variable.dtype.name}, not floats", False)
        elif not readers and variable not in ends:
            verdict = Verdict(ONLY_TARGET if variable in for_targets else UNUSED, False)
        elif variable not in reached:
            verdict = Verdict("stop_gradient keeps every gradient from it", False)
        else:
            verdict = Verdict(None if variable.shape else SCALAR)
        nodes = tuple(node for op in readers for node in op.nodes)
        usage.verdicts[name] = verdict._replace(labels=nodes, table_axis=_table_axis(variable))
        usage.origins[name] = Origin(nodes=tuple(dict.fromkeys(nodes)))
    return usage


def _table_axis(variable: Tensor) -> int | None:
    pending, axes = [variable], set()
    for tensor in pending:
        if tensor in tensor.graph.outputs:
            return None
        for op in dict.fromkeys(tensor.uses):
            inner = [x for x, at in invariant_inputs(op) if op.inputs[at] is tensor]
            if op.primitive in (IDENTITY, CAST) or len(inner) >= op.inputs.count(tensor):
                pending += [x for x in inner or op.outputs if x not in pending]
            elif op.primitive is GATHER and op.attributes["follows"].count(None) == 1:
                axes.add(op.attributes["follows"].index(None))
            else:
                return None
    return axes.pop() if len(axes) == 1 else None
