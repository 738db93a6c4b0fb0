"""The processors that a library can be made for, and the test that it runs on such a one.

A library's code uses only the extensions that are listed here, so that all of them can be tested.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from benday.cpu import jit
from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import Value
from benday.cpu.driver.atomics import Words, counter, read
from benday.cpu.library import libc
from benday.cpu.target import ARM_EXTENSIONS, CpuTarget
from benday.errors import InputError, UnsupportedError
from benday.ir.types import INT32, INT64

_EAX, _EBX, _ECX = range(3)
_CPUID = {
    (1, 0, _ECX): {
        "sse3": 0,
        "ssse3": 9,
        "fma": 12,
        "sse4.1": 19,
        "sse4.2": 20,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, _EBX): {
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
}
"""By leaf, subleaf and register, each extension's bit."""
_OSXSAVE = 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}
"""The bits of XCR0 by which the operating system says that it keeps their registers."""
_MACHINE_CODE = {
    # (leaf, subleaf, results): push rbx; r8 = rdx; eax = edi; ecx = esi; cpuid;
    # store eax, ebx and ecx at r8; pop rbx; ret
    "benday.cpuid": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 5b c3",
    # ecx = 0; xgetbv; ret
    "benday.xgetbv": "31c9 0f01d0 c3",
}
"""LLVM has no intrinsic for `cpuid`, and `llvmlite` has an assembler only for its own host."""

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "bmi2", "f16c", "fma")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_N1 = ("neon", "fullfp16", "dotprod")
_NAMED = {
    "x86_64": {
        ("x86-64",): (),
        ("x86-64-v2",): _V2,
        ("x86-64-v3", "haswell", "skylake", "znver1", "znver2", "znver3"): _V3,
        ("alderlake",): (*_V3, "avxvnni"),
        ("x86-64-v4", "skylake-avx512"): _V4,
        ("cascadelake",): (*_V4, "avx512vnni"),
        ("icelake-server",): (*_V4, "avx512vnni", "avx512vbmi"),
        ("sapphirerapids", "znver4", "znver5"): (*_V4, "avx512vnni", "avx512vbmi", "avx512bf16"),
    },
    "aarch64": {
        ("cortex-a53", "cortex-a72"): ("neon",),
        ("cortex-a55", "cortex-a76", "cortex-a78", "neoverse-n1"): _N1,
        ("neoverse-v1", "neoverse-n2", "neoverse-v2"): (*_N1, "i8mm", "bf16"),
    },
}
_BASELINES = {"x86_64": ("x86-64", ("sse2",)), "aarch64": ("generic", ("neon",))}


class Processor(NamedTuple):
    target: CpuTarget

    @property
    def name(self) -> str:
        return self.target.tuning

    @property
    def baseline(self) -> CpuTarget:
        """For code that runs before the test, on any processor of the architecture."""
        return _target(self.name, self.target.triple.partition("-")[0], ())

    @property
    def machine_code(self) -> str:
        """The functions that the test calls, in LLVM assembly."""
        functions = () if self.target.is_arm else _MACHINE_CODE.items()
        return "".join(
            f"define void @{name}() prologue [{len(data)} x i8] [i8 {', i8 '.join(map(str, data))}]"
            " { unreachable }\n"
            for name, digits in functions
            for data in [bytes.fromhex(digits)]
        )


def _target(name: str, architecture: str, extensions: tuple[str, ...]) -> CpuTarget:
    cpu, always = _BASELINES[architecture]
    features = ",".join(f"+{each}" for each in dict.fromkeys((*always, *extensions)))
    triple = f"{architecture}-unknown-linux-gnu"
    target = CpuTarget.with_features(triple, cpu, features, CpuTarget.cache)
    return dataclasses.replace(target, tuning=name)


def processor(name: str | None, session: CpuTarget | None) -> Processor:
    """For None, this one, with blocks as in the session, so that results have the same bits."""
    session = session or jit.host_target()
    named = {
        each: _target(each, architecture, extensions)
        for architecture, families in _NAMED.items()
        for names, extensions in families.items()
        for each in names
    }
    if name is None:
        host = jit.host_target()
        architecture = host.triple.partition("-")[0]
        if architecture not in _NAMED or "linux" not in host.triple:
            raise UnsupportedError(
                f"libraries are for Linux on x86-64 and Arm, and this is {host.triple}",
                hint=f"name the processor: one of {', '.join(named)}",
            )
        known = [*(each for bits in _CPUID.values() for each in bits), *ARM_EXTENSIONS]
        own = _target(host.cpu, architecture, tuple(filter(host.has, known)))
        return Processor(dataclasses.replace(own, cache=session.cache, threads=session.threads))
    if not isinstance(name, str) or name not in named:
        raise InputError(f"there is no processor named {name!r}", f"give one of {', '.join(named)}")
    return Processor(dataclasses.replace(named[name], threads=session.threads))


def _cpuid(code: Code, leaf: int, subleaf: int) -> list[Value]:
    results = Words.on_stack(code, 2).address
    libc.call(code, "benday.cpuid", leaf, subleaf, results)
    return [read(results + 4 * register, INT32).to(INT64) for register in (_EAX, _EBX, _ECX)]


def _extensions(code: Code) -> dict[str, Value]:
    """Whether the processor that runs the code has each."""
    if code.target.is_arm:
        return {
            name: (libc.call(code, "getauxval", entry) >> bit & 1) > 0
            for name, (entry, bit) in ARM_EXTENSIONS.items()
        }
    found: dict[str, Value] = {}
    leaves, saved = _cpuid(code, 0, 0)[_EAX], counter(code)
    for (leaf, subleaf, register), bits in _CPUID.items():
        flags = _cpuid(code, leaf, subleaf)[register]
        found |= {name: (leaves >= leaf) & ((flags >> bit & 1) > 0) for name, bit in bits.items()}
    with code.when((_cpuid(code, 1, 0)[_ECX] >> _OSXSAVE & 1) > 0):
        saved.set(libc.call(code, "benday.xgetbv"))
    for name, mask in _SAVED_REGISTERS.items():
        found[name] &= (saved.get() & mask).equals(mask)
    return found


def require(code: Code, wanted: Processor, error: Value) -> None:
    """Return 1 unless the kernels can run here."""
    message = "this processor lacks %s, and the library is for %s; export it with another cpu"
    for name, is_there in _extensions(code).items():
        if wanted.target.has(name):
            libc.fail_if(
                ~is_there, error, message, libc.text(code, name), libc.text(code, wanted.name)
            )
