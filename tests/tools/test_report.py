import numpy as np
import pytest

from benday.tools.report import render
from browser import CHROMIUM, open_browser
from commands import HOSTILE, benday_command, save_model

MODEL = """g (float[64, 32] x) => (float[64, 32] y, float[64, 32] same) {
    product = MatMul(x, w)
    hidden = Tanh(product)
    second = MatMul(hidden, w)
    y = Softmax(second)
    same = Identity(x)
}"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    weights = {"w": np.eye(32, dtype=np.float32)}
    model = save_model(folder / "<b>.onnx", MODEL, weights, rename={"hidden": HOSTILE})
    page = folder / "report.html"
    return page, benday_command("report", model, "-o", page, "--threads", 1, "--json").json


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with open_browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def tab(browser):
    yield browser
    faults = ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
    assert browser.seen(*faults) == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1


def text(tab, element):
    return tab.evaluate(f"document.getElementById('{element}').textContent")


def choose(tab, control, value):
    field = f"document.getElementById('{control}')"
    tab.evaluate(f"{field}.value = '{value}'; {field}.dispatchEvent(new Event('input'))")


def on_arena(tab, across, up):
    box = tab.evaluate("document.getElementById('arena').getBoundingClientRect().toJSON()")
    return box["left"] + across * box["width"], box["bottom"] - up * box["height"]


def test_the_facts_are_the_programs(report):
    _, facts = report
    fused = next(kernel for kernel in facts["kernels"] if "make_product" in kernel["nodes"])
    assert (fused["flops"], fused["nodes"][-1]) == (2 * 64 * 32 * 32, f"make_{HOSTILE}")
    assert fused["why"].startswith("Fused: ")
    (copy,) = (kernel for kernel in facts["kernels"] if kernel["copy"])
    assert "output" in copy["why"]
    top = max(buffer["offset"] + buffer["size"] for buffer in facts["buffers"])
    assert top == facts["memory"]["arena_bytes"] >= facts["memory"]["lower_bound_bytes"] > 0
    assert min(facts["limits"].values()) > 0


def test_segments_follow_each_other(tmp_path):
    text = """g (float[8, 8] x) => (float y) {
        square = MatMul(x, x)
        cube = MatMul(square, x)
        volume = Det(cube)
        scaled = Mul(x, volume)
        later = MatMul(scaled, x)
        y = ReduceSum<keepdims = 0>(later)
    }"""
    model, page = save_model(tmp_path / "cut.onnx", text), tmp_path / "report.html"
    facts = benday_command("report", model, "-o", page, "--threads", 1, "--json").json
    host = [kernel["kind"] for kernel in facts["kernels"]].index("host")
    lives = {name: buffer for buffer in facts["buffers"] for name, _ in buffer["tensors"]}
    assert facts["segments"] == 2
    assert lives["square"]["last"] < host < lives["later"]["first"]


def test_names_stay_text_in_the_browser(report, tab):
    page, facts = report
    tab.open(page)
    assert text(tab, "model") == "<b>.onnx"
    assert HOSTILE in text(tab, "kernels")
    assert tab.evaluate("[document.images.length, document.scripts.length]") == [0, 2]

    buffer = next(each for each in facts["buffers"] if HOSTILE in dict(each["tensors"]))
    across = (buffer["first"] + 0.8) / len(facts["kernels"])
    up = (buffer["offset"] + buffer["size"] / 2) / facts["memory"]["arena_bytes"]
    tab.mouse("Moved", *on_arena(tab, across, up))
    assert HOSTILE in text(tab, "tip")

    choose(tab, "filter", "copies")
    assert text(tab, "count") == "1 of 1"
    assert "Copied: " in text(tab, "kernels")


def test_a_page_of_6000_kernels_can_be_searched_and_zoomed(report, tab, tmp_path):
    _, facts = report
    size = facts["memory"]["arena_bytes"] // 2
    kernels = [facts["kernels"][0] | {"nodes": [f"node-{n}."]} for n in range(6000)]
    buffers = [
        {"offset": n % 2 * size, "size": size, "first": n, "last": n + 1}
        | {"tensors": [[f"tensor-{n}.", "owner"]]}
        for n in range(5999)
    ]
    page = tmp_path / "large.html"
    page.write_text(render(facts | {"kernels": kernels, "buffers": buffers}), "utf-8")
    tab.open(page)
    assert text(tab, "count") == "100 of 6000"
    choose(tab, "search", "NODE-5432.")
    assert text(tab, "count") == "1 of 1"
    choose(tab, "search", "")

    tab.mouse("Pressed", *on_arena(tab, 0.9, 0.5))
    tab.mouse("Released", *on_arena(tab, 0.91, 0.5))
    assert not tab.evaluate("document.getElementById('unzoom').hidden")
    for action in ("Moved", "Pressed", "Released"):
        tab.mouse(action, *on_arena(tab, 0.3, 0.3))
    assert text(tab, "count").startswith("2 of 2 while tensor-54")
