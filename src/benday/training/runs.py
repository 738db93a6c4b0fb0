"""The record of a run of `fit`, by which it can go on after a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from benday.errors import InputError
from benday.ir.types import Array

_NEW_RUN = (
    "to start a new run from these weights, call fit without resume, or give the command "
    "--start-from CHECKPOINT in place of --resume"
)


@dataclass
class RunRecord:
    """Its fields are a checkpoint's fact "run". What is None was not recorded by version 1."""

    settings: dict[str, Any] = field(default_factory=dict)
    """All that decides which rows a step sees, and what it computes from them."""
    data: dict[str, str] | None = None
    epochs: int | None = None
    first_step: int = 0
    """How many steps the session had taken before."""
    batches: int = 0
    """How many have been trained on, over all epochs."""
    streamed: int = 0
    """How many batches of a stream's first pass `stream_checksum` covers."""
    stream_checksum: int = 0
    finished: bool = False

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What a checkpoint holds of it: plain data, and arrays."""
        return asdict(self), {}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> RunRecord:
        return cls(**facts)

    def difference(self, settings: Mapping[str, Any], data: Mapping[str, str]) -> str | None:
        old, new = {**(self.data or data), **settings, **self.settings}, {**data, **settings}
        for name in {**old, **new}:
            if old.get(name) != new.get(name):
                was, now = (side.get(name, "absent") for side in (old, new))
                return f"{name} was {was}, but now is {now}"
        return None


def cannot_resume(cause: str) -> InputError:
    return InputError(
        f"cannot resume the run: {cause}", hint=f"give what the run had; or, {_NEW_RUN}"
    )
