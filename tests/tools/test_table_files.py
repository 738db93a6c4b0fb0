"""A table as people save it reads as a clean one does, or the error names the row and cause."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest

import benday
from command_models import save_encoder, save_linear, task_of
from commands import save_model
from text_folders import STOP, write_folder

TEXTS, CLASSES = ['a, "b"', "NA", "é\nnull"], ["neg", "pos"]
CLEAN = 'text,label\n"a, ""b""",pos\nNA,neg\n"é\nnull",pos\n'
NUMBERS = [[1.5, 1234.5], [-2, 0.25]]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_encoder("encoder")
    save_linear("linear.onnx")


def written(contents, name="data.csv"):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return name


def texts_of(path, **options):
    task, _ = task_of("encoder/model.onnx", path, **options)
    rows, classes = task.datasets[0], task.metadata["classes"]
    texts = [bytes(row["input_ids"].tolist()).decode() for row in rows]
    return texts, [classes[row["labels"]] for row in rows], classes


def labels_of(*labels, **options):
    lines = "a,b,label\n" + "".join(f"1,2,{label}\n" for label in labels)
    task, notes = task_of("linear.onnx", written(lines), **options)
    return task.datasets[0]["labels"].tolist(), task.metadata.get("classes"), notes


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        'text;label\n"a, ""b""";pos\nNA;neg\n"é\nnull";pos\n',
        'sep=|\ntext|label\na, "b"|pos\nNA|neg\n"é\nnull"|pos\n',
        'text\tlabel\na, "b"\tpos\nNA\tneg\n"é\nnull"\tpos\n',
        "Reviews,\nExported on May 1, 2024\n\n" + CLEAN,
        CLEAN.replace("NA,neg\n", "\n , \nNA,neg\n,\n") + "\n\n",
        'text,label,\n"a, ""b""",pos,\nNA,neg\n"é\nnull",pos,,\n',
        ' LABEL , Text\n pos , "a, ""b"""\nneg,  NA \nPos., "é\nnull"\n',
        ',text,label,note\n0,"a, ""b""",pos,x\n1,NA,neg\n2,"é\nnull",pos,\n',
        CLEAN.replace("NA,neg\n", "\ufefftext,label\nNA,neg\n"),
    ],
)
def test_texts_as_people_save_them(contents):
    assert texts_of(written(contents)) == (TEXTS, ["pos", "neg", "pos"], CLASSES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding):
    path, line = written(CLEAN.encode(encoding)), 4 if encoding == "cp1252" else 1
    with pytest.raises(benday.InputError, match=rf"(?s)line {line}: the byte.*--encoding"):
        texts_of(path)
    assert texts_of(path, encoding=encoding)[0] == TEXTS


def test_tabs_need_no_quoting():
    path = written('text\tlabel\n"No" he said\tneg\n"open\tpos\n', "data.tsv")
    assert texts_of(path)[0] == ['"No" he said', '"open']


def test_between_tabs_a_later_rows_quote_closes_no_earlier_one():
    path = written('text\tlabel\n"a\tpos\nb\tneg\n5"\tpos\n', "data.tsv")
    assert texts_of(path)[0] == ['"a', "b", '5"']
    path = written('text\tlabel\n"if a:\n\tb"\tpos\nc\tneg\n', "data.tsv")
    assert texts_of(path)[0] == ["if a:\n\tb", "c"]


def test_a_row_of_data_is_not_taken_for_the_header():
    path = written("word,kind\na,image\nb,text\nc,image\n")
    with pytest.raises(benday.InputError, match=r"(?s)may be line 1, 'word'.* line 3.*--target"):
        texts_of(path)
    path = written("word,kind\na,image\nlabel,text\nc,image\n")
    assert texts_of(path, targets=["kind"])[:2] == (["a", "label", "c"], ["image", "text", "image"])


