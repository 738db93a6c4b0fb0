"""A real GPU, as a thin layer over `cuda.bindings.driver`."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cuda import extra
from benday.cuda.cubins import OLDEST_ARCHITECTURE, Cubin, compile_sources
from benday.cuda.devices import DeviceBlock, Dispatch
from benday.cuda.target import CudaTarget
from benday.errors import Error, InputError, UnsupportedError

if TYPE_CHECKING:
    from benday.cuda.kernel import Source
    from benday.ir.types import Array, Bytes

_DLPACK_CUDA = 2
_SHARED_WITHOUT_ASKING = 48 << 10
_ELSEWHERE = 'device="cpu" needs none'

_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()
_is_forked = False
"""Whether an ancestor of this process had begun to use the driver."""


class _OutOfMemory(InputError):
    pass


def bindings() -> Any:
    """The module, if the driver is there. This does not start it, so the process may still fork."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise extra.missing("cuda-bindings") from None
    extra.triton_version()
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        raise UnsupportedError(
            "NVIDIA's driver is not installed: libcuda.so.1 was not found",
            hint=f"install the driver, or give a container its GPU with --gpus all; {_ELSEWHERE}",
        ) from None
    return driver


def open_gpu(ordinal: int) -> Gpu:
    _refuse_if_forked()
    with _opening:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(bindings(), ordinal)
        return _gpus[ordinal]


def _refuse_if_forked() -> None:
    if _is_forked:
        raise UnsupportedError(
            "CUDA cannot be used in a process that was forked after its parent had used it",
            hint='start processes by multiprocessing.get_context("spawn"); sessions pickle',
        )


def _note_fork() -> None:
    global _is_forked, _opening
    _is_forked, _opening = _is_forked or bool(_gpus), threading.Lock()


os.register_at_fork(after_in_child=_note_fork)


