"""What the launcher of a parallel job says about it, in the environment."""

from __future__ import annotations

import os
from typing import NamedTuple

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")


class Job(NamedTuple):
    tasks: int
    """There are at least so many."""
    variable: str
    """The one that says so."""


def parallel_job() -> Job | None:
    """None outside a job, and in one that is known to have a single task."""
    # Inside a Slurm allocation, mpiexec may use srun for its own helpers, so its word comes first.
    for name in _SIZES:
        if tasks := _number(name):
            return Job(tasks, name) if tasks > 1 else None
    if "PMI_ID" not in os.environ and (job := _slurm_step()):
        return job if job.tasks > 1 else None
    bounds = [Job(_number(name) + 1, name) for name in _RANKS if name in os.environ]
    return max([*bounds, Job(_number("MPI_LOCALNRANKS"), "MPI_LOCALNRANKS")]) if bounds else None


def _slurm_step() -> Job | None:
    # A batch script has SLURM_NTASKS and SLURM_PROCID=0 too, though it is a single process.
    in_step = _number("SLURM_PROCID") or 0 <= _number("SLURM_STEP_ID", -1) < 2**31
    for name in "SLURM_STEP_NUM_TASKS", *["SLURM_NTASKS"] * bool(in_step):
        if tasks := _number(name):
            return Job(tasks, name)
    return None


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