def test_a_note_says_that_titles_are_left_out():
    _, notes = task_of("encoder/model.onnx", written("Exported by,Ann\n" + CLEAN))
    assert "left out what is above the header, line 2 of 'data.csv'" in notes


def test_a_table_in_a_form_that_is_not_read_is_told_from_arrays_and_images():
    frame = pandas.DataFrame({"text": TEXTS, "label": ["pos", "neg", "pos"]})
    Path("shards").mkdir()
    frame.to_parquet("shards/0.parquet")
    frame.to_csv("data.csv.gz")
    frame.to_json("data.json")
    causes = {"shards": "give one file", "data.csv.gz": "uncompressed", "data.json": "records"}
    for path, cause in causes.items():
        with pytest.raises(benday.InputError, match=cause):
            texts_of(path)


def test_every_format_gives_the_same_rows():
    frame = pandas.DataFrame({"Text": TEXTS, "label": ["pos", "neg", "pos"]}, index=[7, 3, 5])
    frame.astype({"label": "category"}).to_parquet("data.parquet")
    frame.to_json("data.jsonl", orient="records", lines=True)
    frame.to_json("data.json", orient="records", indent=2)
    frame.to_csv("data.csv")
    for suffix in ("parquet", "jsonl", "json", "csv"):
        assert texts_of(f"data.{suffix}") == (TEXTS, ["pos", "neg", "pos"], CLASSES)


