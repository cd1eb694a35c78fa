"""Gives each concurrent call a lane to itself."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence

from partitioner.errors import PartitionerError
from partitioner.runtime.lanes import Call, Lane
from partitioner.runtime.record import Record


class LanePool:
    """Makes lanes as concurrent calls need them. Beyond `limit`, a call waits its turn."""

    def __init__(self, make: Callable[[], Lane], limit: int) -> None:
        self._make, self._limit = make, limit
        self._changed = threading.Condition(lock := threading.Lock())
        self._lock = lock
        self._warming = threading.Lock()  # two warm-ups must not each hold some of the lanes
        self._idle: list[Lane] = []
        self._busy = self._waiting = 0
        self._closed = False

    def take(self) -> Lane:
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

    def give_back(self, lane: Lane | None) -> None:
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
