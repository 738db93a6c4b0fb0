"""LoRA on each kind of product: against NumPy, and the saved file against ONNX Runtime."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import benday
from text_folders import write_folder

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(0, 0.2, (64, 40)).astype(np.float32)
FEEDS = {name: RANDOM.standard_normal((9, n), np.float32) for name, n in (("x", 64), ("t", 40))}
LOSS = benday.MeanSquaredError("y", "t")


def model_of(body, w=W, more=""):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        f"g (float[n, 64] x {more}) => (float[n, 40] y) {{ {body} }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(w, "layer.weight"))
    return model


PLAIN = 'y = MatMul(x, "layer.weight")'
FLOATS = {
    "MatMul": model_of(PLAIN),
    "Gemm": model_of('y = Gemm <transB = 1, alpha = 0.5> (x, "layer.weight")', W.T * 2),
    "transposed": model_of('w = Transpose("layer.weight") y = MatMul(x, w)', W.T),
    "fused": model_of('y = com.microsoft.FusedMatMul <transB = 1> (x, "layer.weight")', W.T),
}


def session_on(model, **settings):
    settings = {"adapters": benday.LoRA("layer*", rank=4, alpha=6), **settings}
    return benday.TrainingSession(model, LOSS, benday.SGD(0.5), **settings)


def by_onnx_runtime(path, **more):
    return onnxruntime.InferenceSession(path).run(["y"], {"x": FEEDS["x"], **more})[0]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("name", FLOATS)
def test_steps_follow_numpy_and_the_saved_file_is_merged(name, tmp_path):
    session, (x, target) = session_on(FLOATS[name]), FEEDS.values()
    assert list(session.weights()) == ["layer.lora_A", "layer.lora_B"]
    down, up = (value.astype(float) for value in session.weights().values())
    assert not up.any() and 0.1 < abs(down).max() <= 1 / 8
    for _ in range(5):
        error = x @ (W + 1.5 * down @ up) - target
        assert session.step(FEEDS) == pytest.approx(np.mean(error**2), 1e-5)
        slope = 1.5 * x.T @ error * (2 / error.size)
        down, up = down - 0.5 * slope @ up.T, up - 0.5 * down.T @ slope
    session.save(path := tmp_path / "new" / "tuned.onnx")
    assert operators(path) == [node.op_type for node in FLOATS[name].graph.node]
    np.testing.assert_allclose(by_onnx_runtime(path), x @ (W + 1.5 * down @ up), 1e-4, 1e-5)


class Calibration:
    def __init__(self):
        self.get_next = iter([{"x": FEEDS["x"]}, None]).__next__


def in_four_bits(source, target):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


QUANTIZERS = {
    "four bits": in_four_bits,
    "dynamic": quantization.quantize_dynamic,
    "QDQ": lambda *paths: quantization.quantize_static(*paths, Calibration()),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantized_matrix_stays_as_it_is_beside_two_products(name, tmp_path):
    source, given, saved = (tmp_path / f"{x}.onnx" for x in ("source", "given", "saved"))
    onnx.save(FLOATS["MatMul"], source)
    QUANTIZERS[name](source, given)
    session = session_on(given)
    losses = [session.step(FEEDS) for _ in range(30)]
    assert losses[-1] < 0.7 * losses[0]
    session.save(saved)
    assert sorted(operators(saved)) == sorted([*operators(given), "MatMul", "MatMul", "Add"])
    before, after = (onnx.load(path).graph.initializer for path in (given, saved))
    assert after[: len(before)] == before[:]
    np.testing.assert_allclose(by_onnx_runtime(saved), session.run(["y"], FEEDS)[0], 0, 0.04)
    # Tuning it again leaves the first adapters frozen.
    again = session_on(saved, adapters=benday.LoRA("*"))
    assert len(again.weights()) == 2 and not again.weights().keys() & session.weights().keys()
    assert again.step(FEEDS) == pytest.approx(session.step(FEEDS), 1e-2)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantized_matrix_is_found_by_the_parameter_that_it_came_from(name, tmp_path):
    """As PyTorch's exporter writes a Linear: its matrix is transposed, and so has a new name."""
    model = model_of("y = MatMul(x, val_7)")
    model.graph.initializer[0].name = "val_7"
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_0: PARAMETER target='attn.q_proj.weight'",
    )
    note = onnx.helper.make_tensor_value_info("val_7", onnx.TensorProto.FLOAT, W.shape)
    note.metadata_props.add(
        key="pkg.onnxscript.optimizer.folded_from", value="['attn.q_proj.weight']"
    )
    model.graph.value_info.append(note)
    onnx.save(model, source := tmp_path / "source.onnx")
    QUANTIZERS[name](source, given := tmp_path / "given.onnx")
    for pattern in ("*attn*proj*", "attn"):
        session = session_on(given, adapters=benday.LoRA(pattern))
        assert list(session.weights()) == ["attn.q_proj.lora_A", "attn.q_proj.lora_B"]


