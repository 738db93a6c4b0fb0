"""Exported sessions give the bits of Python's, in C programs."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from benchmarks.c_program import NEW_STATE, RUN_STATE, TRUNCATE, CProgram, Refused, link
from benday import ops
from commands import HOSTILE, benday_command, save_model, save_network
from operator_cases import CASES
from sampling import sampled
from text_folders import greedy, write_folder

RANDOM = np.random.default_rng(0)
EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_same(found, expected):
    assert [(x.shape, x.dtype, x.tobytes()) for x in found] == [
        (x.shape, x.dtype, x.tobytes()) for x in expected
    ]


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> {text}')


@pytest.mark.parametrize("case", sampled(CASES, every=25), ids=str)
def test_operators_at_changing_sizes(case, tmp_path):
    session = benday.InferenceSession(case.model())
    feeds = [case.feeds(dict(zip("NHW", sizes))) for sizes in ((2, 7, 9), (3, 12, 8), (2, 9, 33))]
    expected = [session.run(None, each) for each in feeds]
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        for each, results in zip(feeds, expected):
            assert_same(program.run(each), results)


def test_sizes_that_were_never_run_on_any_threads_with_no_allocation(tmp_path):
    save_network(tmp_path / "model.onnx")
    assert benday_command("export", tmp_path / "model.onnx", "--output", tmp_path).status == 0
    session = benday.InferenceSession(tmp_path / "model.onnx")
    for threads in (0, 1, 5):
        with CProgram(tmp_path, threads) as program:
            for turn, rows in enumerate((1, 5000, 3, 5000, 1)):
                feeds = {"x": RANDOM.standard_normal((rows, 8), np.float32)}
                assert_same(program.run(feeds), session.run(None, feeds))
                assert (program.allocations > 0) == (turn < 2)


def test_sizes_past_a_slices_bound_and_a_long_lone_axis(tmp_path):
    last = """g (float[n, t] x) => (float[a, b] y)
        <int64[2] starts = {-100, -1000}, int64[2] ends = {9999999, -3}>
        { y = Slice(x, starts, ends) }"""
    frames = """g (float[t] x) => (float[1, 1, n] y) <int64[2] axes = {0, 1}> {
        signal = Unsqueeze(x, axes)
        window = Constant <value = int64[3] {1, 1, 400}> ()
        ones = ConstantOfShape <value = float[1] {1}> (window)
        y = Conv(signal, ones)
    }"""
    for text, shapes in ((last, [(1, 40), (2, 1500), (150, 32)]), (frames, [(401,), (900,)])):
        session = benday.InferenceSession(parsed(text))
        benday.export(session, tmp_path)
        with CProgram(tmp_path) as program:
            for shape in shapes:
                feeds = {"x": RANDOM.standard_normal(shape, np.float32)}
                assert_same(program.run(feeds), session.run(None, feeds))


def test_a_sliding_cache_that_is_fed_back(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["com.microsoft": 1]>
        g (float[1, t, 8] x, float[1, 1, past, 8] past_key, float[1, 1, past, 8] past_value,
           int32[1] last)
        => (float[1, t, 8] y, float[1, 1, past, 8] present_key, float[1, 1, past, 8] present_value)
        <int32 total = {64}> {
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1, local_window_size = 12, sliding_window_cache = 1>
            (x, x, x, past_key, past_value, last, total)
    }""")
    session = benday.InferenceSession(model)
    benday.export(session, tmp_path)
    x, past = (RANDOM.standard_normal(shape, "f") for shape in ((1, 1, 8), (1, 1, 16, 8)))
    feeds = {"x": x, "past_key": past, "past_value": past, "last": np.int32([30])}
    with CProgram(tmp_path) as program:
        assert_same(program.run(feeds), session.run(None, feeds))


