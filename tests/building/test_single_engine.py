"""The fast path for a model that builds as one engine."""

import subprocess
import sys
import threading

import onnx
import pytest

from partitioner.building import build_engines
from partitioner.engines import pool, processes
from partitioner.engines.worker import Check
from partitioner.graph.weights import WeightStore
from tests.support.models import check, f32, i64, model, noise, reasons

TEXT = "(float[512, 512] x) => (y) { a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) y = LAST }"


def heavy(last="Tanh(c)"):
    return model(TEXT.replace("LAST", last), w=noise(512, 512) / 32)


def test_a_build_times_the_cpu_only_if_that_can_move_a_node(build):
    def measured(proto, **options):
        return build(proto, device_profile=None, **options)[1].summary.cpu_measured

    light = model("(float[2] x) => (y) { y = Tanh(x) }")
    assert not measured(heavy(), strategy="auto")
    assert not measured(heavy("Neg(c)"), strategy="fewest", exclude_op="Neg")
    assert measured(heavy("Neg(c)"), strategy="auto", exclude_op="Neg")
    assert measured(light, strategy="auto")


@pytest.mark.parametrize("objects", [False, True])
def test_probes_that_run_beside_the_build_still_decide(build, monkeypatch, objects):
    """The real parser is told to expect another type of Tanh, so its probe objects."""
    code = """
from partitioner.engines import builder, request
real = builder.Builder.answer
def call(self, asked, folder, target):
    if not asked.build and b"Tanh" in asked.model:
        asked.outputs[0] = request.ExpectedOutput("output_0", "int32", None)
    return real(self, asked, folder, target)
builder.Builder.answer = call
"""
    if objects:
        monkeypatch.setattr(processes, "START", f"exec({code!r}); {processes.START}")
    monkeypatch.setattr(build_engines, "_MANY_NODES", 1)
    bundle, plan = build(heavy(), no_check=True, no_cache=True, jobs=2)
    assert reasons(plan) == ({"y": "operator"} if objects else {})
    assert len(list(bundle.glob("engines/*"))) == 1
    check(bundle, heavy(), {"x": noise(512, 512)})


def test_it_imports_no_library_that_it_does_not_use(tmp_path):
    onnx.save(heavy(), tmp_path / "m.onnx")
    code = """
import sys, partitioner
partitioner.build("m.onnx", "b", strategy="fewest", no_check=True)
print(sorted({"scipy", "sympy", "rich", "onnx_shape_inference"} & set(sys.modules)))
import onnx_ir
print(onnx_ir.SymbolicDim("n") + 1)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["[]", "n + 1"]


def test_each_weight_is_stored_once_and_the_engine_gets_the_first_worker(build, monkeypatch):
    stored, store = [], WeightStore._store
    monkeypatch.setattr(WeightStore, "_store", lambda *args: stored.append(args[1]) or store(*args))
    jobs, exchange = [], pool._Worker.exchange
    monkeypatch.setattr(
        pool._Worker, "exchange", lambda *args: jobs.append(args) or exchange(*args)
    )
    monkeypatch.setattr(build_engines, "_MANY_NODES", 1)
    text = "(float[512, 512] x) => (y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    weights = {name: noise(512, 512, seed=name == "w") / 32 for name in "uvw"}
    bundle, _ = build(proto := model(text, **weights), no_check=True, no_cache=True, jobs=2)
    assert sorted(tensor.name for tensor in stored) == ["u", "v", "w"]
    assert len(list(bundle.glob("models/weights/*"))) == 2
    assert [worker for worker, job, _ in jobs if getattr(job, "target", None)] == [jobs[0][0]]
    check(bundle, proto, {"x": noise(512, 512)})


@pytest.mark.parametrize("excluded", [(), "Neg"])
def test_a_network_is_checked_once_and_while_its_engine_is_built(build, monkeypatch, excluded):
    checks, checked, exchange = [], threading.Event(), pool._Worker.exchange

    def hold_the_build(worker, job, limits):
        if getattr(job, "target", None):
            assert checked.wait(60)
        answer = exchange(worker, job, limits)
        if isinstance(job, Check):
            checks.append(job)
            checked.set()
        return answer

    monkeypatch.setattr(pool._Worker, "exchange", hold_the_build)
    monkeypatch.setattr(build_engines, "_MANY_NODES", 1)
    options = {"no_cache": True, "jobs": 2, "no_check": False, "exclude_op": excluded}
    plan = build(heavy("Neg(c)" if excluded else "Tanh(c)"), **options)[1]
    assert (len(checks), plan.blocks[0].checked) == (1, "network")


def test_a_free_worker_checks_networks_while_the_last_engine_is_built(build, monkeypatch):
    checks, checked, exchange = [], threading.Semaphore(0), pool._Worker.exchange
    first_build = threading.Lock()

    def hold_the_first_build(worker, job, limits):
        if getattr(job, "target", None) and first_build.acquire(blocking=False):
            assert checked.acquire(timeout=60) and checked.acquire(timeout=60)
        answer = exchange(worker, job, limits)
        if isinstance(job, Check):
            checks.append(job)
            checked.release()
        return answer

    monkeypatch.setattr(pool._Worker, "exchange", hold_the_first_build)
    proto = model("(float[4] x) => (y) { a = Exp(x)  b = Neg(a)  y = Tanh(b) }")
    bundle, plan = build(proto, no_cache=True, jobs=2, no_check=False, exclude_op="Neg")
    assert len(checks) == 2
    assert [block.checked for block in plan.blocks if block.engine] == ["network"] * 2
    check(bundle, proto, {"x": noise(4)})


def test_a_resize_of_a_size_from_data_is_lowered_before_it_can_fail_a_build(build):
    def ops(count):
        proto = model(
            f"""(float[3] x) => (y) {{
                total = ReduceSum<keepdims = 0>(x)  count = Cast<to = 7>(total)
                steps = Range(zero, {count}, one)  floats = Cast<to = 1>(steps)
                moved = Add(floats, total)  row = Unsqueeze(moved, axes)
                y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(row, , scales)
            }}""",
            zero=i64(0),
            one=i64(1),
            six=i64(6),
            axes=i64([0, 1]),
            scales=f32([1, 1, 2]),
        )
        bundle, plan = build(proto, samples=[feed := {"x": f32([1, 2, 3])}])
        check(bundle, proto, feed)
        return [op for block in plan.blocks if block.engine for op in block.ops]

    assert "Resize" not in ops("count") and "Resize" in ops("six")
