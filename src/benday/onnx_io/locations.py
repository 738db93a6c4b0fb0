"""Where a model's external data may lie. A model must not get at other files of its reader."""

from __future__ import annotations

import os
import re
from pathlib import Path

_STORE_MARKER = ".huggingface-shared-blobs"


def data_path(model: Path, location: str) -> Path | None:
    """The file that `location` names for the model at this path, or None if it is out of bounds.

    Hugging Face's cache holds links: `REPO/snapshots/REVISION/NAME` leads to `REPO/blobs/ID`, which
    is the file, or leads on to `blobs/XX/ID` in a store that all repositories of the cache share.
    """
    folder, real_model = _real(model.parent), _real(model)
    named = model.parent / location
    path, model_is_shared = _real(named), _cache_sharing(real_model) is not None
    if path.is_relative_to(folder):
        return path
    if path.is_relative_to(real_model.parent) and not model_is_shared:
        return path
    # A shared store holds other models too, so only a link in the model's folder may lead there.
    if not _real(named.parent).is_relative_to(folder):
        return None
    if cache := _cache_sharing(path):
        return path if real_model.is_relative_to(cache) else None
    if model_is_shared and model.is_symlink():
        own_blobs = _real((model.parent / model.readlink()).parent)
        return path if path.parent == own_blobs else None
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _cache_sharing(path: Path) -> Path | None:
    """The cache in whose shared store this file lies."""
    store = path.parent.parent
    shared = re.fullmatch("[0-9a-f]{2}", path.parent.name) and (store / _STORE_MARKER).is_file()
    return store.parent if shared else None
