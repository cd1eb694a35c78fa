"""The schedule, its buffers and changing shapes, on the simulated GPU."""

import numpy as np
import pytest

from partitioner import InferenceSession
from partitioner.bundle.writer import seal
from partitioner.engines.onnx_runtime import Binding, OrtModel
from partitioner.runtime import segments
from tests.simulator.machine import simulated
from tests.support.models import assert_same, check, f32, i64, model, noise, reference
from tests.support.runtime_cases import BACKENDS, CHAIN, run_and_compare


@pytest.mark.parametrize("backend", BACKENDS)
def test_changing_shapes_empty_tensors_and_shapes_out_of_range(chain_bundle, backend):
    feeds = [
        {"x": noise(rows, 4, seed=n)}
        for n, rows in enumerate([4] * 6 + [0, 64, 4, 65, 65, 4, 1] * 5)
    ]
    check(chain_bundle, CHAIN, *feeds, in_range=False, backend=backend)


@pytest.mark.parametrize(
    ("backend", "graphs"), [("cuda-bindings", True), ("cuda-bindings", False), ("pycuda", True)]
)
def test_the_steady_state_only_copies_launches_and_waits(chain, gpu, backend, graphs):
    with InferenceSession(chain, "cuda", backend=backend, cuda_graphs=graphs) as session:
        session.warm_up()
        gpu.counts.clear()
        run_and_compare(session, 4)
        assert (
            gpu.counts["ran upload"] + gpu.counts["ran download"]
            == session.plan.summary.transfers
            == 7
        )
        assert (gpu.counts["ran engine"], gpu.counts["wait"]) == (3, 3)
        replays = graphs and backend != "pycuda"
        queueing = {"launch_graph"} if replays else {"upload", "enqueue"}
        calls = {name for name in gpu.counts if not name.startswith("ran ")} - {"own_graph"}
        assert calls == {"record", "wait", "download", "synchronize", *queueing}


@pytest.mark.parametrize("skipped", range(3))
def test_every_wait_is_needed(chain, monkeypatch, skipped):
    with InferenceSession(chain, "cuda") as session:
        session.warm_up()
        waits = iter(range(3))
        real = segments.Wait.run
        monkeypatch.setattr(
            segments.Wait, "run", lambda *args: next(waits) == skipped or real(*args)
        )
        with pytest.raises(AssertionError, match="Not equal"):
            run_and_compare(session, 4)


def test_a_cpu_block_overlaps_gpu_work_that_it_does_not_need(build, gpu, monkeypatch):
    proto = model(
        "(float[4] x) => (float[4] y) { a = Exp(x) u = Neg(a) b = Abs(a) c = Sqrt(b) y = Add(c, u) }"
    )
    bundle, plan = build(proto, strategy="paddle", cut_at=["a", "c"])
    assert plan.summary.engines == 3
    gpu.tensorrt.learn(bundle)
    queued = []
    with InferenceSession(bundle, "cuda") as session:
        real = OrtModel.run

        def spy(*args):
            queued.append(sum(len(getattr(item, "work", ())) for item in gpu.handles.values()))
            return real(*args)

        monkeypatch.setattr(OrtModel, "run", spy)
        session.run(None, {"x": noise(4)})
    assert queued == [1]


def test_onnx_runtime_writes_straight_into_pinned_memory(chain, gpu, monkeypatch):
    with InferenceSession(chain, "cuda") as session:
        session.warm_up()
        staged, real = [], np.copyto
        monkeypatch.setattr(
            "partitioner.runtime.operations.np",
            type("np", (), {"copyto": lambda *a: (staged.append(a), real(*a))}),
        )
        run_and_compare(session, 4)
    assert len(staged) == 1  # the caller's input alone


def test_a_cpu_output_sized_by_data_stops_being_bound(build, monkeypatch):
    proto = model("(float[4] x) => (int64[1, ?] y) { found = NonZero(x) y = Add(found, found) }")
    bundle, _ = build(proto)
    calls, real = [], Binding.run
    monkeypatch.setattr(Binding, "run", lambda *args: (calls.append(1), real(*args))[1])
    with simulated(bundle), InferenceSession(bundle, "cuda") as session:
        for x in [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0]]:
            assert_same(session.run(None, {"x": f32(x)}), reference(proto, {"x": f32(x)}))
    assert len(calls) == 2


