"""The layout of Hugging Face's cache.

`REPO/snapshots/REVISION/NAME` is a link to `REPO/blobs/ID`, which is the file, or leads on to
`blobs/XX/ID` in a store that all repositories of the cache share. Paths here hold no links.
"""

from __future__ import annotations

import re
from pathlib import Path

_STORE_MARKER = ".huggingface-shared-blobs"
_REPOSITORY = re.compile(r"/(models|datasets|spaces|kernels)--[^/]+/(snapshots|blobs|refs)/")


def cache_sharing(path: Path) -> Path | None:
    """The cache in whose shared store this file lies."""
    store = path.parent.parent
    shared = re.fullmatch("[0-9a-f]{2}", path.parent.name) and (store / _STORE_MARKER).is_file()
    return store.parent if shared else None


def is_cached(path: Path) -> bool:
    """Whether a file at this path would pass for one that was downloaded."""
    return bool(_REPOSITORY.search(str(path)) or cache_sharing(path))
