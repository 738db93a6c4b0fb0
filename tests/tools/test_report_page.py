"""The report's page in Chromium, by real events: with a pointer, and with the keyboard alone."""

import re
from pathlib import Path

import numpy as np
import pytest

from benday.tools.report.rendering import render
from browser import CHROMIUM, open_browser
from commands import HOSTILE, benday_command, save_model

LAYERS = 30
LAYER = """
    product{n} = MatMul(state{n}, w)
    biased{n} = Add(product{n}, b)
    scaled{n} = Tanh(biased{n})
    other{n} = MatMul(scaled{n}, w)
    state{next} = Add(other{n}, state{n})
"""
MODEL = f"""g (int64[64] input_ids) => (float[2048] last_hidden_state, int64[64] same)
<int64[1] flat = {{-1}}> {{
    b = Add(half, half)
    state0 = Gather(w, input_ids)
    {"".join(LAYER.format(n=n, next=n + 1) for n in range(LAYERS))}
    small = ReduceMax(state0)
    shaped = Reshape(state{LAYERS}, flat)
    shaped_too = Add(shaped, small)
    last_hidden_state = Softmax(shaped_too)
    same = Identity(input_ids)
}}"""
LONG = "/encoder/layer.0/attention/output/LayerNorm/ReduceMean_output_0"


def reported(folder, text, weights=None, rename=None):
    model = save_model(folder / "<b>.onnx", text, weights, rename)
    return benday_command("report", model, "-o", folder / "a.html", "--threads", 1, "--json").json


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    weights = {"w": np.eye(32, dtype=np.float32), "half": np.arange(32, dtype=np.float32)}
    rename = {"scaled3": HOSTILE, "product0": LONG}
    facts = reported(tmp_path_factory.mktemp("report"), MODEL, weights, rename)
    # Whatever else this machine is doing, the page then has the same rows in the same order.
    for number, kernel in enumerate(facts["kernels"]):
        kernel["seconds"] = 1e-3 / (1 + number)
    return facts | {"limits": {"flops": 1e11, "bandwidth": 1e11}, "limits_spread": 0}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with open_browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


class Reader:
    """Someone at the page, who has either a pointer or only the keyboard."""

    def __init__(self, tab, folder, width, has_pointer):
        self.tab, self.folder, self.width, self.has_pointer = tab, folder, width, has_pointer

    def open(self, facts, name="report.html", dark=False):
        (self.folder / name).write_text(render(facts), "utf-8")
        self.tab.open(self.folder / name, self.width, dark=dark)

    def activate(self, selector):
        if self.has_pointer:
            self.tab.click(self.tab.point(selector))
        else:
            self.tab.tab_to(selector)
            self.tab.press("Enter")

    def search(self, text):
        if self.has_pointer:
            self.activate("#find")
        else:
            self.tab.evaluate("document.activeElement.blur()")
            self.tab.press("/")
        self.tab.type(text) if text else self.tab.press("Backspace")

    def select_next(self, selector):
        self.tab.tab_to(selector)
        self.tab.press("ArrowDown")

    def rows(self):
        return [int(text[1:]) for text in self.tab.texts("#kernels > li > :first-child")]

    def answer(self):
        return self.tab.texts("#answers .answer")[0]

    def fits(self):
        return self.tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(
    params=[
        pytest.param((1280, True), id="1280-pointer"),
        pytest.param((400, False), id="400-keyboard"),
        pytest.param((1280, False), id="1280-keyboard", marks=pytest.mark.whole),
        pytest.param((400, True), id="400-pointer", marks=pytest.mark.whole),
    ]
)
def reader(request, browser, facts, tmp_path):
    reader = Reader(browser, tmp_path, *request.param)
    reader.open(facts)
    yield reader
    assert reader.fits()
    faults = ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
    assert browser.seen(*faults) == []
    assert len(browser.seen("Network.requestWillBeSent")) <= 1


@pytest.fixture
def tab(reader):
    return reader.tab


def kernel_of(facts, output):
    (number,) = (n for n, x in enumerate(facts["kernels"]) if f"make_{output}" in x["nodes"])
    return number


def alive_at(facts, kernel):
    return [each for each in facts["buffers"] if each["first"] <= kernel <= each["last"]]


def peak_of(facts):
    sizes = [sum(x["size"] for x in alive_at(facts, n)) for n in range(len(facts["kernels"]))]
    return sizes.index(max(sizes))


def test_names_stay_text(reader, tab):
    assert tab.text("#model") == "<b>.onnx"
    reader.search("onerror")
    assert HOSTILE in tab.evaluate("document.getElementById('answers').textContent")
    assert HOSTILE in tab.evaluate("document.getElementById('kernels').textContent")
    assert tab.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_a_tensor_that_is_written_in_place_leads_to_its_own_kernel(reader, tab, facts):
    name = "state7"
    reader.search(name)
    writer = kernel_of(facts, name)
    assert "in place over state6" in reader.answer()
    assert reader.answer().startswith(f"Written by kernel {writer} ")
    assert reader.rows() == [writer, kernel_of(facts, "product7"), kernel_of(facts, "state8")]
    assert tab.texts("#kernels .hit") == ["writes state7", "reads state7", "reads state7"]


