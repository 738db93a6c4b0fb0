"""The folder in which `fit` keeps a run's latest checkpoint."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benday.errors import InputError
from benday.training.checkpoints import checkpoint_facts
from benday.training.resuming import SETTINGS

if TYPE_CHECKING:
    from benday.training.session import TrainingSession

_INTERVAL_SECONDS = 60
_LARGEST_SHARE_OF_TIME = 0.05


class RunFolder:
    """It holds one file, which each save replaces. Only rank 0 needs to see it."""

    def __init__(self, session: TrainingSession, path: Path) -> None:
        self.path, self._session, self._file = path, session, path / "checkpoint.safetensors"
        self._due = time.monotonic() + _INTERVAL_SECONDS

    def open(self) -> dict[str, Any] | None:
        """Make it if need be. The result is the facts of its checkpoint, if it has one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make the folder {str(self.path)!r} for checkpoints: {error.strerror}",
                hint="name a folder; a checkpoint's file is for load_checkpoint",
            ) from error
        self._session._builder.source.require_harmless(self._file)
        return checkpoint_facts(self._file) if self._file.exists() else None

    def load(self) -> None:
        self._session.load_checkpoint(self._file)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self) -> None:
        started = time.monotonic()
        self._session.save_checkpoint(self._file)
        seconds = time.monotonic() - started
        self._due = started + max(_INTERVAL_SECONDS, seconds / _LARGEST_SHARE_OF_TIME)


def update_settings(session: TrainingSession) -> dict[str, str]:
    """Loading would silently undo a script's change to one of these."""
    builder, optimizer = session._builder, session.optimizer
    settings = {name: getattr(builder, name) for name in SETTINGS}
    settings |= optimizer._stored() if optimizer else {}
    return {name: str(value) for name, value in settings.items()}
