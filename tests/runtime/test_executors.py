"""Each kind of block, at the edges that an ordinary call does not reach."""

import weakref

import pytest

from partitioner import BundleError, FeedError, InferenceSession
from partitioner.backends import onnx_runtime
from partitioner.engines.onnx_runtime import Binding, OrtModel
from partitioner.kernels.operators import NonZero, UnsupportedShapes
from partitioner.runtime.contexts import Contexts
from partitioner.runtime.run_context import GpuRunContext
from tests.support.bundles import edit_plan
from tests.support.models import assert_same, f32, i64, model, noise, reference
from tests.support.runtime_cases import (
    CHAIN,
    KERNELS,
    chain_feed,
    recorded_warnings,
    run_and_compare,
)

BRANCHING = """(float[N] x) => (y) {
    m = ReduceMax<keepdims=0>(x)  c = Greater(m, zero)
    y = If(c)<then_branch = t() => (p) { n = Neg(x)  p = Tanh(n) }, else_branch = e() => (q) { q = Neg(x) }>
}"""


def contexts(gpu):
    return sum(getattr(handle, "kind", "") == "context" for handle in gpu.handles.values())


def agrees(session, proto, feed):
    assert_same(session.run(None, feed), reference(proto, feed))
    return [placement.device for placement in session.placements()]


def test_a_size_that_one_engine_computes_reaches_the_next_even_out_of_range(build, gpu):
    proto = model(
        "(float[12] x, int64[2] s) => (y) { a = Abs(s)  r = Reshape(x, a)  y = Softmax(r) }"
    )
    feeds = [{"x": noise(12), "s": i64(sizes)} for sizes in ([3, 4], [4, -3], [12, 1])]
    bundle, plan = build(proto, samples=feeds[:2], cut_at="a")
    assert plan.blocks[1].shape_inputs == ["a"]
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session, recorded_warnings():
        session.warm_up(feeds[0])
        assert [agrees(session, proto, feed)[1] for feed in feeds] == [
            "tensorrt",
            "tensorrt",
            "cpu",
        ]


def test_no_graph_replays_an_engine_whose_sizes_come_from_values(build, gpu):
    proto = model("(float[12] x, int64[2] s) => (y) { r = Reshape(x, s)  y = Softmax(r) }")
    feeds = [{"x": noise(12), "s": i64(sizes)} for sizes in ([3, 4], [4, 3])]
    bundle, _ = build(proto, samples=feeds)
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        session.warm_up(feeds[0])
        assert (agrees(session, proto, feeds[1]), gpu.counts["begin_capture"]) == (["tensorrt"], 0)


def test_a_fallback_model_stands_in_for_an_engine_with_an_output_on_the_host(build, gpu):
    proto = model("(float[N] x) => (int64[1] y) { r = Relu(x) s = Shape(r) y = Add(s, s) }")
    bundle, _ = build(proto, cut_at="s")
    gpu.tensorrt.learn(bundle)["b0"].host.add("output_0")
    with InferenceSession(bundle, "cuda") as session, recorded_warnings():
        for size in (3, 50, 3):
            assert session.run(None, {"x": noise(size)})[0].tolist() == [2 * size]


def test_a_call_that_replays_no_graph_finds_its_context_ready(build, gpu):
    bundle, _ = build(proto := model("(float[4] x) => (y) { y = Exp(x) }"))
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda", max_concurrency=1) as session:
        session.warm_up()
        assert (gpu.counts["create_context"], gpu.counts["end_capture"]) == (2, 1)
        session.profile({"x": noise(4)})
        assert (agrees(session, proto, {"x": noise(4)}), contexts(gpu)) == (["tensorrt"], 2)


def test_a_failure_to_specialise_spoils_no_run_and_no_later_capture(chain, gpu, monkeypatch):
    results, real = [], GpuRunContext.run
    monkeypatch.setattr(GpuRunContext, "run", lambda *a: results.append(real(*a)) or results[-1])
    feed, discard = chain_feed(4), Contexts.discard_for_capture

    def discard_when_idle(*arguments):
        assert not any(getattr(item, "work", ()) for item in gpu.handles.values())
        discard(*arguments)

    monkeypatch.setattr(Contexts, "discard_for_capture", discard_when_idle)
    gpu.tensorrt.fail(gpu.blueprints["b2"], "specialise")
    with (
        InferenceSession(chain, "cuda", max_concurrency=1) as session,
        recorded_warnings() as warned,
    ):
        session.warm_up(feed)
        assert gpu.counts["ran engine"] == 3 * len(results)
        assert_same(
            [list(outputs.values()) for outputs in results], [reference(CHAIN, feed)] * len(results)
        )
        assert (contexts(gpu), len(warned), "no kernel for this" in warned[0]) == (3 + 2, 1, True)
        gpu.tensorrt.fail(gpu.blueprints["b2"], "specialise", "")
        session.warm_up(feed)
        assert contexts(gpu) == 3 + 3


