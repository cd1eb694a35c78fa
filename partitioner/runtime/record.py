"""What happened in one call, and the warnings about it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from partitioner.bundle.format import Block
from partitioner.errors import PartitionerWarning


class Placement(NamedTuple):
    """Where a block really ran."""

    block: str
    planned: str
    device: str  # "tensorrt", "cuda" or "cpu"; "onnxruntime-cuda" for that provider
    reason: str  # why a GPU block ran its twin; otherwise empty


class Span(NamedTuple):
    """A timed step. Times are `time.perf_counter` readings."""

    kind: str  # a block's device, "upload", "download" or "wait"
    name: str
    start: float
    end: float


@dataclass(slots=True)
class Record:
    off_gpu: str  # why the whole call ran on the host, if it did
    detours: dict[str, str]  # per block that ran its twin: why
    taken: dict[str, int]  # per If: the branch
    may_capture: bool = False  # only in a warm-up

    def placements(self, blocks: list[Block], host: str) -> Iterator[Placement]:
        for block in blocks:
            reason = "" if block.device == "cpu" else self.detours.get(block.id, self.off_gpu)
            on_host = "cpu" if block.branches or block.device != "cpu" else host
            yield Placement(
                block.id,
                block.device,
                on_host if reason or block.device == "cpu" else block.device,
                reason,
            )
            if block.id in self.taken:
                yield from self.placements(block.branches[self.taken[block.id]].blocks, host)


class Warner:
    """Warns once per subject, or every time if the caller has made the warning an error."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._said: dict[str, object] = {}

    def __call__(self, subject: str, words: str) -> None:
        turn = object()  # of several threads, one sets it
        if not self._silent and self._said.setdefault(subject, turn) is turn:
            try:
                warnings.warn(words, PartitionerWarning, stacklevel=2)
            except PartitionerWarning:
                del self._said[subject]
                raise
