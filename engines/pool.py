"""Keeps worker processes, gives each request a time limit, and survives their crashes."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil

from partitioner.engines.worker import Answer, Build, Job, Setup, receive, send
from partitioner.errors import DeviceError, InternalError

START = "from partitioner.engines.worker import serve; serve()"

_START_SECONDS = 300
_PARSE_SECONDS = 120
_DYING_SECONDS = 2
_BASE_BYTES = 400 << 20
_COPIES_OF_WEIGHTS = 4  # what a build holds at its peak


class WorkerPool:
    """May be called from many threads; each call has a process to itself."""

    def __init__(self, setup: Setup, jobs: int, seconds: float) -> None:
        self._setup, self.jobs, self._seconds = setup, jobs, seconds
        self._changed = threading.Condition()
        self._workers = [_Worker(setup)]  # it loads TensorRT while the caller loads the model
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
        """Which TensorRT the workers loaded."""
        with self._worker(0) as worker:
            return worker.greeting()

    def ask(self, job: Job, weight_bytes: int) -> Answer:
        """After a crash or a timeout, the answer holds only a `problem`."""
        only_parses = isinstance(job, Build) and not job.request.build
        seconds = min(self._seconds, _PARSE_SECONDS) if only_parses else self._seconds
        with self._worker(_BASE_BYTES + _COPIES_OF_WEIGHTS * weight_bytes) as worker:
            worker.greeting()
            answer = worker.exchange(job, seconds)
        if self._closed:
            raise DeviceError("the build was stopped")
        if answer.errno:
            raise OSError(answer.errno, answer.problem, getattr(job, "target", job.folder))
        return answer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.stop()

    @contextlib.contextmanager
    def _worker(self, need: int) -> Iterator[_Worker]:
        """A job too large for the memory that is left waits until it is alone."""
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
            worker = self._idle.pop()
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
        paths = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); {START}",
                paths,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        assert self.process.stdin is not None and self.process.stdout is not None
        self._requests, self._answers = self.process.stdin, self.process.stdout
        self._greeting: Answer | None = None
        with contextlib.suppress(BrokenPipeError):
            send(self._requests, setup)

    def greeting(self) -> Answer:
        if self._greeting is None:
            self._greeting = self.exchange(None, _START_SECONDS)
        if self._greeting.toolchain is None:
            raise DeviceError(
                f"cannot start TensorRT: {self._greeting.problem}; see `partitioner doctor`"
            )
        return self._greeting

    def exchange(self, job: Job | None, seconds: float) -> Answer:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.process.kill()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            if job is not None:
                send(self._requests, job)
            answer: Answer | None = receive(self._answers, Answer)
        except (BrokenPipeError, ValueError):
            answer = None
        finally:
            timer.cancel()
        if answer is not None and answer.fault:
            raise InternalError(f"the worker failed in the partitioner's own code:\n{answer.fault}")
        if answer is not None and not expired.is_set():
            return answer
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_DYING_SECONDS)  # or our own signal would be taken for the cause
        self.stop()
        subject = "TensorRT" if job is None or isinstance(job, Build) else "the check"
        if expired.is_set():
            words = f"{subject} did not finish in {seconds:g} s (see --build-timeout)"
            return Answer(problem=words)
        code = self.process.returncode
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Answer(problem=f"{subject} crashed ({how})")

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
