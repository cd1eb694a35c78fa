"""A session under `partitioner exec`: it reports its status, and may finish its build at exit."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # so that its exit handler runs after ours
import contextlib
import json
import os
import secrets
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, Protocol

from partitioner.runtime.counts import Status
from partitioner.system.launch import Launch, current_launch

_EAGER_CALLS = 100  # each of these is reported at once, in case the process is killed
_INTERVAL = 0.1  # seconds by which later reports may lag


class Server(Protocol):
    @property
    def reference(self) -> Any: ...

    def status(self) -> Status: ...
    def wait(self, timeout: float | None) -> bool: ...


class SessionReport:
    """Keeps one file up to date for each process that uses the session."""

    def __init__(self, launch: Launch, model: Path | bytes, server: Server) -> None:
        self._launch, self._server, self._name = launch, server, secrets.token_hex(8)
        self._model = f"a model of {len(model)} bytes" if isinstance(model, bytes) else str(model)
        ports = server.reference.get_inputs()
        self._names = [name for p in ports for name in (p.name, *p.shape) if isinstance(name, str)]
        self._process, self._calls, self._is_write_due = os.getpid(), 0, False
        self._write()

    def note_call(self) -> None:
        self._calls += 1
        if self._process != os.getpid():
            self._process, self._calls, self._is_write_due = os.getpid(), 1, False
        if self._calls <= _EAGER_CALLS:
            self._write()
        elif not self._is_write_due:
            self._is_write_due, timer = True, threading.Timer(_INTERVAL, self._write)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # the interpreter is ending
                timer.start()

    def finish(self, *, waits: bool = False) -> None:
        if self._process != os.getpid():  # a forked process that has made no call
            return
        if waits and self._server.status().build in ("waiting", "building"):
            print(f"partitioner: finishing the build for {self._model!r}", file=sys.stderr)
            self._server.wait(None)
        self._write()

    def _write(self) -> None:
        self._is_write_due = False
        if not self._launch.reports:
            return
        path = Path(self._launch.reports, f"{self._name}-{os.getpid()}.json")
        partial = path.with_suffix(f".{threading.get_ident()}")
        facts = {"model": self._model, "names": self._names}
        with contextlib.suppress(OSError):  # a report is not worth a failed call
            partial.write_text(json.dumps(facts | self._server.status()), "ascii")
            partial.replace(path)


_reports: weakref.WeakSet[SessionReport] = weakref.WeakSet()
_waited_for: list[SessionReport] = []  # a session that the program drops would end its build


def start_report(session: object, model: Path | bytes, server: Server) -> SessionReport | None:
    """Return the session's report, or None if the program was not launched by `exec`."""
    if (launch := current_launch()) is None:
        return None
    report = SessionReport(launch, model, server)
    _reports.add(report)
    weakref.finalize(session, report.finish)
    if launch.waits:
        _waited_for.append(report)
    return report


def _finish_all() -> None:
    for report in list(_reports):
        report.finish(waits=report in _waited_for)
    _waited_for.clear()


# Unlike `atexit`, this runs while threads can still start, and in multiprocessing's children too.
# It is refused if the interpreter is ending already.
if current_launch() is not None:
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
