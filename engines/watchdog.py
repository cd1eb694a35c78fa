"""Kills a worker that passes its limits. A cap on its address space would break CUDA."""

from __future__ import annotations

import contextlib
import math
import subprocess
import threading
import time
from typing import NamedTuple

import psutil

from partitioner.engines.worker import Answer

_INTERVAL = 0.02  # seconds


class Limits(NamedTuple):
    """A job's limits. The pool's time limit and the free memory apply too."""

    seconds: float = math.inf
    memory: float = math.inf  # bytes, beyond what its weights need


class Watchdog:
    """Watches a worker's time and memory, from a thread that ends with the process."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self._usage = process, psutil.Process(process.pid)
        self._lock = threading.Lock()
        self._subject, self._limits = "", Limits()
        self._started, self._rss_before = 0.0, 0
        self._breach: Answer | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def arm(self, subject: str, limits: Limits) -> None:
        with self._lock:
            self._subject, self._limits = subject, limits
            self._started = time.monotonic()
            self._rss_before = self._rss() if limits.memory < math.inf else 0

    def disarm(self) -> Answer | None:
        """Lift the limits. If the process was killed, return the answer that says why."""
        with self._lock:
            self._limits = Limits()
            return self._breach

    def _watch(self) -> None:
        while self._breach is None and self._process.returncode is None:
            time.sleep(_INTERVAL)
            with self._lock:
                seconds, memory = self._limits
                if time.monotonic() - self._started > seconds:
                    message = f"{self._subject} did not finish in {seconds:g} s"
                    self._breach = Answer(problem=message, out_of_time=True)
                elif memory < math.inf and self._rss() - self._rss_before > memory:
                    message = f"{self._subject} needed more than {memory / 2**30:.1f} GiB of memory"
                    self._breach = Answer(problem=message)
                if self._breach is not None:
                    self._process.kill()

    def _rss(self) -> int:
        with contextlib.suppress(psutil.NoSuchProcess):
            return int(self._usage.memory_info().rss)
        return 0
