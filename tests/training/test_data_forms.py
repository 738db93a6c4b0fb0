"""Every form of the same data trains to the same bits, and what is unclear is refused."""

import collections

import numpy as np
import pandas
import pytest

import benday
from token_models import PAD, as_rows, padded, tagger, token_rows, token_trainer
from training_models import assert_close, assert_same_bits, batch, perceptron, trainer

COLUMNS = batch(14)
ROWS = as_rows(COLUMNS)
TOKENS = token_rows()
Example = collections.namedtuple("Example", ["labels", "x"])


class Indexed:
    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        assert type(index) is int
        self.read.append(index)
        return self.rows[index]


def fitted(data, session=None, **arguments):
    session = session or trainer()
    session.fit(data, **arguments, progress=False)
    return session.weights()


def stepped(batches, session):
    for feeds in batches:
        session.step(feeds)
    return session.weights()


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        Indexed(ROWS),
        [(row["x"], row["labels"]) for row in ROWS],
        [[row["x"].tolist(), int(row["labels"])] for row in ROWS],
        [({"x": row["x"]}, row["labels"]) for row in ROWS],
        [Example(**row) for row in ROWS],
        pandas.DataFrame(ROWS, index=range(28, 0, -2)),
    ],
    ids=["dicts", "indexed", "tuples", "lists", "nested", "named", "frame"],
)
def test_rows_are_shuffled_and_split_as_a_dicts_are(data):
    arguments = {"epochs": 2, "batch_size": 4, "validation": 0.2}
    assert_same_bits(fitted(data, **arguments), fitted(COLUMNS, **arguments))


def test_rows_need_no_batch_size():
    assert_same_bits(fitted(ROWS), fitted(COLUMNS))


def in_fours(columns):
    return [{x: y[n : n + 4] for x, y in columns.items()} for n in range(0, 14, 4)]


@pytest.mark.parametrize(
    ("data", "epochs"),
    [
        (lambda: iter(ROWS), 1),
        (lambda: lambda: iter(ROWS), 2),
        (lambda: lambda: (tuple(x.values()) for x in in_fours(COLUMNS)), 2),
        (lambda: Indexed(in_fours(COLUMNS)), 2),
    ],
    ids=["generator", "function of rows", "function of batches", "indexed batches"],
)
def test_a_stream_is_taken_in_its_order(data, epochs):
    found = fitted(data(), epochs=epochs, batch_size=4)
    assert_same_bits(found, stepped(in_fours(COLUMNS) * epochs, trainer()))


def test_a_data_set_is_read_as_its_batches_need_it():
    data, counts = Indexed(as_rows(batch(400))), []
    fitted(data, batch_size=100, on_step=lambda: counts.append(len(data.read)))
    assert counts[0] < 120
    assert sorted(data.read[-400:]) == list(range(400)) != data.read[-400:]


def token_columns(rows):
    return {name: [row[name] for row in rows] for name in PAD}


@pytest.mark.parametrize(
    "data",
    [
        TOKENS,
        token_columns(TOKENS),
        {x: np.array(y, object) for x, y in token_columns(TOKENS).items()},
        lambda: iter(TOKENS),
        [token_columns(TOKENS[n : n + 4]) for n in range(0, 14, 4)],
        [tuple(np.array(x, np.uint8) for x in row.values()) for row in TOKENS],
    ],
    ids=["rows", "columns", "objects", "stream", "batches", "unsigned"],
)
def test_each_batch_is_padded_to_its_longest_row(data):
    found = fitted(data, token_trainer(), batch_size=4, shuffle=False, pad=PAD)
    batches = [padded(TOKENS[n : n + 4]) for n in range(0, 14, 4)]
    assert_same_bits(found, stepped(batches, token_trainer()))


def test_batches_of_changing_length_and_size_do_not_compile_again():
    session, rows = token_trainer(), token_rows(60)
    session.fit(rows[:8], batch_size=4, validation=rows[:4], pad=PAD, progress=False)
    first = session.compilations
    longer = [{name: x * (1 + n % 5) for name, x in row.items()} for n, row in enumerate(rows)]
    session.fit(longer, epochs=2, batch_size=7, validation=0.15, pad=PAD, progress=False)
    assert session.compilations == first == 2


def test_a_model_of_one_shape_is_padded_to_that():
    fixed, free = (token_trainer(benday.SGD(0.1), model) for model in (tagger(4, 9), tagger()))
    assert_close(fitted(TOKENS, fixed, pad=PAD), fitted(TOKENS, free, batch_size=4, pad=PAD))
    long = {name: values * 5 for name, values in TOKENS[0].items()}
    with pytest.raises(benday.InputError, match=r"in row 14, but the model was exported for \[9"):
        fitted([*TOKENS, long], fixed, pad=PAD)


