"""One model, built once, for the tests of `partitioner.ort`."""

import shutil
from types import SimpleNamespace

import onnx
import pytest

import partitioner.ort as ort
from tests.simulator.drop_in import learning, simulated_everywhere
from tests.support.models import DATA_SHEETS, model, noise

OPTIONS = {
    "strategy": "fewest",
    "tf32": False,
    "exclude_op": "Gather",
    "device_profile": DATA_SHEETS,
}
MODEL = model(
    """(float[N, 4] x, int64[N] at, float[4] bias) => (float[N, 4] y, float[N] picked, bool[N, 4] big) {
        a = MatMul(x, w)  y = Add(a, bias)  big = Greater(y, x)  picked = Gather(table, at)
    }""",
    w=noise(4, 4),
    bias=noise(4),
    table=noise(5),
)
MODEL.producer_name, MODEL.model_version, MODEL.doc_string = "a writer", 7, "<b>é</b>"
onnx.helper.set_model_props(MODEL, {"character": "a\nb\n字"})


def feed_of(rows, seed=0):
    return {"x": noise(rows, 4, seed=seed), "at": abs(3 * noise(rows, seed=seed)).astype("i8") % 5}


def opened(source, cache, *arguments, options=(), **keywords):
    build_options = {**OPTIONS, "cache_dir": cache, **dict(options)}
    return ort.InferenceSession(source, *arguments, build_options=build_options, **keywords)


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    """The model's file, a cache with its engines for 1 to 8 rows, and a bundle."""
    folder = tmp_path_factory.mktemp("drop-in")
    onnx.save(MODEL, path := folder / "model.onnx")
    with simulated_everywhere():
        session = opened(path, folder / "cache")
        session.run(None, feed_of(3))
        assert session.wait_for_build(), session.status()
        shutil.copytree(session.status().bundle, folder / "bundle")
    return SimpleNamespace(path=path, cache=folder / "cache", bundle=folder / "bundle")


@pytest.fixture
def cache(built, tmp_path):
    return shutil.copytree(built.cache, tmp_path / "cache")


@pytest.fixture
def gpu():
    with learning() as device:
        yield device


def break_engines(gpu):
    for blueprint in gpu.tensorrt.blueprints.values():
        gpu.tensorrt.fail(blueprint, "enqueue")
