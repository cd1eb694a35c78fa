"""CPU blocks and fallback models on ONNX Runtime's CUDA provider."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import partitioner.ort as ort
from partitioner import DeviceError, FeedError, InferenceSession, PartitionerWarning
from partitioner.engines.onnx_runtime import CPU, CUDA, TENSORRT
from tests.simulator import provider
from tests.simulator.machine import simulated
from tests.support.models import assert_same, i64, model, noise, reference
from tests.support.runtime_cases import (
    BACKENDS,
    CHAIN,
    DECODER,
    DECODER_DIMS,
    ONE_ENGINE,
    PAIRS,
    chain_feed,
    in_another_run_context,
    recorded_warnings,
    run_and_compare,
    stepped,
)


@pytest.fixture
def providers(gpu, monkeypatch):
    return provider.install(gpu, monkeypatch)


def test_tensors_stay_on_the_gpu_between_engines_and_onnx_runtime(chain, gpu, providers):
    with InferenceSession(chain, "cuda", fallback_provider="cuda") as session:
        for rows in (64, 0, 1):
            run_and_compare(session, rows)
        session.warm_up()
        gpu.counts.clear()
        run_and_compare(session, 4, seed=1)
        assert [ran.device for ran in session.placements()] == ["tensorrt", "onnxruntime-cuda"] * 3
        kinds = ["ran upload", "ran download", "ran copy", "ran provider", "wait", "synchronize"]
        assert [gpu.counts[kind] for kind in kinds] == [1, 2, 0, 3, 0, 1]
    assert not gpu.leaks


def test_it_rounds_as_the_engines_do(build, gpu, providers):
    for tf32 in (False, True):
        gpu.tensorrt.learn(bundle := build(CHAIN, dims={"N": "0:4:64"}, tf32=tf32)[0])
        providers.asked.clear()
        with InferenceSession(bundle, "cuda", fallback_provider="cuda"):
            assert {options["use_tf32"] for _, options in providers.asked} == {tf32}


def test_now_and_then_a_run_waits_so_that_staged_memory_is_freed(
    chain, gpu, providers, monkeypatch
):
    monkeypatch.setattr("partitioner.engines.provider._RUNS_FOR_EACH_WAIT", 3)
    with InferenceSession(chain, "cuda", fallback_provider="cuda") as session:
        run_and_compare(session, 4)
        waits = []
        for _ in range(3):
            gpu.counts.clear()
            run_and_compare(session, 4)
            waits.append(gpu.counts["synchronize"])
    assert waits == [1, 4, 1]


def devices(session):
    return [place.device for place in session.placements()]


def test_a_call_outside_the_ranges_stays_on_the_gpu(chain, gpu, providers):
    with (
        InferenceSession(chain, "cuda", fallback_provider="cuda") as session,
        recorded_warnings() as warned,
    ):
        session.warm_up()
        run_and_compare(session, 99)
        gpu.counts.clear()
        run_and_compare(session, 99, seed=1)
        assert devices(session) == ["onnxruntime-cuda"] * 6
        assert [bool(place.reason) for place in session.placements()] == [True, False] * 3
        assert [gpu.counts[kind] for kind in ("ran upload", "ran download")] == [1, 2]
        run_and_compare(session, 4)
        assert devices(session) == ["tensorrt", "onnxruntime-cuda"] * 3
    assert ["runs on ONNX Runtime's CUDA provider" in message for message in warned] == [True] * 3
    assert (CPU in providers.asked, gpu.leaks) == (False, [])


@pytest.mark.parametrize("call", ["deserialize", "create_context", "enqueue"])
@pytest.mark.parametrize("message", ["no kernel for this layer", "unsupported SM: 0x900"])
def test_an_engine_that_fails_gives_its_block_to_the_provider(chain, gpu, providers, call, message):
    gpu.tensorrt.fail(gpu.blueprints["b2"], call, message)
    with (
        recorded_warnings() as warned,
        InferenceSession(chain, fallback_provider="cuda") as session,
    ):
        for seed in range(2):
            run_and_compare(session, 4, seed)
            assert devices(session) == [
                "tensorrt",
                *["onnxruntime-cuda"] * 3,
                "tensorrt",
                "onnxruntime-cuda",
            ]
            assert message in session.placements()[2].reason
    assert (len(warned), "b2 runs on ONNX Runtime's CUDA provider" in warned[0]) == (1, True)
    assert (CPU in providers.asked, gpu.leaks) == (False, [])


@pytest.fixture
def h100(monkeypatch):
    """TensorRT-RTX, which is all that is installed, does not support it."""
    with simulated(capability=90) as gpu:
        gpu.providers = provider.install(gpu, monkeypatch)
        yield gpu
        gc.collect()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gpu_that_tensorrt_refuses_runs_every_block(chain_bundle, h100, backend):
    with pytest.warns(PartitionerWarning, match="b0, b2, b4 run on .*CUDA provider.*sm_90.*pip"):
        session = InferenceSession(chain_bundle, fallback_provider="cuda", backend=backend)
    with session:
        session.warm_up()
        h100.counts.clear()
        run_and_compare(session, 4)
        assert (session.device, devices(session)) == ("cuda", ["onnxruntime-cuda"] * 6)
        kinds = ["ran upload", "ran download", "ran copy", "ran provider"]
        assert [h100.counts[kind] for kind in kinds] == [1, 2, 0, 6]
    assert not h100.leaks


def test_there_a_state_and_device_arrays_stay_on_the_gpu(build, h100):
    bundle, _ = build(DECODER, dims=DECODER_DIMS, target="portable")
    feeds = [{"x": noise(1, tokens, 4)} for tokens in (3, 1, 1)]
    first = {"past_key": noise(1, 0, 4), "past_sum": noise(1, 4)}
    with recorded_warnings(), InferenceSession(bundle, fallback_provider="cuda") as session:
        state = session.new_state(PAIRS, first)
        results = [session.run(None, feed, state=state, output_device="cuda") for feed in feeds]
        assert not h100.moved["download"]
    assert_same([[logits.numpy()] for (logits,) in results], stepped(DECODER, feeds, first)[0])


def test_there_it_must_be_allowed_and_load_and_a_strict_session_raises(build, h100):
    bundle, _ = build(ONE_ENGINE, dims={"N": "1:4:8"}, target="portable")
    with pytest.raises(DeviceError, match="does not support"):
        InferenceSession(bundle, "cuda", fallback_provider="cuda")
    h100.providers.loads = CPU
    for allowed, message in (("cpu", "sm_90"), ("cuda", "sm_90.*provider did not load; run `pip")):
        with pytest.warns(PartitionerWarning, match=f"every block runs on the CPU.*{message}"):
            session = InferenceSession(bundle, fallback_provider=allowed)
        with session:
            assert_same(session.run(None, chain_feed(4)), reference(ONE_ENGINE, chain_feed(4)))
            assert (session.device, devices(session)) == ("cpu", ["cpu"])
    assert not h100.leaks


def test_there_the_drop_in_session_says_what_runs(chain_bundle, h100):
    with recorded_warnings():
        session = ort.InferenceSession(chain_bundle, providers=[TENSORRT, CUDA, CPU])
    run_and_compare(session, 4)
    assert (h100.counts["ran provider"], session.get_providers()) == (6, [CUDA, CPU])
    status = session.status()
    assert (status.running, status.engine_calls, "sm_90" in status.reason) == (
        "onnxruntime",
        0,
        True,
    )
    assert not session.wait_for_build()


@pytest.mark.parametrize("trouble", ["load_failure", "run_failure"])
def test_what_the_provider_fails_runs_on_the_cpu(chain, providers, trouble):
    with (
        InferenceSession(chain, "cuda", fallback_provider="cuda") as session,
        recorded_warnings() as warned,
    ):
        setattr(providers, trouble, "Failed to allocate memory")
        run_and_compare(session, 99)
        others = "cpu" if trouble == "run_failure" else "onnxruntime-cuda"
        assert devices(session) == ["cpu", others] * 3
        on_cpu = [place.reason for place in session.placements() if place.device == "cpu"]
    assert len(warned) == len(on_cpu)
    assert all("Failed to allocate memory" in message for message in (*on_cpu, *warned))


def test_a_bundle_with_no_engine_runs_on_it(build, gpu, providers):
    bundle, _ = build(proto := model("(float[4, 4] x) => (y) { y = Neg(x) }"))
    with InferenceSession(bundle, fallback_provider="cuda") as session:
        assert_same(session.run(None, chain_feed(4)), reference(proto, chain_feed(4)))
        assert (devices(session), gpu.counts["ran provider"]) == (["onnxruntime-cuda"], 1)


def test_a_block_with_a_sequence_on_its_edge_crosses_the_host(build, gpu, providers):
    proto = model("(float[4, 4] x) => (y) { a = Abs(x)  y = SplitToSequence(a) }")
    gpu.tensorrt.learn(bundle := build(proto)[0])
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session:
        assert_same(session.run(None, chain_feed(4)), reference(proto, chain_feed(4)))
        assert devices(session) == ["tensorrt", "onnxruntime-cuda"]


@pytest.mark.parametrize("on_host", [set(), {"sizes"}, {"x", "y"}])
def test_a_fallback_model_takes_each_tensor_where_the_provider_wants_it(
    build, gpu, providers, on_host
):
    """The engine reads `sizes` on the host."""
    proto = model("(float[N] x, int64[2] sizes) => (y) { a = Abs(x)  y = Reshape(a, sizes) }")
    bundle, plan = build(proto, samples={"x": noise(4), "sizes": i64([2, 2])}, dims={"N": "4:4:4"})
    assert plan.blocks[0].shape_inputs == ["sizes"]
    gpu.tensorrt.learn(bundle)
    providers.on_host.update(on_host)
    providers.runs_at_once, feed = True, {"x": noise(600), "sizes": i64([200, 3])}
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session, recorded_warnings():
        assert_same(session.run(None, feed), reference(proto, feed))
        assert devices(session) == ["onnxruntime-cuda"]


def test_concurrent_calls_share_one_session_for_each_block(chain, gpu, providers):
    with (
        InferenceSession(chain, "cuda", fallback_provider="cuda") as session,
        recorded_warnings(),
        ThreadPoolExecutor(4) as threads,
    ):
        session.warm_up(concurrency=4)
        list(threads.map(lambda seed: run_and_compare(session, (4, 99)[seed % 2], seed), range(24)))
    assert ([name for name, _ in providers.asked], gpu.leaks) == ([CUDA] * 6, [])


def test_its_memory_is_not_reused_while_a_call_that_has_returned_still_reads_it(
    build, gpu, caller, providers
):
    """The second call frees the first one's result, and the provider puts its own there."""
    proto = model("(float[4, 4] x) => (float[4, 4] y) { n = Neg(x)  y = Tanh(n) }")
    gpu.tensorrt.learn(bundle := build(proto)[0])
    feeds, ys = [chain_feed(4, seed) for seed in range(3)], []
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session:
        streams = [caller.stream() for _ in feeds]
        for feed, stream, is_elsewhere in zip(feeds, streams, (False, False, True), strict=True):
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", caller.array(feed["x"]))
            ys.append(caller.empty((4, 4)))
            binding.bind_ortvalue_output("y", ys[-1])
            call = partial(session.run_with_iobinding, binding, stream=stream)
            in_another_run_context(session, call) if is_elsewhere else call()
        results = [
            [caller.read(y, stream)] for y, stream in zip(ys[::-1], streams[::-1], strict=True)
        ]
    assert_same(results[::-1], [reference(proto, feed) for feed in feeds])


