"""Opening a session: its devices, its fallbacks and what it loads."""

import gc
import subprocess
import sys
import warnings

import numpy as np
import pytest

import partitioner
from partitioner import DeviceError, FeedError, InferenceSession, PartitionerWarning
from partitioner.engines import pool, runner
from partitioner.engines.runner import Mode
from partitioner.kernels.memory import Memory
from partitioner.runtime import gpu_code
from partitioner.runtime.contexts import Contexts
from tests.simulator.context import IExecutionContext
from tests.simulator.machine import as_classic, simulated
from tests.support import ROOT
from tests.support.models import (
    assert_same,
    f32,
    model,
    noise,
    reference,
)
from tests.support.runtime_cases import BACKENDS, chain_feed, run_and_compare


def test_a_feed_on_which_the_model_fails_leaves_the_session_usable(build, gpu):
    proto = model(
        "(float[3] x, int64[1] i) => (float[1] y) { r = Relu(x) g = Gather(r, i) y = Abs(g) }"
    )
    bundle, _ = build(proto, exclude_op="Gather")
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        for _ in range(3):
            with pytest.raises(FeedError, match="in block b1.*out of data bounds"):
                session.run(None, {"x": f32([1, 2, 3]), "i": [7]})
            assert session.run(["y"], {"x": f32([1, 2, 3]), "i": [2]})[0].tolist() == [3]


