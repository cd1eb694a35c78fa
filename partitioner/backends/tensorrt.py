"""Runs a block on its TensorRT engine."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from partitioner.backends.gpu_block import BlockOp
from partitioner.bundle.format import Block
from partitioner.engines.context import Context, EngineFailure, ShapeRefused
from partitioner.engines.runner import Engine, Mode
from partitioner.errors import BundleError, DeviceError
from partitioner.kernels.memory import Buffer
from partitioner.runtime.contexts import Contexts
from partitioner.runtime.profiles import Profiles
from partitioner.runtime.record import Record
from partitioner.runtime.slots import Slot
from partitioner.runtime.timeline import Timeline

# Bytes to preallocate at most. Ranges can be generous, so past these a buffer grows on demand.
_TENSOR_LIMIT, _STAGING_LIMIT, _SCRATCH_LIMIT = 64 << 20, 4 << 20, 512 << 20


def schedule(timeline: Timeline, block: Block) -> None:
    op = EngineOp(timeline, block, timeline.gpu.code.engines[block.engine or ""])
    timeline.need_on_host([slot.name for slot in op.shape_tensors])
    timeline.add_gpu_block(op, block)


class EngineOp(BlockOp):
    contexts: Contexts

    def __init__(self, timeline: Timeline, block: Block, engine: Engine) -> None:
        inputs, outputs = timeline.io_slots(block)
        self.has_status = bool(block.guarded_model) and len(engine.outputs) > len(outputs)
        results = engine.outputs[: len(engine.outputs) - self.has_status]
        if (len(engine.inputs), len(results)) != (len(inputs), len(outputs)):
            problem = f"the engine of block {block.id} does not match the plan"
            raise BundleError(f"{problem}; build the bundle again")
        pairs = zip((*engine.inputs, *results), (*inputs, *outputs), strict=True)
        on_host = {slot for name, slot in pairs if name in engine.on_host}
        super().__init__(timeline, block, on_host)
        # The values of these inputs, and not only their shapes, decide the shapes of the outputs.
        self.shape_tensors = [
            slot for slot in inputs if slot in on_host or slot.name in block.shape_inputs
        ]
        self._is_status_on_host = self.has_status and engine.outputs[-1] in engine.on_host
        needs_host = on_host or self.shape_tensors or self._is_status_on_host
        self.may_capture = block.capturable and not needs_host
        self._status = [self.memory.buffer(pinned=self._is_status_on_host)] * self.has_status
        self._log = self._gpu.status
        if self.has_status:
            self._log.open()
        self._failures = timeline.gpu.code.failures
        self._host_outputs = [slot for slot in outputs if slot in on_host]
        self._input_staging = {
            slot: self.memory.buffer(pinned=True) for slot in inputs if slot in on_host
        }
        self.uses_staging = bool(on_host)
        self._borrows = any(slot.borrows for slot in (*inputs, *outputs))
        self._borrowed_outputs = [slot for slot in self.writes if slot.borrows]
        # The bindings hold for one memory epoch, these shapes, and these values of shape tensors.
        self._bound_in: int | None = None
        self._bound_shapes: list[tuple[Slot, tuple[int, ...]]] = []
        self._bound_sizes: list[Any] = []
        self._context: Context | None = None  # the context that has those bindings
        self._refusal = ""  # if there is none: why the fallback model runs instead
        self._buffers: tuple[list[Buffer], list[Buffer]] = [], []
        self._data_dependent: list[int] = []  # the outputs whose shapes only a run tells
        self._profiles = Profiles(block, inputs, self.shape_tensors)
        self._max_scratch = engine.max_scratch_bytes
        captures = timeline.gpu.rtx_graphs and block.capturable and self._profiles.are_dynamic
        mode = Mode.OWN_GRAPHS if captures else Mode.LAZY
        self.contexts = timeline.gpu.contexts.setdefault(
            (block.id, mode), Contexts(engine, self.memory, len(self._profiles), mode)
        )
        try:
            if not self.has_failed:
                self.contexts.open()
        except self._failures.engine_errors as failure:
            self._failures.add(block, failure)
            timeline.gpu.binding(block)  # the session is about to ask where its blocks will run

    @property
    def has_failed(self) -> bool:
        return self.name in self._failures.reasons

    def run(self, record: Record) -> None:
        is_bound = self._bound_in == self.memory.epoch
        for slot, shape in self._bound_shapes:
            if slot.shape != shape:
                is_bound = False
        try:
            if not is_bound or (self.shape_tensors and self._sizes() != self._bound_sizes):
                self._bind_again()
            elif self._borrows and self._context is not None:
                for slot in self._borrowed_outputs:
                    slot.buffer.reserve(slot.nbytes)
                self._context.set_buffer_addresses(*self._buffers)
            if (context := self._context) is None:
                self._run_without_engine(record)
                return
            context.enqueue(self.memory.stream)
            for index in self._data_dependent:
                self._outputs[index].shape = context.reported_shape(index)
        except self._failures.engine_errors as failure:
            if self.contexts.for_capture is not None:
                self._retry_on_general_context(record, failure)
            else:
                self._retire_engine(record, failure)
            return
        for slot in self._host_outputs:
            slot.host = slot.pinned_view(slot.shape)

    def queue_status(self, *, replayed: bool) -> None:
        """Log the guards' flag. A fallback model has none, since it raises by itself."""
        if not (replayed or self._context is not None):
            return
        if self._is_status_on_host:  # TensorRT has computed it from shapes, so it is there already
            self._log.add(self._block, 0, bool(self._status[0].view((1,), np.dtype(bool))))
        else:
            self._log.add(self._block, self._status[0].address)

    def can_capture(self) -> bool:
        return self._context is not None and self._context.can_capture(self.memory.stream)

    def capture(self, record: Record) -> None:
        """Enqueue again. The engine has just run, so a failure counts against the capture only."""
        assert self._context is not None
        self._context.enqueue(self.memory.stream)

    def preallocate(self) -> None:
        for slot in self.reads:
            size = math.prod(self._block.ranges[slot.name].max) * slot.dtype.itemsize
            if not slot.borrows:
                slot.buffer.reserve(min(size, _TENSOR_LIMIT))
                slot.view = None
                slot.pinned.reserve(min(size, _STAGING_LIMIT))
        self.memory.scratch.reserve(min(self._max_scratch, _SCRATCH_LIMIT))

    def drop_bindings(self) -> None:
        self._bound_in = None

    def _run_without_engine(self, record: Record) -> None:
        if self.has_failed:
            self._run_fallback(record, self._refusal)
            self._failures.warn_of(self._block, self._warner)
        else:
            self._fall_back_and_warn(record, self._refusal)

    def _retry_on_general_context(self, record: Record, failure: DeviceError) -> None:
        """Run again after specialised kernels failed to compile. Only the graph is given up."""
        self.memory.synchronize()
        self.contexts.discard_for_capture(failure)
        self._bound_in = None
        self.run(record)

    def _retire_engine(self, record: Record, failure: DeviceError) -> None:
        """Run the fallback model now and in all later calls, or raise in strict mode."""
        self._bound_in, self._context, self._refusal = None, None, str(failure)
        if self._failures.strict:
            raise EngineFailure(f"in block {self.name}, {failure}") from failure
        self._run_fallback(record, self._refusal)  # if it fails too, the feed is at fault
        self._failures.add(self._block, failure)
        self._failures.warn_of(self._block, self._warner)

    def _sizes(self) -> list[Any]:
        return [(slot.host.shape, slot.host.tobytes()) for slot in self.shape_tensors]

    def _bind_again(self) -> None:
        self._bound_in = self._context = None
        self._refusal = self._failures.reasons.get(self.name) or self._bind()
        self._bound_shapes = [(slot, slot.shape) for slot in self.reads]
        self._bound_sizes, self._bound_in = self._sizes(), self.memory.epoch

    def _bind(self) -> str:
        """Set shapes and addresses. Return why the engine cannot take these inputs, or ""."""
        shapes = [
            slot.host.shape if slot in self.shape_tensors else slot.shape for slot in self._inputs
        ]
        if (profile := self._profiles.best(shapes)) is None:
            return self._profiles.why_out_of_range(shapes)
        for slot, buffer in self._input_staging.items():
            np.copyto(buffer.view(slot.host.shape, slot.dtype), slot.host)
        for slot in self._host_outputs:
            slot.view = None  # its buffer may move
        self._buffers = (
            [self._input_staging.get(slot) or slot.buffer for slot in self._inputs],
            [slot.pinned if slot in self._on_host else slot.buffer for slot in self._outputs]
            + self._status,
        )
        context = self.contexts.for_shapes(profile, shapes)
        sizes = [slot.dtype.itemsize for slot in self._outputs] + [1] * len(self._status)
        try:
            output_shapes = context.bind(shapes, *self._buffers, sizes, self.memory.scratch)
        except ShapeRefused as refusal:
            return f"TensorRT refuses these shapes ({refusal})"
        for slot, shape in zip(self._outputs, output_shapes, strict=False):
            slot.shape = slot.shape if shape is None else shape
        self._data_dependent = [index for index, shape in enumerate(output_shapes) if shape is None]
        self._context = context
        return ""
