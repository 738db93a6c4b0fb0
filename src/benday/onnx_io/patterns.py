"""Regular expressions as ONNX uses them: those of RE2, with the longest of the first matches."""

from __future__ import annotations

import re
from collections.abc import Iterator

from benday.errors import ModelError

_RUN_OF_LETTERS = re.compile(r"\[(?:\w-\w|\w)+\]\+", re.ASCII)
"""As scikit-learn's words are. Python's engine agrees on these, and lists them ten times faster."""


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decoded(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


class Pattern:
    def __init__(self, text: str) -> None:
        # Every import of a model loads this file, and few have a pattern.
        import re2

        options = re2.Options()
        options.longest_match, options.log_errors = True, False
        try:
            self._compiled = re2.compile(_encoded(text), options)
        except re2.error as error:
            cause = _decoded(error.args[0])
            raise ModelError(
                f"the pattern {text!r} is wrong: {cause}", hint="use RE2's syntax"
            ) from None
        self._run = re.compile(text) if _RUN_OF_LETTERS.fullmatch(text) else None

    def matches_all(self, text: str) -> bool:
        return self._compiled.fullmatch(_encoded(text)) is not None

    def tokens(self, text: str, shortest: int) -> list[str]:
        """The matches of at least `shortest` characters."""
        if self._run is not None:
            return [token for token in self._run.findall(text) if len(token) >= shortest]
        data = _encoded(text)
        return [_decoded(data[start:end]) for start, end, _ in self._spans(data, shortest)]

    def split(self, text: str) -> list[str]:
        """What lies between the matches. ONNX Runtime drops the character after an empty one."""
        data, pieces, position = _encoded(text), [], 0
        for start, _, following in self._spans(data, 0):
            pieces.append(_decoded(data[position:start]))
            position = following
        return [*pieces, _decoded(data[position:])]

    def _spans(self, data: bytes, shortest: int) -> Iterator[tuple[int, int, int]]:
        """Where each match starts and ends, and where the search goes on."""
        position = 0
        while position <= len(data) and (match := self._compiled.search(data, position)):
            start, end = match.span()
            position = start + 1
            # Bytes of the form 10xxxxxx continue a character.
            while position < len(data) and data[position] >> 6 == 2:
                position += 1
            if len(_decoded(data[start:end])) >= shortest:
                position = max(position, end)
                yield start, end, position
