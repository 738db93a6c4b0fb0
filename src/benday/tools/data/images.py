"""Folders of images by class, and the pixels that a model takes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import benday
from benday.extras import extra
from benday.tools.data.classes import Labels
from benday.tools.data.reading import Reading, listed, unreadable
from benday.tools.feeds import Array, element_type
from benday.tools.terminal import shape_text

with extra("images", "reading images"):
    from PIL import Image, ImageOps

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_LITTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_LAYOUT = "put each class's images in a folder of its name, as in cats/1.jpg and dogs/1.jpg"
_UNCROPPED = 384
"""From this size on, a preprocessor that has `crop_pct` resizes the whole image."""


def list_images(folder: Path, notes: list[str]) -> tuple[list[Path], Labels]:
    """Every header is read, so that a file which is no image is refused before any training."""
    suffixes = {x for x, format in Image.registered_extensions().items() if format in _FORMATS}
    try:
        found = list(_files(folder, set()))
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error, "check the path") from error
    paths = [x for x in found if x.suffix.lower() in suffixes and x.parent != folder]
    names = [path.relative_to(folder).parts[0] for path in paths]
    if not paths:
        raise benday.InputError(f"{str(folder)!r} has no folder with images", _LAYOUT)
    if {name.lower() for name in names} <= _SPLITS:
        raise benday.InputError(
            f"{str(folder)!r} holds {listed(sorted(set(names)))}, which are not classes",
            hint="give one of them as --data, and another as --validation",
        )
    if others := sorted(set(found) - set(paths)):
        shown = listed([str(path.relative_to(folder)) for path in others])
        notes.append(f"left out {len(others)} file(s) that are no images of a class: {shown}")
    for path in paths:
        with _opened(path):
            pass
    return paths, Labels(names, lambda row: repr(str(paths[row])), exact=True)


def _files(folder: Path, above: set[str]) -> Iterator[Path]:
    """In an order that no file system changes. A link to a folder `above` is not followed."""
    if (real := os.path.realpath(folder)) not in above:
        for path in sorted(folder.iterdir()):
            if not (path.name.startswith(".") or path.name in _LITTER):
                yield from _files(path, above | {real}) if path.is_dir() else [path]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=[x for x in _FORMATS if x in Image.OPEN]) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise unreadable(path, error, "replace the image, or remove it") from error


@dataclass(frozen=True)
class Preprocessor:
    """The steps of transformers' image processors. Sizes are (height, width)."""

    resized: tuple[int, int] | int
    """A lone number is the shorter side's."""
    cropped: tuple[int, int]
    resample: Image.Resampling
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool
    channels_last: bool
    dtype: np.dtype[Any]

    def pixels(self, path: Path) -> Array:
        with _opened(path) as stored:
            image = _opaque(ImageOps.exif_transpose(stored))
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        if isinstance(self.resized, int):
            width, height = (side * self.resized // min(image.size) for side in image.size)
        else:
            height, width = self.resized
        top, left = (height - self.cropped[0]) // 2, (width - self.cropped[1]) // 2
        image = image.resize((width, height), self.resample)
        image = image.crop((left, top, left + self.cropped[1], top + self.cropped[0]))
        values: Array = np.asarray(image, np.float32).reshape(*self.cropped, -1) * self.scale
        values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        values = values[..., ::-1] if self.is_bgr else values
        values = values if self.channels_last else values.transpose(2, 0, 1)
        return np.asarray(values, self.dtype)

    def settings(self) -> dict[str, Any]:
        """In the form of preprocessor_config.json."""

        def size(sides: tuple[int, int] | int) -> dict[str, int]:
            if isinstance(sides, int):
                return {"shortest_edge": sides}
            return {"height": sides[0], "width": sides[1]}

        return {
            "size": size(self.resized),
            "do_center_crop": self.resized != self.cropped,
            "crop_size": size(self.cropped),
            "resample": int(self.resample),
            "rescale_factor": self.scale,
            "do_normalize": True,
            "image_mean": self.mean,
            "image_std": self.std,
            "do_flip_channel_order": self.is_bgr,
        }


def _opaque(image: Image.Image) -> Image.Image:
    """In bytes, on white. Pillow's own conversion clips 16 bits, and shows what is transparent."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def preprocessor_for(port: Any, settings: Mapping[str, Any], reading: Reading) -> Preprocessor:
    """Options overrule the `settings`, of a preprocessor_config.json, and the model's size both."""
    shape, dtype = list(port.shape), element_type(port)
    channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
    if len(shape) != 4 or dtype is None or not ("float" in dtype.name or dtype == np.uint8):
        raise benday.InputError(
            f"the model's input {port.name!r} is a {port.type} {shape_text(shape)}, not images",
            hint="give a model that takes [batch, channels, height, width], or channels last",
        )
    channels, *sides = [shape[3], *shape[1:3]] if channels_last else shape[1:]
    channels = 1 if channels == 1 else 3
    try:
        resized, cropped = _sizes(port.name, sides, settings, reading.image_size)
        scale, mean, std = _normalization(channels, dtype, settings, reading)
        resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    except (TypeError, ValueError, KeyError, ZeroDivisionError) as error:
        raise benday.ModelError(
            f"cannot follow the model's preprocessor_config.json: {error!r}",
            hint="mend it; or remove it, and give --image-size, --mean and --std",
        ) from error
    is_bgr = bool(settings.get("do_flip_channel_order"))
    return Preprocessor(resized, cropped, resample, scale, mean, std, is_bgr, channels_last, dtype)


def _sizes(
    name: str, sides: Sequence[Any], settings: Mapping[str, Any], option: str | None
) -> tuple[tuple[int, int] | int, tuple[int, int]]:
    """To resize to, and to crop to."""
    wanted = (sides[0], sides[1]) if all(isinstance(side, int) for side in sides) else None
    if option is not None:
        match = re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", option)
        given = match and (int(match[1]), int(match[2] or match[1]))
        if not given or any(isinstance(x, int) and x != y for x, y in zip(sides, given)):
            raise benday.InputError(
                f"--image-size {option} does not fit {name!r}, of {shape_text(sides)} pixels",
                hint="write the height and the width, as in 224 or 224x320",
            )
        wanted = given
    stated = _stated_sizes(settings)
    if stated and wanted in (None, stated[1]):
        return stated
    if wanted is None:
        raise benday.InputError(
            f"neither {name!r} nor a preprocessor_config.json says how large the images are",
            hint="add --image-size, as in --image-size 224",
        )
    return wanted, wanted


def _stated_sizes(
    settings: Mapping[str, Any],
) -> tuple[tuple[int, int] | int, tuple[int, int]] | None:
    def read(size: Any) -> tuple[int, int] | int:
        if isinstance(size, dict) and "height" in size:
            return _positive(size["height"]), _positive(size["width"])
        return _positive(size["shortest_edge"] if isinstance(size, dict) else size)

    def square(size: tuple[int, int] | int) -> tuple[int, int]:
        return (size, size) if isinstance(size, int) else size

    if settings.get("size") is None:
        return None
    size = read(settings["size"])
    if settings.get("crop_size") and settings.get("do_center_crop", True):
        return size, square(read(settings["crop_size"]))
    if isinstance(size, int) and settings.get("crop_pct") and size < _UNCROPPED:
        return _positive(size / settings["crop_pct"]), square(size)
    return square(size), square(size)


def _positive(size: Any) -> int:
    if int(size) < 1:
        raise ValueError(f"{size} is no size")
    return int(size)


def _normalization(
    channels: int, dtype: np.dtype[Any], settings: Mapping[str, Any], reading: Reading
) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """A factor for the bytes, what is then subtracted, and the divisor."""
    options = {"--mean": reading.mean, "--std": reading.std}
    if dtype == np.uint8:
        if any(options.values()):
            raise benday.InputError("the model takes bytes as they are", "drop --mean and --std")
        return 1, (0,) * channels, (1,) * channels
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    stated: Sequence[Any] = [settings.get("image_mean"), settings.get("image_std")]
    # MobileViT's processor, which alone has this key, lists a mean and does not subtract it.
    if not settings.get("do_normalize", "do_flip_channel_order" not in settings):
        stated = 0, 1
    values = []
    for (flag, option), own, usual in zip(
        options.items(), stated, _IMAGENET if channels == 3 else ([0.0], [1.0])
    ):
        if option is None and own is None:
            reading.notes.append(
                f"the model has no preprocessor_config.json to say otherwise, so {flag} is "
                + ",".join(map(str, usual))
            )
        numbers = option.split(",") if option is not None else usual if own is None else own
        try:
            each = np.broadcast_to(np.array(numbers, np.float64), channels)
            if not np.isfinite(each).all() or (flag == "--std" and not each.all()):
                raise ValueError
        except ValueError:
            raise benday.InputError(
                f"{flag} cannot be {option or own} for images of {channels} channel(s)",
                hint="give one number, or one for each channel, as in 0.5,0.5,0.5",
            ) from None
        values.append(tuple(each.tolist()))
    return float(scale), values[0], values[1]


@dataclass
class ImageRows:
    """A data set that decodes each image when it is asked for."""

    paths: Sequence[Path]
    preprocessor: Preprocessor
    input: str
    targets: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> dict[str, Array]:
        targets = {name: values[row] for name, values in self.targets.items()}
        return {self.input: self.preprocessor.pixels(self.paths[row]), **targets}
