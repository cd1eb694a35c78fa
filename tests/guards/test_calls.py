"""What a guard costs, and where its error arrives in a call that does not wait."""

import numpy as np
import pytest

import partitioner
from partitioner import FeedError, GuardError, InferenceSession, PartitionerWarning
from tests.simulator import provider
from tests.simulator.engine import Blueprint
from tests.simulator.machine import learn_while_building
from tests.support.models import DATA_SHEETS, assert_same, f32, i64, model, noise, reference
from tests.support.runtime_cases import CACHE, KERNELS, ONE_POOL, PAIRS, costs

LOOKUP = model(
    """(float[4] x, int64[2] at) => (float[2] y, float top) {
        y = Gather(x, at)  top = ReduceMax<keepdims = 0>(x)
    }"""
)
X, GOOD, BAD = f32([1, 2, 3, 4]), i64([3, 0]), i64([0, 4])


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    options = {"strategy": "fewest", "device_profile": DATA_SHEETS}
    partitioner.build(LOOKUP, folder / "lookup", **options)
    partitioner.build(CACHE, folder / "cache", dims={"T": "1:2:4"}, **options)
    return folder


@pytest.fixture
def open_(bundles, gpu, caller):
    def session(name):
        gpu.tensorrt.learn(bundles / name)
        return InferenceSession(bundles / name, "cuda", max_concurrency=1)

    return session


def bound(session, caller, at):
    binding, indices = session.io_binding(), caller.array(at)
    binding.bind_ortvalue_input("x", caller.array(X))
    binding.bind_ortvalue_input("at", indices)
    binding.bind_ortvalue_output("y", caller.empty((2,)))
    return binding, indices


def test_all_the_guards_of_an_engine_cost_one_byte_and_no_wait(open_, gpu):
    with open_("lookup") as session:
        assert session.plan.blocks[0].guarded_nodes == ["y", "top"]
        session.run(None, {"x": X, "at": GOOD})
        gpu.counts.clear(), gpu.moved.clear()
        session.run(None, {"x": X, "at": GOOD})
        assert costs(gpu) == {"copies": 5, "allocations": 0, "waits": 1}
        assert gpu.moved["download"] == 8 + 4 + 1


def test_a_call_that_is_repeated_says_so(open_):
    feed = {"x": f32([1, np.nan, 3, 4]), "at": GOOD}
    with open_("lookup") as session:
        with pytest.warns(PartitionerWarning, match="repeated on ONNX Runtime.* 'top'"):
            assert_same(session.run(None, feed), reference(LOOKUP, feed))
        ((_, planned, device, reason),) = session.placements()
    assert (planned, device, "NaN" in reason) == ("tensorrt", "cpu", True)


def test_a_bound_call_that_waits_raises_at_once(open_, caller):
    with open_("lookup") as session, pytest.raises(FeedError, match="out of data bounds"):
        session.run_with_iobinding(bound(session, caller, BAD)[0])


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("wait", ["synchronize_outputs", "copy_outputs_to_cpu", "the next call"])
def test_on_a_stream_the_error_comes_at_the_next_wait(open_, gpu, caller, wait, graphs):
    with open_("lookup") as session:
        (binding, indices), stream = bound(session, caller, BAD), caller.stream()
        if graphs:
            session.warm_up(binding)
        else:
            session.run_with_iobinding(bound(session, caller, GOOD)[0], stream=stream)
        gpu.counts.clear()
        session.run_with_iobinding(binding, stream=stream)
        assert not costs(gpu)["waits"]
        caller.write(indices, caller.pinned(GOOD), stream)
        caller.finish(stream)
        with pytest.raises(GuardError, match="earlier call on a stream.* 'y'"):
            if wait == "the next call":
                session.run_with_iobinding(binding)
            else:
                getattr(binding, wait)()
        session.run_with_iobinding(binding, stream=stream)
        assert_same(binding.copy_outputs_to_cpu(), [f32([4, 1])])


