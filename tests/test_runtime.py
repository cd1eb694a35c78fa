"""The schedule, shapes, device arrays and threads, on the simulated GPU."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import partitioner
from partitioner import DeviceError, FeedError, InferenceSession
from partitioner.engines.cpu import Binding
from partitioner.kernels.arrays import DeviceArray, dl_tensor
from partitioner.kernels.device import LEGACY_STREAM, open_device
from partitioner.runtime import gpu_steps
from tests import runtime_cases
from tests.models import assert_same, check, f32, i64, model, noise, reference
from tests.runtime_cases import BACKENDS, CHAIN, chain_feed, run_and_compare
from tests.simulation import as_classic, simulated

chain, chain_bundle = runtime_cases.chain, runtime_cases.chain_bundle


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
        queueing = (
            {"launch_graph"}
            if graphs and backend != "pycuda"
            else {"upload", "download", "enqueue"}
        )
        assert {name for name in gpu.counts if not name.startswith("ran ")} == {
            "record",
            "wait",
            *queueing,
        }


@pytest.mark.parametrize("skipped", range(3))
def test_every_wait_is_needed(chain, monkeypatch, skipped):
    with InferenceSession(chain, "cuda") as session:
        session.warm_up()
        waits = iter(range(3))
        real = gpu_steps.Wait.run
        monkeypatch.setattr(
            gpu_steps.Wait, "run", lambda *args: next(waits) == skipped or real(*args)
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
        real = partitioner.engines.cpu.OrtModel.run

        def spy(*args):
            queued.append(sum(len(getattr(item, "work", ())) for item in gpu.handles.values()))
            return real(*args)

        monkeypatch.setattr(partitioner.engines.cpu.OrtModel, "run", spy)
        session.run(None, {"x": noise(4)})
    assert queued == [1]


def test_onnx_runtime_writes_straight_into_pinned_memory(chain, gpu, monkeypatch):
    with InferenceSession(chain, "cuda") as session:
        session.warm_up()
        staged, real = [], np.copyto
        monkeypatch.setattr(
            "partitioner.runtime.gpu_ops.np",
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
        with InferenceSession(bundle, "cuda") as session:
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


def test_the_runtime_cache_persists(chain, gpu, tmp_path):
    for expected in (0, 3):
        with InferenceSession(chain, "cuda", cache_dir=tmp_path):
            assert gpu.tensorrt.runtime_caches == [b"compiled kernels"] * expected


def test_a_cuda_provider_that_does_not_load_is_not_hidden(chain_bundle, no_gpu):
    with pytest.raises(DeviceError, match="CUDA provider"):
        InferenceSession(chain_bundle, "cuda", fallback_provider="cuda")


class TestDeviceArrays:
    @pytest.fixture
    def produce(self, gpu):
        """An array whose contents are still queued on the producer's own stream."""
        device = open_device(0)
        with device:
            stream = device.create_stream()

        def make(values):
            with device:
                array = DeviceArray(device, values.shape, values.dtype)
                device.upload(array.address, values.ctypes.data, values.nbytes, stream)
            return device, stream, array

        return make

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_the_cuda_array_interface_is_read_after_its_stream(self, chain, produce, backend):
        x = noise(4, 4)
        _, stream, array = produce(x)
        foreign = type(
            "Array",
            (),
            {"__cuda_array_interface__": array.__cuda_array_interface__ | {"stream": stream}},
        )()
        with InferenceSession(chain, "cuda", backend=backend) as session:
            assert_same(session.run(None, {"x": foreign}), reference(CHAIN, {"x": x}))

    @pytest.mark.parametrize("backend", BACKENDS)
    @pytest.mark.parametrize("says", [{}, {"stream": None}, {"stream": 1}, {"version": 2}])
    def test_one_that_names_no_stream_is_read_after_the_default_one(
        self, chain, gpu, backend, says
    ):
        x, device = noise(4, 4), open_device(0)
        with device:
            array = DeviceArray(device, x.shape, x.dtype)
        interface = array.__cuda_array_interface__ | says
        foreign = type("Array", (), {"__cuda_array_interface__": interface})()
        with InferenceSession(chain, "cuda", backend=backend) as session:
            with device:
                device.upload(array.address, x.ctypes.data, x.nbytes, LEGACY_STREAM)
            assert_same(session.run(None, {"x": foreign}), reference(CHAIN, {"x": x}))
        assert not gpu.counts["synchronize_device"]

    def test_a_dlpack_producer_is_given_our_stream(self, chain, produce):
        x = noise(4, 4)
        device, own, array = produce(x)

        class Tensor:
            __dlpack_device__ = staticmethod(array.__dlpack_device__)

            def __dlpack__(self, stream):
                device.follow(stream, own)
                return array.__dlpack__()

        with InferenceSession(chain, "cuda") as session:
            assert_same(session.run(None, {"x": Tensor()}), reference(CHAIN, {"x": x}))

    def test_results_on_the_gpu_are_the_callers_and_outlive_the_session(self, chain, gpu):
        feeds = [{"x": noise(4, 4, seed=seed)} for seed in range(6)]
        with InferenceSession(chain, "cuda") as session:
            results = [session.run(None, feed, output_device="cuda") for feed in feeds]
            again = session.run(None, {"x": results[0][0]})
        assert_same(
            [[array.numpy() for array in arrays] for arrays in results],
            [reference(CHAIN, f) for f in feeds],
        )
        assert_same(again, reference(CHAIN, {"x": results[0][0].numpy()}))
        capsule, address = results[0][0].__dlpack__(), results[0][0].address
        del results
        tensor = dl_tensor(capsule)
        assert (tensor.data, tensor.device_type, tensor.shape[:2]) == (address, 2, [4, 4])
        assert list(gpu.allocations) == [address]
        del capsule
        assert not gpu.leaks

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"strides": (4, 16)}, "not contiguous"),
            ({"typestr": "<i4"}, "int32"),
            ({"shape": (16,)}, "rank 1"),
        ],
    )
    def test_a_device_array_that_does_not_fit_is_refused(self, chain, produce, change, words):
        _, _, array = produce(noise(4, 4))
        foreign = type(
            "Array", (), {"__cuda_array_interface__": array.__cuda_array_interface__ | change}
        )()
        with InferenceSession(chain, "cuda") as session, pytest.raises(FeedError, match=words):
            session.run(None, {"x": foreign})


def test_ten_thousand_calls_from_eight_threads_are_right_and_memory_stays_flat(chain, gpu):
    feeds = [{"x": noise(1 + n % 13 * 5, 4, seed=n)} for n in range(52)]
    expected = [reference(CHAIN, feed) for feed in feeds]

    def call(number):
        outputs = session.run(None, feeds[number * 7 % 52])
        return all(
            np.allclose(a, b, atol=1e-5)
            for a, b in zip(outputs, expected[number * 7 % 52], strict=True)
        )

    with InferenceSession(chain, "cuda") as session, ThreadPoolExecutor(8) as threads:
        session.warm_up(*feeds[:4], concurrency=4)
        assert all(threads.map(call, range(8000)))
        tracemalloc.start()
        before = gpu.bytes_in_use, len(gpu.handles)
        assert all(threads.map(call, range(2000)))
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert (gpu.bytes_in_use, len(gpu.handles)) == before
    assert grown < 300_000  # what the last calls hold; 150 bytes kept per call would exceed it
