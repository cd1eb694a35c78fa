"""The steps that drive the GPU: runs of operations, waits, and the caller's device arrays."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from partitioner.collector import collector_paused
from partitioner.engines.runner import Context
from partitioner.errors import DeviceError
from partitioner.kernels.arrays import DeviceArray, Foreign
from partitioner.kernels.memory import Memory
from partitioner.runtime.gpu_ops import Download, EngineOp, Op, Upload
from partitioner.runtime.record import Record, Span
from partitioner.runtime.slots import Slot

GRAPHS_PER_SEGMENT = 8
_RUNS_BEFORE_CAPTURE = 3  # the first runs compile kernels and grow buffers
_IDLE_RUNS = 1000  # a full cache drops a graph only after this long, so it cannot thrash
_COUNTED_SHAPES = 256


@dataclass(slots=True)
class _Graph:
    handle: int
    shapes: list[tuple[Slot, tuple[int, ...]]]
    contexts: list[tuple[EngineOp, Context | None]]
    used: int


class Segment:
    """Operations with no host step between them. For a recurring shape, they replay as a graph."""

    def __init__(self, memory: Memory, number: int, use_graphs: bool) -> None:
        self.number, self._memory = number, memory
        self.ops: list[Op] = []
        self.event = 0  # recorded at the end, if something waits for it
        self._use_graphs = use_graphs
        self._uploads: list[Upload] = []
        self._engines: list[EngineOp] = []
        self._downloaded: list[Slot] = []
        self._given: list[Slot] = []  # their shapes decide all the others
        self._graphs: dict[Any, _Graph] = {}
        self._counts: Counter[Any] = Counter()
        self._epoch = self._runs = 0
        self._latest: _Graph | None = None

    def add(self, op: Op) -> None:
        written = {slot for earlier in self.ops for slot in earlier.writes}
        self._given += [
            slot for slot in op.reads if slot not in written and slot not in self._given
        ]
        self.ops.append(op)
        self._use_graphs &= op.may_capture
        if isinstance(op, Upload):
            self._uploads.append(op)
            self._given.append(op.slot)
        elif isinstance(op, Download):
            self._downloaded.append(op.slot)
        elif isinstance(op, EngineOp):
            self._engines.append(op)

    def run(self, record: Record) -> None:
        memory = self._memory
        for upload in self._uploads:
            upload.stage()
        if self._use_graphs:
            self._run_or_replay(record)
        else:
            self._queue(record)
        if self.event:
            memory.device.record(self.event, memory.stream)

    def trace(self, record: Record, spans: list[Span]) -> None:
        self._latest = None
        for op in self.ops:
            start = time.perf_counter()
            if isinstance(op, Upload):
                op.stage()
            op.run(record)
            self._memory.synchronize()
            spans.append(Span(op.kind, op.name, start, time.perf_counter()))

    def drop_graphs(self) -> None:
        for key in list(self._graphs):
            self._drop(key)
        self._counts.clear()

    def _run_or_replay(self, record: Record) -> None:
        memory = self._memory
        if self._epoch != memory.epoch:  # a buffer has moved
            self._epoch = memory.epoch
            self.drop_graphs()
        self._runs += 1
        key = tuple([slot.shape for slot in self._given])
        graph = self._graphs.get(key)
        if graph is None:
            self._latest = None
            if self._is_due(key):
                self._run_and_capture(key, record)
            else:
                self._queue(record)
            return
        if graph is not self._latest:
            self._latest = graph
            for slot, shape in graph.shapes:
                slot.shape = shape
            for op in self.ops:
                op.forget()
        for slot in self._downloaded:
            slot.host = slot.pinned_view(slot.shape)
        graph.used = self._runs
        memory.device.launch_graph(graph.handle, memory.stream)

    def _is_due(self, key: Any) -> bool:
        """Whether this run should end in a capture. If so, there is now room for it."""
        if len(self._counts) > _COUNTED_SHAPES:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] != _RUNS_BEFORE_CAPTURE or not (self._engines or len(self.ops) > 1):
            return False
        if len(self._graphs) == GRAPHS_PER_SEGMENT:
            oldest = min(self._graphs, key=lambda other: self._graphs[other].used)
            if self._runs - self._graphs[oldest].used < _IDLE_RUNS:
                del self._counts[key]
                return False
            self._drop(oldest)
        return True

    def _run_and_capture(self, key: Any, record: Record) -> None:
        handle = None
        try:
            for engine in self._engines:
                engine.before_capture()
            self._queue(record)
            if self._epoch == self._memory.epoch and all(op.can_capture() for op in self.ops):
                handle = self._capture(record)
        finally:
            contexts = [(engine, engine.lend_context()) for engine in self._engines]
            for engine, context in contexts if handle is None else ():
                engine.return_context(context)
        if handle is not None:
            del self._counts[key]
            shapes = [(slot, slot.shape) for op in self.ops for slot in op.writes]
            self._graphs[key] = _Graph(handle, shapes, contexts, self._runs)

    def _capture(self, record: Record) -> int | None:
        device, stream = self._memory.device, self._memory.stream
        device.synchronize(stream)  # the contexts must be idle
        try:
            with collector_paused():  # a finaliser that freed device memory would break the capture
                device.begin_capture(stream)
                try:
                    self._queue(record)
                except BaseException:
                    device.destroy_graph(device.end_capture(stream))
                    raise
                return device.end_capture(stream)
        except DeviceError:  # this call's work is done already, and later calls just queue it
            self._use_graphs = False
            self.drop_graphs()
            return None

    def _queue(self, record: Record) -> None:
        for op in self.ops:
            op.run(record)

    def _drop(self, key: Any) -> None:
        graph = self._graphs.pop(key)
        self._memory.device.destroy_graph(graph.handle)
        for op, context in graph.contexts:
            op.return_context(context)


class Wait:
    """Blocks the host until a segment, and so all before it, has finished."""

    def __init__(self, memory: Memory, segment: Segment) -> None:
        segment.event = segment.event or memory.event()
        self._wait, self._event = memory.device.wait, segment.event

    def run(self, record: Record) -> None:
        self._wait(self._event)

    def trace(self, record: Record, spans: list[Span]) -> None:
        """A traced segment has finished already."""


class Import(Op):
    """Copies the caller's device array, so that its address and alignment never matter."""

    kind = "import"

    def __init__(self, memory: Memory, slot: Slot) -> None:
        super().__init__(memory, slot.name, (), [slot])

    def run(self, record: Record) -> None:
        (slot,), memory = self.writes, self.memory
        array: Foreign = slot.host
        slot.shape = array.shape
        slot.buffer.reserve(slot.nbytes)
        if array.stream is not None:
            memory.device.follow(memory.stream, array.stream)
        if slot.nbytes:
            memory.device.copy(slot.buffer.address, array.address, slot.nbytes, memory.stream)


class Export(Op):
    """Copies a result into device memory that the caller then owns."""

    kind = "export"

    def __init__(self, memory: Memory, slot: Slot, result: Slot) -> None:
        super().__init__(memory, slot.name, [slot], ())
        self._result = result

    def run(self, record: Record) -> None:
        (slot,), memory = self.reads, self.memory
        array = self._result.host = DeviceArray(memory.device, slot.shape, slot.dtype)
        if slot.nbytes:
            memory.device.copy(array.address, slot.buffer.address, slot.nbytes, memory.stream)
