"""The driver and the thread pool, on plans and kernels written by hand."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import benday
from benday.cpu import jit
from benday.cpu.codegen.builder import Routine
from benday.cpu.codegen.values import POINTER
from benday.cpu.driver.assemble import assemble
from benday.cpu.driver.driver import DRIVE_ARRAYS
from benday.cpu.kernel import PARAMETERS, NativeKernel
from benday.cpu.target import CpuTarget
from benday.ir.types import INT64
from benday.memory.placement import KernelSummary, Placement
from benday.memory.plan import Buffer, Launch, Plan
from benday.ops.groups import Form, Group
from benday.runtime.program import Program
from benday.runtime.session_memory import SessionMemory


def add_one(code, arguments, first, last, scratch, failure):
    """target[i] = source[i] + 1, by way of the thread's scratch."""
    source, target = (code.load(arguments, POINTER, position) for position in range(2))
    with code.loop(last, first) as unit:
        code.store(scratch, code.load(source, INT64, unit) + 1)
        code.call("llvm.sideeffect")
        code.store(target, code.load(scratch, INT64), unit)


ADD_ONE = Routine("test_add_one", PARAMETERS, add_one)


def counting_program(threads, steps, work=100_000, store=None):
    """Adds 1 `steps` times, in place after the first, so that a unit run twice or never shows."""
    ir = benday.Ir()
    x = ir.main.input("x", "int64", ["n"])
    ir.main.outputs = [y := x + 1]
    buffers = {x: Buffer("input", x.size * 8, [x], 0), y: Buffer("output", y.size * 8, [y], 0)}
    launches = [Launch(Group(Form.ALONE, [y.producer])) for _ in range(steps)]
    sources = iter([x] + [y] * steps)

    def generate(group):
        summary = KernelSummary("test", 0, 0, [])
        return NativeKernel(ADD_ONE, [(next(sources), 0), (y, 0)], [], x.size, work, 8, summary)

    placement = Placement(ir, Plan(ir, launches, buffers, {}, steps), False)
    code, kernels = assemble(placement, generate)
    executable = placement.executable([kernel.summary for kernel in kernels])
    objects, driver = (
        jit.compile_routines(each, jit.host_target()) for each in ([ADD_ONE], [DRIVE_ARRAYS])
    )
    executable = executable._replace(code=code._replace(objects=objects, driver=driver))
    return Program(executable, store or SessionMemory(threads), [], lambda: None)


def counts_right(program, size, steps):
    arrays = (np.arange(size),)
    (result,) = program.run(program.bind(arrays), arrays)
    return np.array_equal(result, np.arange(size) + steps)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("work", [10, 10_000, 10**6, 10**10])
def test_every_unit_runs_once(threads, work):
    program = counting_program(threads, 40, work)
    assert all(counts_right(program, size, 40) for size in (1, 2, 3, 7, 64, 65, 1000, 20_001))


def test_callers_with_different_numbers_of_threads_share_the_pool():
    programs = [counting_program(threads, 30) for threads in (2, 5, 1, 2)]
    with ThreadPoolExecutor(4) as callers:
        runs = [(programs[n % 4], 500 + n, 30) for n in range(120)]
        assert all(callers.map(lambda run: counts_right(*run), runs))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_run_starts_workers_of_its_own():
    program, stop = counting_program(2, 50), threading.Event()

    def keep_running():
        while not stop.is_set():
            counts_right(program, 5000, 50)

    (runner := threading.Thread(target=keep_running)).start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not (counts_right(program, 5000, 50) and threading.active_count() == 2))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        runner.join()


def test_the_interpreter_exits_while_workers_spin():
    script = "from test_driver import *; assert counts_right(counting_program(4, 9), 9999, 9)"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_program_serves_only_its_rank_and_positive_sizes():
    program = counting_program(1, 1)
    assert program.bind((np.zeros(0),)) is None
    assert program.bind((np.zeros((2, 2)),)) is None


def test_large_outputs_are_recycled_only_when_no_view_of_them_is_left():
    program, arrays = counting_program(1, 1), (np.arange(100_000),)
    binding = program.bind(arrays)
    corner = program.run(binding, arrays)[0][:3].reshape(3, 1).T
    address = corner.ctypes.data
    other = (np.zeros(100_000, np.int64),)
    assert program.run(binding, other)[0].ctypes.data != address
    assert corner.tolist() == [[1, 2, 3]]
    del corner
    assert program.run(binding, other)[0].ctypes.data == address


def test_the_driver_compiles_for_aarch64():
    target = CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)
    for image in jit.compile_routines([DRIVE_ARRAYS], target).values():
        assert image[:4] == b"\x7fELF"
        assert int.from_bytes(image[18:20], "little") == 183
