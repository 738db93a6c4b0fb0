"""When `benday train` draws its run, and into what file."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import benday
from benday.files import replaced
from benday.tools import terminal
from benday.tools.job import AgreedExit
from benday.tools.optimizing import Length
from benday.tools.plot.curves import read_curves

ENDINGS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")

_INTERVAL_SECONDS = 60
_LARGEST_SHARE_OF_TIME = 0.02
_GRACE_SECONDS = 30
_LONGEST_NAME = 50


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in ENDINGS:
        raise benday.InputError(
            f"the ending of {str(path)!r} names no format for a plot",
            hint=f"end it in one of {', '.join(ENDINGS)}",
        )
    importlib.import_module("benday.tools.plot.drawing")


class Picture:
    """It is drawn from the log, which has the steps from before a resumption too."""

    def __init__(
        self,
        path: Path,
        log: Path,
        name: str,
        session: Any,
        run: Mapping[str, Any],
        length: Length,
        leads: bool,
    ) -> None:
        """`run` is the checkpoint's fact of that name, if the run is resumed."""
        self._path, self._log, self._name = path, log, terminal.printable(name)
        self._session, self._length, self._leads = session, length, leads
        self._start = run.get("first_step", 0) if run else session.steps
        self._due = time.monotonic() + _INTERVAL_SECONDS

    def after_step(self) -> None:
        """Now and then, for those who watch, and so that a kill too leaves a picture."""
        if self._leads and (started := time.monotonic()) >= self._due:
            # The last drawing reports what is wrong, once the model is safe.
            with contextlib.suppress(benday.Error):
                self._draw("so far")
            seconds = time.monotonic() - started
            self._due = started + max(_INTERVAL_SECONDS, seconds / _LARGEST_SHARE_OF_TIME)

    @contextlib.contextmanager
    def drawn_at_end(self) -> Iterator[None]:
        """An error before the first step leaves an earlier picture as it is."""
        steps = self._session.steps
        try:
            yield
        except (AgreedExit, benday.Error) as end:
            if self._session.steps > steps:
                self._draw_unfinished(is_failure=isinstance(end, benday.Error))
            raise
        if self._leads:
            planned = self._start + self._length.epochs * self._length.batches
            self._draw_last("stopped early" if self._session.steps < planned else "finished")

    def _draw_unfinished(self, is_failure: bool) -> None:
        if self._leads:
            try:
                self._draw_last("failed" if is_failure else "interrupted")
            except benday.Error as error:
                terminal.complain(f"note: there is no new plot: {error.message}")
        elif is_failure:
            # The first rank to exit with an error ends them all. Let that be the one that draws.
            time.sleep(_GRACE_SECONDS)

    def _draw_last(self, state: str) -> None:
        if lacking := self._draw(state):
            terminal.complain(
                f"note: the plot lacks {lacking} earlier step(s), which are not in "
                f"{str(self._log)!r}; give --plot, or the same --log, from a run's start"
            )

    def _draw(self, state: str) -> int:
        """The result is the number of the run's steps that the log lacks."""
        from benday.tools.plot.drawing import render

        steps = range(self._start + 1, self._session.steps + 1)
        curves = read_curves(self._log, steps)
        if "loss" not in curves:
            raise benday.InputError(
                f"there is nothing to plot: {str(self._log)!r} has none of the run's steps",
                hint="give the --log that the run had; or raise --epochs, to draw those to come",
            )
        name = self._name[:_LONGEST_NAME] + "…" * (len(self._name) > _LONGEST_NAME)
        title = f"{name}: {state}, at step {self._session.steps:,}"
        format = self._path.suffix[1:].lower()
        picture = render(curves, title, self._start, self._length.batches, format)
        with replaced(self._path) as file:
            file.write(picture)
        return len(steps) - len(curves["loss"].steps)