class Gpu:
    """A `Device`. It uses the primary context, and so shares its memory with other libraries."""

    def __init__(self, api: Any, ordinal: int) -> None:
        self.api, self.name, self.dlpack_device = api, f"cuda:{ordinal}", (_DLPACK_CUDA, ordinal)
        (status,) = api.cuInit(0)
        if status:
            absent = status == api.CUresult.CUDA_ERROR_NO_DEVICE
            raise UnsupportedError(
                "NVIDIA's driver finds no GPU" if absent else f"the driver fails: {status.name}",
                hint=f"see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES; {_ELSEWHERE}",
            )
        if ordinal >= (count := self.call("cuDeviceGetCount")):
            raise InputError(
                f"there is no {self.name}: the driver finds {count} GPU{'s' * (count != 1)}",
                hint="they are numbered from cuda:0; check CUDA_VISIBLE_DEVICES",
            )
        device = self.call("cuDeviceGet", ordinal)

        def attribute(name: str) -> int:
            known = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self.call("cuDeviceGetAttribute", known, device))

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        if 10 * major + minor < OLDEST_ARCHITECTURE:
            raise UnsupportedError(
                f"{self.name} has the compute capability {major}.{minor}, and Benday needs 8.0",
                hint=f"use an Ampere GPU or a later one; {_ELSEWHERE}",
            )
        self.target = CudaTarget(
            10 * major + minor,
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("MULTIPROCESSOR_COUNT"),
            extra.triton_version(),
        )
        self.capacity: int = self.call("cuDeviceTotalMem", device)
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        self._functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()

    def call(self, function: str, *arguments: Any) -> Any:
        """The first result of one of the driver's functions."""
        status, *results = getattr(self.api, function)(*arguments)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            hint = "free what else is on the device"
            raise _OutOfMemory(f"{self.name} has no memory left for {function}", hint)
        if status:
            raise Error(
                f"{function} failed on {self.name} with {status.name}",
                hint="a fault in any library's kernel spoils the GPU until the process ends",
            )
        return results[0] if results else None

    def own(self, owner: object, destructor: str, handle: Any) -> None:
        """Destroy `handle` when `owner` goes. At the process's end, the driver does that."""
        weakref.finalize(owner, self._destroy, destructor, handle).atexit = False

    def _destroy(self, destructor: str, handle: Any) -> None:
        with contextlib.suppress(Error), self.active():
            self.call(destructor, handle)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The thread gets its own context back, which is how PyTorch knows its current device."""
        _refuse_if_forked()
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def available(self) -> int:
        return int(self.call("cuMemGetInfo"))

    def allocate(self, size: int) -> DeviceBlock | None:
        try:
            owner = _Allocation(int(self.call("cuMemAlloc", max(size, 1))))
        except _OutOfMemory:
            return None
        self.own(owner, "cuMemFree", owner.address)
        return DeviceBlock(owner.address, size, owner)

    def pin(self, size: int) -> Bytes | None:
        try:
            owner = _Allocation(int(self.call("cuMemHostAlloc", size, 0)))
        except _OutOfMemory:
            return None
        self.own(owner, "cuMemFreeHost", owner.address)
        interface = {"data": (owner.address, False), "shape": (size,), "typestr": "|u1"}
        vars(owner)["__array_interface__"] = {**interface, "version": 3}
        return np.asarray(owner)

    def stream(self) -> GpuStream:
        return GpuStream(self)

    def load(self, sources: Sequence[Source], on_disk: bool) -> list[Function]:
        found = {x.name: known for x in sources if (known := self._functions.get(x.name))}
        missing = [source for source in sources if source.name not in found]
        compiled = compile_sources(missing, self.target.architecture, on_disk)
        for source, cubin in zip(missing, compiled):
            fitting = self._fitting(source, cubin, on_disk)
            found[source.name] = self._functions[source.name] = Function(self, source, fitting)
        return [found[source.name] for source in sources]

    def _fitting(self, source: Source, cubin: Cubin, on_disk: bool) -> Cubin:
        """Only Triton knows a kernel's shared memory. Fewer stages take less, for the same bits."""
        while cubin.shared_memory > self.target.shared_memory and source.stages > 1:
            source = source.changed(stages=source.stages - 1)
            (cubin,) = compile_sources([source], self.target.architecture, on_disk)
        return cubin

    def graph(self, dispatches: Sequence[Dispatch]) -> GpuGraph:
        return GpuGraph(self, dispatches)


class _Allocation:
    def __init__(self, address: int) -> None:
        self.address = address


class Function:
    """A cubin that is loaded."""

    def __init__(self, gpu: Gpu, source: Source, cubin: Cubin) -> None:
        self.threads, self.shared_memory = cubin.threads, cubin.shared_memory
        self.added_parameters = cubin.parameters - len(source.types)
        if cubin.shared_memory > gpu.target.shared_memory:
            raise UnsupportedError(
                f"the kernel {cubin.name} needs {cubin.shared_memory:,} bytes of shared memory, "
                f"but {gpu.name} has {gpu.target.shared_memory:,}",
                hint='try Options(fuse=False), or device="cpu"',
            )
        module = gpu.call("cuModuleLoadData", cubin.image)
        gpu.own(self, "cuModuleUnload", module)
        self.handle = gpu.call("cuModuleGetFunction", module, cubin.name.encode())
        if cubin.shared_memory > _SHARED_WITHOUT_ASKING:
            most = gpu.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            gpu.call("cuFuncSetAttribute", self.handle, most, cubin.shared_memory)


class _Parameters:
    """The driver takes an array of pointers to a launch's arguments, and copies them at once.

    Each argument has a word. An int32 is its first half, as NVIDIA's hosts are little-endian.
    """

    def __init__(self) -> None:
        self._grow(64)

    def _grow(self, count: int) -> None:
        self._words: Array = np.zeros(count, np.int64)
        self._pointers: Array = self._words.ctypes.data + 8 * np.arange(count, dtype=np.int64)

    def of(self, dispatch: Dispatch) -> Array:
        given = dispatch.arguments.size
        count = given + dispatch.function.added_parameters
        if count > self._words.size:
            self._grow(count)
        self._words[:given], self._words[given:count] = dispatch.arguments, 0
        return self._pointers[:count]


