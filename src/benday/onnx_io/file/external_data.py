"""Copying the tensors that a model keeps in other files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from benday.caching.stamps import Stamp, settled, stamp_of
from benday.errors import ModelError
from benday.onnx_io.file import wrong_files
from benday.onnx_io.file.copies import PIECE
from benday.onnx_io.file.locations import data_path


class ExternalData:
    """That of the model at this path. `append` takes bytes, and gives their offset and length."""

    def __init__(
        self,
        model: Path | None,
        append: Callable[[Iterable[bytes]], tuple[int, int]],
        stamped: bool,
    ) -> None:
        self._model, self._append, self._stamped = model, append, stamped
        self.files: dict[str, tuple[Path, Stamp | None]] = {}
        """Those that have been read, by location."""
        self._copied: dict[tuple[Path, int, int], int] = {}

    def place(self, name: str, entries: dict[str, str], needed: int | None) -> tuple[int, int]:
        """Where a tensor's data lies in the copy. It is `needed` bytes, if no entry tells."""
        location = entries.get("location", "")
        what = f"the external data {location!r} of tensor {name!r}"
        try:
            if location not in self.files:
                path = self._resolve(location, what)
                stamp = settled(path, stamp_of(path)) if self._stamped else None
                self.files[location] = path, stamp
            path, _ = self.files[location]
            size = path.stat().st_size
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or (size - offset if needed is None else needed)
            if not 0 <= offset <= offset + length <= size:
                raise ModelError(
                    f"{what} is truncated: it has {size} bytes, not {length} from offset {offset}",
                    hint=wrong_files.DAMAGED,
                )
            if (path, offset, length) not in self._copied:
                with path.open("rb") as file:
                    file.seek(offset)
                    sizes = (min(PIECE, length - done) for done in range(0, length, PIECE))
                    start, copied = self._append(map(file.read, sizes))
                if copied != length:
                    raise ModelError(f"{what} changed while it was read", "load the model again")
                self._copied[path, offset, length] = start
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot read {what}: {getattr(error, 'strerror', None) or error}",
                hint="keep the data file beside the model, under that name",
            ) from None
        return self._copied[path, offset, length], length

    def _resolve(self, location: str, what: str) -> Path:
        if self._model is None:
            raise ModelError(
                f"{what} cannot be found, because the model was not given as a path",
                hint="pass the model's path, or load the data into the ModelProto first",
            )
        if (path := data_path(self._model, location)) is None:
            raise ModelError(
                f"{what} lies outside the model's folder",
                hint="move the data beside the model, and name it by a relative path",
            )
        wrong_files.check_data_file(what, path)
        return path
