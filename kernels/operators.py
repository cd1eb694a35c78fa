"""Launches the kernels of NonZero, NonMaxSuppression and RoiAlign."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from numpy import uint64 as pointer

from partitioner.errors import BundleError
from partitioner.kernels.compiler import THREADS, Kernels
from partitioner.kernels.memory import Buffer, Memory

Shape = tuple[int, ...]

_NONZERO_TILE = THREADS * 8  # ITEMS in nonzero.cu
_NONZERO_ELEMENTS = {"bool": 0, "uint8": 0, "float32": 1, "int32": 2, "int64": 3}
_NMS_MARK_BYTES = 256 << 20


class NotCovered(Exception):
    """The kernel does not take these shapes, so the twin must run."""


class DeviceTensor(Protocol):
    buffer: Buffer
    shape: Shape
    dtype: np.dtype[Any]


class Operator:
    waits = True  # for the size of its result

    def __init__(self, kernels: Kernels, memory: Memory) -> None:
        self._kernels, self._memory = kernels, memory
        self._total = memory.buffer(pinned=True)

    def enqueue(self, inputs: Sequence[DeviceTensor], output: Buffer) -> Shape:
        """Queue the work, growing `output` to fit. Returns the shape of the result."""
        raise NotImplementedError

    def _launch(self, name: str, blocks: int, *arguments: np.generic) -> None:
        if blocks:
            self._kernels.launch(name, blocks, arguments, self._memory.stream)

    def _scratch(self, *sizes: int) -> list[np.uint64]:
        starts = np.cumsum([0, *(_blocks(size, 256) * 256 for size in sizes)]).tolist()
        self._memory.scratch.reserve(starts.pop())
        return [pointer(self._memory.scratch.address + start) for start in starts]

    def _offsets(self, counts: np.uint64, length: int) -> int:
        """Turn counts into offsets, and wait for their total."""
        memory, total = self._memory, self._total.view((), np.dtype(i64))
        self._launch("counts_to_offsets", 1, counts, i64(length))
        memory.device.download(self._total.address, int(counts) + 8 * length, 8, memory.stream)
        memory.synchronize()
        return int(total)


class NonZero(Operator):
    def enqueue(self, inputs: Sequence[DeviceTensor], output: Buffer) -> Shape:
        (x,) = inputs
        rank, size = len(x.shape), math.prod(x.shape)
        if not 1 <= rank <= 8:
            raise NotCovered(f"the NonZero kernel does not take rank {rank}")
        tiles = _blocks(size, _NONZERO_TILE)
        (counts,) = self._scratch(8 * (tiles + 1))
        data = pointer(x.buffer.address), i32(_NONZERO_ELEMENTS[x.dtype.name]), i64(size)
        self._launch("nonzero_count", tiles, *data, counts)
        found = self._offsets(counts, tiles)
        output.reserve(8 * rank * found)
        dims = map(i64, (*x.shape, *[1] * (8 - rank)))
        self._launch(
            "nonzero_write",
            found and tiles,
            *data,
            counts,
            i64(found),
            pointer(output.address),
            i32(rank),
            *dims,
        )
        return rank, found


class _NmsSettings(msgspec.Struct):
    limit: int
    overlap: float
    floor: float | None
    centred: bool


class NonMaxSuppression(Operator):
    def __init__(self, kernels: Kernels, memory: Memory, settings: _NmsSettings) -> None:
        super().__init__(kernels, memory)
        self._settings = settings

    def enqueue(self, inputs: Sequence[DeviceTensor], output: Buffer) -> Shape:
        (corners, scores), settings = inputs, self._settings
        if len(scores.shape) != 3 or corners.shape != (scores.shape[0], scores.shape[2], 4):
            raise NotCovered(
                f"boxes of shape {list(corners.shape)} do not fit scores of shape "
                f"{list(scores.shape)}"
            )
        batches, classes, boxes = scores.shape
        groups, words, tiles = batches * classes, _blocks(boxes, 64), _blocks(boxes, THREADS)
        if 8 * groups * boxes * words > _NMS_MARK_BYTES:
            raise NotCovered(
                f"{groups} groups of {boxes} boxes are more than the NonMaxSuppression kernel takes"
            )
        if not groups * boxes * settings.limit:
            output.reserve(0)
            return 0, 3
        sizes = (
            4 * groups * boxes,
            4 * groups,
            8 * groups * boxes * words,
            8 * groups * words,
            8 * (groups + 1),
        )
        order, candidates, marks, removed, counts = self._scratch(*sizes)
        floor = i32(settings.floor is not None), f32(settings.floor or 0)
        self._launch(
            "nms_rank",
            groups * tiles,
            pointer(scores.buffer.address),
            i32(boxes),
            i32(tiles),
            *floor,
            order,
            candidates,
        )
        layout = i64(groups), i32(classes), i32(boxes), i32(words)
        test = i32(settings.centred), f32(settings.overlap)
        self._launch(
            "nms_mark",
            _blocks(groups * boxes * words, THREADS),
            pointer(corners.buffer.address),
            order,
            candidates,
            *layout,
            *test,
            marks,
        )
        self._launch(
            "nms_sweep",
            groups,
            marks,
            candidates,
            i32(boxes),
            i32(words),
            i32(settings.limit),
            removed,
            order,
            counts,
        )
        found = self._offsets(counts, groups)
        output.reserve(24 * found)
        self._launch(
            "nms_write", groups, order, counts, i32(classes), i32(boxes), pointer(output.address)
        )
        return found, 3


class _RoiSettings(msgspec.Struct):
    batches: list[int] | None  # if they are constant
    height: int
    width: int
    sampling: int
    scale: float
    half_pixel: bool
    maximum: bool


class RoiAlign(Operator):
    waits = False

    def __init__(self, kernels: Kernels, memory: Memory, settings: _RoiSettings) -> None:
        super().__init__(kernels, memory)
        self._settings, self._batches = settings, memory.buffer()
        if settings.batches is not None:
            memory.write(self._batches, np.array(settings.batches, i64))

    def enqueue(self, inputs: Sequence[DeviceTensor], output: Buffer) -> Shape:
        (features, regions, *given), settings = inputs, self._settings
        batches, count = (
            (given[0].buffer, given[0].shape)
            if given
            else (self._batches, (len(settings.batches or ()),))
        )
        if (
            len(features.shape) != 4
            or not all(features.shape[2:])
            or regions.shape != (*count, 4)
            or len(count) != 1
        ):
            raise NotCovered(
                f"regions of shape {list(regions.shape)} do not fit the other inputs of RoiAlign"
            )
        shape = count[0], features.shape[1], settings.height, settings.width
        size = math.prod(shape)
        output.reserve(4 * size)
        self._launch(
            "roi_align",
            _blocks(size, THREADS),
            *(pointer(buffer.address) for buffer in (features.buffer, regions.buffer, batches)),
            i64(size),
            *map(i32, (*features.shape, settings.height, settings.width, settings.sampling)),
            f32(settings.scale),
            i32(settings.half_pixel),
            i32(settings.maximum),
            pointer(output.address),
        )
        return shape


def make_operator(
    op: str, settings: Mapping[str, Any], kernels: Kernels, memory: Memory
) -> Operator:
    try:
        if op == "NonMaxSuppression":
            return NonMaxSuppression(kernels, memory, msgspec.convert(settings, _NmsSettings))
        if op == "RoiAlign":
            return RoiAlign(kernels, memory, msgspec.convert(settings, _RoiSettings))
    except msgspec.ValidationError as error:
        raise BundleError(
            f"the settings of a {op} kernel are damaged ({error}); build the bundle again"
        ) from error
    if op != "NonZero":
        raise BundleError(f"this partitioner has no kernel for {op}; upgrade it")
    return NonZero(kernels, memory)


def _blocks(count: int, each: int) -> int:
    return -(-count // each)
