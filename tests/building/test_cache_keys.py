"""Whatever changes an engine misses the cache."""

import numpy as np
import onnx

import partitioner
from partitioner.engines import processes
from tests.support.bundles import (
    NEW,
    OLD,
    OPTIONS,
)
from tests.support.models import (
    check,
    model,
)


def test_every_setting_that_changes_an_engine_misses(tmp_path):
    def hits(**options):
        return partitioner.build(
            OLD, tmp_path / "b", cache_dir=tmp_path / "c", **OPTIONS | options
        ).summary.cache_hits

    assert [
        hits(),
        hits(),
        hits(dims={"N": 3}),
        hits(precision="fp16"),
        hits(tf32=True),
        hits(no_cache=True),
    ] == [0, 2, 0, 0, 0, 0]
    assert (
        partitioner.build(
            NEW, tmp_path / "b", **OPTIONS, cache_dir=tmp_path / "c"
        ).summary.cache_hits
        == 1
    )


def test_another_tensorrt_version_misses(tmp_path, monkeypatch):
    partitioner.build(OLD, tmp_path / "b", **OPTIONS)
    monkeypatch.setattr(
        processes,
        "START",
        "import tensorrt_rtx; tensorrt_rtx.__version__ = '1.7.99'; " + processes.START,
    )
    assert partitioner.build(OLD, tmp_path / "b", **OPTIONS).summary.cache_hits == 0


def test_a_weight_an_attribute_or_an_external_file_each_miss_the_cache(tmp_path):
    """From a fault that users of other partitioners have reported."""
    path, bundle = tmp_path / "m.onnx", tmp_path / "b"
    options = {"strategy": "fewest", "cache_dir": tmp_path / "cache"}

    def run(weight, alpha, size=1):
        text = f"(float[{size}] x) => (float[{size}] y) {{ m = Mul(x, w) y = LeakyRelu<alpha={alpha}>(m) }}"
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(
            model(text, w=np.full(size, weight, np.float32)),
            path,
            save_as_external_data=True,
            location="w.bin",
        )
        hits = partitioner.build(path, bundle, **options).summary.cache_hits
        return hits, check(bundle, path, {"x": np.ones(size, np.float32)})[0][0]

    assert [run(2, 0.5), run(3, 0.5), run(2, 0.5), run(-2, 0.5), run(-2, 0.25)] == [
        (0, 2),
        (0, 3),
        (1, 2),
        (0, -1),
        (0, -0.5),
    ]
    assert [run(2, 0.5, 8192), run(3, 0.5, 8192), run(2, 0.5, 8192)] == [(0, 2), (0, 3), (1, 2)]


def test_classic_tensorrt_gets_its_timing_cache_back(build, tmp_path, monkeypatch):
    """TensorRT-RTX builds under the other's name. It has the same calls, though it times nothing."""
    log = tmp_path / "received"
    code = f"""
import msgspec
from partitioner.engines import builder, worker
start, attach, edit = worker._start, builder.Builder._attach_timings, msgspec.structs.replace
def relabelled(setup):
    made, greeting = start(setup)
    return made, edit(greeting, toolchain=edit(greeting.toolchain, flavour="classic"))
def logged(self, config):
    with open({str(log)!r}, "a") as file:
        print(None if self.timings is None else bool(self.timings), file=file)
    return attach(self, config)
worker._start, builder.Builder._attach_timings = relabelled, logged
"""
    monkeypatch.setattr(processes, "START", f"exec({code!r}); {processes.START}")
    for op, no_cache in (("Exp", False), ("Abs", True)):
        proto = model(f"(float[2] x) => (y) {{ a = {op}(x)  n = Neg(a)  y = Tanh(n) }}")
        plan = build(proto, cache_dir=tmp_path / "c", no_cache=no_cache, no_check=True)[1]
        assert plan.summary.engines == 2
    build(model("(float[2] x) => (y) { y = Abs(x) }"), cache_dir=tmp_path / "c", no_check=True)
    assert log.read_text().split() == ["False", "True", "False", "True", "True"]
