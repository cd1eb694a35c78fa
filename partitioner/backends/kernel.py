"""Runs a block on one of our own CUDA kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from partitioner.backends.gpu_block import BlockOp
from partitioner.bundle.format import Block
from partitioner.kernels.operators import UnsupportedShapes, make_operator
from partitioner.runtime.gpu_code import GpuCode
from partitioner.runtime.record import Record
from partitioner.runtime.timeline import Timeline

if TYPE_CHECKING:
    import onnx_ir as ir

    from partitioner.shapes.facts import Facts


def select(node: ir.Node, facts: Facts) -> dict[str, Any] | None:
    """Return the settings with which one of our kernels runs the node, if one can."""
    from partitioner.ops.operands import Operands
    from partitioner.ops.registry import spec_of

    settings = spec_of(node).kernel
    if settings is None or not facts.model.is_standard(node):
        return None
    return settings(Operands(facts, node))


def prepare(code: GpuCode) -> None:
    code.load_kernels()


def schedule(timeline: Timeline, block: Block) -> None:
    timeline.add_gpu_block(KernelOp(timeline, block), block)


class KernelOp(BlockOp):
    def __init__(self, timeline: Timeline, block: Block) -> None:
        super().__init__(timeline, block)
        kernels = timeline.gpu.code.kernels
        assert kernels is not None
        self._operator = make_operator(block.ops[0], block.kernel or {}, kernels, self.memory)
        self._ran, self.may_capture = False, not self._operator.waits
        self.has_status = self._operator.status is not None
        if self.has_status:
            timeline.gpu.status.open()

    def run(self, record: Record) -> None:
        (output,) = self._outputs
        self._ran = False
        try:
            output.shape = self._operator.enqueue(self._inputs, output.buffer)
            self._ran = True
        except UnsupportedShapes as refusal:
            self._fall_back_and_warn(record, str(refusal))

    def queue_status(self, *, replayed: bool) -> None:
        if self._operator.status is not None and (replayed or self._ran):
            self._gpu.status.add(self._block, self._operator.status.address)

    def can_capture(self) -> bool:
        return self._ran
