"""The engines that have failed. A session's lanes share the list, so that none tries one again."""

from __future__ import annotations

from partitioner.bundle.format import Block
from partitioner.engines.runner import EngineFailure
from partitioner.notes import Warner
from partitioner.runtime.record import Record, Span


class Failures:
    """Identical blocks share an engine, and so fail together."""

    def __init__(self, blocks: list[Block], strict: bool) -> None:
        self.strict = strict  # no twin may stand in for a failed engine
        self.reasons: dict[str, str] = {}  # by block
        self._blocks = [block for block in blocks if block.backend.on_gpu]

    @property
    def total(self) -> bool:
        """Whether no block is left on the GPU."""
        return 0 < len(self._blocks) == len(self.reasons)

    def add(self, block: Block, failure: EngineFailure) -> None:
        if self.strict:
            raise failure
        self.reasons.update(dict.fromkeys(self._sharers(block), str(failure)) | self.reasons)

    def warn_of(self, block: Block, warner: Warner) -> None:
        names = self._sharers(block)
        which = f"block {block.id} runs" if len(names) == 1 else f"blocks {', '.join(names)} run"
        warner.warn(str(block.engine), f"{which} on the CPU from now on: {self.reasons[block.id]}")

    def warn_of_all(self, warner: Warner) -> None:
        for block in self._blocks:
            if block.id in self.reasons:
                self.warn_of(block, warner)

    def _sharers(self, block: Block) -> list[str]:
        return [other.id for other in self._blocks if other.engine == block.engine]


class Detour:
    """The step before a twin that was scheduled in place of a failed engine. It says why."""

    def __init__(self, block: Block, failures: Failures, warner: Warner) -> None:
        self._block, self._failures, self._warner = block, failures, warner

    def run(self, record: Record) -> None:
        record.detours[self._block.id] = self._failures.reasons[self._block.id]
        self._failures.warn_of(self._block, self._warner)

    def trace(self, record: Record, spans: list[Span]) -> None:
        self.run(record)
