"""The figures of `evaluate` are those of all rows at once, however they are batched."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import benday
from token_models import PAD, WORDS, logits_by_hand, tagger, token_rows, token_trainer
from training_models import assert_same_bits, batch, by_hand, perceptron, trainer

DATA = batch(23)
TOKENS = token_rows()


def logits_of(session, x=DATA["x"]):
    w = {name: value.astype(np.float64) for name, value in session.weights().items()}
    return np.tanh(x @ w["first.weight"].T + w["first.bias"]) @ w["second.weight"]


@pytest.mark.parametrize(("rows", "batch_size"), [("rows", 1), ("rows", 10), (8, None)])
def test_classes_agree_with_scikit_learn(rows, batch_size):
    session = trainer(model=perceptron(rows=rows))
    logits, labels = logits_of(session), DATA["labels"]
    chosen = logits.argmax(1)
    macro = metrics.precision_recall_fscore_support(
        labels, chosen, average="macro", zero_division=0
    )
    expected = {
        "loss": metrics.log_loss(labels, special.softmax(logits, 1)),
        "accuracy": metrics.accuracy_score(labels, chosen),
        **dict(zip(["precision", "recall", "f1"], macro)),
        "kappa": metrics.cohen_kappa_score(labels, chosen),
    }
    own = {"kappa": lambda scores, target: metrics.cohen_kappa_score(target, scores.argmax(1))}
    found = session.evaluate(DATA, batch_size, ["accuracy", "precision", "recall", "f1", own])
    assert found == pytest.approx(expected, 1e-5)
    assert list(session.evaluate(DATA, batch_size)) == ["loss", "accuracy"]


def by_token(session, shift=0):
    logits = [logits_by_hand(session.weights(), row)[: -shift or None] for row in TOKENS]
    return np.concatenate(logits), np.concatenate([row["labels"][shift:] for row in TOKENS])


@pytest.mark.parametrize(
    ("settings", "model", "batch_size"),
    [
        ({}, tagger(), 5),
        ({"shift": 1}, tagger(), 3),
        ({"shift": 1}, tagger(4, 9), None),
        ({"shift": 1, "label_smoothing": 0.2}, tagger(), 14),
        ({"weight": range(1, WORDS + 1)}, tagger(), 5),
        ({"reduction": "sum"}, tagger(), 5),
    ],
)
def test_padding_counts_in_no_figure(settings, model, batch_size):
    session = token_trainer(model=model, loss=benday.CrossEntropy("logits", "labels", **settings))
    logits, labels = by_token(session, settings.get("shift", 0))
    logs, seen = special.log_softmax(logits, 1), []
    surprisal, smoothing = -logs[np.arange(len(labels)), labels], settings.get("label_smoothing", 0)
    terms = (1 - smoothing) * surprisal - smoothing * logs.mean(1)
    weights = np.array(settings.get("weight", [1] * WORDS))[labels]
    chosen = ["accuracy", "top5_accuracy", "perplexity", {"own": lambda *x: seen.extend(x) or 7}]
    assert session.evaluate(TOKENS, batch_size, chosen, pad=PAD) == pytest.approx(
        {
            "loss": terms.sum() if "reduction" in settings else np.average(terms, weights=weights),
            "accuracy": np.mean(logits.argmax(1) == labels),
            "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(WORDS)),
            "perplexity": np.exp(surprisal.mean()),
            "own": 7,
        },
        1e-5,
    )
    np.testing.assert_allclose(seen[0], logits, atol=1e-5)
    assert seen[1].tolist() == labels.tolist()


def test_the_usual_figures_fetch_no_logits(monkeypatch):
    session, sizes, run = token_trainer(), [], benday.Program.run

    def noting(*arguments):
        results = run(*arguments)
        sizes.extend(result.size for result in results)
        return results

    monkeypatch.setattr(benday.Program, "run", noting)
    session.evaluate(TOKENS, 5, ["accuracy", "perplexity"], pad=PAD)
    assert set(sizes) == {1}


def test_soft_targets():
    session = trainer(loss=benday.CrossEntropy("logits", "t", soft=True))
    wanted, logits = special.softmax(DATA["x"][:, :3], 1), logits_of(session)
    loss = -(wanted * special.log_softmax(logits, 1)).sum(1).mean()
    accuracy = np.mean(logits.argmax(1) == DATA["labels"])
    found = session.evaluate({"x": DATA["x"], "t": wanted}, 5, ["accuracy", "perplexity"])
    expected = {"loss": loss, "accuracy": accuracy, "perplexity": np.exp(loss)}
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("prediction", ["logits", "chances", "small"])
def test_yes_or_no_from_logits_or_probabilities(prediction):
    builder = benday.Builder(perceptron())
    builder.output(builder.op.Sigmoid("logits"), "chances")
    builder.output(builder.op.Abs(builder.op.Tanh("logits")), "small")
    session = trainer(model=builder.model, loss=benday.BinaryCrossEntropy(prediction, "t"))
    logits, wanted = logits_of(session).ravel(), DATA["x"][:, :3] > 0
    logits = abs(np.tanh(logits)) if prediction == "small" else logits
    found = session.evaluate({"x": DATA["x"], "t": wanted}, 5, ["accuracy", "f1", "auc"])
    assert found == pytest.approx(
        {
            "loss": metrics.log_loss(wanted.ravel(), special.expit(logits)),
            "accuracy": metrics.accuracy_score(wanted.ravel(), logits > 0),
            "f1": metrics.f1_score(wanted.ravel(), logits > 0),
            "auc": metrics.roc_auc_score(wanted.ravel(), logits),
        },
        1e-5,
    )


@pytest.mark.parametrize("rows", ["rows", 8])
def test_regression(rows):
    session = trainer(model=perceptron(rows=rows), loss=benday.L1("logits", "t"))
    wanted = DATA["x"][:, :3]
    error = logits_of(session) - wanted
    chosen = ["mae", "mse", "rmse", {"r2": lambda found, target: metrics.r2_score(target, found)}]
    assert session.evaluate({"x": DATA["x"], "t": wanted}, 8, chosen) == pytest.approx(
        {
            **dict.fromkeys(["loss", "mae"], abs(error).mean()),
            "mse": (error**2).mean(),
            "rmse": (error**2).mean() ** 0.5,
            "r2": metrics.r2_score(wanted, logits_of(session)),
        },
        1e-5,
    )


def test_padded_numbers_count_in_no_metric():
    session = token_trainer(loss=benday.MeanSquaredError("logits", "labels"))
    rows = [{**row, "labels": np.eye(WORDS)[row["labels"]]} for row in TOKENS]
    logits, labels = by_token(session)
    found = session.evaluate(rows, 5, "mse", pad={**PAD, "labels": 0})
    assert found["mse"] == pytest.approx(((logits - np.eye(WORDS)[labels]) ** 2).mean(), 1e-5)


@pytest.mark.parametrize("batch_size", [1, 11])
def test_a_named_loss_is_summed_over_all_rows(batch_size):
    builder = benday.Builder(perceptron())
    builder.output(builder.op.ReduceMax("logits", axes=[1], keepdims=0), "terms")
    builder.output(builder.op.ReduceMean("terms", keepdims=0), "mean")
    for loss, reduce in ("terms", np.sum), ("mean", np.mean):
        session = trainer(model=builder.model, loss=loss)
        expected = reduce(logits_of(session).max(1))
        found = session.evaluate({"x": DATA["x"]}, batch_size)
        assert found == pytest.approx({"loss": expected}, 1e-5)


def test_a_loss_of_ones_own_gives_metrics_the_first_output_and_its_targets():
    def squares(tensors):
        return benday.ops.reduce_mean((tensors["logits"] - tensors["t"]) ** 2)

    session = trainer(loss=benday.Loss(squares, targets={"t": ("float32", ["rows", 3])}))
    rows, seen = [(x, x[:3]) for x in DATA["x"]], []
    found = session.evaluate(rows, 5, {"own": lambda *pair: seen.extend(pair) or 0})
    error = logits_of(session) - DATA["x"][:, :3]
    assert found["loss"] == pytest.approx((error**2).mean(), 1e-5)
    np.testing.assert_allclose(seen[0], session.run(["hidden"], {"x": DATA["x"]})[0], atol=1e-6)
    np.testing.assert_array_equal(seen[1], DATA["x"][:, :3])


@pytest.mark.parametrize("prediction", ["logits", "by_time"])
def test_ctc_gives_metrics_each_rows_frames_and_labels(prediction):
    builder = benday.Builder(tagger())
    builder.output(builder.op.Transpose("logits", perm=[1, 0, 2]), "by_time")
    loss = benday.CTC(prediction, "labels", "frames", batch_first=prediction == "logits")
    session, seen = token_trainer(model=builder.model, loss=loss), []
    rows = [
        {**row, "labels": [1, 2, 3][: len(row["labels"]) // 2], "frames": len(row["labels"])}
        for row in TOKENS
    ]
    found = session.evaluate(rows, 5, {"own": lambda *pair: seen.extend(pair) or 0}, pad=PAD)
    assert found["loss"] == pytest.approx(session.evaluate(rows, 1)["loss"], 1e-5)
    for row, logits, labels in zip(rows, *seen, strict=True):
        np.testing.assert_allclose(logits, logits_by_hand(session.weights(), row), atol=1e-5)
        assert labels.tolist() == row["labels"]


def test_evaluating_has_no_dropout_and_disturbs_no_run():
    quiet, busy = (trainer(model=perceptron(dropout=0.5)) for _ in range(2))
    assert busy.evaluate(DATA)["loss"] == pytest.approx(by_hand(busy.weights(), DATA)[0], 1e-5)
    quiet.fit(DATA, 2, 8, progress=False)
    busy.fit(DATA, 2, 8, progress=False, callbacks=[lambda _: busy.evaluate(DATA, metrics="f1")])
    assert_same_bits(busy.weights(), quiet.weights())


def test_fit_reports_the_metrics_and_evaluate_keeps_its_padding():
    session, arguments = token_trainer(), {"pad": PAD, "metrics": ["perplexity"], "progress": False}
    (record,) = session.fit(TOKENS[:8], validation=TOKENS[8:], **arguments)
    assert list(record) == ["epoch", "loss", "validation_loss", "validation_perplexity", "seconds"]
    assert record["validation_loss"] == session.evaluate(TOKENS[8:])["loss"]
    (record,) = session.fit(TOKENS, **arguments)
    assert record["perplexity"] == pytest.approx(np.exp(session.evaluate(TOKENS)["loss"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": ["acuracy"]}, "no metric 'acuracy'\nhint: did you mean one of .'accuracy'"),
        ({"metrics": ["mae"]}, "whose loss is MeanSquaredError or L1"),
        ({"metrics": ["auc"]}, "two classes, but there are 3"),
        ({"metrics": [lambda *_: 0]}, "a metric cannot be <function"),
        ({"metrics": {"loss": max}}, "cannot be named 'loss'"),
        ({"metrics": {"own": lambda *_: None}}, "'own' returned None"),
        ({"data": {**DATA, "labels": np.full(23, -100)}}, "no example that counts"),
        ({"data": []}, "no example that counts"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(arguments, message):
    with pytest.raises(benday.InputError, match=message):
        trainer().evaluate(**{"data": DATA, **arguments})
