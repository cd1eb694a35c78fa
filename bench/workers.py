"""Lets thousands of tiny builds in one process share a TensorRT worker, which is slow to start."""

import functools

from partitioner.build import service
from partitioner.engines.pool import Pool


class _LastingPool(Pool):
    def close(self):
        """Its workers end with this process."""


def share_workers():
    service.Pool = functools.cache(lambda setup, jobs, seconds: _LastingPool(setup, 1, seconds))
