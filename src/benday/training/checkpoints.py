"""The checkpoint file: arrays in safetensors, with a record that describes and guards them."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors

from benday.errors import CheckpointError
from benday.files import as_path, replaced
from benday.ir.types import Array, TensorType
from benday.training.checksums import checksum, dense_bytes

VERSION = 3
_KEY = "benday.checkpoint"


def write(path: str | os.PathLike[str], arrays: Mapping[str, Array], facts: dict[str, Any]) -> None:
    record = {"facts": facts, "checksums": {name: checksum(x) for name, x in arrays.items()}}
    sealed = {"version": VERSION, "checksum": _seal(record), **record}
    # The library writes to a path of its own or to bytes, which take twice the arrays' memory.
    header: dict[str, Any] = {"__metadata__": {_KEY: json.dumps(sealed)}}
    # Wide types go first, so that every array is aligned.
    ordered, end = sorted(arrays.items(), key=lambda item: -item[1].itemsize), 0
    for name, array in ordered:
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replaced(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(dense_bytes(array) for _, array in ordered)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and facts of a whole, undamaged checkpoint."""
    with _opened(path) as (file, where):
        record = _record(where, file.metadata() or {})
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for name in sorted(arrays.keys() | record["checksums"].keys()):
        if name not in arrays or record["checksums"].get(name) != checksum(arrays[name]):
            raise _damaged(where, f"{name!r} is not what was saved")
    return arrays, record["facts"]


def checkpoint_facts(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What a checkpoint says of its run and its settings. Its arrays are not read."""
    with _opened(path) as (file, where):
        return dict(_record(where, file.metadata() or {})["facts"])


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, str]]:
    path = as_path(path)
    where = f"checkpoint {str(path)!r}"
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file, where
    except OSError as error:
        raise CheckpointError(f"cannot read {where}: {error}", "check the path") from error
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise _damaged(where, str(error)) from error


def require_fit(
    path: str | os.PathLike[str], arrays: Mapping[str, Array], types: Mapping[str, TensorType]
) -> None:
    """The checkpoint must hold arrays of exactly these names and types."""
    for name in [*types, *arrays]:
        found = TensorType(arrays[name].dtype, arrays[name].shape) if name in arrays else None
        if found != types.get(name):
            raise CheckpointError(
                f"checkpoint {os.fspath(path)!r} has {found or 'nothing'} for {name!r}, but this "
                f"session has {types.get(name) or 'nothing'}",
                hint="load it with the model, `trainable` patterns and optimizer that saved it",
            )


def _record(where: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise CheckpointError(
            f"{where} is a safetensors file, but no checkpoint of Benday's",
            hint="give plain weights to set_weights",
        )
    record: dict[str, Any] = json.loads(metadata[_KEY])
    version = record.pop("version", None)
    if version not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{where} has format version {version!r}, but this Benday reads 1 to {VERSION}",
            hint="load it with the Benday that wrote it, or a newer one",
        )
    if record.pop("checksum", None) != _seal(record):
        raise _damaged(where, "its record is not what was saved")
    facts = record["facts"]
    for older, migrate in enumerate((_from_version_1, _from_version_2), 1):
        facts = migrate(facts) if version <= older else facts
    return {**record, "facts": {**facts, "version": version}}


def _from_version_1(facts: dict[str, Any]) -> dict[str, Any]:
    """It has only the settings that were changed, and knows nothing of its run but the length."""
    settings = facts.pop("changed")
    unknown = {"restored": [], "tied": {}, "frozen": {}, "saved": False}
    known = {"seed": facts["seed"] % 2**64}
    run = {"settings": known, "epochs": None, "batches": facts["steps"], "finished": False}
    return {
        "stateful_updates": facts["updates"],
        **unknown,
        **facts,
        "settings": settings,
        "run": run,
    }


def _from_version_2(facts: dict[str, Any]) -> dict[str, Any]:
    """Its pending gradients count by batches. The settings that it lacks stay the session's."""
    renamed = {"assigned": facts.pop("restored"), "untied": not facts.pop("tied")}
    absent: dict[str, Any] = {
        "frozen_patterns": [],
        "adapters": None,
        "stop_gradient": [],
        "last_scale": 0,
    }
    if facts["phase"]:
        absent["accumulate_by"] = "batches"
    return {**facts, **renamed, **absent, "pending_weight": facts["phase"]}


def _damaged(where: str, cause: str) -> CheckpointError:
    return CheckpointError(f"{where} is damaged: {cause}", hint="use an earlier copy")


def _seal(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
