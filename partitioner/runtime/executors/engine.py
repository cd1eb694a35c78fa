"""Runs a block on its TensorRT engine."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from partitioner.bundle.format import Block
from partitioner.engines.runner import Engine, EngineFailure, ShapeRefused
from partitioner.errors import BundleError
from partitioner.runtime.contexts import Contexts
from partitioner.runtime.executors.gpu_block import BlockOp
from partitioner.runtime.record import Record
from partitioner.runtime.timeline import Timeline
from partitioner.tensors.ranges import outside


def schedule(line: Timeline, block: Block) -> None:
    op = EngineOp(line, block, line.gpu.code.engines[block.engine or ""])
    line.need_on_host([slot.name for slot in op.valued])
    line.add_gpu_block(op, block)


class EngineOp(BlockOp):
    contexts: Contexts

    def __init__(self, line: Timeline, block: Block, engine: Engine) -> None:
        inputs, outputs = line.edges(block)
        if (len(engine.inputs), len(engine.outputs)) != (len(inputs), len(outputs)):
            problem = f"the engine of block {block.id} does not match the plan"
            raise BundleError(f"{problem}; build the bundle again")
        pairs = zip((*engine.inputs, *engine.outputs), (*inputs, *outputs), strict=True)
        on_host = {slot for name, slot in pairs if name in engine.on_host}
        super().__init__(line, block, on_host)
        # The values of these inputs, and not only their shapes, decide the shapes of the outputs.
        self.valued = [
            slot for slot in inputs if slot in on_host or slot.name in block.shape_inputs
        ]
        self.may_capture = block.capturable and not on_host and not self.valued
        self._failures = line.gpu.code.failures
        self._host_outputs = [slot for slot in outputs if slot in on_host]
        self._values = {slot: self.memory.buffer(pinned=True) for slot in inputs if slot in on_host}
        self._key: list[Any] | None = None  # all that the context's bindings depend on
        self._refusal = ""  # why the twin runs for that key
        self._by_data: list[int] = []  # the outputs whose shapes only a run tells
        is_dynamic = any(own.min != own.max for own in block.ranges.values())
        self.contexts = Contexts(engine, is_dynamic=is_dynamic)
        line.gpu.contexts.append(self.contexts)
        try:
            if not self.has_failed:
                self.contexts.open()
        except EngineFailure as failure:
            self._failures.add(block, failure)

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
            context = self.contexts.current
            assert context is not None
            context.enqueue(self.memory.stream)
            for index in self._by_data:
                self._outputs[index].shape = context.reported_shape(index)
        except EngineFailure as failure:
            if self.contexts.is_lent:
                self._without_specialising(record, failure)
            else:
                self._give_up(record, failure)
            return
        for slot in self._host_outputs:
            slot.host = slot.pinned_view(slot.shape)

    def can_capture(self) -> bool:
        context = self.contexts.current
        return context is not None and not self._refusal and context.can_capture(self.memory.stream)

    def capture(self, record: Record) -> None:
        """It has just run, so a failure here counts against the capture, not the engine."""
        self.contexts.open().enqueue(self.memory.stream)

    def forget(self) -> None:
        self._key = None

    def _run_refused(self, record: Record) -> None:
        if self.has_failed:
            self._run_twin(record, self._refusal)
            self._failures.warn_of(self._block, self._warner)
        else:
            self._decline(record, self._refusal)

    def _without_specialising(self, record: Record, failure: EngineFailure) -> None:
        """Kernels that fail to compile for one shape cost its graph, and not the engine."""
        self.memory.synchronize()
        self.contexts.abandon_lent(failure)
        self._key = None
        self.run(record)

    def _give_up(self, record: Record, failure: EngineFailure) -> None:
        self._key, self._refusal = None, str(failure)
        if self._failures.strict:
            raise EngineFailure(f"in block {self.name}, {failure}") from failure
        self._run_twin(record, self._refusal)  # if it fails too, the feed is at fault
        self._failures.add(self._block, failure)
        self._failures.warn_of(self._block, self._warner)

    def _prepare(self) -> str:
        """Set shapes and addresses. Returns why the engine cannot take these inputs, if so."""
        block, valued = self._block, {slot.name for slot in self.valued}
        seen = {
            slot.name: slot.host if slot in self.valued else SimpleNamespace(shape=slot.shape)
            for slot in self._inputs
        }
        values = {name: own for name, own in block.value_ranges.items() if name in valued}
        if problem := outside(seen, block.ranges, values):
            return problem
        for slot, buffer in self._values.items():
            np.copyto(buffer.view(slot.host.shape, slot.dtype), slot.host)
        for slot in self._host_outputs:
            slot.view = None  # its buffer may move
        try:
            shapes = self.contexts.open().bind(
                [seen[slot.name].shape for slot in self._inputs],
                [self._values.get(slot) or slot.buffer for slot in self._inputs],
                [slot.pinned if slot in self._on_host else slot.buffer for slot in self._outputs],
                [slot.dtype.itemsize for slot in self._outputs],
                self.memory.scratch,
            )
        except ShapeRefused as refusal:
            return f"TensorRT refuses these shapes ({refusal})"
        for slot, shape in zip(self._outputs, shapes, strict=True):
            slot.shape = slot.shape if shape is None else shape
        self._by_data = [index for index, shape in enumerate(shapes) if shape is None]
        return ""
