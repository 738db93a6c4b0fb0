"""`benday cache`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

import benday.cache
from benday.tools import terminal
from benday.tools.parameters import Json


class Action(enum.StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.SHOW,
    as_json: Json = False,
) -> None:
    """Show or clear the cache of compiled programs."""
    before = benday.cache.usage()
    if action is Action.CLEAR:
        benday.cache.clear()
    folder, usage = benday.cache.folder(), benday.cache.usage()
    if as_json:
        terminal.print_json({"folder": str(folder), **usage._asdict()})
        return
    if action is Action.CLEAR:
        terminal.say(f"Freed {terminal.size(max(0, before.bytes - usage.bytes))}")
    terminal.say(
        f"{folder}: {usage.entries} files, {terminal.size(usage.bytes)} "
        f"of at most {terminal.size(usage.limit)}"
    )
