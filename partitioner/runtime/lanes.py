"""A lane runs one call at a time, on its own stream and contexts. A bounded pool holds them."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.bundle.format import Plan
from partitioner.engines.cpu import to_numpy
from partitioner.engines.runner import EngineFailure
from partitioner.errors import DeviceError, PartitionerError
from partitioner.kernels.arrays import Foreign, read_foreign
from partitioner.kernels.device import releasing
from partitioner.kernels.memory import Memory
from partitioner.model.signature import Feed, FeedChecker
from partitioner.runtime.gpu_steps import Segment
from partitioner.runtime.record import Record, Span, Warner
from partitioner.runtime.resources import GpuCode, HostModels
from partitioner.runtime.schedule import Compiler, Gpu, Schedule

_CAPTURE_RUNS = 3  # a run in which a buffer moves cannot be captured


class Call(NamedTuple):
    feed: Feed
    spans: list[Span] | None = None  # if given, every step is waited for and timed
    gpu_inputs: tuple[str, ...] = ()
    gpu_outputs: bool = False


class HostLane:
    closed = False

    def __init__(self, plan: Plan, models: HostModels, warn: Warner) -> None:
        self._plan, self._models, self._warn = plan, models, warn
        self._schedule = self._compile()
        inputs = {port.name for port in plan.signature.inputs}
        # An input that is also an output must not come back as the caller's own array.
        self._passed = [port.name for port in plan.signature.outputs if port.name in inputs]
        self._opaque = [
            p.name for p in plan.signature.outputs if p.dtype is not None and p.dtype.isbuiltin != 1
        ]

    def _compile(self) -> Schedule:
        return Compiler(self._plan, self._models, None, self._warn)()

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        return self._execute(self._schedule, call.feed, record, call.spans)

    def warm_up(self, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        for call in calls:
            self.run(call, new_record())

    def close(self) -> None:
        """The host holds nothing that needs freeing."""

    def _execute(
        self, schedule: Schedule, feed: Feed, record: Record, spans: list[Span] | None
    ) -> dict[str, Any]:
        try:
            for slot in schedule.inputs:
                slot.host = feed[slot.name]
            if spans is None:
                for step in schedule.steps:
                    step.run(record)
            else:
                for step in schedule.steps:
                    step.trace(record, spans)
            results = {name: slot.owned() for name, slot in schedule.outputs.items()}
        finally:
            for slot in schedule.slots:
                slot.host = None
        for name in self._passed:
            if results[name] is feed[name] and feed[name] is not None:
                results[name] = feed[name].copy()
        for name in self._opaque:
            results[name] = to_numpy(results[name])
        return results


class GpuLane(HostLane):
    """It has a schedule for each choice of inputs and outputs that stay on the GPU."""

    def __init__(
        self, plan: Plan, models: HostModels, warn: Warner, code: GpuCode, use_graphs: bool
    ) -> None:
        self._device, self._checker = code.device, FeedChecker(plan.signature)
        self._failures, self._failures_seen = code.failures.reasons, 0
        self._background = () if code.loader is None else code.loader.errors.background
        self._schedules: dict[tuple[tuple[str, ...], bool], Schedule] = {}
        with self._device:
            self._gpu = Gpu(code, Memory(self._device), use_graphs and self._device.has_graphs)
            try:
                super().__init__(plan, models, warn)
            except BaseException:
                self.close()
                raise

    def _compile(self, gpu_inputs: tuple[str, ...] = (), gpu_outputs: bool = False) -> Schedule:
        schedule = Compiler(self._plan, self._models, self._gpu, self._warn)(
            gpu_inputs, gpu_outputs
        )
        self._schedules[gpu_inputs, gpu_outputs] = schedule
        return schedule

    def run(self, call: Call, record: Record) -> dict[str, Any]:
        """After a `DeviceError` that is not one engine's, the lane is closed."""
        feed, spans, gpu_inputs, gpu_outputs = call
        with self._device:
            try:
                if len(self._failures) != self._failures_seen:
                    self._retire_failed_engines()
                schedule = self._schedules.get((gpu_inputs, gpu_outputs)) or self._compile(
                    gpu_inputs, gpu_outputs
                )
                if gpu_inputs:
                    feed = feed | {name: self._foreign(name, feed[name]) for name in gpu_inputs}
                results = self._execute(schedule, feed, record, spans)
            except BaseException as error:
                self._recover(error)
                raise
        if self._background:
            self._gpu.code.warn_of_background_errors(self._warn)
        return results

    def warm_up(self, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        super().warm_up(calls, new_record)  # buffers grow to their final sizes before any capture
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
                segment.drop_graphs()
            for engine in self._gpu.engines:
                engine.close()
            self._schedules.clear()
            vars(self).pop("_schedule", None)
            self._gpu.memory.close()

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
        self._checker.check(port, array.dtype, array.shape)
        return array


class LanePool:
    """Makes lanes as concurrent calls need them. Beyond `limit`, a call waits its turn."""

    def __init__(self, make: Callable[[], HostLane], limit: int) -> None:
        self._make, self._limit = make, limit
        self._changed = threading.Condition(lock := threading.Lock())
        self._lock = lock
        self._warming = threading.Lock()  # two warm-ups must not each hold some of the lanes
        self._idle: list[HostLane] = []
        self._busy = self._waiting = 0
        self._closed = False

    def take(self) -> HostLane:
        with self._lock:
            while self._busy == self._limit and not self._closed:
                self._sleep()
            if self._closed:
                raise PartitionerError("the session is closed; open a new one")
            self._busy += 1
            if self._idle:
                return self._idle.pop()  # the most recently used, whose buffers and graphs are warm
        try:
            return self._make()
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, lane: HostLane | None) -> None:
        """None, or a closed lane, only frees its place."""
        with self._lock:
            self._busy -= 1
            if lane is not None and not lane.closed:
                self._idle.append(lane)
            if self._waiting:
                self._changed.notify_all()

    def warm_up(self, least: int, calls: Sequence[Call], new_record: Callable[[], Record]) -> None:
        """As many lanes as exist, or `least`. Each is held until all are warm."""
        with self._warming, contextlib.ExitStack() as held:
            with self._lock:
                count = min(max(least, self._busy + len(self._idle)), self._limit)
            for _ in range(count):
                lane = self.take()
                held.callback(self.give_back, lane)
                lane.warm_up(calls, new_record)

    def close(self, *, wait: bool = True) -> bool:
        """Waits for the calls in flight. Without `wait`, it stays open if there are any."""
        with self._lock:
            if self._busy and not wait:
                return False
            self._closed = True
            self._changed.notify_all()
            while self._busy:
                self._sleep()
            lanes, self._idle = self._idle, []
            del self._make
        for lane in lanes:
            lane.close()
        return True

    def _sleep(self) -> None:
        self._waiting += 1
        try:
            self._changed.wait()
        finally:
            self._waiting -= 1
