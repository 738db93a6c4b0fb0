"""A program on a GPU: the copies around a run, and the workspace that it takes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cuda.binding import FAILURE_BYTES, MAILBOX_BYTES, BoundCode
from benday.cuda.code import CudaCode, Region, Run
from benday.cuda.execution import Execution
from benday.cuda.linking import LinkedCode

if TYPE_CHECKING:
    from benday.cuda.devices import DeviceBlock
    from benday.cuda.kernel import Source
    from benday.cuda.memory import DeviceMemory, Workspace
    from benday.device import Patch
    from benday.ir.types import Array
    from benday.memory.executable import Executable, Footprint

_KEPT_LINKS = 16


def _with_true_alignment(code: CudaCode, held: Mapping[Region, int]) -> list[Source]:
    """Sources take every buffer to be aligned, but a replica's share of a weight may not be."""
    askew = {n for n, region in enumerate(code.regions) if held.get(region, 0) % 16}
    if not askew:
        return code.sources
    sources = list(code.sources)
    for run in (x for x in code.instructions if isinstance(x, Run)):
        source, regions = sources[run.source], code.region_of[run.words][1:].tolist()
        divisible = tuple(n for n in source.divisible if regions[n] not in askew)
        if divisible != source.divisible:
            sources[run.source] = source.changed(divisible=divisible)
    return sources


class LoadedProgram:
    """A GPU's `device.Loaded`. An input or an offered output may be a `DeviceArray`."""

    def __init__(
        self,
        executable: Executable,
        memory: DeviceMemory,
        weights: Sequence[DeviceBlock],
        variables: Sequence[DeviceBlock],
    ) -> None:
        self._executable, self._memory, self._blocks = executable, memory, [*weights, *variables]
        self._code: CudaCode = executable.code
        self._held: dict[Region, int] = {("none", 0): 0}
        self._held |= {("weight", n): block.address for n, block in enumerate(weights)}
        self._held |= {("variable", n): block.address for n, block in enumerate(variables)}
        sources = _with_true_alignment(self._code, self._held)
        with memory.device.active():
            self._functions = memory.device.load(sources, self._code.on_disk)

    def bind(self, footprint: Footprint, threads: int) -> BoundCode:
        return BoundCode(self._code, footprint, self._executable.poison)

    def patch(self, arguments: BoundCode, formulas: Sequence[int], values: Sequence[int]) -> Patch:
        return arguments.patch(formulas)

    def timed(self, arguments: BoundCode, timers: Array) -> BoundCode:
        timed = copy.copy(arguments)
        timed.timers = timers
        return timed

    def ptx(self, kernel: int, architecture: str) -> str:
        from benday.cuda import cubins

        code = self._code
        runs = [x for x in code.instructions if isinstance(x, Run) and x.kernel == kernel]
        sources = [code.sources[run.source] for run in runs]
        compiled = cubins.compile_sources(sources, cubins.capability(architecture), code.on_disk)
        return "\n".join(each.ptx for each in compiled)

    def run(
        self, arguments: BoundCode, inputs: Sequence[Any], offered: Mapping[int, Any] | None = None
    ) -> list[Array]:
        memory = self._memory
        with memory.device.active():
            workspace = memory.workspace(arguments.size, arguments.mirrored + MAILBOX_BYTES)
            try:
                outputs = self._run_in(workspace, arguments, inputs, offered or {})
            except BaseException:
                workspace.stream.wait()
                memory.idle.append(workspace)
                raise
            memory.idle.append(workspace)
            return outputs

    def _run_in(
        self,
        workspace: Workspace,
        bound: BoundCode,
        inputs: Sequence[Any],
        offered: Mapping[int, Any],
    ) -> list[Array]:
        linked = self._linked(workspace, bound)
        updated = [inputs[position]._block.address for position in self._code.updated]
        linked.link(bound, workspace.block.address, updated)
        self._send(workspace, bound, inputs)
        execution = Execution(self._executable, bound, linked, workspace)
        execution.run()

        stream, pinned, base = workspace.stream, workspace.pinned, workspace.block.address
        outputs: list[Array] = []
        on_host: list[tuple[Any, int, int]] = []
        on_device: list[tuple[Any, int, int]] = []
        for position, (shape, dtype, size) in enumerate(bound.outputs):
            output, start = offered.get(position), bound.offsets["output", position]
            if output is None or (output.shape, output.dtype) != (shape, dtype):
                output = np.empty(shape, dtype)
            outputs.append(output)
            (on_host if isinstance(output, np.ndarray) else on_device).append((output, start, size))
        spans = [(start, size) for _, start, size in on_host]
        record = bound.failure, FAILURE_BYTES if on_device else bound.mirrored - bound.failure
        for start, size in [record, *spans] if on_device else [record]:
            stream.download(pinned[start : start + size], base + start)
        stream.wait()
        execution.raise_failure()
        for output, start, size in on_device:
            stream.copy(output._block.address, base + start, size)
        for output, start, _ in on_host:
            output[...] = np.ndarray(output.shape, output.dtype, pinned, start)
        if on_device:
            stream.wait()
        return outputs

    def _linked(self, workspace: Workspace, bound: BoundCode) -> LinkedCode:
        kept = workspace.linked.setdefault(self, {})
        linked = kept.pop(bound.key, None)
        if linked is None:
            linked = LinkedCode(self._memory.device, self._code, self._functions, self._held)
            for stale in list(kept)[: 1 - _KEPT_LINKS]:
                del kept[stale]
        kept[bound.key] = linked
        return linked

    def _send(self, workspace: Workspace, bound: BoundCode, inputs: Sequence[Any]) -> None:
        stream, pinned, base = workspace.stream, workspace.pinned, workspace.block.address
        pinned[bound.failure : bound.failure + FAILURE_BYTES] = 0
        spans = [(bound.failure, FAILURE_BYTES)]
        for position in self._code.inputs:
            array, start = inputs[position], bound.offsets["input", position]
            if isinstance(array, np.ndarray):
                np.ndarray(array.shape, array.dtype, pinned, start)[...] = array
                spans.append((start, array.nbytes))
            else:
                # A copy keeps the graph's addresses constant, and is aligned as kernels expect.
                stream.copy(base + start, array._block.address, array.nbytes)
        if len(spans) > len(self._code.inputs):
            spans = [(0, bound.failure + FAILURE_BYTES)]
        for start, size in spans:
            stream.upload(base + start, pinned[start : start + size])
