"""One opening, as far as the end of the first call on an engine. bench.costs runs it.

python -m bench.first_call session MODEL FEED OPTIONS    through `partitioner.ort`
python -m bench.first_call engine BUNDLE FEED            the bundle's first engine, by hand
"""

import json
import os
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil

import partitioner.ort as ort
from bench.processes import private_bytes
from partitioner.bundle.format import Plan
from partitioner.engines.runner import Loader
from partitioner.engines.single import SingleEngine
from partitioner.kernels.device import open_device
from partitioner.system.memory import return_freed_memory
from partitioner.tensors.value_types import numpy_type, parse_type
from tests.simulator import MACHINE_VARIABLE, current_gpu


def through_a_session(model, feed, options):
    """It never waits for the build, since that would skip the pause before one."""
    session = ort.InferenceSession(model, build_options=json.loads(options))
    session.run(None, feed)
    while (status := session.status()).running != "engines":
        if status.build not in ("waiting", "building"):
            sys.exit(status.reason)
        time.sleep(0.01)
    if not status.engine_calls:
        session.run(None, feed)
    assert session.status().engine_calls == 1
    return session, status.bundle


def by_hand(bundle, feed, plan):
    block = plan.blocks[0]
    data = Path(bundle, block.engine).read_bytes()
    if MACHINE_VARIABLE in os.environ:
        current_gpu().tensorrt.learn(bundle)  # as it does for a session
    types = [numpy_type(parse_type(plan.tensors[name].type).dtype) for name in block.outputs]
    engine = SingleEngine(Loader(plan.toolchain, open_device(0)), data, types)
    engine.run([feed[name] for name in block.inputs])
    return engine, bundle


def main(way, path, feed_file, *options):
    feed, process = dict(np.load(feed_file)), psutil.Process()
    if way == "engine":
        options = [msgspec.json.decode(Path(path, "plan.json").read_bytes(), type=Plan)]
    before, start = private_bytes(process), time.perf_counter()
    opened, bundle = (by_hand if way == "engine" else through_a_session)(path, feed, *options)
    seconds = time.perf_counter() - start
    time.sleep(0.2)
    return_freed_memory()  # what a simulated engine has computed with
    private = private_bytes(process) - before
    print(json.dumps({"seconds": seconds, "private": private, "bundle": str(bundle)}))
    if way == "engine":
        opened.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
