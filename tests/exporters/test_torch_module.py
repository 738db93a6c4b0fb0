"""`benday.torch.Module` beside the PyTorch modules whose exports it runs."""

import copy
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cut_models import Longest, detector, exported, sequences
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import benday
from benday.torch import Module
from onnx_text import POISONED, parse


class Heads(torch.nn.Module):
    """The first output is an integer, and each of the others has weights of its own."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 6)
        self.left, self.right = torch.nn.Linear(6, 3), torch.nn.Linear(6, 2)

    def forward(self, x, tokens):
        h = torch.nn.functional.gelu(self.body(x * self.embedding(tokens)))
        left = self.left(h).softmax(-1)
        return left.argmax(-1), left, self.right(h.mean(1))


def batch(rows=3, length=5):
    return torch.randn(rows, length, 4), torch.randint(9, (rows, length))


@pytest.fixture(scope="module")
def heads_file(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = Heads(), dict(zip(["x", "tokens"], batch()))
    axes = dict.fromkeys(inputs, {0: "batch", 1: "length"})  # noqa: RUF024
    path = tmp_path_factory.mktemp("heads") / "m.onnx"
    return model, exported(model, path, inputs, ["label", "left", "right"], axes)


@pytest.fixture
def pair(heads_file):
    model, path = heads_file
    return copy.deepcopy(model), Module(path, options=POISONED)


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_same_gradients(pair, loss_of, **tolerance):
    """Also where PyTorch's are None."""
    losses = []
    for module in pair:
        module.zero_grad()
        losses.append(loss_of(module))
        losses[-1].backward()
    assert_close(*losses, **tolerance)
    assert_close(*map(gradients, pair), **tolerance)


def total(outputs):
    return sum(x.sin().sum() for x in outputs if x.is_floating_point())


def test_an_optimizer_follows_pytorch_at_changing_sizes_with_two_programs(pair):
    optimizers = [torch.optim.AdamW(module.parameters(), lr=0.01) for module in pair]
    for sizes in [(3, 5), (1, 7), (8, 2), (4, 1), (2, 2)]:
        inputs = batch(*sizes)
        assert_same_gradients(pair, lambda module, inputs=inputs: total(module(*inputs)))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(*(module.state_dict() for module in pair))
    assert pair[1].compilations == 2


def test_two_calls_before_one_backward_pass_keep_their_own_residuals(pair):
    first, second = batch(3, 5), batch(2, 8)
    assert_same_gradients(pair, lambda m: total(m(*first)) * total(m(*second)) + total(m(*first)))


def test_inputs_get_gradients_and_may_be_named(pair):
    x, tokens = batch()
    x = x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    found = [torch.autograd.grad(total(module(tokens=tokens, x=x)), x) for module in pair]
    assert_close(*found)
    assert_close(pair[1](x.detach().numpy(), tokens=tokens.tolist()), pair[0](x, tokens))


def test_an_unused_output_gives_its_weights_no_gradient(pair):
    inputs = batch()
    for position in (1, 2):
        assert_same_gradients(pair, lambda module, n=position: module(*inputs)[n].square().sum())
    assert pair[1].left.weight.grad is None


def test_frozen_parameters_and_no_grad(pair):
    inputs = batch()
    for module in pair:
        module.requires_grad_(False).left.requires_grad_()
    assert [x.requires_grad for x in pair[1](*inputs)] == [False, True, False]
    assert_same_gradients(pair, lambda module: total(module(*inputs)))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not pair[1](*inputs)[1].requires_grad
            assert_close(*(module(*inputs) for module in pair))


def test_a_retained_graph_runs_again_and_an_output_may_be_overwritten(pair):
    inputs = batch()
    total([2 * pair[0](*inputs)[1]]).backward()
    loss = total([pair[1](*inputs)[1].mul_(2)])
    loss.backward(retain_graph=True)
    pair[1].zero_grad()
    loss.backward()
    assert_close(*map(gradients, pair))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_weight_that_changed_since_the_forward_pass_is_an_error(pair):
    loss = total(pair[1](*batch()))
    with torch.no_grad():
        pair[1].left.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_is_loaded_copied_pickled_and_saved(pair, tmp_path):
    other, (model, module), inputs = Heads(), pair, batch()
    module(*inputs)
    twin, pickled = copy.deepcopy(module), pickle.dumps(module)
    module.load_state_dict(other.state_dict(), assign=True)
    assert_same_gradients((other, module), lambda each: total(each(*inputs)))
    for earlier in (twin, pickle.loads(pickled)):
        assert_same_gradients((model, earlier), lambda each: total(each(*inputs)))
    module.save(tmp_path / "saved.onnx")
    feeds = {"x": inputs[0].numpy(), "tokens": inputs[1].numpy()}
    results = onnxruntime.InferenceSession(tmp_path / "saved.onnx").run(None, feeds)
    assert_close(tuple(map(torch.tensor, results)), other(*inputs))


