"""`Profile.explain`: what became of each node and tensor."""

import dataclasses

import numpy as np
import onnx
import pytest

import benday
from commands import save_model, save_network
from text_folders import write_folder

ONES = np.ones((64, 32), np.float32)
WEIGHT = np.random.default_rng(0).standard_normal((32, 48), np.float32)

MODEL = """g (float[rows, 32] x) => (float[rows, 48] y) <int64[1] rest = {-1}> {
    doubled = Add(w, w)
    product = MatMul(x, doubled)
    hidden = Tanh(product)
    again = Tanh(product)
    same = Identity(hidden)
    rows = Shape<end = 1>(x)
    shape = Concat<axis = 0>(rows, rest)
    turned = Transpose(same)
    square = MatMul(turned, again)
    mixed = MatMul(hidden, square)
    flat = Reshape(mixed, shape)
    idle = Exp(x)
    y = Softmax(flat)
}"""


class Facts:
    def __init__(self, profile):
        self.whole = whole = profile.explain()
        self.nodes = {x.name.removeprefix("make_"): x for x in whole.nodes}
        self.tensors = {x.name: x for x in reversed(whole.tensors)}
        self.fates = {name: node.fate for name, node in self.nodes.items()}

    def ops(self, kernels):
        kernels = (self.whole.kernels[number].kernel for number in kernels)
        return [[op.removesuffix("Inplace") for op in kernel.ops] for kernel in kernels]

    def name(self, tensor):
        return self.whole.tensors[tensor].name


def explained(model, feeds, **settings):
    return Facts(benday.InferenceSession(model, threads=1, **settings).profile(feeds, runs=1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model") / "m.onnx", MODEL, {"w": WEIGHT})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda-emulator", marks=pytest.mark.whole)])
def test_each_node_has_its_fate(model, device):
    if device != "cpu":
        pytest.importorskip("triton")
    facts = explained(model, {"x": ONES}, device=device)
    assert facts.fates == {
        **dict.fromkeys(["product", "hidden", "square", "mixed", "y"], "computed"),
        **dict.fromkeys(["rows", "shape"], "shape"),
        **dict.fromkeys(["same", "flat"], "removed"),
        "doubled": "folded",
        "again": "merged",
        "turned": "view",
        "idle": "unused",
    }
    assert facts.whole.nodes[facts.nodes["again"].heir] is facts.nodes["hidden"]
    (rewrite,) = facts.nodes["same"].rewrites
    others = benday.Options(rewrites=set(benday.rewrite_names()) - {rewrite})
    assert explained(model, {"x": ONES}, options=others).fates["same"] == "view"


def test_each_tensor_has_its_kernels(model):
    facts = explained(model, {"x": ONES})
    x, w, product = (facts.tensors[name] for name in ("x", "w", "product"))
    hidden, turned = facts.tensors["hidden"], facts.tensors["turned"]
    assert facts.ops(hidden.writers) == [["MatMul", "Tanh"]]
    assert x.readers == w.readers == product.writers == hidden.writers
    assert (x.fate, w.fate, w.packed, product.fate) == ("input", "constant", True, "fused")
    assert hidden.readers == (*facts.nodes["square"].kernels, *facts.nodes["mixed"].kernels)
    assert (facts.name(turned.view_of), turned.readers) == ("hidden", facts.nodes["square"].kernels)
    assert (turned.type, turned.bytes) == ("float32[48, 64]", 48 * 64 * 4)
    assert {facts.name(facts.tensors[name].same_as) for name in ("again", "same")} == {"hidden"}
    assert "hidden" in dict(facts.whole.buffers[hidden.buffer].tensors)


def test_a_program_from_the_cache_is_explained_alike(tmp_path):
    model = save_model(tmp_path / "m.onnx", MODEL, {"w": WEIGHT + 1})
    found = []
    for is_cached in (False, True):
        session = benday.InferenceSession(model, threads=1)
        session.run(None, {"x": ONES})
        assert ("_resolver" not in vars(session._model)) == is_cached
        whole = session.profile({"x": ONES[:40]}, runs=1).explain()
        kernels = [dataclasses.replace(work, seconds=0) for work in whole.kernels]
        found.append(dataclasses.replace(whole, kernels=kernels))
        assert session.compilations == 1 and session.program.ir.trace is None
    assert found[0] == found[1]
    assert found[1].tensors[0].type == "float32[40, 32]"


