"""A stand-in for `cuda.bindings.driver`, which is stricter than the real one.

Each call must fit the real function's signature, and each launch the kernel's PTX. As on a GPU, a
stream's work waits in a queue, here until somebody waits for it. Triton's interpreter does it.
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import itertools
import re
import threading
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as real

from benday.cuda import cubins
from benday.cuda.interpreter import interpret
from benday.cuda.kernel import Source

SHARED_WITHOUT_ASKING = 48 << 10
_NEEDS_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")
_PARAMETER = re.compile(r"\.param \.[a-z](\d+)( \.ptr)?")


class Fault(AssertionError):
    """A call that a real driver would refuse, or crash on."""


class Refused(Exception):
    """Ends a call with this status."""


def require(holds, message):
    if not holds:
        raise Fault(message)


@functools.cache
def has_real_driver():
    with contextlib.suppress(RuntimeError):
        return bool(real.cuDriverGetVersion())
    return False


@dataclass
class Kernel:
    source: Source
    cubin: cubins.Cubin
    allowed_shared_memory: int = SHARED_WITHOUT_ASKING

    @functools.cached_property
    def parameters(self):
        """The bits of each, and whether it is a pointer."""
        declared = self.cubin.ptx.partition(".entry")[2].partition(")")[0]
        return [(int(bits), bool(pointer)) for bits, pointer in _PARAMETER.findall(declared)]

    @functools.cached_property
    def threads(self):
        return int(re.search(r"\.reqntid (\d+)", self.cubin.ptx)[1])


@dataclass
class Launch:
    function: int
    blocks: int
    arguments: list = field(repr=False)


class StandIn:
    """`calls` lists the names of the functions called, and `copied` the bytes of each copy."""

    def __init__(self, capability=(9, 0), shared_memory=227 << 10, memory=1 << 28, count=1):
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": capability[0],
            "COMPUTE_CAPABILITY_MINOR": capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_memory,
            "MULTIPROCESSOR_COUNT": 4,
        }
        self.memory, self.count = memory, count
        self.calls, self.copied = [], []
        self.allocations, self.pinned = {}, {}
        self.objects = collections.defaultdict(dict)
        """By the name of their type and by handle, those that are alive."""
        self._images, self._converted = {}, set()
        self._handles, self._thread = itertools.count(0x100), threading.local()
        self._lock = threading.RLock()

    def compile_sources(self, sources, *rest):
        """In place of Benday's, to learn what each image was made from."""
        compiled = cubins.compile_sources(sources, *rest)
        self._images.update({x.image: (source, x) for source, x in zip(sources, compiled)})
        return compiled

    def __getattr__(self, name):
        found = getattr(real, name)
        return functools.partial(self._call, name) if name.startswith("cu") else found

    def _call(self, name, *arguments):
        self._check_signature(name, arguments)
        require(name.startswith(_NEEDS_NO_CONTEXT) or self.contexts, f"{name} has no context")
        with self._lock:
            self.calls.append(name)
            try:
                results = object.__getattribute__(self, "_" + name)(*arguments)
            except Refused as refusal:
                return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * (name != "cuInit")
        results = () if results is None else results if type(results) is tuple else (results,)
        return real.CUresult.CUDA_SUCCESS, *results

    def _check_signature(self, name, arguments):
        function, kinds = getattr(real, name), (name, *map(type, arguments))
        if kinds in self._converted:
            return
        try:
            inspect.signature(function).bind(*arguments)
            # The real function converts its arguments, and only then misses the driver.
            with contextlib.suppress(RuntimeError):
                has_real_driver() or function(*arguments)
        except (TypeError, ValueError, OverflowError) as error:
            raise Fault(f"{name}: {error}") from None
        self._converted.add(kinds)

    @property
    def contexts(self):
        """This thread's stack of them."""
        return vars(self._thread).setdefault("contexts", [])

    def _new(self, kind, value=None):
        self.objects[kind][handle := next(self._handles)] = value
        return getattr(real, kind)(handle)

    def _get(self, kind, handle):
        require(int(handle) in self.objects[kind], f"{handle} is no live {kind}")
        return self.objects[kind][int(handle)]

    def _drop(self, kind, handle):
        self._get(kind, handle)
        del self.objects[kind][int(handle)]

    def _allocation_of(self, address, size=0):
        for start, (_, length) in list(self.allocations.items()):
            if start <= address and address + size <= start + length:
                return start, start + length
        raise Fault(f"{address:#x} is in no live allocation")

    def _cuInit(self, flags):
        if not self.count:
            raise Refused("NO_DEVICE")

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetCount(self):
        return self.count

    def _cuDeviceGet(self, ordinal):
        require(ordinal < self.count, "there is no such device")
        return real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDeviceTotalMem(self, device):
        return self.memory

    def _cuDevicePrimaryCtxRetain(self, device):
        return self._new("CUcontext")

    def _cuCtxPushCurrent(self, context):
        self._get("CUcontext", context)
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuMemGetInfo(self):
        return self.memory - sum(size for _, size in list(self.allocations.values())), self.memory

    def _allocate(self, table, size):
        require(size > 0, "nothing is allocated")
        data = np.full(size + 256, 0xFF, np.uint8)
        table[address := data.ctypes.data + -data.ctypes.data % 256] = data, size
        return address

    def _cuMemAlloc(self, size):
        if size > self._cuMemGetInfo()[0]:
            raise Refused("OUT_OF_MEMORY")
        return real.CUdeviceptr(self._allocate(self.allocations, size))

    def _cuMemFree(self, address):
        require(self.allocations.pop(int(address), None), "memory is freed twice")

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate(self.pinned, size)

    def _cuMemFreeHost(self, address):
        require(self.pinned.pop(address, None), "pinned memory is freed twice")

    def _cuStreamCreate(self, flags):
        return self._new("CUstream", collections.deque())

    def _cuStreamDestroy(self, stream):
        require(not self._get("CUstream", stream), "a stream is destroyed with work in it")
        self._drop("CUstream", stream)

    def _cuStreamSynchronize(self, stream):
        queue = self._get("CUstream", stream)
        try:
            while queue:
                queue.popleft()()
        finally:
            queue.clear()

    def _queue_copy(self, kind, destination, source, size, stream):
        def copy():
            for side, address in (kind[0], source), (kind[-1], destination):
                if side == "D":
                    self._allocation_of(address, size)
            ctypes.memmove(destination, source, size)

        host = {"HtoD": source, "DtoH": destination}.get(kind, 0)
        is_pinned = any(x <= host <= x + n - size for x, (_, n) in list(self.pinned.items()))
        self.copied.append((kind, size, is_pinned))
        self._get("CUstream", stream).append(copy)

    _cuMemcpyHtoDAsync = functools.partialmethod(_queue_copy, "HtoD")
    _cuMemcpyDtoHAsync = functools.partialmethod(_queue_copy, "DtoH")
    _cuMemcpyDtoDAsync = functools.partialmethod(_queue_copy, "DtoD")

    def _cuMemsetD8Async(self, address, byte, size, stream):
        def fill():
            self._allocation_of(address, size)
            ctypes.memset(address, byte, size)

        self._get("CUstream", stream).append(fill)

    def _cuModuleLoadData(self, image):
        source, cubin = self._images[image]
        major, minor = (self.attributes[f"COMPUTE_CAPABILITY_{x}"] for x in ("MAJOR", "MINOR"))
        require(f".target sm_{major}{minor}" in cubin.ptx, "the cubin is for another GPU")
        return self._new("CUmodule", (Kernel(source, cubin), []))

    def _cuModuleGetFunction(self, module, name):
        kernel, functions = self._get("CUmodule", module)
        require(f".entry {name.decode()}(" in kernel.cubin.ptx, f"there is no function {name}")
        functions.append(self._new("CUfunction", kernel))
        return functions[-1]

    def _cuModuleUnload(self, module):
        for function in self._get("CUmodule", module)[1]:
            self._drop("CUfunction", function)
        self._drop("CUmodule", module)

    def _cuFuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"), attribute.name)
        most = self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        require(value <= most, "too much shared memory for the device")
        self._get("CUfunction", function).allowed_shared_memory = value

    def _launch(self, function, grid, block, shared_memory, pointers):
        """The arguments are read at once, as the driver does."""
        kernel = self._get("CUfunction", function)
        require(0 < grid[0] < 2**31 and grid[1:] == (1, 1), f"the grid is {grid}")
        require(block == (kernel.threads, 1, 1), f"the block is {block}, not {kernel.threads}")
        require(shared_memory <= kernel.allowed_shared_memory, "too much shared memory")
        require(shared_memory >= kernel.cubin.shared_memory, "too little shared memory")
        if isinstance(pointers, int):
            pointers = (ctypes.c_int64 * len(kernel.parameters)).from_address(pointers)
        counts = len(pointers), len(kernel.parameters)
        require(counts[0] == counts[1], "{} arguments are given for {}".format(*counts))
        words = [ctypes.c_int64.from_address(int(pointer)).value for pointer in pointers]
        for position, (word, (bits, _)) in enumerate(zip(words, kernel.parameters)):
            require(
                -(2 ** (bits - 1)) <= word < 2 ** (bits - 1), f"argument {position} is too wide"
            )
        own = len(kernel.source.types)
        require(not any(words[own:]), "Triton's own parameters are not null")
        return Launch(int(function), grid[0], words[:own])

    def _execute(self, launch):
        kernel = self._get("CUfunction", launch.function)
        pointers = [x for x, (_, is_one) in zip(launch.arguments, kernel.parameters) if is_one]
        reached = list(map(self._allocation_of, pointers))
        interpret(kernel.source, launch.blocks, launch.arguments, reached)

    def _cuLaunchKernel(self, function, *rest):
        shared_memory, stream, pointers, extra = rest[6:]
        require(not extra, "arguments are given twice")
        launch = self._launch(function, rest[:3], rest[3:6], shared_memory, pointers)
        self._get("CUstream", stream).append(functools.partial(self._execute, launch))

    def _node(self, x):
        grid, block = (x.gridDimX, x.gridDimY, x.gridDimZ), (x.blockDimX, x.blockDimY, x.blockDimZ)
        return self._launch(x.func, grid, block, x.sharedMemBytes, x.kernelParams)

    def _cuGraphCreate(self, flags):
        return self._new("CUgraph", {})

    def _cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        nodes = self._get("CUgraph", graph)
        require(count == len(dependencies), "the dependencies are miscounted")
        require(list(map(int, dependencies)) == list(nodes)[-1:], "kernels could run out of order")
        nodes[handle := next(self._handles)] = self._node(parameters)
        return real.CUgraphNode(handle)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new("CUgraphExec", (graph, dict(self._get("CUgraph", graph))))

    def _cuGraphExecKernelNodeSetParams(self, instance, node, parameters):
        graph, nodes = self._get("CUgraphExec", instance)
        require(int(node) in self._get("CUgraph", graph), "the node is not this graph's")
        launch = self._node(parameters)
        require(launch.function == nodes[int(node)].function, "a node's function changes")
        nodes[int(node)] = launch

    def _cuGraphLaunch(self, instance, stream):
        launches = self._get("CUgraphExec", instance)[1].values()
        self._get("CUstream", stream).extend(functools.partial(self._execute, x) for x in launches)

    def _cuEventCreate(self, flags):
        return self._new("CUevent", [])

    def _cuEventRecord(self, event, stream):
        times = self._get("CUevent", event)
        times.clear()
        self._get("CUstream", stream).append(lambda: times.append(next(self._handles)))

    def _cuEventElapsedTime(self, before, after):
        """A millisecond for each event."""
        times = self._get("CUevent", before), self._get("CUevent", after)
        require(all(times), "an event has not happened yet")
        return float(times[1][0] - times[0][0])

    _cuEventDestroy = functools.partialmethod(_drop, "CUevent")
    _cuGraphDestroy = functools.partialmethod(_drop, "CUgraph")
    _cuGraphExecDestroy = functools.partialmethod(_drop, "CUgraphExec")


def install(monkeypatch, **settings):
    """Make device="cuda" a new stand-in."""
    from benday.cuda import driver

    stand_in = StandIn(**settings)
    monkeypatch.setattr(driver, "bindings", lambda: stand_in)
    monkeypatch.setattr(driver, "compile_sources", stand_in.compile_sources)
    monkeypatch.setattr(driver, "_gpus", {})
    return stand_in
