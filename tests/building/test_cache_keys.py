"""Whatever changes an engine misses the cache."""

import numpy as np
import onnx

import partitioner
from partitioner.engines import pool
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
        pool, "START", "import tensorrt_rtx; tensorrt_rtx.__version__ = '9'; " + pool.START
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
