"""The files in `page/` and a report's facts, joined into one page that needs no network."""

from __future__ import annotations

import base64
import hashlib
import json
import string
from importlib import resources
from typing import Any

_SCRIPTS = ("facts", "widgets", "state", "overview", "memory", "answers", "kernels", "main")
"""They share one scope, and each uses only those before it."""


def render(facts: dict[str, Any]) -> str:
    script = "".join(_read(f"{name}.js") for name in _SCRIPTS)
    return string.Template(_read("report.html")).substitute(
        style=_read("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can close the element that holds it.
        data=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")
