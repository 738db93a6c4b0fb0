"""`Builder` converts, cuts and gives new heads to the files that PyTorch exports."""

import numpy as np
import onnx
import pytest
import torch
from fixed_batches import ARCHITECTURES, FixedExport
from onnxruntime import quantization
from source_models import tensors
from torch import nn

import benday
from against_runtime import peer_of
from sampling import sampled

EXPORTERS = ("dynamo", "torchscript")
EXPORTS = [FixedExport(name, exporter) for name in ARCHITECTURES for exporter in EXPORTERS]
CLASSES = 3


def pytorch_logits(module, feeds):
    with torch.no_grad():
        return module(*tensors(feeds)).numpy()


def assert_gives(model, feeds, expected):
    onnx.checker.check_model(model, full_check=True)
    for session in (benday.InferenceSession(model), peer_of(model)):
        (result,) = session.run(None, feeds)
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def weight_names(model):
    loss = benday.Loss(lambda tensors: benday.ops.tanh(tensors["logits"]))
    return sorted(benday.TrainingSession(model, loss).weights())


@pytest.mark.parametrize("export", sampled(EXPORTS, 15), ids=str)
def test_other_opsets_give_pytorchs_results_and_train_the_same_weights(export):
    feeds = export.architecture.feeds(1, batch=1)
    expected = pytorch_logits(export.architecture.model(), feeds)
    older = benday.Builder(export.path(), opset=14).model
    newer = benday.Builder(older, opset=23).model
    for model, opset in ((older, 14), (newer, 23)):
        assert [entry.version for entry in model.opset_import if not entry.domain] == [opset]
        assert_gives(model, feeds, expected)
    assert weight_names(newer) == weight_names(export.path())


def last_layer(module, feeds):
    """The last of the linear layers and convolutions to run."""
    ran = []
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(lambda layer, *_: ran.append(layer))
    pytorch_logits(module, feeds)
    return ran[-1]


def with_the_files_head(module, feeds, model):
    stored = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in model.graph.initializer}
    prefix = "new_head" if "new_head.weight" in stored else "head"
    weight, layer = stored[f"{prefix}.weight"], last_layer(module, feeds)
    layer.weight = nn.Parameter(weight if len(weight) == CLASSES else weight.T)
    layer.bias = nn.Parameter(stored[f"{prefix}.bias"])
    for part in module.modules():
        if hasattr(part, "final_logits_bias"):  # BART's, which goes with the old head.
            part.final_logits_bias = torch.zeros(CLASSES)
    return module


HEADED = [export for export in EXPORTS if export.name != "attention_pooling"]


@pytest.mark.parametrize("export", sampled(HEADED, 9, 1), ids=str)
def test_a_new_head_gives_what_pytorch_does_with_that_layer(export):
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, batch=1)
    assert builder.replace_head(CLASSES) == "logits"
    module = with_the_files_head(export.architecture.model(), feeds, builder.model)
    expected = pytorch_logits(module, feeds)
    assert builder.shape("logits") == expected.shape
    assert_gives(builder.model, feeds, expected)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_new_head_on_an_opened_batch_learns(exporter, head_first):
    export = FixedExport("shuffle_net", exporter)
    builder = benday.Builder(export.path())
    edits = [builder.open_batch, lambda: builder.replace_head(CLASSES)]
    for edit in reversed(edits) if head_first else edits:
        edit()
    feeds, labels = export.architecture.feeds(1, batch=8), np.arange(8) % CLASSES
    loss = benday.CrossEntropy("logits", "labels")
    session = benday.TrainingSession(builder.model, loss, benday.SGD(lr=0.5), trainable=["head.*"])
    assert list(session.weights()) == ["head.weight", "head.bias"]
    module = with_the_files_head(export.architecture.model(), feeds, builder.model)
    optimizer = torch.optim.SGD(module.head.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        expected = nn.functional.cross_entropy(module(*tensors(feeds)), torch.tensor(labels))
        expected.backward()
        optimizer.step()
        assert session.step({**feeds, "labels": labels}) == pytest.approx(expected.item(), 1e-4)


@pytest.mark.parametrize("exporter", sampled(EXPORTERS, 2))
def test_a_decoders_classifier_still_picks_each_rows_last_token(exporter):
    export = FixedExport("gpt2_classifier", exporter)
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, "right", batch=8)
    builder.open_batch()
    builder.replace_head(CLASSES)
    module = with_the_files_head(export.architecture.model(), feeds, builder.model)
    assert_gives(builder.model, feeds, pytorch_logits(module, feeds))


def test_a_tail_that_picks_classes_is_refused():
    builder = benday.Builder(FixedExport("siamese", "torchscript").path())
    builder.keep(builder.op.Gather("logits", np.arange(10)[::-1], axis=1))
    with pytest.raises(benday.UnsupportedError, match=r"\(Gather\) rearranges the head's 10"):
        builder.replace_head(CLASSES)


