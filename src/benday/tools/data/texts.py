"""A table's texts as the tokens that a classifier takes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import benday
from benday.extras import extra
from benday.tools.data.reading import (
    Reading,
    beside,
    listed,
    read_settings,
    read_text,
)
from benday.tools.data.table import Table
from benday.tools.feeds import Array, element_type
from benday.tools.models import Model

_USUAL_LENGTH = 512
_NO_LIMIT = 1 << 20
"""transformers writes 10^30 for a tokenizer that has none."""
_TEXTS_AT_ONCE = 1024
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

Row = dict[str, Array]


class TextEncoder:
    """Gives the inputs of a model that classifies a text, or a pair."""

    def __init__(self, model: Model, reading: Reading) -> None:
        path = _tokenizer_file(model, reading.tokenizer)
        with extra("text", "text"):
            import tokenizers
        mend = "copy it again from the original model"
        description = read_text(path, "utf-8", mend)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # The library raises nothing narrower.
            raise benday.ModelError(f"{str(path)!r} is no tokenizer: {error}", mend) from None
        self._fields = {name: FIELDS[name] for name in model.inputs if name in FIELDS}
        if "input_ids" not in self._fields:
            if len(model.inputs) != 1:
                raise benday.InputError(
                    f"none of the inputs {listed(list(model.inputs))} is named 'input_ids'",
                    hint="tokenize the texts yourself, and give the arrays in a .npz file",
                )
            self._fields = dict.fromkeys(model.inputs, "ids")
        self._dtypes = {name: element_type(model.inputs[name]) for name in self._fields}

        settings = read_settings(path.with_name("tokenizer_config.json"))
        config = read_settings(beside(model.path, "config.json"))
        stated = [settings.get("model_max_length"), config.get("max_position_embeddings")]
        limits = [x for x in stated if isinstance(x, int) and 0 < x < _NO_LIMIT]
        usual = min(limits, default=None)
        self._length = most_tokens(model, usual, reading.max_length) or _USUAL_LENGTH
        token = settings.get("pad_token")
        candidates = [
            config.get("pad_token_id"),
            (self._tokenizer.padding or {}).get("pad_id"),
            self._tokenizer.token_to_id(token) if isinstance(token, str) else None,
        ]
        filler = next((x for x in candidates if isinstance(x, int) and x >= 0), 0)
        self.pad = {name: filler if field == "ids" else 0 for name, field in self._fields.items()}
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._length)

    def rows(self, table: Table, columns: Sequence[str], notes: list[str]) -> list[Row]:
        is_pair = len(columns) == 2
        if self._length <= self._tokenizer.num_special_tokens_to_add(is_pair):
            raise benday.InputError(
                f"{self._length} token(s) leave no room for a text", "raise --max-length"
            )
        parts = [_texts(table, name) for name in columns]
        texts, rows, cut = list(zip(*parts)) if is_pair else parts[0], list[Row](), []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for each in self._tokenizer.encode_batch(texts[start : start + _TEXTS_AT_ONCE]):
                if not each.ids:
                    cause = "which has no tokens"
                    raise table.fault(len(rows), columns[0], cause, "leave the row out")
                if each.overflowing:
                    cut.append(len(rows))
                fields = self._fields.items()
                rows.append({x: np.array(getattr(each, y), self._dtypes[x]) for x, y in fields})
        note_cut(table, cut, self._length, notes)
        return rows


def _tokenizer_file(model: Model, given: Path | None) -> Path:
    if given is not None:
        return given / "tokenizer.json" if given.is_dir() else given
    if (path := beside(model.path, "tokenizer.json")) is None:
        raise benday.InputError(
            f"there is no tokenizer.json beside {str(model.path)!r}",
            hint="copy it from the original model, or name it with --tokenizer",
        )
    return path


def most_tokens(model: Model, context: int | None, given: int | None) -> int | None:
    """In a row."""
    tokens = model.inputs.get("input_ids") or next(iter(model.inputs.values()))
    most = next((x for x in tokens.shape[1:2] if isinstance(x, int)), context)
    if given and most and given > most:
        raise benday.InputError(f"the model takes {most} tokens at most", "lower --max-length")
    return given or most


def _texts(table: Table, name: str) -> list[str]:
    texts = []
    for row, cell in enumerate(table.column(name).tolist()):
        try:
            if not isinstance(cell, str | int | float):
                raise ValueError
            # JSON can spell half of a character.
            texts.append(str(cell).strip().encode().decode())
        except ValueError:
            raise table.fault(row, name, "which is no text", "mend it, or choose --text") from None
    return texts


def note_cut(table: Table, rows: Sequence[int], length: int, notes: list[str]) -> None:
    if rows:
        notes.append(f"cut {len(rows)} row(s) to {length} tokens, first {table.where(rows[0])}")
