"""Quantization, attention, signals, sampling and com.microsoft, against ONNX Runtime and NumPy."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import benday
from differences import compare, project
from single_nodes import Case, Fed, peer_session, poisoned_session, run_node
from specialist_cases import CASES, ROTATIONS, codes, microsoft, scales, standard, weights

SIZES = [{"N": 2, "H": 7, "W": 9}, {"N": 3, "H": 6, "W": 20}]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_program_agrees_with_the_peer_at_every_size(case):
    model, programs = case.model(), []
    session, peer = poisoned_session(model), peer_session(model)
    for sizes in SIZES:
        feeds = case.feeds(sizes)
        assert_close(session.run(None, feeds), peer.run(None, feeds))
        programs.append(session.program)
    assert programs[0] is programs[1]


DIFFERENTIABLE = {
    (case.operator, case.attributes.get("mode")): case
    for case in reversed(CASES)
    if case.operator in ("Attention", "RotaryEmbedding", "GridSample", "RoiAlign", "DeformConv")
    and type(case) is Case
}


@pytest.mark.parametrize("case", DIFFERENTIABLE.values(), ids=str)
def test_gradient(case):
    feeds = case.feeds({"N": 2, "H": 3, "W": 4}, "float64")
    ir = benday.load(case.model("float64"), examples=feeds)
    wrt = [tensor for tensor in ir.main.inputs if tensor.dtype == np.float64]
    loss = project(ir.main.outputs, np.random.default_rng(0))
    compare(ir, loss, wrt, benday.grad(loss, wrt), feeds)


@pytest.mark.parametrize("case", [case for case in CASES if "Attention" in case.operator], ids=str)
def test_attention_is_one_blocked_kernel(case):
    session = benday.InferenceSession(case.model())
    session.run(None, case.feeds(SIZES[0]))
    assert [kernel.kind for kernel in session.program.kernels].count("attention") == 1


def grouped_attention(packed, **attributes):
    numbers = [Fed(shape, dtype="int32") for shape in (("N",), ())]
    rotations = [np.tile(table, 2) for table in ROTATIONS] if "do_rotary" in attributes else []
    sink = [None] * (4 - len(rotations)) + [weights(4)] if attributes.pop("sink", 0) else []
    widths = [128, None, None] if packed else [64, 32, 32]
    return microsoft(
        "GroupQueryAttention",
        *(width and ("N", "H", width) for width in widths),
        *[("N", 2, "W", 16)] * 2,
        *numbers,
        *rotations,
        *sink,
        **{"outputs": 3, "num_heads": 4, "kv_num_heads": 2, **attributes},
    )


@pytest.mark.parametrize(
    "case",
    [
        grouped_attention(False, do_rotary=1, local_window_size=3),
        grouped_attention(True, do_rotary=1, rotary_interleaved=1, softcap=1.5, sink=1),
        grouped_attention(False, smooth_softmax=1),
    ],
    ids=str,
)
def test_grouped_attention_through_a_prompt_and_its_continuations(case):
    model = case.model()
    session, peer = poisoned_session(model), peer_session(model)
    # New tokens, the cache's length, and each row's length afterwards.
    for new, cached, totals in [(5, 0, [5, 5]), (1, 5, [6, 4]), (3, 6, [9]), (1, 20, [8, 11])]:
        feeds = case.feeds({"N": len(totals), "H": new, "W": cached})
        feeds.update(x5=np.int32(totals) - 1, x6=np.array(max(totals), np.int32))
        assert_close(session.run(None, feeds), peer.run(None, feeds))


def test_a_wholly_masked_row_of_attention_is_zeros():
    query = np.ones((1, 1, 2, 4), np.float32)
    for mask in (np.array([[True, True], [False, False]]), np.float32([[0, 0], [-np.inf] * 2])):
        assert run_node("Attention", 23, *[query] * 3, mask)[0, 0].tolist() == [[1] * 4, [0] * 4]


@pytest.mark.parametrize(
    ("length", "parts", "inverse", "onesided"),
    [
        (1, 1, 0, 0),
        (400, 1, 0, 1),
        (7, 2, 1, 1),
        (1031, 1, 0, 1),
        (2 * 521, 2, 1, 0),
        (2048, 2, 1, 1),
        (3 * 2**15, 2, 0, 0),
    ],
)
def test_fourier_transforms_of_any_length(length, parts, inverse, onesided):
    x = np.random.default_rng(0).normal(size=(2, length * 3 // 4 + 1, 2, parts)).astype(np.float32)
    flags = {"inverse": inverse, "onesided": onesided}
    result = run_node("DFT", 20, x, np.array(length), np.array(1), constant=(1, 2), **flags)
    signal = x.astype(np.float64).view(complex if parts == 2 else float)[..., 0]
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    expected = np.ascontiguousarray(function(signal, length, 1))[..., None].view(np.float64)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    "case",
    [
        microsoft(
            "MatMulNBits",
            *((3, 256), codes("uint8", 128, 8, 16), scales(128, 8)),
            K=256,
            N=128,
            block_size=32,
        ),
        standard(
            "DequantizeLinear", 21, codes("int8", 250, 128), scales(8, 128), axis=0, block_size=32
        ),
    ],
    ids=str,
)
def test_constant_weights_are_dequantized_once(case):
    ir = benday.load(case.model())
    assert [op.type for op in ir.main.ops] in ([], ["MatMul"])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (standard("QuantizeLinear", 21, (2, 3), scales(4)), "shape"),
        (
            standard("DequantizeLinear", 21, codes("int8", 2, 9), scales(2, 2), block_size=3),
            "shape",
        ),
        (standard("Attention", 23, (1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)), "heads"),
        (standard("DFT", 20, (2, 8, 3)), "parts"),
        (standard("GridSample", 20, (1, 1, 2, 2), (1, 2, 2, 2), mode="area"), "mode"),
        (standard("RoiAlign", 16, (1, 1, 2, 2), (1, 4), np.array([1])), "batch index"),
        (
            standard("RoiAlign", 16, (1, 1, 2, 2), np.float32([[0, 0, 1e9, 1e9]]), np.array([0])),
            "samples",
        ),
    ],
    ids=str,
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(benday.Error, match=f"the_node.*{message}"):
        poisoned_session(case.model()).run(None, case.feeds({}))


GGUF = {
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
    "q1_0": (128, 18),
    "q2_0": (64, 18),
}
"""Elements and bytes of a block."""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GGUF)
def test_constant_gguf_blocks_fold_to_what_the_standard_gives(name):
    elements, size = GGUF[name]
    attributes = {"format": f"gguf:{name}", "shape": [100, 2 * elements]}
    model = standard("DequantizePacked", 29, codes("uint8", 200 * size), **attributes).model()
    [result] = benday.load(model).main.outputs
    assert result.role == "constant"
    np.testing.assert_array_equal(result.data.read(), ReferenceEvaluator(model).run(None, {})[0])


@pytest.mark.parametrize("length", [20, 21, 1024])
def test_a_negative_real_bin_lies_on_the_side_of_the_phase_pi(length):
    x = -np.random.default_rng(0).uniform(1, 2, (3, length, 1)).astype(np.float32)
    x[:, ::2] *= 3
    result = run_node("DFT", 17, x, onesided=1)
    expected = np.fft.rfft(x[..., 0].astype(np.float64))
    real = expected.imag == 0
    assert real[:, 0].all()
    assert (result[..., 1][real] > 0).all()
    np.testing.assert_allclose(result[real] @ [1, 1j], expected[real], rtol=1e-5)


def test_a_real_bin_that_cancels_exactly_has_a_phase():
    """As a vocoder asks for it: by the arctangent of a quotient, which 0 / 0 would spoil."""
    x = np.arange(1, 9, dtype=np.float32).repeat(20).reshape(8, 20, 1) / 64
    real, imaginary = run_node("DFT", 17, x, onesided=1)[:, -1].T
    assert not real.any() and imaginary.all()
    assert np.abs(imaginary).max() < 1e-15
    assert not run_node("DFT", 17, 0 * x, onesided=1).any()


@pytest.mark.parametrize("scale_shape", [(2,), (2, 20)])
def test_a_quantized_lstm_is_the_float_one_with_the_same_weights(scale_shape):
    stored = [codes("uint8", 2, rows, 20) for rows in (3, 5)]
    steps = [(scales(*scale_shape) / 9, np.full(scale_shape, 125, np.uint8)) for _ in stored]
    x, bias, settings = ("H", "N", 3), weights(2, 40), {"direction": "bidirectional"}
    inputs = [x, *stored, bias, None, None, None, None, *steps[0], *steps[1]]
    case = microsoft("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=5, **settings)
    reals = [
        ((np.float32(matrix) - zero.reshape(2, 1, -1)) * scale.reshape(2, 1, -1)).swapaxes(1, 2)
        for matrix, (scale, zero) in zip(stored, steps)
    ]
    plain = standard("LSTM", 17, x, *reals, bias, outputs=3, hidden_size=5, **settings)
    feeds = case.feeds(SIZES[0])
    results = poisoned_session(case.model()).run(None, feeds)
    assert_close(results, peer_session(plain.model()).run(None, feeds))
    # The peer also rounds the input and the states to bytes.
    for ours, theirs in zip(results, peer_session(case.model()).run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_a_file_optimized_for_one_processor_is_refused_with_the_mend():
    model = microsoft("ReorderOutput", (1, 8, 2, 2), channels=8).model()
    model.opset_import[-1].domain = model.graph.node[0].domain = "com.microsoft.nchwc"
    with pytest.raises(benday.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        benday.InferenceSession(model)
