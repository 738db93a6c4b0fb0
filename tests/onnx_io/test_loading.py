import errno
import os
import pickle
import re
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import benday
from benday.onnx_io.file import copies, writer
from benday.onnx_io.file.model import Model
from onnx_text import parse, run, session_of

WEIGHT = np.arange(8192, dtype=np.float32)


def weighted(weight=WEIGHT):
    model = parse("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def external(folder, location="weights", **entries):
    """A model in `folder`, whose data is `folder/weights` wherever the model says that it is."""
    folder.mkdir(exist_ok=True)
    model = weighted()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    del model.graph.initializer[0].external_data[:]
    for key, value in {"location": location, **entries}.items():
        model.graph.initializer[0].external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_every_kind_of_source_loads_and_is_not_modified(tmp_path):
    model = weighted()
    data = model.SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (model, data, tmp_path / "m.onnx", str(tmp_path / "m.onnx"), external(tmp_path)):
        assert run(benday.InferenceSession(source), i=[77]) == [[77]]
    assert model.SerializeToString() == data


@pytest.mark.parametrize("room", [True, False])
def test_large_weights_wait_outside_memory_and_survive_the_file(tmp_path, monkeypatch, room):
    weight, path = np.arange(1 << 22, dtype=np.float32), tmp_path / "m.onnx"
    onnx.save(weighted(weight), path)
    benday.InferenceSession(weighted())
    if not room:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    tracemalloc.start()
    # The disk cache would have room, once the file is a tenth of a second old.
    session = benday.InferenceSession(path, options=benday.Options(cache=False))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (held < weight.nbytes // 4) == room
    onnx.save(weighted(-weight), path)
    assert run(session, i=[4_000_000]) == [[4_000_000]]


def test_programs_of_one_session_share_a_weight_from_a_constant_node():
    model = parse("g (float[1, 64] x) => (float[1, 128] y) { t = MatMul(x, w) y = Neg(t) }")
    value = numpy_helper.from_array(WEIGHT.reshape(64, 128))
    model.graph.node.append(helper.make_node("Constant", [], ["w"], value=value))
    session = benday.InferenceSession(model)
    first, second = (session.compile(outputs=[name]) for name in "ty")
    assert first._weights[0] is second._weights[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (weighted().SerializeToString()[:5000], "truncated"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\3\4" + bytes(40), "zip archive"),
        (onnx.ModelProto(ir_version=9).SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "truncated", "page", "pointer", "zip", "graphless"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(benday.ModelError, match=rf"bad\.onnx.*{message}"):
        benday.InferenceSession(tmp_path / "bad.onnx")


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("", "folder"), ("absent", "No such file"), ("pipe", "regular file")]:
        with pytest.raises(benday.ModelError, match=message):
            benday.InferenceSession(tmp_path / name)
    with pytest.raises(benday.InputError, match="no model"):
        benday.InferenceSession(3)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(t) [loop] t = Add(x, t)", "cycle: node 'loop'"),
        ("[reader] y = Add(x, ghost)", "'reader'.*undefined tensor 'ghost'"),
        ("t = Neg(x)", "undefined tensor 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' a second time"),
        ("[n] y = Add(x)", "'n'.*input 1, 'B', is missing"),
        ("[n] y = Softmax <axis = 0.5> (x)", "'n'.*'axis' must be of type INT"),
        ("[n] y = Neg <speed = 3> (x)", "'n'.*no attribute 'speed'"),
        ("[n] y = Neg(x, x)", "'n'.*has 2 inputs and needs 1"),
        ("[n] y = Cast(x)", "'n'.*needs the attribute 'to'"),
        ("[n] y, z = Neg(x)", "'n'.*no output 1"),
        ("y = local.Again(x)", "nested more than"),
    ],
)
def test_a_malformed_graph_is_named_with_its_cause(nodes, message):
    text = f"g (float[1] x) => (float[1] y) {{ {nodes} }}"
    with pytest.raises(benday.ModelError, match=message):
        run(session_of(text + "<function> Again (x) => (y) { y = local.Again(x) }"), x=[1])


@pytest.mark.parametrize("name", [b"Softmax", b"axis", b"mid"])
def test_a_name_that_is_no_text_is_refused(name):
    model = parse("g (float[1] x) => (float[1] y) { mid = Softmax <axis = 0> (x) y = Neg(mid) }")
    with pytest.raises(benday.ModelError, match="not UTF-8"):
        benday.InferenceSession(model.SerializeToString().replace(name, b"\xff" + name[1:]))


def test_nodes_out_of_order_and_versions_from_the_future_load():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(t) t = Abs(x) }", opset=99)
    model.ir_version = 99
    assert run(benday.InferenceSession(model), x=[-2]) == [[-2]]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([8193], "has 32768 bytes"),
        ([2**40], "has 32768 bytes"),
        ([2**40] * 2, "impossible"),
        ([-1], "impossible"),
    ],
)
def test_an_initializer_must_fill_its_shape(dims, message):
    model = weighted()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(benday.ModelError, match=f"'w'.*{message}"):
        benday.InferenceSession(model)


