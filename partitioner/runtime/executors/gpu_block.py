"""What engines and kernels share: running a block's twin in the middle of a segment."""

from __future__ import annotations

from collections.abc import Collection

from partitioner.bundle.format import Block
from partitioner.engines.onnx_runtime import OrtError
from partitioner.runtime.host_models import feed_error
from partitioner.runtime.operations import Op
from partitioner.runtime.record import Record
from partitioner.runtime.slots import Slot
from partitioner.runtime.timeline import Timeline


class BlockOp(Op):
    """A GPU block. Its twin leaves the same state behind, so later steps cannot tell which ran."""

    def __init__(self, line: Timeline, block: Block, on_host: Collection[Slot] = ()) -> None:
        self._inputs, self._outputs = edges = line.edges(block)
        reads, writes = ([slot for slot in side if slot not in on_host] for side in edges)
        super().__init__(line.gpu.memory, block.id, reads, writes)
        self.kind, self._block, self._on_host = block.device, block, on_host
        self._models, self._warner = line.models, line.warner

    def _decline(self, record: Record, reason: str) -> None:
        """These inputs are not for the GPU, though others may be."""
        self._run_twin(record, reason)
        remedy = "build with wider ranges or more samples to keep it on the GPU"
        self._warner.warn(self.name, f"block {self.name} runs on the CPU: {reason}; {remedy}")

    def _run_twin(self, record: Record, reason: str) -> None:
        block, memory = self._block, self.memory
        feed = {
            slot.name: slot.host
            if slot in self._on_host
            else memory.read(slot.buffer.address, slot.shape, slot.dtype)
            for slot in self._inputs
        }
        try:
            results = self._models(block).run(feed)
        except OrtError as error:
            raise feed_error(block, error) from error
        record.detours[block.id] = reason
        for slot, value in zip(self._outputs, results, strict=True):
            slot.shape = value.shape
            if slot in self._on_host:
                slot.host = value
            else:
                memory.write(slot.buffer, value)
