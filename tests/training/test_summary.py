"""The table of `summary`. Its notes on real exports are tested with the exporters."""

import re

import numpy as np
import pytest

import benday
from first_release.problems import TIED, mixed
from training_models import perceptron, trainer


def rows(session):
    lines = session.summary().split("\n\n")[0].splitlines()
    starts = [match.start() for match in re.finditer(r"\S+( \S+)*", lines[0])]
    cells = [[line[a:b].strip() for a, b in zip(starts, [*starts[1:], None])] for line in lines[1:]]
    return {name: others for name, *others in cells}


def test_each_weight_has_its_place_its_shape_and_its_reason():
    session = trainer(model=mixed(), trainable=["head.*", "third"], frozen="*bias")
    table = rows(session)
    assert "DequantizeLinear" in table.pop("scales")[-1]
    assert table == {
        "codes": ["a", "int8", "[2, 2]", "no: it holds int8, not floats"],
        "nameless": ["head", "float32", "[2, 2]", "yes"],
        "head.bias": ["logits", "float32", "[2]", "no: the pattern '*bias' in frozen matches it"],
        "third": ["b", "float32", "[2, 2]", "yes"],
    }
    assert session.summary().endswith("Trained: 2 of these 5, with 8 elements.")


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [
        ({"trainable": "second.*"}, "first.bias", "no pattern in trainable"),
        ({"adapters": benday.LoRA("second.*", 2)}, "second.weight", "with adapters"),
        ({"stop_gradient": "hidden"}, "first.bias", "which is in stop_gradient"),
        ({"loss": "hidden"}, "second.weight", "does not depend on it"),
        ({"batch_norm": "live"}, "norm.mean", "the forward pass updates"),
        ({}, "norm.mean", "running statistic"),
    ],
)
def test_reasons(settings, name, reason):
    session = trainer(model=perceptron(batch_norm=True, dropout=0.1), **settings)
    table = rows(session)
    assert reason in table[name][-1]
    assert [x for x in table if table[x][-1] == "yes"] == list(session.weights())
    assert not any("Constant" in x or "lora_scale" in x for x in table)


def test_the_variables_of_a_graph():
    session = trainer(model=benday.load(perceptron(), training=True), frozen="first.bias")
    assert rows(session)["second.weight"][1:] == ["float32", "[8, 3]", "yes"]
    assert "frozen" in rows(session)["first.bias"][-1]


def test_a_tied_copy():
    session = TIED.session()
    assert rows(session)["copy"][-1] == "yes, as a copy of 'table'"
    assert session.summary().endswith("'copy' is a copy of 'table'. The two train as one.")


def test_values_tell_where_names_do_not():
    builder, matrix = benday.Builder(opset=21), np.float32([[1, 2], [3, 5]])
    x, bias = builder.input("x", "float32", ["n", 2]), builder.weight("b", np.zeros(2, np.float32))
    for name, value in {"first": matrix, "flipped": matrix[::-1], "last": matrix.T}.items():
        x = builder.op.Gemm(x, builder.weight(name, value), bias, name=f"{name} layer")
    builder.output(x, "logits")
    split, merged = trainer(model=builder.model).summary().splitlines()[-2:]
    assert split.startswith("Split: 'first', 'last' hold the same numbers")
    assert merged.startswith("Merged: 'b' holds one value for the nodes 'first layer'")
