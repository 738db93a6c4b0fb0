"""What each input and output of a decoder's file is for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benday.errors import ModelError, UnsupportedError
from benday.generation.folder import Folder
from benday.runtime.feeds import Interface

if TYPE_CHECKING:
    from benday.ir.types import Array

_ROLES = ("input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep")


class Wiring:
    def __init__(self, interface: Interface, folder: Folder, path: Path) -> None:
        ports = {port.name: port for port in interface.inputs}
        outputs = {port.name: port for port in interface.outputs}
        roles = [folder.names.get(role, role) for role in _ROLES]
        self._ids, self._mask, self._positions, self._branch, self._kept = map(ports.get, roles)
        self.logits = folder.names.get("logits", "logits")
        self.pairs = {
            name: present
            for name in ports
            for present in _presents(name, folder)
            if present in outputs
        }
        """The output that continues each input."""

        hint = "export the model for text generation, or run it with InferenceSession"
        if unknown := [name for name in ports if name not in roles and name not in self.pairs]:
            raise UnsupportedError(
                f"{str(path)!r} has the input {unknown[0]!r}, which a generator cannot fill", hint
            )
        if self._ids is None or self.logits not in outputs:
            missing = f"input {roles[0]!r}" if self._ids is None else f"output {self.logits!r}"
            raise ModelError(f"{str(path)!r} has no {missing}", hint)
        shape = outputs[self.logits].shape or (None,) * 3
        if len(shape) != 3:
            raise ModelError(
                f"{str(path)!r} gives logits of the shape {list(shape)}, "
                "not [batch, tokens, vocabulary]",
                hint,
            )
        self.vocabulary = shape[2] if isinstance(shape[2], int) else folder.vocabulary
        self.is_merged = self._branch is not None
        self.takes_one_token = (self._ids.shape or ())[1:] == (1,)
        self._ones = np.ones((1, 0))
        self.empty_pasts = {
            port.name: np.zeros((1, heads, 0, folder.head_size), port.dtype)
            for port in map(ports.__getitem__, self.pairs)
            if port.shape and len(port.shape) == 4 and isinstance(heads := port.shape[1], int)
            if not isinstance(port.shape[3], int) and port.name not in interface.head_sizes
            if folder.head_size
        }
        """The first values of the caches whose head size only the folder tells."""

    def feeds(self, tokens: list[int], start: int, stop: int) -> dict[str, Array]:
        """To read `tokens[start:stop]` when those before them are cached."""
        assert self._ids is not None
        feeds = {self._ids.name: np.array([tokens[start:stop]], self._ids.dtype)}
        if port := self._mask:
            if (ones := self._ones).size < stop:
                ones = self._ones = np.ones((1, 2 * stop), port.dtype)
            feeds[port.name] = ones[:, :stop]
        if port := self._positions:
            feeds[port.name] = np.arange(start, stop, dtype=port.dtype)[None]
        if port := self._branch:
            feeds[port.name] = np.array([start > 0])
        if port := self._kept:
            feeds[port.name] = np.array(1, port.dtype)
        return feeds


def _presents(name: str, folder: Folder) -> Iterator[str]:
    """The names that the output for an input may have, the surest last."""
    if name.startswith("past"):
        yield re.sub("^past(_key_values)?", "present", name)
    for past, present in folder.pairs.items():
        if found := re.fullmatch(re.escape(past).replace("%d", r"(\d+)", 1), name):
            yield present.replace("%d", found[found.lastindex or 0])
