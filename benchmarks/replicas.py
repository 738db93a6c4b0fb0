"""Two one-thread ranks against two processes that do not talk, beside PyTorch's DDP on gloo."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models, trainers
from benchmarks.rows import Figure, row
from benchmarks.timing import seconds_of


@row("train-two-ranks")
def two_ranks(name, settings):
    models.path("train-bert")
    with tempfile.TemporaryDirectory() as folder:
        rounds = "2" if settings.quick else "5"
        command = ["mpiexec", "-n", "2", sys.executable, "-m", __name__, folder, rounds]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(command, cwd=models.REPOSITORY, env=environment, check=True)
        seconds = json.loads(Path(folder, "seconds.json").read_text())
    for engine, target in [("Benday", 0.85), ("PyTorch", None)]:
        times = {mode: 1e3 * seconds[f"{engine} {mode}"] for mode in ("together", "apart")}
        yield Figure(f"{name}, {engine}", "ms", times, times["apart"] / times["together"], target)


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
        "PyTorch together": trainers.torch_trainer("train-bert", feeds, 1, distribute),
        "PyTorch apart": trainers.torch_trainer("train-bert", feeds, 1),
    }
    for mode in ("together", "apart"):
        trainers.check_losses(
            {
                engine: [world.allreduce(steps[f"{engine} {mode}"]()) for _ in range(3)]
                for engine in ("Benday", "PyTorch")
            }
        )

    samples = {label: [] for label in steps}
    for _ in range(rounds):
        for label, step in steps.items():
            world.barrier()
            samples[label].append(world.allreduce(seconds_of(step)) / world.size)
    if world.rank == 0:
        medians = {label: statistics.median(times) for label, times in samples.items()}
        Path(folder, "seconds.json").write_text(json.dumps(medians))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
