"""The worker processes."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from partitioner.building.pool import Workers
from partitioner.engines import processes
from partitioner.options import Options
from tests.support.bundles import (
    COMMAND,
    assert_untouched,
)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_an_interrupted_build(bundle, number):
    hang = "from partitioner.engines import builder; import time; builder.Builder._build = lambda *a: time.sleep(600); "
    # A background job inherits an ignored SIGINT; a terminal would not.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += f"from partitioner.engines import processes; processes.START = {hang!r} + processes.START; from partitioner.cli.main import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", code, *COMMAND[3:]], cwd=bundle.parent, stderr=-1, text=True
    ) as build:
        next(line for line in build.stderr if "Building 2 engines" in line)
        time.sleep(0.3)
        workers = psutil.Process(build.pid).children()
        build.send_signal(number)
        rest = build.stderr.read()
    deadline = time.monotonic() + 30
    while (
        alive := [w for w in workers if w.is_running() and w.status() != "zombie"]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert not alive
    if number != signal.SIGKILL:
        assert (build.returncode, rest.strip()) == (130, "interrupted")
        assert_untouched(bundle)


def test_a_worker_that_was_started_ahead_ends_if_there_is_one_job(monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 2)
    monkeypatch.setattr(processes, "LARGE_MODEL", 0)
    processes.start_workers_ahead(__file__)
    first, second = processes._started_ahead
    with Workers(Options(jobs=1)):
        assert first.poll() is None and second.poll() is not None
