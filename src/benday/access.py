"""Who may read a file that takes the place of others: nobody who could not read those."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

_ACCESS_LIST = "system.posix_acl_access"


def inherit(descriptor: int, path: Path, predecessors: Sequence[Path]) -> None:
    """Open up the file for `path`, which only its owner can read yet, as far as all these are."""
    first = predecessors[0].stat()
    # Anyone may give a file to a group of their own, but only root to another user.
    for owner, group in [(-1, first.st_gid), (first.st_uid, -1)]:
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    group, mode = os.fstat(descriptor).st_gid, 0o777
    for each in predecessors:
        mode &= _mode_for(group, each.stat()) & _reach(each, group, path)
    lists = {_access_list(each) for each in predecessors}
    # Where modes cannot be set, as on FAT, the mount decides for old and new files alike.
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            # The folder's default list may name users whom the old file kept out.
            if _access_list(descriptor):
                os.removexattr(descriptor, _ACCESS_LIST)
            if any(lists):
                # A list's mask shows as the group's bits, so the mode alone would say too much.
                if len(lists) == 1 and (mode, group) == (first.st_mode & 0o777, first.st_gid):
                    os.setxattr(descriptor, _ACCESS_LIST, lists.pop())
                else:
                    mode &= stat.S_IRWXU
        os.fchmod(descriptor, mode)


def _mode_for(group: int, status: os.stat_result) -> int:
    """In a file of another group, members and others change places, so both get what both had."""
    mode = status.st_mode
    return mode if status.st_gid == group else mode & stat.S_IRWXU | (mode & mode >> 3 & 7) * 0o11


def _reach(predecessor: Path, group: int, path: Path) -> int:
    """A link's target may be guarded by folders that do not guard the link."""
    bits = 0o777
    for folder in {*predecessor.resolve().parents} - {*(path.parent.resolve() / "_").parents}:
        mode = _mode_for(group, folder.stat())
        bits &= ~(0 if mode & stat.S_IXGRP else stat.S_IRWXG)
        bits &= ~(0 if mode & stat.S_IXOTH else stat.S_IRWXO)
    return bits


def _access_list(file: Path | int) -> bytes:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(file, _ACCESS_LIST)
    return b""
