"""A lane runs one call at a time, with its own schedule, stream and contexts."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.bundle.format import Plan
from partitioner.engines.runner import EngineFailure
from partitioner.errors import DeviceError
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
    closed = False

    def __init__(self, plan: Plan, models: Models, warner: Warner) -> None:
        self._schedule = Schedule(plan, models, None, warner)

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        return self._schedule.run(call.feed, record, call.spans)

    def warm_up(self, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        for call in calls:
            self.run(call, new_record())

    def close(self) -> None:
        """The host holds nothing that needs freeing."""


class GpuLane:
    """It has a schedule for each choice of inputs and outputs that stay on the GPU."""

    closed = False

    def __init__(
        self, plan: Plan, models: Models, warner: Warner, code: GpuCode, use_graphs: bool
    ) -> None:
        self._plan, self._models, self._warner = plan, models, warner
        self._device, self._checker = code.device, FeedChecker(plan.signature)
        self._failures, self._failures_seen = code.failures.reasons, 0
        self._background = () if code.loader is None else code.loader.errors.background
        self._schedules: dict[tuple[tuple[str, ...], bool], Schedule] = {}
        with self._device:
            self._gpu = Gpu(code, Memory(self._device), use_graphs and self._device.has_graphs)
            try:
                self._compile((), False)
            except BaseException:
                self.close()
                raise

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        """After a `DeviceError` that is not one engine's, the lane is closed."""
        feed, spans, gpu_inputs, gpu_outputs = call
        with self._device:
            try:
                if len(self._failures) != self._failures_seen:
                    self._retire_failed_engines()
                key = gpu_inputs, gpu_outputs
                schedule = self._schedules.get(key) or self._compile(*key)
                if gpu_inputs:
                    feed = feed | {name: self._foreign(name, feed[name]) for name in gpu_inputs}
                results = schedule.run(feed, record, spans)
            except BaseException as error:
                self._recover(error)
                raise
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
        self.closed = True
        with releasing(self._device):
            with contextlib.suppress(DeviceError):
                self._gpu.memory.synchronize()
            for segment in self._segments():
                segment.graphs.drop()
            for contexts in self._gpu.contexts:
                contexts.close()
            self._schedules.clear()
            self._gpu.memory.close()

    def _compile(self, gpu_inputs: tuple[str, ...], gpu_outputs: bool) -> Schedule:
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
        if isinstance(error, DeviceError) and not isinstance(error, EngineFailure):
            self.close()  # its state is unknown, and its memory may be what the GPU lacks
            return
        try:
            self._gpu.memory.synchronize()  # queued work must not run into the next call
        except DeviceError:
            self.close()
            raise

    def _foreign(self, name: str, value: Any) -> Foreign:
        array = read_foreign(name, value, self._device.info.index, self._gpu.memory.stream)
        port = next(port for port in self._plan.signature.inputs if port.name == name)
        self._checker.check_array(port, array.dtype, array.shape)
        return array


Lane = HostLane | GpuLane
