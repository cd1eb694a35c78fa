"""`--precision fp16`, and `bench`."""

import json

import onnx
import pytest

import partitioner
from partitioner.measure import calibration
from tests.models import THREE_ENGINES, check, f32, model, noise
from tests.simulation import learn_while_building


@pytest.fixture
def live_gpu(gpu, monkeypatch):
    learn_while_building(gpu, monkeypatch)
    return gpu


def test_fp16_halves_weights_keeps_the_edges_and_lists_what_stays(build):
    proto = model(
        """(float[2, 80] x) => (float[2, 80] y, float[2, 80] z) {
        m = MatMul(x, w)  r = Relu(m)  masked = Add(r, mask)  y = Softmax(masked)
        big = Mul(r, thousand)  huge = Mul(big, thousand)  z = Tanh(huge)
    }""",
        w=noise(80, 80) / 9,
        mask=f32([0, -1e9] * 40),
        thousand=f32(1000),
    )
    bundle, plan = build(proto, precision="fp16", samples=[{"x": noise(2, 80)}])
    kept = plan.blocks[0].float32_nodes
    assert set(kept) == {"masked", "y", "huge", "z"}
    assert ("'mask' lies outside" in kept["masked"], "on the samples" in kept["huge"]) == (
        True,
        True,
    )
    twin = onnx.load(bundle / plan.blocks[0].model)
    assert [tensor.data_type for tensor in twin.graph.initializer if len(tensor.dims) == 2] == [
        onnx.TensorProto.FLOAT16
    ]
    check(bundle, proto, {"x": noise(2, 80)}, tolerance=5e-3)


@pytest.mark.parametrize(
    ("steps", "x", "words"),
    [
        ("m = MatMul(x, w) y = Log(m)", 1e-5, "never rose above"),
        ("m = MatMul(x, w) c = Concat<axis=1>(m, m) y = Cos(c)", 4001, "an angle"),
    ],
)
def test_fp16_keeps_tiny_values_and_angles(steps, x, words):
    proto = model(f"(float[1, 1] x) => (y) {{ {steps} }}", w=f32([[0.7]]))
    plan = partitioner.plan(proto, strategy="fewest", precision="fp16", samples=[{"x": [[x]]}])
    assert words in plan.blocks[0].float32_nodes["m"]


def test_with_no_gpu_bench_labels_nothing_as_tensorrt(cli, files, tmp_path, no_gpu):
    result = cli(
        "bench",
        *files,
        "--seconds=0.05",
        "--json",
        "--trace",
        tmp_path / "t.json",
        "--write-profile",
        tmp_path / "p.json",
    )
    report = json.loads(result.out)
    ours, reference, *others = report["contenders"]
    assert (report["environment"]["gpu"], ours["status"], reference["status"]) == (
        None,
        "fell back",
        "ok",
    )
    assert all((other["status"], other["latency_ms"]) == ("unavailable", None) for other in others)
    assert min(ours["load_s"], ours["first_call_ms"], ours["calls_per_s"]["4"]) > 0
    assert (
        0 < ours["latency_ms"]["median"] <= ours["latency_ms"]["p90"] <= ours["latency_ms"]["p99"]
    )
    assert [(part["kind"], part["name"]) for part in report["parts"]] == [
        ("cpu", f"b{n}") for n in range(5)
    ]
    slices = [
        event
        for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert len(slices) == 7
    assert "gpu_gflops" not in json.loads((tmp_path / "p.json").read_text())
    assert partitioner.plan(
        model(THREE_ENGINES, w=f32(2)), device_profile=tmp_path / "p.json"
    ).settings.device_profile.startswith("CPU measured")
    assert "so nothing below is a GPU figure" in cli("bench", *files, "--seconds=0.05").out


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_on_the_simulated_gpu_bench_runs_a_plain_engine_and_sees_providers_fall_back(
    cli, files, live_gpu, no_gpu
):
    live_gpu.tensorrt.learn(files[0])
    report = json.loads(cli("bench", *files, "--seconds=0.05", "--json").out)
    contenders = {contender["name"]: contender for contender in report["contenders"]}
    assert [contender["status"] for contender in contenders.values()] == [
        "ok",
        "ok",
        "unavailable",
        "unavailable",
        "ok",
    ]
    assert contenders["tensorrt"]["max_abs_error"] < 1e-5
    assert [part["kind"] for part in report["parts"]].count("upload") == 3
    assert not live_gpu.leaks


def test_a_measured_profile_has_every_gpu_figure(live_gpu, monkeypatch):
    for name, size in (("_GPU_SIDE", 64), ("_CPU_SIDE", 64), ("_ELEMENTS", 4096)):
        monkeypatch.setattr(calibration, name, size)
    profile = calibration.measure_profile(0)
    assert (
        min(
            profile[name]
            for name in ("gpu_gflops", "gpu_gbytes_per_s", "copy_gbytes_per_s", "launch_us")
        )
        > 0
    )
