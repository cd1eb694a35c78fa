"""Brings the status flags of guarded engines to the host, and adds no wait to do so.

After each run, the engine's flag is copied to the next byte of a pinned log. That byte is 0 until
the copy has landed, so the host may look at any time: what is not 0 is a guard that has failed.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from partitioner.bundle.format import Block
from partitioner.errors import GuardError, PartitionerWarning
from partitioner.kernels.memory import Memory
from partitioner.system.locks import SafeLock

_LOG_BYTES = 1 << 16  # after so many runs without any wait, one is added
_NO_FLAGS = memoryview(b"")
_MAX_NAMES = 3


def guard_failure_message(block: Block) -> str:
    nodes = block.guarded_nodes or block.nodes
    names = ", ".join(map(repr, nodes[:_MAX_NAMES]))
    others = " or another node" if len(nodes) > _MAX_NAMES else ""
    return (
        f"block {block.id} met data that the GPU cannot compute with, such as an index "
        f"out of bounds, a zero divisor or NaN, at {names}{others}"
    )


class GuardFailed(Exception):
    """A guard has failed in the call that is running. It never leaves the run context."""

    def __init__(self, block: Block) -> None:
        self.block = block


class DeferredStatus:
    """Holds a guard's failure in a call that has already returned, for a binding or a state."""

    def __init__(self) -> None:
        self.logs: set[StatusLog] = set()  # those that may still report a failure
        self.failed: Block | None = None
        self._should_warn = True

    def __del__(self) -> None:
        if self.failed is not None and self._should_warn:
            warnings.warn(self._message(self.failed), PartitionerWarning, stacklevel=1)

    def cancel(self) -> None:
        """Stop warning of a failure, since the calls' results have been thrown away."""
        self._should_warn = False

    def check(self) -> None:
        """Raise `GuardError`, once, for any failure that has reached the host so far."""
        for log in list(self.logs):
            log.notify_listeners()
        if (block := self.failed) is not None:
            self.failed = None
            raise GuardError(self._message(block))

    @staticmethod
    def _message(block: Block) -> str:
        return (
            "the outputs of an earlier call on a stream are not valid: "
            f"{guard_failure_message(block)}; "
            "repeat it without a stream, to get ONNX Runtime's own result or error"
        )


_Entry = tuple[Block, Sequence[DeferredStatus]]  # a block, and the listeners of its call


class StatusLog:
    """One run context's guard flags. Only `notify_listeners` may be called outside its call."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._buffer, self._lock = memory, memory.buffer(pinned=True), SafeLock()
        self._flags = _NO_FLAGS  # a memoryview, which is quicker to index than an array
        self.entries: list[_Entry] = []  # one per byte that is in use
        self._first = 0  # the entries before it are those of calls that have returned
        self._listeners: Sequence[DeferredStatus] = ()

    def begin(self, listeners: Sequence[DeferredStatus]) -> None:
        self._listeners, self._first = listeners, len(self.entries)
        if self._first:
            self.notify_listeners()

    def open(self) -> None:
        """Allocate the log, while a schedule with guards is compiled."""
        self._flags = self._buffer.view((_LOG_BYTES,), np.dtype(np.uint8)).data

    def add(self, block: Block, address: int, failed: bool = False) -> None:
        """Log a flag, by queueing its copy from `address`. If that is 0, `failed` is the flag."""
        memory, index = self._memory, len(self.entries)
        if index == _LOG_BYTES:
            memory.synchronize()
            self.finish()
            index = 0
        self._flags[index] = failed
        self.entries.append((block, self._listeners))
        if address:
            memory.device.download(self._buffer.address + index, address, 1, memory.stream)

    def check(self) -> None:
        """Raise `GuardFailed` if a flag of the running call is set."""
        if from_first_set := self._flags[self._first : len(self.entries)].tobytes().lstrip(b"\0"):
            raise GuardFailed(self.entries[-len(from_first_set)][0])

    def finish(self) -> None:
        """Check, then empty the log. The stream must be idle, so that every flag has landed."""
        if self._first:  # unless this call has queued nothing behind the earlier ones
            self._memory.settle()
        try:
            self.check()
        finally:
            self._lock.run(self._clear)

    def defer(self) -> None:
        """Leave this call's flags to its listeners, since it returns before its work is done."""
        self._first = len(self.entries)
        for listener in self._listeners:
            listener.logs.add(self)

    def notify_listeners(self) -> None:
        """Pass the failures of calls that have returned to their listeners."""
        self._lock.run(self._notify)

    def close(self) -> None:
        """Empty the log before its memory is freed. The stream must be idle."""
        self._lock.run(self._clear)
        self._flags = _NO_FLAGS

    def _notify(self) -> None:
        for index in np.flatnonzero(self._flags[: self._first]).tolist():
            self._flags[index], (block, listeners) = 0, self.entries[index]
            self.entries[index] = block, ()  # a listener that nobody holds now warns
            for listener in listeners:
                listener.failed = listener.failed or block

    def _clear(self) -> None:
        if self._first:
            self._notify()
        self._first, self.entries = 0, []
