"""`benday train` makes the pixels that a model's own image processor makes."""

import json
import types

import numpy as np
import pytest
import transformers
from PIL import Image

from benday.tools.data.images import preprocessor_for
from benday.tools.data.reading import Reading


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {}),
        ("CLIP", {}),
        ("DeiT", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_the_pixels_are_the_same(family, settings, tmp_path):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    port = types.SimpleNamespace(name="x", type="tensor(float)", shape=["n", 3, "h", "w"])
    ours = preprocessor_for(port, json.loads(processor.to_json_string()), Reading())
    assert preprocessor_for(port, json.loads(json.dumps(ours.settings())), Reading()) == ours
    for shape in [(301, 457, 3), (150, 97, 3)]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        image.save(tmp_path / "image.png")
        (expected,) = processor(image)["pixel_values"]
        np.testing.assert_allclose(ours.pixels(tmp_path / "image.png"), expected, atol=1e-5)
