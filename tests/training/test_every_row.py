"""Every row that `fit` is given is trained on, counted once, and in the model that is saved."""

import numpy as np
import onnx
import pytest

import benday
from training_models import assert_close, assert_same_bits, batch, by_hand, perceptron, trainer


def weights_in(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def with_targets(feeds):
    return {"x": feeds["x"], "t": 1 / (1 + np.exp(feeds["x"][:, :3]))}


@pytest.mark.parametrize("rows", [15, 9, 3])
@pytest.mark.parametrize(
    ("loss", "table"),
    [
        (benday.CrossEntropy("logits", "labels"), batch),
        (benday.CrossEntropy("logits", "labels", reduction="sum"), batch),
        (benday.MeanSquaredError("logits", "t"), lambda *x: with_targets(batch(*x))),
        (benday.BinaryCrossEntropy("logits", "t"), lambda *x: with_targets(batch(*x))),
        ("logits", lambda *x: {"x": batch(*x)["x"]}),
    ],
    ids=["classes", "sum", "squares", "binary", "named"],
)
def test_a_fixed_batch_size_changes_nothing(loss, table, rows):
    models = perceptron(rows=8), perceptron()
    fixed, free = (trainer(benday.SGD(0.05), model, loss=loss) for model in models)
    histories = [x.fit(table(rows), 2, 8, table(rows, 1), progress=False) for x in (fixed, free)]
    assert_close(fixed.weights(), free.weights())
    for ours, theirs in zip(*histories, strict=True):
        assert {**ours, "seconds": 0} == pytest.approx({**theirs, "seconds": 0}, 1e-5)


def test_validation_counts_the_rows_that_fill_no_batch():
    session, feeds = trainer(benday.SGD(0), perceptron(rows=8)), batch(15)
    chosen = trainer().run(["logits"], feeds)[0].argmax(1)
    feeds["labels"] = np.where(np.arange(15) < 8, chosen, (chosen + 1) % 3)
    lists = {name: value.tolist() for name, value in feeds.items()}
    (record,) = session.fit(lists, validation=feeds, progress=False)
    assert record["validation_accuracy"] == pytest.approx(8 / 15)
    assert record["loss"] == pytest.approx(by_hand(session.weights(), feeds)[0], 1e-5)


def test_accuracy_is_by_rows_for_a_summed_loss_too():
    loss, feeds = benday.CrossEntropy("logits", "labels", reduction="sum"), batch(9)
    chosen = trainer().run(["logits"], feeds)[0].argmax(1)
    feeds["labels"] = np.where(np.arange(9) < 8, chosen, (chosen + 1) % 3)
    (record,) = trainer(benday.SGD(0), loss=loss).fit(feeds, 1, 8, feeds, progress=False)
    assert record["validation_accuracy"] == pytest.approx(8 / 9)


def test_terms_whose_rows_could_lie_on_two_axes_are_refused():
    builder = benday.Builder(perceptron(rows=4))
    builder.output(builder.op.Reshape("hidden", np.array([8, 4])), "terms")
    session = trainer(model=builder.model, loss="terms")
    with pytest.raises(benday.InputError, match="which axis holds the rows"):
        session.fit({"x": batch(3)["x"]}, progress=False)


def test_a_loaders_short_last_batch_counts():
    fixed, free = (trainer(benday.SGD(0.1), model) for model in (perceptron(rows=8), perceptron()))
    for session in fixed, free:
        session.fit([batch(8), batch(3, 1)], progress=False)
    assert_close(fixed.weights(), free.weights())


def descended(weights, batches, rate=0.1):
    gradients = [by_hand(weights, feeds)[1] for feeds in batches]
    return {
        name: x - rate * np.mean([g[name] for g in gradients], 0) for name, x in weights.items()
    }


@pytest.mark.parametrize("accumulate", [4, 32])
def test_the_last_batches_of_an_accumulation_are_in_the_saved_model(accumulate, tmp_path):
    session = trainer(benday.SGD(0.1), accumulate=accumulate)
    expected, batches = session.weights(), [batch(seed=seed) for seed in range(7)]
    session.fit(batches, progress=False)
    session.save(tmp_path / "tuned.onnx")
    for start in range(0, 7, accumulate):
        expected = descended(expected, batches[start : start + accumulate])
    assert_close(weights_in(tmp_path / "tuned.onnx"), expected)
    assert session.steps == 7


def test_saving_in_the_middle_of_an_accumulation_disturbs_nothing(tmp_path):
    saving, quiet = (trainer(benday.SGD(0.1, momentum=0.9), accumulate=3) for _ in range(2))
    first, batches = saving.weights(), [batch(seed=seed) for seed in range(6)]
    for number, feeds in enumerate(batches):
        assert saving.step(feeds) == quiet.step(feeds)
        saving.save(tmp_path / f"{number}.onnx")
    assert_close(weights_in(tmp_path / "1.onnx"), descended(first, batches[:2]))
    assert_same_bits(saving.weights(), quiet.weights())


def test_a_run_in_which_nothing_counts_is_an_error():
    with pytest.raises(benday.InputError, match="nothing to train on"):
        trainer().fit({**batch(), "labels": np.full(12, -100)}, progress=False)


def test_a_share_is_held_out_of_training():
    session, feeds = trainer(benday.SGD(0.1), seed=7), batch(20)
    first, order = session.weights(), np.random.default_rng(7).permutation(20)
    held_out, kept = ({name: x[rows] for name, x in feeds.items()} for rows in np.split(order, [5]))
    (record,) = session.fit(feeds, validation=0.25, progress=False)
    assert_close(session.weights(), descended(first, [kept]))
    assert record["validation_loss"] == pytest.approx(by_hand(session.weights(), held_out)[0], 1e-5)


@pytest.mark.parametrize("data", [batch(15), [batch(12)]], ids=["table", "list"])
def test_a_batch_beyond_the_fixed_size_is_refused_with_the_mend(data):
    with pytest.raises(benday.InputError, match="12 rows, but the model was exported for 8") as e:
        trainer(model=perceptron(rows=8)).fit(data, batch_size=12, progress=False)
    assert "batch size of 8, with accumulate" in e.value.hint


def test_a_loader_that_cannot_tell_its_length():
    class Loader:
        def __iter__(self):
            return iter([batch(8), batch(3, 1)])

        def __len__(self):
            raise TypeError("object of type 'IterableDataset' has no len()")

    streamed, listed = trainer(), trainer()
    streamed.fit(Loader(), 2, progress=False)
    listed.fit(list(iter(Loader())), 2, progress=False)
    assert_same_bits(streamed.weights(), listed.weights())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"validation": {"x": batch()["x"]}}, "labels"),
        ({"validation": {**batch(), "x": batch()["x"][:, :2]}}, "shape"),
        ({"on_step": 3}, "on_step cannot be 3"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_first_step(arguments, cause):
    session = trainer()
    with pytest.raises(benday.InputError, match=cause):
        session.fit(batch(), **arguments, progress=False)
    assert session.steps == 0
