"""The inputs of a decoder that a training step can do without."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from benday.ir.types import Array
from benday.runtime.feeds import Interface, Port

_TOKENS = ("input_ids", "inputs_embeds")


def left_out(interface: Interface, values: Mapping[str, Array]) -> dict[str, Array]:
    """Values for those of them that are not fed, as when a text is read from its start."""
    tokens = next((values[name] for name in _TOKENS if name in values), None)
    if tokens is None or tokens.ndim < 2:
        return {}
    pasts = [port for port in interface.inputs if port.name.startswith("past")]
    if any(port.name in values and values[port.name].size for port in pasts):
        return {}
    batch, length = tokens.shape[:2]
    usual = {
        "position_ids": np.tile(np.arange(length), (batch, 1)),
        "cache_position": np.arange(length),
        "use_cache_branch": np.zeros(1),
        "num_logits_to_keep": np.zeros(()),
        # No token of a decoder sees the padding after it. An encoder must be told of it.
        **({"attention_mask": np.ones((batch, length))} if pasts else {}),
    }
    found = {
        port.name: usual[port.name].astype(port.dtype)
        for port in interface.inputs
        if port.name in usual and (port.shape is None or len(port.shape) == usual[port.name].ndim)
    }
    labels = interface.port(next(name for name in _TOKENS if name in values)).shape or (None,)
    for port in pasts:
        shape = _empty_shape(port, labels[0], batch, interface.head_sizes.get(port.name))
        if shape is not None:
            found[port.name] = np.zeros(shape, port.dtype)
    return {name: value for name, value in found.items() if name not in values}


def _empty_shape(
    past: Port, batch_label: int | str | None, batch: int, head_size: int | None
) -> list[int] | None:
    """None unless the length is the one size that the file and the tokens leave open."""
    sizes = list(past.shape or ())
    if len(sizes) < 3:
        return None
    rows = sizes.index(batch_label) if batch_label in sizes else 0
    if not isinstance(sizes[rows], int):
        sizes[rows] = batch
    sizes[-1] = head_size or sizes[-1]
    if sum(not isinstance(size, int) for size in sizes) != 1:
        return None
    return [size if isinstance(size, int) else 0 for size in sizes]
