"""What opening a session imports, reads and checks."""

import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest

from partitioner import BundleError, InferenceSession, PartitionerWarning
from partitioner.bundle import reader
from partitioner.runtime import host_models
from partitioner.tensors.value_types import element_name, numpy_type, parse_type
from tests.support.bundles import FEED, OLD, answer
from tests.support.models import assert_same, model, noise, reference


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_a_call_on_the_cpu_imports_no_library_that_it_does_not_use(bundle):
    code = """
import sys, numpy, partitioner
partitioner.InferenceSession(sys.argv[1], "cpu").run(None, {"x": numpy.ones((2, 80), "f")})
print(sorted({"onnx", "onnx_ir", "google.protobuf", "tensorrt_rtx", "psutil"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code, bundle], text=True) == "[]\n"


def test_the_types_that_are_known_without_onnx_are_as_onnx_has_them():
    for name, number in onnx.TensorProto.DataType.items()[1:]:
        assert parse_type(f"tensor({name.lower()})").dtype == number
        assert element_name(number) == name.lower()
        assert numpy_type(number) == onnx.helper.tensor_dtype_to_np_dtype(number)


def shorten(path):
    path.write_bytes(b"short")


@pytest.mark.parametrize(
    ("device", "damage"),
    [("cpu", flip_a_bit), ("cpu", shorten), ("cuda", shorten)],
)
def test_no_session_opens_on_a_damaged_weight_however_slow_the_check(
    bundle, gpu, monkeypatch, device, damage
):
    gpu.tensorrt.learn(bundle)
    damage(weight := min(bundle.glob("models/weights/*")))
    real = reader.sha256
    monkeypatch.setattr(reader, "sha256", lambda path: time.sleep(0.1) or real(path))
    with pytest.raises(BundleError, match=f"{weight.name} is damaged"):
        InferenceSession(bundle, device)


def test_the_weights_are_checked_while_the_models_load(bundle, monkeypatch):
    loading, hashed, load = threading.Event(), reader.sha256, host_models.OrtModel
    monkeypatch.setattr(reader, "sha256", lambda path: loading.wait(30) and hashed(path))
    monkeypatch.setattr(host_models, "OrtModel", lambda *given: loading.set() or load(*given))
    assert_same(answer(bundle), reference(OLD, FEED))


def test_a_damaged_engine_stops_only_a_session_that_would_load_it(bundle, gpu):
    gpu.tensorrt.learn(bundle)
    flip_a_bit(engine := max(bundle.glob("engines/*")))
    for device in ("cuda", "auto"):
        with pytest.raises(BundleError, match=f"{engine.name} is damaged"):
            InferenceSession(bundle, device)
    assert_same(answer(bundle), reference(OLD, FEED))


def out_of_range(session):
    return {"x": np.ones((session.plan.input_ranges["x"].max[0] + 1, 80), np.float32)}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_on_the_gpu_a_fallback_models_weights_are_checked_when_it_loads(bundle, gpu, is_deleted):
    gpu.tensorrt.learn(bundle)
    flip_a_bit(weight := min(bundle.glob("models/weights/*")))
    with InferenceSession(bundle, "cuda") as session:
        if is_deleted:
            shutil.rmtree(bundle)
        session.run(None, {"x": noise(1, 80)})
        assert session.status().engine_calls == 1
        with pytest.raises(BundleError, match=f"{weight.name} is damaged"):
            session.run(None, out_of_range(session))


def test_on_the_gpu_opening_reads_no_weight_and_hashes_no_engine_slowly(bundle, gpu, monkeypatch):
    gpu.tensorrt.learn(bundle)
    checked, check = [], reader.Bundle._check
    monkeypatch.setattr(
        reader.Bundle, "_check", lambda *given: checked.append(given[1]) or check(*given)
    )
    InferenceSession(bundle, "cuda").close()
    assert sorted(checked) == [*(f"models/b{n}.onnx" for n in range(3)), "plan.json"]


def test_on_the_gpu_a_fallback_model_loads_only_when_it_must_run(bundle, gpu, monkeypatch):
    gpu.tensorrt.learn(bundle)
    loaded, load = [], host_models.OrtModel

    def recorded(data, *rest):
        loaded.append(onnx.load_from_string(data).graph.node[0].op_type)
        return load(data, *rest)

    monkeypatch.setattr(host_models, "OrtModel", recorded)
    with InferenceSession(bundle, "cuda") as session:
        session.warm_up()
        session.run(None, {"x": noise(1, 80)})
        assert loaded == ["Neg"]
        feed = out_of_range(session)
        with pytest.warns(PartitionerWarning, match="outside"):
            assert_same(session.run(None, feed), reference(OLD, feed))
    assert loaded == ["Neg", "MatMul", "Relu"]


def test_a_seeded_cpu_block_warms_up_after_its_folder_has_gone(build, gpu):
    proto = model(
        """(float[2, 80] x) => (float[2, 80] y) {
            r = RandomUniformLike<seed = 1.0>(x)  m = MatMul(r, w)  y = Tanh(m)
        }""",
        w=noise(80, 80),
    )
    gpu.tensorrt.learn(bundle := build(proto, exclude_op="MatMul")[0])
    with InferenceSession(bundle, "cuda") as session:
        shutil.rmtree(bundle)
        session.warm_up()
        assert_same(session.run(None, FEED), reference(proto, FEED))
