"""The command's entry point, which turns a `benday.Error` into a few lines and an exit status."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Sequence

import benday
from benday.launchers import parallel_job
from benday.tools import terminal
from benday.tools.job import ending_job_on_failure


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    is_rank = arguments[:1] == ["train"] and parallel_job() is not None
    with ending_job_on_failure() if is_rank else contextlib.nullcontext():
        _run_and_report(arguments)


def _run_and_report(arguments: list[str]) -> None:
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
    # Here, so that a rank which cannot import something still ends its job.
    from benday.tools.app import app

    try:
        app(arguments, prog_name="benday")
    except SystemExit as stop:
        # Typer takes an EOFError for the end of an answer to a prompt, and drops its text.
        cause = stop.__context__ and stop.__context__.__cause__
        if isinstance(cause, EOFError):
            raise cause from None
        raise
    except OSError as error:
        # Typer prints the help itself. Whatever else writes raises a `benday.Error`.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise terminal.lost_output(error) from error
        raise