def test_nodes_that_are_in_no_kernel_have_answers(reader, tab, facts):
    reader.search("make_shaped")
    assert reader.answer().startswith(f"Became a view of state{LAYERS}")
    assert reader.rows() == [] and "The answer above" in tab.text("#no-kernels")
    reader.search("make_b")
    assert reader.answer().startswith("Folded into a constant")
    reader.search("make_typo")
    assert tab.text("#found") == "The model has no node or tensor of that name."
    reader.search("")
    reader.activate("#fates [value=folded]")
    assert tab.texts("#answers .controls .name") == ["make_b"]


def test_inputs_outputs_and_weights_are_found(reader, tab, facts):
    reader.search("last_hidden_state")
    assert reader.rows() == [kernel_of(facts, "last_hidden_state")]
    reader.search("input_ids")
    assert reader.answer().startswith("An input. Read by kernels")
    assert kernel_of(facts, "state0") in reader.rows()
    reader.search("biased4")
    assert reader.answer().startswith("Fused and never stored")
    reader.search("w")
    assert "Packed into a weight" in reader.answer()
    reader.activate("#answers .answer a")
    assert tab.text("#chosen").startswith(f"#{kernel_of(facts, 'state0')} ")
    assert tab.evaluate("document.activeElement.id") == "chosen"


def test_spaces_and_printed_ops_are_found(reader, tab, facts):
    reader.search("make_other4 ")
    assert reader.rows() == [kernel_of(facts, "other4")]
    for text in ("MatMul + Add + Tanh", " add+tanh"):
        reader.search(text)
        assert len(reader.rows()) == len(tab.texts("#kernels mark")) == LAYERS


def test_a_hit_among_further_nodes_is_shown_and_marked(reader, tab):
    reader.search("make_scaled12")
    assert tab.texts("#kernels mark") == ["make_scaled12"]
    assert "make_product12" in tab.text("#kernels")


def test_the_peak_is_named_with_all_that_is_alive(reader, tab, facts):
    peak = peak_of(facts)
    assert f"during kernel {peak} " in tab.text("#memory-lead")
    assert len(tab.texts("#alive > li")) == len(alive_at(facts, peak))
    many = [{"offset": 0, "size": 64, "first": peak, "last": peak, "tensors": []}] * 20
    reader.open(facts | {"buffers": facts["buffers"] + many}, "many.html")
    assert len(tab.texts("#alive > li")) == len(alive_at(facts, peak)) + 20
    tab.evaluate("document.querySelector('#alive > li:nth-last-child(2) a').focus()")
    reader.activate("#alive > li:last-child [aria-expanded]")
    assert "64 bytes, at offset" in tab.text("#alive > li:last-child")
    assert "peak of memory" in tab.texts("#kernels > li")[peak]


def test_every_buffer_can_be_reached_without_a_mouse(reader, tab, facts):
    last = len(facts["kernels"]) - 1
    if reader.has_pointer:
        tab.tap(tab.point("#arena", 0.55, 0.8))
        assert tab.texts("#alive .chosen") and tab.texts("#filters button")
    else:
        tab.tab_to("#moment")
        tab.press("End", "ArrowLeft")
        assert tab.text("#alive-title").startswith(f"At kernel {last - 1}:")
    moment = int(re.search(r"kernel (\d+)", tab.text("#alive-title"))[1])
    assert moment != peak_of(facts)
    reader.activate("#alive [aria-expanded]")
    assert f"{max(x['size'] for x in alive_at(facts, moment)):,} bytes" in tab.text("#alive")
    reader.activate("#to-peak")
    assert tab.text("#alive-title").startswith("At the peak")


def test_rows_are_readable(reader, tab):
    reader.search(LONG)
    heights = "[...document.querySelectorAll('#kernels > li')].map(x => x.offsetHeight)"
    assert max(tab.evaluate(heights)) < 900 / 4
    assert tab.evaluate("document.querySelector('#kernels .name').offsetHeight") < 3 * 20
    reader.activate("#kernels [aria-expanded]")
    assert "Fused: " in tab.text("#kernels")


def test_controls_and_rows_agree_after_going_back(reader, tab, facts):
    reader.search("make_other1")
    reader.select_next("#order")
    before = reader.rows(), tab.text("#answers")
    reader.open(facts, "elsewhere.html")
    tab.back()
    values = "['search', 'order'].map(id => document.getElementById(id).value)"
    assert tab.evaluate(values) == ["make_other1", "run"]
    assert (reader.rows(), tab.text("#answers")) == before


