"""The boundary between the portable layers and a back end, and the table of devices."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from benday.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from benday.ir.types import Array, Bytes
    from benday.memory.executable import Executable, Footprint
    from benday.memory.placement import KernelSummary, Placement
    from benday.options import Options
    from benday.passes.stages import Stage

DEVICES = {
    "cpu": "benday.cpu.backend:CpuBackend",
    "cuda": "benday.cuda.backend:on_gpu",
    "cuda-emulator": "benday.cuda.backend:on_emulator",
}
"""For each device's name, what makes its back end, which is imported on first use.

It is called with the session's number of threads, and the number in a name such as "cuda:1".
"""
TARGETS = "benday.cpu.jit:host_target", "benday.cuda.target:CudaTarget"
"""What gives a target of each kind, without a device."""
_NUMBERED = re.compile(r"(cuda):([0-9]{1,4})")


class Target(Protocol):
    """What is compiled for. The cache keys programs by its `repr`."""

    @property
    def rewrites(self) -> Sequence[str]:
        """Those rules of its stages that `Options.rewrites` can switch off."""

    def stages(self) -> Sequence[Stage]:
        """From a simplified `Ir` to groups. Only this call may import the compiler."""


class Block(Protocol):
    """Bytes on the device, which only its back end can read or write."""

    @property
    def size(self) -> int: ...

    def part(self, start: int, size: int) -> Self:
        """Some of the same bytes. It keeps them alive."""


class Generated(NamedTuple):
    """A program's code, of which the slow part is still to be done."""

    kernels: Sequence[KernelSummary]
    """One for each launch of the plan, in order."""
    build: Callable[[], Any]
    """Gives `Executable.code`. Meanwhile the runtime packs the weights, on another thread."""


class Patch(NamedTuple):
    """Changes some formulas' values in launch arguments."""

    apply: Callable[[Sequence[int]], None]
    limits: Mapping[int, int]
    """By formula, the largest value that those arguments serve."""


class Loaded(Protocol):
    """A program's code on the device, linked to its weights and variables."""

    def bind(self, footprint: Footprint, threads: int) -> Any:
        """The launch arguments for one set of shapes, which only this object reads."""

    def patch(self, arguments: Any, formulas: Sequence[int], values: Sequence[int]) -> Patch:
        """For arguments that only the caller uses, and in which `formulas` have these values."""

    def timed(self, arguments: Any, timers: Array) -> Any:
        """Arguments whose runs add each kernel's nanoseconds and launches to its timers' row."""

    def run(
        self, arguments: Any, inputs: Sequence[Array], offered: Mapping[int, Array] | None = None
    ) -> list[Array]:
        """Fresh outputs. Several threads may be here at once, unless the program has variables.

        In place of a fresh one, it may write and return the dense array that is `offered` for that
        position, if the type and shape fit. Those overlap nothing.

        A failed check raises its `Check.error`, and a host op its own exception. Those, Ctrl-C
        and `stopping.check`, may end a run only before the step `Plan.commit`.
        """


OwnBlock = TypeVar("OwnBlock", bound=Block)


class Backend(Protocol[OwnBlock]):
    """Compiles for one device, and holds its memory. Each session has one of its own."""

    most_threads: int
    shares_memory: bool
    """Whether `download` and `mapped` give the block's own bytes, and timers count during a run."""

    @property
    def target(self) -> Target: ...

    @property
    def capacity(self) -> int:
        """The device's memory, in bytes."""

    def compile(self, placement: Placement, options: Options) -> Generated: ...

    def load(
        self, executable: Executable, weights: Sequence[OwnBlock], variables: Sequence[OwnBlock]
    ) -> Loaded:
        """The blocks come in the order of `Placement.weights` and `Placement.variables`."""

    def allocate(self, size: int) -> OwnBlock:
        """Aligned bytes with no particular contents."""

    def upload(self, data: Bytes) -> OwnBlock:
        """A block with these contents. Nobody writes to either, so it need not be a copy."""

    def download(self, block: OwnBlock) -> Bytes:
        """The contents, for reading before the block next changes."""

    def mapped(self, block: OwnBlock, *, discard: bool = False) -> AbstractContextManager[Bytes]:
        """The contents, for changing. With `discard`, the caller will overwrite them all."""


@runtime_checkable
class Accelerator(Backend[OwnBlock], Protocol):
    """A back end whose programs also take, and fill when offered, a `DeviceArray` of its blocks."""

    dlpack_device: tuple[int, int]

    @property
    def dlpack_stream(self) -> int | None:
        """The one that the owner of a tensor makes it ready for."""

    def borrow(self, address: int, size: int, owner: Any) -> OwnBlock:
        """Another library's memory, once it is ready. The block keeps `owner` alive."""

    def address(self, block: OwnBlock) -> int: ...

    def clear(self, blocks: Sequence[OwnBlock]) -> None:
        """Fill them with zeros."""

    def copy(self, pairs: Sequence[tuple[OwnBlock, OwnBlock]]) -> None:
        """Each pair is a destination and a source of one size."""


def has_gpu_driver() -> bool:
    """Whether the extra `cuda` and NVIDIA's driver are installed. It starts no GPU."""
    try:
        pkgutil.resolve_name("benday.cuda.driver:bindings")()
    except UnsupportedError:
        return False
    return True


def open_device(name: str, threads: int = 1) -> Backend[Any]:
    numbered = _NUMBERED.fullmatch(name) if isinstance(name, str) else None
    if not (numbered or (isinstance(name, str) and name in DEVICES)):
        raise InputError(
            f"there is no device named {name!r}",
            hint=f"use {' or '.join(map(repr, DEVICES))}; the second GPU is 'cuda:1'",
        )
    kind, *number = numbered.groups() if numbered else [name]
    backend: Backend[Any] = pkgutil.resolve_name(DEVICES[kind])(threads, *map(int, number))
    return backend
