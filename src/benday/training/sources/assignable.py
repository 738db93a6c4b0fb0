"""Which of the constants that are not trained may be given new values."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from benday.errors import InputError, suggestion
from benday.ir.types import is_float
from benday.training.sources import OnnxSource, Source
from benday.training.weights import operands
from benday.training.weights.ties import Tie

_EDIT = "to change it, edit the model with benday.Builder"


def require_assignable(names: Collection[str], source: Source, ties: Mapping[str, Tie]) -> None:
    for name in names:
        if name not in source.stored_names():
            hint = suggestion(name, list(source.stored_names()))
            raise InputError(f"there is no weight named {name!r}", hint)
        if name in ties:
            hint = f"it follows {ties[name].table!r}"
            raise InputError(f"{name!r} is a copy, and cannot be set alone", hint)
        if isinstance(source, OnnxSource) and not is_float(dtype := source.stored(name)[0].dtype):
            raise InputError(f"{name!r} cannot be set: it holds {dtype.name}, not floats", _EDIT)
    # Lowerings build such operands into the shapes and kernels, as the file has them.
    for node in source.model.graph.nodes if names and isinstance(source, OnnxSource) else ():
        for position, name in enumerate(node.inputs):
            if name in names and node.operator != "BatchNormalization":
                reason = operands.why_setting(node, position)
                if reason or node.operator == "Range":
                    reason = reason or f"it gives the size of {node.describe()}"
                    raise InputError(f"{name!r} cannot be set: {reason}", _EDIT)
