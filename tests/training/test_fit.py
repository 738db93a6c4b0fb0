import json

import pytest

import benday
from training_models import assert_same_bits, batch, by_hand, trainer


def test_fit_learns_and_reports(capsys):
    session = trainer(benday.Adam(0.05))
    history = session.fit(batch(200), epochs=8, batch_size=32, validation=batch(50, seed=1))
    assert [record["epoch"] for record in json.loads(json.dumps(history))] == list(range(1, 9))
    assert session.steps == 8 * 7
    assert history[-1]["loss"] < history[0]["loss"] / 3
    right = session.run(["logits"], batch(50, 1))[0].argmax(1) == batch(50, 1)["labels"]
    assert history[-1]["validation_accuracy"] == pytest.approx(right.mean())
    expected = by_hand(session.weights(), batch(50, seed=1))[0]
    assert history[-1]["validation_loss"] == pytest.approx(expected, 1e-5)
    assert capsys.readouterr().err.count("validation_loss") == 8


def test_an_epoch_weighs_each_example_once():
    session = trainer(benday.SGD(0))
    (record,) = session.fit(batch(13), batch_size=6, progress=False)
    assert record["loss"] == pytest.approx(by_hand(session.weights(), batch(13))[0], 1e-6)


def test_an_iterable_of_feeds_is_taken_as_it_is():
    fitted, stepped, batches = trainer(), trainer(), [batch(3 + n, n) for n in range(3)]
    fitted.fit(batches, epochs=2, progress=False)
    fitted.fit(iter(batches), progress=False)
    for feeds in batches * 3:
        stepped.step(feeds)
    assert_same_bits(fitted.weights(), stepped.weights())


@pytest.mark.parametrize("stop", [3, 6])
def test_a_resumed_fit_gives_the_same_bits(stop, tmp_path):
    whole, stopped, resumed = trainer(), trainer(), trainer()
    settings = {"data": batch(20), "epochs": 3, "batch_size": 8, "progress": False}
    whole.fit(**settings)

    def interrupt():
        if stopped.steps == stop + 1:
            stopped.save_checkpoint(tmp_path / "state")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stopped.fit(**settings, on_step=interrupt)
    resumed.load_checkpoint(tmp_path / "state")
    resumed.fit(**settings, resume=True)
    assert_same_bits(resumed.weights(), whole.weights())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {**batch(), "labels": [0]}}, "one length"),
        ({"data": batch(0)}, "no batch"),
        ({"data": iter([batch()]), "epochs": 2}, "only once"),
        ({"data": batch()["x"]}, "dict of arrays"),
        ({"data": [None]}, "must be a dict"),
        ({"data": batch(), "batch_size": 0}, "batch_size cannot be"),
    ],
)
def test_bad_data_is_refused(arguments, message):
    with pytest.raises(benday.InputError, match=message):
        trainer().fit(**arguments, progress=False)
