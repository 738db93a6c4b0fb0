"""ONNX Runtime's error classes, and which of them stands for each of Benday's errors."""

from __future__ import annotations

import os

from benday.errors import (
    Error,
    InputError,
    ModelError,
    NotOnnxError,
    ShapeError,
    StoppedError,
    UnsupportedError,
)

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """A run was stopped, or a node could not take its operands."""


class InvalidArgument(InputError):
    """A feed or an argument is wrong."""


class MissingInputs(InvalidArgument, ValueError):
    """ONNX Runtime reports this one cause as a ValueError."""


class NoSuchFile(ModelError):
    """The model's path leads nowhere."""


class InvalidProtobuf(ModelError):
    """The bytes are no ONNX model."""


class InvalidGraph(ModelError):
    """The model is malformed."""


class NotImplemented(UnsupportedError):
    """Benday cannot do what the model or a setting asks for."""


class UnknownOperators(NotImplemented, InvalidGraph, Fail):
    """ONNX Runtime raises any of the three, by what it knows of the operator and its domain."""


class ModelLoadCanceled(Error):
    """The options' cancellation flag is set."""


# Nothing here has these causes, but programs name the classes in their `except` clauses.
class DeviceReset(Error): ...


class EPFail(Error): ...


class EngineError(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


class RuntimeException(Error): ...


# The first that fits wins.
_COUNTERPARTS: tuple[tuple[type[Error], type[Error]], ...] = (
    (ShapeError, Fail),
    (InputError, InvalidArgument),
    (NotOnnxError, InvalidProtobuf),
    (ModelError, InvalidGraph),
    (UnsupportedError, NotImplemented),
)


def of_loading(error: Error, model: str | bytes | os.PathLike[str]) -> Error:
    if isinstance(error, ModelError):
        if model == b"":
            return InvalidArgument(error.message, error.hint)
        if not isinstance(model, bytes) and not os.path.exists(model):
            return NoSuchFile(error.message, error.hint)
        if not isinstance(model, bytes) and os.path.isdir(model):
            return InvalidProtobuf(error.message, error.hint)
    return translated(error)


def translated(error: Error) -> Error:
    """With the same words."""
    if type(error).__module__ == __name__:
        return error
    if isinstance(error, StoppedError):
        return Fail("the run was stopped by the terminate flag", "clear it to run again")
    if isinstance(error, UnsupportedError) and error.nodes:
        unknown = UnknownOperators(error.message, error.hint)
        unknown.nodes = error.nodes
        return unknown
    kind = next((theirs for ours, theirs in _COUNTERPARTS if isinstance(error, ours)), Fail)
    return kind(error.message, error.hint)
