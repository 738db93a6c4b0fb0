"""A table's texts as tokens: to classify them, or to teach them to a language model."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import benday
from benday.extras import extra
from benday.tools.data.reading import (
    Reading,
    beside,
    folded,
    listed,
    read_settings,
    read_text,
)
from benday.tools.data.table import Table
from benday.tools.feeds import Array, element_type
from benday.tools.models import Model

IGNORED = -100
FORMS = (("messages",), ("prompt", "completion"), ("text",))
"""The columns of an example for a language model."""

_USUAL_LENGTH = 512
_NO_LIMIT = 1 << 20
"""transformers writes 10^30 for a tokenizer that has none."""
_TEXTS_AT_ONCE = 1024
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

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
        self._fields = {name: _FIELDS[name] for name in model.inputs if name in _FIELDS}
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
        self._length = _length(model, usual, reading.max_length) or _USUAL_LENGTH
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
        _note_cut(table, cut, self._length, notes)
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


def _length(model: Model, context: int | None, given: int | None) -> int | None:
    """The most tokens in a row."""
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


def _note_cut(table: Table, rows: Sequence[int], length: int, notes: list[str]) -> None:
    if rows:
        notes.append(f"cut {len(rows)} row(s) to {length} tokens, first {table.where(rows[0])}")


def language_rows(table: Table, model: Model, reading: Reading) -> list[Row]:
    """With `labels`, which are IGNORED where the model is not to predict."""
    columns = _example_columns(table, reading)
    if tuple(columns) in FORMS:
        table = table.complete(list(columns.values()), reading)
    if "tools" in table:
        columns["tools"] = "tools"
    if unused := table.others(columns.values()):
        reading.notes.append(f"left out the column(s) {listed(unused)} of {str(table.path)!r}")
    folder = benday.TextFolder(model.path)
    length = _length(model, folder.context, reading.max_length) or folder.context
    dtypes = {name: element_type(port) for name, port in model.inputs.items() if name in _FIELDS}
    cells = {key: table.column(name) for key, name in columns.items()}
    rows, cut = [], []
    for number in range(len(table)):
        try:
            row = folder.row({key: _tidied(key, each[number]) for key, each in cells.items()})
            if not (row["labels"][1:length] != IGNORED).any():
                raise benday.InputError(
                    f"its first {length} tokens hold nothing to learn",
                    hint="shorten its prompt, or raise --max-length",
                )
        except benday.Error as error:
            raise type(error)(f"{table.where(number)}: {error.message}", error.hint) from None
        if len(row["labels"]) > length:
            cut.append(number)
        inputs = {x: row[x][:length].astype(dtypes[x]) for x in row if x in dtypes}
        rows.append({**inputs, "labels": row["labels"][:length].copy()})
    _note_cut(table, cut, length, reading.notes)
    return rows


def _example_columns(table: Table, reading: Reading) -> dict[str, str]:
    """By their keys in an example. Rows of one file may have different forms."""
    if reading.texts:
        keys = ["text"] if len(reading.texts) == 1 else ["prompt", "completion"]
        return dict(zip(keys, reading.texts))
    found = {key: key for form in FORMS if all(x in table for x in form) for key in form}
    if not found:
        raise benday.InputError(
            f"{str(table.path)!r} has no 'messages', 'text', or 'prompt' and 'completion', but "
            f"{listed(table.names)}",
            hint="name the text's column with --text, or the prompt's and then the completion's",
        )
    return found


def _tidied(key: str, cell: Any) -> Any:
    if isinstance(cell, str) and not cell:
        return None
    if isinstance(cell, str) and key in ("messages", "tools"):
        # A cell of a CSV file can only be a string.
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return list(map(_message, cell)) if isinstance(cell, list) and key != "tools" else cell


def _message(written: Any) -> Any:
    """A template would copy a role's spelling, and take a key with a null for one with a value."""
    if not isinstance(written, Mapping):
        return written
    message = {folded(key): value for key, value in written.items() if value is not None}
    if isinstance(role := message.get("role"), str):
        message["role"] = folded(role)
        if message["role"] not in _ROLES:
            # It may be the assistant's, whose words would then not be learned.
            raise benday.InputError(f"a message has the role {role!r}", f"use {listed(_ROLES)}")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in parts):
            raise benday.InputError(f"{parts!r:.80} is more than text", "give a string as content")
        message["content"] = "".join(part["text"] for part in parts)
    return message
