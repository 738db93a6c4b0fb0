"""What a session reads from the items of a data set, and whether those are rows or batches."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.runtime.ports import Port
from benday.training import decoders, feeding
from benday.training.batches import Feeds
from benday.training.step_builder import StepBuilder


@dataclass(frozen=True)
class Schema:
    """The columns that a step can be fed."""

    ports: Mapping[str, Port]
    inputs: list[str]
    required: list[str]
    """Those inputs that the loss cannot do without."""
    supplied: list[str]
    """Those that a decoder can do without, but that its data often has."""
    targets: list[str]
    """Those of the loss's targets that are no inputs."""

    @staticmethod
    def of(builder: StepBuilder) -> Schema:
        source, interface = builder.source, builder.source.interface
        inputs, token = [port.name for port in interface.inputs], np.zeros((1, 1))
        supplied = {x for name in inputs for x in decoders.left_out(interface, {name: token})}
        optional = supplied | {x.name for x in interface.inputs if x.wrappers[:1] == ("optional",)}
        needed = source.inputs_for(builder.reads.names)
        return Schema(
            interface.ports,
            inputs,
            [name for name in needed if name not in optional],
            [name for name in ("attention_mask", "position_ids") if name in supplied],
            feeding.targets(builder),
        )

    def knows(self, name: str) -> bool:
        return name in self.ports or name in self.targets

    def is_sequence(self, name: str) -> bool:
        return name in self.ports and "seq" in self.ports[name].wrappers

    def shape(self, name: str) -> tuple[int | str | None, ...] | None:
        """A batch's, if the model declares it."""
        return self.ports[name].shape if name in self.ports and not self.is_sequence(name) else None

    def named(self, item: Any, what: str) -> Feeds:
        """A row's or a batch's values by name. `what` is the item, in words for a message."""
        if isinstance(item, Mapping):
            return item
        usual = [*self.required, *self.targets]
        if len(usual) == 1 and hasattr(item, "__array__"):
            return {usual[0]: item}
        if not isinstance(item, list | tuple):
            raise InputError(
                f"{what} must be a dict of values by name, or a tuple of {usual}, not a "
                f"{type(item).__name__}",
                hint='give whole arrays as a dict, such as {"x": images, "labels": labels}',
            )
        if (fields := getattr(item, "_fields", ())) and set(usual) <= set(fields):
            return dict(zip(fields, item, strict=True))
        if item and isinstance(item[0], Mapping):
            rest = [name for name in usual if name not in item[0]]
            if len(rest) == len(item) - 1:
                return {**item[0], **dict(zip(rest, item[1:], strict=True))}
        given = [[*self.required, *self.supplied[:n]] for n in range(len(self.supplied) + 1)]
        for inputs in (*given, self.inputs):
            if len(inputs) + len(self.targets) == len(item):
                names = [*sorted(inputs, key=self.inputs.index), *self.targets]
                return dict(zip(names, item, strict=True))
        raise InputError(
            f"{what} has {len(item)} values, but a step takes {len(usual)}: {usual}",
            hint="give those in this order, or give dicts",
        )

    def columns(self, row: Feeds) -> list[str]:
        """Those that are fed. Rows often keep what they were made from, such as their text."""
        if others := [name for name in row if not self.knows(name)]:
            wanted = [*self.required, *self.targets]
            if missing := [name for name in wanted if name not in row]:
                raise InputError(
                    f"the rows lack {missing}, and have {others}, which the model does not take",
                    hint=f"give each row {wanted}: rename its columns, or tokenize its text",
                )
            message = f"the columns {others} are left out: they are no inputs and no targets"
            warnings.warn(message, UserWarning, stacklevel=2)
        return [name for name in row if self.knows(name)]

    def is_row(self, item: Feeds, sized: bool, padded: bool) -> bool:
        """Whether the data's first item is one example, or else a batch of them.

        `sized` and `padded` say whether the caller gave `batch_size` and `pad`.
        """
        ranks = {name: rank_of(value) for name, value in item.items() if self.knows(name)}
        lacking = {x: len(shape) - rank for x, rank in ranks.items() if (shape := self.shape(x))}
        as_row, as_batch = ([x for x in lacking if lacking[x] == axes] for axes in (1, 0))
        if as_row and as_batch:
            raise InputError(
                f"cannot tell whether the data holds rows or batches: in its first item, "
                f"{as_batch[0]!r} has the batch's axis, but {as_row[0]!r} has not",
                hint=f"their inputs have the shapes {list(self.shape(as_batch[0]) or ())} and "
                f"{list(self.shape(as_row[0]) or ())}; a row lacks the first axis of each",
            )
        if as_row or as_batch:
            return bool(as_row)
        if padded or (self.required and not ranks.keys() & self.required):
            # The check of a row's columns says best what an item without any input lacks.
            return True
        lengths = {len(item[x]) if ranks[x] else None for x in ranks if self.shape(x) != ()}
        if sized and len(lengths) == 1 and None not in lengths and not lacking:
            raise InputError(
                "cannot tell whether the data holds rows or batches: the model declares no ranks "
                "for its inputs, and the first item could be either",
                hint="for batches, leave batch_size out; for rows, add pad={}",
            )
        return sized and (len(lengths) > 1 or None in lengths)


def rank_of(value: Any) -> int:
    """By first elements, since the rows of a batch may differ in length."""
    if isinstance(value, list | tuple | range):
        return 1 + (rank_of(value[0]) if value else 0)
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.size:
        return value.ndim + rank_of(value.flat[0])
    return int(value.ndim if hasattr(value, "ndim") else np.ndim(value))
