"""Which outputs a state feeds back to which inputs, and the shapes that those start with."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from benday.errors import InputError, suggestion
from benday.onnx_io.pairs import Pair
from benday.runtime.feeds import Interface
from benday.runtime.ports import Port

_USUAL_NAMES = (
    ("past_key_values", "present"),
    ("past", "present"),
    ("_in$", "_out"),
    ("^in_", "out_"),
    ("^([hc])_?0?$", r"\1n"),
    ("^([hc])_?0?$", r"\1_n"),
    ("^state$", "stateN"),
    *(("^", prefix) for prefix in ("new_", "next_", "updated_")),
)
"""Substitutions that turn an input's name into its output's."""
_LENGTHS = re.compile("(past|cache|kv).*(seq|len)|^past$", re.IGNORECASE)


def chosen_pairs(interface: Interface, given: Mapping[str, str] | None) -> tuple[Pair, ...]:
    """`given` maps inputs to outputs. Without it, they are found by their names."""
    outputs = {port.name: port for port in interface.outputs}
    names = _usual_pairs(interface, outputs) if given is None else given
    if not isinstance(names, Mapping) or not names:
        raise InputError(
            "no input and output have names that pair them"
            if given is None
            else f"pairs cannot be {given!r:.60}",
            hint="give pairs={input: output}",
        )
    others = (port for port in interface.inputs if port.name not in names)
    fed_labels = {label for port in others for label in port.shape or ()}
    pairs = []
    for source, name in names.items():
        if not isinstance(name, str) or name not in outputs:
            hint = suggestion(name, list(outputs))
            raise InputError(f"the model has no output named {name!r}", hint)
        past, present = interface.port(source), outputs[name]
        if past.wrappers or present.wrappers or present.dtype not in (None, past.dtype):
            raise InputError(
                f"output {name!r} is a {present.info.type}, and input {source!r} a "
                f"{past.info.type}",
                hint="pair tensors of one type",
            )
        pair = interface.growing.get((source, name))
        if pair is None or pair.axis is None or not past.shape:
            pair = Pair(source, name, _axis_by_labels(past, present, fed_labels))
        else:
            pair = pair._replace(axis=pair.axis % len(past.shape))
        pairs.append(pair)
    return tuple(pairs)


def _usual_pairs(interface: Interface, outputs: Mapping[str, Port]) -> dict[str, str]:
    return {
        port.name: name
        # A merged decoder returns empty tensors for the encoder's keys once it has been given them.
        for port in interface.inputs
        if ".encoder." not in port.name
        for pattern, replacement in reversed(_USUAL_NAMES)
        if (name := re.sub(pattern, replacement, port.name, count=1)) in outputs
        if name != port.name
    }


def _axis_by_labels(past: Port, present: Port, fed_labels: set[Any]) -> int | None:
    """The one axis whose size is named as a past's length is, and otherwise in the output.

    That the names differ is no evidence: many exporters give each open size a name of its own.
    """
    axes = [
        axis
        for axis, (before, after) in enumerate(zip(past.shape or (), present.shape or ()))
        if isinstance(before, str) and before != after and before not in fed_labels
        if not isinstance(after, int)
        if _LENGTHS.search(before) or f" {before} " in f" {after} "
    ]
    return axes[0] if len(axes) == 1 else None


def first_shape(
    interface: Interface, pair: Pair, capacity: int, fed: Mapping[str, Sequence[int]]
) -> list[int]:
    """An open size is that of the same name among the shapes that are `fed`."""
    known = {
        label: size
        for name, given in fed.items()
        for label, size in zip(interface.port(name).shape or (), given)
        if isinstance(label, str)
    }
    port = interface.port(pair.input)
    sizes = [known.get(x) if isinstance(x, str) else x for x in port.shape or ()]
    if pair.axis is not None:
        batches = (given[0] for given in fed.values() if len(given) > 1)
        sizes[0] = sizes[0] or next(batches, None)
        sizes[-1] = sizes[-1] or interface.head_sizes.get(pair.input)
        sizes[pair.axis] = (sizes[pair.axis] or capacity) if pair.fixed else 0
    shape = [size for size in sizes if size is not None]
    if port.shape is None or port.dtype is None or len(shape) < len(sizes):
        raise InputError(
            f"the file and the feeds leave the shape of {pair.input!r} open: {port.info.shape}",
            hint="feed its first value in the state's first run; a cache may have no rows",
        )
    return shape
