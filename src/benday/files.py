"""Writing a user's files: whole or not at all, and for no more readers than before.

A file is written as a hidden draft, `.<id>.partial`, and renamed. Its writer holds a lock on the
draft, which the system drops when the process dies. So an unlocked draft is a killed save's.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from benday import access, hub
from benday.errors import InputError

_LONGEST_NAME = 255
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.partial")
_DATA = re.compile(r".*\.[0-9a-f]{12}\.data", re.DOTALL)


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"a {type(path).__name__} is no path", hint="give the file's name")
    return Path(os.fsdecode(path))


def entry(path: Path) -> Path:
    """What `replaced` replaces: the path without links, but for one that it names itself."""
    return Path(os.path.realpath(path.parent), path.name)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `replaced` cannot or must not write."""
    target = as_path(path)
    try:
        folder = Path(os.path.realpath(target.parent, strict=True))
        if hub.is_cached(folder / target.name):
            raise InputError(
                f"cannot write {str(target)!r}: it is in a model hub's cache, where it would pass "
                "for the published revision",
                hint="save to a folder of your own",
            )
        # Renaming would put a file in the place of the device, or of a link such as /dev/stdout.
        if folder == Path("/dev") or _is_special(target):
            raise InputError(
                f"cannot write {str(target)!r}: it is a folder, a device or a pipe",
                hint="name a regular file",
            )
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "its folder is not writable")
    except (OSError, ValueError) as error:
        raise _unwritable(target, error) from error


def make_folder(folder: Path) -> None:
    """Make it, and those above it, unless they exist."""
    if not os.path.lexists(folder):
        make_folder(folder.parent)
        require_writable(folder)
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise _unwritable(folder, error) from error


@contextlib.contextmanager
def replaced(path: str | os.PathLike[str], parts: Sequence[Path] = ()) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk.

    Only those can read it who could read the old file and its `parts`, such as external data.
    A symbolic link is replaced, not followed: others may share its target.
    """
    target = as_path(path)
    require_writable(target)
    try:
        remove_dead_drafts(target.parent)
        with _draft(target, parts) as file:
            yield file
            _sync(file)
            os.replace(file.name, target)
    except OSError as error:
        raise _unwritable(target, error) from error
    # The new name must be on the disk before the caller deletes what the old file needed.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(target.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


@contextlib.contextmanager
def data_beside(draft: BinaryIO, target: Path) -> Iterator[BinaryIO]:
    """A new file, `NAME.<id>.data`, for `draft` to name. It goes if the draft is never renamed."""
    path = Path(draft.name)
    with _created(sibling(target, _data_ending(path)), [path]) as file:
        yield file
        _sync(file)


def remove_dead_drafts(
    folder: Path, remove_data: Callable[[list[Path]], None] | None = None
) -> None:
    """A draft that has data beside it waits for a caller who can tell whether that is in use.

    It may be: a folder that was copied during a save, and again after it, has draft and model.
    """
    for path in folder.glob(".*.partial"):
        if is_draft(path) and path.is_file():
            with contextlib.suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                data = _data_of(path)
                if remove_data:
                    remove_data(data)
                if remove_data or not data:
                    path.unlink()


def is_draft(path: Path) -> bool:
    return bool(_DRAFT.fullmatch(path.name))


def is_data(path: Path) -> bool:
    """Whether this is a name that `data_beside` gives."""
    return bool(_DATA.fullmatch(path.name))


def sibling(path: Path, ending: str) -> Path:
    """`path` with `ending` added. If that is too long for a name, a digest stands for a part."""
    name = os.fsencode(path.name)
    if len(name) + len(ending) <= _LONGEST_NAME:
        return path.parent / (path.name + ending)
    ending = f"-{hashlib.sha256(name).hexdigest()[:8]}{ending}"
    return path.parent / (name[: _LONGEST_NAME - len(ending)].decode(errors="ignore") + ending)


def _is_special(target: Path) -> bool:
    try:
        return not stat.S_ISREG(target.stat().st_mode)
    except FileNotFoundError:
        return False


def _unwritable(target: Path, error: Exception) -> InputError:
    too_long = getattr(error, "errno", None) == errno.ENAMETOOLONG
    return InputError(
        f"cannot write {str(target)!r}: {getattr(error, 'strerror', None) or error}",
        hint="choose a shorter name"
        if too_long
        else "check that its folder exists, is writable and has room; an old file is unchanged",
    )


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def _created(path: Path, predecessors: Sequence[Path]) -> Iterator[BinaryIO]:
    # Access is checked when a file is opened, so it must not be wider even while it is empty.
    mode = 0o600 if predecessors else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if predecessors:
            access.inherit(file.fileno(), path, predecessors)
        yield file


@contextlib.contextmanager
def _draft(target: Path, parts: Sequence[Path]) -> Iterator[BinaryIO]:
    predecessors = [each for each in (target, *parts) if each.exists()]
    while True:
        path = target.parent / f".{uuid.uuid4().hex}.partial"
        try:
            with _created(path, predecessors) as file:
                # On a file system without locks, no draft can be locked to be removed either.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Until it was locked, another save could take it for a dead one.
                if path.exists():
                    yield file
                    return
        except BaseException:
            with contextlib.suppress(OSError):
                # This fails once the draft has been renamed, and its data is then in use.
                path.unlink()
                for data in _data_of(path):
                    data.unlink()
            raise


def _data_of(draft: Path) -> list[Path]:
    return list(draft.parent.glob(f"*{_data_ending(draft)}"))


def _data_ending(draft: Path) -> str:
    return f".{draft.name[1:13]}.data"
