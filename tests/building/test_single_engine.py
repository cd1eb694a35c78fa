"""The fast path for a model that builds as one engine."""

import subprocess
import sys

import onnx
import pytest

from partitioner.building import build_engines
from partitioner.engines import pool
from partitioner.graph.weights import WeightStore
from tests.support.models import check, model, noise, reasons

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
        monkeypatch.setattr(pool, "START", f"exec({code!r}); {pool.START}")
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
