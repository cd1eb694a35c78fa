"""How `bench` sets up ONNX Runtime's providers, and what it says of them."""

import os

import numpy as np
import pytest
from onnx.numpy_helper import to_array

from partitioner.engines.onnx_runtime import CUDA, TENSORRT
from partitioner.engines.ort_providers import TENSORRT_RTX
from partitioner.measure import bench, ort_baselines
from partitioner.measure.contenders import Unavailable
from partitioner.measure.precision import in_precision
from tests.simulator.baselines import install_providers
from tests.simulator.machine import learn_while_building
from tests.support.models import model, noise
from tests.support.runtime_cases import CHAIN, ONE_ENGINE, chain_feed, costs


@pytest.fixture
def baselines(gpu, monkeypatch):
    def no_engine(*_):
        raise Unavailable("these tests do not wait for its build")

    monkeypatch.setattr(bench, "plain_engine", no_engine)
    return install_providers(gpu, monkeypatch)


def contenders(bundle, **options):
    results = bench.benchmark(bundle, chain_feed(3), CHAIN, 0.005, [1], **options)
    return {c.name.removeprefix("onnxruntime-"): c for c in results.contenders}


def test_tensorrt_providers_have_cuda_behind_them_and_the_bundles_ranges(chain, baselines):
    baselines.refused = {"user_compute_stream"}  # which only a session with a graph is given
    found = contenders(chain)
    assert list(map(list, baselines.asked)) == [[CUDA], [TENSORRT, CUDA], [TENSORRT_RTX, CUDA]]
    cuda, classic, rtx = (next(iter(chain.values())) for chain in baselines.asked)
    for prefix, options in (("trt", classic), ("nv", rtx)):
        ranges = [options[f"{prefix}_profile_{point}_shapes"] for point in ("min", "opt", "max")]
        assert ranges == ["x:0x4", "x:3x4", "x:64x4"]
    assert (cuda["use_tf32"], classic["trt_fp16_enable"], rtx["enable_cuda_graph"]) == (
        0,
        False,
        "1",
    )
    assert found["tensorrt-rtx"].nodes == {TENSORRT_RTX: 1}


def test_a_provider_that_refuses_the_ranges_runs_without_them(chain, baselines):
    baselines.refused = {"nv_profile_min_shapes"}
    rtx = contenders(chain)["tensorrt-rtx"]
    assert (rtx.status, "ranges" in rtx.setup, "CUDA graphs" in rtx.setup) == ("ok", False, True)


@pytest.mark.parametrize("on_device", [True, False])
def test_a_wrongly_declared_output_shape_costs_no_contender(build, gpu, baselines, on_device):
    proto = model("(float[N, 4] x) => (float[N, 4] y) { y = Concat<axis=0>(x, x) }")
    gpu.tensorrt.learn(bundle := build(proto, dims={"N": "1:4:64"})[0])
    results = bench.benchmark(bundle, chain_feed(3), proto, 0.005, [1], on_device=on_device)
    assert [c.max_abs_error for c in results.contenders] == [0, 0, 0, 0, None, 0]


def test_no_figure_has_the_name_of_a_provider_that_did_not_run(chain, baselines):
    baselines.missing, baselines.idle = {CUDA}, {TENSORRT_RTX}
    found = contenders(chain)
    for name, message in (("cuda", "did not load"), ("tensorrt-rtx", "took none of the nodes")):
        assert (found[name].latency_ms, message in found[name].reason) == (None, True)


def test_a_provider_that_leaves_nodes_to_the_cpu_for_want_of_cuda_has_fallen_back(chain, baselines):
    baselines.missing, baselines.cpu_nodes = {CUDA}, 1
    rtx = contenders(chain)["tensorrt-rtx"]
    assert (rtx.status, f"for want of {CUDA}" in rtx.reason) == ("fell back", True)


@pytest.mark.parametrize("binding_wins", [True, False])
def test_from_host_arrays_a_provider_takes_its_faster_way(
    chain, baselines, monkeypatch, binding_wins
):
    baselines.refused = {"user_compute_stream"}

    def seconds(call):
        is_bound = not hasattr(call, "func")
        return 1 if is_bound == binding_wins else 2

    monkeypatch.setattr(ort_baselines, "typical_seconds", seconds)
    cuda = contenders(chain)["cuda"]
    assert ("pinned memory" in cuda.setup, cuda.max_abs_error) == (binding_wins, 0)


