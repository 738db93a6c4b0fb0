"""EmbeddingBag, which both of PyTorch's exporters write as a Loop over slices."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch

import benday
from sampling import sampled

WORDS, WIDTH = 11, 3


class Case(NamedTuple):
    mode: str
    dynamo: bool
    form: str = "offsets"
    padding: int | None = None
    scaled: bool = False
    fixed: bool = False
    optimize: bool = True

    def __str__(self):
        changed = [name for name, x in self._field_defaults.items() if getattr(self, name) != x]
        words = [self.form if name == "form" else name for name in changed]
        return "-".join([self.mode, "dynamo" if self.dynamo else "torchscript", *words])


MODES, FORMS, EXPORTERS = ("sum", "mean", "max"), ("offsets", "last", "rows"), (True, False)
CASES = [
    *(Case(mode, dynamo, form) for mode in MODES for form in FORMS for dynamo in EXPORTERS),
    *(Case("sum", dynamo, form, scaled=True) for form in FORMS for dynamo in EXPORTERS),
    *(Case("mean", dynamo, form, fixed=True) for form in FORMS for dynamo in EXPORTERS),
    # TorchScript's exporter refuses a padding_idx.
    *(Case(mode, True, form, padding=2) for mode in MODES for form in FORMS),
    Case("sum", True, padding=2, scaled=True, fixed=True),
    *(Case(mode, True, "last", x, optimize=False) for mode in MODES for x in (None, 2)),
]


class Classifier(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(
            WORDS,
            WIDTH,
            mode=case.mode,
            include_last_offset=case.form == "last",
            padding_idx=case.padding,
        )
        self.head = torch.nn.Linear(WIDTH, 2)
        # Different words tie for the maximum.
        self.bag.weight.data.round_()

    def forward(self, ids, offsets=None, scales=None):
        return self.head(self.bag(ids, offsets, scales))


def feeds_for(case, lengths, seed):
    random = np.random.default_rng(seed)
    # For the maximum of an empty bag TorchScript's file says -inf, where PyTorch gives 0.
    if case.mode == "max" and not case.dynamo:
        lengths = np.maximum(lengths, 1)
    shape = (len(lengths), max(lengths)) if case.form == "rows" else sum(lengths)
    feeds = {"ids": random.integers(0, WORDS, shape)}
    if case.padding is not None:
        feeds["ids"].flat[: lengths[0]] = feeds["ids"].flat[::3] = case.padding
    if case.form != "rows":
        feeds["offsets"] = np.cumsum([0, *lengths])[: len(lengths) + (case.form == "last")]
    if case.scaled:
        feeds["scales"] = random.standard_normal(shape, np.float32)
    return feeds


def export(model, case, feeds, path):
    axes = {name: {0: "bags" if name == "offsets" else "count"} for name in feeds}
    if case.form == "rows":
        axes = {name: {0: "bags", 1: "length"} for name in feeds}
    axes = None if case.fixed else axes
    if case.dynamo:
        settings = {"dynamic_shapes": axes, "verbose": False, "optimize": case.optimize}
    else:
        settings = {"dynamic_axes": axes, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            (),
            path,
            kwargs={name: torch.tensor(x) for name, x in feeds.items()},
            input_names=list(feeds),
            output_names=["y"],
            **settings,
        )


@pytest.mark.parametrize("case", sampled([(case,) for case in CASES], every=9), ids=str)
def test_bags_have_pytorchs_results_and_gradients(case, tmp_path):
    torch.manual_seed(0)
    model, path = Classifier(case), tmp_path / "model.onnx"
    batches = [[2, 4, 0, 3], [0, 3, 6, 0], [3, 0, 0, 7, 1, 2], [5, 8, 2]][: 2 if case.fixed else 4]
    if case.fixed and case.form == "rows":
        batches = batches[:1] * 2
    export(model, case, feeds_for(case, batches[0], 0), path)
    inference = benday.InferenceSession(path)
    training = benday.TrainingSession(path, benday.MeanSquaredError("y", "target"), benday.SGD())
    assert "bag.weight" in training.weights()
    for seed, lengths in enumerate(batches):
        feeds = feeds_for(case, lengths, seed)
        tensors = {name: torch.tensor(x) for name, x in feeds.items()}
        wrt = {"bag.weight": model.bag.weight}
        if case.scaled:
            wrt["scales"] = tensors["scales"].requires_grad_()
        y = model(**tensors)
        np.testing.assert_allclose(inference.run(None, feeds)[0], y.detach(), atol=1e-5)
        feeds["target"] = np.ones(y.shape, np.float32)
        expected = torch.autograd.grad((y - 1).square().mean(), list(wrt.values()))
        for ours, theirs in zip(training.gradients(feeds, list(wrt)).values(), expected):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert inference.compilations == training.compilations == 1
    assert not training.program.ir.ops_of_type("Loop")
    assert training.step(feeds) > training.step(feeds)


def test_lazy_adam_takes_the_steps_of_sparse_adam(tmp_path):
    torch.manual_seed(0)
    table = torch.nn.Embedding(50_000, WIDTH, sparse=True)
    batches = torch.tensor([[3, 9, 3, 49_999], [9, 4, 4, 0], [3, 7, 8, 9]])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            table,
            (batches[0],),
            tmp_path / "table.onnx",
            input_names=["ids"],
            output_names=["y"],
            dynamo=False,
        )
    loss = benday.MeanSquaredError("y", "wanted")
    session = benday.TrainingSession(
        tmp_path / "table.onnx", loss, benday.Adam(0.1, eps=0.01, lazy=True)
    )
    optimizer, wanted = (
        torch.optim.SparseAdam(table.parameters(), 0.1, eps=0.01),
        torch.ones(4, WIDTH),
    )
    for ids in batches:
        session.step({"ids": ids, "wanted": wanted})
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(table(ids), wanted).backward()
        optimizer.step()
    np.testing.assert_allclose(session.weights()["weight"], table.weight.detach(), atol=1e-6)
