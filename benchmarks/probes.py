"""Jobs whose time or peak memory is that of a whole process. `in_new_process` runs one."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import models


def in_new_process(job, *arguments, **environment):
    """Seconds from the start of a process to the job's end, its peak MiB, and the job's result."""
    start = time.monotonic()
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.probes", job.__name__, json.dumps(arguments)],
        cwd=models.REPOSITORY,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    end, peak, result = json.loads(finished.stdout.splitlines()[-1])
    return end - start, peak, result


def peak_mebibytes():
    # getrusage would do, except that a child starts with its parent's peak.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_result(engine, threads, model):
    from benchmarks import engines

    open_session = engines.benday_session if engine == "Benday" else engines.onnxruntime_session
    session = open_session(models.path(model), threads)
    (result,) = session.run(None, models.feeds(model, length=16))
    return result.ravel()[:384].tolist()


def first_step(engine, threads, model):
    from benchmarks import trainers

    return trainers.open_trainer(engine, model, models.feeds(model, batch=8), threads)()


def three_steps(engine, threads, model, shape):
    from benchmarks import trainers

    step = trainers.open_trainer(engine, model, models.feeds(model, **shape), threads)
    return [step() for _ in range(3)]


def adapter_steps(*arguments):
    from benchmarks import adapters

    step = adapters.open_trainer(*arguments)
    return [step() for _ in range(3)]


if __name__ == "__main__":
    outcome = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print(json.dumps([time.monotonic(), peak_mebibytes(), outcome]))
