"""What the back end asks of a device. A GPU and the emulator differ in nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from benday.cuda.kernel import Source
    from benday.cuda.target import CudaTarget
    from benday.ir.types import Array, Bytes


class DeviceBlock(NamedTuple):
    """A `device.Block`."""

    address: int
    size: int
    owner: Any
    """The memory is freed when this is gone."""

    def part(self, start: int, size: int) -> DeviceBlock:
        return DeviceBlock(self.address + start, size, self.owner)


class Dispatch(NamedTuple):
    """A launch with all its numbers."""

    function: Any
    blocks: int
    """At least one."""
    arguments: Array
    """An int64 for each parameter of the source."""


class Graph(Protocol):
    """Some launches, one after the other, that start with one call."""

    def update(self, position: int, dispatch: Dispatch) -> None:
        """Give a launch other numbers, from the next start on. Its function stays."""


class Stream(Protocol):
    """A queue of work. The host's arrays must be left alone until `wait` returns."""

    @property
    def handle(self) -> int | None:
        """What DLPack calls it."""

    def upload(self, address: int, data: Bytes) -> None: ...

    def download(self, data: Bytes, address: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def fill(self, address: int, size: int, byte: int) -> None: ...

    def launch(self, dispatch: Dispatch) -> None: ...

    def time(self, dispatch: Dispatch) -> int:
        """Launch, wait, and give the nanoseconds."""

    def replay(self, graph: Any) -> None: ...

    def wait(self) -> None: ...


class Device(Protocol):
    """One for the whole process. All that it makes is used only within `active`."""

    name: str
    target: CudaTarget
    capacity: int
    dlpack_device: tuple[int, int]

    def active(self) -> AbstractContextManager[object]: ...

    def available(self) -> int:
        """The bytes that are free."""

    def allocate(self, size: int) -> DeviceBlock | None:
        """None if there is no room."""

    def pin(self, size: int) -> Bytes | None:
        """Memory of the host that copies are fast with, or None if there is no room."""

    def stream(self) -> Stream: ...

    def load(self, sources: Sequence[Source], on_disk: bool) -> list[Any]:
        """A function for each."""

    def graph(self, dispatches: Sequence[Dispatch]) -> Graph: ...
