"""A strict simulated GPU, behind stand-ins for cuda-bindings' driver module and for pycuda.

Work is deferred until the host waits for it, and then only as far as the wait demands. New memory
is poisoned. Anything that a real GPU might silently get wrong raises `Fault`.
"""

import bisect
import ctypes
import itertools
import threading
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

POISON = 0xCB
OK = real.CUresult.CUDA_SUCCESS


class Fault(AssertionError):
    """The product misused the GPU. It is no `DeviceError`, so nothing falls back on it."""


class Refusal(Exception):
    """An error that the driver would report."""


class Allocation:
    def __init__(self, size, pinned):
        self.size, self.pinned, self.live = size, pinned, True
        self.storage = np.full(size + 512, POISON, np.uint8)
        # Pinned memory is deliberately aligned no better than it has to be.
        self.address = -(-self.storage.ctypes.data // 256) * 256 + (64 if pinned else 0)


class Stream:
    def __init__(self):
        self.work, self.queued, self.done, self.captured = deque(), 0, 0, None


class Gpu:
    def __init__(self, capability=86):
        self.capability, self.limit, self.lock = capability, None, threading.RLock()
        self.counts, self.failures = Counter(), {}
        self.allocations, self.starts, self.handles = {}, [], {}
        self._numbers, self._local = itertools.count(1000), threading.local()
        self._freed = deque(maxlen=64)  # kept, so that a stale address is not at once valid again
        self.kernels = None

    @property
    def leaks(self):
        return [*self.allocations.values(), *self.handles.values()]

    @property
    def bytes_in_use(self):
        return sum(allocation.size for allocation in self.allocations.values())

    def call(self, name, unsafe_in_capture=False):
        if not getattr(self._local, "depth", 0):
            raise Fault(f"{name} with no current context")
        if unsafe_in_capture and getattr(self._local, "capturing", False):
            raise Fault(f"{name} during a capture")
        self.counts[name] += 1
        if name in self.failures:
            raise Refusal(self.failures[name])

    def enter(self, step):
        self._local.depth = getattr(self._local, "depth", 0) + step

    def hold(self, item):
        self.handles[handle := next(self._numbers)] = item
        return handle

    def release(self, handle):
        self.call("release")
        if isinstance(item := self.handles.pop(handle), Stream) and item.work:
            raise Fault("a stream was destroyed with work queued")

    def allocate(self, size, pinned=False):
        self.call("allocate", unsafe_in_capture=True)
        if size <= 0:
            raise Refusal(real.CUresult.CUDA_ERROR_INVALID_VALUE)
        if self.limit is not None and self.bytes_in_use + size > self.limit:
            raise Refusal(real.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        allocation = Allocation(size, pinned)
        self.allocations[allocation.address] = allocation
        bisect.insort(self.starts, allocation.address)
        return allocation.address

    def free(self, address, pinned=False):
        self.call("free", unsafe_in_capture=True)
        if address not in self.allocations or self.allocations[address].pinned != pinned:
            raise Fault("a free of something that is not allocated")
        self.starts.remove(address)
        self._freed.append(allocation := self.allocations.pop(address))
        allocation.live = False
        allocation.storage[:] = POISON

    def span(self, address, size, pinned=False):
        """A function that gives the bytes, and that fails once they have been freed."""
        index = bisect.bisect_right(self.starts, address) - 1
        allocation = self.allocations[self.starts[index]] if index >= 0 else None
        if allocation is None or address + size > allocation.address + allocation.size:
            raise Fault(f"{size} bytes at {address:#x} are out of bounds, or freed")
        if allocation.pinned != pinned:
            raise Fault("host memory was passed for device memory, or the reverse")
        start = address - allocation.storage.ctypes.data

        def read():
            if not allocation.live:
                raise Fault("memory was freed while queued work still used it")
            return allocation.storage[start : start + size]

        return read

    def host_span(self, address, size):
        index = bisect.bisect_right(self.starts, address) - 1
        near = self.allocations[self.starts[index]] if index >= 0 else None
        if near is not None and address < near.address + near.size:
            return self.span(address, size, pinned=True)
        self.counts["pageable"] += 1
        return lambda: np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def enqueue(self, stream, work, counted=""):
        queue = self.handles[stream]
        if queue.captured is not None:
            queue.captured.append((work, counted))
            return
        queue.work.append(work)
        queue.queued += 1
        self.counts[f"ran {counted}"] += 1

    def transfer(self, kind, target, source, size, stream):
        self.call(kind)
        write = self.host_span(target, size) if kind == "download" else self.span(target, size)
        read = self.host_span(source, size) if kind == "upload" else self.span(source, size)
        self.enqueue(stream, lambda: np.copyto(write(), read()), kind)

    def drain(self, queue, until=None):
        while queue.work and (until is None or queue.done < until):
            queue.done += 1
            queue.work.popleft()()

    def synchronize(self, stream):
        self.call("synchronize", unsafe_in_capture=True)
        self.drain(self.handles[stream])

    def record(self, event, stream):
        self.call("record", unsafe_in_capture=True)
        self.handles[event][:] = self.handles[stream], self.handles[stream].queued

    def wait(self, event):
        self.call("wait", unsafe_in_capture=True)
        if not self.handles[event]:
            raise Fault("a wait for an event that was never recorded")
        self.drain(*self.handles[event])

    def stream_wait(self, stream, event):
        self.call("stream_wait")
        point = list(self.handles[event])
        self.enqueue(stream, lambda: self.drain(*point))

    def begin_capture(self, stream):
        self.call("begin_capture")
        self.handles[stream].captured, self._local.capturing = [], True

    def end_capture(self, stream):
        queue, self._local.capturing = self.handles[stream], False
        captured, queue.captured = queue.captured, None
        self.call("end_capture")
        return self.hold(captured)

    def launch_graph(self, graph, stream):
        self.call("launch_graph")
        for work, counted in self.handles[graph]:
            self.enqueue(stream, work, counted)

    def load_module(self, image):
        self.call("load_module")
        if bytes(image[:4]) != b"\x7fELF":
            raise Fault("the image is not a cubin")
        return self.hold("module")

    def launch(self, name, blocks, threads, values, stream):
        """`values` holds the bytes of each argument."""
        self.call("launch")
        if blocks <= 0:
            raise Refusal(real.CUresult.CUDA_ERROR_INVALID_VALUE)
        kinds = self.kernels.parameters[name]
        if [len(value) for value in values] != [abs(size) for size in kinds]:
            raise Fault(f"the arguments of {name} have the wrong sizes")
        used = [
            self.span(int.from_bytes(v, "little"), 1)
            for v, size in zip(values, kinds, strict=True)
            if size < 0
        ]

        def work():
            owners = [read().base for read in used]
            self.kernels.run(name, blocks, threads, values)
            for allocation in self.allocations.values():
                if any(allocation.storage is owner for owner in owners):
                    start = allocation.address - allocation.storage.ctypes.data
                    margins = (
                        allocation.storage[:start],
                        allocation.storage[start + allocation.size :],
                    )
                    if any((margin != POISON).any() for margin in margins):
                        raise Fault(f"{name} wrote out of bounds")

        self.enqueue(stream, work, "kernel")


def fake_driver(gpu):
    """Only names that the real module has can be given, and only these can be called."""
    major = real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    names = []

    def function(module, name):
        names.append(name.decode())
        return len(names) - 1

    def launch(kernel, blocks, _y, _z, threads, _ty, _tz, _shared, stream, pointers, _extra):
        sizes = gpu.kernels.parameters[names[kernel]]
        addresses = (ctypes.c_uint64 * len(sizes)).from_address(pointers)
        values = [
            ctypes.string_at(address, abs(size))
            for address, size in zip(addresses, sizes, strict=True)
        ]
        gpu.launch(names[kernel], blocks, threads, values, stream)

    calls = {
        "cuInit": lambda flags: None,
        "cuDeviceGetCount": lambda: 1,
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": lambda name, _: divmod(gpu.capability, 10)[name != major],
        "cuDeviceGetName": lambda size, _: b"Simulated GPU".ljust(size, b"\0"),
        "cuDeviceTotalMem": lambda _: 8 << 30,
        "cuDriverGetVersion": lambda: 13000,
        "cuDevicePrimaryCtxRetain": lambda _: 1,
        "cuCtxPushCurrent": lambda _: gpu.enter(1),
        "cuCtxPopCurrent": lambda: gpu.enter(-1),
        "cuMemAlloc": gpu.allocate,
        "cuMemFree": gpu.free,
        "cuMemHostAlloc": lambda size, flags: gpu.allocate(size, pinned=True),
        "cuMemFreeHost": lambda address: gpu.free(address, pinned=True),
        "cuMemGetInfo": lambda: ((8 << 30) - gpu.bytes_in_use, 8 << 30),
        "cuMemcpyHtoDAsync": lambda *args: gpu.transfer("upload", *args),
        "cuMemcpyDtoHAsync": lambda *args: gpu.transfer("download", *args),
        "cuMemcpyDtoDAsync": lambda *args: gpu.transfer("copy", *args),
        "cuStreamCreate": lambda flags: gpu.hold(Stream()),
        "cuStreamDestroy": gpu.release,
        "cuStreamSynchronize": gpu.synchronize,
        "cuStreamWaitEvent": lambda stream, event, flags: gpu.stream_wait(stream, event),
        "cuEventCreate": lambda flags: gpu.hold([]),
        "cuEventDestroy": gpu.release,
        "cuEventRecord": gpu.record,
        "cuEventSynchronize": gpu.wait,
        "cuModuleLoadData": gpu.load_module,
        "cuModuleUnload": gpu.release,
        "cuModuleGetFunction": function,
        "cuLaunchKernel": launch,
        "cuStreamBeginCapture": lambda stream, mode: gpu.begin_capture(stream),
        "cuStreamEndCapture": gpu.end_capture,
        "cuGraphInstantiate": lambda graph, flags: gpu.hold(list(gpu.handles[graph])),
        "cuGraphDestroy": gpu.release,
        "cuGraphLaunch": gpu.launch_graph,
        "cuGraphExecDestroy": gpu.release,
    }

    def wrapped(call):
        def method(*args):
            with gpu.lock:
                try:
                    result = call(*args)
                except Refusal as refusal:
                    return refusal.args[0], None
            return (
                (OK,)
                if result is None
                else (OK, *result)
                if isinstance(result, tuple)
                else (OK, result)
            )

        return method

    enums = ("CUdevice_attribute", "CUstream_flags", "CUevent_flags", "CUstreamCaptureMode")
    assert all(hasattr(real, name) for name in calls)
    return SimpleNamespace(
        **{n: wrapped(c) for n, c in calls.items()}, **{n: getattr(real, n) for n in enums}
    )


def fake_pycuda(gpu):
    """The part of `pycuda.driver` that the product uses. Objects free themselves, as pycuda's do."""

    class Error(Exception):
        pass

    def locked(call):
        def method(*args, **keywords):
            with gpu.lock:
                try:
                    return call(*args, **keywords)
                except Refusal as refusal:
                    raise Error(refusal.args[0].name) from None

        return method

    class Held:
        def __del__(self):
            gpu.handles.pop(self.handle)

    class PyStream(Held):
        def __init__(self, flags):
            self.handle = gpu.hold(Stream())

        synchronize = locked(lambda self: gpu.synchronize(self.handle))

    class Event(Held):
        def __init__(self, flags):
            self.handle = gpu.hold([])

        record = locked(lambda self, stream: gpu.record(self.handle, stream.handle))
        synchronize = locked(lambda self: gpu.wait(self.handle))

    class Module(Held):
        def __init__(self, image):
            self.handle = gpu.load_module(image)

        def get_function(self, name):
            return locked(
                lambda *values, block, grid, stream: gpu.launch(
                    name, grid[0], block[0], [v.tobytes() for v in values], stream.handle
                )
            )

    class Memory:
        def __init__(self, size, pinned=False):
            self.address, self.pinned = gpu.allocate(size, pinned), pinned
            self.__array_interface__ = {
                "data": (self.address, False),
                "shape": (size,),
                "typestr": "|u1",
                "version": 3,
            }

        def __int__(self):
            return self.address

        free = locked(lambda self: gpu.free(self.address, self.pinned))

    def drain_all():
        for item in list(gpu.handles.values()):
            if isinstance(item, Stream):
                gpu.drain(item)

    class Device:
        count = staticmethod(lambda: 1)

        def __init__(self, index):
            self.name = lambda: "Simulated GPU"
            self.compute_capability = lambda: divmod(gpu.capability, 10)
            self.total_memory = lambda: 8 << 30
            self.retain_primary_context = lambda: SimpleNamespace(push=lambda: gpu.enter(1))

    return SimpleNamespace(
        Error=Error,
        init=lambda: None,
        get_driver_version=lambda: 13000,
        Device=Device,
        Context=SimpleNamespace(pop=lambda: gpu.enter(-1), synchronize=locked(drain_all)),
        Stream=PyStream,
        Event=Event,
        event_flags=SimpleNamespace(DISABLE_TIMING=2),
        mem_alloc=locked(Memory),
        pagelocked_empty=locked(lambda size, dtype: np.asarray(Memory(size, pinned=True))),
        mem_get_info=lambda: ((8 << 30) - gpu.bytes_in_use, 8 << 30),
        memcpy_htod_async=locked(
            lambda to, host, s: gpu.transfer(
                "upload", to, ctypes.addressof(host), len(host), s.handle
            )
        ),
        memcpy_dtoh_async=locked(
            lambda host, source, s: gpu.transfer(
                "download", ctypes.addressof(host), source, len(host), s.handle
            )
        ),
        memcpy_dtod_async=locked(
            lambda to, source, size, s: gpu.transfer("copy", to, source, size, s.handle)
        ),
        module_from_buffer=locked(Module),
    )
