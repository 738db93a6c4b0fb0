"""What every form of data offers, and how it is to be cut into batches."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benday.errors import InputError
from benday.training.batches import Batch
from benday.training.data.padding import Pad
from benday.training.data.schema import Schema

_USUAL_SIZE = 32


@dataclass(frozen=True)
class Batching:
    """`batch_size` and `pad` are None unless the caller gave them."""

    schema: Schema
    batch_size: int | None
    pad: Pad | None
    rank: int
    ranks: int
    fixed: int | None
    """The only number of rows that the model takes."""

    @property
    def size(self) -> int:
        return self.batch_size or (self.fixed * self.ranks if self.fixed else _USUAL_SIZE)

    def batches_for(self, rows: int) -> int:
        return -(-rows // self.size)


class Dataset(abc.ABC):
    """Gives a rank its share of each batch."""

    is_table = False
    """Whether its rows can be read in any order."""
    is_stream = False
    """Whether only a pass over the data shows what it holds."""

    @property
    @abc.abstractmethod
    def holds_rows(self) -> bool:
        """If not, it holds batches, which keep their sizes."""

    @property
    @abc.abstractmethod
    def count(self) -> int | None:
        """The number of batches, if that is known."""

    @abc.abstractmethod
    def epoch(self, random: np.random.Generator | None = None, skip: int = 0) -> Iterator[Batch]:
        """A table is shuffled by `random`. It gives its first `skip` batches as empty ones."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """What tells this data from other data, in words for a message."""

    def sample(self) -> list[int]:
        """The checksums of a few rows, if the fingerprint has none."""
        return []

    def split(self, share: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rows to train on, and the share that is held out."""
        raise InputError(
            "a share of an iterable cannot be held out",
            hint="give data of its own as validation, or give a list of rows",
        )
