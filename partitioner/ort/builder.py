"""The process that builds for a session. Planning is slow Python, which would stall live calls.

Samples reach it through a pipe. It ends when its parent does, and its workers end with it.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from partitioner.accuracy.compare import Tolerance
from partitioner.accuracy.reach import Reach
from partitioner.bundle.modes import OTHERS
from partitioner.engines.processes import python_command
from partitioner.errors import PartitionerError
from partitioner.measure.one_block import BlockRun
from partitioner.options import Options
from partitioner.ort.model_files import ModelFiles
from partitioner.ort.traffic import TrafficSummary
from partitioner.shapes.range_errors import Spelling
from partitioner.system.launch import NO_BLAS_SPINNING, environment_for_workers
from partitioner.tensors.ranges import Range
from partitioner.tensors.signature import Feed, Port

START = "from partitioner.ort.builder import serve; serve()"

_ANSWER_MARKER = b"the answer follows\n"  # Python may print anything while it starts
_READY_MARKER = b"ready for the calls\n"
_NICENESS = 10
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 2


class BuildSpec(NamedTuple):
    """What all the builds of a session have in common."""

    model: ModelFiles | bytes
    digest: str
    size: int  # in bytes, with any external weights
    ports: dict[str, Port]
    options: Options
    learns_ranges: bool  # rather than taking them from the options
    spelling: Spelling
    lender: Path | None = None  # the model's file, if the bundle is to refer to its weights


class BuilderJob(NamedTuple):
    """A request to build a bundle for the calls so far."""

    spec: BuildSpec
    earlier: dict[str, Range]  # the ranges of the bundle that it replaces
    output: Path


class VerifyJob(NamedTuple):
    """A request to verify a bundle that was built on a machine with no GPU."""

    spec: BuildSpec
    bundle: Path
    scratch: Path


class VerifiedFeed(NamedTuple):
    """A feed on which the bundle has passed `verify`, with its results and ONNX Runtime's."""

    feed: Feed
    actual: dict[str, Any]
    expected: dict[str, Any]
    by_default: dict[str, Any]  # ONNX Runtime's, with 8-bit products that may saturate


class Evidence(NamedTuple):
    """What the builder has verified, for the session to repeat on the engines that it loads."""

    feeds: list[VerifiedFeed]
    runs: list[BlockRun]
    allowed: Tolerance
    reach: Reach


class RecheckJob(NamedTuple):
    """A request to check results that differ from the builder's, as only a builder can."""

    spec: BuildSpec
    bundle: Path
    runs: list[BlockRun]
    unproven: list[str]  # the blocks that have no other evidence


Job = BuilderJob | VerifyJob | RecheckJob


class BuilderProcess:
    """A child process that runs one job. It keeps all its temporary files in `scratch`."""

    def __init__(self, scratch: Path, device_id: int, model: ModelFiles | bytes) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        environment = {**NO_BLAS_SPINNING, **environment_for_workers(), "TMPDIR": str(scratch)}
        if device_id:  # a build uses the first GPU that it sees
            gpu = visible[device_id] if device_id < len(visible) else str(device_id)
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._process = subprocess.Popen(
            [*python_command(START), str(os.getpid()), scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            pass_fds=() if isinstance(model, bytes) else model.descriptors,
            umask=OTHERS,  # all that it writes goes into the cache
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def build(self, job: Job, calls: Callable[[], TrafficSummary]) -> Evidence | None:
        """Send the job and return its answer. Raise `PartitionerError` if it fails.

        The builder asks for the `calls` so far once it is ready for them.
        This never reads to the end of a pipe, which any forked process would hold open.
        """
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            _send(process.stdin, job)
            while (line := process.stdout.readline()) and line != _ANSWER_MARKER:
                if line == _READY_MARKER:
                    _send(process.stdin, calls())
            answer: Evidence | str | None = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)  # or our own signal would be taken for the cause
            self.kill()
            code = process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            answer = f"the builder's process ended ({cause}); try `partitioner build` on the model"
        finally:
            self.kill()
            process.wait()
            for stream in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):
                    stream.close()
        if isinstance(answer, str):
            raise PartitionerError(answer)
        return answer

    def kill(self) -> None:
        """Kill the builder and its workers, and wait until the workers are gone."""
        if self._process.returncode is not None:
            return
        with contextlib.suppress(psutil.Error):
            builder = psutil.Process(self._process.pid)
            builder.suspend()  # so that it starts no other
            workers = builder.children(recursive=True)
            for process in (*workers, builder):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(map(_is_alive, workers)) and time.monotonic() < deadline:
                time.sleep(0.01)


def serve() -> None:
    """Run the builder's process: read one job from stdin, and write its answer to stdout."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    parent, scratch = sys.argv[-2:]
    threading.Thread(target=_exit_with_parent, args=(int(parent), scratch), daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    warnings.simplefilter("ignore")  # the plan has them as notes

    def ask_for_calls() -> TrafficSummary:
        answers.write(b"\n" + _READY_MARKER)
        answers.flush()
        summary: TrafficSummary = pickle.load(sys.stdin.buffer)
        return summary

    answer: Evidence | str | None
    try:
        job = pickle.load(sys.stdin.buffer)
        # By name, since it imports this module, and the caller's process must not import it.
        answer = importlib.import_module("partitioner.ort.job").run_job(job, ask_for_calls)
    except PartitionerError as error:
        answer = str(error)
    except Exception as error:
        answer = f"the partitioner has a fault ({error!r}); try `partitioner build` on the model"
    with contextlib.suppress(BrokenPipeError):
        answers.write(b"\n" + _ANSWER_MARKER)
        _send(answers, answer)
    threading.Event().wait()  # until the parent kills this process, or dies itself


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _exit_with_parent(parent: int, scratch: str) -> None:
    """Wait for the parent to die, then kill the workers, remove `scratch` and exit."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while _is_alive(process):
            time.sleep(_POLL_SECONDS)
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            worker.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
