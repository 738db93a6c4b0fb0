"""What training asks of a model."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import TypeAlias

from benday import files
from benday.ir.constants import Constant
from benday.ir.types import TensorType
from benday.training.checksums import checksum

StoredTensor: TypeAlias = tuple[TensorType, Constant]


class _Source(abc.ABC):
    adapter_names: tuple[str, ...] = ()
    """The weights that LoRA has added to the given model."""

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}
        self.identity: str | None = None
        """What stands for the model in the disk cache, if that may hold its programs."""

    @abc.abstractmethod
    def stored(self, name: str) -> StoredTensor: ...

    def require_harmless(self, path: Path) -> None:
        """Refuse to write anything but a model over the files that this one came from."""
        files.require_writable(path)

    def checksum(self, name: str) -> int:
        if name not in self._checksums:
            self._checksums[name] = checksum(self.stored(name)[1].read())
        return self._checksums[name]
