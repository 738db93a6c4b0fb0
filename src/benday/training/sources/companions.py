"""The files that a text decoder needs beside it: its settings, tokenizer and chat template."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from benday import files
from benday.errors import InputError
from benday.runtime.feeds import Interface

_GENAI = "genai_config.json"
_NAMES = (
    *(_GENAI, "config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)


def of_decoder(model: Path | None, interface: Interface) -> list[Path]:
    """There are none unless the model generates text."""
    if model is None:
        return []
    start = model.absolute().parent
    # The hub keeps models under onnx/, and all else above that.
    for folder in (start, start.parent) if start.name == "onnx" else (start,):
        found = {name: folder / name for name in _NAMES if (folder / name).is_file()}
        has_past = any(name.startswith("past") for name in interface.ports)
        if _GENAI in found or "generation_config.json" in found:
            return list(found.values())
        if "config.json" in found:
            return list(found.values()) if has_past else []
    return []


def copy_beside(sources: Sequence[Path], model: Path) -> None:
    """A file that is already there stays: the user may have edited it."""
    for source in sources:
        target = model.parent / source.name
        if target.exists():
            continue
        try:
            contents = source.read_bytes()
            if source.name == _GENAI:
                settings = json.loads(contents)
                settings["model"]["decoder"]["filename"] = model.name
                contents = json.dumps(settings, indent=4).encode()
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"the model is saved, but {str(source)!r} cannot be copied beside it: {error}",
                hint="copy that file yourself",
            ) from error
        with files.replaced(target, [source]) as file:
            file.write(contents)
