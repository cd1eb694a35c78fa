"""Keeps worker processes, gives each job its limits, and survives their crashes."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import psutil

from partitioner.engines.driver_faults import mentions_cuda
from partitioner.engines.processes import stop_workers_ahead, worker_process
from partitioner.engines.watchdog import Limits, Watchdog
from partitioner.engines.worker import (
    REFUSALS,
    Answer,
    Build,
    Check,
    Evaluate,
    Job,
    Run,
    Setup,
    Time,
    receive,
    send,
)
from partitioner.errors import DeviceError, InternalError

_START_SECONDS = 300
_PARSE_SECONDS = 120
_EXIT_SECONDS = 2
_SUBJECTS: dict[type, str] = {
    Run: "ONNX Runtime",
    Time: "ONNX Runtime",
    Check: "the check",
    Evaluate: "the check",
}
_BASE_BYTES = 400 << 20
_COPIES_OF_WEIGHTS = 4  # what a build holds at its peak
_NO_LIMITS = Limits()


class WorkerPool:
    """Runs jobs in worker processes. May be called from many threads; each gets its own worker."""

    def __init__(self, setup: Setup, jobs: int, seconds: float) -> None:
        self._setup, self.jobs, self._seconds = setup, jobs, seconds
        self._changed = threading.Condition()
        stop_workers_ahead(keep=jobs)
        # It loads its libraries while the caller loads the model.
        self._workers = [_Worker(msgspec.structs.replace(setup, is_first=True))]
        self._idle = list(self._workers)
        self._busy = self._reserved = 0
        self._memory = _available_memory()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def greeting(self) -> Answer:
        """A worker's first answer, which says which TensorRT it loaded."""
        with self._worker(0) as worker:
            return worker.greeting()

    @property
    def started(self) -> int:
        return len(self._workers)

    def start_another(self) -> None:
        """Start a worker ahead of its jobs, if there may be one more."""
        with self._changed:
            if len(self._workers) < self.jobs:
                self._workers.append(_Worker(self._setup))
                self._idle.append(self._workers[-1])

    def ask(self, job: Job, weight_bytes: int, limits: Limits = _NO_LIMITS) -> Answer:
        """Run a job in a worker. After a crash or past a limit, the answer has only a `problem`."""
        if isinstance(job, Build) and not job.request.build:
            limits = Limits(_PARSE_SECONDS)
        weights = _COPIES_OF_WEIGHTS * weight_bytes
        memory = math.inf if isinstance(job, Build) else min(limits.memory + weights, self._memory)
        is_engine = isinstance(job, Build) and job.target is not None
        with self._worker(_BASE_BYTES + weights, newest=is_engine) as worker:
            worker.greeting()
            answer = worker.exchange(job, Limits(min(limits.seconds, self._seconds), memory))
            if answer.reply is not None and mentions_cuda(answer.reply.error):
                worker.stop()  # a sticky error would fail its next job too
        if answer.out_of_time and self._seconds <= limits.seconds:
            problem = f"{answer.problem} (see --build-timeout)"
            answer = msgspec.structs.replace(answer, problem=problem)
        if self._closed:
            raise DeviceError("the build was stopped")
        if answer.errno:
            path = getattr(job, "target", None) or getattr(job, "folder", None)
            raise OSError(answer.errno, answer.problem, path and os.fsdecode(path))
        return answer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.stop()

    @contextlib.contextmanager
    def _worker(self, need: int, *, newest: bool = False) -> Iterator[_Worker]:
        """Reserve a worker and `need` bytes. A job that does not fit waits until it is alone.

        Engines take the newest worker, which leaves the checks to one that has ONNX Runtime loaded.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._closed
                    or not self._busy
                    or (self._busy < self.jobs and self._reserved + need <= self._memory)
                )
            )
            if self._closed:
                raise DeviceError("the build was stopped")
            if not self._idle:
                self._workers.append(_Worker(self._setup))
                self._idle.append(self._workers[-1])
            worker = (max if newest else min)(self._idle, key=self._workers.index)
            self._idle.remove(worker)
            self._busy, self._reserved = self._busy + 1, self._reserved + need
        try:
            yield worker
        finally:
            with self._changed:
                self._busy, self._reserved = self._busy - 1, self._reserved - need
                if worker.process.poll() is None:
                    self._idle.append(worker)
                self._changed.notify_all()


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self.process = worker_process()
        assert self.process.stdin is not None and self.process.stdout is not None
        self._requests, self._answers = self.process.stdin, self.process.stdout
        self._greeting: Answer | None = None
        self._watchdog = Watchdog(self.process)
        with contextlib.suppress(BrokenPipeError):
            send(self._requests, setup)

    def greeting(self) -> Answer:
        if self._greeting is None:
            self._greeting = self.exchange(None, Limits(_START_SECONDS))
        if kind := REFUSALS.get(self._greeting.refusal):
            raise kind(self._greeting.problem)
        if self._greeting.toolchain is None:
            raise DeviceError(
                f"cannot start TensorRT: {self._greeting.problem}; see `partitioner doctor`"
            )
        return self._greeting

    def exchange(self, job: Job | None, limits: Limits) -> Answer:
        """Send the job, if any, and wait within the limits for the worker's next answer."""
        subject = _SUBJECTS.get(type(job), "TensorRT")
        self._watchdog.arm(subject, limits)
        try:
            if job is not None:
                send(self._requests, job)
            answer: Answer | None = receive(self._answers, Answer)
        except (BrokenPipeError, ValueError):
            answer = None
        finally:
            breach = self._watchdog.disarm()
        if answer is not None and answer.fault:
            cause = answer.fault.splitlines()[-1]
            raise InternalError(f"{cause}\nIn a worker process:\n{answer.fault}")
        if answer is not None and breach is None:
            return answer
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)  # or our own signal would be taken for the cause
        self.stop()
        code = self.process.returncode
        cause_of_exit = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return breach or Answer(problem=f"{subject} crashed ({cause_of_exit})")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self._requests, self._answers):
            with contextlib.suppress(OSError):
                stream.close()


def _available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # a container's limit is lower than its host's
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available
