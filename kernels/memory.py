"""A stream, and the buffers that work on it uses."""

from __future__ import annotations

import contextlib
import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partitioner.errors import DeviceError
from partitioner.kernels.device import Device

_ALIGNMENT = 256  # TensorRT's; it also wants an address for an empty tensor
_GROWTH = 1.5


class Memory:
    """Owns a stream with its buffers and events. `epoch` changes whenever a buffer moves."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream, self.epoch = device, device.create_stream(), 0
        self._buffers: list[Buffer] = []
        self._events: list[int] = []
        self.scratch = self.buffer()  # work on one stream never overlaps, so it can share

    def buffer(self, *, pinned: bool = False) -> Buffer:
        self._buffers.append(Buffer(self, pinned))
        return self._buffers[-1]

    def event(self) -> int:
        self._events.append(self.device.create_event())
        return self._events[-1]

    def synchronize(self) -> None:
        self.device.synchronize(self.stream)

    def read(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A blocking copy, for paths that are not hot."""
        array = np.empty(shape, dtype)
        if array.size:
            self.device.download(array.ctypes.data, address, array.nbytes, self.stream)
        self.synchronize()
        return array

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """A blocking copy, for paths that are not hot."""
        array = np.asarray(array, order="C")
        buffer.reserve(array.nbytes)
        if array.size:
            self.device.upload(buffer.address, array.ctypes.data, array.nbytes, self.stream)
        self.synchronize()

    def close(self) -> None:
        """Frees all that it can, even after the GPU has failed."""
        with contextlib.suppress(DeviceError):
            self.synchronize()
        for buffer in self._buffers:
            with contextlib.suppress(DeviceError):
                buffer.release()
        with contextlib.suppress(DeviceError):
            for event in self._events:
                self.device.destroy_event(event)
            self.device.destroy_stream(self.stream)


class Buffer:
    """Grows on demand, and loses its contents when it does."""

    __slots__ = ("_allocation", "_memory", "_pinned", "address", "size")

    def __init__(self, memory: Memory, pinned: bool) -> None:
        self._memory, self._pinned = memory, pinned
        self._allocation = self.address = self.size = 0

    def reserve(self, size: int, alignment: int = _ALIGNMENT) -> None:
        if size <= self.size and self.address and not self.address % alignment:
            return
        memory, device = self._memory, self._memory.device
        size = max(size, int(self.size * _GROWTH), _ALIGNMENT)
        if self.address:
            memory.synchronize()  # queued work may still use it
            memory.epoch += 1
            self.release()
        slack = alignment if self._pinned or alignment > _ALIGNMENT else 0
        self._allocation = (device.allocate_pinned if self._pinned else device.allocate)(
            size + slack
        )
        self.address, self.size = -(-self._allocation // alignment) * alignment, size

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A pinned buffer as an array, which is valid until the buffer next grows."""
        self.reserve(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, (ctypes.c_uint8 * self.size).from_address(self.address))  # type: ignore[arg-type]

    def release(self) -> None:
        allocation, device = self._allocation, self._memory.device
        self._allocation = self.address = self.size = 0
        if allocation:
            (device.free_pinned if self._pinned else device.free)(allocation)
