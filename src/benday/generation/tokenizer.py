"""From text to tokens, and from a stream of tokens to whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benday.errors import InputError, ModelError
from benday.extras import extra
from benday.generation.configuration import read_text

with extra("text", "text", "call `tokens`, which needs no tokenizer"):
    import tokenizers

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ModelError(
                f"there is no file {str(path)!r}, which turns text into tokens",
                hint="copy it from the original model, or call `tokens`, which needs none",
            )
        description = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(
                f"{str(path)!r} is no tokenizer: {error}",
                hint="copy it again from the original model, or upgrade `tokenizers`",
            ) from None
        # A file may ask for either, and would cut or pad a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.located(text, add_special_tokens=add_special_tokens)[0]

    def located(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """The tokens, and where in `text` each ends. One that the tokenizer adds ends at 0."""
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not text: {error}", "give it in UTF-8") from None
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(encoding.ids), [end for _, end in encoding.offsets]

    def pieces(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to those `before`, each character as soon as it is whole."""
        # Decoders drop a space at the start of a text, so each piece is decoded behind the last.
        decode, last, pending = self._tokenizer.decode, list(before), []
        shown, piece = len(decode(last)), ""
        for token in tokens:
            pending.append(token)
            piece = decode(last + pending)[shown:]
            if piece and not piece.endswith(_REPLACEMENT):
                yield piece
                last, pending = pending, []
                shown, piece = len(decode(last)), ""
        if piece:
            yield piece