def test_a_closing_softmax_and_other_readers_go_with_the_old_head():
    export = FixedExport("siamese", "torchscript")
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, batch=1)
    builder.keep([builder.op.ArgMax("logits", axis=1), builder.op.Softmax("logits")])
    assert builder.replace_head(CLASSES) == "logits"
    module = with_the_files_head(export.architecture.model(), feeds, builder.model)
    assert_gives(builder.model, feeds, pytorch_logits(module, feeds))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, architecture):
        self.batches = (architecture.feeds(seed, batch=1) for seed in range(8))

    def get_next(self):
        return next(self.batches, None)


def test_the_batch_of_a_dynamically_quantized_file_stays_closed(tmp_path):
    path = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(FixedExport("siamese", "torchscript").path(), path)
    with pytest.raises(benday.UnsupportedError, match="one scale for the whole batch"):
        benday.Builder(path).open_batch()


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantized_head_is_replaced_by_one_in_floats(form, tmp_path):
    export, path = FixedExport("resnet", "torchscript"), tmp_path / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(export.path(), path, op_types_to_quantize=["MatMul"])
    else:
        reader, format = Calibration(export.architecture), quantization.QuantFormat[form]
        types = {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(export.path(), path, reader, format, **types)
    builder, feeds = benday.Builder(path), export.architecture.feeds(1, batch=1)
    logits = builder.replace_head(CLASSES)
    module = with_the_files_head(export.architecture.model(), feeds, builder.model)
    expected = pytorch_logits(module, feeds)
    (result,) = peer_of(builder.model).run([logits], feeds)
    np.testing.assert_allclose(result, expected, atol=0.05 * np.abs(expected).max())
    session = benday.TrainingSession(
        builder.model, benday.CrossEntropy(logits, "labels"), trainable=["head.*"]
    )
    gradient = session.gradients({**feeds, "labels": [0]})["head.bias"]
    wanted = torch.tensor(result[0]).softmax(0).numpy() - np.eye(CLASSES)[0]
    np.testing.assert_allclose(gradient, wanted, atol=0.01)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_model_that_ends_in_no_product_is_refused_and_left_as_it_was(exporter):
    builder = benday.Builder(FixedExport("attention_pooling", exporter).path())
    before = builder.model
    with pytest.raises(benday.ModelError, match=r"'logits' comes from node .* \(Add\)") as caught:
        builder.replace_head(CLASSES)
    assert "keep([name])" in caught.value.hint
    assert builder.model == before


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_keep_ends_a_classifier_at_its_features(exporter):
    export = FixedExport("siamese", exporter)
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, batch=1)
    builder.keep([builder.graph.node[-1].input[0]])
    module = export.architecture.model()
    module.head = nn.Identity()
    assert_gives(builder.model, feeds, pytorch_logits(module, feeds))
    assert "logits" not in builder
    assert not {"head.weight", "head.bias"} & {x.name for x in builder.graph.initializer}


@pytest.mark.parametrize("exporter", sampled(EXPORTERS, 2, 1))
def test_keep_drops_the_inputs_that_are_not_needed(exporter):
    export = FixedExport("bert", exporter)
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, batch=1)
    builder.keep(next(x for x in builder.graph.node if x.op_type == "LayerNormalization").output)
    ids = {"input_ids": feeds["input_ids"]}
    assert [info.name for info in builder.graph.input] == list(ids)
    assert_gives(
        builder.model, ids, pytorch_logits(export.architecture.model().model.bert.embeddings, ids)
    )


@pytest.mark.parametrize("exporter", sampled(EXPORTERS, 2, 1))
def test_one_number_fills_an_input_at_every_size(exporter):
    export = FixedExport("bert", exporter, open_lengths=True)
    builder = benday.Builder(export.path())
    builder.open_batch()
    builder.fix_input("attention_mask", 1)
    for batch, length in ((1, 4), (3, 11)):
        feeds = export.architecture.feeds(1, batch=batch, length=length)
        expected = pytorch_logits(export.architecture.model(), feeds)
        assert_gives(builder.model, {"input_ids": feeds["input_ids"]}, expected)


@pytest.mark.parametrize("value", [1, [[1] * 6 + [0] * 3]], ids=["number", "array"])
@pytest.mark.parametrize("exporter", sampled(EXPORTERS, 2, 1))
def test_a_fixed_input_serves_every_row_of_a_batch_that_is_opened_later(exporter, value):
    export = FixedExport("bert", exporter)
    builder, feeds = benday.Builder(export.path()), export.architecture.feeds(1, batch=3)
    builder.fix_input("attention_mask", value)
    builder.open_batch()
    feeds["attention_mask"][:] = value
    expected = pytorch_logits(export.architecture.model(), feeds)
    assert_gives(builder.model, {"input_ids": feeds["input_ids"]}, expected)
