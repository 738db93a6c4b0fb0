"""A PopXL program: explicit gradients, accumulation, and Adam with its state in shards.

Four replicas learn in which third of a spiral a point lies. Each holds the whole weights, but only
a quarter of Adam's moments. With `mpiexec -n 2` or `-n 4` they spread over that many processes.
"""

import numpy as np

import popxl
from popxl import TensorByRef, ops
from popxl.ops import collectives, var_updates

REPLICAS, MICRO_BATCH, ACCUMULATION, STEPS_PER_RUN = 4, 8, 2, 50
HIDDEN, CLASSES = 50, 3
RATE, BETA1, BETA2 = 0.02, 0.9, 0.99


def examples(random, *shape):
    points = random.uniform(-1, 1, (*shape, 2)).astype(np.float32)
    turns = np.arctan2(points[..., 1], points[..., 0]) / (2 * np.pi) + np.hypot(*points.T).T / 2
    return points, (turns % 1 * CLASSES).astype(np.int32)


def first_weights(random):
    shapes = [(2, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
    return [random.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]


def loss_of(points, labels, weights):
    hidden = ops.relu(points @ weights[0] + weights[1])
    return ops.nll_loss(ops.softmax(hidden @ weights[2] + weights[3], axis=1), labels)


def accumulate(weights, totals: list[TensorByRef], streams):
    """Add the gradients of one micro batch to `totals`."""
    points, labels = ops.host_load(streams["points"]), ops.host_load(streams["labels"])
    forward = popxl.gir().create_graph(loss_of, points, labels, weights)
    backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])
    site = ops.call_with_info(forward, points, labels, weights)
    gradients = ops.call(backward.graph, 1 / ACCUMULATION, inputs_dict=backward.inputs_dict(site))
    for total, gradient in zip(totals, gradients):
        total += gradient
    ops.host_store(streams["losses"], site.outputs[0])


def step(weights: list[TensorByRef], state: list[TensorByRef], streams):
    """Reduce and scatter the gradients, update this replica's piece, and gather the pieces."""
    totals = [ops.init(**weight.spec) for weight in weights]
    micro_batch = popxl.gir().create_graph(accumulate, weights, totals, streams)
    ops.repeat(micro_batch, ACCUMULATION, weights, totals)
    for weight, total, (mean, square, count) in zip(weights, totals, state):
        gradient = collectives.replicated_reduce_scatter(total, "mean")
        var_updates.accumulate_moving_average_(mean, gradient, BETA1)
        var_updates.accumulate_moving_average_square_(square, gradient, BETA2)
        update = var_updates.adam_updater(mean, square, time_step=count, beta1=BETA1, beta2=BETA2)
        piece = ops.scaled_add(collectives.replica_sharded_slice(weight), update, b=-RATE)
        var_updates.copy_var_update_(weight, collectives.replicated_all_gather(piece))


def build(values):
    ir = popxl.Ir(replication="popdist")
    ir.replication_factor, ir.num_host_transfers = REPLICAS, STEPS_PER_RUN * ACCUMULATION
    with ir.main_graph, popxl.in_sequence():
        streams = {
            "points": popxl.h2d_stream((MICRO_BATCH, 2), popxl.float32),
            "labels": popxl.h2d_stream((MICRO_BATCH,), popxl.int32),
            "losses": popxl.d2h_stream((), popxl.float32),
        }
        weights, state = [popxl.variable(value) for value in values], []
        for value in values:
            moments = [popxl.replica_sharded_variable(np.zeros_like(value))[1] for _ in range(2)]
            state.append([*moments, popxl.variable(0)])
        ops.repeat(ir.create_graph(step, weights, state, streams), STEPS_PER_RUN, weights, state)
    return ir, streams, weights


def main():
    ir, streams, weights = build(first_weights(np.random.default_rng(0)))
    local = ir.instance_replication_factor
    shape = (ir.num_host_transfers, *([local] if local > 1 else []), MICRO_BATCH)
    # Each process draws examples of its own.
    random = np.random.default_rng()
    with popxl.Session(ir) as session:
        for run in range(1, 11):
            points, labels = examples(random, *shape)
            outputs = session.run({streams["points"]: points, streams["labels"]: labels})
            print(f"step {run * STEPS_PER_RUN}: loss {outputs[streams['losses']].mean():.3f}")
    first, bias, second, offset = session.get_tensors_data(weights).values()
    points, labels = examples(random, 2000)
    guesses = (np.maximum(points @ first + bias, 0) @ second + offset).argmax(1)
    print(f"accuracy {np.mean(guesses == labels):.1%}")


if __name__ == "__main__":
    main()
