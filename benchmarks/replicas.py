"""Two one-thread ranks against two processes that do not talk, beside PyTorch's DDP on gloo.

Two such ranks also time a sharded optimizer against a whole one.
Under any launcher, `python -m benchmarks.replicas` prints the terms of the manual's cost model.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import models, trainers
from benchmarks.rows import Figure, cost, row
from benchmarks.timing import seconds_of

SHARDED = {"AdamW": None, "Lamb": 1.0}
"""The optimizers whose sharded steps are timed, with their clip_norm."""


@row("train-two-ranks")
def two_ranks(name, settings):
    seconds = seconds_on_two_ranks(run_rank, settings)
    for engine, target in [("Benday", 0.85), ("PyTorch", None)]:
        times = {mode: 1e3 * seconds[f"{engine} {mode}"] for mode in ("together", "apart")}
        yield Figure(f"{name}, {engine}", "ms", times, times["apart"] / times["together"], target)


@row("train-sharded")
def sharded_optimizer(name, settings):
    seconds = seconds_on_two_ranks(run_sharded_rank, settings)
    for kind in SHARDED:
        times = {mode: 1e3 * seconds[f"{kind} {mode}"] for mode in ("sharded", "whole")}
        yield cost(f"{name}, {kind}", "ms", times, at_most=1.1)


def seconds_on_two_ranks(function, settings):
    models.path("train-bert")
    with tempfile.TemporaryDirectory() as folder:
        arguments = [function.__name__, folder, "2" if settings.quick else "9"]
        command = ["mpiexec", "-n", "2", sys.executable, "-m", __name__, *arguments]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(command, cwd=models.REPOSITORY, env=environment, check=True)
        return json.loads(Path(folder, "seconds.json").read_text())


def run_rank(folder, rounds):
    import torch
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.distributed.init_process_group(
        "gloo", Path(folder, "store").as_uri(), rank=world.rank, world_size=world.size
    )
    feeds = models.feeds("train-bert", batch=8, length=64, seed=world.rank)

    def benday_trainer(replicas):
        session = trainers.benday_session("train-bert", 1, replicas=replicas)
        return functools.partial(session.step, feeds)

    distribute = functools.partial(
        torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True
    )
    steps = {
        "Benday together": benday_trainer(world),
        "Benday apart": benday_trainer(None),
        "PyTorch together": functools.partial(
            trainers.torch_trainer("train-bert", 1, distribute), feeds
        ),
        "PyTorch apart": trainers.open_trainer("PyTorch", "train-bert", feeds, 1),
    }
    for mode in ("together", "apart"):
        trainers.check_losses(
            {
                engine: [world.allreduce(steps[f"{engine} {mode}"]()) for _ in range(3)]
                for engine in ("Benday", "PyTorch")
            }
        )

    medians = median_seconds(world, steps, rounds)
    if world.rank == 0:
        Path(folder, "seconds.json").write_text(json.dumps(medians))
    torch.distributed.destroy_process_group()


def run_sharded_rank(folder, rounds):
    from mpi4py import MPI

    import benday

    world, medians = MPI.COMM_WORLD, {}
    feeds = models.feeds("train-bert", batch=8, length=64, seed=world.rank)
    for kind, clip_norm in SHARDED.items():
        sessions = {
            f"{kind} {mode}": benday.TrainingSession(
                models.path("train-bert"),
                benday.CrossEntropy("logits", "labels"),
                getattr(benday, kind)(trainers.RATE),
                clip_norm=clip_norm,
                replicas=world,
                shard_optimizer=mode == "sharded",
                threads=1,
            )
            for mode in ("sharded", "whole")
        }
        steps = {label: functools.partial(x.step, feeds) for label, x in sessions.items()}
        np.testing.assert_allclose(*([step() for _ in range(3)] for step in steps.values()), 1e-5)
        sharded, whole = (session.weights() for session in sessions.values())
        for name, expected in whole.items():
            np.testing.assert_allclose(sharded[name], expected, atol=1e-5, err_msg=name)
        medians |= median_seconds(world, steps, rounds)
    if world.rank == 0:
        Path(folder, "seconds.json").write_text(json.dumps(medians))


def median_seconds(world, calls, rounds):
    samples = {label: [] for label in calls}
    for _ in range(rounds):
        for label, call in calls.items():
            world.barrier()
            samples[label].append(world.allreduce(seconds_of(call)) / world.size)
    return {label: statistics.median(times) for label, times in samples.items()}


def print_costs():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    feeds = models.feeds("train-bert", batch=8, length=64, seed=world.rank)
    alone, shared = (trainers.benday_session("train-bert", 1, replicas=x) for x in (None, world))
    zeros = np.zeros(sum(weight.size for weight in alone.weights().values()), np.float32)
    alone.step(feeds)
    # Ranks on several machines use their first ten updates to decide whether to overlap.
    for _ in range(10):
        shared.step(feeds)

    def add_up():
        for bucket in np.array_split(zeros, zeros.nbytes >> 20):
            world.Allreduce(MPI.IN_PLACE, bucket)

    calls = {
        "step alone": functools.partial(alone.step, feeds),
        f"sum of {zeros.nbytes / 1e6:.0f} MB": add_up,
        f"step on {world.size} ranks": functools.partial(shared.step, feeds),
    }
    medians = median_seconds(world, calls, rounds=7)
    if world.rank == 0:
        print(", ".join(f"{label}: {1e3 * seconds:.0f} ms" for label, seconds in medians.items()))


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    else:
        print_costs()