def test_nodes_of_one_name_stay_apart_in_subgraphs_and_functions(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "my": 1]>
    g (float[64, 32] x, bool c, int64 n) => (float[64, 32] y) <bool yes = {1}> {
        [first] a = my.twice(x)
        [second] b = my.twice(a)
        [either] d = If(c) <
            then_branch = g () => (float[64, 32] t) { [inner] t = Exp(b) },
            else_branch = g () => (float[64, 32] t) { [inner] t = Sin(b) }>
        [fixed] e = If(yes) <
            then_branch = g () => (float[64, 32] t) { [inner] t = Softmax(d) },
            else_branch = g () => (float[64, 32] t) { [inner] t = Cos(d) }>
        [repeat] y = Loop(n, yes, e) <body = g (int64 i, bool go, float[64, 32] v)
            => (bool on, float[64, 32] u) { on = Identity(go) [inner] u = Erf(v) }>
    }
    <domain: "my", opset_import: ["": 21]>
    twice (p) => (q) { [inner] s = Softmax<axis = 0>(p) [spare] z = Neg(p) q = Add(s, s) }""")
    facts = explained(model, {"x": ONES, "c": np.array(True), "n": np.array(3)})
    inner = {(x.graph, x.operator): x for x in facts.whole.nodes if x.name == "inner"}
    for graph, operator in [
        ("then_branch of either", "Exp"),
        ("else_branch of either", "Sin"),
        ("body of repeat", "Erf"),
    ]:
        assert facts.ops(inner[graph, operator].kernels) == [[operator]]
    assert inner["else_branch of fixed", "Cos"].fate == "skipped"
    assert inner["then_branch of fixed", "Softmax"].kernels == facts.nodes["fixed"].kernels
    first, second = (set(facts.nodes[name].kernels) for name in ("first", "second"))
    assert first and second and set(inner["function twice", "Softmax"].kernels) == first | second
    assert facts.fates["spare"] == "unused"
    assert sorted(facts.ops(facts.tensors["d"].writers)) == [["Exp"], ["Sin"]]
    (trips,) = inner["body of repeat", "Erf"].kernels
    assert trips in facts.nodes["repeat"].kernels and facts.whole.kernels[trips].launches == 3


def test_segments_and_the_nodes_between_them(tmp_path):
    text = """g (float[8, 8] x, bool c) => (float[8, 8] y, float[a] z) {
        square = MatMul(x, x)
        volume = Det(square)
        y = Mul(x, volume)
        z = If(c) <
            then_branch = g () => (float[a] t) { [unique] t = Unique(y) },
            else_branch = g () => (float[a] t) { [other] t = ReduceMax<keepdims = 0>(y) }>
    }"""
    model = save_model(tmp_path / "m.onnx", text)
    facts = explained(model, {"x": ONES[:8, :8], "c": np.array(True)})
    assert facts.fates == {
        **dict.fromkeys(["square", "y"], "computed"),
        **dict.fromkeys(["volume", "z", "unique"], "host"),
        "other": "skipped",
    }
    square, volume = facts.tensors["square"], facts.tensors["volume"]
    assert (facts.ops(square.writers), facts.ops(square.readers)) == ([["MatMul"]], [["Det"]])
    assert (volume.fate, facts.ops(volume.readers)) == ("host", [["Mul"]])
    assert facts.nodes["z"].kernels == facts.nodes["unique"].kernels != ()


def test_a_segment_that_needs_no_program(tmp_path):
    text = """g (float[8, 8] x) => (float[a] y, int64[b] z) <int64 one = {1}> {
        volume = Det(x)
        two = Add(one, one)
        y = Unique(volume)
        z = Unique(two)
    }"""
    facts = explained(save_model(tmp_path / "m.onnx", text), {"x": ONES[:8, :8]})
    assert facts.fates == {"volume": "host", "two": "folded", "y": "host", "z": "folded"}


def test_a_half_precision_output_is_stored(tmp_path):
    text = "g (float16[64, 32] x) => (float16[64, 32] y) { h = Exp(x) y = Sin(h) }"
    facts = explained(save_model(tmp_path / "m.onnx", text), {"x": ONES.astype(np.float16)})
    h, y = facts.tensors["h"], facts.tensors["y"]
    assert (h.fate, y.fate, y.place, y.type) == ("fused", "stored", "output", "float16[64, 32]")


def test_a_product_of_bytes_takes_over_the_nodes_before_it(tmp_path):
    text = """g (float[64, 32] x) => (float[64, 48] y, int64[2] size)
    <float scale = {0.1}, int8 zero = {0}> {
        small = QuantizeLinear(x, scale, zero)
        left = DequantizeLinear(small, scale, zero)
        right = DequantizeLinear(w, scale, zero)
        product = MatMul(left, right)
        result = QuantizeLinear(product, scale, zero)
        y = DequantizeLinear(result, scale, zero)
        measured = Exp(x)
        size = Shape(measured)
    }"""
    model = save_model(tmp_path / "m.onnx", text, {"w": (WEIGHT * 20).astype(np.int8)})
    facts = explained(model, {"x": ONES})
    for name in ("left", "right"):
        node = facts.nodes[name]
        assert (node.fate, facts.tensors[name].fate) == ("removed", "removed")
        assert facts.whole.nodes[node.heir] is facts.nodes["product"]
        assert node.kernels == facts.nodes["product"].kernels
    assert facts.tensors["small"].fate != "unused" and facts.fates["measured"] == "unused"


def test_a_reshape_is_not_in_the_kernel_that_it_was_moved_across(tmp_path):
    text = """g (float[64, 32] x) => (float[2, 32, 48] y) <int64[3] shape = {2, 32, 48}> {
        product = MatMul(x, w)
        doubled = Add(product, product)
        shaped = Reshape(doubled, shape)
        y = Tanh(shaped)
    }"""
    facts = explained(save_model(tmp_path / "m.onnx", text, {"w": WEIGHT}), {"x": ONES})
    assert facts.ops(facts.nodes["product"].kernels) == [["MatMul", "Add", "Tanh"]]
    assert facts.fates["shaped"] in ("view", "removed") and not facts.nodes["shaped"].kernels


def test_python_makes_the_maps():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
    g (float[64, 2] x) => (seq(map(int64, float)) y) {
        [scores] p = Softmax(x)
        [maps] z = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(p)
        [same] y = Identity(z)
    }""")
    fates = explained(model, {"x": ONES[:, :2]}).fates
    assert fates == {"scores": "computed", "maps": "host", "same": "removed"}


