"""Operators on strings, against ONNX Runtime."""

import io
import sys

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

import benday
from against_runtime import check, one_node, results_of, text

GRID = text([["a", "bé", ""], ["d\0", "a", "🙂"]])
SENTENCES = text(
    ["The cat's  hat, 42 times.", "", " a  b ", "naïve Straße\tİ ǅ ΟΔΟΣ", "x\ny-z_1", "abcabbc"]
)
NGRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 1,
    "ngram_counts": [0, 2],
    "ngram_indexes": [0, 1, 2, 3],
    "pool_strings": ["a", "bé", "a", "", "a", "🙂"],
    "weights": [0.5, 2.0, 3.0, 4.0],
}


def integers(*values):
    return np.array(values, np.int64)


NODES = [
    ("Identity", [GRID], {}),
    ("Shape", [GRID], {"start": 1}),
    ("Size", [GRID], {}),
    ("Reshape", [GRID, integers(0, 1, -1)], {}),
    ("Flatten", [GRID], {"axis": 0}),
    ("Squeeze", [GRID[:1, :1]], {}),
    ("Unsqueeze", [GRID, integers(-1, 0)], {}),
    ("Transpose", [GRID], {}),
    ("Concat", [GRID, GRID[:, :1]], {"axis": -1}),
    ("Gather", [GRID, integers(-1, 0)], {"axis": 1}),
    ("Gather", [GRID[0], np.array(1)], {}),
    ("GatherElements", [GRID, integers([1, 0, 1])], {}),
    ("GatherND", [GRID, integers([1, 2], [0, 1])], {}),
    ("ScatterND", [GRID, integers([1, 2]), text(["new"])], {}),
    ("ScatterElements", [GRID, integers([1, 0, 1]), GRID[:1]], {}),
    ("Slice", [GRID, integers(-1), integers(0), integers(1), integers(-1)], {}),
    ("Split", [GRID, integers(1, 2)], {"axis": 1, "outputs": 2}),
    ("Expand", [GRID, integers(2, 1, 1)], {}),
    ("Tile", [GRID, integers(2, 2)], {}),
    ("ReverseSequence", [GRID, integers(2, 3)], {"batch_axis": 0, "time_axis": 1}),
    ("OneHot", [integers(0, 2), np.array(3), text(["off", "on"])], {}),
    ("Compress", [GRID, np.array([True, False, True])], {"axis": 1}),
    ("Unique", [GRID], {"outputs": 4, "sorted": 0}),
    ("Unique", [GRID], {"outputs": 4, "axis": 1}),
    ("Equal", [GRID, text("a")], {}),
    ("Where", [np.array([[True], [False]]), GRID, text("other")], {}),
    ("Cast", [np.float32([0.1, -0.0, 1e20, 3, np.nan, -np.inf])], {"to": TensorProto.STRING}),
    ("Cast", [np.array([1 / 3, 1e-300])], {"to": TensorProto.STRING}),
    ("Cast", [np.float16([0.1])], {"to": TensorProto.STRING}),
    ("Cast", [integers(-(2**63), 7)], {"to": TensorProto.STRING}),
    ("Cast", [np.array([True, False])], {"to": TensorProto.STRING}),
    ("Cast", [text(["1e-3", " 2.5", "-INF", "nan"])], {"to": TensorProto.FLOAT}),
    ("Cast", [text(["9007199254740993", "-100.5"])], {"to": TensorProto.INT64}),
    ("Cast", [text(["0", "2"])], {"to": TensorProto.BOOL}),
    ("CastLike", [np.float32([1.5]), GRID], {}),
    ("CastLike", [text(["1.5"]), np.zeros(1)], {}),
    ("StringConcat", [GRID, text("!")], {}),
    *(
        ("StringSplit", [SENTENCES], {"outputs": 2, **attributes})
        for attributes in ({}, {"maxsplit": 1}, {"maxsplit": 0}, {"delimiter": " "})
    ),
    *(
        ("StringNormalizer", [SENTENCES], {"locale": "C.UTF-8", **attributes})
        for attributes in (
            {"case_change_action": "LOWER"},
            {"case_change_action": "UPPER", "stopwords": ["ABCabbc"]},
            {"is_case_sensitive": 1, "stopwords": ["ABCabbc", ""]},
        )
    ),
    *(("TfIdfVectorizer", [GRID], {"mode": mode, **NGRAMS}) for mode in ("TF", "IDF", "TFIDF")),
    ("TfIdfVectorizer", [GRID[0]], {"mode": "TF", **NGRAMS}),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), NODES, ids=[x[0] for x in NODES])
def test_a_node(operator, inputs, attributes):
    check(*one_node(operator, *inputs, **attributes))


def test_padding_is_the_empty_string():
    (padded,) = results_of(*one_node("Pad", text(["a"]), integers(1, 2)))
    assert padded.tolist() == ["", "a", "", ""]