@pytest.mark.parametrize("on_host", [{"r"}, {"u"}, {"s", "v"}, {"w"}])
def test_an_edge_that_onnx_runtime_keeps_on_the_host_is_bound_there(chain, providers, on_host):
    providers.on_host.update(on_host)
    with InferenceSession(chain, "cuda", fallback_provider="cuda") as session:
        session.warm_up(concurrency=1)
        for seed, rows in enumerate((4, 9, 4)):
            run_and_compare(session, rows, seed)


def test_its_results_become_the_callers_own(chain, providers):
    feeds = [chain_feed(4, seed) for seed in range(3)]
    with InferenceSession(chain, "cuda", fallback_provider="cuda") as session:
        results = [session.run(None, feed, output_device="cuda") for feed in feeds]
    for feed, arrays in zip(feeds, results, strict=True):
        assert_same([array.numpy() for array in arrays], reference(CHAIN, feed))


def test_a_feed_that_it_refuses_names_the_block(build, gpu, providers):
    proto = model("(float[N] x, float[M] z) => (y) { a = Abs(x)  y = Sub(a, z) }")
    bundle, _ = build(proto, dims={"N": "1:2:4", "M": "1:2:4"}, exclude_op="Sub")
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session:
        with pytest.raises(FeedError, match="in block b1"):
            session.run(None, {"x": noise(2), "z": noise(3)})
        feed = {"x": noise(3), "z": noise(3, seed=1)}
        assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize(
    ("change", "message"), [({"loads": CPU}, "did not load"), ({"available": []}, "has no CUDA")]
)
def test_without_it_every_block_is_loaded_for_the_cpu(chain, providers, change, message):
    vars(providers).update(change)
    with pytest.warns(PartitionerWarning, match=message):
        session = InferenceSession(chain, fallback_provider="cuda")
    with session:
        run_and_compare(session, 4)
        assert [ran.device for ran in session.placements()] == ["tensorrt", "cpu"] * 3
    assert providers.asked[-3:] == [CPU] * 3


