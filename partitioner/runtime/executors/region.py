"""Runs an If on the host, which then steps into one of its regions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partitioner.bundle.format import Block
from partitioner.errors import FeedError
from partitioner.runtime.record import Record, Span, Step
from partitioner.runtime.slots import Slot
from partitioner.runtime.timeline import Timeline


def schedule(line: Timeline, block: Block) -> None:
    line.need_on_host(block.deciding)
    regions = [
        (line.region(blocks, results), list(map(line.slot, results)))
        for blocks, results in block.regions
    ]
    line.add_host_step(IfStep(block.id, line.slot(*block.deciding), regions, line.edges(block)[1]))


@dataclass(frozen=True)
class IfStep:
    block_id: str
    condition: Slot
    regions: Sequence[tuple[list[Step], list[Slot]]]  # the steps and results of `then` and `else`
    outputs: list[Slot]

    def run(self, record: Record) -> None:
        steps, results = self._choose(record)
        for step in steps:
            step.run(record)
        self._deliver(results)

    def trace(self, record: Record, spans: list[Span]) -> None:
        steps, results = self._choose(record)
        for step in steps:
            step.trace(record, spans)
        self._deliver(results)

    def _choose(self, record: Record) -> tuple[list[Step], list[Slot]]:
        condition: np.ndarray = self.condition.host
        if condition.size != 1:
            raise FeedError(
                f"the condition {self.condition.name!r} has {condition.size} elements, not one; "
                "check the feed"
            )
        side = record.taken[self.block_id] = 0 if condition.item() else 1
        return self.regions[side]

    def _deliver(self, results: list[Slot]) -> None:
        for slot, result in zip(self.outputs, results, strict=True):
            slot.host = result.owned()
