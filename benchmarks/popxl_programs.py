"""A PopXL training loop beside `TrainingSession`, and how making a PopXL session grows."""

import itertools

import numpy as np

import benday
import popxl
from benchmarks.rows import cost, row
from benchmarks.scaling import axis
from benchmarks.timing import take_turns
from popxl import TensorByRef, ops
from popxl.ops import var_updates

RATE, BETAS, EPSILON = 1e-3, (0.9, 0.999), 1e-8


def network(x, weights):
    for matrix, bias in zip(weights[:-2:2], weights[1::2]):
        x = ops.relu(x @ matrix + bias)
    return x @ weights[-2] + weights[-1]


def training_ir(first_weights, rows, steps):
    """With the streams of the inputs, the labels and the losses."""
    ir = popxl.Ir()
    ir.num_host_transfers = steps
    with ir.main_graph, popxl.in_sequence():
        inputs = popxl.h2d_stream((rows, len(first_weights[0])), popxl.float32)
        labels, losses = popxl.h2d_stream((rows,), popxl.int32), popxl.d2h_stream((), popxl.float32)
        weights = [popxl.variable(each) for each in first_weights]
        forward = ir.create_graph(network, inputs.spec, weights)
        info = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])

        def step(weights: list[TensorByRef], state: list[TensorByRef]):
            site = ops.call_with_info(forward, ops.host_load(inputs), weights)
            probabilities = ops.softmax(site.outputs[0], 1)
            loss, seed = ops.nll_loss_with_softmax_grad(probabilities, ops.host_load(labels))
            gradients = ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))
            for w, gradient, m, v, t in zip(weights, gradients, *(state[i::3] for i in range(3))):
                var_updates.accumulate_moving_average_(m, gradient, BETAS[0])
                var_updates.accumulate_moving_average_square_(v, gradient, BETAS[1])
                update = var_updates.adam_updater(m, v, None, t, None, *BETAS, EPSILON)
                ops.scaled_add_(w, update, b=-RATE)
            ops.host_store(losses, loss)

        state = [popxl.variable(zeros) for w in first_weights for zeros in (0 * w, 0 * w, 0.0)]
        ops.repeat(ir.create_graph(step, weights, state), steps, weights, state)
    return ir, inputs, labels, losses


def native_session(weights, rows, threads):
    builder = benday.Builder(opset=21)
    op, x = builder.op, builder.input("x", "float32", [rows, len(weights[0])])
    for at in range(0, len(weights), 2):
        matrix, bias = (builder.weight(f"w{n}", weights[n]) for n in (at, at + 1))
        x = op.Add(op.MatMul(op.Relu(x) if at else x, matrix), bias)
    builder.output(x, "logits")
    loss, optimizer = benday.CrossEntropy("logits", "labels"), benday.Adam(RATE, BETAS, EPSILON)
    return benday.TrainingSession(builder.model, loss, optimizer, threads=threads)


@row("popxl-train-large-mlp", (784, 1024, 1024, 10), 128, 20)
@row("popxl-train-small-mlp", (64, 128, 10), 32, 100)
def training(name, settings, widths, rows, steps):
    """Both take the same Adam steps. A PopXL session has a thread for each CPU of its process."""
    random, weights = np.random.default_rng(0), []
    for fan_in, fan_out in itertools.pairwise(widths):
        matrix = random.standard_normal((fan_in, fan_out), np.float32) / fan_in**0.5
        weights += [matrix, np.zeros(fan_out, np.float32)]
    x = random.standard_normal((steps, rows, widths[0]), np.float32)
    y = random.integers(widths[-1], size=(steps, rows))
    native = native_session(weights, rows, settings.threads)
    ir, inputs, labels, losses = training_ir(weights, rows, steps)
    batches = [{"x": a, "labels": b} for a, b in zip(x, y)]
    feeds = {inputs: x, labels: y.astype(np.int32)}
    with popxl.Session(ir) as session:
        calls = {
            "PopXL": lambda: session.run(feeds)[losses],
            "TrainingSession": lambda: [native.step(batch) for batch in batches],
        }
        np.testing.assert_allclose(*(call() for call in calls.values()), rtol=2e-3)
        times = {key: 1e3 * total / steps for key, total in take_turns(calls, settings).items()}
    yield cost(name, "ms", times, at_most=1.1)


@axis("popxl-layers", 30, repeatable=False)
def recording_and_compiling(layers, settings):
    """Only the flow of data orders the updates, which gives the check of writes the most to do."""

    def job():
        ir = popxl.Ir()
        with ir.main_graph:
            x, sink = popxl.constant(np.ones((2, 8), "f4")), popxl.d2h_stream((2, 8), popxl.float32)
            weights = [popxl.variable(w) for w in (np.eye(8), np.zeros(8)) * layers]
            forward = ir.create_graph(network, x, weights)
            site = ops.call_with_info(forward, x, weights)
            info = popxl.transforms.autodiff(forward)
            first, *rest = ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))
            for weight, gradient in zip(weights, rest):
                ops.scaled_add_(weight, gradient, b=-RATE)
            ops.host_store(sink, first)
        with popxl.Session(ir) as session:
            return session.run()[sink]

    return job, lambda gradient: np.testing.assert_array_equal(gradient, 1)
