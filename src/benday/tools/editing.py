"""The changes that `benday train` makes to a model: an open batch, a new head, and metadata."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import benday
from benday.tools.feeds import element_type
from benday.tools.models import CLASSES, Model
from benday.tools.terminal import shape_text

_HEAD = re.compile(r"(new_)*head\.(weight|bias)")
"""As `replace_head` names them: with one more `new_` than any that stay."""


class Edited(NamedTuple):
    model: Any
    predictions: Sequence[str]
    new_weights: Sequence[str]


def edit(
    model: Model,
    open_batch: bool,
    head: int | None,
    pools: bool,
    metadata: Mapping[str, Any],
    notes: list[str],
) -> Edited:
    """`head` is the width of a new one, which with `pools` gives one prediction for a row."""
    if not (open_batch or head or metadata):
        return Edited(model.path, model.predictions, ())
    builder, predictions, new_weights = benday.Builder(model.path), model.predictions, []
    if open_batch:
        builder.open_batch()
    if head:
        predictions = [_new_head(builder, model, head, pools, notes)]
        names = (each.name for each in builder.graph.initializer if _HEAD.fullmatch(each.name))
        stem = max((name.rpartition(".")[0] for name in names), key=len)
        new_weights = [f"{stem}.weight", f"{stem}.bias"]
    proto = builder.model
    stale = {*metadata, *[CLASSES] * bool(head)}
    entries = {each.key: each.value for each in proto.metadata_props if each.key not in stale}
    entries |= {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    del proto.metadata_props[:]
    for key, value in entries.items():
        proto.metadata_props.add(key=key, value=value)
    return Edited(proto, predictions, new_weights)


def _new_head(builder: Any, model: Model, width: int, pools: bool, notes: list[str]) -> str:
    features = model.prediction
    # A head that scores each position would need a label for each.
    if features is None and not (pools and len(model.predicted_shape) == 3):
        try:
            return str(builder.replace_head(width))
        except benday.ModelError:
            dtype = element_type(next(iter(model.outputs.values())))
            if dtype is None or "float" not in dtype.name:
                raise
    if features is None and model.predicts_tokens:
        raise benday.InputError(
            "the model scores each token, and a new head would read those scores",
            hint="name the hidden state before its last product with --prediction",
        )
    features = features or next(iter(model.outputs))
    dtype, shape = builder.dtype(features), list(builder.shape(features) or ())
    depth = shape[2] if len(shape) == 3 else shape[1] if len(shape) in (2, 4) else None
    if not isinstance(depth, int) or dtype is None or "float" not in dtype.name:
        raise benday.InputError(
            f"a new head needs a known number of features, but {features!r} is {shape_text(shape)}",
            hint="name a tensor of floats with --prediction",
        )
    notes.append(f"the new head reads {'the mean of ' * (len(shape) > 2)}{features!r}")
    rows = _pooled(builder, features, len(shape), dtype, "attention_mask" in model.inputs)
    builder.keep([rows])
    builder.remove_output(rows)
    stem = "head"
    while f"{stem}.weight" in builder or f"{stem}.bias" in builder:
        stem = f"new_{stem}"
    # As PyTorch draws a linear layer, and the same in a run that is resumed.
    drawn = np.random.default_rng(0).uniform(-1, 1, (width, depth)) / math.sqrt(depth)
    weight = builder.weight(f"{stem}.weight", drawn.astype(dtype))
    bias = builder.weight(f"{stem}.bias", np.zeros(width, dtype))
    logits = builder.op.Gemm(rows, weight, bias, transB=1, name=stem)
    return str(builder.output(logits, None if "logits" in builder else "logits"))


def _pooled(builder: Any, features: str, rank: int, dtype: np.dtype[Any], is_masked: bool) -> str:
    """The mean over positions, by operators that are the same in every opset."""
    op = builder.op
    if rank == 3 and is_masked:
        mask = op.Reshape(op.Cast("attention_mask", to=dtype), np.array([0, 1, -1]))
        count = op.MatMul(mask, op.Transpose(mask, perm=[0, 2, 1]))
        features = op.MatMul(op.Div(mask, count), features)
    elif rank == 3:
        features = op.GlobalAveragePool(op.Transpose(features, perm=[0, 2, 1]))
    elif rank == 4:
        features = op.GlobalAveragePool(features)
    return str(op.Flatten(features))
