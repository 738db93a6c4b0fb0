"""Reading a run's batches: in step with the other ranks, and checked against its record."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benday.training.batches import NO_ROWS, Batch, checksum_of
from benday.training.fitting.starts import Start


@dataclass
class Reader:
    start: Start

    def epoch(self, first: int) -> Iterator[Batch]:
        """`first` is the number of the run's batches before it."""
        run, data = self.start.run, self.start.training
        random = np.random.default_rng([self.start.seed, run.first_step + first])
        shuffles, skip = run.settings.get("shuffle"), run.batches - first
        batches = self._announced(data.epoch(random if shuffles else None, skip))
        return self._verified(batches) if data.is_stream and not first else batches

    def _announced(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches of all ranks end together, and one rank's failure is every rank's."""
        while True:
            taken: list[Batch] = []

            def take(taken: list[Batch] = taken) -> bool:
                taken += itertools.islice(batches, 1)
                return bool(taken)

            if not any(self.start.session._together("the next batch", take)):
                return
            yield taken[0] if taken else NO_ROWS

    def _checksummed(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
        """Each batch with a checksum of all so far, which is the same on every rank."""
        total, together, shard = 0, self.start.session._together, self.start.given.shard
        for batch in batches:
            parts = together("a checksum", lambda: checksum_of(batch.whole, 0))  # noqa: B023
            total = zlib.crc32(repr(parts[:1] if shard else parts).encode(), total)
            yield batch, total

    def _verified(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A stream's first pass, which is compared with the run's as far as that has come."""
        run, refusal = self.start.run, self.start.refusal
        known, count = run.streamed, 0
        for count, (batch, total) in enumerate(self._checksummed(batches), 1):
            if count == known and total != run.stream_checksum and self._repeats(count, total):
                raise refusal(f"the data's first {count} batches are not those that it had")
            if count > known:
                if known and count <= run.batches:
                    raise refusal(f"its data had {known} batches, but now has more")
                run.streamed, run.stream_checksum = count, total
            yield batch
        if count < known:
            raise refusal(f"its data had at least {known} batches, but now has {count}")

    def _repeats(self, count: int, total: int) -> bool:
        """A loader that shuffles or augments at random differs each time, and is still the same."""
        if isinstance(self.start.given.data, Iterator):
            return True
        again = self._checksummed(self._announced(self.start.training.epoch()))
        return any(total == each for _, each in itertools.islice(again, count - 1, count))
