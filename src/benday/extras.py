"""The packages that only some features need, and that an extra installs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benday.errors import UnsupportedError


@contextlib.contextmanager
def extra(name: str, purpose: str, otherwise: str | None = None) -> Iterator[None]:
    """Surrounds their imports. `otherwise` says how to do without them."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise UnsupportedError(
            f"{purpose} needs the package {package!r}, which is not installed",
            hint=f"install benday[{name}]" + (f", or {otherwise}" if otherwise else ""),
        ) from None