class GpuGraph:
    """It is built node by node: a capture could be spoilt by any other thread's call of CUDA."""

    def __init__(self, gpu: Gpu, dispatches: Sequence[Dispatch]) -> None:
        self._gpu, self._parameters = gpu, _Parameters()
        self._functions = [dispatch.function for dispatch in dispatches]
        # Updates name the nodes of this graph, so it lives as long as its instance.
        graph = gpu.call("cuGraphCreate", 0)
        gpu.own(self, "cuGraphDestroy", graph)
        self._nodes: list[Any] = []
        for dispatch in dispatches:
            last = self._nodes[-1:]
            node = gpu.call("cuGraphAddKernelNode", graph, last, len(last), self._node(dispatch))
            self._nodes.append(node)
        self.instance = gpu.call("cuGraphInstantiate", graph, 0)
        gpu.own(self, "cuGraphExecDestroy", self.instance)

    def _node(self, dispatch: Dispatch) -> Any:
        node, function = self._gpu.api.CUDA_KERNEL_NODE_PARAMS(), dispatch.function
        node.func, node.sharedMemBytes = function.handle, function.shared_memory
        node.gridDimX, node.gridDimY, node.gridDimZ = dispatch.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = function.threads, 1, 1
        node.kernelParams = self._parameters.of(dispatch)
        return node

    def update(self, position: int, dispatch: Dispatch) -> None:
        node, changed = self._nodes[position], self._node(dispatch)
        self._gpu.call("cuGraphExecKernelNodeSetParams", self.instance, node, changed)


class GpuStream:
    """It does not wait for other libraries' default stream, nor that for it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._call, self._parameters = gpu, gpu.call, _Parameters()
        flags = int(gpu.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = gpu.call("cuStreamCreate", flags)
        gpu.own(self, "cuStreamDestroy", self._stream)
        self.handle = int(self._stream)
        self._events: list[Any] = []
        self._in_use: list[Bytes] = []
        """Arrays that queued copies read or write, which must outlive an interrupted caller."""

    def upload(self, address: int, data: Bytes) -> None:
        if data.size:
            self._in_use.append(data)
            self._call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.size, self._stream)

    def download(self, data: Bytes, address: int) -> None:
        if data.size:
            self._in_use.append(data)
            self._call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoDAsync", destination, source, size, self._stream)

    def fill(self, address: int, size: int, byte: int) -> None:
        if size:
            self._call("cuMemsetD8Async", address, byte, size, self._stream)

    def launch(self, dispatch: Dispatch) -> None:
        function = dispatch.function
        self._call(
            "cuLaunchKernel",
            function.handle,
            *(dispatch.blocks, 1, 1),
            *(function.threads, 1, 1),
            function.shared_memory,
            self._stream,
            self._parameters.of(dispatch),
            0,
        )

    def time(self, dispatch: Dispatch) -> int:
        while len(self._events) < 2:
            self._events.append(self._call("cuEventCreate", 0))
            self._gpu.own(self, "cuEventDestroy", self._events[-1])
        before, after = self._events
        self._call("cuEventRecord", before, self._stream)
        self.launch(dispatch)
        self._call("cuEventRecord", after, self._stream)
        self.wait()
        return round(1e6 * float(self._call("cuEventElapsedTime", before, after)))

    def replay(self, graph: GpuGraph) -> None:
        self._call("cuGraphLaunch", graph.instance, self._stream)

    def wait(self) -> None:
        # Threads share a stream for copies, and each has its own arrays alive while it waits.
        queued, self._in_use = self._in_use, []
        self._call("cuStreamSynchronize", self._stream)
        queued.clear()
