"""Every primitive's kernel against its NumPy meaning, over random shapes and vector widths."""

import dataclasses

import pytest

import benday
from benday.compiler import prepare
from benday.cpu import jit
from benday.cpu.kernels import generate
from benday.cpu.target import CpuTarget
from benday.ir.primitive import PRIMITIVES, Kind
from benday.memory.plan import Launch
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from kernel_cases import CASES, assert_meaning, drafted
from sampling import sampled

AARCH64 = CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


def check(draft, target, options):
    assert_meaning(draft, compile_program(draft.ir, options, memory_for(target, 2)))


# The sample has each case at one width, and the widths in turns.
@pytest.mark.parametrize(
    ("name", "lanes"),
    [
        case
        for index, name in enumerate(CASES)
        for case in sampled([(name, lanes) for lanes in (4, 8, 16)], 3, index % 3)
    ],
)
def test_kernels_match_their_meaning(name, lanes):
    target = dataclasses.replace(jit.host_target(), lanes=lanes, registers=16 if lanes == 8 else 32)
    options = benday.Options(poison=True)
    check(drafted(name, lanes), target, options)
    check(drafted(name, lanes + 1, symbolic=True), target, options)
    check(drafted(name, lanes + 2, empty=True), target, options)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_with_storage_of_their_own(name):
    options = benday.Options(poison=True, inplace=False, rewrites=[])
    check(drafted(name, 0), jit.host_target(), options)


@pytest.mark.parametrize("name", sampled(CASES, 3))
def test_kernels_compile_for_aarch64(name):
    plan = prepare(drafted(name, 1, symbolic=True).ir, benday.Options(), AARCH64)
    kernels = [generate(step.group, AARCH64) for step in plan.steps if isinstance(step, Launch)]
    objects = jit.compile_routines([kernel.routine for kernel in kernels], AARCH64)
    elf_machines = {int.from_bytes(code[18:20], "little") for code in objects.values()}
    assert elf_machines == {183}


def test_the_cases_reach_every_primitive(monkeypatch):
    irs = [drafted(name, 1, symbolic=True).ir for name in CASES]
    reached = {op.primitive.name for ir in irs for op in ir.main.ops}

    def note(stage, state):
        reached.update(op.primitive.name for op in state.ir.main.ops)

    monkeypatch.setattr(benday.compiler, "observers", [note])
    for ir in irs:
        prepare(ir, benday.Options(), jit.host_target())
    # tests/cpu/test_bfloat16.py has the cases for it.
    reached.add("Narrow")
    assert reached == {name for name, each in PRIMITIVES.items() if each.kind is not Kind.CONTROL}