def test_an_empty_row_is_all_padding():
    rows = [dict.fromkeys(PAD, ()), *TOKENS[:3]]
    expected = padded([{name: list(x) for name, x in row.items()} for row in rows])
    found = fitted(rows, token_trainer(), shuffle=False, pad=PAD)
    assert_same_bits(found, stepped([expected], token_trainer()))


@pytest.mark.parametrize(
    "data", [TOKENS, token_columns(TOKENS), lambda: iter(TOKENS), [token_columns(TOKENS)]]
)
def test_unequal_rows_need_pad(data):
    first, second = (len(row["labels"]) for row in TOKENS[:2])
    message = rf"'labels' has the shape \[{second}\] in row 1, but \[{first}\] in row 0"
    with pytest.raises(benday.InputError, match=message) as caught:
        fitted(data, token_trainer(), shuffle=False, pad={"input_ids": 0, "attention_mask": 0})
    assert "pad={'labels'" in caught.value.hint


def test_other_columns_are_left_out_aloud():
    with pytest.warns(UserWarning, match=r"columns \['text'\] are left out"):
        found = fitted([{**row, "text": "words"} for row in ROWS])
    assert_same_bits(found, fitted(COLUMNS))


def test_padding_that_would_be_learned_is_pointed_out():
    with pytest.warns(UserWarning, match="pads 'labels' with 0.*-100"):
        fitted(TOKENS, token_trainer(), pad={**PAD, "labels": 0})


def with_row(number, row):
    return [*ROWS[:number], row, *ROWS[number + 1 :]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [{"text": "words", "labels": 1}]}, r"lack \['x'\], and have \['text'\]"),
        ({"data": [{"x": ROWS[0]["x"], "label": 1}]}, r"lack \['labels'\], and have \['label'\]"),
        ({"data": with_row(5, {"x": ROWS[0]["x"]})}, "row 5 lacks 'labels'"),
        ({"data": with_row(6, {**ROWS[0], "labels": None})}, "'labels' in row 6 is None"),
        ({"data": with_row(7, {**ROWS[0], "labels": "cat"})}, "text in row 7"),
        ({"data": with_row(8, {**ROWS[0], "x": [[1], [1, 2]]})}, "'x' in row 8 is no array"),
        ({"data": iter(with_row(9, 3)), "batch_size": 4}, "row 9 must be a dict"),
        ({"data": [(ROWS[0]["x"], 1, 2)]}, r"3 values, but a step takes 2: \['x', 'labels'\]"),
        ({"data": tuple(COLUMNS.values())}, "give whole arrays as a dict"),
        ({"data": iter(ROWS), "validation": 0.1}, "cannot be held out"),
        ({"data": lambda: COLUMNS}, "returned a dict"),
        ({"data": []}, "no batch"),
        ({"data": ROWS, "pad": 0}, "pad cannot be 0"),
        ({"data": ROWS, "pad": {"x": None}}, "cannot pad 'x' with None"),
    ],
)
def test_bad_data_is_named(arguments, message):
    with pytest.raises(benday.InputError, match=message):
        fitted(**arguments)


def test_rows_that_have_a_batchs_axis_are_refused():
    rows = [{name: [values] for name, values in row.items()} for row in TOKENS]
    with pytest.raises(benday.InputError, match="a batch of one row, so batch_size=4 has no"):
        fitted(rows, token_trainer(), batch_size=4, pad=PAD)
    with pytest.raises(benday.InputError, match="'input_ids' has the batch's axis, but 'atten"):
        fitted([{**TOKENS[0], "input_ids": rows[0]["input_ids"]}], token_trainer())


def without_ranks(model):
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def test_without_declared_ranks_the_arguments_decide():
    def session():
        return trainer(model=without_ranks(perceptron()))

    assert_same_bits(fitted(ROWS, session(), batch_size=4), fitted(COLUMNS, batch_size=4))
    assert_same_bits(fitted(ROWS, session(), pad={}), fitted(COLUMNS))
    assert_same_bits(fitted(in_fours(COLUMNS), session()), fitted(in_fours(COLUMNS)))
    with pytest.raises(benday.InputError, match="cannot tell whether the data holds rows or"):
        fitted(in_fours(COLUMNS), session(), batch_size=4)
