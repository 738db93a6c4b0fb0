"""A model's feeds, from `--input` files and `--shape` options."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

import benday
from benday.tools.terminal import shape_text

Array: TypeAlias = npt.NDArray[Any]

_USUAL_EXTENT = 32
"""For an open axis that nothing sizes, unless it is the first, which is taken for the batch."""
TOKENS, MASK = "input_ids", "attention_mask"


def read_arrays(path: str | Path, only: Collection[str] | None = None) -> Array | dict[str, Array]:
    """The array of a .npy file, or those of a .npz file by name: all, or `only` these."""
    try:
        with open(path, "rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is no NumPy file")
            loaded = np.load(file)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: np.asarray(loaded[name]) for name in loaded if not only or name in only}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise benday.InputError(
            f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}",
            hint="give a file of numbers, or of strings as dtype=str, from numpy.save or savez",
        ) from error


def split_option(option: str, names: Collection[str]) -> tuple[str | None, str]:
    """NAME=VALUE, where both may hold "=": the longest known name decides."""
    name = max((name for name in names if option.startswith(f"{name}=")), key=len, default=None)
    return (None, option) if name is None else (name, option[len(name) + 1 :])


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def read_feeds(inputs: Sequence[Any], options: Sequence[str] | None) -> dict[str, Array]:
    declared = {each.name: each for each in inputs}
    feeds: dict[str, Array] = {}
    for option in options or ():
        name, path = split_option(option, declared)
        if name is None and "=" in option and not Path(option).exists():
            # An initializer may be fed too. The session refuses a name that it does not know.
            name, path = option.split("=", 1)
        loaded = read_arrays(path)
        if isinstance(loaded, dict) and name is not None:
            if name not in loaded:
                raise benday.InputError(
                    f"{path!r} has no array named {name!r}", hint=f"it has {_listed(loaded)}"
                )
            loaded = {name: loaded[name]}
        elif not isinstance(loaded, dict):
            if name is None and len(declared) != 1:
                raise benday.InputError(
                    f"--input {option} names no input",
                    hint=f"write NAME={option}; the inputs are {_listed(declared)}",
                )
            loaded = {next(iter(declared)) if name is None else name: loaded}
        if repeated := feeds.keys() & loaded.keys():
            raise benday.InputError(f"--input gives {_listed(repeated)} twice")
        feeds |= loaded
    return with_small_types(feeds, inputs)


def with_small_types(feeds: Mapping[str, Array], inputs: Sequence[Any]) -> dict[str, Array]:
    """NumPy's files cannot hold bfloat16 and its like, so they give such inputs as wider types."""
    dtypes = {each.name: dtype for each in inputs if (dtype := element_type(each)) is not None}
    return {
        name: _narrowed(name, array, dtypes[name])
        if name in dtypes
        and dtypes[name].kind != "O"
        and array.dtype == storable(dtypes[name]) != dtypes[name]
        else array
        for name, array in feeds.items()
    }


