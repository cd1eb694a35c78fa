"""The inputs that the samples give each block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from partitioner.build.checking import Inputs
from partitioner.build.job import Job
from partitioner.engines.guard import outside
from partitioner.model.graph import name_of
from partitioner.planning.blocks import Block
from partitioner.planning.options import libraries
from partitioner.planning.shapes.observe import Observer


class BlockSamples:
    """Runs the model as far as the blocks' inputs, once for all that are asked about together."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._asked: set[ir.Value] = set()
        self._runs: list[dict[ir.Value, Any]] = [{} for _ in job.samples]

    def prepare(self, blocks: Iterable[Block]) -> None:
        job = self._job
        wanted = {value for block in blocks for value in block.inputs} - self._asked
        if wanted and job.samples:
            custom_ops = libraries(job.options.custom_op_libraries)
            observe = Observer(job.model, job.subgraphs.store, custom_ops, set(), keep=wanted)
            for run, values in observe(job.samples, wanted).kept.items():
                self._runs[run].update(values)
        self._asked |= wanted

    def inputs(self, block: Block) -> list[Inputs]:
        """Of each sample that reaches the block within its ranges."""
        self.prepare([block])
        subgraphs, found = self._job.subgraphs, []
        ranges = subgraphs.shape_ranges(block.inputs), subgraphs.value_ranges(block.inputs)
        for values in self._runs:
            if all(value in values for value in block.inputs):
                feed = {name_of(value): values[value] for value in block.inputs}
                if not outside(feed, *ranges):
                    found.append(list(feed.values()))
        return list(found)
