"""The runtime's own time, on the CPU: python -m tests.simulator -m bench.overhead [FOLDER]

Engine blocks run against a driver and a TensorRT that return at once, so what is left is ours.
With the FOLDER of models, their fallback models are also timed against the uncut models.
"""

import sys
import tempfile
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import onnxruntime as ort

import partitioner
from bench.corpus_models import options_for
from bench.processes import spread
from partitioner.kernels import on_bindings
from partitioner.measure.bench import interleaved
from tests.simulator import current_gpu
from tests.support.models import model

BLOCKS = 50
FEED = {"v0": np.ones(1, np.float32)}
DRIVER_CALLS = (
    "GraphLaunch EventRecord EventSynchronize StreamSynchronize MemcpyHtoDAsync MemcpyDtoHAsync"
).split()


def chain(folder, ops, **options):
    steps = " ".join(f"v{n + 1} = {op}(v{n})" for n, op in enumerate(ops))
    proto = model(f"(float[1] v0) => (v{len(ops)}) {{ {steps} }}")
    cuts = [f"v{n}" for n in range(1, len(ops))]
    partitioner.build(proto, folder, strategy="fewest", cut_at=cuts, **options)
    return folder


def bare_calls():
    """What the same number of CPU blocks costs in ONNX Runtime alone, called in three ways."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    empty = model("(float[1] v0) => (y) { y = Neg(v0) }").SerializeToString()
    sessions = [
        ort.InferenceSession(empty, options, ["CPUExecutionProvider"]) for _ in range(BLOCKS)
    ]
    target, bindings = np.empty(1, np.float32), [session.io_binding() for session in sessions]
    for binding in bindings:
        binding.bind_output("y", "cpu", 0, target.dtype, target.shape, target.ctypes.data)

    def plain():
        for session in sessions:
            session.run(["y"], FEED)

    def with_binding():
        for session, binding in zip(sessions, bindings, strict=False):
            binding.bind_cpu_input("v0", FEED["v0"])
            session.run_with_iobinding(binding)
        return target

    def bound_once():
        for session, binding in zip(sessions, bindings, strict=False):
            session.run_with_iobinding(binding)

    with_binding()
    return plain, with_binding, bound_once


def microseconds(calls, seconds=2):
    return {name: 1e6 * median(times) for name, times in interleaved(calls, seconds).items()}


def per_block(calls, rounds=400):
    """Time the calls in many short turns. Return each turn's microseconds for one block."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # which brings its data back into the processor's cache
            times[name].append(timeit.timeit(call, number=3))
    return {name: np.array(turns) * 1e6 / 3 / BLOCKS for name, turns in times.items()}


def runtime_overhead(folder):
    gpu = current_gpu()
    plain, with_binding, bound_once = bare_calls()
    with partitioner.InferenceSession(
        chain(folder / "cpu", ["Neg"] * BLOCKS, exclude_op="Neg"), "cpu"
    ) as session:
        found = per_block({"ours": partial(session.run, None, FEED), "bare": plain})
    print(f"an empty ONNX Runtime call: {spread(found['bare'], '.1f')} us")
    print(f"ours per CPU block: {spread(found['ours'] - found['bare'], '.1f')} us")

    bundle = chain(folder / "mixed", ["Neg", "ReduceMax"] * BLOCKS, exclude_op="Neg")
    for graphs in (True, False):
        with (
            partitioner.InferenceSession(bundle, "cuda", cuda_graphs=graphs) as session,
            ExitStack() as stubs,
        ):
            assert sum(block.has_guards for block in session.plan.blocks) == BLOCKS
            gpu.counts.clear()
            session.warm_up(FEED)
            session.run(None, FEED)
            assert bool(gpu.counts["launch_graph"]) == graphs
            for name in DRIVER_CALLS:
                stubs.enter_context(
                    mock.patch.object(on_bindings.driver, f"cu{name}", lambda *_: (0,))
                )
            stubs.enter_context(
                mock.patch.object(gpu.tensorrt.context_class, "execute_async_v3", lambda *_: True)
            )
            ours = partial(session.run, None, FEED)
            found = per_block({"ours": ours, "each": with_binding, "once": bound_once})
        each, once = (spread(found["ours"] - found[bare], ".1f") for bare in ("each", "once"))
        print(
            f"ours per engine block, with its guards, its copies, its wait and the CPU block before it, graphs={graphs}: "
            f"{each} us; over ONNX Runtime with its input bound once, {once} us"
        )


def time_fallback_models(corpus, folder):
    for name, strategy in (("piper", "auto"), ("minilm_int8", "fewest")):
        plan = partitioner.build(
            corpus / f"{name}.onnx", folder / name, strategy=strategy, **options_for(corpus, name)
        )
        feed = dict(np.load(corpus / f"{name}.npz"))
        options = ort.SessionOptions()  # or its threads would spin through the bundle's turn
        options.add_session_config_entry("session.force_spinning_stop", "1")
        uncut = ort.InferenceSession(corpus / f"{name}.onnx", options, ["CPUExecutionProvider"])
        with partitioner.InferenceSession(folder / name, "cpu") as session:
            found = microseconds(
                {"ours": partial(session.run, None, feed), "uncut": partial(uncut.run, None, feed)},
                6,
            )
        figures = f"{found['ours'] / 1e3:.1f} ms against {found['uncut'] / 1e3:.1f} ms uncut"
        print(
            f"{name}, {strategy}, {len(plan.blocks)} blocks: {figures}, ratio {found['ours'] / found['uncut']:.2f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runtime_overhead(Path(scratch))
        if len(sys.argv) > 1:
            time_fallback_models(Path(sys.argv[1]), Path(scratch))
