"""Random models through build and run: python -m bench.random_models [COUNT]

The strategies take turns, and each result is compared with ONNX Runtime.
"""

import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

from bench.workers import share_workers
from tests.support.models import reference
from tests.support.random_models import STRATEGIES, check_seed, random_model


def crashes_onnx_runtime(seed):
    """Its optimiser can crash on a valid model, which leaves nothing to compare with."""
    if (child := os.fork()) == 0:
        proto, _ = random_model(random.Random(seed), np.random.default_rng(seed))
        with contextlib.suppress(Exception):
            reference(proto, {})
        os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def run(seed):
    if crashes_onnx_runtime(seed):
        print(f"seed {seed}: ONNX Runtime crashes on the uncut model", flush=True)
        return seed, 0, ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return seed, check_seed(seed, Path(folder), STRATEGIES[seed % 4]).summary.engines, ""
        except Exception:
            return seed, 0, traceback.format_exc(limit=-3)


if __name__ == "__main__":
    count, engines, failures = int(sys.argv[1]) if len(sys.argv) > 1 else 2000, 0, 0
    with multiprocessing.Pool(initializer=share_workers) as pool:
        for seed, built, problem in pool.imap_unordered(run, range(count)):
            engines, failures = engines + built, failures + bool(problem)
            if problem:
                print(f"seed {seed}: {problem}", flush=True)
    print(f"{count} models, {engines} engines, {failures} failures")
    sys.exit(bool(failures))