def test_sizes_that_were_run_with_a_state(tmp_path):
    model = parsed("""g (float[1, t, 2] x, float[r, k] bias, float[1, past, 2] past)
        => (float[1, n, 2] y, float[1, n, 2] present) {
        present = Concat <axis = 1> (past, x)
        y = Add(present, bias)
    }""")
    session = benday.InferenceSession(model)
    feeds = {"x": np.ones((1, 3, 2), "f"), "bias": np.float32([[5, 6]])}
    state = session.new_state(9)
    expected = [session.run(None, feeds, state=state)[0] for _ in "ab"]
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        program.call(NEW_STATE, number=9)
        assert_same([program.call(RUN_STATE, feeds)[0] for _ in "ab"], expected)


def test_control_flow_fed_sizes_variables_and_draws(tmp_path):
    model = parsed("""g (float[n] x, int64 trips, int64[2] shape) => (float[n] y, float[a, b] z) {
        y = Loop (trips, "", x) <body = b (int64 i, bool go, float[n] u) => (bool on, float[n] v) {
            on = Identity(go)
            total = ReduceSum <keepdims = 0> (u)
            limit = Constant <value_float = 9.0> ()
            large = Greater(total, limit)
            v = If (large) <
                then_branch = t () => (float[n] p) { p = Sqrt(u) },
                else_branch = e () => (float[n] q) { q = Add(u, u) }>
        }>
        ones = ConstantOfShape <value = float[1] {1}> (shape)
        z = RandomUniformLike(ones)
    }""")
    session = benday.InferenceSession(model, seed=3)
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        for n, trips, shape in ((3, 5, [2, 3]), (1, 0, [1, 1]), (8, 11, [7, 2])):
            feeds = {"x": np.ones(n, "f"), "trips": np.int64(trips), "shape": np.int64(shape)}
            assert_same(program.run(feeds), session.run(None, feeds))

    ir = benday.Ir()
    total = ir.main.variable("total", np.zeros(2, np.float32))
    matrix = ir.main.variable("matrix", np.eye(2, dtype=np.float32))
    ops.assign(total, total + ir.main.input("x", "float32", [2]))
    ir.main.outputs = [total @ matrix]
    session = benday.InferenceSession(ir)
    session.set_variables({"total": [10, 20], "matrix": [[1, 0], [1, 1]]})
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        assert [program.run({"x": [1, 2]})[0].tolist() for _ in "ab"] == [[33, 22], [36, 24]]


def test_without_a_seed_each_session_draws_anew(tmp_path):
    model = parsed("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }")
    benday.export(benday.InferenceSession(model), tmp_path)
    with CProgram(tmp_path) as first, CProgram(tmp_path) as second:
        assert len({x.run({"x": np.ones(9)})[0].tobytes() for x in (first, first, second)}) == 3


def decoder_feeds(session, tokens, start):
    tokens = np.atleast_2d(tokens)
    stop = start + tokens.shape[1]
    values = {
        "input_ids": tokens,
        "attention_mask": np.ones((len(tokens), stop), np.int64),
        "position_ids": np.tile(np.arange(start, stop), (len(tokens), 1)),
    }
    return {x.name: values[x.name] for x in session.get_inputs() if x.name in values}


@pytest.mark.parametrize("layout", ["builder", "with past"])
def test_a_state_appends_truncates_and_starts_again(layout, tmp_path):
    session = benday.InferenceSession(benday.TextFolder(write_folder(tmp_path, layout)).model)
    benday.export(session, tmp_path)
    state = session.new_state(12)
    with CProgram(tmp_path) as program:

        def both(tokens):
            feeds = decoder_feeds(session, tokens, state.length)
            assert_same(program.call(RUN_STATE, feeds), session.run(None, feeds, state=state))

        def truncate(length):
            program.call(TRUNCATE, number=length)
            state.truncate(length)

        program.call(NEW_STATE, number=12)
        for tokens in ([5, 6, 7, 8], [9], [10], [3, 4]):
            both(tokens)
        assert program.allocations == 0
        truncate(5)
        both([7])
        with pytest.raises(Refused, match="capacity"):
            program.call(RUN_STATE, decoder_feeds(session, [3] * 7, 6))
        with pytest.raises(Refused, match="index 99999 is out of the range"):
            program.call(RUN_STATE, decoder_feeds(session, [99999], 6))
        with pytest.raises(Refused, match="give a length from 0 to 6"):
            program.call(TRUNCATE, number=7)
        both([3] * 6)
        truncate(0)
        both([[5, 6], [7, 8], [9, 3]])
        with pytest.raises(Refused, match="batch size"):
            program.call(RUN_STATE, decoder_feeds(session, [3], 2))
        pasts = state.arrays()
        for given in (pasts, {name: x[:, :, :0] for name, x in pasts.items()}):
            length = next(iter(given.values())).shape[2]
            feeds = decoder_feeds(session, [[4], [5], [6]], length) | given
            assert_same(program.run(feeds), session.run(None, feeds))


