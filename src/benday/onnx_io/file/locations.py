"""Where a model's external data may lie. A model must not get at other files of its reader."""

from __future__ import annotations

import os
from pathlib import Path

from benday.hub import cache_sharing


def data_path(model: Path, location: str) -> Path | None:
    """The file that `location` names for the model at this path, or None if it is out of bounds."""
    folder, real_model = _real(model.parent), _real(model)
    named = model.parent / location
    path, model_is_shared = _real(named), cache_sharing(real_model) is not None
    if path.is_relative_to(folder):
        return path
    if path.is_relative_to(real_model.parent) and not model_is_shared:
        return path
    # A shared store holds other models too, so only a link in the model's folder may lead there.
    if not _real(named.parent).is_relative_to(folder):
        return None
    if cache := cache_sharing(path):
        return path if real_model.is_relative_to(cache) else None
    if model_is_shared and model.is_symlink():
        own_blobs = _real((model.parent / model.readlink()).parent)
        return path if path.parent == own_blobs else None
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
