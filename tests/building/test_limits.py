"""ONNX Runtime runs in a worker during a build, under limits."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest

import partitioner
from partitioner.engines import onnx_runtime, processes
from partitioner.system import limits
from partitioner.tensors.ranges import Range
from partitioner.tensors.signature import Port, Signature
from partitioner.tensors.synthesis import MAX, synthesise
from tests.support.models import check, f32, i64, model, noise
from tests.support.runaways import RUNAWAYS

ENDLESS = RUNAWAYS["a Loop that never ends"].proto


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(limits, "LOOP_SECONDS", 1)
    monkeypatch.setattr(limits, "GENERATED_RUN_BYTES", 200 << 20)


@pytest.fixture
def crash_on(monkeypatch):
    """Makes ONNX Runtime die in the worker, in the named method, on a model with the operator."""

    def arrange(op, method):
        code = f"""
import signal
from partitioner.engines import worker
real = worker._run
def run(job):
    if {op.encode()!r} in job.model and bool(job.feed) == {method == "run"}:
        signal.raise_signal(signal.SIGFPE)
    return real(job)
worker._run = run
"""
        monkeypatch.setattr(processes, "START", f"exec({code!r}); {processes.START}")

    return arrange


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_generated_run_that_fails_costs_a_note(build, name):
    proto, options, message, feed = RUNAWAYS[name]
    bundle, plan = build(proto, no_check=True, **options)
    notes = [note for note in plan.notes if "a run on generated inputs failed" in note]
    assert len(notes) == (message is not None)
    assert all(message in note and "--sample" in note for note in notes)
    if feed is not None:
        check(bundle, proto, feed, tolerance=0.02 if "precision" in options else 1e-4)


def test_a_sample_tells_what_the_generated_run_could_not(build):
    without = build(ENDLESS, no_check=True)[1]
    bundle, plan = build(ENDLESS, samples=[{"x": f32([0.5])}])
    assert any("no run has counted the trips of 'a'" in note for note in without.notes)
    assert (plan.fallbacks, plan.notes) == ([], [])
    with partitioner.InferenceSession(bundle, "cpu") as session:
        assert session.run(None, {"x": f32([0.5])})[0].tolist() == [0]


def test_a_sample_has_the_builds_own_time_limit(build):
    with pytest.raises(
        partitioner.FeedError, match=r"sample 1: .* not finish in 2 s \(see --build-timeout"
    ):
        build(ENDLESS, samples=[{"x": f32([1])}], build_timeout=2)


def test_a_check_on_generated_inputs_has_the_memory_limit_too(build):
    proto = model(
        "(float[1] x) => (y) { c = Expand(x, sizes)  y = Exp(c) }", sizes=i64([20000, 20000])
    )
    (block,) = build(proto)[1].blocks
    assert block.checked == "none"
    assert block.check_note.endswith("of memory on generated inputs; give real ones with --sample")


def test_a_crash_in_a_run_is_named_and_costs_only_that_run(build, crash_on):
    crash_on("Unique", "run")
    proto = model("(float[4] x) => (y, z) { y, i, r, n = Unique(x)  z = Exp(x) }")
    bundle, plan = build(proto)
    assert (plan.summary.engines, "crashed (Floating point exception)" in plan.notes[0]) == (
        1,
        True,
    )
    check(bundle, proto, {"x": noise(4)})
    with pytest.raises(partitioner.FeedError, match="fails on sample 1: ONNX Runtime crashed"):
        build(proto, samples=[{"x": noise(4)}])


def test_a_crash_while_folding_leaves_the_node(build, crash_on):
    crash_on("Sqrt", "run")
    proto = model("(float[4] x) => (y) { r = Sqrt(c)  y = Add(x, r) }", c=f32([1, 4, 9, 16]))
    bundle, plan = build(proto)
    assert plan.blocks[0].ops == ["Sqrt", "Add"]
    check(bundle, proto, {"x": noise(4)})


def test_a_crash_while_loading_is_an_error_that_says_so(build, crash_on):
    crash_on("Tanh", "load")
    with pytest.raises(partitioner.ModelError, match="cannot load the model: ONNX Runtime crashed"):
        build(model("(float[4] x) => (y) { y = Tanh(x) }"))


def test_no_model_runs_in_the_builds_own_process(build, monkeypatch):
    text = """(float[2,2] x) => (y) {
        r = Sqrt(c)  i = com.microsoft.Inverse(x)  q = com.microsoft.DynamicQuantizeMatMul(i, w, r)
        u, a, b, n = Unique(q)  y = Exp(u)
    }"""
    proto = model(text, c=f32([4]), w=np.eye(2, dtype=np.int8))
    onnx_runtime.reads_opset(proto.opset_import[0].version)  # it loads a model of our own
    monkeypatch.delattr("partitioner.engines.ort_session.OrtSession")
    assert build(proto, samples=[{"x": noise(2, 2)}], dequantize=True)[1].summary.engines == 2


def test_a_type_that_numpy_lacks_passes_between_runs(build, monkeypatch):
    monkeypatch.setattr("partitioner.shapes.observe._SEGMENT", 1)
    text = "(float[4] x) => (y) { h = Cast<to=16>(x)  f = Cast<to=1>(h)  u, a, b, n = Unique(f)  y = Exp(u) }"
    plan = build(model(text), samples=[{"x": f32([1, 2, 2, 3])}])[1]
    assert plan.blocks[-1].ranges["u"].opt == [3]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_run_that_would_not_end(tmp_path, stop):
    onnx.save(ENDLESS, tmp_path / "m.onnx")
    np.savez(tmp_path / "s.npz", x=f32([1]))
    command = [
        "env",
        "--default-signal",
        sys.executable,
        "-m",
        "partitioner",
        "build",
        "m.onnx",
        "-o",
        "b",
        "--sample",
        "s.npz",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=-1, text=True) as child:
        next(line for line in child.stderr if "Deriving" in line)
        (worker,) = psutil.Process(child.pid).children()
        while sum(worker.cpu_times()[:2]) < 1.5:
            worker.cpu_percent(0.05)
        child.send_signal(stop)
        assert (child.wait(), child.stderr.read().strip()) == (130, "interrupted")
    assert not worker.is_running()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "s.npz"]


@pytest.mark.parametrize("shape", [[5, 2], [1, 7], [0, 4], [4, 0], [2, 3]])
def test_a_sample_is_tiled_or_cropped_along_each_axis(shape):
    signature = Signature([Port("x", "tensor(float)", ["a", "b"], True)], [], [])
    sample = {"x": noise(2, 3)}
    tiled = synthesise(signature, {"x": Range([0, 0], shape, shape)}, [sample], MAX)["x"]
    rows, columns = np.indices(shape)
    assert np.array_equal(tiled, sample["x"][rows % 2, columns % 3])
