"""A folder's chat template, rendered as transformers does it."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from benday.errors import InputError, ModelError
from benday.extras import extra
from benday.generation.configuration import Configuration, read_text

with extra("text", "text", "call `tokens`, which needs no template"):
    import jinja2.ext
    import jinja2.nodes
    import jinja2.parser
    import jinja2.sandbox

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = Configuration.read(folder / "tokenizer_config.json")
        older = Configuration.read(folder / "special_tokens_map.json")
        self._special_tokens = _special_tokens(older) | _special_tokens(settings)
        self._path, source = _source(folder, settings)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=self._refuse, strftime_now=time.strftime)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(
                f"the chat template in {str(self._path)!r} is malformed: {error}",
                hint="copy it again from the original model",
            ) from None

    def render(self, messages: Messages, prompts: bool = True, tools: Any = None) -> str:
        """The conversation: with `prompts`, up to where the assistant's next message begins."""
        _check(messages)
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=prompts,
                **self._special_tokens,
            )
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may fail as any does.
            raise ModelError(
                f"the chat template in {str(self._path)!r} failed: {error}",
                hint="check that the messages have the keys and types that it reads",
            ) from None

    def _refuse(self, reason: object) -> NoReturn:
        raise InputError(
            f"the chat template in {str(self._path)!r} refuses these messages: {reason}",
            hint="change their roles or their order",
        )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _source(folder: Path, settings: Configuration) -> tuple[Path, str]:
    path = folder / "chat_template.jinja"
    if path.exists() and (text := read_text(path)):
        return path, text
    source = settings.values.get("chat_template")
    if not source:
        raise ModelError(
            f"{str(folder)!r} has no chat template, in {path.name} or in {settings.path.name}",
            hint="copy it from the original model; one that was not tuned to chat only generates",
        )
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict))
        source = next((x.get("template") for x in named if x.get("name") == "default"), None)
    if not isinstance(source, str):
        raise settings.fault("chat_template", "a string, or a list with a template named default")
    return settings.path, source


def _special_tokens(settings: Configuration) -> dict[str, str]:
    """Such as `bos_token`. Older files have an object for each."""
    spelled = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token")
    }
    return {key: text for key, text in spelled.items() if isinstance(text, str)}


def _check(messages: object) -> None:
    """A template would write a missing key as nothing, and None as a word."""
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"the messages cannot be {messages!r:.60}", f"give a list of {example}")
    for index, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise InputError(
                f"message {index} needs a role and a content, but is {message!r:.60}",
                hint=f"write it as {example}",
            )
