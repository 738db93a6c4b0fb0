"""From a `Source` to Triton's function."""

from __future__ import annotations

import linecache
import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benday.cuda.kernel import Source

lock = threading.RLock()
"""Held to compile or to interpret. Triton's interpreter patches the language for all threads."""


def define(source: Source) -> Any:
    # Triton reads a function's text back through `inspect`, which looks here first.
    file = f"<benday>/{source.name}.py"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    module: dict[str, Any] = {"__name__": source.name}
    exec(compile(source.text, file, "exec", dont_inherit=True), module)
    return module[source.name]


# A child must not begin with the language half patched.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
