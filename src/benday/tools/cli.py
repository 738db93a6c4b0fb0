"""The command's entry point, which turns a `benday.Error` into a few lines and an exit status."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import benday
from benday.tools import terminal
from benday.tools.bench import bench
from benday.tools.cache import cache
from benday.tools.check import check
from benday.tools.generate import generate
from benday.tools.report import report
from benday.tools.run import run
from benday.tools.train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (run, generate, check, bench, train, report, cache):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        terminal.say(f"benday {benday.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run and train ONNX models as native code."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        _run(arguments)
    except benday.Error as error:
        if "--json" in arguments:
            # The standard output may be what failed.
            with contextlib.suppress(benday.Error):
                terminal.print_json({"error": terminal.describe_error(error)})
        terminal.complain(f"{terminal.kind_of(error)}: {error}")
        sys.exit(1)
    finally:
        terminal.flush_or_discard(sys.stdout)
        terminal.flush_or_discard(sys.stderr)


def _run(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="benday")
    except OSError as error:
        # Typer prints the help itself. Whatever else writes raises a `benday.Error`.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise terminal.lost_output(error) from error
        raise