def test_a_good_call_does_not_hide_a_bad_one_before_it(open_, caller):
    with open_("lookup") as session:
        (binding, indices), stream = bound(session, caller, BAD), caller.stream()
        session.run_with_iobinding(binding, stream=stream)
        caller.write(indices, caller.pinned(GOOD), stream)
        with pytest.raises(GuardError):
            session.run_with_iobinding(binding, stream=stream)
            binding.synchronize_outputs()


def test_the_error_goes_to_the_binding_that_caused_it(open_, caller):
    with open_("lookup") as session:
        binding, _ = bound(session, caller, BAD)
        session.run_with_iobinding(binding, stream=caller.stream())
        assert_same(session.run(["y"], {"x": X, "at": GOOD}), [f32([4, 1])])
        with pytest.raises(GuardError):
            binding.synchronize_outputs()


def test_a_write_past_a_cache_that_is_updated_in_place(open_):
    feed = {"x": noise(1, 2, 2, 4), "at": i64([0])}
    with open_("cache") as session:
        state = session.new_state(PAIRS)
        first = session.run(None, feed, state=state)
        with pytest.raises(GuardError, match="updates an input in place"):
            session.run(None, feed | {"at": i64([15])}, state=state)
        with pytest.raises(FeedError, match="reset"):
            session.run(None, feed, state=state)
        state.reset()
        assert_same(session.run(None, feed, state=state), first)


def test_the_first_call_after_a_warm_up_allocates_nothing(open_, gpu):
    with open_("lookup") as session:
        session.warm_up(feed := {"x": X, "at": GOOD})
        gpu.counts.clear()
        session.run(None, feed)
        assert not costs(gpu)["allocations"]


def test_a_repeat_avoids_the_cuda_provider_which_checks_nothing(build, gpu, monkeypatch):
    provider.install(gpu, monkeypatch)
    proto = model("(float[N] x) => (y) { y = ReduceMax(x) }")
    gpu.tensorrt.learn(bundle := build(proto, dims={"N": "1:2:4"})[0])
    with InferenceSession(bundle, "cuda", fallback_provider="cuda") as session:
        for x, device in ((noise(9), "onnxruntime-cuda"), (f32([1, np.nan]), "cpu")):
            with pytest.warns(PartitionerWarning):
                session.run(None, {"x": x})
            assert [place.device for place in session.placements()] == [device]


def test_the_build_rejects_an_engine_whose_guard_fails_on_good_data(build, gpu, monkeypatch):
    learn_while_building(gpu, monkeypatch)
    run = Blueprint.run

    def run_and_flag(blueprint, arrays):
        results = run(blueprint, arrays)
        return {name: ~array if array.dtype == bool else array for name, array in results.items()}

    monkeypatch.setattr(Blueprint, "run", run_and_flag)
    plan = build(model("(float[4] x) => (y) { y = ReduceMax(x) }"), no_cache=True)[1]
    assert "guards fails on good inputs" in plan.fallbacks[0].detail


@pytest.mark.parametrize("graphs", [False, True])
def test_a_bound_call_with_guards_copies_only_their_byte(open_, gpu, caller, graphs):
    with open_("lookup") as session:
        binding, _ = bound(session, caller, GOOD)
        if graphs:
            session.warm_up(binding)
        session.run_with_iobinding(binding)
        gpu.counts.clear(), gpu.moved.clear()
        session.run_with_iobinding(binding)
        assert costs(gpu) == {"copies": 1, "allocations": 0, "waits": 1}
        assert sum(gpu.moved.values()) == 1


def test_a_full_log_loses_no_failure(build, gpu, monkeypatch):
    monkeypatch.setattr("partitioner.runtime.status._LOG_BYTES", 1)
    proto = model("(float[4] x, int64[2] at) => (top) { y = Gather(x, at) top = ReduceMax(y) }")
    bundle, plan = build(proto, cut_at=["y"])
    assert [block.has_guards for block in plan.blocks] == [True, True]
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        for _ in range(2):  # the first allocates, which waits too
            assert_same(session.run(None, {"x": X, "at": GOOD}), [f32([4])])
            with pytest.raises(partitioner.FeedError, match="out of data bounds"):
                session.run(None, {"x": X, "at": BAD})


