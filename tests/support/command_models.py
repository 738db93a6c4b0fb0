"""Small models of text, images and numbers for `benday train`, and the task that it reads."""

import json
from pathlib import Path

import numpy as np
import onnx

from benday.tools.data.reading import Reading
from benday.tools.data.tasks import read_task
from benday.tools.models import Model
from commands import save_model
from text_folders import byte_tokenizer


def _weights(**shapes):
    random = np.random.default_rng(0)
    return {name: 0.3 * random.standard_normal(x, np.float32) for name, x in shapes.items()}


def save_encoder(folder):
    """It has no head, and a vector for each byte of a text."""
    Path(folder).mkdir()
    text = """g (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, 16] last_hidden_state) {
        vectors = Gather(table, input_ids)
        mixed = MatMul(vectors, dense)
        last_hidden_state = Tanh(mixed)
    }"""
    byte_tokenizer().save(f"{folder}/tokenizer.json")
    return save_model(f"{folder}/model.onnx", text, _weights(table=(257, 16), dense=(16, 16)))


def save_classifier(folder):
    """Of images into 5 classes, exported for one image at a time."""
    Path(folder).mkdir()
    text = """g (float[1, 3, 8, 8] image) => (float[1, 5] probabilities) {
        maps = Conv(image, filters)
        active = Relu(maps)
        pooled = GlobalAveragePool(active)
        shape = Constant <value = int64[2] {1, 6}> ()
        features = Reshape(pooled, shape)
        scores = MatMul(features, last)
        probabilities = Softmax(scores)
    }"""
    return save_model(f"{folder}/model.onnx", text, _weights(filters=(6, 3, 3, 3), last=(6, 5)))


def save_linear(path, features=2, outputs=2):
    text = f"g (float[n, {features}] x) => (float[n, {outputs}] y) {{ y = MatMul(x, w) }}"
    return save_model(path, text, _weights(w=(features, outputs)))


def task_of(model, *paths, loss=None, new_head=True, **options):
    """With the readers' notes."""
    reading = Reading(**options)
    task = read_task(list(map(Path, paths)), loss, Model(Path(model), None), new_head, reading)
    return task, "\n".join(reading.notes)


def metadata(path):
    return {each.key: json.loads(each.value) for each in onnx.load(path).metadata_props}
