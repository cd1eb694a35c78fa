"""Keeps Python's cycle collector out of work that it would slow down or break."""

import contextlib
import gc
import threading
from collections.abc import Iterator


class _Pause:
    """The collector belongs to the process, so it resumes only when the last holder leaves."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may pause on a thread that is pausing
        self._holders = 0
        self._was_enabled = False

    def hold(self) -> None:
        with self._lock:
            enabled = gc.isenabled()
            gc.disable()
            if not self._holders:
                self._was_enabled = enabled
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self._was_enabled:
                gc.enable()


_PAUSE = _Pause()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    _PAUSE.hold()
    try:
        yield
    finally:
        _PAUSE.release()