def _narrowed(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may round, and overflow if the type has an infinity. Nothing else may change."""
    import ml_dtypes

    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        read = result.astype(array.dtype)
        kept = read == array
        if array.dtype.kind == "f":
            limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            in_range = abs(array) <= np.float64(limits.max) * (1 + float(limits.eps) / 4)
            kept = np.where(np.isnan(read), np.isnan(array), in_range | np.isinf(read))
    if not kept.all():
        raise benday.InputError(
            f"input {name!r} must be {dtype.name}, which cannot hold {array[~kept].flat[0]}",
            hint="give values within the type's range",
        )
    return result


def storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type itself, or for one that NumPy's files cannot hold, one that holds its values."""
    if dtype.kind == "O":
        return np.dtype(str)
    if dtype.isbuiltin != 2:
        return dtype
    return np.dtype(np.float32 if "float" in dtype.name else np.int8)


def element_type(declared: Any) -> np.dtype[Any] | None:
    """None for a sequence, a map, an optional, or a tensor whose type the model leaves open."""
    if not declared.type.startswith("tensor("):
        return None
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if name == "string":
        return np.dtype(object)
    if name in np.sctypeDict:
        return np.dtype(name)
    import onnx

    number = dict(onnx.TensorProto.DataType.items()).get(name.upper())
    return onnx.helper.tensor_dtype_to_np_dtype(number) if number else None


def _read_shapes(inputs: Sequence[Any], options: Sequence[str]) -> dict[str, tuple[int, ...]]:
    names = dict.fromkeys(each.name for each in inputs)
    dimensions = dict.fromkeys(d for each in inputs for d in each.shape if isinstance(d, str))
    shapes = {}
    for option in options:
        name, text = split_option(option, names | dimensions)
        if name is None and len(names) == 1 and "=" not in option:
            (name,) = names
        pattern = r"([0-9]{1,18}([x,][0-9]{1,18})*)?" if name in names else r"[0-9]{1,18}"
        if name is None or not re.fullmatch(pattern, text):
            raise benday.InputError(
                f"cannot understand --shape {option}",
                hint=f"write NAME=1x128 for an input ({_listed(names)}), "
                f"or NAME=128 for a dimension ({_listed(dimensions)})",
            )
        shapes[name] = tuple(map(int, re.findall("[0-9]+", text)))
    return shapes


def make_feeds(
    inputs: Sequence[Any], files: Sequence[str] | None, shape_options: Sequence[str] | None
) -> dict[str, Array]:
    """The feeds of `files`, and generated ones for all other inputs."""
    feeds = read_feeds(inputs, files)
    shapes = _read_shapes(inputs, shape_options or ())
    shapes |= {name: array.shape for name, array in feeds.items()}
    names = {each.name for each in inputs}
    sizes: dict[Any, int] = {}
    for each in inputs:
        sizes.update(zip(each.shape, shapes.get(each.name, ())))
    sizes |= {name: shape[0] for name, shape in shapes.items() if name not in {*names, *feeds}}
    sizes |= _decoder_sizes({each.name: each.shape for each in inputs}, sizes)

    random = np.random.default_rng(0)
    for each in inputs:
        if each.name not in feeds:
            shape = []
            for axis, extent in enumerate(each.shape):
                usual = _USUAL_EXTENT if axis else 1
                known = sizes.setdefault(extent, usual) if isinstance(extent, str) else extent
                shape.append(usual if known is None else known)
            feeds[each.name] = _generate(each, shapes.get(each.name, tuple(shape)), random)
    return feeds


def _decoder_sizes(declared: Mapping[str, Any], sizes: Mapping[Any, int]) -> dict[str, int]:
    """A decoder's mask covers its past and its tokens. A past that nothing sizes is empty."""
    past = next((x for name, x in declared.items() if name.startswith("past") and len(x) == 4), ())
    if not past or any(len(declared.get(name, ())) != 2 for name in (TOKENS, MASK)):
        return {}
    old, new, total = past[2], declared[TOKENS][1], declared[MASK][1]
    if not isinstance(old, str) or not isinstance(total, str) or len({old, new, total}) < 3:
        return {}
    tokens = new if isinstance(new, int) else sizes.get(new, _USUAL_EXTENT)
    rows = sizes.get(old, max(sizes.get(total, 0) - tokens, 0))
    return {old: rows, total: sizes.get(total, rows + tokens)}


def _generate(declared: Any, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    dtype = element_type(declared)
    if dtype is None:
        raise benday.InputError(
            f"cannot generate input {declared.name!r}, a {declared.type}",
            hint="feed sequences, maps and optionals from Python",
        )
    try:
        if dtype.kind == "O":
            # It reads as a word and as a number.
            return np.full(shape, "10", dtype)
        # Ones suit token numbers, masks and sizes alike, where random integers would not.
        if "float" not in dtype.name:
            return np.ones(shape, dtype)
        return random.random(shape, np.float32).astype(dtype, copy=False)
    except (MemoryError, ValueError) as error:
        raise benday.InputError(
            f"input {declared.name!r} {shape_text(shape)} does not fit in memory",
            hint="give a smaller --shape",
        ) from error


def describe(feeds: Mapping[str, Array]) -> str:
    """The shapes, and the values of lone integers, which are often lengths or switches."""
    parts = [
        f"{name} {shape_text(x.shape)}"
        + (f" = {x.item()}" if x.size == 1 and x.dtype.kind in "iub" else "")
        for name, x in feeds.items()
    ]
    return ", ".join(parts) or "no inputs"
