"""The small interface through which everything else uses a GPU. Handles and addresses are ints."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Protocol

import numpy as np

from partitioner.errors import DeviceError, OptionError

NO_DRIVER = "no NVIDIA driver is installed"
BACKENDS = {
    "cuda-bindings": "partitioner.kernels.on_bindings",
    "pycuda": "partitioner.kernels.on_pycuda",
}
DRIVER_RELEASE = Path("/proc/driver/nvidia/version")
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's handles for the default streams

# How the driver, pycuda and TensorRT say that memory is short, or another thread is capturing.
_TRANSIENT = re.compile(
    r"out.?of.?memory|cuda ?error:? 2\b|bad_alloc|failed_allocation|could not be allocated"
    r"|allocation failed|failed to m?alloc"
    r"|stream_capture|stream is capturing|during capture",
    re.IGNORECASE,
)


class TransientFailure(DeviceError):
    """Trouble that a later attempt need not meet: a lack of memory, or another thread's capture."""


class DeadContext(DeviceError):
    """A sticky error, such as an illegal address. CUDA refuses all work until the process ends."""


class ForkedAfterInit(DeviceError):
    """CUDA was started before this process was forked, and so refuses all of its calls."""


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    capability: int  # 86 for 8.6
    memory: int
    driver: int  # the newest CUDA that it supports: 13000 for 13.0
    multiprocessors: int

    @property
    def cuda(self) -> str:
        return f"{self.driver // 1000}.{self.driver % 1000 // 10}"


class Device(Protocol):
    """A GPU's primary context, which TensorRT, torch and CuPy also use.

    Every call belongs inside `with device:`, which makes the context current on this thread.
    Failures raise `DeviceError`. The context is kept for the life of the process, since TensorRT's
    objects and the caller's arrays may outlive whoever opened it.
    """

    info: GpuInfo
    has_graphs: bool
    takes_foreign_streams: bool  # if not, only `follow` takes one

    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def allocate_pinned(self, size: int) -> int: ...
    def free_pinned(self, address: int) -> None: ...
    def free_memory(self) -> int: ...
    def mapped(self, address: int) -> int:
        """Return the GPU's address for a host address, or 0 if it is not known to be pinned."""

    def reaches(self, address: int) -> bool:
        """Whether the GPU may access an address. False if known to be neither its nor pinned."""

    def may_run_on(self, stream: int) -> bool:
        """Whether engines may use this stream of the caller's, in place of ours.

        On a default stream, TensorRT waits for the whole GPU. And while TensorRT-RTX captures a
        blocking one, every thread's use of the default stream fails.
        """

    def upload(self, target: int, source: int, size: int, stream: int) -> None: ...
    def download(self, target: int, source: int, size: int, stream: int) -> None: ...
    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    def create_stream(self) -> int: ...
    def destroy_stream(self, stream: int) -> None: ...
    def synchronize(self, stream: int) -> None: ...
    def follow(self, stream: int, other: int) -> None:
        """Order later work on `stream` after the work now on `other`, which may be foreign."""

    def create_event(self) -> int: ...
    def destroy_event(self, event: int) -> None: ...
    def record(self, event: int, stream: int) -> None: ...
    def wait(self, event: int) -> None: ...
    def follow_event(self, stream: int, event: int) -> None:
        """Order later work on `stream` after the event's latest record. The host goes on."""

    def load_module(self, image: bytes) -> int: ...
    def unload_module(self, module: int) -> None: ...
    def function(self, module: int, name: str) -> int: ...
    def launch(
        self, function: int, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None: ...

    def begin_capture(self, stream: int) -> None: ...
    def end_capture(self, stream: int) -> int:
        """Return the captured graph, ready to launch. The capture ends even if this raises."""

    def launch_graph(self, graph: int, stream: int) -> None: ...
    def destroy_graph(self, graph: int) -> None: ...


def is_transient(vendor_message: str) -> bool:
    """Whether a message of CUDA or TensorRT describes a `TransientFailure`."""
    return _TRANSIENT.search(vendor_message) is not None


def device_error(vendor_message: str, *, remedy: str = "") -> DeviceError:
    """Return the right type of error for a message that quotes CUDA or TensorRT."""
    if "CUDA_ERROR_NOT_INITIALIZED" in vendor_message:  # we always initialise it first
        return ForkedAfterInit(
            vendor_message, remedy="fork before CUDA is first used, or use spawn"
        )
    kind = TransientFailure if is_transient(vendor_message) else DeviceError
    return kind(vendor_message, remedy=remedy)


def sticky_error(device: Device) -> DeadContext | None:
    """Return the error that has broken the CUDA context, or None. It tries a call that is safe."""
    try:
        with device:
            device.free_memory()
    except DeviceError as error:
        if not isinstance(error, TransientFailure):
            return DeadContext(
                f"the CUDA context of the {device.info.name} has failed for good: {error}",
                remedy="restart the process",
            )
    return None


@contextlib.contextmanager
def releasing(device: Device) -> Iterator[None]:
    """Enter the device to release resources, and go ahead even if that fails."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(DeviceError):
            stack.enter_context(device)
        yield


def open_device(index: int, backend: str = "cuda-bindings") -> Device:
    device: Device = _backend(backend).open_device(index)
    return device


def gpu_info(index: int) -> GpuInfo:
    """Describe a GPU without creating a context."""
    info: GpuInfo = _backend("cuda-bindings").describe(index)
    return info


def gpu_identity(info: GpuInfo) -> str:
    """Return all that is known of the GPU and its driver, on which a comparison of numbers rests.

    CUDA tells only the driver's CUDA version. Linux also tells its release.
    """
    release = ""
    with contextlib.suppress(OSError):
        release = DRIVER_RELEASE.read_text("utf-8")
    return repr((info.name, info.capability, info.multiprocessors, info.driver, release))


def synchronize_gpu(index: int) -> None:
    """Wait for all of a GPU's streams. That fails while any thread captures a graph."""
    _backend("cuda-bindings").open_device(index).synchronize_all()


def ignore_other_captures() -> None:
    """Let this thread allocate during another's graph capture, without failing or spoiling it."""
    _backend("cuda-bindings").ignore_other_captures()


def _backend(name: str) -> ModuleType:
    if name not in BACKENDS:
        raise OptionError(f"backend is {name!r}; choose from {', '.join(BACKENDS)}")
    if name == "cuda-bindings" and BACKENDS[name] not in sys.modules:
        _require_driver()
    try:
        return importlib.import_module(BACKENDS[name])
    except ImportError as error:
        raise DeviceError(f"{name} cannot be imported ({error})") from error


def _require_driver() -> None:
    """Fail before the bindings' slow import, since many builds run on machines with no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(NO_DRIVER) from error