@pytest.mark.parametrize("on_device", [True, False])
def test_what_a_timed_call_of_one_engine_copies(build, gpu, monkeypatch, on_device):
    """The plain engine and the bundle do the same work."""
    found = {}

    def once(calls, seconds):
        for name in ("bundle", "tensorrt"):
            gpu.counts.clear()
            calls[name]()
            found[name] = costs(gpu), gpu.counts["launch_graph"]
        return {name: [1] for name in calls}

    learn_while_building(gpu, monkeypatch)
    install_providers(gpu, monkeypatch)
    monkeypatch.setattr(bench, "interleaved", once)
    bundle, _ = build(ONE_ENGINE, dims={"N": "0:4:64"})
    bench.benchmark(bundle, chain_feed(3), ONE_ENGINE, 0.005, [2], on_device=on_device)
    expected = {"copies": 0 if on_device else 2, "allocations": 0, "waits": 1}, 1
    assert found == {"bundle": expected, "tensorrt": expected}


def favour_graphs(monkeypatch, baselines, wins=True):
    def seconds(call):
        before = baselines.replays
        call()
        return 1 if (baselines.replays > before) == wins else 2

    monkeypatch.setattr(ort_baselines, "typical_seconds", seconds)


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("wins", [True, False])
def test_a_provider_replays_its_own_graph_if_that_is_faster(
    chain, baselines, monkeypatch, on_device, wins
):
    favour_graphs(monkeypatch, baselines, wins)
    results = bench.benchmark(chain, chain_feed(3), CHAIN, 0.005, [1, 2], on_device=on_device)
    for contender in results.contenders[2:4]:
        assert ("a CUDA graph, for one" in contender.setup, contender.max_abs_error) == (wins, 0)
        assert ("no CUDA graph (it is slower)" in contender.setup) != wins
        assert list(contender.calls_per_s) == [1, 2]


def test_a_provider_that_refuses_a_graph_says_so(chain, baselines):
    baselines.refused = {"trt_cuda_graph_enable"}
    classic = bench.benchmark(chain, chain_feed(3), CHAIN, 0.005, [1]).contenders[3]
    assert classic.status == "ok" and "no CUDA graph (it refuses an option)" in classic.setup


def test_a_provider_that_fails_in_its_capture_costs_only_its_graph(chain, baselines):
    baselines.fails_in_capture = True
    found = contenders(chain)
    assert "no CUDA graph (enqueue failed)" in found["cuda"].setup
    assert found["bundle"].status == "ok" and found["cuda"].max_abs_error == 0


def test_bfloat16_baselines_keep_constants_that_float16_cannot_hold(build):
    proto = model(
        "(float[3] x) => (float[3] y) { y = Add(x, w) }", w=np.float32([1e-12, 1e6, -1e38])
    )
    (weight,) = in_precision(proto, build(proto, precision="bf16")[1], ()).model.graph.initializer
    np.testing.assert_allclose(to_array(weight).astype("f"), [1e-12, 1e6, -1e38], rtol=2**-8)


def test_steps_of_one_shape_replay_a_providers_graph(build, gpu, baselines, monkeypatch):
    proto = model(
        "(float[4] x, float[4] h) => (float[4] y, float[4] next) { next = Add(x, h) y = Abs(next) }"
    )
    gpu.tensorrt.learn(bundle := build(proto)[0])
    favour_graphs(monkeypatch, baselines)
    results = bench.benchmark(bundle, {"x": noise(4)}, proto, 0.005, state={"next": "h"}, steps=3)
    cuda = results.contenders[2]
    assert (cuda.setup.endswith("a CUDA graph"), cuda.max_abs_error) == (True, 0)


def test_tensorrt_providers_do_without_tf32_or_say_that_they_cannot(chain, baselines):
    baselines.refused = {"user_compute_stream"}
    found = bench.benchmark(chain, chain_feed(3), CHAIN, 0.005, [1]).contenders
    assert baselines.tf32_overrides == [None, "0", None]
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ
    assert [found[n].precision for n in (2, 3, 5)] == [
        "fp32",
        "fp32",
        "tf32",
    ]


def test_the_baselines_of_a_bfloat16_bundle_compute_in_bfloat16(build, gpu, baselines):
    proto = model(
        "(float[1, 2, 8, 8] x) => (float[1, 2, 6, 6] y) { c = Conv(x, w) y = Relu(c) }",
        w=noise(2, 2, 3, 3),
    )
    gpu.tensorrt.learn(bundle := build(proto, precision="bf16")[0])
    cuda = bench.benchmark(bundle, {"x": noise(1, 2, 8, 8)}, proto, 0.005, [1]).contenders[2]
    assert cuda.precision == "bf16" and 2**-11 < cuda.max_rel_error < 2**-5
