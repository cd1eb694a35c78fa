"""One session, called from many threads."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from partitioner import InferenceSession
from partitioner.bundle.reader import Bundle
from partitioner.runtime.host_models import HostModels
from tests.support.models import (
    assert_same,
    f32,
    model,
    noise,
    reference,
)
from tests.support.runtime_cases import CHAIN


def test_thousands_of_calls_from_eight_threads_are_right_and_memory_stays_flat(chain, gpu):
    feeds = [{"x": noise(1 + n % 13 * 5, 4, seed=n)} for n in range(52)]
    expected = [reference(CHAIN, feed) for feed in feeds]

    def call(number):
        outputs = session.run(None, feeds[number * 7 % 52])
        return all(
            np.allclose(a, b, atol=1e-5)
            for a, b in zip(outputs, expected[number * 7 % 52], strict=True)
        )

    with InferenceSession(chain, "cuda") as session, ThreadPoolExecutor(8) as threads:
        session.warm_up(*feeds[:4], concurrency=4)
        assert all(threads.map(call, range(2000)))
        tracemalloc.start()
        before = gpu.bytes_in_use, len(gpu.handles)
        assert all(threads.map(call, range(2000)))
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert (gpu.bytes_in_use, len(gpu.handles)) == before
    assert grown < 300_000  # what the last calls hold; 150 bytes kept per call would exceed it


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_eight_threads_get_their_own_results_and_keep_them(build, gpu, device):
    """From a fault that users of other partitioners have reported."""
    proto = model(
        "(float[N] x) => (float[N] y) { a = Add(x, one) u = Neg(a) y = Mul(u, two) }",
        one=f32(1),
        two=f32(2),
    )
    bundle, _ = build(proto, dims={"N": "1:4:8"})
    gpu.tensorrt.learn(bundle)
    inputs = [np.full(1 + n % 3, n, np.float32) for n in range(400)]
    with (
        InferenceSession(bundle, device, max_concurrency=3) as session,
        ThreadPoolExecutor(8) as threads,
    ):
        results = list(threads.map(lambda x: session.run(None, {"x": x})[0], inputs))
        assert sum(type(item).__name__ == "Stream" for item in gpu.handles.values()) <= 3
    assert all((y == -2 * (x + 1)).all() for x, y in zip(inputs, results, strict=True))


@pytest.mark.parametrize(("reduction", "threads"), [("none", 4), ("add", 1)])
def test_a_scatter_that_would_lose_updates_gets_one_thread(build, reduction, threads):
    text = f"""(float[9, 64] x, int64[200000, 1] at, float[200000, 64] new) => (y) {{
        y = ScatterND<reduction="{reduction}">(x, at, new)
    }}"""
    path, plan = build(model(text), exclude_op="ScatterND")
    session = HostModels(Bundle(path), (), 4).of(plan.blocks[0]).session
    assert session.get_session_options().intra_op_num_threads == threads


def test_one_threads_copies_do_not_wait_for_anothers_engine(build, gpu):
    proto = model("(float[4] x) => (float[4] y) { y = Exp(x) }")
    (blueprint,) = gpu.tensorrt.learn(bundle := build(proto)[0]).values()
    running, finish = threading.Event(), threading.Event()

    def hold_the_first_run(outputs):
        if not running.is_set():
            running.set()
            assert finish.wait(30)
        return outputs

    with InferenceSession(bundle, "cuda") as session, ThreadPoolExecutor(1) as thread:
        session.warm_up(feed := {"x": noise(4)}, concurrency=2)
        blueprint.corrupt = hold_the_first_run
        first = thread.submit(session.run, None, feed)
        assert running.wait(30)
        assert_same(session.run(None, feed), expected := reference(proto, feed))
        assert not first.done()
        finish.set()
        assert_same(first.result(), expected)
