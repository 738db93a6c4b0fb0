"""The errors that a user can cause."""

from __future__ import annotations

from collections.abc import Sequence


class Error(RuntimeError):
    """Something that the user can mend. `hint` says how."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class ModelError(Error):
    """The model or graph is malformed."""


class NotOnnxError(ModelError):
    """The bytes do not parse as a model."""


class ShapeError(ModelError):
    """The shapes of an op's operands do not fit together."""


class UnsupportedError(Error):
    """The model is valid, but asks for something that Benday cannot do."""

    nodes: tuple[tuple[str, str, str], ...] = ()
    """(node, operator, reason) for each unsupported operator, if those are the cause."""


class InputError(Error):
    """A feed or an argument is wrong."""


class CheckpointError(Error):
    """A checkpoint is damaged or belongs to another model."""


class StoppedError(Error):
    """A run was asked to stop, and did."""


def suggestion(name: object, known: Sequence[str]) -> str:
    """The hint for a name that is none of those known."""
    import difflib

    known = list(dict.fromkeys(known))
    if len(known) <= 8:
        return f"use one of {known}"
    close = difflib.get_close_matches(str(name), known)
    return f"did you mean one of {close}?" if close else f"the names begin with {known[:8]}"
