"""Run by mpiexec: each process compares its replicas with those of the program in one process."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from popart_runs import GRADIENT, assert_close, constructed, normal, prepared, step, total

import popart

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LOCAL, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
COUNT, OWN = LOCAL * SIZE, slice(RANK * LOCAL, (RANK + 1) * LOCAL)
EVERY = popart.VariableRetrievalMode.AllReplicas
SPREAD = {
    "replicas": LOCAL,
    "enableDistributedReplicatedGraphs": True,
    "globalReplicationFactor": COUNT,
    "globalReplicaOffset": RANK * LOCAL,
}


def scenario(function):
    function()
    MPI.COMM_WORLD.Barrier()
    if RANK == 0:
        print(function.__name__, "passed", flush=True)


def local(array, axis=0):
    part = np.take(array, range(COUNT)[OWN], axis)
    return part.squeeze(axis) if LOCAL == 1 else part


def read(session, name, shape, dtype="f"):
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: (array := np.empty(shape, dtype))}))
    return array


@scenario
def training():
    def model(seed):
        builder = popart.Builder()
        x = builder.addInputTensor("FLOAT", [2, 3], "x")
        weight = builder.addInitializedInputTensor(normal(3, 3, seed=seed), "w")
        (y,) = builder.aiOnnx.dropout([builder.aiOnnx.matmul([x, weight])], 1, 0.25)
        return builder, [y, GRADIENT + weight], total(builder, builder.aiOnnx.tanh([y]))

    adam = popart.Adam({}, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(0.5)])
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    # Rank 0's weights and seed count.
    spread = prepared(*model(RANK), adam, 2, accumulation=2, **mean, **SPREAD)
    alone = prepared(*model(0), adam, 2, accumulation=2, **mean, replicas=COUNT)
    spread.setRandomSeed(5 + RANK)
    alone.setRandomSeed(5)
    assert spread.replicationFactor == LOCAL
    for seed in range(3):
        batch = normal(2, 2, COUNT, 2, 3, seed=seed)
        found, expected = step(spread, {"x": local(batch, 2)}), step(alone, {"x": batch})
        for name, value in expected.items():
            assert_close(found[name], local(value, 2), 1e-4, 1e-5)
    weight = read(spread, "w", (3, 3))
    assert_close(weight, read(alone, "w", (3, 3)), 1e-4, 1e-5)
    assert len(set(MPI.COMM_WORLD.allgather(weight.tobytes()))) == 1
    if RANK == 0:
        spread.modelToHost(FOLDER / "shared.onnx")


@scenario
def groups_of_weights():
    pairs, first = popart.CommGroup(popart.CommGroupType.Orthogonal, COUNT // 2), normal(2, 3)
    builder, values = popart.Builder(), normal(COUNT, 3, seed=1)
    weight = builder.addInitializedInputTensor(first, popart.VariableSettings(pairs, EVERY))
    loss = total(builder, builder.aiOnnx.mul([weight, builder.addInputTensor("FLOAT", [3], "x")]))
    optimizer, path = popart.SGD({"defaultMomentum": (0.5, True)}), FOLDER / "groups.onnx"
    session = prepared(builder, [loss], loss, optimizer, **SPREAD)
    step(session, {"x": local(values)})
    session.modelToHost(path)
    MPI.COMM_WORLD.Barrier()
    step(resumed := prepared(str(path), [loss], loss, optimizer, **SPREAD), {"x": local(values)})
    expected = first - 0.1 * 2.5 * values.reshape(-1, 2, 3).sum(0)
    assert_close(read(resumed, weight, (COUNT, 3)), np.tile(expected, (COUNT // 2, 1)))


@scenario
def collectives_in_a_loop():
    builder, values = popart.Builder(), normal(COUNT, COUNT)
    trips, x = (
        builder.addInputTensor("INT64", [], "trips"),
        builder.addInputTensor("FLOAT", [COUNT], "x"),
    )
    body = builder.createSubgraphBuilder()
    _, going, carried = (body.addUntypedInputTensor() for _ in range(3))
    body.addOutputTensor(going)
    body.addOutputTensor(body.aiOnnx.add([body.aiGraphcore.replicatedallreduce([carried]), x]))
    outputs = builder.aiOnnx.loop([trips, builder.aiOnnx.constant(np.array(True)), x], 1, body)
    shard = builder.aiGraphcore.replicatedreducescatter(outputs, popart.CollectiveOperator.Max)
    session = prepared(builder, [shard], **SPREAD)
    found = step(session, {trips: np.full(LOCAL, 2), x: local(values)})[shard]
    expected = ((COUNT + 1) * values.sum(0) + values).max(0)
    assert_close(found, local(expected[:, None]), 1e-5, 1e-5)
    with pytest.raises(popart.popart_runtime_error, match="replicas differ"):
        step(session, {trips: np.full(LOCAL, RANK), x: local(values)})


@scenario
def a_failure_on_one_rank_reaches_all_and_changes_nothing():
    builder, ones = popart.Builder(), np.ones((LOCAL, 3), "f")
    x, fatal = builder.addInputTensor("FLOAT", [3]), builder.addInputTensor("BOOL", [])
    loss = total(builder, builder.aiOnnx.mul([x, builder.addInitializedInputTensor(ones[0], "w")]))
    builder.aiGraphcore.abort([fatal])
    optimizer = popart.SGD({"defaultLearningRate": (0.5, False)})
    session, good = (
        prepared(builder, [loss], loss, optimizer, **SPREAD),
        {x: ones, fatal: np.zeros(LOCAL, bool)},
    )
    for bad, kind, cause in [
        ({fatal: np.ones(LOCAL, bool)}, popart.poplar_application_runtime_error, "Abort"),
        ({x: ones * np.nan}, popart.popart_runtime_error, "not finite"),
        ({x: np.ones(1, "f")}, popart.popart_runtime_error, "elements"),
    ]:
        with pytest.raises(kind, match=cause):
            step(session, good | (bad if RANK == 1 else {}))
    step(session, good)
    assert_close(read(session, "w", 3), [1 - 0.5 * COUNT] * 3)
    session.updateOptimizerFromHost(popart.SGD({"defaultLearningRate": (1 + RANK, False)}))
    with pytest.raises(popart.popart_runtime_error, match="learningRate"):
        step(session, good)


@scenario
def processes_share_their_cpus():
    builder = popart.Builder()
    session = constructed(builder, [builder.addInputTensor("FLOAT", [3])], **SPREAD)
    assert MPI.COMM_WORLD.allreduce(session._native.threads) <= max(os.cpu_count(), SIZE)


@scenario
def options_must_describe_the_job():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3])
    for wrong, cause in [
        ({"globalReplicaOffset": 0}, "globalReplicaOffset is 0 on rank 1"),
        ({"globalReplicationFactor": 2 * COUNT}, f"there are {SIZE} process"),
        ({"globalReplicationFactor": COUNT + RANK}, "differ in globalReplicationFactor"),
    ]:
        with pytest.raises(popart.popart_exception, match=cause):
            constructed(builder, [x], **SPREAD | wrong)
