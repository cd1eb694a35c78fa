"""Passes idle workers from one build to the next, since starting one is most of a small build.

They are the product's own. A test that changes how they start gets new ones.
"""

import contextlib
import os
from unittest import mock

from partitioner.engines import pool, processes

MOST_IDLE, MOST_BUILDS = 2, 50


class WarmWorkers:
    def __init__(self):
        self._idle = []
        self._usual_start, self._new, self._close = (
            processes.START,
            pool._Worker,
            pool.WorkerPool.close,
        )

    @contextlib.contextmanager
    def installed(self):
        class Worker(self._new):
            def __new__(cls, setup):
                return self._take(setup) or super().__new__(cls)

            def __init__(worker, setup):
                if not hasattr(worker, "circumstances"):
                    super().__init__(setup)
                    worker.circumstances, worker.builds = self._circumstances(setup), 0

        def close(workers):
            self._park_and_close(workers)

        with (
            mock.patch.object(pool, "_Worker", Worker),
            mock.patch.object(pool.WorkerPool, "close", close),
        ):
            yield self
        for worker in self._idle:
            worker.stop()

    def _circumstances(self, setup):
        """None if such a worker must not be shared."""
        if self._usual_start != processes.START or setup.plugins:
            return None
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
        return setup, os.getpid(), os.getcwd(), environment

    def _take(self, setup):
        wanted = self._circumstances(setup)
        for worker in list(self._idle):
            if worker.circumstances == wanted and worker.process.poll() is None:
                with contextlib.suppress(ValueError):  # another thread has taken it
                    self._idle.remove(worker)
                    return worker
        return None

    def _park_and_close(self, workers):
        with workers._changed:
            for worker in list(workers._idle):
                worker.builds += 1
                if worker.circumstances and worker.builds < MOST_BUILDS:
                    workers._idle.remove(worker)
                    workers._workers.remove(worker)
                    self._idle.append(worker)
        self._close(workers)
        while len(self._idle) > MOST_IDLE:
            self._idle.pop(0).stop()
