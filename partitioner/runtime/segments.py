"""The steps that drive the GPU: a sequence of operations, and a wait for one."""

from __future__ import annotations

import time

from partitioner.kernels.memory import Memory
from partitioner.runtime.graphs import Graphs
from partitioner.runtime.operations import Op, Upload
from partitioner.runtime.record import ON_PROVIDER, Record, Span
from partitioner.runtime.status import StatusLog
from partitioner.schema.backends import BY_DEVICE, ONNX_RUNTIME


class Segment:
    """Operations with no host step between them. For a warmed-up shape, they replay as a graph."""

    def __init__(self, memory: Memory, number: int, graphs: Graphs) -> None:
        self.number, self._memory, self.graphs = number, memory, graphs
        self.ops: list[Op] = []
        self.event = 0  # recorded at the end, if something waits for it
        self._uploads: list[Upload] = []
        self._guarded: list[Op] = []

    def add(self, op: Op) -> None:
        self.ops.append(op)
        self.graphs.add(op)
        if isinstance(op, Upload):
            self._uploads.append(op)
        elif op.has_status:
            self._guarded.append(op)

    def run(self, record: Record) -> None:
        for upload in self._uploads:
            upload.stage()
        graphs = self.graphs
        if (graphs.captured or record.may_capture) and graphs.run(record):
            for op in () if record.is_warm_up else self._guarded:
                op.queue_status(replayed=True)
        else:
            for op in self.ops:
                op.run(record)
                if op.has_status and not record.is_warm_up:  # before a later one can raise
                    op.queue_status(replayed=False)
        if self.event:
            self._memory.device.record(self.event, self._memory.stream)

    def trace(self, record: Record, spans: list[Span]) -> None:
        self.graphs.invalidate()
        for op in self.ops:
            start = time.perf_counter()
            if isinstance(op, Upload):
                op.stage()
            op.run(record)
            if op.has_status:
                op.queue_status(replayed=False)
            self._memory.synchronize()
            spans.append(Span(_span_kind(op, record), op.name, start, time.perf_counter()))

    def retire_failed_engines(self) -> None:
        """Free the graphs and contexts that use a failed engine. The stream must be idle."""
        for op in self.ops:
            if op.has_failed and op.contexts is not None:
                self.graphs.drop()
                op.contexts.close()
                op.drop_bindings()


class Wait:
    """Blocks the host until a segment, and so all before it, has finished."""

    def __init__(self, memory: Memory, segment: Segment, status: StatusLog) -> None:
        segment.event = segment.event or memory.event()
        self._wait, self._event = memory.device.wait, segment.event
        self._status = status

    def run(self, record: Record) -> None:
        self._wait(self._event)
        if self._status.entries:  # before the host computes with what a failed guard has left
            self._status.check()

    def trace(self, record: Record, spans: list[Span]) -> None:
        """Only check the guards, since a traced segment has finished already."""
        self._status.check()


def _span_kind(op: Op, record: Record) -> str:
    """Return the operation's kind, or where its fallback model ran if it did."""
    if op.kind not in BY_DEVICE:
        return op.kind
    if op.name in record.on_provider:
        return ON_PROVIDER
    return ONNX_RUNTIME.device if op.name in record.runtime_fallbacks else op.kind