def test_filters_are_shown_and_stay_until_they_are_cleared(reader, tab, facts):
    reader.search("biased20")
    reader.activate("#alive > li:nth-child(2) [aria-pressed]")
    assert reader.rows() == [] and "Clear one" in tab.text("#no-kernels")
    reader.select_next("#order")
    search, buffer = tab.texts("#filters button")
    assert "biased2" in search and buffer.startswith("While ")
    reader.activate("#filters button")
    second = sorted(alive_at(facts, peak_of(facts)), key=lambda each: -each["size"])[1]
    assert reader.rows() == list(range(second["first"], second["last"] + 1))
    reader.activate("#filters button")
    assert len(reader.rows()) == 50


def test_nothing_else_changes(reader, tab, facts):
    tab.evaluate("document.getElementById('order').focus()")
    reader.activate("#kernels [aria-expanded]")
    box, opened = tab.box("#kernels .name"), tab.text("#kernels > li:first-child")
    tab.drag((box["left"] + 1, box["top"] + 5), (box["right"] - 1, box["top"] + 5))
    assert tab.evaluate("getSelection().toString()") == "make_state0"
    tab.click(tab.point("#arena", 0.5, 0.8), "right")
    assert (tab.text("#kernels > li:first-child"), tab.texts("#alive .chosen")) == (opened, [])
    assert tab.text("#alive-title").startswith("At the peak")
    tab.evaluate("document.getElementById('more').focus()")
    tab.box("#more")
    top = tab.evaluate("scrollY")
    reader.activate("#more")
    assert len(reader.rows()) > 50 and tab.evaluate("scrollY") == top
    assert tab.text("#kernels > li:first-child") == opened


def test_a_model_without_an_arena_says_so(reader, tab, tiny):
    reader.open(tiny, "tiny.html")
    assert "needs no arena" in tab.text("#memory-lead")
    assert tab.texts("#arena, #alive") == []


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    text = "g (float[4, 8] x) => (float[4, 8] y) { y = Relu(x) }"
    return reported(tmp_path_factory.mktemp("tiny"), text)


def test_no_share_is_above_the_limit(reader, tab, facts):
    assert "measured badly" not in tab.text("body")
    for changes in ({"limits": {"flops": 1e6, "bandwidth": 1e6}}, {"limits_spread": 0.4}):
        reader.open(facts | changes, f"{next(iter(changes))}.html")
        assert "measured badly" in tab.text("#doubt")
        assert max(map(int, re.findall(r"(\d+)%", tab.text("body")))) <= 100


def test_time_outside_the_kernels_is_named(reader, tab, facts):
    inside = sum(kernel["seconds"] for kernel in facts["kernels"])
    reader.open(facts | {"seconds": 10 * inside}, "slow.html")
    assert tab.text("#time-lead").startswith("Only 10% of the run's time is in kernels")
    reader.open(facts | {"seconds": 1.1 * inside}, "quick.html")
    assert "Python" not in tab.text("#time-lead")


def test_a_kernel_is_named_after_its_own_node(reader, tab, facts):
    around = facts["nodes"][0] | {"kernels": list(range(len(facts["kernels"])))}
    others = [around | {"operator": "If", "fate": "computed"}, around | {"fate": "removed"}]
    reader.open(facts | {"nodes": [*others, *facts["nodes"]]}, "branch.html")
    assert tab.texts("#slowest .name")[0] == "make_state0"


def test_phases_are_told_apart(reader, tab, facts):
    phases = ["forward"] * 20 + ["backward"] * 30 + ["update"] * len(facts["kernels"])
    kernels = [kernel | {"phases": [phase]} for kernel, phase in zip(facts["kernels"], phases)]
    reader.open(facts | {"kernels": kernels, "subject": "step"}, "step.html", dark=True)
    assert tab.texts("#phases a") == ["forward", "backward", "update"]
    reader.activate("#phases li:nth-child(2) a")
    assert reader.rows() == list(range(20, 50))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    nodes = "\n".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(5000))
    text = f"g (float[4, 8] t0) => (float[4, 8] t5000) {{ {nodes} }}"
    return reported(tmp_path_factory.mktemp("large"), text, {"w": np.eye(8, dtype=np.float32)})


@pytest.mark.whole
def test_a_model_of_5000_kernels_opens(reader, tab, large):
    reader.tab.open(Path(large["file"]), reader.width)
    assert tab.text("#count") == "5,000 kernels; 50 shown"
    reader.search("T4321")
    assert sorted(reader.rows()) == [4320, 4321]
    reader.search("")
    tab.drag(tab.point("#arena", 0.8), tab.point("#arena", 0.9))
    tab.click(tab.point("#arena", 0.5, 0.3))
    assert len(reader.rows()) == 2 and 3600 < min(reader.rows()) < 4600
    reader.activate("#unzoom")
    assert "0 to 4999" in tab.evaluate("document.getElementById('arena').ariaLabel")