def test_a_long_text_is_cut_and_a_note_says_so():
    path = written(f"text,label\nab,x\n{'c' * 200_000},y\n")
    task, notes = task_of("encoder/model.onnx", path, max_length=5)
    assert [len(row["input_ids"]) for row in task.datasets[0]] == [2, 5]
    assert "cut 1 row(s) to 5 tokens, first 'data.csv', line 3" in notes


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (CLEAN + "a, b,neg\n", "line 6: there are more cells"),
        ("text,label,\na, b,neg\n", "line 2: there are more cells"),
        (CLEAN + '"open,neg\nb,pos\n', "line 6: a cell starts with a quote"),
        (CLEAN + "b,\n", "line 6: 'label' is empty"),
        (CLEAN + " ,neg\n", "line 6: 'text' is empty"),
        (CLEAN + "b,1\n", "line 6: the label '1' is unlike the others"),
        ("text,label,label\na,b,c\n", "2 columns named 'label'"),
        ("good,pos\nbad,neg\n", "needs a header"),
        ("id,label\n1,pos\n2,neg\n", "which column .* is the text"),
        ("text,label\na,pos\nb,pos\n", "cannot tell 1 class"),
        ("text,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_fault_in_texts_is_named(contents, cause):
    with pytest.raises(benday.InputError, match=f"(?s){cause}"):
        texts_of(written(contents))


def test_incomplete_rows_are_left_out_on_request():
    path = written(CLEAN.replace("NA,", "b,\n,odd\nNA,"))
    assert texts_of(path, skip_incomplete=True) == (TEXTS, ["pos", "neg", "pos"], CLASSES)
    _, notes = task_of("encoder/model.onnx", path, skip_incomplete=True)
    assert "left out 2 incomplete row(s); the first is 'data.csv', line 3" in notes


@pytest.mark.parametrize(
    "contents",
    [
        "a,b,label\n1.5,1234.5,x\n-2,.25,y\n",
        "a;b;label\n1,5;1234,5;x\n-2;0,25;y\n",
        "a;b;label\n1,500;1.234,5;x\n\N{MINUS SIGN}2;2,5E-1;y\n",
        "a;b;label\n1.500;1'234.5;x\n-2;0.25;y\n",
        'a,b,label\n+1.5,"1,234.5",x\n -2 ,25e-2,y\n',
        'a,b,label\n"1,5","1\u00a0234,5",x\n-2,"0,25",y\n',
        "Unnamed: 0,label,a,b\n0,x,1.5,1234.5\n1,y,-2,0.25\n",
    ],
)
def test_numbers_as_people_write_them(contents):
    task, _ = task_of("linear.onnx", written(contents))
    assert (task.datasets[0]["x"].tolist(), task.metadata["features"]) == (NUMBERS, ["a", "b"])


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,500", 1500, 1.5), ("1.500", 1.5, 1500)])
def test_a_doubtful_mark_needs_the_option(cell, point, comma):
    path = written(f"a;b;label\n1;2;x\n3;{cell};y\n")
    with pytest.raises(benday.InputError, match=f"(?s)line 3: 'b' is '{cell}'.*--decimal"):
        task_of("linear.onnx", path)
    for decimal, value in [("point", point), ("comma", comma)]:
        assert task_of("linear.onnx", path, decimal=decimal)[0].datasets[0]["x"][1, 1] == value


@pytest.mark.parametrize("cell", ["NA", "nan", "inf", "12%", "1,5", "1e99", "1.2.3", "12 34"])
def test_what_is_no_number_is_named(cell):
    with pytest.raises(benday.InputError, match=f"line 3: 'b' is '{cell}'"):
        task_of("linear.onnx", written(f'a,b,label\n0.5,2,x\n3,"{cell}",y\n'))


def test_validation_columns_go_by_name():
    paths = written("a,b,label\n1,2,x\n3,4,y\n"), written("label,id,B,a\nY,9,6,5\n", "more.csv")
    held_out = task_of("linear.onnx", *paths)[0].datasets[1]
    assert (held_out["x"].tolist(), held_out["labels"].tolist()) == ([[5, 6]], [1])
    with pytest.raises(benday.InputError, match=r"'more.csv', line 2: the label 'z' is not one"):
        task_of("linear.onnx", paths[0], written("a,b,label\n1,2,z\n", "more.csv"))


def test_parquet_holds_vectors_and_gaps():
    pandas.DataFrame({"x": NUMBERS, "target": [0.5, 2.0]}).to_parquet("data.parquet")
    (arrays,) = task_of("linear.onnx", "data.parquet", loss="mse")[0].datasets
    assert (arrays["x"].tolist(), arrays["labels"].tolist()) == (NUMBERS, [[0.5], [2]])
    pandas.DataFrame({"x": NUMBERS, "target": [0.5, None]}).to_parquet("data.parquet")
    with pytest.raises(benday.InputError, match="row 2: 'target' is empty"):
        task_of("linear.onnx", "data.parquet", loss="mse")


def test_inputs_take_the_columns_of_their_names():
    text = "g (float[n, 1] age, int64[n] town) => (float[n, 1] y) { y = Mul(age, w) }"
    save_model("two.onnx", text, {"w": np.ones(1, np.float32)})
    path = written("Town,target,age\n3,0.5,41\n")
    (arrays,) = task_of("two.onnx", path, loss="l1", new_head=False)[0].datasets
    assert (arrays["age"].tolist(), arrays["town"].tolist()) == ([[41]], [3])
    with pytest.raises(benday.InputError, match=r"line 2: 'town' is '3.5', which .* int64"):
        task_of("two.onnx", written("town,target,age\n3.5,0.5,41\n"), loss="l1")


def test_labels_become_classes():
    assert labels_of(1, "0.0", "1.000000000000000000e+00")[:2] == ([1, 0, 1], ["0", "1"])
    assert labels_of(10, 2, -1, loss="cross-entropy")[:2] == ([2, 1, 0], ["-1", "2", "10"])
    assert labels_of("a", "A", 1, classes=["1", "A", "a"])[0] == [2, 1, 0]
    assert labels_of(1, 1, new_head=False)[:2] == ([1, 1], None)
    assert labels_of("no", "yes", loss="binary-cross-entropy")[:2] == ([0, 1], ["no", "yes"])
    numbers, classes, notes = labels_of("EU", "eu", "EU", "NA")
    assert (numbers, classes) == ([0, 0, 0, 1], ["EU", "NA"])
    assert "'EU', 'eu' are one class" in notes
    assert "line 5: 'NA' is a class" in notes


def test_a_models_own_classes_keep_their_order():
    Path("config.json").write_text(json.dumps({"id2label": {"1": "BAD", "0": "GOOD"}}))
    assert labels_of("bad", "good", new_head=False)[:2] == ([1, 0], ["GOOD", "BAD"])
    assert labels_of(1, 0, new_head=False)[:2] == ([1, 0], ["GOOD", "BAD"])
    assert labels_of("bad", "good")[:2] == ([0, 1], ["bad", "good"])


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        ([1, 2, 5], {}, "quantities or classes"),
        ([0, 1, "NA"], {"loss": "cross-entropy"}, "line 4: the label 'NA' is unlike"),
        ([0, 1.5], {"loss": "cross-entropy"}, "line 3: the label '1.5' is no whole number"),
        ([1, 2], {"new_head": False}, "line 3: the label '2' is not one of"),
        (["a", "b", "c"], {"new_head": False}, "add --new-head"),
        ([0, 2], {"loss": "binary-cross-entropy"}, "line 3: .* not from 0 to 1"),
        (["a", "b"], {"features": ["a"]}, "takes 2 number"),
        (["a", "b"], {"features": ["a", "label"]}, "both a feature and a target"),
        (["a", "b"], {"max_length": 5}, "--max-length is not for"),
    ],
)
def test_a_fault_in_labels_is_named(labels, options, cause):
    with pytest.raises(benday.InputError, match=cause):
        labels_of(*labels, **options)


