"""Strings and maps in whole models: feeds, constants, control flow, the cache and the tools."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import benday
from against_runtime import ML, assert_same, model_of, peer_of, text
from commands import benday_command
from onnx_text import parse, run, session_of
from random_forests import forest, rows

ECHO = "g (string[N] x) => (string[N] y) { y = Identity(x) }"


@pytest.mark.parametrize(
    "given",
    [["é", "nan"], np.array(["é", "nan"]), np.array(["é".encode(), b"nan"]), text(["é", np.nan])],
)
def test_the_forms_of_fed_strings(given):
    session = session_of(ECHO)
    session.run(None, {"x": text(["a", "b"])})
    assert_same(session.run(None, {"x": given}), [text(["é", "nan"])])


@pytest.mark.parametrize("given", [np.zeros(2), [1, 2], [["a"], []], [b"\xff"], None, [["a"]]])
def test_other_feeds_are_refused(given):
    with pytest.raises(benday.InputError, match="input 'x'"):
        session_of(ECHO).run(None, {"x": given})


def test_constants_of_strings_are_returned_as_copies():
    session = session_of("""
    g (int64[N] i) => (string[N] y, string[2] held, string one, string[2] listed)
    <string[2] held = {"a", "b"}> {
        one = Constant <value_string = "!"> ()
        listed = Constant <value_strings = ["c", "d"]> ()
        tensor = Constant <value = string[1] {"e"}> ()
        all = Concat <axis = 0> (held, listed, tensor)
        chosen = Gather(all, i)
        tiled = Tile(held, two)
        two = Constant <value_ints = [2]> ()
        some = Gather(tiled, zero)
        zero = Constant <value_int = 0> ()
        marked = StringConcat(chosen, one)
        y = StringConcat(marked, some)
    }""")
    for result in session.run(None, {"i": [0]}):
        result[...] = "spoilt"
    assert run(session, i=[4, 1, 2]) == [["e!a", "b!a", "c!a"], ["a", "b"], "!", ["c", "d"]]


def test_a_fed_string_replaces_an_initializer():
    session = session_of("""
    g (string[1] x, string[1] end) => (string[1] y) <string[1] end = {"."}> {
        y = StringConcat(x, end)
    }""")
    assert [run(session, x=["a"]), run(session, x=["a"], end=["?"])] == [[["a."]], [["a?"]]]


def test_strings_pass_through_control_flow_and_sequences():
    session = session_of("""
    g (string[N] words, string start, bool c, int64 n) => (string last, string[N] all, string y,
            string[M] counted, string[N] again) {
        last, all = Scan(start, words) <num_scan_inputs = 1, body =
            b (string sum, string word) => (string next, string row) {
                next = StringConcat(sum, word)
                row = Identity(next)
            }>
        y = If(c) <then_branch = t () => (string p) { p = Cast <to = 8> (n) },
                   else_branch = e () => (string q) { q = Identity(start) }>
        counted = Loop(n, "") <body = l (int64 i, bool go) => (bool on, string digit) {
            on = Identity(go)
            digit = Cast <to = 8> (i)
        }>
        pieces = SplitToSequence(words)
        again = ConcatFromSequence <axis = 0> (pieces)
    }""")
    feeds = {"words": ["a", "b"], "start": ">", "n": 3}
    assert run(session, c=True, **feeds) == [">ab", [">a", ">ab"], "3", ["0", "1", "2"], ["a", "b"]]
    assert run(session, c=False, **feeds)[2] == ">"


def test_one_function_serves_strings_and_numbers():
    session = session_of("""
    g (string[N] s, float[N] x) => (string[M] t, float[M] y) { t = local.F(s) y = local.F(x) }
    <function> F (a) => (c) { b = Unique(a) c = Concat <axis = 0> (b, b) }""")
    for _ in range(2):
        assert run(session, s=["b", "a"], x=[2, 1]) == [["a", "b"] * 2, [1, 2] * 2]


def test_a_sequence_of_maps_goes_in_and_out():
    kind = helper.make_tensor_type_proto(TensorProto.DOUBLE, [])
    kind = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, kind))
    maps = [{"a": 1.5}, {}]
    model = model_of([helper.make_node("Identity", ["x"], ["y"])], {"x": (kind, maps)}, ["y"])
    session = benday.InferenceSession(model)
    assert session.get_inputs()[0].type == "seq(map(string,tensor(double)))"
    assert_same(session.run(None, {"x": maps}), [maps])


def classifier(from_text):
    """A forest with string labels and a ZipMap, after a weight or after a Cast from strings."""
    x, labels = np.nan_to_num(rows()), {"classlabels_strings": ["a", "b", "c"]}
    feeds = {"x": x.astype(str).astype(object) if from_text else x}
    trees = labels | forest("class", [0, 1, 2])
    nodes = [
        helper.make_node("Cast", ["x"], ["numbers"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["numbers", "weight"], ["scaled"]),
        helper.make_node(
            "TreeEnsembleClassifier", ["scaled"], ["l", "p"], "trees", None, ML, **trees
        ),
        helper.make_node("ZipMap", ["p"], ["maps"], domain=ML, **labels),
        helper.make_node("Identity", ["l"], ["label"]),
    ]
    weight = numpy_helper.from_array(np.float32([1, 2, 1, 0.5]), "weight")
    return model_of(nodes, feeds, ["label", "maps"], initializers=[weight]), feeds


def test_labels_and_maps_cost_no_further_segment(monkeypatch):
    model, feeds = classifier(from_text=False)
    session = benday.InferenceSession(model)
    monkeypatch.setattr(session._runner, "_executor", None)
    for names in (None, ["maps", "label", "maps"]):
        assert_same(session.run(names, feeds), peer_of(model).run(names, feeds))
    assert session.compilations == 2


@pytest.mark.parametrize("from_text", [False, True])
def test_the_cache_needs_no_parsing_and_a_session_pickles(from_text, tmp_path, monkeypatch):
    model, feeds = classifier(from_text)
    onnx.save(model, path := tmp_path / "model.onnx")
    session, expected = benday.InferenceSession(path), peer_of(model).run(None, feeds)
    assert_same(session.run(None, feeds), expected)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, feeds), expected)
    monkeypatch.setattr("benday.onnx_io.file.model.Model", None)
    assert_same(benday.InferenceSession(path).run(None, feeds), expected)


@pytest.mark.parametrize("from_text", [False, True])
def test_the_command_line(from_text, tmp_path):
    model, feeds = classifier(from_text)
    onnx.save(model, path := tmp_path / "model.onnx")
    np.save(given := tmp_path / "x.npy", feeds["x"].astype(str) if from_text else feeds["x"])
    for options in ([], ["--run"]):
        verdict = benday_command("check", path, "--json", *options).json
        assert (verdict["ok"], verdict["trainable"]) == (True, False)
        assert ("strings" if from_text else "trees") in verdict["why_untrainable"]
    label, maps = peer_of(model).run(None, feeds)
    printed = benday_command("run", path, "--input", given, "--json").json["outputs"][0]
    assert (printed["dtype"], printed["values"]) == ("string", label.tolist())
    assert benday_command("run", path, "--input", given, "-o", tmp_path / "y.npz").status == 0
    with np.load(tmp_path / "y.npz") as saved:
        assert saved["label"].tolist() == label.tolist()
        assert_same(
            dict(zip(saved["maps/keys"].tolist(), saved["maps/values"][0].tolist())), maps[0]
        )


def test_training_says_what_it_cannot_take():
    model, feeds = classifier(from_text=False)
    with pytest.raises(benday.UnsupportedError, match=r"'trees'.*no gradient, so 'weight'"):
        benday.TrainingSession(model, "p", benday.SGD(0.1)).step(feeds)


def test_a_single_graph_gives_the_scores_but_no_maps():
    model, feeds = classifier(from_text=False)
    with pytest.raises(benday.UnsupportedError, match="'label' holds strings or maps"):
        benday.load(model)
    session = benday.InferenceSession(benday.load(model, outputs=["p"]))
    assert_same(session.run(None, feeds), benday.InferenceSession(model).run(["p"], feeds))


def test_a_single_graph_names_the_node_that_needs_strings():
    model = parse("g (float[1] x) => (float[1] y) { s = Cast <to = 8> (x) y = Cast <to = 1> (s) }")
    with pytest.raises(benday.UnsupportedError, match=r"node 'y'.*strings"):
        benday.load(model)
