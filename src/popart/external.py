"""Initializers whose data lies in a file beside the model's."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, numpy_helper

import benday
from benday import files
from popart.errors import popart_exception, translated


class _Place(NamedTuple):
    location: str
    offset: int
    length: int


_WRITTEN: dict[_Place, Path] = {}
"""What this process has moved. A model in bytes has no folder, so it may name nothing else."""


class ExternalData:
    """Where some of a model's initializers went. Their owner keeps their values too."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[_Place, Path]] = {}

    def move(self, graph: onnx.GraphProto, ids: Iterable[str], filename: Any) -> None:
        """Append to the file, since other models may refer to what it holds."""
        if isinstance(ids, str):
            raise TypeError(f"the ids are a list; write [{ids!r}]")
        names, tensors = list(dict.fromkeys(ids)), {x.name: x for x in graph.initializer}
        if unknown := [name for name in names if name not in tensors]:
            raise popart_exception(f"{unknown} are no initializers of the model")
        self.require_inside(names, "save them externally only once")
        places = {}
        with translated(), files.replaced(filename) as draft:
            path = files.as_path(filename)
            if path.exists():
                with path.open("rb") as old:
                    shutil.copyfileobj(old, draft)
            for name in names:
                data = numpy_helper.from_array(numpy_helper.to_array(tensors[name])).raw_data
                place = _Place(os.fsdecode(filename), draft.tell(), draft.write(data))
                places[name] = place, path.resolve()
        self._places |= places
        _WRITTEN.update(places.values())

    def require_inside(self, names: Iterable[str], mend: str) -> None:
        if moved := [name for name in names if name in self._places]:
            raise popart_exception(f"the initializers {moved} are in an external file; {mend}")

    def refer(self, model: onnx.ModelProto, folder: Path | None = None) -> bool:
        """Put references in the place of the data, and tell whether there are any.

        A model's file in `folder` may refer only to data within that folder.
        """
        referred = False
        for tensor in (x for x in model.graph.initializer if x.name in self._places):
            place, path = self._places[tensor.name]
            if folder is not None:
                if not path.is_relative_to(folder):
                    continue
                place = place._replace(location=str(path.relative_to(folder)))
            _empty(tensor)
            tensor.data_location, referred = TensorProto.EXTERNAL, True
            for key, value in place._asdict().items():
                tensor.external_data.add(key=key, value=str(value))
        return referred

    def save(self, model: onnx.ModelProto, filename: Any) -> None:
        with translated():
            if self.refer(model, files.as_path(filename).parent.resolve()):
                with files.replaced(filename) as draft:
                    draft.write(model.SerializeToString())
            else:
                benday.save(model, filename)


def _empty(tensor: TensorProto) -> None:
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))


def read_back(tensor: TensorProto) -> None:
    """Give an external tensor of a model in bytes its data."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    stated = {entry.key: entry.value for entry in tensor.external_data}
    numbers = (stated.get(key, "") for key in ("offset", "length"))
    place = _Place(stated.get("location", ""), *(int(x) if x.isdecimal() else -1 for x in numbers))
    if place not in _WRITTEN:
        raise popart_exception(
            f"the data of {tensor.name!r} is in the file {place.location!r}, and a model in bytes "
            "has no folder to find it in; give the path of the model's file"
        )
    try:
        with _WRITTEN[place].open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
    except OSError as error:
        raise popart_exception(f"cannot read the data of {tensor.name!r}: {error}") from error
    if len(data) < place.length:
        raise popart_exception(f"{place.location!r} ends before the data of {tensor.name!r} does")
    _empty(tensor)
    tensor.raw_data = data