@pytest.mark.filterwarnings("ignore:the feed replaces the initializer")
def test_a_call_that_queues_nothing_does_not_hide_a_bad_one_before_it(build, gpu, caller):
    proto = model(
        "(float[4] x, int64[2] at, float[2] w) => (float[2] y) { g = Gather(x, at) y = Add(g, w) }",
        w=f32([1, 2]),
    )
    gpu.tensorrt.learn(bundle := build(proto)[0])
    with InferenceSession(bundle, "cuda", max_concurrency=1) as session:
        session.run(None, on_the_cpu := {"x": X, "at": GOOD, "w": f32([0, 0])})
        binding, _ = bound(session, caller, BAD)
        session.run_with_iobinding(binding, stream=caller.stream())
        session.run(None, on_the_cpu)
        with pytest.raises(GuardError):
            binding.synchronize_outputs()


def test_a_profiled_call_is_guarded_too(open_):
    with open_("lookup") as session, pytest.raises(FeedError, match="out of data bounds"):
        session.profile({"x": X, "at": BAD})


def test_a_kernels_flag_is_read_too(build, gpu):
    bundle, plan = build(ONE_POOL, dims={"N": "1:2:4"}, **KERNELS)
    assert plan.blocks[0].device == "cuda"
    feed = {"x": noise(1, 2, 6, 6), "boxes": f32([[0, 0, 3, 3]]), "rows": i64([7])}
    with InferenceSession(bundle, "cuda") as session, pytest.raises(FeedError, match="batch"):
        session.run(None, feed)


@pytest.mark.filterwarnings("ignore:.*repeated on ONNX Runtime")
@pytest.mark.parametrize("is_set", [False, True])
def test_a_flag_that_tensorrt_computes_on_the_host_needs_no_copy(bundles, gpu, monkeypatch, is_set):
    (blueprint,) = gpu.tensorrt.learn(bundles / "lookup").values()
    blueprint.host.add(status := blueprint.outputs[-1])
    infer = gpu.tensorrt.infer
    monkeypatch.setattr(
        gpu.tensorrt, "infer", lambda *given: infer(*given) | {status: ((1,), [is_set])}
    )
    with InferenceSession(bundles / "lookup", "cuda") as session:
        session.run(None, {"x": X, "at": GOOD})
        assert [place.device for place in session.placements()] == ["cpu" if is_set else "tensorrt"]
        assert is_set or gpu.moved["download"] == 8 + 4


def test_the_failure_of_a_binding_that_was_dropped_is_a_warning(open_, caller):
    with open_("lookup") as session:
        (bad, _), (good, _) = bound(session, caller, BAD), bound(session, caller, GOOD)
        session.run_with_iobinding(good, stream=(stream := caller.stream()))
        session.run_with_iobinding(bad, stream=stream)
        del bad
        caller.finish(stream)
        with pytest.warns(PartitionerWarning, match="earlier call on a stream"):
            session.run_with_iobinding(good, stream=stream)


def test_a_closed_log_points_into_no_memory(open_, caller):
    with open_("lookup") as session:
        binding, _ = bound(session, caller, GOOD)
        session.run_with_iobinding(binding, stream=caller.stream())
        (run_context,) = session._gpu._run_contexts.values()
    assert not run_context._status._flags


@pytest.mark.filterwarnings("ignore::partitioner.PartitionerWarning")
def test_a_fallback_model_does_not_inherit_the_engines_last_flag(build, gpu):
    proto = model("(float[N] x) => (y) { y = ReduceMax(x) }")
    gpu.tensorrt.learn(bundle := build(proto, dims={"N": "1:2:4"})[0])
    with InferenceSession(bundle, "cuda", max_concurrency=1) as session:
        for x, why in ((f32([1, np.nan]), "NaN"), (noise(9), "outside")):
            session.run(None, {"x": x})
            assert why in session.placements()[0].reason