@pytest.mark.parametrize("shape", [f"{2**40}, {2**40}", str(2**62), ", ".join("1" * 33)])
def test_absurd_declared_sizes_are_refused_before_anything_is_allocated(shape):
    with pytest.raises(benday.Error, match=r"memory|large|rank"):
        session_of(f"g (float[{shape}] x) => (float y) {{ y = Neg(x) }}").compile()


def nested(depth):
    graph = helper.make_graph([], "g", [], [helper.make_empty_tensor_value_info("x")])
    leaf = onnx.GraphProto.FromString(graph.SerializeToString())
    for level in range(depth):
        node = helper.make_node("If", ["c"], [f"y{level}"], then_branch=graph, else_branch=leaf)
        graph = helper.make_graph(
            [node], "g", [], [helper.make_empty_tensor_value_info(f"y{level}")]
        )
    graph.input.extend(parse("g (bool c, float[1] x) => () {}").graph.input)
    return helper.make_model(graph)


def test_nesting_works_up_to_its_limit_and_is_refused_beyond():
    assert run(benday.InferenceSession(nested(24)), c=True, x=[3]) == [[3]]
    with pytest.raises(benday.ModelError, match="nested more than 24"):
        benday.InferenceSession(nested(25))


def test_nesting_beyond_what_protobuf_reads_is_refused_as_nesting():
    def field(number, data):
        # A length may be padded: four groups of seven bits.
        length = [len(data) >> 7 * n & 0x7F | 0x80 * (n < 3) for n in range(4)]
        return bytes([number << 3 | 2, *length]) + data

    graph = b""
    for _ in range(3000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(benday.ModelError, match="nested"):
        benday.InferenceSession(b"\x08\x0a" + field(7, graph))


def test_functions_that_multiply_are_refused_before_they_are_expanded():
    functions = "".join(
        f"<function> F{n} (x) => (y) {{ a = local.F{n + 1}(x) b = local.F{n + 1}(a) "
        f"c = local.F{n + 1}(b) y = local.F{n + 1}(c) }}"
        for n in range(20)
    )
    text = "g (float[1] x) => (float[1] y) { y = local.F0(x) }" + functions
    with pytest.raises(benday.ModelError, match="nodes once its functions are expanded"):
        session_of(text + "<function> F20 (x) => (y) { y = Neg(x) }")


def test_all_unsupported_operators_are_listed_at_once():
    with pytest.raises(benday.UnsupportedError, match=r"(?s)'one', 'inner'.*onnx\.ml") as caught:
        session_of("""
        g (float[1] x) => (float[1] y) {
          [one] a = local.Odd(x)  b = local.Wrap(a)  [two] y = ai.onnx.ml.Stretcher(b)
        }
        <function> Wrap (x) => (y) { [inner] y = local.Odd(x) }""")
    assert sorted(node for node, _, _ in caught.value.nodes) == ["inner", "one", "two"]


def test_strings_are_refused_by_name_in_a_single_graph():
    with pytest.raises(benday.UnsupportedError, match=r"'text'.*strings"):
        benday.load(parse("g (string[1] text) => (string[1] y) { y = Identity(text) }"))


@pytest.mark.parametrize("name", ["a\"b'c", "line\nbreak", "%1", "100%s", "名前 🙂", "{x}\\"])
def test_any_name_works(name):
    model = parse("g (float[N] x) => (float[N] y) { t = Neg(x) u = Abs(t) y = Add(t, u) }")
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.output[0].name = graph.node[2].output[0] = name * 2
    for source in (model, benday.load(model)):
        (y,) = benday.InferenceSession(source).run([name * 2], {name: [-1, 2]})
        assert y.tolist() == [2, 0]


@pytest.mark.parametrize("name", ["a\"b'c", "line\nbreak", "100%s", "名前 🙂", "{x}\\"])
def test_any_name_works_for_graphs_variables_errors_and_cached_programs(name):
    model = weighted()
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.initializer[0].name = name
    ir = benday.load(model, training=True)
    body = ir.create_graph(name)
    body.outputs = [ir.main["y"]]
    ir.main.outputs = benday.ops.call(body)
    assert str(ir).replace("\n", "").isprintable() and "line\nbreak" not in str(ir)
    for source in (model, model, ir):
        session = pickle.loads(pickle.dumps(benday.InferenceSession(source)))
        assert run(session, i=[7]) == [[7]]
        with pytest.raises(benday.InputError, match=re.escape(f"node {name!r}: index 9000")):
            run(session, i=[9000])
    session.set_variables({name: -WEIGHT})
    assert run(session, i=[7]) == [[-7]]


def test_load_keeps_every_name_and_can_make_variables():
    model = parse("""
    g (float[N] x) => (float[M] y, float[M] z) <float[1] w = {2}, float[1] scales = {2}> {
      t = Mul(x, w)  same = Cast <to = 1> (t)  y = Resize(same, , scales)  z = Cast <to = 1> (y)
      dead = Neg(x)
    }""")
    ir = benday.load(model, shapes={"x": [2]}, training=True)
    assert all(name in ir.main for name in ("t", "same", "dead", "w"))
    assert [tensor.name for tensor in ir.main.outputs] == ["y", "z"]
    session = benday.InferenceSession(ir)
    session.set_variables({"w": [10]})
    assert run(session, x=[1, 2]) == [[10, 10, 20, 20]] * 2
    assert "dead" not in benday.load(model, outputs=["t"]).main


def test_the_links_of_a_hub_s_cache_are_followed(tmp_path):
    blobs, links = external(tmp_path / "blobs").parent, tmp_path / "snapshot"
    links.mkdir()
    for name, blob in [("model.onnx", "1a"), ("weights", "2b")]:
        (links / name).symlink_to((blobs / name).rename(blobs / blob))
    assert run(benday.InferenceSession(links / "model.onnx"), i=[5]) == [[5]]
    before = (blobs / "1a").read_bytes()
    writer.save(links / "model.onnx", links / "model.onnx", {"w": -WEIGHT})
    assert (blobs / "1a").read_bytes() == before
    assert run(benday.InferenceSession(links / "model.onnx"), i=[5]) == [[-5]]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_elsewhere_is_refused(tmp_path, way):
    (tmp_path / "other").write_bytes(WEIGHT.tobytes())
    location = {"relative": "../other", "absolute": tmp_path / "other", "link": "link"}[way]
    path = external(tmp_path / "model", location)
    (path.parent / "link").symlink_to(tmp_path / "other")
    with pytest.raises(benday.ModelError, match=r"'w'.*outside the model's folder"):
        benday.InferenceSession(path)
    with pytest.raises(benday.ModelError, match=r"'w'.*outside the model's folder"):
        benday.save(path, path, {"w": -WEIGHT})
    assert (tmp_path / "other").read_bytes() == WEIGHT.tobytes()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, "No such file"),
        ({"location": "."}, "not a regular file"),
        ({"offset": 8, "length": WEIGHT.nbytes}, "truncated"),
        ({"offset": -4}, "truncated"),
        ({"offset": "x"}, "invalid literal"),
        ({"length": 16}, "has 16 bytes"),
    ],
)
def test_bad_external_data_is_named(tmp_path, entries, message):
    with pytest.raises(benday.ModelError, match=f"'w'.*{message}"):
        benday.InferenceSession(external(tmp_path, **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(benday.ModelError, match="not given as a path"):
        benday.InferenceSession(external(tmp_path).read_bytes())


@pytest.mark.parametrize("type", ["int4", "bfloat16", "bool", "float8_e4m3fn", "int64"])
def test_large_tensors_of_any_type_come_back(type, monkeypatch):
    monkeypatch.setattr(copies, "LARGEST_IN_MEMORY", 100)
    array = (np.arange(40_001) % 5).astype(type)
    model = Model(weighted(array))
    assert model.read(model.graph.initializers["w"]).tobytes() == array.tobytes()
    assert model.to_proto() == weighted(array)


@pytest.mark.parametrize("files", [1, 2])
def test_saving_replaces_a_model_or_leaves_it_whole(tmp_path, monkeypatch, files):
    if files == 2:
        monkeypatch.setattr(writer, "LARGEST_SINGLE_FILE", 1000)
    path, sync, synced = tmp_path / "m.onnx", os.fsync, []
    writer.save(weighted(), path)
    writer.save(path, path, {"w": 2 * WEIGHT})

    def fill_the_disk(descriptor):
        synced.append(sync(descriptor))
        if len(synced) == files:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(benday.Error, match=r"m\.onnx.*No space"):
        writer.save(path, path, {"w": 3 * WEIGHT})
    assert len(list(tmp_path.iterdir())) == files
    assert (numpy_helper.to_array(onnx.load(path).graph.initializer[0]) == 2 * WEIGHT).all()


@pytest.mark.parametrize(
    ("indices", "cause"), [([-1], "negative"), ([0, 1], "shape"), ([[1]], "shape"), ([6], "bounds")]
)
def test_a_sparse_tensor_needs_one_place_for_each_value(indices, cause):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    parts = map(numpy_helper.from_array, (np.float32([5]), np.int64(indices)), ("w", ""))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    with pytest.raises(benday.ModelError, match=f"sparse tensor 'w' is malformed.*{cause}"):
        benday.InferenceSession(model).run(None, {"x": np.ones((2, 3), np.float32)})
