"""The JSON and text files in a model's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benday.errors import ModelError

Value = TypeVar("Value")

_MEND = "mend the file, or download or export the model again"
_KINDS = {bool: "true or false", dict: "an object", int: "an integer", str: "a string"}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}", _MEND) from None
    except UnicodeError as error:
        raise ModelError(f"{str(path)!r} is not text: {error}", "save it as UTF-8") from None


class Configuration(NamedTuple):
    """An object in a JSON file. A null is the same as an absent key."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""

    @staticmethod
    def read(path: Path) -> Configuration:
        """It is empty if there is no such file."""
        try:
            values = json.loads(read_text(path)) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{str(path)!r} is not JSON: {error}", _MEND) from None
        if not isinstance(values, dict):
            raise ModelError(f"{str(path)!r} must hold a JSON object", _MEND)
        return Configuration(path, values)

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.fault(key, _KINDS[kind])
        return value

    def section(self, key: str) -> Configuration:
        return Configuration(self.path, self.get(key, dict) or {}, f"{self.prefix}{key}.")

    def size(self, *spellings: str) -> int | None:
        """The first of these keys that is there."""
        for key in spellings:
            if (value := self.get(key, int)) is not None:
                if value < 1:
                    raise self.fault(key, "positive")
                return value
        return None

    def tokens(self, key: str) -> list[int]:
        value = self.values.get(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in listed):
            raise self.fault(key, "an integer or a list of them")
        return listed

    def fault(self, key: str, wanted: str) -> ModelError:
        found = f"{json.dumps(self.values.get(key)):.60}"
        return ModelError(
            f"{str(self.path)!r}: {self.prefix}{key} must be {wanted}, not {found}", _MEND
        )
