"""Starts Python processes of ours. It imports little, so a command can start workers first."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from partitioner.system.launch import NO_BLAS_SPINNING, environment_for_workers

# The collector would slow the imports down. `serve` turns it on again.
START = "import gc; gc.disable(); from partitioner.engines.worker import serve; serve()"
LARGE_MODEL = 4 << 20  # bytes, from which a build repays a second worker

_started_ahead: list[subprocess.Popen[bytes]] = []


def start_workers_ahead(model: str) -> None:
    """Let the workers for a build of this model load, while this process does its own imports."""
    is_large = os.path.isfile(model) and os.path.getsize(model) >= LARGE_MODEL
    count = min(1 + is_large, usable_cores())
    _started_ahead.extend([_new_worker() for _ in range(count)])


def stop_workers_ahead(*, keep: int) -> None:
    """End those that a build of so few jobs will never claim."""
    while len(_started_ahead) > keep:
        with _started_ahead.pop() as process:
            process.kill()


def worker_process() -> subprocess.Popen[bytes]:
    """Return a worker that awaits its setup. It ends when its input closes."""
    return _started_ahead.pop(0) if _started_ahead else _new_worker()


def python_command(code: str) -> list[str]:
    """Return a command that runs the code in a new Python with this one's `sys.path`."""
    paths = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
    prelude = "import json, sys; sys.path[:] = json.loads(sys.argv[1])"
    return [sys.executable, "-P", "-c", f"{prelude}; {code}", paths]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _new_worker() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        python_command(START),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=_environment(),
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def _environment() -> dict[str, str]:
    """Return an environment with huge pages, as page faults can take half of a large build."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc.hugetlb" not in tunables:
        tunables = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
    check_threads = max(usable_cores() - 1, 1)  # one core is left to the builder
    blas = NO_BLAS_SPINNING | {"OPENBLAS_NUM_THREADS": str(check_threads)}
    return {**blas, **environment_for_workers(), "GLIBC_TUNABLES": tunables}
