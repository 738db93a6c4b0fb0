"""How the processes of one job exchange host arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from benday.errors import InputError
from benday.ir.types import Array

Result = TypeVar("Result")


class Collectives(Protocol):
    """All ranks must make the same calls, in the same order. Arrays are dense.

    Only `together` notices a rank that has failed or gone elsewhere, so it comes before the others.
    """

    rank: int
    size: int
    sharers: int
    """The ranks that have CPUs in common with this one, itself included."""
    may_overlap: bool
    """Whether summing while computing can pay. Within one machine both need the same cores."""

    def together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        """Each rank's result of `action`. If it fails on any rank, this raises on all."""

    def all_reduce(self, arrays: Iterable[Array]) -> None:
        """Replace each array by its sum over the ranks, with the same bits on all."""

    def start_all_reduce(self, array: Array) -> Callable[[], bool]:
        """Begin `all_reduce`. Call the result until it says that the sum is there."""

    def reduce_scatter(self, arrays: Iterable[Array]) -> None:
        """Each array has a row for each rank. Replace this rank's row by its sum over the ranks."""

    def all_gather(self, arrays: Iterable[Array]) -> None:
        """Each array has a row for each rank. Overwrite the other rows with their ranks' own."""

    def broadcast(self, arrays: Iterable[Array]) -> None:
        """Overwrite each array with rank 0's."""

    def gather(self, array: Array) -> list[Array]:
        """Each rank's array on rank 0, and nothing on the others."""

    def scatter(self, arrays: list[Array], into: Array) -> None:
        """Fill an array with this rank's entry of rank 0's list. Other ranks' are empty."""

    def require_equal(self, settings: Sequence[Mapping[str, Any]], hint: str | None = None) -> None:
        """`settings` has an entry for each rank. This alone is not collective."""
        for rank, own in enumerate(settings):
            for name in {**settings[0], **own}:
                if own.get(name) != settings[0].get(name):
                    raise InputError(
                        f"ranks 0 and {rank} differ in {name}: {settings[0].get(name)} "
                        f"against {own.get(name)}",
                        hint=hint or "give every rank the same model and the same settings",
                    )


class SingleProcess(Collectives):
    """A job of one rank, which needs no MPI."""

    rank, size, sharers, may_overlap = 0, 1, 1, False

    def together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        return [action()]

    def all_reduce(self, arrays: Iterable[Array]) -> None:
        """The arrays are their own sums. So it is with the other exchanges in place."""

    reduce_scatter = all_gather = broadcast = all_reduce

    def start_all_reduce(self, array: Array) -> Callable[[], bool]:
        return lambda: True

    def gather(self, array: Array) -> list[Array]:
        return [array]

    def scatter(self, arrays: list[Array], into: Array) -> None:
        into[...] = arrays[0]