def test_arguments_choose_the_outputs_and_the_parameters(heads_file):
    def names(**arguments):
        return {name.split(".")[0] for name in Module(heads_file[1], **arguments).state_dict()}

    assert names(outputs=["right"]) == {"embedding", "body", "right"}
    assert names(trainable=["left.*", "body.*"], frozen=["body.*"]) == {"left"}
    inputs = batch()
    assert_close(Module(heads_file[1], outputs=["right"])(*inputs), heads_file[0](*inputs)[2])


def test_stop_gradient_detaches_a_tensor(heads_file):
    model, hidden = copy.deepcopy(heads_file[0]), "/embedding/Gather_output_0"
    model.embedding.register_forward_hook(lambda *given: given[-1].detach())
    module = Module(heads_file[1], stop_gradient=[hidden])
    inputs = batch()
    for each in (model, module):
        total(each(*inputs)).backward()
    assert_close(gradients(module) | {"embedding.weight": None}, gradients(model))
    assert "embedding.weight" not in module.state_dict()


def test_adapters_are_the_only_parameters_and_are_saved(heads_file, tmp_path):
    module = Module(heads_file[1], outputs=["left"], adapters=benday.LoRA(["body*"], rank=2))
    assert sorted(x.shape for x in module.parameters()) == [(2, 6), (4, 2)]
    inputs, optimizer = batch(), torch.optim.SGD(module.parameters(), lr=0.1)
    before = module(*inputs)[..., 0].sum()
    before.backward()
    optimizer.step()
    assert module(*inputs)[..., 0].sum() < before
    module.save(tmp_path / "saved.onnx")
    assert_close(Module(tmp_path / "saved.onnx")(*inputs)[1], module(*inputs))


def test_a_quantized_product_does_not_round_its_input():
    """At `accuracy_level=4` inference rounds it to int8, which would hide a small update."""
    builder, random = benday.Builder(), np.random.default_rng(0)
    gain = builder.weight("gain", np.ones(64, np.float32))
    y = builder.op.Mul(builder.input("x", np.float32, ["N", 64]), gain)
    builder.output(y, "scaled")
    model, codes = builder.model, random.integers(256, size=(16, 2, 16), dtype=np.uint8)
    sizes = {"K": 64, "N": 16, "bits": 4, "block_size": 32, "accuracy_level": 4}
    operands = {"codes": codes, "scales": np.ones(32, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in operands.items())
    model.graph.node.append(
        onnx.helper.make_node(
            "MatMulNBits", ["scaled", *operands], ["y"], domain="com.microsoft", **sizes
        )
    )
    matrix = torch.tensor(np.stack([codes & 15, codes >> 4], -1).reshape(16, 64) - np.float32(8))
    module, x = Module(model, outputs=["y"], trainable=["gain"]), torch.randn(3, 64)
    assert_close(y := module(x), x @ matrix.T, atol=1e-4, rtol=1e-5)
    y.sum().backward()
    assert_close(module.gain.grad, x.sum(0) * matrix.sum(0), atol=1e-4, rtol=1e-5)


def test_mistakes_are_named(pair):
    module, (x, tokens) = pair[1], batch()
    for call, cause in [
        (lambda: module(x), r"\['tokens'\] are not fed"),
        (lambda: module(x, tokens, x), "but got 3"),
        (lambda: module(x, tokens, x=x), "both by position and by name"),
        (lambda: module(x, token=tokens), "no input named 'token'"),
        (lambda: module(x.double(), tokens), "'x' must be float32"),
        (lambda: module(x, tokens + 9), "Gather"),
        (lambda: module(x, tokens[:2]), "do not broadcast"),
        (
            lambda: torch.autograd.grad(
                total(module(x, tokens)), module.left.bias, create_graph=True
            ),
            "second derivatives",
        ),
        (lambda: module.double()(x, tokens), r"must stay float32.*float64"),
    ]:
        with pytest.raises(benday.Error, match=cause):
            call()


def test_dropout_follows_the_mode_and_pytorchs_seed():
    module = Module(
        parse("""g (float[N] x) => (float[N] y) <float[1] weight = {3}, float rate = {0.5}> {
            v = Mul(x, weight)  y = Dropout(v, rate) }""")
    )
    x = torch.ones(200, requires_grad=True)
    torch.manual_seed(1)
    first, second = module(x), checkpoint(module, x, use_reentrant=False)
    assert set(first.tolist()) == {0, 6}
    assert not first.equal(second)
    (first + 10 * second).sum().backward()
    assert_close(x.grad, first + 10 * second)
    torch.manual_seed(1)
    assert module(x).equal(first)
    generator = torch.get_rng_state()
    assert_close(module.eval()(x), 3 * x)
    assert torch.get_rng_state().equal(generator)


def test_live_batch_normalization_keeps_its_statistics_in_buffers(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers, torch.nn.MaxPool2d(2))
    for tensor in layers[1].state_dict().values():
        tensor += torch.rand(3) if tensor.ndim else 0
    path = exported(model, tmp_path / "m.onnx", {"x": torch.randn(2, 2, 8, 8)}, ["y"])
    pair = model, Module(path, batch_norm="live")
    for training in (True, True, False):
        x = torch.randn(40, 2, 8, 8)
        assert_same_gradients(
            [module.train(training) for module in pair],
            lambda module, x=x: module(x).square().mean(),
            atol=1e-3,
            rtol=1e-3,
        )
    expected = {name: x for name, x in model.named_buffers() if x.ndim}
    assert_close(dict(pair[1].named_buffers()), expected, atol=1e-3, rtol=0)


def test_a_detector_has_pytorchs_gradients(tmp_path):
    model, path = detector(tmp_path)
    pair = model, Module(path)
    for size in (16, 20, 24):
        images = 4 * torch.randn(2, 1, 3, size, 18)
        assert_same_gradients(
            pair, lambda m, images=images: sum(total(m(x)) for x in images), atol=1e-4, rtol=1e-4
        )
    assert pair[1].compilations == 4


def test_a_model_that_masks_by_its_longest_sequence_has_pytorchs_gradients(tmp_path):
    torch.manual_seed(0)
    model = Longest()
    pair = model, Module(exported(model, tmp_path / "m.onnx", sequences(5), ["logits"]))
    first, second = sequences(7), sequences(4)
    assert_same_gradients(pair, lambda module: (module(**first) * module(**second)).sum())


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 4)

    def forward(self, x):
        h = x[:, 0]
        for step in range(x.shape[1]):
            h = self.cell(h).tanh() + x[:, step]
        return h


