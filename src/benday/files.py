"""Replacing files atomically."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from benday.errors import InputError


@contextlib.contextmanager
def replaced(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk.

    A symbolic link is replaced, not followed: in a model hub's cache, others share its target.
    """
    target = Path(path)
    draft = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {str(target)!r}: {error.strerror or error}",
            hint="check that its folder exists, is writable and has room; an old file is unchanged",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