def test_a_matrix_that_something_else_reads_is_not_merged(tmp_path):
    body = 'h = MatMul(x, "layer.weight") m = ReduceMean("layer.weight") y = Add(h, m)'
    session = session_on(model_of(body))
    session.step(FEEDS)
    session.save(path := tmp_path / "tuned.onnx")
    assert operators(path).count("MatMul") == 3
    np.testing.assert_allclose(by_onnx_runtime(path), session.run(["y"], FEEDS)[0], 1e-5, 1e-6)


def test_a_matrix_whose_transpose_is_read_in_another_graph_is_not_merged(tmp_path):
    then = "g () => (float[n, 40] z) { z = MatMul(x, w) }"
    otherwise = 'g () => (float[n, 40] z) { z = Einsum <equation = "nd,dc->nc"> (x, w) }'
    choice = f"If <then_branch = {then}, else_branch = {otherwise}> (flag)"
    session = session_on(
        model_of(f'w = Transpose("layer.weight") y = {choice}', W.T, ", bool flag")
    )
    session.step(FEEDS | {"flag": True})
    session.save(path := tmp_path / "tuned.onnx")
    down, up = session.weights().values()
    for flag in (False, True):
        found = by_onnx_runtime(path, flag=np.array(flag))
        np.testing.assert_allclose(found, FEEDS["x"] @ (W + flag * 1.5 * down @ up), 1e-4, 1e-5)


def test_the_name_of_a_folder_is_not_taken_for_a_file_s(tmp_path):
    with pytest.raises(benday.InputError, match=r"(?s)names a folder.*tuned/model\.onnx"):
        session_on(FLOATS["MatMul"]).save(f"{tmp_path}/tuned/")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shared", ["", 'm = ReduceMean("layer.weight")'], ids=["merged", "apart"])
def test_both_branches_get_one_adapter(shared, tmp_path):
    branch = 'g () => (float[n, 40] z) { z = MatMul(x, "layer.weight") }'
    body = f"{shared} y = If <then_branch = {branch}, else_branch = {branch}> (flag)"
    session = session_on(model_of(body, more=", bool flag"))
    session.step(FEEDS | {"flag": False})
    session.save(path := tmp_path / "tuned.onnx")
    down, up = session.weights().values()
    for flag in (False, True):
        found = by_onnx_runtime(path, flag=np.array(flag))
        np.testing.assert_allclose(found, FEEDS["x"] @ (W + 1.5 * down @ up), 1e-4, 1e-5)


def test_a_weight_that_trainable_names_is_trained_and_merged_too(tmp_path):
    session = session_on(FLOATS["MatMul"], trainable=["layer.weight"])
    for _ in range(3):
        session.step(FEEDS)
    session.save(path := tmp_path / "tuned.onnx")
    assert not np.array_equal(session.weights()["layer.weight"], W)
    np.testing.assert_allclose(by_onnx_runtime(path), session.run(["y"], FEEDS)[0], 1e-5, 1e-6)


def test_the_seed_decides_the_first_values_and_copies_go_on_alike(tmp_path):
    first, same, other = (session_on(FLOATS["MatMul"], seed=seed) for seed in (1, 1, 2))
    downs = [session.weights()["layer.lora_A"] for session in (first, same, other)]
    assert np.array_equal(downs[0], downs[1]) and not np.array_equal(downs[0], downs[2])
    first.step(FEEDS)
    first.save_checkpoint(tmp_path / "state")
    other.load_checkpoint(tmp_path / "state")
    copy = pickle.loads(pickle.dumps(first))
    assert len({(x.step(FEEDS), x.step(FEEDS)) for x in (first, other, copy)}) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: benday.LoRA([]), "patterns of LoRA"),
        (lambda: benday.LoRA("x", rank=0), "rank cannot be 0"),
        (lambda: benday.LoRA("x", alpha=float("nan")), "alpha cannot be nan"),
        (lambda: session_on(FLOATS["Gemm"], adapters=["layer"]), "adapters cannot be"),
        (lambda: session_on(FLOATS["Gemm"], adapters=benday.LoRA("ayer")), r"nearest .*'layer'"),
        (lambda: session_on(FLOATS["Gemm"], adapters=benday.LoRA("*", 10**9)), "64 and 40"),
        (lambda: session_on(benday.load(FLOATS["Gemm"])), "need an ONNX model"),
    ],
)
def test_misuse_is_explained(make, message):
    with pytest.raises(benday.InputError, match=message):
        make()


def test_a_decoder_is_saved_with_its_folder(tmp_path):
    write_folder(given := tmp_path / "given")
    (tuned := tmp_path / "tuned").mkdir()
    (tuned / "tokenizer_config.json").write_text(edited := json.dumps({"chat_template": "{{ 1 }}"}))
    loss = benday.CrossEntropy("logits", "labels", shift=1)
    session = benday.TrainingSession(
        given / "model.onnx", loss, benday.Adam(0.1), adapters=benday.LoRA("head")
    )
    text = list(b"xhello")
    for _ in range(60):
        session.step({"input_ids": [text], "labels": [text]})
    session.save(tuned / "other name.onnx")
    assert benday.TextGenerator(tuned).generate("xh", max_new_tokens=4) == "ello"
    assert (tuned / "tokenizer_config.json").read_text() == edited
