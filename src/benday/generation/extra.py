"""The packages that text needs and tokens do not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benday.errors import UnsupportedError


@contextlib.contextmanager
def text_extra() -> Iterator[None]:
    """Surrounds their imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"text needs the package {error.name!r}, which is not installed",
            hint="install benday[text], or call `tokens`, which needs no tokenizer",
        ) from None