def test_a_loop_keeps_what_its_backward_pass_reads(tmp_path):
    torch.manual_seed(0)
    model, axes = Recurrent(), {"x": {0: "batch", 1: "length"}}
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model)
    pair = model, Module(exported(scripted, tmp_path / "m.onnx", {"x": batch()[0]}, ["y"], axes))
    first, second = batch(3, 6)[0], batch(3, 2)[0]
    assert_same_gradients(pair, lambda module: (module(first) * module(second)).sum())
    assert pair[1].compilations == 2


def test_the_backward_pass_repeats_no_part_of_the_forward_pass():
    calls = []

    def twice(x):
        calls.append(x)
        return 2 * x

    operator = benday.NumpyOperator(twice, lambda x: x.type, lambda gradient, *_: [2 * gradient])
    model = parse("""g (float[N] x) => (float[N] y) { y = local.block(x) }
        <function> block (x) => (y) { doubled = local.Twice(x)  y = Sin(doubled) }""")
    x = torch.randn(5, requires_grad=True)
    Module(model, lowerings={"local.Twice": operator})(x).sum().backward()
    assert_close(x.grad, 2 * (2 * x).cos())
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_floats_keep_their_type(dtype, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    model, x = model.to(dtype), torch.randn(3, 4, dtype=dtype)
    pair = model, Module(exported(model, tmp_path / "m.onnx", {"x": x}, ["y"]))
    error = 8 * torch.finfo(dtype).eps
    assert_same_gradients(pair, lambda module: module(x).sum(), atol=error, rtol=error)


def test_names_that_pytorch_reserves_get_an_underscore():
    names = ["a", "a.b", "training.save", "c..", "onnx::MatMul_1"]
    builder = benday.Builder()
    y = builder.input("x", np.float32, [2, 2])
    for name in names:
        y = builder.op.MatMul(y, builder.weight(name, np.full((2, 2), 0.5, np.float32)))
    builder.output(y, "y")
    module = Module(builder.model, trainable=names)
    assert module.state_dict().keys() == {"a", "a_.b", "training_.save", "c._._", "onnx::MatMul_1"}
    assert_close(module(torch.ones(2, 2)), torch.ones(2, 2))


def test_the_manuals_blocks_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```$", page)), {"__name__": "__main__"})
    onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
