"""A table's texts, chats and completions as the rows that train a language model."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import benday
from benday.tools.data.reading import (
    Reading,
    folded,
    listed,
)
from benday.tools.data.table import Table
from benday.tools.data.texts import FIELDS, Row, most_tokens, note_cut
from benday.tools.feeds import element_type
from benday.tools.models import Model

IGNORED = -100
FORMS = (("messages",), ("prompt", "completion"), ("text",))
"""The columns of an example for a language model."""

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")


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
    length = most_tokens(model, folder.context, reading.max_length) or folder.context
    dtypes = {name: element_type(port) for name, port in model.inputs.items() if name in FIELDS}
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
    note_cut(table, cut, length, reading.notes)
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
