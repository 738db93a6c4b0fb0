"""Training problems of any size, which read a little of a large tensor at a time.

Each gives a model whose output `loss` is the mean square of `y`, and its feeds.
"""

import functools

import numpy as np
import onnx

BATCH, INPUTS, UNITS = 32, 64, 128
STATE = f"float[batch, {UNITS}]"
SEQUENCE = f"float[length, batch, {INPUTS}] x"
TRIPS = "trips = Shape <end = 1> (x)"
CELL = "a = MatMul(row, W)  b = MatMul(h, U)  c = Add(a, b)  next = Tanh(c)"


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def problem(inputs, nodes, feeds, **weights):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        problem ({inputs}) => (float loss) <int64[2] both = {{0, 1}}, int64 one = {{1}}> {{
            {nodes}
            squares = Mul(y, y)
            loss = ReduceMean <keepdims = 0> (squares)
        }}""")
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(0.1 * floats(*shape), name))
    return model, feeds


def over_time(nodes, length):
    feeds = {"x": floats(length, BATCH, INPUTS), "h0": floats(BATCH, UNITS)}
    return problem(f"{SEQUENCE}, {STATE} h0", nodes, feeds, W=(INPUTS, UNITS), U=(UNITS, UNITS))


def layer(operator, gates, length):
    nodes = f"y = {operator} <hidden_size = {UNITS}> (x, W, R)"
    weights = {"W": (1, gates * UNITS, INPUTS), "R": (1, gates * UNITS, UNITS)}
    return problem(SEQUENCE, nodes, {"x": floats(length, BATCH, INPUTS)}, **weights)


def scan(length):
    nodes = f"""last, y = Scan <num_scan_inputs = 1, body = step
        ({STATE} h, float[batch, {INPUTS}] row) => ({STATE} next, {STATE} out) {{
        {CELL}  out = Identity(next)
    }}> (h0, x)"""
    return over_time(nodes, length)


def written_rows(length):
    """Each trip reads the row of `y` that the last one wrote."""
    nodes = f"""{TRIPS}  start = MatMul(x, W)
    y = Loop(trips, "", start) <body = step (int64 t, bool more, float[length, batch, {UNITS}] old)
        => (bool still, float[length, batch, {UNITS}] new) {{
        still = Identity(more)  before = Sub(t, one)  h = Gather(old, before)  row = Gather(x, t)
        {CELL}
        place = Unsqueeze(t, both)  first = Constant <value_ints = [0]> ()
        rows = Unsqueeze(next, first)  new = ScatterND(old, place, rows)
    }}>"""
    return over_time(nodes, length)


def lookups_in_a_loop(length):
    """The table grows with the length."""
    nodes = f"""{TRIPS}
    y = Loop(trips, "", h0) <body = step (int64 t, bool more, {STATE} h)
        => (bool still, {STATE} next) {{
        still = Identity(more)  ids = Gather(x, t)  row = Gather(table, ids)  {CELL}
    }}>"""
    rows = 600 * length
    ids = np.random.default_rng(0).integers(rows, size=(length, BATCH))
    weights = {"table": (rows, INPUTS), "W": (INPUTS, UNITS), "U": (UNITS, UNITS)}
    feeds = {"x": ids, "h0": floats(BATCH, UNITS)}
    return problem(f"int64[length, batch] x, {STATE} h0", nodes, feeds, **weights)


def split(pieces):
    names = ", ".join(f"p{n}" for n in range(pieces))
    nodes = f"all = MatMul(x, W)  {names} = Split <num_outputs = {pieces}> (all)  s0 = Tanh(p0)"
    for n in range(1, pieces):
        nodes += f"  t{n} = Add(s{n - 1}, p{n})  s{n} = Tanh(t{n})"
    nodes += f"  y = Identity(s{pieces - 1})"
    x = floats(pieces * BATCH, INPUTS)
    return problem(f"float[{len(x)}, {INPUTS}] x", nodes, {"x": x}, W=(INPUTS, UNITS))


def unrolled(length):
    nodes = "all = MatMul(x, W)"
    for n in range(length):
        nodes += f"""  t{n} = Constant <value_int = {n}> ()  a{n} = Gather(all, t{n})
            b{n} = MatMul(h{n}, U)  c{n} = Add(a{n}, b{n})  h{n + 1} = Tanh(c{n})"""
    return over_time(f"{nodes}  y = Identity(h{length})", length)


def table(rows):
    ids = np.random.default_rng(0).integers(rows, size=64)
    return problem("int64[batch] x", "y = Gather(table, x)", {"x": ids}, table=(rows, 32))


PROBLEMS = {
    "lstm-length": (functools.partial(layer, "LSTM", 4), 50),
    "gru-length": (functools.partial(layer, "GRU", 3), 50),
    "rnn-length": (functools.partial(layer, "RNN", 1), 50),
    "scan-length": (scan, 50),
    "written-rows": (written_rows, 50),
    "lookups-in-a-loop": (lookups_in_a_loop, 50),
    "split-gradient": (split, 20),
    "unrolled-length": (unrolled, 30),
    "table-rows": (table, 100_000),
}
"""Each with its usual size."""


def check_gradients(model, feeds, session):
    """The slope of ONNX Runtime's loss along the gradient must be that gradient's length."""
    import onnxruntime

    weights, gradients, losses = session.weights(), session.gradients(feeds), []
    length = np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in gradients.values()))
    # A long recurrence curves sharply, so the step is one that barely changes the loss.
    stride, options = 3e-4 / length, onnxruntime.SessionOptions()
    options.log_severity_level = 3
    for step in (stride, -stride):
        for tensor in (x for x in model.graph.initializer if x.name in gradients):
            moved = weights[tensor.name] + np.float32(step / length) * gradients[tensor.name]
            tensor.raw_data = moved.tobytes()
        losses += onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    np.testing.assert_allclose((losses[0] - losses[1]) / (2 * stride), length, rtol=0.02)
