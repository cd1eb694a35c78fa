"""The steps that drive the GPU: runs of operations, waits, and the caller's device arrays."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any

from partitioner.collector import collector_paused
from partitioner.engines.runner import Context
from partitioner.errors import DeviceError
from partitioner.kernels.arrays import DeviceArray, Foreign
from partitioner.kernels.memory import Memory
from partitioner.runtime.gpu_ops import Download, EngineOp, Op, Upload
from partitioner.runtime.record import Record, Span, Warner
from partitioner.runtime.slots import Slot


@dataclass(slots=True)
class _Graph:
    handle: int
    reads: list[tuple[Slot, int]]  # what earlier segments leave on the GPU, and where
    writes: list[tuple[Slot, tuple[int, ...]]]  # with their shapes
    contexts: list[Context]


class Segment:
    """Operations with no host step between them. For a warmed-up shape, they replay as a graph.

    While any stream is being captured, a wait for the whole device fails on every thread. That
    would break the caller's own CUDA code, so an ordinary call never captures.
    """

    def __init__(self, memory: Memory, number: int, use_graphs: bool, warn: Warner) -> None:
        self.number, self._memory, self._warn = number, memory, warn
        self.ops: list[Op] = []
        self.event = 0  # recorded at the end, if something waits for it
        self._use_graphs = use_graphs
        self._uploads: list[Upload] = []
        self._engines: list[EngineOp] = []
        self._downloaded: list[Slot] = []
        self._given: list[Slot] = []  # their shapes decide all the others
        self._graphs: dict[Any, _Graph] = {}
        self._latest: _Graph | None = None  # the slots are as it leaves them,
        self._epoch = 0  # unless a buffer has moved since this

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
        if self._graphs or record.may_capture:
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
        """The stream must be idle."""
        while self._graphs:
            _, graph = self._graphs.popitem()
            with contextlib.suppress(DeviceError):
                self._memory.device.destroy_graph(graph.handle)
            for context in graph.contexts:
                context.close()

    def retire_failed_engines(self) -> None:
        """The stream must be idle."""
        for engine in self._engines:
            if engine.has_failed:
                self.drop_graphs()
                engine.close()

    def _run_or_replay(self, record: Record) -> None:
        memory = self._memory
        key = tuple([slot.shape for slot in self._given])
        graph = self._graphs.get(key)
        if graph is not None and (
            (graph is self._latest and self._epoch == memory.epoch) or self._restore(graph)
        ):
            for slot in self._downloaded:
                slot.host = slot.pinned_view(slot.shape)
            memory.device.launch_graph(graph.handle, memory.stream)
            return
        self._latest = None
        if graph is None and record.may_capture and self._gains_from_a_graph():
            self._run_and_capture(key, record)
        else:
            self._queue(record)

    def _restore(self, graph: _Graph) -> bool:
        """Set the slots as the graph leaves them. False if an input is not where it reads it."""
        if any(slot.buffer.address != address for slot, address in graph.reads):
            return False
        for slot, shape in graph.writes:
            slot.shape = shape
            slot.buffer.reserve(slot.nbytes)  # back to the allocation that was captured
        for op in self.ops:
            op.forget()
        self._latest, self._epoch = graph, self._memory.epoch
        return True

    def _gains_from_a_graph(self) -> bool:
        if not self._use_graphs or any(engine.has_failed for engine in self._engines):
            return False
        return bool(self._engines) or len(self.ops) > 1

    def _run_and_capture(self, key: Any, record: Record) -> None:
        """The run does this call's work, and readies the contexts. The capture only records."""
        memory, handle = self._memory, None
        try:
            ready, epoch = self._make_contexts(), memory.epoch
            self._queue(record)
            memory.synchronize()  # the contexts must be idle
            for engine in self._engines:
                if ready and engine.capture_failure is not None:
                    ready = False
                    self._warn_of(engine.capture_failure)
            if ready and epoch == memory.epoch and all(op.can_capture() for op in self.ops):
                handle = self._capture(record)
        finally:
            contexts = self._take_contexts(captured=handle is not None)
        if handle is not None:
            memory.keep_allocations()
            writes = {slot: slot.shape for op in self.ops for slot in op.writes}
            reads = [(slot, slot.buffer.address) for slot in self._given if slot not in writes]
            self._graphs[key] = _Graph(handle, reads, list(writes.items()), contexts)

    def _make_contexts(self) -> bool:
        try:
            for engine in self._engines:
                engine.before_capture()
        except DeviceError as error:
            self._take_contexts(captured=False)
            self._warn_of(error)
            return False
        return True

    def _take_contexts(self, captured: bool) -> list[Context]:
        """Those that were made for the graph. With no graph to keep them, they are closed."""
        contexts = [c for engine in self._engines if (c := engine.after_capture(captured))]
        if contexts and not captured:
            with contextlib.suppress(DeviceError):
                self._memory.synchronize()
            while contexts:
                contexts.pop().close()
        return contexts

    def _capture(self, record: Record) -> int | None:
        device, stream = self._memory.device, self._memory.stream
        try:
            with collector_paused():  # a finaliser that freed device memory would break the capture
                device.begin_capture(stream)
                try:
                    for op in self.ops:
                        op.capture(record)
                except BaseException:
                    with contextlib.suppress(DeviceError):  # the first error is the cause
                        device.destroy_graph(device.end_capture(stream))
                    raise
                return device.end_capture(stream)
        except DeviceError as error:
            self._warn_of(error)
            return None

    def _warn_of(self, error: DeviceError) -> None:
        cause = str(error).rpartition("; ")[0] or str(error)  # without a remedy meant for a run
        self._warn(
            f"capture: {cause}",
            f"a CUDA graph could not be captured, so its steps are launched one by one: {cause}; "
            "call warm_up again while no other thread uses the GPU, or pass cuda_graphs=False",
        )

    def _queue(self, record: Record) -> None:
        for op in self.ops:
            op.run(record)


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
