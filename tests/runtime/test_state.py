"""Runs with a state, against ONNX Runtime's runs that feed the past back."""

import concurrent.futures
import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import from_array

import benday

RANDOM = np.random.default_rng(0)
CACHES = "float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value"
PRESENTS = "float[batch, 2, total, 16] present_key, float[batch, 2, total, 16] present_value"
TOKENS = "float[batch, length, 64] q, float[batch, length, 32] k, float[batch, length, 32] v"


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def model_of(text, **weights):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>' + text
    )
    model.graph.initializer.extend(from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def grouped(attributes="", inputs="", operands=""):
    angles = RANDOM.uniform(0, 6, (400, 8)).astype(np.float32)
    return model_of(
        f"""g ({TOKENS}, int64[batch, total] mask, {CACHES} {inputs})
        => (float[batch, length, 64] y, {PRESENTS}) {{
        counts = ReduceSum <keepdims = 0> (mask, one)  last = Sub(counts, one)
        ends = Cast <to = 6> (last)  width = Shape <start = 1> (mask)  total = Cast <to = 6> (width)
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {attributes}>
            (q, k, v, past_key, past_value, ends, total, cos, sin {operands})
        }}""",
        one=[1],
        cos=np.cos(angles),
        sin=np.sin(angles),
        sink=floats(4),
    )


def standard(attributes=""):
    return model_of(f"""g ({TOKENS}, {CACHES}) => (float[batch, length, 64] y, {PRESENTS}) {{
        y, present_key, present_value = Attention
            <q_num_heads = 4, kv_num_heads = 2, is_causal = 1 {attributes}>
            (q, k, v, "", past_key, past_value)
    }}""")


def spelled_out(masking="masked = Add(scaled, bias)", ending="y = Identity(merged)"):
    """As PyTorch's exporter writes a Llama's attention."""
    heads = "\n".join(
        f"""{x}4 = Reshape({x}, heads)  {x}t = Transpose <perm = [0, 2, 1, 3]> ({x}4)"""
        for x in "qkv"
    )
    repeated = "\n".join(
        f"""present_{x} = Concat <axis = -2> (past_{x}, {x[0]}t)  {x}5 = Unsqueeze(present_{x}, two)
        {x}e = Expand({x}5, twice)  {x}s = Reshape({x}e, all)"""
        for x in ("key", "value")
    )
    return model_of(
        f"""g ({TOKENS}, bool[batch, 1, length, total] seen, {CACHES})
        => (float[batch, length, 64] y, {PRESENTS}) {{
        {heads} {repeated}
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)  scores = MatMul(qt, turned)
        scaled = Mul(scores, scale)  bias = Where(seen, zero, lowest)  {masking}
        weights = Softmax(masked)  sums = MatMul(weights, values)
        back = Transpose <perm = [0, 2, 1, 3]> (sums)  merged = Reshape(back, flat)  {ending}
        }}""",
        heads=[0, 0, -1, 16],
        two=[2],
        twice=[1, 1, 2, 1, 1],
        all=[0, 4, -1, 16],
        flat=[0, 0, 64],
        scale=np.float32(0.25),
        zero=np.float32(0),
        lowest=np.finfo(np.float32).min,
    )


def feeds_for(session, past, length, batch=1):
    seen = np.tri(length, past + length, past, bool)[None, None].repeat(batch, 0)
    # A query that sees nothing averages everything.
    seen[:, :, 2:3] = False
    feeds = {name: floats(batch, length, size) for name, size in (("q", 64), ("k", 32), ("v", 32))}
    feeds |= {"mask": np.ones((batch, past + length), np.int64), "seen": seen}
    return {x.name: feeds[x.name] for x in session.get_inputs() if x.name in feeds}


class FedBack:
    def __init__(self, session, batch=1, rows=0):
        self.session = session
        self.past = {
            x: np.zeros((batch, 2, rows, 16), np.float32) for x in ("past_key", "past_value")
        }

    def run(self, feeds):
        y, *presents = self.session.run(None, feeds | self.past)
        self.past = dict(zip(self.past, presents))
        return y


def peer(model, **given):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return FedBack(onnxruntime.InferenceSession(model.SerializeToString(), options), **given)


def opened(model):
    return benday.InferenceSession(model, options=benday.Options(poison=True))


def is_in_place(session):
    kernels = session.program.kernels
    return any("PartialAttention" in x.ops for x in kernels) and not any(
        x.reason and "overwrite" in x.reason for x in kernels
    )


@pytest.mark.parametrize(
    "model",
    [
        grouped(),
        grouped(", local_window_size = 5, softcap = 2.0, rotary_interleaved = 1"),
        grouped(operands=', "", "", sink'),
        standard(),
        standard(", softcap = 2.0, scale = 0.5"),
        spelled_out(),
        spelled_out("padded = Add(scaled, bias)  masked = Where(seen, padded, lowest)"),
        spelled_out("t = Tanh(scaled)  capped = Div(t, scale)  masked = Add(bias, capped)"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_cache_is_appended_to_in_place(model, dtype):
    session, other, tolerance = opened(model), peer(model), 5e-3 if dtype else 2e-5
    state = session.new_state(capacity=400, dtype=dtype)
    for length in (70, 1, 3, 250, 1):
        feeds = feeds_for(session, state.length, length)
        (y,) = session.run(None, feeds, state=state)
        np.testing.assert_allclose(y, other.run(feeds), 0, tolerance)
    assert state.length == 325 and is_in_place(session) and session.compilations <= 2
    for name, array in state.arrays().items():
        np.testing.assert_allclose(array, other.past[name], 0, tolerance, strict=True)


def test_rows_of_a_batch_have_lengths_of_their_own():
    model = grouped()
    session, other = opened(model), peer(model, batch=2)
    state, counts = session.new_state(), np.array([[3], [9]])
    for length in (9, 1, 1):
        feeds = feeds_for(session, state.length, length, 2)
        feeds["mask"] = (np.arange(state.length + length) < counts).astype(np.int64)
        (y,), expected = session.run(None, feeds, state=state), other.run(feeds)
        np.testing.assert_allclose(y[:, :3], expected[:, :3], 0, 2e-5)
        counts += 1


def test_rows_of_a_batch_bring_different_numbers_of_tokens():
    model = grouped(inputs=", int32[batch] new", operands=', "", "", "", "", "", "", "", new')
    session, other, ours = (
        opened(model),
        peer(model, batch=2, rows=16),
        FedBack(opened(model), batch=2),
    )
    state, counts = session.new_state(), np.zeros((2, 1), int)
    for new in np.array([[2, 6], [4, 1], [1, 3]], np.int32):
        counts += new[:, None]
        feeds = feeds_for(session, 0, new.max(), 2) | {"new": new}
        feeds["mask"] = (np.arange(counts.max()) < counts).astype(np.int64)
        real, expected = np.arange(new.max()) < new[:, None], other.run(feeds)
        for y in session.run(None, feeds, state=state)[0], ours.run(feeds):
            np.testing.assert_allclose(y[real], expected[real], 0, 2e-5)


def test_a_sliding_cache_drops_what_onnx_runtime_drops():
    model = grouped(", local_window_size = 4, sliding_window_cache = 1")
    session, other, ours = opened(model), peer(model, rows=7), FedBack(opened(model), rows=7)
    state = session.new_state()
    for length in (3, 1, 1, 1, 1, 1, 12, 1, 2, 1, 1, 1):
        feeds = feeds_for(session, state.length, length)
        expected = other.run(feeds)
        for y in session.run(None, feeds, state=state)[0], ours.run(feeds):
            np.testing.assert_allclose(y, expected, 0, 2e-5)
        kept = state.length - 4 * -(-max(state.length - 7, 0) // 4)
        for name, array in ours.past.items():
            np.testing.assert_allclose(array[:, :, :kept], other.past[name][:, :, :kept], 0, 2e-5)


CUT = "places = NonZero(merged)  n = Size(places)  m = Cast <to = 1> (n)  y = Div(merged, m)"
EACH_FORM = pytest.mark.parametrize(
    "model",
    [grouped(), spelled_out(), spelled_out(ending=CUT)],
    ids=["operator", "Concat", "fed back"],
)


def stepped(session, state, feeds):
    return session.run(["y"], feeds, state=state)[0]


@EACH_FORM
def test_truncate_copy_and_reset(model):
    session = opened(model)
    state, prompt, token = session.new_state(), feeds_for(session, 0, 6), feeds_for(session, 6, 1)
    first = stepped(session, state, prompt)
    twin, expected = state.copy(), stepped(session, state, token)
    state.truncate(6)
    stepped(
        session,
        state,
        {name: x * np.nan if name in "kv" else x for name, x in feeds_for(session, 6, 4).items()},
    )
    state.truncate(6)
    for each in state, twin:
        np.testing.assert_array_equal(stepped(session, each, token), expected)
    state.reset()
    assert (state.length, state.arrays(), twin.length) == (0, {}, 7)
    np.testing.assert_array_equal(stepped(session, state, prompt), first)
    with pytest.raises(benday.InputError, match="from 0 to 6"):
        state.truncate(7)


@EACH_FORM
def test_a_failed_run_changes_nothing(model):
    session = opened(model)
    state = session.new_state(capacity=8, dtype="float16")
    stepped(session, state, feeds_for(session, 0, 6))
    before, token = state.arrays(), feeds_for(session, 6, 1)
    for feeds, words in [
        (feeds_for(session, 6, 3), "capacity"),
        (token | {"v": token["v"] * 1e6}, "float16"),
        (feeds_for(session, 3, 1), "overwrite|broadcast"),
        (feeds_for(session, 6, 1, batch=2), "shape|Concat"),
        (token | before, "the state feeds 'past_key'"),
        ({"q": token["q"]}, "is not fed"),
    ]:
        with pytest.raises(benday.InputError, match=words):
            stepped(session, state, feeds)
        np.testing.assert_equal((state.length, state.arrays()), (6, before))
    stepped(session, state, feeds_for(session, 6, 2))
    assert state.length == 8


def test_states_run_side_by_side_with_the_same_bits_on_any_threads():
    model = grouped()
    session, alone = (benday.InferenceSession(model, threads=n) for n in (2, 1))
    steps = [feeds_for(session, 0, 300), *(feeds_for(session, n, 1) for n in range(300, 320))]

    def generate(session):
        state = session.new_state()
        return [stepped(session, state, feeds) for feeds in steps]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(generate, [session] * 3)), [generate(alone)] * 3)


def test_an_empty_state_takes_its_first_values_from_the_feeds():
    model = standard()
    session, other = opened(model), peer(model)
    other.run(feeds_for(session, 0, 5))
    state, feeds = session.new_state(), feeds_for(session, 5, 2)
    y, present = session.run(["y", "present_key"], feeds | other.past, state=state)
    np.testing.assert_allclose(y, other.run(feeds), 0, 2e-5)
    np.testing.assert_array_equal(present, other.past["past_key"])


def test_tensor_scatter_fills_a_cache_of_fixed_size():
    session = opened(
        model_of(
            """g (float[batch, 2, n, 4] rows, int64[batch] at, int64[1] i,
        float[batch, 2, 9, 4] past) => (y, float[batch, 2, 9, 4] present) {
        present = TensorScatter(past, rows, at)  total = ReduceSum <keepdims = 0> (present)
        flat = Flatten <axis = 0> (total)  y = Gather(flat, i)
    }"""
        )
    )
    state, rows = session.new_state(), floats(1, 2, 7, 4)

    def write(start, stop, i=0):
        return session.run(
            None, {"rows": rows[:, :, start:stop], "at": [start], "i": [i]}, state=state
        )[0]

    write(0, 4)
    with pytest.raises(benday.InputError, match="out of the range"):
        write(4, 7, i=5)
    np.testing.assert_allclose(write(4, 5), [[rows[:, :, :5].sum()]], 1e-5)
    assert state.length == 5 and not any(
        x.reason and "overwrite" in x.reason for x in session.program.kernels
    )
    state.truncate(2)
    np.testing.assert_array_equal(
        state.arrays()["past"], np.pad(rows[:, :, :2], [(0, 0), (0, 0), (0, 7), (0, 0)])
    )


RECURRENT = """g (float[length, batch, 3] x, float[1, batch, 5] h0)
    => (y, float[1, unknown, 5] hn) {
    y, hn = GRU <hidden_size = 5> (x, w, r, "", "", h0)
}"""


def test_a_recurrent_state_is_replaced():
    session, x = (
        opened(model_of(RECURRENT, w=floats(1, 15, 3), r=floats(1, 15, 5))),
        floats(6, 2, 3),
    )
    state = session.new_state()
    parts = [session.run(None, {"x": part}, state=state)[0] for part in np.split(x, 3)]
    y, last = session.run(None, {"x": x, "h0": np.zeros((1, 2, 5), np.float32)})
    np.testing.assert_allclose(np.concatenate(parts), y, 0, 1e-6)
    np.testing.assert_allclose(state.arrays()["h0"], last, 0, 1e-6)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1.5}, "capacity"),
        ({"dtype": "int8"}, "float16"),
        ({"pairs": {}}, "pairs="),
        ({"pairs": {"past_key": "presnt_key"}}, "no output named"),
        ({"pairs": {"pst": "present_key"}}, "no input named"),
        ({"pairs": {"mask": "present_key"}}, "one type"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(benday.InputError, match=words):
        opened(grouped()).new_state(**arguments)


def test_a_state_belongs_to_its_session():
    first, second = opened(standard()), opened(standard())
    with pytest.raises(benday.InputError, match="not this session's"):
        stepped(second, first.new_state(), feeds_for(first, 0, 1))


@pytest.mark.parametrize("model", [grouped(), spelled_out()], ids=["operator", "Concat"])
def test_most_tokens_need_no_new_binding(model, monkeypatch):
    session, other, bound, bind = opened(model), peer(model), [], benday.Program.bind
    state = session.new_state()
    monkeypatch.setattr(benday.Program, "bind", lambda *given: bound.append(1) or bind(*given))
    for length in (240, *[1] * 40, 2, 2, 1):
        feeds = feeds_for(session, state.length, length)
        np.testing.assert_allclose(stepped(session, state, feeds), other.run(feeds), 0, 2e-5)
    assert len(bound) < 14


WINDOWED = """g (float[n] x, float[past_length] past_a, float[past_length_b] past_b)
    => (float y, float[total] present_a, float[kept] present_b)
    <int64[1] two = {-2}, int64[1] end = {99}> {
    present_a = Concat <axis = 0> (past_a, x)  all = Concat <axis = 0> (past_b, x)
    present_b = %s
    y = ReduceMean <keepdims = 0> (present_b)
}"""


def test_tensors_of_unequal_lengths_keep_them():
    session = opened(model_of(WINDOWED % "Identity(all)"))
    state, feeds = (
        session.new_state(),
        {"x": [1], "past_a": [7] * 5, "past_b": np.ones(0, np.float32)},
    )
    assert session.run(None, feeds, state=state) == [1]
    assert [len(x) for x in state.arrays().values()] == [6, 1]


def test_a_window_survives_other_fetches_and_cannot_be_truncated():
    session = opened(model_of(WINDOWED % "Slice(all, two, end)"))
    state = session.new_state()
    for number in range(5):
        session.run(None, {"x": [number]}, state=state)
    assert session.run(["y", "all"], {"x": [5]}, state=state)[0] == 4.5
    with pytest.raises(benday.InputError, match="replaces 'past_b'"):
        state.truncate(4)
    assert (state.length, state.arrays()["past_b"].tolist()) == (6, [4, 5])


def test_sizes_that_merely_have_different_names_do_not_grow():
    session = opened(
        model_of(
            "g (float[unk_1, 4] x, float[unk_2, 4] h0) => (y, float[unk_3, 4] hn) {"
            " hn = Add(h0, x) y = Neg(hn) }"
        )
    )
    state, x = session.new_state(), floats(3, 4)
    with pytest.raises(benday.InputError, match="feed its first value"):
        session.run(None, {"x": x}, state=state)
    session.run(None, {"x": x, "h0": x * 0}, state=state)
    np.testing.assert_equal((session.run(None, {"x": x}, state=state), state.length), ([-2 * x], 0))


def test_truncated_rows_cannot_come_back_and_copies_share_nothing():
    session = opened(grouped())
    state, token = session.new_state(), feeds_for(session, 3, 1)
    stepped(session, state, feeds_for(session, 0, 6))
    state.truncate(3)
    with pytest.raises(benday.InputError, match="skip rows"):
        stepped(session, state, feeds_for(session, 6, 1))
    twins = copy.copy(state), copy.deepcopy(state)
    stepped(session, state, token)
    before = state.arrays()
    for twin in twins:
        stepped(session, twin, feeds_for(session, 3, 1))
    np.testing.assert_equal(state.arrays(), before)


@pytest.mark.parametrize(("batch", "length"), [(0, 2), (1, 0)])
def test_a_run_may_have_no_queries(batch, length):
    session = opened(standard())
    assert stepped(session, session.new_state(), feeds_for(session, 0, length, batch)).shape == (
        batch,
        length,
        64,
    )
