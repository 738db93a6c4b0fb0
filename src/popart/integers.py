"""Gradients of an integer loss, by way of the same computation in float64."""

from __future__ import annotations

from collections.abc import Sequence

from benday import Tensor, ops
from benday.ops.control import reapply
from popart.errors import popart_exception

_SELECTING = {"Gather": slice(1), "Scatter": slice(2), "Where": slice(1, 3)}
"""The operands that are values, and not indices or conditions."""
_OF_VALUES = (
    "Identity StopGradient Cast Reshape Transpose Slice Broadcast Concat Pad "
    "Add Sub Mul Div Neg Abs Max Min ReduceSum ReduceMax ReduceMin"
)


def shadows(losses: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """A float for each integer that the losses are computed from, themselves included."""
    graph, wanted, chosen = losses[0].graph, set(losses), []
    for op in reversed(graph.needed_ops(wanted)):
        values = op.inputs[_SELECTING.get(op.type, slice(None))]
        if wanted.isdisjoint(op.outputs) or any(x.dtype.kind not in "iu" for x in values):
            continue
        if op.type not in (*_SELECTING, *_OF_VALUES.split()):
            raise popart_exception(
                f"the loss is an integer, and node {' '.join(op.nodes[:1])!r} has no gradient for "
                "integers; cast its inputs to FLOAT"
            )
        chosen.append(op)
        wanted.update(values)
    made = {op.result for op in chosen}
    found = {x: ops.cast(x, "float64") for x in sorted(wanted - made, key=lambda x: x.name)}
    for op in reversed(chosen):
        inputs, part = list(op.inputs), _SELECTING.get(op.type, slice(None))
        inputs[part] = [found[x] for x in inputs[part]]
        is_cast = op.type == "Cast"
        found[op.result] = ops.identity(inputs[0]) if is_cast else reapply(op, graph, inputs)[0]
    return found