def test_the_gpu_is_chosen_by_index(chain):
    with pytest.raises(DeviceError, match="no GPU 1: this process sees 1"):
        InferenceSession(chain, "cuda", device_id=1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sessions_on_two_gpus_keep_to_their_own(chain_bundle, backend):
    with simulated(chain_bundle, count=2) as gpu:
        with (
            InferenceSession(chain_bundle, "cuda", backend=backend) as first,
            InferenceSession(chain_bundle, "cuda", backend=backend, device_id=1) as second,
        ):
            second.warm_up()
            assert {allocation.owner for allocation in gpu.allocations.values()} == {1}
            for session in (first, second, first, second):
                run_and_compare(session, 4)
            (y,) = second.run(["y"], chain_feed(4), output_device="cuda")
            with pytest.raises(FeedError, match="on GPU 1, and the session is on GPU 0"):
                first.run(None, {"x": y})
        del y
        gc.collect()
        assert not gpu.leaks


def test_classic_tensorrt_runs_changing_shapes_and_graphs(chain_bundle, tmp_path):
    bundle = as_classic(chain_bundle, tmp_path / "classic")
    with simulated(bundle, classic=True) as gpu:
        with InferenceSession(bundle, "cuda", max_concurrency=1) as session:
            session.warm_up()
            contexts = gpu.counts["create_context"]
            gpu.counts.clear()
            for rows in (4, 64, 0, 4):
                run_and_compare(session, rows)
        assert (contexts, gpu.counts["create_context"], gpu.counts["launch_graph"]) == (6, 0, 6)
        assert "configuration" not in gpu.tensorrt.destroyed
        assert not gpu.leaks
    with simulated(bundle, classic=True, capability=89), pytest.raises(DeviceError, match="sm_86"):
        InferenceSession(bundle, "cuda")


def test_a_runtime_cache_that_has_grown_too_large_starts_afresh(chain, gpu, tmp_path, monkeypatch):
    for most in (100, 10, 100):
        monkeypatch.setattr(gpu_code, "_MOST_RUNTIME_CACHE", most)
        InferenceSession(chain, "cuda", cache_dir=tmp_path).close()
    assert gpu.tensorrt.runtime_caches == [b"compiled kernels"] * 3  # for the second's engines


def test_an_engine_that_gives_no_kernels_leaves_the_saved_ones(chain, gpu, tmp_path, monkeypatch):
    InferenceSession(chain, "cuda", cache_dir=tmp_path).close()
    monkeypatch.setattr(runner.Engine, "runtime_cache", lambda _: b"")
    for _ in range(2):
        InferenceSession(chain, "cuda", cache_dir=tmp_path).close()
    assert gpu.tensorrt.runtime_caches == [b"compiled kernels"] * 6


def test_contexts_that_are_closed_are_never_handed_out_again(chain, gpu):
    with InferenceSession(chain, "cuda") as session, session._code.device as device:
        engine = next(iter(session._code.engines.values()))
        memory = Memory(device)
        contexts = Contexts(engine, memory, 1, Mode.GENERAL)
        for _ in range(2):
            contexts.open()
            assert contexts.for_shapes(0, []) in engine.contexts
            contexts.close()
        memory.close()


def test_only_so_many_shapes_get_kernels_of_their_own(build, gpu, monkeypatch):
    proto = model("(float[N] x) => (float[N] y) { y = Exp(x) }")
    gpu.tensorrt.learn(bundle := build(proto, dims={"N": "1:2:8"})[0])
    monkeypatch.setattr(runner, "_MOST_SHAPES", 2)
    strategies, enqueue = [], IExecutionContext.execute_async_v3

    def spy(context, stream):
        strategies.append(context.strategy.name)
        return enqueue(context, stream)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", spy)
    with InferenceSession(bundle, "cuda") as session:
        for feed in ({"x": noise(size)} for size in (1, 2, 3, 1, 4)):
            assert_same(session.run(None, feed), reference(proto, feed))
        (engine,) = session._code.engines.values()
        assert len(engine.contexts) == 2
    assert strategies == ["LAZY", "LAZY", "NONE", "LAZY", "NONE"]


def test_the_runtime_cache_persists(chain, gpu, tmp_path):
    for expected in (0, 3):
        with InferenceSession(chain, "cuda", cache_dir=tmp_path):
            assert gpu.tensorrt.runtime_caches == [b"compiled kernels"] * expected


def test_a_cuda_provider_that_does_not_load_is_not_hidden(chain, no_gpu):
    """The real provider finds no GPU, though we do."""
    with pytest.raises(DeviceError, match="CUDA provider"):
        InferenceSession(chain, "cuda", fallback_provider="cuda")


def test_no_call_builds_and_a_shape_out_of_range_runs_the_fallback_model(build, gpu, monkeypatch):
    """From a fault that users of other partitioners have reported."""
    proto = model(
        "(float[T, 80] x) => (float[T, 8] y) { m = MatMul(x, w) y = Relu(m) }", w=noise(80, 8)
    )
    bundle, _ = build(proto, dims={"T": (500, 1000, 2100)})
    gpu.tensorrt.learn(bundle)
    monkeypatch.delattr(pool, "_Worker")
    with InferenceSession(bundle, "cuda") as session:
        for length in (1444, 614, 2033):
            session.run(None, {"x": noise(length, 80)})
            assert session.placements()[0].device == "tensorrt"
        feed = {"x": noise(2200, 80)}
        with pytest.warns(PartitionerWarning, match=r"'x' has shape \[2200, 80\], outside"):
            np.testing.assert_allclose(session.run(None, feed)[0], reference(proto, feed)[0])
        assert session.placements()[0].device == "cpu"


def test_with_no_gpu_the_cpu_is_used_only_if_allowed_and_never_hidden(build, no_gpu):
    """From a fault that users of other partitioners have reported."""
    proto = model(
        "(float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) { c = Conv(x, w) y = Relu(c) }",
        w=noise(1, 1, 3, 3),
    )
    bundle, _ = build(proto)
    with pytest.raises(partitioner.DeviceError, match="no NVIDIA driver"):
        InferenceSession(bundle, "cuda")
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        InferenceSession(bundle) as session,
    ):
        for _ in range(2):
            session.run(None, {"x": noise(1, 1, 4, 4)})
        assert session.placements() == [("b0", "tensorrt", "cpu", "no NVIDIA driver is installed")]
    assert [str(warning.message) for warning in caught] == [
        "every block runs on the CPU: no NVIDIA driver is installed"
    ]


def test_a_new_process_loads_and_runs_without_the_parser_the_builder_or_the_planner(build):
    """From a fault that users of other partitioners have reported."""
    text = "(float[1, 1, 5, 5] x) => (float[1, 1, 1, 1] y) { a = Conv(x, w) u = Neg(a) y = Conv(u, w) }"
    bundle, _ = build(model(text, w=np.ones((1, 1, 3, 3), np.float32)))
    code = """if True:
        import sys, numpy, partitioner
        from tests.simulator.machine import simulated
        with simulated(sys.argv[1]), partitioner.InferenceSession(sys.argv[1], "cuda") as session:
            assert not {"Builder", "OnnxParser"} & set(dir(sys.modules["tensorrt_rtx"]))
            session.warm_up()
            print(session.run(None, {"x": numpy.ones((1, 1, 5, 5), "f")})[0].item())
        assert not {"onnx_ir", "scipy", "partitioner.engines.pool"} & set(sys.modules)
        print(*sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", code, bundle], cwd=ROOT, text=True)
    result, modules = output.splitlines()
    assert result == "-81.0"
    folders = "planning shapes model ops graph building build".split()
    planner = tuple(f"partitioner.{folder}." for folder in folders)
    assert [name for name in modules.split() if f"{name}.".startswith(planner)] == []