def test_an_engine_or_a_model_of_another_block_is_refused(build, gpu):
    proto = model("(float[4] x) => (y) { a = Exp(x)  n = Neg(a)  b = Add(a, n)  y = Neg(b) }")
    bundle, plan = build(proto)
    gpu.tensorrt.learn(bundle)
    edit_plan(bundle, lambda stored: stored["blocks"][0].update(engine=plan.blocks[2].engine))
    with pytest.raises(BundleError, match="the engine of block b0 does not match the plan"):
        InferenceSession(bundle, "cuda")
    edit_plan(bundle, lambda stored: stored["blocks"][1].update(model=plan.blocks[3].model))
    with pytest.raises(BundleError, match="the model of block b1 does not match the plan"):
        InferenceSession(bundle, "cpu")
    assert not gpu.leaks


def test_a_kernel_that_declines_runs_its_fallback_model_and_is_never_captured(
    build, gpu, monkeypatch
):
    def decline(*_):
        raise UnsupportedShapes("it is too large")

    bundle, _ = build(proto := model("(float[4] x) => (y) { y = NonZero(x) }"), **KERNELS)
    with InferenceSession(bundle, "cuda") as session, recorded_warnings() as warned:
        session.warm_up()
        assert (agrees(session, proto, {"x": f32([0, 1, 0, 2])}), gpu.counts["begin_capture"]) == (
            ["cuda"],
            0,
        )
        monkeypatch.setattr(NonZero, "enqueue", decline)
        assert agrees(session, proto, {"x": f32([3, 0, 0, 0])}) == ["cpu"]
    assert (len(warned), "it is too large" in warned[0], gpu.leaks) == (1, True, [])


def test_a_profile_names_every_step_of_the_branch_that_is_taken(build, gpu):
    bundle, _ = build(proto := model(BRANCHING, zero=f32(0)))
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        assert agrees(session, proto, {"x": f32([-1, -2])}) == ["tensorrt", "cpu", "cpu"]
        spans = session.profile({"x": f32([1, 2])})
        assert agrees(session, proto, {"x": f32([1, 2])}) == ["tensorrt", "cpu", "cpu", "tensorrt"]
    assert [f"{span.kind} {span.name}" for span in spans] == [
        *("upload x", "tensorrt b0", "download c", "cpu b2"),
        *("upload n", "tensorrt b3", "download p"),
    ]


def test_a_profile_passes_a_branchs_results_on_and_says_why_a_fallback_model_ran(build, gpu):
    text = BRANCHING.replace("y = If", "z = If").replace("}>", "}>  y = Exp(z)")
    bundle, _ = build(model(text, zero=f32(0)))
    gpu.tensorrt.fail(gpu.tensorrt.learn(bundle)["b0"], "deserialize")
    with recorded_warnings() as warned, InferenceSession(bundle) as session:
        assert len(warned) == 1  # when it opens
        assert session.profile({"x": f32([1, 2])})[-1].name == "y"
        assert "no kernel for this layer" in session.placements()[0].reason


def test_a_condition_of_several_elements_is_the_feeds_fault(build):
    text = BRANCHING.replace(
        "m = ReduceMax<keepdims=0>(x)  c = Greater(m, zero)", "c = Greater(x, zero)"
    )
    bundle, _ = build(model(text, zero=f32(0)), dims={"N": 1})
    with (
        InferenceSession(bundle, "cpu") as session,
        pytest.raises(FeedError, match="'c' has 2 elements"),
    ):
        session.run(None, {"x": f32([1, 2])})


def test_a_tensor_on_the_host_is_freed_after_its_last_reader(chain_bundle, monkeypatch):
    made, alive, real = {}, [], OrtModel.run

    def run(self, feed):
        alive.append({name for name, held in made.items() if held() is not None})
        results = real(self, feed)
        made.update(zip(self.outputs, map(weakref.ref, results), strict=True))
        return results

    with InferenceSession(chain_bundle, "cpu") as session:
        monkeypatch.setattr(OrtModel, "run", run)
        session.run(None, chain_feed(4))
    assert alive[-1] == {"y", "t"}


def test_outputs_are_bound_once_per_change_of_shape_and_few_shapes_are_remembered(
    chain, monkeypatch
):
    bound, real = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *a: bound.append(1) or real(*a))
    monkeypatch.setattr(onnx_runtime, "_REMEMBERED_SHAPES", 2)
    with InferenceSession(chain, "cuda") as session:
        for rows, bindings in ((9, 0), (9, 2), (9, 2), (2, 2), (3, 2), (9, 2), (3, 4)):
            run_and_compare(session, rows)
            assert len(bound) == bindings
