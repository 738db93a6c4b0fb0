"""Schedules, groups, losses and ways of accumulating follow PyTorch's losses over 20 steps."""

import functools
import io
import types

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import benday
from benday import ops

STEPS, CLASSES = 20, 5
WEIGHT = [0.5, 2, 1, 0, 3]


class Tagger(torch.nn.Module):
    """x [batch, time, 6] to logits [batch, time, CLASSES]."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.norm = torch.nn.Linear(6, 8), torch.nn.LayerNorm(8)
        self.head = torch.nn.Linear(8, CLASSES)
        torch.nn.init.normal_(self.norm.weight, 1, 0.1)
        torch.nn.init.normal_(self.norm.bias, 0, 0.1)

    def forward(self, x):
        return self.head(self.norm(self.body(x)).tanh())


class TimeFirst(Tagger):
    def forward(self, x):
        return super().forward(x).transpose(0, 1)


class ClassesSecond(Tagger):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


class Distilled(Tagger):
    """The exporter drops the `detach`."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(8, CLASSES)

    def forward(self, x):
        hidden = self.norm(self.body(x)).tanh()
        return self.head(hidden), self.teacher(hidden).detach()


@functools.cache
def exported(kind, outputs=("logits",)):
    file = io.BytesIO()
    axes = {"x": {0: "batch", 1: "time"}}
    names = {"input_names": ["x"], "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(kind(), (torch.zeros(2, 3, 6),), file, dynamo=False, **names)
    return file.getvalue()


def batch(step, rows=None, time=None):
    """Sizes change from step to step, and so does the share of labels that count."""
    random = np.random.default_rng(step)
    shape = rows or 2 + step % 3, time or 7 + step % 4
    x = random.standard_normal((*shape, 6), np.float32)
    labels = np.where(random.random(shape) < 0.2 * (step % 4), -100, x[..., :CLASSES].argmax(-1))
    labels[0, -1] = 1
    return {"x": x, "labels": labels}


def tensors_of(feeds):
    return {name: torch.as_tensor(value) for name, value in feeds.items()}


def cross_entropy(model, feeds, shift=0, **settings):
    logits, labels = model(feeds["x"]), feeds["labels"]
    logits = logits[:, : logits.shape[1] - shift].flatten(0, 1)
    return functional.cross_entropy(logits, labels[:, shift:].flatten(0, 1), **settings)


def assert_follows(session, model, loss, optimizer=None, scheduler=None, batches=batch):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1)
    ours, theirs = [], []
    for step in range(STEPS):
        ours.append(session.step(batches(step)))
        value = loss(model, tensors_of(batches(step)))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        theirs.append(value.item())
        if scheduler:
            scheduler.step()
    np.testing.assert_allclose(ours, theirs, 1e-4)
    assert session.compilations == 1


def trainer(loss=None, optimizer=None, model=None, **settings):
    return benday.TrainingSession(
        model or exported(Tagger),
        loss or benday.CrossEntropy("logits", "labels"),
        optimizer or benday.AdamW(0.02, weight_decay=0.1),
        threads=1,
        **settings,
    )


pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("rate", "schedule"),
    [
        (
            benday.Cosine(0.05, 20, 4),
            lambda x: transformers.get_cosine_schedule_with_warmup(x, 4, 20),
        ),
        (
            benday.Linear(0.05, 15, 3),
            lambda x: transformers.get_linear_schedule_with_warmup(x, 3, 15),
        ),
        (lambda n: 0.05 * 0.5 ** (n // 4), lambda x: torch.optim.lr_scheduler.StepLR(x, 4, 0.5)),
    ],
)
def test_schedules(rate, schedule):
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    session = trainer(optimizer=benday.AdamW(rate))
    assert_follows(session, model, cross_entropy, optimizer, schedule(optimizer))


GROUPS = {
    "AdamW": {"weight_decay": 0.5, "betas": (0.5, 0.8), "amsgrad": True, "eps": 1e-3},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"weight_decay": 0.5, "maximize": True},
    "RMSprop": {"alpha": 0.7, "centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.3, "eps": 0.1},
}


@pytest.mark.parametrize("kind", GROUPS)
def test_groups(kind):
    """The head's bias is the first pattern's, and its matrix is known only by its module."""
    model, own = Tagger(), GROUPS[kind]
    groups = [
        {"params": [model.body.bias, model.norm.bias, model.head.bias], **own},
        {"params": [model.head.weight], "lr": 0.06},
        {"params": [model.norm.weight], "lr": 0.001},
        {"params": [model.body.weight]},
    ]
    optimizer = getattr(torch.optim, kind)(groups, 0.02)
    factors = [*[lambda n: 1 - n / 30] * 2, lambda n: 1, lambda n: 1 - n / 30]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    patterns = {"*bias": own, "head.*": {"lr_scale": 3}, "norm.weight": {"lr": 0.001}}
    session = trainer(optimizer=getattr(benday, kind)(benday.Linear(0.02, 30), groups=patterns))
    assert_follows(session, model, cross_entropy, optimizer, scheduler)


@pytest.mark.parametrize(
    "settings",
    [
        {"shift": 1},
        {"weight": WEIGHT},
        {"shift": 2, "weight": WEIGHT, "label_smoothing": 0.2},
        {"weight": WEIGHT, "label_smoothing": 0.1, "reduction": "sum"},
        {"soft": True},
        {"soft": True, "shift": 1, "weight": WEIGHT, "label_smoothing": 0.1},
    ],
    ids=str,
)
def test_cross_entropy(settings):
    def batches(step):
        feeds = batch(step)
        soft = torch.as_tensor(feeds["x"][..., :CLASSES]).softmax(-1).numpy()
        return {**feeds, "labels": soft} if "soft" in settings else feeds

    theirs = {
        x: torch.tensor(y) if x == "weight" else y for x, y in settings.items() if x != "soft"
    }
    session = trainer(benday.CrossEntropy("logits", "labels", **settings))
    assert_follows(session, Tagger(), functools.partial(cross_entropy, **theirs), batches=batches)


def test_cross_entropy_with_the_classes_on_the_second_axis():
    def loss(model, feeds):
        logits, labels = model(feeds["x"])[..., :-1], feeds["labels"][:, 1:]
        return functional.cross_entropy(logits, labels, torch.tensor(WEIGHT))

    ours = benday.CrossEntropy("logits", "labels", axis=1, shift=1, weight=torch.tensor(WEIGHT))
    assert_follows(trainer(ours, model=exported(ClassesSecond)), ClassesSecond(), loss)


@pytest.mark.parametrize(
    ("kind", "with_lengths", "settings"),
    [
        (Tagger, False, {}),
        (TimeFirst, True, {"blank": 4, "zero_infinity": True}),
        (Tagger, True, {"reduction": "sum", "zero_infinity": True}),
    ],
)
def test_ctc(kind, with_lengths, settings):
    """Labels repeat, some rows have none, and with lengths some have too few frames."""

    def whole(step):
        random, x = np.random.default_rng(step), batch(step)["x"]
        labels = random.integers(1, 4, (len(x), 3 + step % 2))
        counts = random.integers(0, labels.shape[1] + 1, len(x))
        frames = random.integers(2 if with_lengths else x.shape[1], x.shape[1] + 1, len(x))
        if not with_lengths:
            labels[np.arange(labels.shape[1]) >= counts[:, None]] = -100 * (step % 2)
        return {"x": x, "labels": labels, "frames": frames, "counts": counts}

    def loss(model, feeds):
        feeds = tensors_of(whole(next(steps)))
        logs = Tagger.forward(model, feeds["x"]).log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(
            logs, feeds["labels"], feeds["frames"], feeds["counts"], **settings
        )

    steps, lengths = iter(range(STEPS)), ["frames", "counts"] * with_lengths
    session = trainer(benday.CTC("logits", "labels", *lengths, **settings), model=exported(kind))
    fed = ["x", "labels", *lengths]
    assert_follows(session, kind(), loss, batches=lambda n: {x: whole(n)[x] for x in fed})


def test_a_function_of_hidden_tensors_weights_and_targets():
    def ours(tensors):
        error = ops.reduce_mean(tensors["logits"], [1, 2]) - tensors["score"]
        penalty = ops.reduce_sum(tensors["norm.weight"] ** 2)
        hidden = ops.reduce_mean(abs(tensors["/body/Add_output_0"]))
        return ops.reduce_mean(error * error) + 0.01 * penalty + hidden

    def theirs(model, feeds):
        error = model(feeds["x"]).mean((1, 2)) - feeds["score"]
        hidden = model.body(feeds["x"]).abs().mean()
        return error.square().mean() + 0.01 * model.norm.weight.square().sum() + hidden

    def batches(step):
        return {"x": (x := batch(step)["x"]), "score": x[:, 0, 0]}

    session = trainer(benday.Loss(ours, targets={"score": ("float32", ["batch"])}))
    assert_follows(session, Tagger(), theirs, batches=batches)


@pytest.mark.parametrize("in_the_function", [False, True])
def test_a_detach_is_put_back(in_the_function):
    """Decay must not shrink the teacher, which PyTorch gives no gradient."""

    def ours(tensors):
        goal = ops.stop_gradient(tensors["goal"]) if in_the_function else tensors["goal"]
        return ops.reduce_mean((tensors["logits"] - goal) ** 2)

    model, stopped = exported(Distilled, ("logits", "goal")), ["goal"] * (not in_the_function)
    session = trainer(benday.Loss(ours), model=model, stop_gradient=stopped)
    assert len(session.weights()) == 6

    def theirs(model, feeds):
        return functional.mse_loss(*model(feeds["x"]))

    assert_follows(session, Distilled(), theirs, batches=lambda n: {"x": batch(n)["x"]})


def test_frozen_weights():
    model = Tagger()
    for parameter in (model.body.weight, model.body.bias, model.norm.bias):
        parameter.requires_grad_(False)
    assert_follows(trainer(frozen=["body.*", "norm.bias"]), model, cross_entropy)


@pytest.mark.parametrize(
    ("by", "settings"),
    [
        ("batches", {}),
        ("targets", {}),
        ("targets", {"shift": 1, "weight": WEIGHT}),
        ("targets", {"reduction": "sum"}),
    ],
)
def test_accumulating(by, settings):
    """The schedule counts updates, and the clipping acts on the whole gradient."""
    model, rate = Tagger(), benday.Cosine(0.3, STEPS, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.5)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, STEPS)
    loss = benday.CrossEntropy("logits", "labels", **settings)
    session = trainer(loss, benday.SGD(rate, 0.5), accumulate=3, accumulate_by=by, clip_norm=0.7)
    own = settings | ({"weight": torch.tensor(WEIGHT)} if "weight" in settings else {})
    for update in range(STEPS):
        parts = [batch(3 * update + n, time=9) for n in range(3)]
        losses = [cross_entropy(model, tensors_of(feeds), **own) for feeds in parts]
        ours = [session.step(feeds) for feeds in parts]
        np.testing.assert_allclose(ours, [value.item() for value in losses], 1e-4)
        large = {name: np.concatenate([feeds[name] for feeds in parts]) for name in parts[0]}
        whole = (
            sum(losses) / 3 if by == "batches" else cross_entropy(model, tensors_of(large), **own)
        )
        optimizer.zero_grad()
        whole.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()
        scheduler.step()


