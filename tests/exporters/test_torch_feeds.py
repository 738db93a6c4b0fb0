"""PyTorch's tensors as feeds."""

import onnx.parser
import pytest
import torch

import benday


def widened(type, x):
    text = f"""<ir_version: 10, opset_import: ["": 21]>
    g ({type}[N, M] x) => (float[N, M] y) {{ y = Cast<to = 1>(x) }}"""
    return benday.InferenceSession(onnx.parser.parse_model(text)).run(None, {"x": x})[0].tolist()


class Unversioned:
    """Exports as libraries did before DLPack 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


def test_a_lazy_negation_is_kept():
    x = torch.tensor([[1 + 2j, 3 - 4j]]).conj().imag
    assert widened("float", x) == [[-2, 4]]
    assert x.is_neg()


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_small_floats_come_by_dlpack(name):
    x = torch.linspace(-3, 4, 12).reshape(3, 4).to(getattr(torch, name)).T[1:]
    for feed in (x, Unversioned(x)):
        assert widened(name.replace("_", ""), feed) == x.float().tolist()


def test_bfloat16_is_not_taken_for_another_type():
    with pytest.raises(benday.InputError, match="must be uint16, not bfloat16"):
        widened("uint16", torch.ones(1, 1, dtype=torch.bfloat16))


def test_fit_reads_tensors_as_run_does():
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (bfloat16[N] a, float[N] b) => (float loss) <float[1] w = {1}> {
        wide = Cast<to = 1>(a)
        both = Add(wide, b)
        weighted = Mul(both, w)
        loss = ReduceMean<keepdims = 0>(weighted)
    }"""
    model = onnx.parser.parse_model(text)
    session = benday.TrainingSession(model, loss="loss", optimizer=benday.SGD(1), trainable=["w"])
    b = torch.tensor([2j, 4j]).conj().imag
    session.fit({"a": torch.ones(2, dtype=torch.bfloat16), "b": b}, batch_size=2)
    assert session.weights()["w"].tolist() == [1 - (1 - 3)]
