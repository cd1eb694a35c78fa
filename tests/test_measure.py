"""`verify`, the build's own check of numbers, and `bench`."""

import json

import numpy as np
import onnx
import pytest

import partitioner
from partitioner.build.service import Service
from partitioner.measure import calibration
from partitioner.measure.verify import verify
from tests.models import check, f32, i64, layout, model, noise
from tests.simulated_engine import Blueprint

TEXT = "(float[N, 4] x) => (float[N, 4] y) { a = Tanh(x) u = Neg(a) b = Mul(u, w) v = Neg(b) y = Exp(v) }"
PROTO, FEED = model(TEXT, w=f32(2)), {"x": noise(2, 4)}


@pytest.fixture
def files(build, tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **FEED)
    return [build(PROTO)[0], "--model", tmp_path / "m.onnx", "--input", tmp_path / "x.npz"]


@pytest.fixture
def live_gpu(gpu, monkeypatch):
    """The simulated GPU learns each engine as the real builder makes it; `wrong` may spoil some."""
    gpu.wrong, real = lambda twin: False, Service.build

    def build(service, request):
        outcome = real(service, request)
        if not outcome.reply.error:
            twin = onnx.ModelProto.FromString(request.model)
            values = {name: request.values[name] for name in outcome.reply.shape_inputs}
            blueprint = Blueprint(twin, service.folder / "models", request.shapes, values)
            if gpu.wrong(twin):
                blueprint.corrupt = lambda outputs: [output + 1 for output in outputs]
            gpu.tensorrt.add((service.folder / outcome.engine).read_bytes(), blueprint)
        return outcome

    monkeypatch.setattr(Service, "build", build)
    return gpu


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (f32([1.0001, 0]), f32([1, 0]), True),
        (f32([1.01, 0]), f32([1, 0]), False),
        (f32([0.5, -3e38]), f32([0, -3e38]), False),
        (f32([np.nan, np.inf]), f32([np.nan, np.inf]), True),
        (f32([np.nan]), f32([1]), False),
        (f32([np.inf]), f32([-np.inf]), False),
        (i64([2**60 + 1]), i64([2**60]), False),
        (f32([1]), np.array([1.0]), False),
        (f32([[1]]), f32([1]), False),
        ([{"a": 1.0}], [{"a": 1.1}], False),
        (np.array(["a"], object), np.array(["b"], object), False),
    ],
)
def test_comparison(actual, expected, passes):
    assert compare(actual, expected, tolerance("fp32", tf32=False)).passed == passes


def test_with_no_gpu_verify_says_what_it_did_not_check(cli, files, no_gpu):
    result = cli("verify", *files)
    assert result.status == 0
    assert "The engines' numbers were not checked" in result.out


def test_verify_names_the_first_block_that_departs_from_the_model(cli, files):
    onnx.save(model(TEXT, w=f32(3)), files[2])
    result = cli("verify", *files, "--device=cpu")
    assert result.status == 1
    assert (
        "The first block that departs is b2: against the model, 'b' differs by up to" in result.out
    )
    assert cli("verify", *files, "--device=cpu", "--rtol=10").status == 0


def test_verify_names_the_first_engine_that_departs_from_its_twin(cli, files, gpu):
    blueprints = gpu.tensorrt.learn(files[0])
    assert cli("verify", *files).status == 0
    blueprints["b2"].corrupt = lambda outputs: [outputs[0] + 0.25]
    result = cli("verify", *files)
    assert result.status == 1
    assert (
        "The first block that departs is b2: against its twin, 'b' differs by up to 0.25 ("
        in result.out
    )
    assert "ok   block b4" in result.out
    assert not gpu.leaks


def test_verify_compares_whatever_randomness_does_not_reach(build):
    text = "(float[4] x) => (noisy, quiet) { r = RandomNormalLike(x) noisy = Add(x, r) z = Mul(r, zero) quiet = Add(z, w) }"
    proto, other = (model(text, zero=f32(0), w=f32(w)) for w in (1, 2))
    bundle, _ = build(proto)
    with partitioner.InferenceSession(bundle, "cpu") as session:
        assert (
            session.run(None, {"x": noise(4)})[0].tolist()
            != session.run(None, {"x": noise(4)})[0].tolist()
        )
    assert verify(bundle, proto, {"x": noise(4)}, device="cpu").passed
    assert not verify(bundle, other, {"x": noise(4)}, device="cpu").outputs["quiet"].passed


class TestTheBuildChecksNumbers:
    PROTO = model(
        "(float[4] x) => (float[4] y) { a = Abs(x) b = Tanh(a) c = Add(b, a) y = Relu(c) }"
    )

    def test_a_wrong_node_goes_to_the_cpu(self, build, live_gpu):
        live_gpu.wrong = lambda twin: any(node.op_type == "Tanh" for node in twin.graph.node)
        _, plan = build(self.PROTO, samples=[{"x": noise(4)}])
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["b"]), ("tensorrt", ["c", "y"])]
        assert (plan.fallbacks[0].reason, plan.notes) == ("wrong_result", [])
        assert not live_gpu.leaks

    def test_a_node_that_is_wrong_only_in_float16_goes_to_float32(self, build, live_gpu):
        def halves_tanh(twin):
            graph = onnx.shape_inference.infer_shapes(twin).graph
            halved = {
                info.name for info in graph.value_info if info.type.tensor_type.elem_type == 10
            }
            return any(node.op_type == "Tanh" and node.input[0] in halved for node in graph.node)

        live_gpu.wrong = halves_tanh
        _, plan = build(self.PROTO, samples=[{"x": noise(4)}], precision="fp16")
        assert (list(plan.blocks[0].float32_nodes), plan.fallbacks) == (["b"], [])

    def test_without_samples_it_says_so(self, build, live_gpu):
        assert build(self.PROTO)[1].notes == [
            "the engines' numbers were not checked: give real inputs with --sample"
        ]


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
        PROTO, device_profile=tmp_path / "p.json"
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
