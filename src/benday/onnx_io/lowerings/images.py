"""Decoding image files, with Pillow."""

from __future__ import annotations

import io

import numpy as np

from benday.errors import InputError, ShapeError, UnsupportedError
from benday.ir.types import Array
from benday.onnx_io.importer.registry import runs_on_host
from benday.onnx_io.lowerings.common import check_choice

# Those of the specification. Some of Pillow's other readers start programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@runs_on_host("ImageDecoder", shape=(None, None, 0))
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    if encoded.dtype != np.uint8 or encoded.ndim != 1:
        given = f"{encoded.dtype.name}{list(encoded.shape)}"
        raise ShapeError(f"it takes a file's bytes as a vector of uint8, not {given}")
    try:
        from PIL import Image, UnidentifiedImageError
    except ModuleNotFoundError:
        raise UnsupportedError(
            "decoding images needs Pillow, which is not installed", hint="install benday[images]"
        ) from None
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            # Pillow would clip 16-bit grey levels at 255.
            is_deep = image.mode.startswith("I")
            shallow = Image.fromarray((np.array(image) >> 8).astype(np.uint8)) if is_deep else image
            pixels = np.array(shallow.convert("L" if pixel_format == "Grayscale" else "RGB"))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"cannot decode the image: {reason}",
            hint="feed a whole BMP, JPEG, JPEG 2000, PNG, PNM, TIFF or WebP file",
        ) from None
    return np.atleast_3d(pixels)[..., :: -1 if pixel_format == "BGR" else 1]
