"""`benday run`."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import benday
from benday.destinations import check_destination
from benday.files import replaced
from benday.tools import terminal
from benday.tools.feeds import Array, read_feeds, storable
from benday.tools.parameters import Device, Inputs, Json, ModelPath, Threads, input_paths

_VALUES_SHOWN = 6


def run(
    model: ModelPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT.npz", help="Save the results, or a lone one as OUT.npy."
        ),
    ] = None,
    fetch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A tensor to compute in place of the model's outputs."),
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Run a model on arrays from NumPy files."""
    if output is not None:
        check_destination(output, *input_paths(inputs), model=model)
        if output.suffix not in ("", ".npy", ".npz"):
            raise benday.InputError(
                f"cannot write {str(output)!r}: results are saved in NumPy's formats",
                hint="end the name with .npz or .npy; --json prints them as JSON",
            )
    with terminal.working("Compiling and running"):
        session = benday.InferenceSession(model, threads=threads, device=device)
        names = fetch or [each.name for each in session.get_outputs()]
        feeds = read_feeds(session.get_inputs(), inputs)
        if not fetch:
            _require_all(session, feeds)
        values = session.run(fetch or None, feeds)
    results = _flattened(dict(zip(names, values)))
    if output is not None:
        _save(output, results)

    if as_json:
        records = [
            {"name": name, "dtype": _type_name(array), "shape": array.shape}
            | ({"values": _plain(array).tolist()} if output is None else {})
            for name, array in results.items()
        ]
        terminal.print_json({"outputs": records, "file": output and str(output)})
        return
    terminal.print_table(
        (name, f"{_type_name(array)}{terminal.shape_text(array.shape)}", _preview(array))
        for name, array in results.items()
    )
    if output is not None:
        terminal.say(f"Saved {output}")


def _require_all(session: benday.InferenceSession, feeds: dict[str, Array]) -> None:
    required = [each.name for each in session.get_inputs() if each.type.startswith("tensor")]
    # With a stray name among the feeds, the session's own message about it is the better one.
    if feeds.keys() < set(required):
        missing = [name for name in required if name not in feeds]
        raise benday.InputError(
            f"the inputs {missing} are not given", hint=f"add --input {missing[0]}=FILE.npy"
        )


def _flattened(values: dict[str, Any]) -> dict[str, Array]:
    """Each element of a sequence under NAME/INDEX. An absent optional is left out.

    The maps of a classifier, which all have the same keys, are NAME/keys and NAME/values.
    """
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, value in values.items():
        parts: Iterable[tuple[object, Array]] = enumerate(value if isinstance(value, list) else ())
        if isinstance(value, list) and value and isinstance(value[0], dict):
            rows = np.array([list(row.values()) for row in value], np.float32)
            parts = [("keys", np.array(list(value[0]))), ("values", rows)]
        for index, element in parts:
            key = f"{name}/{index}"
            while key in arrays:
                key += "_"
            arrays[key] = element
    return arrays


def _type_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OU" else array.dtype.name


def _plain(array: Array) -> Array:
    return array.astype(storable(array.dtype), copy=False)


def _preview(array: Array) -> str:
    first = _plain(array.flat[:_VALUES_SHOWN]).tolist()
    words = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in first]
    return " ".join(words) + " ..." * (array.size > _VALUES_SHOWN)


def _save(path: Path, arrays: dict[str, Array]) -> None:
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise benday.InputError(
                f"{str(path)!r} can hold one array, but there are {len(arrays)} results",
                hint="name a .npz file, or choose one result with --fetch",
            )
        with replaced(path) as file:
            np.save(file, _plain(next(iter(arrays.values()))))
        return
    # numpy.savez takes names as keywords, and so cannot save an output called "file".
    with replaced(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _plain(array))