def test_a_profile_says_where_each_block_ran(chain, providers):
    with InferenceSession(chain, "cuda", fallback_provider="cuda") as session:
        kinds = [span.kind for span in session.profile(chain_feed(4)) if span.name[1:].isdigit()]
    assert kinds == ["tensorrt", "onnxruntime-cuda"] * 3


@pytest.mark.parametrize(("source", "waits"), [("w", 2), ("x", 1)])
def test_a_run_that_returns_a_constant_waits_for_the_readers_of_the_last(
    build, gpu, providers, source, waits
):
    text = f"(float[4] x) => (y, z) {{ y = Neg(x)  z = Identity({source}) }}"
    bundle, _ = build(proto := model(text, w=noise(4)), exclude_op="Neg,Identity")
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session:
        session.run(None, feed := {"x": noise(4, seed=1)})
        gpu.counts.clear()
        assert_same(session.run(None, feed), reference(proto, feed))
        assert gpu.counts["synchronize"] + gpu.counts["wait"] == waits


def test_nothing_is_freed_under_work_that_an_interrupt_left_on_the_providers_stream(
    chain, gpu, providers
):
    alive = []  # whether the binding still was, when the work ran
    with InferenceSession(chain, "cuda", fallback_provider="cuda", max_concurrency=1) as session:
        run_and_compare(session, 4)
        code, (run_context,) = session._code, session._gpu._run_contexts.values()
        binding = next(iter(run_context._gpu.bindings.values()))
        stream = binding._model.stream
        with code.device:
            gpu.enqueue(stream, lambda: alive.append(binding._binding is not None), "provider")
            binding.close()
    assert alive == [True]
