"""An ONNX model as a PyTorch module. This is the only package that imports PyTorch."""

from benday.errors import UnsupportedError


class _MissingExtraError(UnsupportedError, ModuleNotFoundError):
    """Also an ImportError, for programs to which this package is optional."""


try:
    from benday.torch.module import Module
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise _MissingExtraError(
        "benday.torch needs PyTorch, which is not installed", hint="install benday[torch]"
    ) from None

__all__ = ["Module"]