def examples_of(path, **options):
    model = write_folder(Path("decoder")) / "model.onnx"
    rows = task_of(model, path, new_head=False, **options)[0].datasets[0]
    return [bytes(x for x in row["labels"].tolist() if 0 <= x < STOP).decode() for row in rows]


CHAT = '{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "é"}]}'


def test_examples_for_a_language_model():
    parts = CHAT.replace('"é"', '[{"type": "text", "text": "p"}]').replace("assistant", "Assistant")
    lines = [CHAT, "", parts, '{"Text": "a\u2028b"}', '{"prompt": "q", "completion": " c"},']
    path = written("\ufeff" + "\r\n".join(lines), "data.jsonl")
    assert examples_of(path) == ["é", "p", "a\u2028b", " c"]
    pandas.DataFrame([json.loads(CHAT)]).to_parquet("data.parquet")
    assert examples_of("data.parquet") == ["é"]
    assert examples_of(written("q,a\nHello, world\n"), texts=["q", "a"]) == [" world"]
    assert examples_of(written("text\nabcdef\n"), max_length=3) == ["abc"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CHAT[:-1], "Expecting"),
        ('"text"', "no object"),
        ('{"text": "a", "text": "b"}', "'text' twice"),
        ('{"text": "\\ud83d"}', "not text"),
        ('{"txet": "a"}', "'messages' is empty"),
        (CHAT.replace("assistant", "gpt"), "the role 'gpt'"),
        (CHAT.replace("assistant", "user"), "no answer"),
        (CHAT.replace('"q"', f'"{"q" * 700}"'), "first 640 tokens hold nothing"),
    ],
)
def test_a_bad_example_is_named(line, cause):
    with pytest.raises(benday.InputError, match=f"'data.jsonl', line 3: .*{cause}"):
        examples_of(written(f"{CHAT}\n\n{line}\n", "data.jsonl"))


@pytest.mark.parametrize(
    ("package", "extra", "name"),
    [("pyarrow", "tables", "a.parquet"), ("tokenizers", "text", "a.csv")],
)
def test_a_missing_extra_is_named(package, extra, name, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(benday.UnsupportedError, match=rf"benday\[{extra}\]"):
        texts_of(written(CLEAN, name))
