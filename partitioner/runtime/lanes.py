"""A lane runs one call at a time, with its own schedule, stream and contexts.

A lane `is_sound` only between calls, and after an error that it knows. Its pool closes any other,
so nothing that an interrupt has left half done is ever used again.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.bundle.format import Plan
from partitioner.engines.runner import EngineFailure
from partitioner.errors import FeedError, PartitionerWarning
from partitioner.kernels.arrays import Foreign, read_foreign
from partitioner.kernels.device import releasing
from partitioner.kernels.memory import Memory
from partitioner.notes import Warner
from partitioner.runtime.gpu_code import GpuCode
from partitioner.runtime.host_models import Models
from partitioner.runtime.record import Record, Span
from partitioner.runtime.schedule import Schedule
from partitioner.runtime.segments import Segment
from partitioner.runtime.timeline import Gpu
from partitioner.tensors.signature import Feed, FeedChecker

_CAPTURE_RUNS = 3  # a run in which a buffer moves cannot be captured


class Call(NamedTuple):
    feed: Feed
    spans: list[Span] | None = None  # if given, every step is waited for and timed
    gpu_inputs: tuple[str, ...] = ()
    gpu_outputs: bool = False


class HostLane:
    is_sound = True  # a run leaves nothing behind that the next one reads

    def __init__(self, plan: Plan, models: Models, warner: Warner) -> None:
        self._schedule = Schedule(plan, models, None, warner)

    def open(self) -> None:
        """Making it has loaded all that it needs."""

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        return self._schedule.run(call.feed, record, call.spans)

    def warm_up(self, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        for call in calls:
            self.run(call, new_record())

    def close(self) -> None:
        """The host holds nothing that needs freeing."""


class GpuLane:
    """It has a schedule for each choice of inputs and outputs that stay on the GPU."""

    def __init__(
        self, plan: Plan, models: Models, warner: Warner, code: GpuCode, use_graphs: bool
    ) -> None:
        self._plan, self._models, self._warner = plan, models, warner
        self._device, self._checker = code.device, FeedChecker(plan.signature)
        self._failures, self._failures_seen = code.failures.reasons, 0
        self._background = () if code.loader is None else code.loader.errors.background
        self._schedules: dict[tuple[tuple[str, ...], bool], Schedule] = {}
        self._gpu = Gpu(code, Memory(code.device), use_graphs and code.device.has_graphs)
        self.is_sound = True

    def open(self) -> None:
        self.is_sound = False
        with self._device:
            self._compile((), False)
        self.is_sound = True

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        feed, spans, gpu_inputs, gpu_outputs = call
        self.is_sound = False
        with self._device:
            if len(self._failures) != self._failures_seen:
                self._retire_failed_engines()
            key = gpu_inputs, gpu_outputs
            schedule = self._schedules.get(key) or self._compile(*key)
            try:
                if gpu_inputs:
                    feed = feed | {name: self._foreign(name, feed[name]) for name in gpu_inputs}
                results = schedule.run(feed, record, spans)
            except BaseException as error:
                self._recover(error)
                raise
        self.is_sound = True
        if self._background:
            self._gpu.code.warn_of_background_errors(self._warner)
        return results

    def warm_up(self, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        for call in calls:  # buffers grow to their final sizes before any capture
            self.run(call, new_record())
        for call in calls:
            self.run(call, new_record())
            for _ in range(_CAPTURE_RUNS if self._gpu.use_graphs else 0):
                record, epoch = new_record(), self._gpu.memory.epoch
                record.may_capture = True
                self.run(call, record)
                if epoch == self._gpu.memory.epoch:
                    break

    def close(self) -> None:
        """Closing again finishes what an interrupt has cut short."""
        with releasing(self._device):
            self._gpu.memory.come_to_rest()
            for segment in self._segments():
                segment.graphs.drop()
            for contexts in self._gpu.contexts:
                contexts.close()
            self._schedules.clear()
            self._gpu.memory.close()

    def _compile(self, gpu_inputs: tuple[str, ...], gpu_outputs: bool) -> Schedule:
        self._gpu.memory.open()
        schedule = Schedule(
            self._plan, self._models, self._gpu, self._warner, gpu_inputs, gpu_outputs
        )
        self._schedules[gpu_inputs, gpu_outputs] = schedule
        return schedule

    def _segments(self) -> Iterator[Segment]:
        for schedule in self._schedules.values():
            yield from schedule.segments

    def _retire_failed_engines(self) -> None:
        self._failures_seen = len(self._failures)
        for segment in self._segments():
            segment.retire_failed_engines()

    def _recover(self, error: BaseException) -> None:
        cause: BaseException | None = error
        while cause is not None:  # its frames hold views of pinned memory, which will be freed
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__
        if isinstance(error, FeedError | PartitionerWarning | EngineFailure):
            self._gpu.memory.synchronize()  # queued work must not run into the next call
            self.is_sound = True

    def _foreign(self, name: str, value: Any) -> Foreign:
        array = read_foreign(name, value, self._device.info.index, self._gpu.memory.stream)
        port = next(port for port in self._plan.signature.inputs if port.name == name)
        self._checker.check_array(port, array.dtype, array.shape)
        return array


Lane = HostLane | GpuLane
