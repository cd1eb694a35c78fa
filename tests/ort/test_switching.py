"""The switch to engines, their widening, and all that can go wrong with either."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

from partitioner import PartitionerWarning
from partitioner.kernels import device
from partitioner.ort import background_build, builder
from tests.ort.conftest import MODEL, break_engines, feed_of, opened
from tests.support.models import assert_same, f32, model, reference
from tests.support.runtime_cases import fields

FEED = feed_of(3)
RIGHT = reference(MODEL, FEED)


def corrupt(blueprints):
    for blueprint in blueprints:
        blueprint.corrupt = lambda outputs: [a + 1 if a.dtype == "f" else a for a in outputs]


def one_warning(message, action):
    with pytest.warns(PartitionerWarning, match=message) as caught:
        result = action()
    assert [Path(warning.filename).parent for warning in caught] == [Path(__file__).parent]
    return result


def test_eight_threads_with_growing_shapes_lose_no_call_to_the_switch_or_a_widening(
    gpu, built, tmp_path
):
    session, theirs = opened(built.path, tmp_path), onnxruntime.InferenceSession(built.path)
    most, stop, pace = [4], threading.Event(), threading.Semaphore(0)

    def calls(thread):
        count = 0
        while not stop.wait(0.02):
            count += 1
            feed = feed_of(1 + (count + thread) % most[0], seed=thread)
            assert_same(session.run(None, feed), theirs.run(None, feed))
            pace.release()
        return count

    def let_calls_pass():
        while pace.acquire(blocking=False):
            pass
        assert all(pace.acquire(timeout=60) for _ in range(200))

    with ThreadPoolExecutor(8) as threads:
        counts = [threads.submit(calls, thread) for thread in range(8)]
        try:
            for builds, most[0] in enumerate((4, 20), 1):
                let_calls_pass()
                assert session.wait_for_build()
                let_calls_pass()  # those that began before it have ended
                before = session.status()
                let_calls_pass()
                after = session.status()
                assert after.onnxruntime_calls == before.onnxruntime_calls > 0
                assert after.engine_calls > before.engine_calls
                assert after.builds == builds and after.ranges["x"].max[0] >= 2 * most[0]
        finally:
            stop.set()
    status = session.status()
    assert sum(count.result() for count in counts) == status.engine_calls + status.onnxruntime_calls
    assert len(list(tmp_path.glob("bundle-*"))) == 1


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_next_session_starts_on_the_engines(gpu, built, as_bytes):
    session = opened(built.path.read_bytes() if as_bytes else built.path, built.cache)
    assert_same(session.run(None, FEED), RIGHT)
    status = session.status()
    assert fields(status)[:4] == ("engines", "", "idle", 0) and fields(status)[6:8] == (1, 0)
    assert (status.ranges["x"].min, status.ranges["x"].max) == ([1, 4], [8, 4])


def test_other_weights_or_options_do_not_get_those_engines(gpu, built, tmp_path):
    changed = onnx.load(built.path)
    changed.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.eye(4, dtype="f"), "w"))
    for session in (
        opened(changed.SerializeToString(), built.cache, build=False),
        opened(built.path, built.cache, build=False, options={"precision": "fp16"}),
    ):
        assert fields(session.status())[:3] == ("onnxruntime", "building is forbidden", "off")


def test_a_forbidden_build_never_starts(gpu, built, monkeypatch):
    monkeypatch.setenv("PARTITIONER_BUILD", "0")
    session, wide = opened(built.path, built.cache, build=True), feed_of(30)
    found = one_warning("forbidden", lambda: [session.run(None, wide) for _ in range(2)])
    assert_same(found[1], reference(MODEL, wide))
    assert session.wait_for_build() and session.status().builds == 0


def test_a_killed_build_leaves_onnx_runtime_serving_with_one_warning(
    gpu, built, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        builder, "START", "import os; print('a banner', flush=True); os.kill(os.getpid(), 9)"
    )
    session = opened(built.path, tmp_path)

    def go_on():
        session.run(None, FEED)
        assert not session.wait_for_build()
        return [session.run(None, feed) for feed in (feed_of(50), FEED)]

    assert_same(one_warning(r"process ended \(Killed\)", go_on)[1], RIGHT)
    assert fields(session.status())[2:4] == ("failed", 1) and not list(tmp_path.glob("bundle-*"))


def test_a_failed_widening_keeps_the_engines(gpu, built, cache, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(built.path.read_bytes())
    session = opened(path, cache)
    onnx.save(model("(float[N, 4] x) => (y) { y = Abs(x) }"), path)
    session.run(None, feed_of(30))
    assert not one_warning("has changed since", session.wait_for_build)
    assert_same(session.run(None, FEED), RIGHT)
    assert session.status().engine_calls == 1


def test_wrong_engines_are_neither_used_nor_stored(gpu, built, cache):
    session, before = opened(built.path, cache), (built.bundle / "SHA256SUMS").read_bytes()
    gpu.on_learning = corrupt
    session.run(None, wide := feed_of(30))
    one_warning("differ from ONNX Runtime: output 'y'", session.wait_for_build)
    assert_same(session.run(None, wide), reference(MODEL, wide))
    assert [(bundle / "SHA256SUMS").read_bytes() for bundle in cache.glob("bundle-*")] == [before]


def test_engines_that_only_the_builders_onnx_runtime_agrees_with_are_not_used(gpu, built, cache):
    session = opened(built.path, cache)
    live = session._InferenceSession__server._reference.session()
    live.run = lambda *a, real=live.run, **k: [-x if x.dtype == "f" else x for x in real(*a, **k)]
    session.run(None, feed_of(30))
    assert not one_warning("differ from ONNX Runtime", session.wait_for_build)


def test_a_call_that_an_engine_fails_is_repeated(gpu, built):
    session = opened(built.path, built.cache)
    break_engines(gpu)
    found = one_warning("from now on", lambda: [session.run(None, FEED) for _ in range(2)])
    assert_same(found, [RIGHT, RIGHT])
    assert session.status().running == "onnxruntime"


def test_a_damaged_bundle_is_built_again_and_the_builds_are_bounded(gpu, built, cache, monkeypatch):
    monkeypatch.setattr(background_build, "MOST_BUILDS", 1)
    next(cache.glob("bundle-*/engines/*")).write_bytes(b"damage")
    session = opened(built.path, cache)
    assert session.status().reason == "no call has shown the shapes yet"
    session.run(None, FEED)
    assert session.wait_for_build()
    one_warning("has made its 1 builds", lambda: session.run(None, feed_of(30)))
    assert session.wait_for_build() and session.status().builds == 1


def test_a_size_that_data_decides_is_widened_too(gpu, tmp_path):
    text = "(float n) => (y) { u = Range(zero, n, one)  y = Tanh(u) }"
    session = opened(
        (proto := model(text, zero=f32(0), one=f32(1))).SerializeToString(),
        tmp_path,
        options={"exclude_op": "Range"},
    )
    few, many = {"n": f32(3)}, {"n": f32(50)}
    for builds, feed in enumerate((few, many), 1):
        assert_same(session.run(None, feed), reference(proto, feed))
        assert session.wait_for_build() and session.status().builds == builds
    gpu.counts.clear()
    assert_same(session.run(None, many), reference(proto, many))
    assert gpu.counts["ran engine"] == 1


def test_engines_that_do_not_fit_the_cache_run_with_a_warning(gpu, built, cache, monkeypatch):
    monkeypatch.setenv("PARTITIONER_CACHE_MB", "0")
    (session := opened(built.path, cache)).run(None, wide := feed_of(30))
    assert one_warning("raise PARTITIONER_CACHE_MB", session.wait_for_build)
    assert_same(session.run(None, wide), reference(MODEL, wide))
    assert session.status().engine_calls == 1 and not list(cache.glob("bundle-*"))


def test_with_no_gpu_nothing_is_built(no_gpu, built, tmp_path):
    session = one_warning("no NVIDIA driver", lambda: opened(built.path, tmp_path))
    assert_same(session.run(None, FEED), RIGHT)
    assert not session.wait_for_build() and not list(tmp_path.iterdir())


def test_dropping_a_session_ends_its_build(gpu, built, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "START", "import time; time.sleep(600)")
    session = opened(built.path, tmp_path)
    session.run(None, FEED)
    while (process := session._InferenceSession__server._background_build._loader.builder) is None:
        assert not session.wait_for_build(0.05)
    done = session._InferenceSession__server._background_build._done
    assert session.status().build == "building"
    with warnings.catch_warnings(record=True) as caught:
        del session
        assert done.wait(60)
    assert not (
        caught or psutil.pid_exists(process._process.pid) or list(tmp_path.glob("bundle-*"))
    )


@pytest.mark.parametrize("change", ["CUDA", "release", "GPU", "TensorRT"])
def test_stored_engines_are_not_trusted_on_a_changed_machine(
    gpu, built, cache, tmp_path, monkeypatch, change
):
    if change == "CUDA":
        gpu.driver += 10
    elif change == "release":
        (release := tmp_path / "version").write_text("580.95")
        monkeypatch.setattr(device, "DRIVER_RELEASE", release)
    elif change == "GPU":
        gpu.multiprocessors += 2
    else:
        monkeypatch.setattr(sys.modules["tensorrt_rtx"], "__version__", "1.99.0")
    session = opened(built.path, cache)
    assert session.status().running == "onnxruntime"
    if change == "CUDA":  # under which the same engine now computes something else
        gpu.on_learning = corrupt
        session.run(None, FEED)
        assert not one_warning("differ from ONNX Runtime", session.wait_for_build)
