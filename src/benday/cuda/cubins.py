"""Compiling sources for a GPU, which needs none. Triton is imported only for what is not cached."""

from __future__ import annotations

import functools
import pickle
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benday.caching.entries import Entry
from benday.cuda import definitions
from benday.cuda.extra import triton_version
from benday.cuda.kernel import Source
from benday.errors import InputError
from benday.machine import usable_cpus
from benday.meanwhile import Meanwhile

OLDEST_ARCHITECTURE = 80
_WARP = 32


class Cubin(NamedTuple):
    """A source, compiled."""

    name: str
    image: bytes
    ptx: str
    parameters: int
    """Triton adds some after the source's own, for scratch memory that these kernels do not use."""
    threads: int
    shared_memory: int
    registers: int
    spills: int
    """Bytes of each thread that lie in memory, and not in registers."""


def capability(architecture: str) -> int:
    found = re.fullmatch(r"sm_(\d{2,3})", architecture) if isinstance(architecture, str) else None
    if not found or int(found[1]) < OLDEST_ARCHITECTURE:
        raise InputError(f"there is no architecture {architecture!r}", 'use "sm_80" or "sm_90"')
    return int(found[1])


def compile_sources(
    sources: Sequence[Source], architecture: int, on_disk: bool = True
) -> list[Cubin]:
    """`architecture` is a compute capability, times ten."""
    found: dict[Source, Cubin] = {}
    version = triton_version()
    entries = {x: Entry("kernels", x.name, architecture, version) for x in sources if on_disk}
    for source, entry in entries.items():
        if (contents := entry.read()) is not None:
            found[source] = pickle.loads(contents)
    if missing := [source for source in dict.fromkeys(sources) if source not in found]:
        for source, cubin in _compile_all(missing, architecture).items():
            found[source] = cubin
            if on_disk:
                entries[source].write(pickle.dumps(cubin))
    return [found[source] for source in sources]


def _compile_all(sources: Sequence[Source], architecture: int) -> dict[Source, Cubin]:
    import triton

    waiting, found = list(sources), {}

    def work(folder: Path) -> None:
        try:
            for source in iter(functools.partial(_next, waiting), None):
                found[source] = _compile(source, architecture, folder)
        finally:
            waiting.clear()

    with ExitStack() as stack:
        stack.enter_context(definitions.lock)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benday-")))
        # Triton's own cache would hold everything a second time, and has no limit.
        stack.enter_context(triton.knobs.cache.scope())
        triton.knobs.cache.dir = str(folder)
        # Its passes release the GIL, and the assembler is a process.
        helpers = [
            stack.enter_context(Meanwhile(functools.partial(work, folder)))
            for _ in range(min(usable_cpus(), len(sources)) - 1)
        ]
        work(folder)
    for helper in helpers:
        helper.result()
    return found


def _next(waiting: list[Source]) -> Source | None:
    try:
        return waiting.pop()
    except IndexError:
        return None


def _compile(source: Source, architecture: int, folder: Path) -> Cubin:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = definitions.define(source)
    signature = dict(zip(function.arg_names, source.types, strict=True))
    hints = {(position,): [["tt.divisibility", 16]] for position in source.divisible}
    compiled = triton.compile(
        ASTSource(function, signature, attrs=hints),
        target=GPUTarget("cuda", architecture, _WARP),
        options={
            "num_warps": source.warps,
            "num_stages": source.stages,
            # As on the CPU, a product and a sum are not contracted, and subnormals are kept.
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
        },
    )
    metadata, image, ptx = compiled.metadata, compiled.asm["cubin"], compiled.asm["ptx"]
    assert not metadata.global_scratch_size, f"{source.name} needs Triton's scratch memory"
    declared = ptx.partition(".entry")[2].partition(")")[0]
    (path := folder / f"{source.name}.cubin").write_bytes(image)
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return Cubin(
        name=metadata.name,
        image=image,
        ptx=ptx,
        parameters=declared.count(".param"),
        threads=metadata.num_warps * _WARP,
        shared_memory=metadata.shared,
        registers=usage["REG"],
        spills=usage["STACK"] + usage["LOCAL"],
    )
