import gc
import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorrt_rtx
from cuda.bindings import driver

import partitioner
from partitioner import DeviceError, FeedError, InferenceSession, PartitionerWarning
from partitioner.engines.cpu import Binding
from partitioner.kernels.arrays import DeviceArray, dl_tensor
from partitioner.kernels.device import open_device
from partitioner.runtime import gpu_steps
from tests import simulated_tensorrt
from tests.models import assert_same, check, f32, i64, model, noise, reference
from tests.simulated_gpu import Fault

# Three engines. `a` and `b` stay on the GPU across the CPU blocks, and `u` has two readers.
CHAIN = model("""(float[N, 4] x) => (float[N, 4] y, float[N, 4] w) {
    a = Exp(x)  r = Relu(x)  u = Neg(r)  b = Add(a, u)  s = Sigmoid(b)  v = Neg(s)
    c = Mul(b, v)  y = Add(c, u)  t = Tanh(y)  w = Neg(t)
}""")
BACKENDS = ["cuda-bindings", "pycuda"]


@pytest.fixture(scope="module")
def chain_bundle(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("chain") / "bundle"
    partitioner.build(CHAIN, bundle, strategy="fewest", exclude_op="Neg", dims={"N": "0:4:64"})
    return bundle


@pytest.fixture
def chain(chain_bundle, gpu):
    gpu.blueprints = gpu.tensorrt.learn(chain_bundle)
    return chain_bundle


def run_and_compare(session, rows, seed=0):
    feed = {"x": noise(rows, 4, seed=seed)}
    assert_same(session.run(None, feed), reference(CHAIN, feed))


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
    check(
        bundle,
        proto,
        *(
            {"x": f32(x)}
            for x in [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0]]
        ),
    )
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


def test_the_cache_of_graphs_is_bounded(chain, gpu):
    with InferenceSession(chain, "cuda") as session:
        for _ in range(5):
            for rows in range(20, 0, -1):
                run_and_compare(session, rows)
        assert gpu.counts["end_capture"] == 3 * gpu_steps.GRAPHS_PER_SEGMENT


def test_a_failed_capture_costs_only_the_graphs(chain, gpu):
    gpu.failures["end_capture"] = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    with InferenceSession(chain, "cuda") as session:
        for seed in range(8):
            run_and_compare(session, 4, seed)
    assert (gpu.counts["end_capture"], gpu.counts["launch_graph"]) == (3, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_out_of_memory_raises_or_falls_back_and_the_gpu_is_used_again_afterwards(
    chain, gpu, backend
):
    with (
        InferenceSession(chain, "cuda", backend=backend) as strict,
        InferenceSession(chain, backend=backend) as lenient,
    ):
        gpu.limit = 2000
        with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
            run_and_compare(strict, 64)
        with pytest.warns(PartitionerWarning, match="OUT_OF_MEMORY"):
            run_and_compare(lenient, 64)
        assert {placement.device for placement in lenient.placements()} == {"cpu"}
        gpu.limit = None
        run_and_compare(lenient, 64)
        assert not any(placement.reason for placement in lenient.placements())
    gc.collect()
    assert not gpu.leaks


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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda gpu, patch: patch.setattr("tensorrt_rtx.__version__", "9.9"),
            "9.9 is installed; run `partitioner rebuild`",
        ),
        (
            lambda gpu, patch: setattr(
                gpu.tensorrt,
                "diagnostics",
                int(tensorrt_rtx.EngineInvalidityDiagnostics.UNSUPPORTED_CC),
            ),
            "UNSUPPORTED_CC.*pip install tensorrt",
        ),
        (lambda gpu, patch: patch.setattr("platform.machine", lambda: "riscv"), "built for linux-"),
    ],
)
def test_an_engine_made_for_something_else_is_detected_before_use(
    chain, gpu, monkeypatch, change, words
):
    with monkeypatch.context() as patch:
        change(gpu, patch)
        with pytest.raises(DeviceError, match=words):
            InferenceSession(chain, "cuda")
        with pytest.warns(PartitionerWarning, match=words):
            run_and_compare(InferenceSession(chain), 4)
    assert not gpu.counts["deserialize"]
    assert not gpu.leaks


def test_the_gpu_is_chosen_by_index(chain):
    with pytest.raises(DeviceError, match="no GPU 1: this process sees 1"):
        InferenceSession(chain, "cuda", device_id=1)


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


def test_closing_frees_everything_and_so_does_forgetting(chain, gpu):
    session = InferenceSession(chain, "cuda")
    session.warm_up()
    session.close()
    assert not gpu.leaks
    with pytest.raises(partitioner.PartitionerError, match="closed"):
        run_and_compare(session, 4)
    InferenceSession(chain, "cuda").warm_up()
    assert not gpu.leaks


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
        assert all(threads.map(call, range(8000)))
        tracemalloc.start()
        before = gpu.bytes_in_use, len(gpu.handles)
        assert all(threads.map(call, range(2000)))
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert (gpu.bytes_in_use, len(gpu.handles)) == before
    assert grown < 300_000  # what the last calls hold; 150 bytes kept per call would exceed it


class TestTheSimulationItself:
    @pytest.mark.parametrize(
        "simulated", simulated_tensorrt.CLASSES, ids=lambda kind: kind.__name__
    )
    def test_it_offers_only_what_the_real_bindings_have(self, simulated):
        real = getattr(tensorrt_rtx, simulated.__name__)
        assert [
            name
            for name, _ in inspect.getmembers(simulated)
            if name[0] != "_" and not hasattr(real, name)
        ] == []

    def test_it_defers_work_poisons_memory_and_catches_misuse(self, gpu):
        device, host = open_device(0), np.zeros(8, np.uint8)
        with pytest.raises(Fault, match="no current context"):
            device.allocate(8)
        with device:
            stream, address = device.create_stream(), device.allocate(8)
            device.download(host.ctypes.data, address, 8, stream)
            assert not host.any()
            device.synchronize(stream)
            assert (host == 0xCB).all()
            with pytest.raises(Fault, match="out of bounds"):
                device.upload(address, host.ctypes.data, 9, stream)
            device.upload(address, host.ctypes.data, 8, stream)
            device.free(address)
            with pytest.raises(Fault, match="freed while queued"):
                device.synchronize(stream)
