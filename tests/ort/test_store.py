"""The stored bundles: who can read them, what they are built from, and how many build at once."""

import threading
from contextlib import ExitStack

import filelock
import numpy as np
import onnx
import onnxruntime
import pytest

from partitioner import OptionError, PartitionerError, PartitionerWarning
from partitioner.ort import background_build, engine_loader, job
from partitioner.ort.slots import MOST_BUILDERS
from tests.ort.conftest import MODEL, feed_of, opened
from tests.support.access import mode_of, readable_by_others
from tests.support.changes import WAYS, save_two_versions
from tests.support.models import assert_same, model, noise, reference

FEED = feed_of(3)


def test_only_its_owner_reads_the_store(gpu, built, cache):
    assert readable_by_others(built.cache) == []
    assert [mode_of(path) for path in built.cache.glob("bundle-*")] == [0o700]
    (cache / "notes.txt").write_text("mine")
    for path in (cache, *cache.rglob("*")):  # as an earlier release left it
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert opened(built.path, cache).status().running == "engines"
    assert readable_by_others(cache) == [cache / "notes.txt"]


def test_a_model_that_is_replaced_and_put_back_does_not_poison_it(gpu, tmp_path, monkeypatch):
    other = onnx.ModelProto.FromString(MODEL.SerializeToString())
    other.graph.initializer[0].raw_data = noise(4, 4, seed=1).tobytes()
    path, build_with = save_two_versions(tmp_path, MODEL, other), job.build_with

    def build_the_other(*arguments, **options):
        with WAYS["folder exchanged"](tmp_path):
            return build_with(*arguments, **options)

    monkeypatch.setattr(job, "build_with", build_the_other)
    monkeypatch.setattr(engine_loader.BuilderProcess, "__init__", lambda *_: None)
    monkeypatch.setattr(engine_loader.BuilderProcess, "kill", lambda _: None)
    monkeypatch.setattr(
        engine_loader.BuilderProcess, "build", lambda _, *order: job.run_job(*order)
    )
    session = opened(path, tmp_path / "cache", options={"no_check": True})
    session.run(None, FEED)
    assert session.wait_for_build()
    assert_same(session.run(None, FEED), reference(MODEL, FEED))


@pytest.mark.parametrize("held_elsewhere", [0, MOST_BUILDERS - 1])
def test_many_sessions_share_a_few_builders(gpu, built, tmp_path, monkeypatch, held_elsewhere):
    started, finish = threading.Semaphore(0), threading.Event()

    def start_builder(*_):
        started.release()
        finish.wait()
        raise PartitionerError("it was only counted")

    monkeypatch.setattr(engine_loader, "BuilderProcess", start_builder)
    monkeypatch.setattr(background_build, "FIRST_PAUSE", 0)
    with ExitStack() as stack:
        stack.callback(finish.set)
        for number in range(held_elsewhere):  # as another process with this cache would
            stack.enter_context(filelock.FileLock(tmp_path / f"lock-{number:064x}"))
        caches = [tmp_path if held_elsewhere else tmp_path / str(n) for n in range(6)]
        sessions = [
            opened(built.path, cache, options={"dims": {"N": rows}})
            for rows, cache in enumerate(caches, 1)
        ]
        assert all(started.acquire(timeout=60) for _ in range(MOST_BUILDERS - held_elsewhere))
        assert not started.acquire(timeout=0.5)
    with pytest.warns(PartitionerWarning, match="only counted"):
        assert not any(session.wait_for_build() for session in sessions)
    assert [session.status().builds for session in sessions] == [1] * 6


def test_a_bundle_refuses_options_that_replace_a_weight_which_it_has_folded(build, tmp_path):
    text = """(float[4] x) => (float[4] y) {
        c = Constant<value = float[4] {1, 2, 3, 4}>()  k = Mul(scale, c)  y = Add(x, k) }"""
    bundle, _ = build(model(text, scale=noise(4)))
    for name, array in (("scale", noise(4)), ("c", noise(4)), ("scale", np.empty(0, "f"))):
        options = onnxruntime.SessionOptions()
        options.add_initializer(name, weight := onnxruntime.OrtValue.ortvalue_from_numpy(array))
        with pytest.raises(OptionError, match="replace initializers"):
            opened(bundle, tmp_path, options, ["CPUExecutionProvider"])
        del options, weight
    opened(bundle, tmp_path, onnxruntime.SessionOptions(), ["CPUExecutionProvider"])