def spelled(model, feeds):
    logs, labels = model(feeds["x"]).log_softmax(-1).transpose(0, 1), feeds["labels"]
    frames = torch.full([len(labels)], len(logs))
    return functional.ctc_loss(logs, labels, frames, (labels > 0).sum(1))


def of_logits(function):
    return lambda model, feeds: function(model(feeds["x"]), feeds["labels"])


def chances(x):
    return torch.as_tensor(x[..., :CLASSES]).softmax(-1).numpy()


OTHER_LOSSES = {
    "MeanSquaredError": (of_logits(functional.mse_loss), chances, {}),
    "L1": (of_logits(functional.l1_loss), chances, {}),
    "BinaryCrossEntropy": (of_logits(functional.binary_cross_entropy_with_logits), chances, {}),
    "CrossEntropy": (functools.partial(cross_entropy, shift=1), chances, {"soft": 1, "shift": 1}),
    "CTC": (spelled, lambda x: np.sort(x[:, :3, :4].argmax(-1))[:, ::-1].copy(), {}),
    "Loss": (of_logits(functional.l1_loss), chances, {}),
}


@pytest.mark.parametrize("kind", OTHER_LOSSES)
def test_other_losses_accumulate_by_targets(kind):
    """Two batches of unequal size make the update of both together."""
    theirs, labels_for, settings = OTHER_LOSSES[kind]
    if kind == "Loss":
        targets = {"labels": ("float32", ["batch", "time", CLASSES])}
        loss = benday.Loss(lambda x: ops.reduce_mean(abs(x["logits"] - x["labels"])), targets)
    else:
        loss = getattr(benday, kind)("logits", "labels", **settings)
    model, session = Tagger(), trainer(loss, benday.SGD(0.3), accumulate=2, accumulate_by="targets")
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for update in range(STEPS):
        feeds = {"x": (x := batch(update, rows=6)["x"]), "labels": labels_for(x)}
        for rows in (slice(0, 2), slice(2, 6)):
            part = {name: value[rows] for name, value in feeds.items()}
            assert session.step(part) == pytest.approx(theirs(model, tensors_of(part)).item(), 1e-4)
        optimizer.zero_grad()
        theirs(model, tensors_of(feeds)).backward()
        optimizer.step()


@pytest.mark.parametrize("scale", [1000.0, "dynamic"])
def test_a_loss_scale_changes_neither_the_loss_nor_the_update(scale):
    model, session = Tagger(), trainer(optimizer=benday.SGD(0.3, 0.5), loss_scale=scale)
    assert_follows(session, model, cross_entropy, torch.optim.SGD(model.parameters(), 0.3, 0.5))


class Embedded(Tagger):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(40, 6, sparse=True)

    def forward(self, x):
        return super().forward(self.table(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_lazy_group_in_a_file_of_the_newer_exporter(tmp_path):
    def batches(step):
        ids = np.random.default_rng(step).integers(0, 40, (3, 4))
        return {"x": ids, "labels": ids % CLASSES}

    model, path = Embedded().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.zeros(3, 4, dtype=torch.int64),), path, output_names=["logits"])
    groups = {"table.*": {"lazy": True, "lr": 0.1}, "body.weight": {"lr_scale": 0}}
    session = trainer(optimizer=benday.Adam(0.02, groups=groups), model=path, frozen="body.bias")
    both = (
        torch.optim.SparseAdam(model.table.parameters(), 0.1),
        torch.optim.Adam([*model.norm.parameters(), *model.head.parameters()], 0.02),
    )
    optimizer = types.SimpleNamespace(
        zero_grad=model.zero_grad, step=lambda: [each.step() for each in both]
    )
    assert_follows(session, model, cross_entropy, optimizer, batches=batches)
