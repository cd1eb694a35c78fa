"""What happened in one call."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from partitioner.bundle.format import Block
from partitioner.kernels.memory import Fence
from partitioner.runtime.counts import Fallbacks
from partitioner.schema.backends import ONNX_RUNTIME

ON_PROVIDER = "onnxruntime-cuda"
RAN_ORIGINAL = "the feed replaces an initializer that is built in, so the original model ran"


class Placement(NamedTuple):
    """Where a block really ran."""

    block: str
    planned: str
    device: str  # "tensorrt", "cuda" or "cpu"; "onnxruntime-cuda" for that provider
    reason: str  # why it did not run where the session meant it to; otherwise empty


class Span(NamedTuple):
    """A timed step. Times are `time.perf_counter` readings."""

    kind: str  # where a block ran, or "upload", "download", "copy" or "wait"
    name: str
    start: float
    end: float


@dataclass(slots=True)
class Record:
    host_reason: str  # why the whole call ran on the host, if it did
    runtime_fallbacks: dict[str, str]  # per block that ran its fallback model: why
    regions_run: dict[str, set[int]]  # per block with regions: those that have run
    on_provider: set[str] = field(default_factory=set)  # the blocks that the CUDA provider ran
    is_warm_up: bool = False  # if so, its results are thrown away and no guard matters
    may_capture: bool = False  # only in a warm-up
    guard_failure: str = ""  # why the call was repeated with the guarded blocks on fallback models
    draws: dict[str, deque[list[Any]]] = field(default_factory=dict)  # results of seeded blocks
    wanted: Collection[str] | None = None  # the outputs that were asked for; None is all
    fence: Fence | None = None  # where the call's work ends, if the host did not wait for it
    ran_original: bool = False  # the original model ran, and no block
    fallbacks: Fallbacks = ()  # as they are counted, once the call has succeeded

    def placements(self, blocks: list[Block]) -> Iterator[Placement]:
        for block in blocks:
            default = self.host_reason if block.backend.on_gpu else ""
            reason = self.runtime_fallbacks.get(block.id, default)
            reason = self.guard_failure if self.guard_failure and block.has_guards else reason
            if self.ran_original:
                device, reason = ONNX_RUNTIME.device, RAN_ORIGINAL
            elif block.id in self.on_provider:
                device = ON_PROVIDER
            else:
                device = ONNX_RUNTIME.device if reason else block.device
            yield Placement(block.id, block.device, device, reason)
            for branch in sorted(self.regions_run.get(block.id, ())):
                yield from self.placements(block.branches[branch].blocks)


class Step(Protocol):
    """One entry of a schedule."""

    def run(self, record: Record) -> None: ...

    def trace(self, record: Record, spans: list[Span]) -> None:
        """Run, waiting for and timing each part."""


def run_steps(steps: list[Step], record: Record, spans: list[Span] | None) -> None:
    """Run the steps in order. With `spans`, wait for and time each one."""
    if spans is None:
        for step in steps:
            step.run(record)
    else:
        for step in steps:
            step.trace(record, spans)
