"""Files from ONNX Runtime's float16 converter, quantizers and optimizers."""

from functools import cache
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from batches import LOSS, PADDINGS, labelled, logits_of, peer
from conversions import converted
from exports import EXPORTS
from onnx import numpy_helper
from provenance import constants, derived, table_copies

import benday
from sampling import sampled

INT8 = ["dynamic", "qdq", "qdq_float_weights", "qoperator"]
OPTIMIZED = ["basic", "extended", "transformer"]


def cases(forms, every, start=0):
    return pytest.mark.parametrize(
        ("form", "export"), sampled(product(forms, EXPORTS), every, start), ids=str
    )


@cache
def float_gradients(export, untied):
    """The copies in `untied` get another last bit, which parts them from their tables."""
    model = onnx.load(export.path())
    for tensor in (x for x in model.graph.initializer if x.name in untied):
        nudged = np.nextafter(numpy_helper.to_array(tensor), np.float32(np.inf))
        tensor.CopyFrom(numpy_helper.from_array(nudged, tensor.name))
    batch = labelled(export, 0, "left", batch=8)
    signals = [x.name for x in export.architecture.inputs if x.kind == "signal"]
    session = benday.TrainingSession(model, LOSS, benday.SGD())
    return batch, session.gradients(batch, wrt=[*derived(export), *signals])


def cosine(first, second):
    a, b = (
        np.concatenate([gradients[name].ravel() for name in first], dtype=np.float64)
        for gradients in (first, second)
    )
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


@cases(["float16", *INT8, "4_bits"], every=7)
def test_a_narrow_form_is_as_near_the_float_model_as_in_onnx_runtime(
    form, export, tmp_path, figure
):
    path, architecture = converted(export, form, tmp_path), export.architecture
    batches = [architecture.feeds(seed, PADDINGS[seed % 2], batch=8) for seed in range(32)]
    exact, ours, theirs = (
        logits_of(session, architecture, batches)
        for session in (peer(export.path()), benday.InferenceSession(path), peer(path))
    )
    # A tool may find nothing to convert, which leaves float32's own rounding.
    floor = 1e-5 * np.linalg.norm(exact)
    ratio = np.linalg.norm(ours - exact) / max(np.linalg.norm(theirs - exact), floor)
    figure(f"{form}: distance from the float model, over ONNX Runtime's", ratio)
    assert ratio <= 1.25


@cases(["float16", *INT8], every=13, start=1)
def test_a_narrow_form_has_the_gradients_of_the_float_model(form, export, tmp_path, figure):
    """Those of the weights that are still floats, and of the inputs that are."""
    path = converted(export, form, tmp_path)
    stored = constants(path)
    # A copy that became integers is no longer one weight with its table.
    batch, exact = float_gradients(export, frozenset(table_copies(export.path()) - set(stored)))
    signals = [name for name in exact if name in batch]
    weights = [
        name
        for name, gradient in exact.items()
        if name in stored
        and stored[name].dtype.kind == "f"
        and stored[name].shape == gradient.shape
    ]
    ours = benday.TrainingSession(path, LOSS, benday.SGD()).gradients(batch, wrt=weights + signals)
    groups = [names for names in (weights, signals) if names]
    assert groups
    for names in groups:
        found = cosine({name: ours[name] for name in names}, exact)
        figure(f"{form}: cosine with the float model's gradients", found)
        assert found >= (0.999 if form == "float16" else 0.9)


@cases(["float16", "qdq_float_weights"], every=3)
def test_a_narrow_form_trains_the_weights_of_the_float_model(form, export, tmp_path):
    session = benday.TrainingSession(converted(export, form, tmp_path), LOSS, benday.SGD())
    assert sorted(session.weights()) == sorted(derived(export))


@cases(["float16", "qdq_float_weights"], every=21, start=10)
def test_a_narrow_form_trains_and_is_saved_for_onnx_runtime(form, export, tmp_path):
    path, architecture = converted(export, form, tmp_path), export.architecture
    session = benday.TrainingSession(path, LOSS, benday.Adam(lr=1e-3))
    batch = labelled(export, 0, "left")
    losses = [session.step(batch) for _ in range(10)]
    assert losses[-1] < 0.98 * losses[0]

    session.save(tmp_path / "tuned.onnx")
    batches = [architecture.feeds(1, "right", batch=8)]
    # Without VNNI, the integer products that ONNX Runtime would fuse saturate at 16 bits.
    unfused = onnxruntime.SessionOptions()
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    trained, saved, original = (
        logits_of(runner, architecture, batches)
        for runner in (session, peer(tmp_path / "tuned.onnx", unfused), peer(path, unfused))
    )
    assert np.linalg.norm(saved - trained) < 0.25 * np.linalg.norm(original - trained)


@cases(OPTIMIZED, every=7, start=3)
def test_an_optimized_file_gives_the_results_of_onnx_runtime(form, export, tmp_path):
    if (form, str(export)) == ("transformer", "modern_bert-dynamo"):
        pytest.skip("ONNX Runtime's optimizer fails on a LayerNormalization without a bias")
    path, architecture = converted(export, form, tmp_path), export.architecture
    batches = [architecture.feeds(0, "left"), architecture.feeds(1, "right", batch=5, length=14)]
    ours, theirs = (
        logits_of(session, architecture, batches)
        for session in (benday.InferenceSession(path), peer(path))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), rtol=0)