def tokenizer(x, **attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    return one_node("Tokenizer", x, domain="com.microsoft", **attributes)


PATTERNS = [
    *(r"[a-zA-Z0-9_]+", r"\b\w\w+\b", r"a|ab|abc", r"\w+?", r"(a|b)*c", r"[^\s,]{2,3}", r"\S+"),
    *(
        r"\pL+",
        r"\p{Greek}+",
        r"[\p{Lu}\d]\PL?",
        r"[[:punct:][:digit:]]+",
        r"(?i)THE|οδοσ",
        r"(?i:[^a-t])\B.",
    ),
    *(r"^.", r"(?m)^.|.$", r"(?s)x.y", r"\Q's\E|\x{ef}|\164", r"[]a-]+", r"b*", r"(?P<n>a{,2})|t"),
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_do_in_re2(pattern):
    check(*tokenizer(SENTENCES, tokenexp=pattern))
    check(*tokenizer(SENTENCES, separators=[pattern]))
    check(*one_node("RegexFullMatch", SENTENCES, pattern=f".*({pattern}).*"))


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (GRID, {"separators": [""]}),
        (SENTENCES, {"tokenexp": "."}),
        (SENTENCES, {"tokenexp": r"\w+", "mincharnum": 3}),
        (SENTENCES.reshape(2, 3), {"separators": [" ", "a|-"], "mincharnum": 2}),
        (GRID, {"tokenexp": "absent"}),
        (GRID[:0, 0], {"tokenexp": "a"}),
    ],
)
def test_the_tokenizers_modes(x, attributes, mark):
    check(*tokenizer(x, mark=mark, **attributes))


def test_no_pattern_backtracks():
    long = text(["a" * 100_000])
    assert results_of(*one_node("RegexFullMatch", long, pattern="(a+)+b"))[0].tolist() == [False]
    assert results_of(*tokenizer(long, tokenexp="a*b"))[0].shape == (1, 0)


@pytest.mark.parametrize(
    "pattern",
    [
        *["(a", "a)", "[a", "*a", "a**", "(?=a)", "[z-a]", "a{2,1}", "((a{999}){999}){999}"],
        r"(a)\1",
        "\\",
        "(" * 999,
    ],
)
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(benday.ModelError, match=r"node 'tested'.*the pattern"):
        results_of(*one_node("RegexFullMatch", GRID, pattern=pattern))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "cause"),
    [
        ("Add", [GRID, GRID], {}, "takes numbers"),
        ("Concat", [GRID, np.zeros((2, 3))], {"axis": 0}, "needs strings"),
        ("StringConcat", [GRID, GRID.T], {}, "cannot broadcast"),
        ("StringSplit", [np.zeros(2)], {}, "needs strings"),
        ("Gather", [GRID, integers(2)], {}, "index 2"),
        ("GatherND", [GRID, integers([2, 0])], {}, "index 2"),
        ("Reshape", [GRID, integers(4)], {}, "cannot reshape"),
        ("Cast", [text(["1x"])], {"to": TensorProto.FLOAT}, "'1x'"),
        ("Cast", [text(["300"])], {"to": TensorProto.INT8}, "'300'"),
        ("TfIdfVectorizer", [GRID], NGRAMS | {"mode": "TF", "ngram_counts": [0, 3]}, "whole"),
        ("ImageDecoder", [np.zeros(9, np.uint8)], {}, "format is unknown"),
    ],
)
def test_an_error_names_the_node(operator, inputs, attributes, cause):
    with pytest.raises(benday.Error, match=f"'tested'.*{cause}"):
        results_of(*one_node(operator, *inputs, **attributes))


def vectorizer(of_strings, **attributes):
    """The same tokens and n-grams, as numbers or as their digits."""
    x, pool = integers([1, 2, 3, 1, 4], [4, 1, 1, 3, 3]), [1, 2, 1, 3, 1, 4]
    given = {"pool_strings": list(map(str, pool))} if of_strings else {"pool_int64s": pool}
    attributes = NGRAMS | {"mode": "TFIDF", "pool_strings": None} | given | attributes
    return one_node("TfIdfVectorizer", text(x.astype(str)) if of_strings else x, **attributes)


@pytest.mark.parametrize("of_strings", [False, True])
def test_ngrams_may_share_a_column(of_strings):
    check(*vectorizer(of_strings, ngram_indexes=[0, 0, 1, 1], weights=None))


@pytest.mark.parametrize("of_strings", [False, True])
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ngram_indexes": [0, 1, 2, -1]}, "-1, which is no position"),
        ({"weights": [2.0]}, "weights must have 4"),
        ({"min_gram_length": 3}, "min_gram_length <= max_gram_length"),
        ({"max_skip_count": -1}, "0 <= max_skip_count"),
        ({"ngram_counts": [0, -4]}, "whole n-grams"),
        ({"ngram_counts": [6]}, "no n-gram"),
        ({"mode": None}, "needs the attribute 'mode'"),
        ({"weight": [2.0]}, "no attribute 'weight'"),
    ],
)
def test_a_malformed_vocabulary_is_refused(of_strings, attributes, cause):
    with pytest.raises(benday.Error, match=f"'tested'.*{cause}"):
        results_of(*vectorizer(of_strings, **attributes))


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def test_a_deep_grey_image_gives_three_channels_of_bytes():
    (pixels,) = results_of(*one_node("ImageDecoder", png(np.uint16([[0x0100, 0xFFFF]]))))
    assert pixels.tolist() == [[[1] * 3, [255] * 3]]


def test_images_name_their_extra(monkeypatch):
    case = one_node("ImageDecoder", png(np.uint8([[1]])))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(benday.UnsupportedError, match=r"benday\[images\]"):
        results_of(*case)


@pytest.mark.parametrize("settings", [{}, {"positive": 0, "seed": -7}])
@pytest.mark.parametrize(
    "x", [GRID, SENTENCES, np.int32([[0, -3]]), np.int64([2**40]), np.float32([1.5, 0])]
)
def test_murmur_hash(x, settings):
    check(*one_node("MurmurHash3", x, domain="com.microsoft", **settings))
