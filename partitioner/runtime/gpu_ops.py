"""The operations that are queued on a lane's stream: copies, engines and kernels."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from partitioner.bundle.format import Block
from partitioner.engines.cpu import OrtError
from partitioner.engines.guard import outside
from partitioner.engines.runner import Context, Engine, EngineFailure, ShapeRefused
from partitioner.kernels.memory import Memory
from partitioner.kernels.operators import Declined, Operator
from partitioner.runtime.failures import Failures
from partitioner.runtime.host_steps import failed
from partitioner.runtime.record import Record, Warner
from partitioner.runtime.resources import HostModels
from partitioner.runtime.slots import Slot


class Op:
    kind: str
    may_capture = True  # for some shapes, at least

    def __init__(
        self, memory: Memory, name: str, reads: Sequence[Slot], writes: Sequence[Slot]
    ) -> None:
        """`reads` and `writes` are on the GPU."""
        self.memory, self.name, self.reads, self.writes = memory, name, reads, writes

    def run(self, record: Record) -> None:
        raise NotImplementedError

    def can_capture(self) -> bool:
        """Whether running again, with the shapes of the latest run, would only queue work."""
        return True

    def capture(self, record: Record) -> None:
        """Queue the latest run's work again, on a stream that is being captured."""
        self.run(record)

    def forget(self) -> None:
        """Drop the cached bindings: a graph replay has set other shapes."""


class Upload(Op):
    kind = "upload"

    def __init__(self, memory: Memory, slot: Slot) -> None:
        super().__init__(memory, slot.name, (), [slot])
        self.slot = slot

    def stage(self) -> None:
        """The host's share, which a CUDA graph cannot replay."""
        slot = self.slot
        value = slot.host
        if value is not slot.view:
            np.copyto(slot.pinned_view(value.shape), value)
        slot.shape = value.shape

    def run(self, record: Record) -> None:
        slot, memory = self.slot, self.memory
        size = slot.host.nbytes
        slot.buffer.reserve(size)
        if size:
            memory.device.upload(slot.buffer.address, slot.pinned.address, size, memory.stream)


class Download(Op):
    kind = "download"

    def __init__(self, memory: Memory, slot: Slot) -> None:
        super().__init__(memory, slot.name, [slot], ())
        self.slot = slot

    def run(self, record: Record) -> None:
        slot, memory = self.slot, self.memory
        view = slot.host = slot.pinned_view(slot.shape)
        if view.size:
            memory.device.download(
                slot.pinned.address, slot.buffer.address, view.nbytes, memory.stream
            )


class Twins(NamedTuple):
    """What a GPU block needs to run its twin instead, and to say so."""

    models: HostModels
    warn: Warner


class BlockOp(Op):
    """A GPU block. Its twin leaves the same state behind, so later steps cannot tell which ran."""

    def __init__(
        self,
        memory: Memory,
        block: Block,
        inputs: list[Slot],
        outputs: list[Slot],
        on_host: set[Slot],
        twins: Twins,
    ) -> None:
        reads, writes = (
            [slot for slot in side if slot not in on_host] for side in (inputs, outputs)
        )
        super().__init__(memory, block.id, reads, writes)
        self.kind, self._block, self._twins = block.device, block, twins
        self._inputs, self._outputs, self._on_host = inputs, outputs, on_host

    def _decline(self, record: Record, reason: str) -> None:
        """These inputs are not for the GPU, though others may be."""
        self._run_twin(record, reason)
        remedy = "build with wider ranges or more samples to keep it on the GPU"
        self._twins.warn(self.name, f"block {self.name} runs on the CPU: {reason}; {remedy}")

    def _run_twin(self, record: Record, reason: str) -> None:
        block, memory = self._block, self.memory
        feed = {
            slot.name: slot.host
            if slot in self._on_host
            else memory.read(slot.buffer.address, slot.shape, slot.dtype)
            for slot in self._inputs
        }
        try:
            results = self._twins.models(block).run(feed)
        except OrtError as error:
            raise failed(block, error) from error
        record.detours[block.id] = reason
        for slot, value in zip(self._outputs, results, strict=True):
            slot.shape = value.shape
            if slot in self._on_host:
                slot.host = value
            else:
                memory.write(slot.buffer, value)


