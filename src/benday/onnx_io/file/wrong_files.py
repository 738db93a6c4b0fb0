"""Telling what a file is, when it is given in place of a model or of its data."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from benday.errors import ModelError, NotOnnxError
from benday.onnx_io.file import text

DAMAGED = "the file is damaged; export or download it again"

_LARGEST_MESSAGE = 2**31 - 1
# Formats that get mistaken for ONNX: where their mark lies, the mark, their name and the way out.
_OTHER_FORMATS = (
    (4, b"ORTM", "in ONNX Runtime's own .ort format", "use the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model", "convert it with tf2onnx"),
    (0, b"\x89HDF", "an HDF5 file", "if it is a Keras model, convert it with tf2onnx"),
    (0, b"GGUF", "a GGUF file", "export the source model to ONNX"),
    (8, b'{"', "a safetensors file of weights", "export the model itself to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip", "unpack it first"),
)
_LFS_POINTER = b"version https://git-lfs"
_PULL = "run `git lfs pull`, or download the file itself"
_DOWNLOAD_RAW = "download the raw file, not the page that shows it"


def status_of(label: str, path: Path) -> os.stat_result:
    """Of a file that can be a model."""
    if path.is_dir():
        inside = sorted(each.name for each in path.glob("*.onnx"))
        raise ModelError(
            f"{label} is a folder, not an ONNX file",
            hint=f"name a file in it, such as {(inside or ['model.onnx'])[0]!r}",
        )
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{label} is not a regular file", "pass its bytes instead")
    if status.st_size > _LARGEST_MESSAGE:
        raise ModelError(
            f"{label} is larger than the 2 GB that an ONNX file can hold",
            hint="if this is the external data, name the .onnx file beside it",
        )
    return status


def refusal(label: str, head: bytes) -> NotOnnxError:
    """Why the bytes that start with `head` are no model."""
    if not head:
        return NotOnnxError(f"{label} is empty", "export or download it again")
    for offset, mark, name, hint in _OTHER_FORMATS:
        if head.startswith(mark, offset):
            return NotOnnxError(f"{label} is {name}, not an ONNX model", hint)
    head = head.lstrip().lower()
    if head.startswith(_LFS_POINTER):
        return NotOnnxError(f"{label} is a Git LFS pointer, not the model that it points to", _PULL)
    if text.format_seen(head):
        return NotOnnxError(
            f"{label} is in one of ONNX's text formats",
            hint="give it as a file whose name ends in .onnxtxt, .json or .textproto",
        )
    if head.startswith(b"<"):
        return NotOnnxError(f"{label} is an HTML or XML page, not an ONNX model", _DOWNLOAD_RAW)
    if head.startswith((b"pk\3\4", b"\x80")):
        return NotOnnxError(
            f"{label} is a zip archive or a pickle, not an ONNX model",
            hint="if it is a PyTorch checkpoint, convert it with torch.onnx.export",
        )
    return NotOnnxError(
        f"{label} is truncated, damaged or not an ONNX model",
        hint="export or download it again",
    )


def check_data_file(what: str, path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ModelError(f"{what} is not a regular file", DAMAGED)
    with path.open("rb") as file:
        head = file.read(64)
    # Small tensors would fit in such a file, and take its text for their values.
    if head.startswith(_LFS_POINTER):
        raise ModelError(f"{what} is a Git LFS pointer, not the data that it points to", _PULL)
    if is_stand_in(head):
        raise ModelError(f"{what} is an HTML page", _DOWNLOAD_RAW)


def is_stand_in(head: bytes) -> bool:
    """Whether a download gave a pointer or a page in place of the file that starts so."""
    return head.lstrip().lower().startswith((_LFS_POINTER, b"<!doctype html", b"<html"))
