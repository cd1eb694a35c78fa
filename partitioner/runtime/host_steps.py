"""The steps that the host runs: ONNX Runtime blocks, and Ifs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from partitioner.bundle.format import Block
from partitioner.engines.cpu import Binding, OrtError, OrtModel
from partitioner.errors import FeedError
from partitioner.runtime.record import Record, Span
from partitioner.runtime.slots import Slot

_REMEMBERED_SHAPES = 64


class Step(Protocol):
    def run(self, record: Record) -> None: ...

    def trace(self, record: Record, spans: list[Span]) -> None:
        """Run, waiting for and timing each part."""


def failed(block: Block, error: OrtError) -> FeedError:
    return FeedError(
        f"the model fails on this feed, in block {block.id}: {str(error).rstrip('.')}; check the "
        "feed"
    )


class OrtStep:
    def __init__(
        self, block: Block, model: OrtModel, inputs: list[Slot], outputs: list[Slot]
    ) -> None:
        self._block, self._model, self._inputs, self._outputs = block, model, inputs, outputs
        self.expired: list[Slot] = []  # nothing later reads these

    def run(self, record: Record) -> None:
        try:
            results = self._model.run({slot.name: slot.host for slot in self._inputs})
        except OrtError as error:
            raise failed(self._block, error) from error
        for slot, value in zip(self._outputs, results):  # noqa: B905 (strict costs time here)
            slot.host = value
        for slot in self.expired:
            slot.host = None

    def trace(self, record: Record, spans: list[Span]) -> None:
        start = time.perf_counter()
        self.run(record)
        spans.append(Span("cpu", self._block.id, start, time.perf_counter()))


class PinnedOrtStep(OrtStep):
    """Writes the outputs that the GPU will read straight into pinned memory.

    That needs their shapes beforehand, so it starts once a set of input shapes has been seen, and
    stops for good if data turns out to decide them.
    """

    def __init__(
        self,
        block: Block,
        model: OrtModel,
        inputs: list[Slot],
        outputs: list[Slot],
        uploaded: list[Slot],
    ) -> None:
        super().__init__(block, model, inputs, outputs)
        self._uploaded = uploaded
        self._others = [slot for slot in outputs if slot not in uploaded]
        self._shapes: dict[Any, list[tuple[int, ...]]] | None = {}
        self._key: Any = None
        self._binding: Binding | None = None

    def run(self, record: Record) -> None:
        if self._shapes is None:
            super().run(record)
            return
        key = tuple([slot.host.shape for slot in self._inputs])
        if key != self._key:
            self._key = self._binding = None
            if key not in self._shapes:
                super().run(record)
                if len(self._shapes) == _REMEMBERED_SHAPES:
                    del self._shapes[next(iter(self._shapes))]
                self._shapes[key] = [slot.host.shape for slot in self._uploaded]
                return
            views = {
                s.name: s.pinned_view(shape)
                for s, shape in zip(self._uploaded, self._shapes[key], strict=True)
            }
            self._key, self._binding = key, Binding(self._model, views)
        assert self._binding is not None
        try:
            results = self._binding.run({slot.name: slot.host for slot in self._inputs})
        except OrtError:
            self._key = self._binding = None
            super().run(record)  # raises if the feed is at fault, rather than the shapes
            self._shapes = None
            return
        for slot in self._uploaded:
            slot.host = slot.view
        for slot, value in zip(self._others, results):  # noqa: B905
            slot.host = value
        for slot in self.expired:
            slot.host = None


class IfStep:
    """Each branch leaves its results on the host."""

    def __init__(
        self,
        block: Block,
        condition: Slot,
        branches: Sequence[tuple[list[Step], list[Slot]]],
        outputs: list[Slot],
    ) -> None:
        self._id, self._condition, self._branches, self._outputs = (
            block.id,
            condition,
            branches,
            outputs,
        )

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
        condition: np.ndarray = self._condition.host
        if condition.size != 1:
            raise FeedError(
                f"the condition {self._condition.name!r} has {condition.size} elements, not one; "
                "check the feed"
            )
        side = record.taken[self._id] = 0 if condition.item() else 1
        return self._branches[side]

    def _deliver(self, results: list[Slot]) -> None:
        for slot, result in zip(self._outputs, results, strict=True):
            slot.host = result.owned()