class EngineOp(BlockOp):
    def __init__(
        self,
        memory: Memory,
        block: Block,
        inputs: list[Slot],
        outputs: list[Slot],
        engine: Engine,
        twins: Twins,
        failures: Failures,
    ) -> None:
        pairs = zip((*engine.inputs, *engine.outputs), (*inputs, *outputs), strict=True)
        on_host = {slot for name, slot in pairs if name in engine.on_host}
        super().__init__(memory, block, inputs, outputs, on_host, twins)
        self._engine, self._failures = engine, failures
        self.host_outputs = [slot for slot in outputs if slot in on_host]
        self.valued = [
            slot for slot in inputs if slot in on_host or slot.name in block.shape_inputs
        ]
        self._values = {slot: memory.buffer(pinned=True) for slot in inputs if slot in on_host}
        self._is_dynamic = any(low != high for low, _, high in block.ranges.values())
        self.may_capture = block.capturable and not on_host and not self.valued
        self._key: list[Any] | None = None
        self._refusal = ""
        self._by_data: list[int] = []
        self.capture_failure: EngineFailure | None = None  # since `before_capture`
        self._general: Context | None = None  # for runs that are not a graph's
        try:
            if not self.has_failed:
                self._general = engine.context()
        except EngineFailure as failure:
            failures.add(block, failure)
        self._context = self._general  # but another one during a capture

    @property
    def has_failed(self) -> bool:
        return self.name in self._failures.reasons

    def run(self, record: Record) -> None:
        key: list[Any] = [slot.shape for slot in self.reads]
        key.append(self.memory.epoch)
        for slot in self.valued:
            key += slot.host.shape, slot.host.tobytes()
        try:
            if key != self._key:
                self._key = None
                self._refusal = self._failures.reasons.get(self.name) or self._prepare()
                key[len(self.reads)] = self.memory.epoch
                self._key = key
            if self._refusal:
                self._run_refused(record)
                return
            context = self._context
            assert context is not None
            context.enqueue(self.memory.stream)
            for index in self._by_data:
                self._outputs[index].shape = context.reported_shape(index)
        except EngineFailure as failure:
            if self._context is self._general:
                self._give_up(record, failure)
            else:
                self._without_specialising(record, failure)
            return
        for slot in self.host_outputs:
            slot.host = slot.pinned_view(slot.shape)

    def can_capture(self) -> bool:
        context = self._context
        return context is not None and not self._refusal and context.can_capture(self.memory.stream)

    def capture(self, record: Record) -> None:
        """It has just run, so a failure here counts against the capture, not the engine."""
        assert self._context is not None
        self._context.enqueue(self.memory.stream)

    def forget(self) -> None:
        self._key = None

    def before_capture(self) -> None:
        """A graph is valid only while its context keeps its shapes, so it needs one to itself."""
        self.capture_failure = None
        if self._is_dynamic:
            self._context, self._key = self._engine.context(eager=True), None

    def after_capture(self, captured: bool) -> Context | None:
        """Gives up the context that was the graph's, for the caller to keep or close."""
        context = self._context
        if captured and context is self._general:
            self._general = None
        self._context, self._key = self._general, None
        return None if context is self._general else context

    def close(self) -> None:
        """The stream must be idle."""
        if self._general is not None:
            self._general.close()
        self._context = self._general = self._key = None

    def _run_refused(self, record: Record) -> None:
        if self.has_failed:
            self._run_twin(record, self._refusal)
            self._failures.warn_of(self._block, self._twins.warn)
        else:
            self._decline(record, self._refusal)

    def _without_specialising(self, record: Record, failure: EngineFailure) -> None:
        """Kernels that fail to compile for one shape cost its graph, and not the engine."""
        assert self._context is not None
        self.memory.synchronize()
        self._context.close()
        self._context, self._key, self.capture_failure = self._general, None, failure
        self.run(record)

    def _give_up(self, record: Record, failure: EngineFailure) -> None:
        self._key, self._refusal = None, str(failure)
        if self._failures.strict:
            raise EngineFailure(f"in block {self.name}, {failure}") from failure
        self._run_twin(record, self._refusal)  # if it fails too, the feed is at fault
        self._failures.add(self._block, failure)
        self._failures.warn_of(self._block, self._twins.warn)

    def _prepare(self) -> str:
        """Set shapes and addresses. Returns why the engine cannot take these inputs, if so."""
        block, memory = self._block, self.memory
        seen = {
            slot.name: slot.host if slot in self.valued else SimpleNamespace(shape=slot.shape)
            for slot in self._inputs
        }
        values = {
            slot.name: block.value_ranges[slot.name]
            for slot in self.valued
            if slot.name in block.value_ranges
        }
        if problem := outside(seen, block.ranges, values):
            return problem
        for slot, buffer in self._values.items():
            np.copyto(buffer.view(slot.host.shape, slot.dtype), slot.host)
        if self._context is None:
            self._context = self._general = self._engine.context()
        addresses = [(self._values.get(slot) or slot.buffer).address for slot in self._inputs]
        try:
            shapes, scratch = self._context.configure(
                [seen[slot.name].shape for slot in self._inputs], addresses
            )
        except ShapeRefused as refusal:
            return f"TensorRT refuses these shapes ({refusal})"
        buffers = [slot.pinned if slot in self._on_host else slot.buffer for slot in self._outputs]
        for slot, buffer, shape in zip(self._outputs, buffers, shapes, strict=True):
            if shape is not None:
                slot.shape = shape
            if slot in self._on_host:
                slot.view = None
            buffer.reserve(buffer.size if shape is None else slot.nbytes)
        memory.scratch.reserve(scratch)
        self._by_data = [index for index, shape in enumerate(shapes) if shape is None]
        self._context.place(buffers, [shape is None for shape in shapes], memory.scratch)
        return ""


class KernelOp(BlockOp):
    def __init__(
        self,
        memory: Memory,
        block: Block,
        inputs: list[Slot],
        outputs: list[Slot],
        operator: Operator,
        twins: Twins,
    ) -> None:
        super().__init__(memory, block, inputs, outputs, set(), twins)
        self._operator, self._ran, self.may_capture = operator, False, not operator.waits

    def run(self, record: Record) -> None:
        (output,) = self._outputs
        self._ran = False
        try:
            output.shape = self._operator(self._inputs, output.buffer)
            self._ran = True
        except Declined as refusal:
            self._decline(record, str(refusal))

    def can_capture(self) -> bool:
        return self._ran