def test_device_buffers_are_shared_by_lifetime(build, gpu):
    steps = " ".join(f"v{n + 1} = Tanh(v{n})" for n in range(12))
    proto = model(f"(float[100000] v0) => (float[100000] v12) {{ {steps} }}")
    bundle, plan = build(proto, cut_at=[f"v{n}" for n in range(1, 12)])
    assert (plan.summary.engines, plan.summary.transfers) == (12, 2)
    assert len(list(bundle.glob("engines/*"))) == 1  # identical blocks share an engine
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        assert_same(
            session.run(None, {"v0": noise(100000)}), reference(proto, {"v0": noise(100000)})
        )
        assert (
            sum(not a.pinned for a in gpu.allocations.values()) == 3
        )  # two tensors, and the scratch


def test_an_engine_output_sized_by_data_goes_through_the_output_allocator(build):
    proto = model(
        """(float[2] x, bool flag) => (float[?] y) {
        i = If(flag)<then_branch = a() => (float[?] p) { p = Tile(x, times) },
                     else_branch = b() => (float[?] q) { q = Relu(x) }>
        u = Neg(i)
        y = Abs(u)
    }""",
        times=i64([400]),
    )
    bundle, plan = build(proto)
    assert plan.blocks[0].ops == ["If"]
    assert (plan.blocks[0].device, plan.blocks[2].ranges["u"][::2]) == ("tensorrt", ([2], [800]))
    check(bundle, proto, *({"x": noise(2), "flag": np.array(n % 5 == 4)} for n in range(10)))


def test_an_output_that_tensorrt_leaves_on_the_host_is_read_there(build, gpu):
    proto = model("(float[N] x) => (int64[1] y) { r = Relu(x) s = Shape(r) y = Add(s, s) }")
    bundle, _ = build(proto, cut_at="s")
    gpu.tensorrt.learn(bundle)["b0"].host.add("output_0")
    with InferenceSession(bundle, "cuda") as session:
        for size in (3, 3, 3, 3, 3, 5, 3):
            assert session.run(None, {"x": noise(size)})[0].tolist() == [2 * size]


def test_an_output_on_the_host_may_outgrow_the_buffer_that_it_was_bound_to(build, gpu):
    bundle, _ = build(model("(float[N] x) => (float[N] y) { y = Abs(x) }"), dims={"N": "1:4:999"})
    gpu.tensorrt.learn(bundle)["b0"].host.add("output_0")
    with InferenceSession(bundle, "cuda") as session:
        for size in (4, 999, 4):
            assert_same(session.run(None, {"x": noise(size)}), [abs(noise(size))])


def queued_at_each_cpu_block(bundle, gpu, monkeypatch, feed):
    """Return the results, and for each CPU block's first output whether the GPU had work."""
    gpu.tensorrt.learn(bundle)
    was_busy, real = {}, OrtModel.run

    def spy(session, *arguments):
        streams = gpu.handles.values()
        was_busy[session.outputs[0]] = any(getattr(item, "work", ()) for item in streams)
        return real(session, *arguments)

    with InferenceSession(bundle, "cuda") as session, monkeypatch.context() as patch:
        patch.setattr(OrtModel, "run", spy)
        return session.run(None, feed), was_busy


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = MatMul(x, w) y = Neg(a)", {"y": False, "z": True}),
        ("a = Neg(x) y = MatMul(a, w)", {"a": False, "z": True}),
    ],
)
def test_cpu_nodes_that_an_engine_has_nothing_to_do_with_overlap_it(
    build, gpu, monkeypatch, body, expected
):
    ports = "(float[1024, 1024] x, float[1024, 1024] u) => (y, z)"
    proto = model(f"{ports} {{ {body} z = Sin(u) }}", w=np.eye(1024, dtype="f"))
    bundle, plan = build(proto, strategy="auto", exclude_op=["Neg", "Sin"], no_check=True)
    plan.blocks.sort(key=lambda block: (block.outputs == ["z"]) == expected.keys().isdisjoint("a"))
    seal(bundle, plan)  # so the plan's own order is of no help
    feed = {"x": noise(1024, 1024), "u": noise(1024, 1024, seed=1)}
    results, was_busy = queued_at_each_cpu_block(bundle, gpu, monkeypatch, feed)
    assert was_busy == expected
    assert_same(results, reference(proto, feed))
