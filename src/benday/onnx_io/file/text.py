"""ONNX's text formats, which a file's extension selects, as it does for `onnx.load`."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

_IR_VERSION_TAG = b"\x08"
_STARTS = {
    "json": rb'\s*\{\s*"ir_?[vV]ersion"',
    "onnxtxt": rb"\s*<\s*ir_version",
    "textproto": rb"\s*ir_version",
}


def format_named(path: Path) -> str | None:
    """The text format that this name asks for, if any."""
    from onnx.serialization import registry

    name = registry.get_format_from_file_extension(path.suffix)
    return None if name == "protobuf" else name


def format_of(path: Path, head: bytes) -> str | None:
    """The text format of a file that starts with `head`, if any."""
    # A binary model starts with this byte and no text does, which spares importing `onnx`.
    return None if head.startswith(_IR_VERSION_TAG) else format_named(path)


def format_seen(head: bytes) -> str | None:
    """The text format in which a model starts with `head`, whatever its name, if any."""
    return next((name for name, start in _STARTS.items() if re.match(start, head)), None)


def parse(text: bytes, format: str) -> onnx.ModelProto:
    """Raises ValueError for text that is no model."""
    import onnx

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
        try:
            return onnx.load_model_from_string(text, format)
        # The errors of the three parsers share no narrower class.
        except Exception as error:
            cause = error.args[0] if error.args and isinstance(error.args[0], bytes) else None
            words = (cause.decode(errors="replace") if cause else str(error)).split()
            raise ValueError(" ".join(words)[:200]) from None
