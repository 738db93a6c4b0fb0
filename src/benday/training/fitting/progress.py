"""The progress of `fit`, on the standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from rich import progress
from rich.console import Console


class Progress(NamedTuple):
    bar: progress.Progress
    task: progress.TaskID

    def show(self, batches: int, text: str) -> None:
        self.bar.update(self.task, completed=batches, description=text)

    def report(self, line: str) -> None:
        self.bar.console.print(line, soft_wrap=True)


@contextlib.contextmanager
def showing(shown: bool, total: int | None) -> Iterator[Progress]:
    stream = cast(IO[str], _Lossy(sys.stderr)) if sys.stderr else None
    console = Console(file=stream, stderr=True, quiet=not shown, highlight=False)
    columns = [*progress.Progress.get_default_columns(), progress.MofNCompleteColumn()]
    with progress.Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        yield Progress(bar, bar.add_task("compiling", total=total))


class _Lossy:
    """Training goes on when nobody reads its progress. At a closed pipe, rich would exit."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
