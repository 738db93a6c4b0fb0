"""The CPUs, their caches and the memory that this process may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from benday.errors import Error, InputError

_CONTROL_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[int, int]:
    """The bytes of each level of data cache that the system tells of."""
    sizes = {}
    for cache in folder.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((cache / x).read_text().strip() for x in ("level", "type", "size"))
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))) > 0:
                sizes[int(level)] = kibibytes << 10
    return sizes


def usable_cpus(control_groups: Path = _CONTROL_GROUPS, membership: Path = _MEMBERSHIP) -> int:
    """By the affinity mask, and the quota of a container, a service or a batch job."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _groups("cpu", control_groups, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / x).read_text() for x in files).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


@functools.cache
def machine_memory(control_groups: Path = _CONTROL_GROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes of physical memory, or the share of a container, a service or a batch job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _groups("memory", control_groups, membership):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((group / file).read_text()))
    return min(limits)


def require_memory(
    size: int, what: str, error: type[Error] = InputError, capacity: int | None = None
) -> None:
    """Refuse what cannot fit the machine's memory, or a device's `capacity`."""
    capacity = machine_memory() if capacity is None else capacity
    if size > capacity:
        owner = "this machine" if capacity == machine_memory() else "the device"
        raise error(
            f"{what} would take {size >> 20:,} MiB, but {owner} has "
            f"{capacity >> 20:,} MiB of memory",
            hint="use smaller inputs, or check the model's shapes",
        )


def _groups(controller: str, control_groups: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, whose limits all hold.

    Version 2 has one tree, which is listed without controllers. Version 1 has one for each.
    """
    paths = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path))
    for tree in ("", controller):
        own = PurePosixPath(paths[tree].lstrip("/"))
        yield from (control_groups / tree / group for group in (own, *own.parents))
