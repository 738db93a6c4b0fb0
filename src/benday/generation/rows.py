"""`TextFolder`: from texts and chats to the rows that train a language model."""

from __future__ import annotations

import bisect
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError, ModelError, UnsupportedError
from benday.generation.folder import read_folder

if TYPE_CHECKING:
    from benday.generation.chat import Messages
    from benday.ir.types import Array

_IGNORED = -100
_FORMS = 'give {"messages": [...]}, {"text": "..."} or {"prompt": "...", "completion": "..."}'

Labelled = tuple[list[int], list[bool]]
"""Tokens, and whether each counts in the loss."""


class TextFolder:
    """A language model's folder, as `TextGenerator` takes it, for training that model."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = read_folder(folder)

    @property
    def model(self) -> Path:
        """The file to train."""
        return self._folder.prompt_model or self._folder.model

    @property
    def context(self) -> int:
        """The most tokens that the model takes."""
        return self._folder.context

    def row(self, example: Mapping[str, Any]) -> dict[str, Array]:
        """`input_ids`, `attention_mask` and `labels`, for `CrossEntropy(..., shift=1)`.

        The example has `messages`, of which the assistant's count in the loss; or a `prompt` and
        a `completion`, which counts; or a `text`, all of which does. So does the stop token.
        """
        if not isinstance(example, Mapping):
            raise InputError(f"an example cannot be {example!r:.60}", _FORMS)
        prompt, completion, tools = map(example.get, ("prompt", "completion", "tools"))
        if example.get("messages") is not None:
            tokens, counted = self._chat(example["messages"], 0, tools)
        elif isinstance(prompt, list) and isinstance(completion, list):
            tokens, counted = self._chat(prompt + completion, len(prompt), tools)
        elif isinstance(prompt, str) and isinstance(completion, str):
            tokens, counted = self._continuation(prompt, completion)
        elif prompt is None and completion is None and isinstance(example.get("text"), str):
            tokens, counted = self._continuation("", example["text"])
        else:
            raise InputError(f"{dict(example)!r:.80} is no text, chat or completion", _FORMS)
        ids = np.array(tokens, np.int64)
        labels = np.where(counted, ids, _IGNORED)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}

    def _continuation(self, prompt: str, completion: str) -> Labelled:
        stops = self._folder.stop_tokens
        if not stops:
            raise ModelError(
                f"{str(self._folder.path)!r} names no token that ends a text",
                hint="give a model that generates text, with eos_token_id in its configuration",
            )
        tokens, ends = self._folder.tokenizer.located(prompt + completion, add_special_tokens=True)
        counted = [end > len(prompt) for end in ends]
        if not any(counted):
            raise InputError("the text to learn is empty", hint="leave this example out")
        if tokens[-1] in stops:
            return tokens, [*counted[:-1], True]
        return [*tokens, min(stops)], [*counted, True]

    def _chat(self, messages: Messages, first: int, tools: Any) -> Labelled:
        """An answer is what a generator must produce: from its prompt to a stop token."""
        render = functools.partial(self._folder.template.render, tools=tools)
        whole = render(messages, prompts=False)
        tokens, ends = self._folder.tokenizer.located(whole, add_special_tokens=False)
        counted, limit = [False] * len(tokens), len(tokens)
        for turn in reversed(range(max(first, 1), len(messages))):
            if messages[turn]["role"] != "assistant":
                continue
            prompt = render(messages[:turn])
            # A prompt may end with what a finished answer lacks, such as the start of a thought.
            if not whole.startswith((prompt, render(messages[:turn], prompts=False))):
                raise self._unstable(turn)
            shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
            start = bisect.bisect_right(ends, len(shared))
            answered = render(messages[: turn + 1], prompts=False)
            if is_prefix := whole.startswith(answered):
                limit = bisect.bisect_right(ends, len(answered))
            stops = (n + 1 for n in range(start, limit) if tokens[n] in self._folder.stop_tokens)
            if (end := next(stops, limit if is_prefix else None)) is None:
                raise self._unstable(turn)
            if messages[turn].get("weight") != 0:
                counted[start:end] = [True] * (end - start)
            limit = start
        if not any(counted):
            raise InputError(
                f"the chat has no answer to learn: its roles are {[x['role'] for x in messages]}",
                hint='add a message whose role is "assistant"',
            )
        return tokens, counted

    def _unstable(self, turn: int) -> UnsupportedError:
        return UnsupportedError(
            f"cannot tell where message {turn} lies in the text: the chat template of "
            f"{str(self._folder.path)!r} rewrites earlier messages when later ones follow",
            hint="give each answer as a prompt and a completion, in the template's form",
        )
