"""The device interface on cuda-bindings' driver API."""

from __future__ import annotations

import array
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from partitioner.errors import DeviceError
from partitioner.kernels.device import NO_DRIVER, PER_THREAD_STREAM, GpuInfo, device_error

_NON_BLOCKING = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
_ARGUMENT_FORMATS: dict[type, str] = {
    np.int32: "i4x",
    np.float32: "f4x",
    np.int64: "q",
    np.uint64: "Q",
}


def _failure(status: Any, doing: str) -> DeviceError:
    return device_error(f"CUDA failed {doing} ({status.name})")


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    """Return a driver call's results, or raise on its status. Hot calls inline this check."""
    if result[0]:
        raise _failure(result[0], doing)
    return result[1] if len(result) == 2 else result[1:]


def _pointer_attribute(name: str, address: int) -> int | None:
    """Return an attribute of an address, or None for memory that CUDA does not know."""
    attribute = getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    status, value = driver.cuPointerGetAttribute(attribute, address)
    return None if status else int(value)


def describe(index: int) -> GpuInfo:
    try:
        status = driver.cuInit(0)[0]
    except Exception as error:  # the kind depends on the version of cuda-bindings
        raise DeviceError(NO_DRIVER) from error
    if status:
        raise device_error(f"no GPU is usable ({status.name})")
    count = _checked(driver.cuDeviceGetCount(), "to count the GPUs")
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU {index}: this process sees {count}")
    doing = "to describe the GPU"
    handle = _checked(driver.cuDeviceGet(index), doing)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(driver.cuDeviceGetAttribute(which, handle), doing))

    return GpuInfo(
        index,
        _checked(driver.cuDeviceGetName(256, handle), doing).split(b"\0")[0].decode(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        int(_checked(driver.cuDeviceTotalMem(handle), doing)),
        int(_checked(driver.cuDriverGetVersion(), doing)),
        attribute("MULTIPROCESSOR_COUNT"),
    )


def ignore_other_captures() -> None:
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    _checked(driver.cuThreadExchangeStreamCaptureMode(mode), "to set a thread's capture mode")


class BindingsDevice:
    has_graphs = takes_foreign_streams = True

    def __init__(self, index: int) -> None:
        self.info = describe(index)
        handle = _checked(driver.cuDeviceGet(index), "to find the GPU")
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(handle), "to open the GPU")

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context), "to enter the context")

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(_checked(driver.cuMemAlloc(size), f"to allocate {size:,} bytes of GPU memory"))

    def free(self, address: int) -> None:
        _checked(driver.cuMemFree(address), "to free GPU memory")

    def allocate_pinned(self, size: int) -> int:
        result = driver.cuMemHostAlloc(size, 0)
        return int(_checked(result, f"to allocate {size:,} bytes of pinned memory"))

    def free_pinned(self, address: int) -> None:
        _checked(driver.cuMemFreeHost(address), "to free pinned memory")

    def free_memory(self) -> int:
        return int(_checked(driver.cuMemGetInfo(), "to measure memory")[0])

    def mapped(self, address: int) -> int:
        host = int(driver.CUmemorytype.CU_MEMORYTYPE_HOST)
        if _pointer_attribute("MEMORY_TYPE", address) != host:
            return 0
        return _pointer_attribute("DEVICE_POINTER", address) or 0

    def reaches(self, address: int) -> bool:
        is_here = _pointer_attribute("DEVICE_ORDINAL", address) == self.info.index
        return is_here or bool(self.mapped(address))

    def may_run_on(self, stream: int) -> bool:
        if stream <= PER_THREAD_STREAM:
            return False
        flags = _checked(driver.cuStreamGetFlags(stream), "to use the stream that was given")
        return bool(flags & _NON_BLOCKING)

    def upload(self, target: int, source: int, size: int, stream: int) -> None:
        if status := driver.cuMemcpyHtoDAsync(target, source, size, stream)[0]:
            raise _failure(status, "to copy to the GPU")

    def download(self, target: int, source: int, size: int, stream: int) -> None:
        if status := driver.cuMemcpyDtoHAsync(target, source, size, stream)[0]:
            raise _failure(status, "to copy from the GPU")

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        _checked(driver.cuMemcpyDtoDAsync(target, source, size, stream), "to copy on the GPU")

    def create_stream(self) -> int:
        return int(_checked(driver.cuStreamCreate(_NON_BLOCKING), "to create a stream"))

    def destroy_stream(self, stream: int) -> None:
        _checked(driver.cuStreamDestroy(stream), "to destroy a stream")

    def synchronize(self, stream: int) -> None:
        _checked(driver.cuStreamSynchronize(stream), "while running")

    def synchronize_all(self) -> None:
        with self:
            _checked(driver.cuCtxSynchronize(), "while running")

    def follow(self, stream: int, other: int) -> None:
        event = self.create_event()
        try:
            self.record(event, other)
            self.follow_event(stream, event)
        finally:
            self.destroy_event(event)  # CUDA keeps it until the wait is over

    def create_event(self) -> int:
        flags = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return int(_checked(driver.cuEventCreate(flags), "to create an event"))

    def destroy_event(self, event: int) -> None:
        _checked(driver.cuEventDestroy(event), "to destroy an event")

    def record(self, event: int, stream: int) -> None:
        if status := driver.cuEventRecord(event, stream)[0]:
            raise _failure(status, "to record an event")

    def wait(self, event: int) -> None:
        if status := driver.cuEventSynchronize(event)[0]:
            raise _failure(status, "while running")

    def follow_event(self, stream: int, event: int) -> None:
        _checked(driver.cuStreamWaitEvent(stream, event, 0), "to order two streams")

    def load_module(self, image: bytes) -> int:
        return int(_checked(driver.cuModuleLoadData(image), "to load the kernels"))

    def unload_module(self, module: int) -> None:
        _checked(driver.cuModuleUnload(module), "to unload the kernels")

    def function(self, module: int, name: str) -> int:
        result = driver.cuModuleGetFunction(module, name.encode())
        return int(_checked(result, f"to find the kernel {name}"))

    def launch(
        self, function: int, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None:
        layout = "".join([_ARGUMENT_FORMATS[type(argument)] for argument in arguments])
        values = array.array("Q", struct.pack(layout, *arguments))
        start, count = values.buffer_info()
        pointers = array.array("Q", range(start, start + 8 * count, 8))
        result = driver.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers.buffer_info()[0], 0
        )
        _checked(result, "to launch a kernel")

    def begin_capture(self, stream: int) -> None:
        # Thread-local, so that other threads may allocate, and wait for streams of their own. In
        # every mode, a wait for the whole device fails meanwhile, and spoils the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(stream, mode), "to begin a capture")

    def end_capture(self, stream: int) -> int:
        graph = _checked(driver.cuStreamEndCapture(stream), "to capture a graph")
        try:
            return int(_checked(driver.cuGraphInstantiate(graph, 0), "to instantiate a graph"))
        finally:
            driver.cuGraphDestroy(graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        if status := driver.cuGraphLaunch(graph, stream)[0]:
            raise _failure(status, "to launch a graph")

    def destroy_graph(self, graph: int) -> None:
        _checked(driver.cuGraphExecDestroy(graph), "to destroy a graph")


open_device = functools.cache(BindingsDevice)
