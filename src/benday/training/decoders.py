"""A decoder's inputs: those that a training step can do without, and masks that it misreads."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.runtime.feeds import Interface
from benday.runtime.ports import Port

TOKENS = ("input_ids", "inputs_embeds")
MASK = "attention_mask"
_LENGTHS, _BIAS = 5, 10
"""Places among the inputs of a GroupQueryAttention."""

# The nodes cannot tell these from an attention's past. A convolution's state is made as a sliding
# window of keys is, and a file that is only trained may have no output that continues a past.
_ENCODER_KEYS = re.compile(r"\.encoder\.|_cross")
_FIXED_STATE = re.compile("conv|recurrent|ssm")


def tokens_among(names: Container[str]) -> str | None:
    """The input that holds the text, as ids or as embeddings."""
    return next((name for name in TOKENS if name in names), None)


def require_right_padding(graph: ModelGraph, values: Mapping[str, Array]) -> None:
    """GroupQueryAttention is told only how many ones a row has, and takes them for its first."""
    tokens, mask = tokens_among(values), values.get(MASK)
    # After a past, new tokens do follow the padding of earlier ones.
    if tokens is None or mask is None or mask.ndim != 2 or mask.shape != values[tokens].shape[:2]:
        return
    rows, _ = np.nonzero((mask[:, :-1] == 0) & (mask[:, 1:] != 0))
    for node in counting_nodes(graph) if rows.size else ():
        raise InputError(
            f"row {rows[0]} of {misread_padding(node)}",
            hint='pad rows at their ends, as a tokenizer does with padding_side="right"',
        )


def counting_nodes(graph: ModelGraph) -> Iterator[ModelNode]:
    for node in graph.nodes:
        if node.operator != "GroupQueryAttention" or any(node.inputs[_BIAS : _BIAS + 1]):
            continue
        if any(MASK in x.reads for x in graph.needed(node.inputs[_LENGTHS : _LENGTHS + 1])):
            yield node


def misread_padding(node: ModelNode) -> str:
    return (
        f"{MASK!r} has padding before a token, but {node.describe()} only counts the mask's ones, "
        "so it would attend to that padding"
    )


def left_out(
    interface: Interface, values: Mapping[str, Array], may_predict: bool = True
) -> dict[str, Array]:
    """Values for those of them that are not fed, as when a text is read from its start.

    A model with no past is a decoder only if it has logits, and the loss `may_predict` tokens.
    """
    tokens = tokens_among(values)
    if tokens is None or values[tokens].ndim < 2:
        return {}
    pasts = [port for port in interface.inputs if port.name.startswith("past")]
    if any(port.name in values and values[port.name].size for port in pasts):
        return {}
    if not (pasts or (may_predict and any(port.name == "logits" for port in interface.outputs))):
        # An encoder's positions need not count from 0: RoBERTa's begin at 2.
        return {}
    batch, length = values[tokens].shape[:2]
    usual = {
        "position_ids": np.tile(np.arange(length), (batch, 1)),
        "cache_position": np.arange(length),
        "use_cache_branch": np.zeros(1),
        "num_logits_to_keep": np.zeros(()),
        # No token of a decoder sees the padding after it. An encoder must be told of it.
        **({MASK: np.ones((batch, length))} if pasts else {}),
    }
    found = {
        port.name: usual[port.name].astype(port.dtype)
        for port in interface.inputs
        if port.name in usual and (port.shape is None or len(port.shape) == usual[port.name].ndim)
    }
    labels = interface.port(tokens).shape or (None,)
    if "use_cache_branch" not in interface.ports:
        # Only a merged decoder makes the encoder's keys itself. Others would attend to nothing.
        pasts = [port for port in pasts if not _ENCODER_KEYS.search(port.name)]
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
    # A hybrid model's layers without attention have a state of fixed size, which starts as zeros.
    lengths = 0 if _FIXED_STATE.search(past.name) else 1
    if sum(not isinstance(size, int) for size in sizes) != lengths:
        return None
    return [size if isinstance(size, int) else 0 for size in sizes]
