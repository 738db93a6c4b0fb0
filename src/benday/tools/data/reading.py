"""What all readers share: the user's options, and text and JSON files."""

from __future__ import annotations

import enum
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import benday

_LONGEST_LIST = 12


class Decimal(enum.StrEnum):
    POINT = "point"
    COMMA = "comma"


@dataclass
class Reading:
    """The options that say how to read the data, and what the readers have to say of it."""

    targets: Sequence[str] = ()
    texts: Sequence[str] = ()
    features: Sequence[str] = ()
    classes: Sequence[str] = ()
    encoding: str = "utf-8"
    decimal: Decimal | None = None
    skip_incomplete: bool = False
    tokenizer: Path | None = None
    max_length: int | None = None
    image_size: str | None = None
    mean: str | None = None
    std: str | None = None
    notes: list[str] = field(default_factory=list)
    """Each choice that a reader made and the user did not."""

    def allow(self, data: str, *names: str) -> None:
        """Refuse the other options, which would be ignored."""
        for option in fields(self):
            value = getattr(self, option.name)
            if value and value != option.default and option.name not in (*names, "notes"):
                flag = {"targets": "target", "texts": "text"}.get(option.name, option.name)
                raise benday.InputError(
                    f"--{flag.replace('_', '-')} is not for {data}", "leave it out"
                )


def folded(name: str) -> str:
    """The same for all the ways in which people type one name."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _LONGEST_LIST} more" if len(names) > _LONGEST_LIST else ""
    return ", ".join(f"{name!r:.60}" for name in names[:_LONGEST_LIST]) + more or "none"


def unreadable(path: Path, error: Exception, hint: str) -> benday.Error:
    cause = getattr(error, "strerror", None) or error
    return benday.InputError(f"cannot read {str(path)!r}: {cause}", hint)


def read_text(path: Path, encoding: str, mend: str) -> str:
    """Without a byte order mark, and with each line ended by a line feed."""
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise unreadable(path, error, "check the path") from error
    except LookupError:
        raise benday.InputError(
            f"there is no text encoding named {encoding!r}", "give one such as cp1252 or utf-16"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise benday.InputError(
            f"{str(path)!r}, line {line}: the byte 0x{error.object[error.start]:02x} is not "
            f"{encoding} text",
            mend,
        ) from None
    except UnicodeError as error:
        raise unreadable(path, error, mend) from error


def read_data_text(path: Path, encoding: str) -> str:
    mend = "save the file as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
    return read_text(path, encoding, mend)


def beside(model: Path, name: str) -> Path | None:
    """A file of the model's folder. The hub keeps models under onnx/, and all else above that."""
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / name for each in folders if (each / name).exists()), None)


def read_settings(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no file."""
    if path is None or not path.exists():
        return {}
    mend = "mend the file, or copy it again from the original model"
    try:
        settings = json.loads(read_text(path, "utf-8", mend))
    except (ValueError, RecursionError) as error:
        raise benday.ModelError(f"{str(path)!r} is not JSON: {error}", mend) from None
    if not isinstance(settings, dict):
        raise benday.ModelError(f"{str(path)!r} must hold a JSON object", mend)
    return settings