def test_a_step_has_three_phases(tmp_path):
    save_network(path := tmp_path / "m.onnx")
    loss, optimizer = benday.MeanSquaredError("logits", "wanted"), benday.Adam()
    session = benday.TrainingSession(path, loss, optimizer, options=benday.Options(fuse=False))
    facts = Facts(session.profile({"x": ONES[:, :8], "wanted": ONES[:, :3]}, runs=1))
    kernels = facts.whole.kernels
    products = [x.phases for x in kernels if x.kernel.ops == ("MatMul",)]
    assert products == [("forward",)] * 2 + [("backward",)] * 3
    assert {x.phases for x in kernels if x.kernel.ops == ("Sqrt",)} == {("update",)}
    assert {kernels[x].phases for x in facts.nodes["hidden"].kernels} == {*products}
    assert facts.tensors["first"].fate == "variable"
    gradient = facts.whole.buffers[facts.tensors["first"].gradient_buffer]
    assert (gradient.size, gradient.first) == (8 * 32 * 4, facts.nodes["product"].kernels[-1])
    assert facts.nodes["product"].kernels[0] in facts.tensors["first"].readers


def test_a_step_with_a_loop_and_a_probe(tmp_path):
    text = """g (float[b, 32] x) => (float y) <float zero = {0}, int64 n = {3}, bool yes = {1}> {
        a = Loop(n, yes, x) <body = g (int64 i, bool go, float[b, 32] v)
            => (bool on, float[b, 32] u) { on = Identity(go) p = MatMul(v, w) u = Tanh(p) }>
        mask = Greater(a, zero)
        found = NonZero(mask)
        pairs = Transpose(found)
        some = GatherND(a, pairs)
        y = ReduceSum<keepdims = 0>(some)
    }"""
    model = save_model(tmp_path / "m.onnx", text, {"w": WEIGHT[:, :32]})
    facts = Facts(benday.TrainingSession(model, "y", benday.SGD(0.1)).profile({"x": ONES}, 1))
    assert (facts.fates["mask"], facts.fates["found"]) == ("probed", "host")
    assert (facts.tensors["mask"].fate, facts.tensors["found"].fate) == ("probed", "host")
    forward, *_, backward = facts.nodes["u"].kernels
    phases = [work.phases[0] for work in facts.whole.kernels]
    assert {*phases[: forward + 1]} == {"forward"} and phases[backward] == "backward"


@pytest.mark.parametrize("layout", ["with past", "merged", "halves", "no past"])
def test_a_generators_token_is_one_row(tmp_path, layout):
    generator = benday.TextGenerator(write_folder(tmp_path, layout), threads=1)
    facts = Facts(generator.profile([5, 6, 7], runs=1))
    assert facts.tensors["input_ids"].type == f"int64[1, {4 if layout == 'no past' else 1}]"
    assert facts.tensors["logits"].writers


def test_a_profile_leaves_a_state_as_it_is(tmp_path):
    text = """g (float[1, n, 4] x, float[1, m, 4] past)
    => (float[1, 1, 4] y, float[1, k, 4] present) <int64[1] axes = {1}> {
        present = Concat<axis = 1>(past, x)
        y = ReduceSum(present, axes)
    }"""
    session = benday.InferenceSession(save_model(tmp_path / "m.onnx", text))
    state, feeds = session.new_state(pairs={"past": "present"}), {"x": ONES[None, :1, :4]}
    for count in (1, 2):
        facts = Facts(session.profile(feeds, state=state))
        assert facts.tensors["present"].type == f"float32[1, {count}, 4]"
        assert (facts.tensors["present"].place, facts.tensors["past"].fate) == ("input", "input")
        assert (session.run(["y"], feeds, state=state)[0] == count).all()
