"""The files that `benday train` writes, and their checks before any training."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import benday
from benday.destinations import check_destination
from benday.files import make_folder, sibling
from benday.tools.data.reading import beside
from benday.tools.models import CONFIGURATIONS
from benday.tools.plot.curves import is_log
from benday.tools.plot.picture import require_drawable

_OWN_ENDING = ".plot-log"
"""That of the log which is kept for --plot. No option may have it, so no log of the user's does."""


class Outputs(NamedTuple):
    model: Path
    checkpoint: Path
    log: Path | None
    plot: Path | None
    makes_folder: bool
    """Whether the model comes from a folder, and so gets one, which need not exist yet."""

    @classmethod
    def named(
        cls,
        location: Path,
        source: Path,
        model: Path,
        checkpoint: Path | None,
        log: Path | None,
        plot: Path | None,
    ) -> Outputs:
        """`location` is the argument MODEL, and `source` the file that it stands for."""
        if location.is_dir() and model.suffix != ".onnx":
            model /= source.name
        checkpoint = checkpoint or sibling(model.parent / model.stem, ".checkpoint.safetensors")
        for path in filter(None, [model, checkpoint, log]):
            if path.name.lower().endswith(_OWN_ENDING):
                raise benday.InputError(
                    f"{str(path)!r} ends in {_OWN_ENDING}, like the log that is kept for --plot",
                    hint="choose another name",
                )
        # Once begun it is kept up, or a later plot would have a gap, or an earlier run's steps.
        if log is None and (plot or _is_own(_usual_log(checkpoint))):
            log = _usual_log(checkpoint)
        has_settings = any(beside(source, x) for x in CONFIGURATIONS)
        return cls(model, checkpoint, log, plot, location.is_dir() or has_settings)

    def check(
        self, source: Path, data: Sequence[Path], tokenizer: Path | None, start_from: Path | None
    ) -> None:
        read, earlier = [*data, *filter(None, [tokenizer])], [start_from] if start_from else []
        with _for_now(self.model.parent) if self.makes_folder else contextlib.nullcontext():
            check_destination(self.model, *read, *earlier, model=source, saves_model=True)
            check_destination(self.checkpoint, self.model, *read, model=source)
            taken = [self.model, self.checkpoint, *read, *earlier]
            for path in filter(None, [self.log, self.plot]):
                check_destination(path, *taken, model=source)
                taken.append(path)
        usual = _usual_log(self.checkpoint)
        if self.log == usual and os.path.lexists(usual) and not _is_own(usual):
            raise benday.InputError(
                f"{str(usual)!r} is not the log of an earlier --plot, and would be overwritten",
                hint="move it, or give --log",
            )
        if self.plot:
            _require_outside_classes(self.plot, data)
            require_drawable(self.plot)

    def prepare(self, resume: bool) -> None:
        """For a run that is about to train."""
        if self.makes_folder:
            make_folder(self.model.parent)
        usual = _usual_log(self.checkpoint)
        is_unused = self.log and os.path.realpath(self.log) != os.path.realpath(usual)
        if not resume and is_unused and _is_own(usual):
            # It is that of the run whose checkpoint will be replaced.
            with contextlib.suppress(OSError):
                usual.unlink()


def _usual_log(checkpoint: Path) -> Path:
    return sibling(checkpoint, _OWN_ENDING)


def _is_own(log: Path) -> bool:
    """A link leads to a file of the user's, even if that is a log."""
    return os.path.isfile(log) and not log.is_symlink() and is_log(log)


def _require_outside_classes(plot: Path, data: Sequence[Path]) -> None:
    above = Path(os.path.realpath(plot.parent), plot.name).parents
    for folder in (each for path in data for each in path.glob("[!.]*/")):
        if Path(os.path.realpath(folder)) in above:
            raise benday.InputError(
                f"{str(plot)!r} is in {str(folder)!r}, whose images are read by this command",
                hint="put the plot outside the data's folders",
            )


@contextlib.contextmanager
def _for_now(folder: Path) -> Iterator[None]:
    """Makes it for the checks, so that a command which is refused later leaves nothing behind."""
    absent = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        make_folder(folder)
        yield
    finally:
        for each in absent:
            with contextlib.suppress(OSError):
                each.rmdir()