def test_the_example_generates(tmp_path):
    folder = write_folder(tmp_path, "builder")
    assert benday_command("export", folder, "-o", tmp_path / "c").status == 0
    program = link(tmp_path / "c", EXAMPLES / "generate.c")
    printed = subprocess.check_output([program, tmp_path / "c/model.weights", "9", "5", "6", "7"])
    assert list(map(int, printed.split())) == greedy([5, 6, 7], 9, positions=False)


def test_a_state_that_is_replaced_and_one_of_fixed_size(tmp_path):
    model = parsed("""g (float[b, 1, 2] x, int64[b] at, float[b, 2] sum, float[b, 4, 2] past)
        => (float[b, 4, 2] y, float[b, 2] total, float[b, 4, 2] present) {
        row = Flatten(x)
        total = Add(sum, row)
        present = TensorScatter <axis = 1> (past, x, at)
        axis = Constant <value = int64[1] {1}> ()
        column = Unsqueeze(total, axis)
        y = Add(present, column)
    }""")
    session, pairs = benday.InferenceSession(model), {"sum": "total", "past": "present"}
    benday.export(session, tmp_path, pairs=pairs)
    state = session.new_state(4, pairs)
    with CProgram(tmp_path) as program:
        program.call(NEW_STATE, number=4)
        for at in (0, 1, 2, 0, 1):
            if at == 0:
                state.reset()
                program.call(TRUNCATE, number=0)
            feeds = {"x": RANDOM.standard_normal((3, 1, 2), np.float32), "at": np.full(3, at)}
            assert_same(program.call(RUN_STATE, feeds), session.run(None, feeds, state=state))
        with pytest.raises(Refused, match="each run replaces 'sum'"):
            program.call(TRUNCATE, number=1)


def test_a_name_stays_text(tmp_path):
    name = f"{HOSTILE} */ #error ??/\\\n%n"
    save_model(
        tmp_path / "model.onnx",
        "g (int64[n] x) => (float[n] y) { y = Gather(table, x) }",
        {"table": np.float32([3, 4])},
        rename={"x": name, "y": name + "!"},
    )
    benday.export(benday.InferenceSession(tmp_path / "model.onnx"), tmp_path)
    example = link(tmp_path, tmp_path / "example.c", "-std=c99", "-pedantic")
    assert b"shape" in subprocess.check_output([example], cwd=tmp_path)
    with CProgram(tmp_path) as program:
        assert program.run({name: [1, 0]})[0].tolist() == [4, 3]
        with pytest.raises(Refused) as refusal:
            program.run({name: [[1]]})
        assert name in str(refusal.value)


def test_a_library_needs_only_the_c_library_and_shows_only_its_own_names(tmp_path):
    save_network(tmp_path / "model.onnx")
    benday.export(benday.InferenceSession(tmp_path / "model.onnx"), tmp_path, "net")
    listed = subprocess.check_output(["nm", "-g", tmp_path / "libnet.a"], text=True).splitlines()
    defined = {line.split()[-1] for line in listed if line[:1].isdigit()}
    assert defined == {
        "net.kernels",
        *(f"net_{x}" for x in ["open", "shapes", "run", "error", "close"]),
    }
    assert not {"malloc", "realloc"} & {line.split()[-1] for line in listed if line}
    whole = "-Wl,--whole-archive", "libnet.a", "-Wl,--no-whole-archive,--no-undefined,-z,text"
    command = ["cc", "-shared", "-nodefaultlibs", *whole, "-lc", "-lm", "-lpthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
