"""Lets thousands of tiny builds in one process share a TensorRT worker, which is slow to start."""

import functools

from partitioner.building import pool
from partitioner.engines.pool import WorkerPool


class _LastingPool(WorkerPool):
    def close(self):
        """Its workers end with this process."""


def share_workers():
    pool.WorkerPool = functools.cache(lambda setup, jobs, seconds: _LastingPool(setup, 1, seconds))
