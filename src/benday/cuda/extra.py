"""The packages of the extra `cuda`."""

from __future__ import annotations

from benday.caching.identity import installed_versions
from benday.errors import UnsupportedError


def missing(package: str) -> UnsupportedError:
    return UnsupportedError(
        f"a CUDA device needs the package {package}, which is not installed",
        hint="pip install 'benday[cuda]', on Linux",
    )


def triton_version() -> str:
    """Without importing Triton. PyTorch's own builds of it have another name."""
    versions = installed_versions(("triton", "pytorch_triton"))
    if not versions:
        raise missing("triton")
    return ", ".join(versions)
