"""What `importlib.metadata` finds for `onnxruntime` when the real one is absent."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path

from benday.onnxruntime.process import VERSION, get_build_info


class StandIn(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Name: onnxruntime\nVersion: {VERSION}\nSummary: {get_build_info()}\n"
        texts = {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": "onnxruntime\n"}
        return texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[1] / path
