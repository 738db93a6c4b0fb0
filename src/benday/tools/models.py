"""The model that `benday train` starts from: its file, and what it takes and gives."""

from __future__ import annotations

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import benday
from benday.tools.data.reading import beside, listed, read_settings

CLASSES, FEATURES, PREPROCESSOR = "classes", "features", "preprocessor_config"
"""Keys of a saved model's metadata, whose values are JSON."""
CONFIGURATIONS = ("genai_config.json", "config.json")
"""Either shows that a model belongs with the other files of its folder."""


def model_file(location: Path) -> Path:
    if not location.is_dir():
        return location
    if any((location / name).exists() for name in CONFIGURATIONS):
        return benday.TextFolder(location).model
    found = sorted([*location.glob("*.onnx"), *location.glob("onnx/*.onnx")])
    if len(found) != 1:
        raise benday.ModelError(
            f"{str(location)!r} must hold one model, but has {listed(list(map(str, found)))}",
            hint="give the path of an .onnx file",
        )
    return found[0]


class Model:
    """`prediction` is the tensor that the user has named, if any."""

    def __init__(self, path: Path, prediction: str | None) -> None:
        session = benday.InferenceSession(path, threads=1)
        self.path, self.prediction = path, prediction
        self.inputs = {port.name: port for port in session.get_inputs()}
        self.outputs = {port.name: port for port in session.get_outputs()}
        self.fed = {*self.inputs, *(port.name for port in session.get_overridable_initializers())}
        self._metadata = dict(session.get_modelmeta().custom_metadata_map)

    @property
    def predictions(self) -> list[str]:
        """The candidates."""
        if self.prediction:
            return [self.prediction]
        return ["logits"] if "logits" in self.outputs else list(self.outputs)

    @property
    def predicted_shape(self) -> list[Any]:
        """Empty if it is unknown."""
        port = self.outputs.get(self.predictions[0]) if len(self.predictions) == 1 else None
        return list(port.shape or ()) if port else []

    @property
    def width(self) -> int | None:
        """How many numbers it predicts for a row."""
        shape = self.predicted_shape
        is_known = shape and all(isinstance(extent, int) for extent in shape[1:])
        return math.prod(shape[1:]) if is_known else None

    @property
    def predicts_tokens(self) -> bool:
        is_per_token = len(self.predicted_shape) == 3
        return "input_ids" in self.inputs and self.predictions == ["logits"] and is_per_token

    @property
    def fixed_rows(self) -> int | None:
        """The one batch size that it takes, if it was exported for only one."""
        firsts = [port.shape[0] for port in self.inputs.values() if port.shape]
        sizes = [first for first in firsts if isinstance(first, int)]
        return sizes[0] if sizes and sizes == firsts else None

    def recorded(self, key: str, kind: type[Any]) -> Any:
        """Empty if it is absent, or in another tool's form."""
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            if isinstance(value := json.loads(self._metadata[key]), kind):
                return value
        return kind()

    def classes(self) -> list[str]:
        """Empty if neither it nor its folder names them."""
        names = self.recorded(CLASSES, list)
        if not names:
            labels = read_settings(beside(self.path, "config.json")).get("id2label")
            labels = labels if isinstance(labels, dict) else {}
            names = [labels.get(str(number)) for number in range(len(labels))]
        # That is what transformers calls classes without names.
        are_named = all(isinstance(x, str) and x != f"LABEL_{n}" for n, x in enumerate(names))
        fits = self.width in (None, len(names)) or (self.width, len(names)) == (1, 2)
        return names if are_named and fits else []
