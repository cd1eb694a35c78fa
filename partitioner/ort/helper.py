"""A new Python process that runs functions for this one, which cannot use CUDA itself."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from partitioner.engines.processes import python_command
from partitioner.errors import DeviceError, InternalError, PartitionerError, internal
from partitioner.system.launch import environment_for_workers

_START = "from partitioner.ort.helper import serve; serve()"
_EXIT_SECONDS = 10  # in which it saves its compiled kernels


class HelperProcess:
    """Takes one call at a time. Functions, arguments and results are pickled."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        for end in self._connection, theirs:
            os.set_blocking(end.fileno(), True)  # gevent's sockets are not
        with theirs:
            self._process = subprocess.Popen(
                [*python_command(_START), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment_for_workers(),
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._lock = threading.Lock()
        self._end = weakref.finalize(self, _end, self._process, self._connection, os.getpid())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            try:
                self._connection.send((function, arguments))
                error, result = self._connection.recv()
            except BaseException as cause:
                self._connection.close()  # or the next call would get this one's answer
                if isinstance(cause, OSError | EOFError):
                    raise DeviceError(
                        "the helper process that held the engines has ended",
                        remedy="open a new session",
                    ) from cause
                raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with self._lock:
            self._end()


def _end(process: subprocess.Popen[bytes], connection: Connection, owner: int) -> None:
    if os.getpid() != owner:
        return
    with connection, contextlib.suppress(OSError, subprocess.TimeoutExpired):
        connection.send((sys.exit, ()))  # a forked process may be holding the pipe open
        process.wait(_EXIT_SECONDS)
    process.kill()
    process.wait()


def serve() -> None:
    connection = Connection(int(sys.argv[-1]))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            answer: tuple[Exception | None, Any]
            try:
                answer = None, function(*arguments)
            except (PartitionerError, InternalError) as error:
                answer = error, None
            except Exception as error:
                answer = internal(error), None
            connection.send(answer)
