"""The command's subcommands and options."""

from __future__ import annotations

from typing import Annotated

import typer

import benday
from benday.tools import terminal
from benday.tools.bench import bench
from benday.tools.cache import cache
from benday.tools.check import check
from benday.tools.export import export
from benday.tools.generate import generate
from benday.tools.report.command import report
from benday.tools.run import run
from benday.tools.train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (run, generate, check, bench, train, export, report, cache):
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
