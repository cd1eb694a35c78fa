"""What only a real GPU can show. None of it needs the network."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from partitioner import InferenceSession
from partitioner.kernels.device import open_device
from partitioner.kernels.memory import Memory
from partitioner.measure.generated import detector
from partitioner.measure.verify import verify
from tests.kernel_cases import CASES
from tests.models import assert_same, i64, model, noise, reference
from tests.test_runtime import BACKENDS, CHAIN

pytestmark = pytest.mark.gpu


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "pycuda":
        pytest.importorskip("pycuda.driver")
    return request.param


def compare_on_gpu(bundle, proto, feeds, tolerance=1e-4, **options):
    with InferenceSession(bundle, "cuda", **options) as session:
        for feed in feeds:
            assert_same(session.run(None, feed), reference(proto, feed), tolerance)
            assert all(placement.device == placement.planned for placement in session.placements())


def test_the_device_layer_round_trips(backend):
    device, values = open_device(0, backend), noise(1000)
    with device:
        memory = Memory(device)
        one, other, pinned = memory.buffer(), memory.buffer(), memory.buffer(pinned=True)
        memory.write(one, values)
        other.reserve(values.nbytes)
        view, event = pinned.view(values.shape, values.dtype), memory.event()
        device.copy(other.address, one.address, values.nbytes, memory.stream)
        device.download(pinned.address, other.address, values.nbytes, memory.stream)
        device.record(event, memory.stream)
        device.wait(event)
        assert_same(view.copy(), values)
        memory.close()


@pytest.mark.parametrize("name", CASES)
def test_kernels(build, backend, name):
    proto, shapes, feeds = CASES[name]()
    bundle, plan = build(proto, shapes=shapes, kernels=True)
    if plan.blocks[0].device != "cuda":
        pytest.skip("this TensorRT takes the operator itself")
    compare_on_gpu(bundle, proto, feeds, backend=backend)


def test_engines_with_changing_shapes_and_graphs(build, backend):
    bundle, _ = build(CHAIN, dims={"N": "0:4:64"})
    feeds = [{"x": noise(rows, 4, seed=n)} for n, rows in enumerate([4] * 6 + [0, 64, 4, 1] * 6)]
    compare_on_gpu(bundle, CHAIN, feeds, backend=backend)


def test_shape_tensors_in_and_out(build):
    text = "(float[N, M] x) => (float[M, N] y) { r = Relu(x) s = Shape(r) t = Gather(s, order) y = Reshape(r, t) }"
    proto = model(text, order=i64([1, 0]))
    bundle, _ = build(proto, shapes={"x": "1x1:2x3:4x6"}, exclude_op="Gather")
    compare_on_gpu(
        bundle, proto, [{"x": noise(*shape)} for shape in [(2, 3)] * 5 + [(4, 6), (1, 1), (2, 3)]]
    )


def test_an_output_sized_by_data(build):
    proto = model(
        """(float[2] x, bool flag) => (float[?] y) {
        y = If(flag)<then_branch = a() => (float[?] p) { p = Tile(x, times) },
                     else_branch = b() => (float[?] q) { q = Relu(x) }>
    }""",
        times=i64([400]),
    )
    compare_on_gpu(
        build(proto)[0], proto, [{"x": noise(2), "flag": np.array(n % 5 == 4)} for n in range(10)]
    )


def test_threads(build):
    bundle, _ = build(CHAIN, dims={"N": "1:4:64"})
    feeds = [{"x": noise(1 + n % 5, 4, seed=n)} for n in range(400)]
    with InferenceSession(bundle, "cuda") as session, ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda feed: session.run(None, feed), feeds))
    assert_same(results, [reference(CHAIN, feed) for feed in feeds])


def test_torch_tensors_in_and_out(build):
    torch = pytest.importorskip("torch")
    x = noise(4, 4)
    with (
        InferenceSession(build(CHAIN)[0], "cuda") as session,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        outputs = session.run(None, {"x": torch.from_numpy(x).cuda() * 2}, output_device="cuda")
        assert_same(
            [torch.from_dlpack(output).cpu().numpy() for output in outputs],
            reference(CHAIN, {"x": x * 2}),
        )


@pytest.mark.parametrize("options", [{}, {"tf32": False}, {"precision": "fp16"}, {"kernels": True}])
def test_the_detector_verifies(build, options):
    case = detector()
    bundle, plan = build(case.model, shapes=case.shapes, samples=[case.feed], **options)
    assert not any("not checked" in note for note in plan.notes)
    result = verify(bundle, case.model, case.feed, device="cuda")
    assert result.passed, list(result.lines())
    assert result.blocks


def test_the_harness_times_a_plain_engine(build, cli, tmp_path):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=noise(1, 4))
    result = cli(
        "bench",
        build(CHAIN)[0],
        "-i",
        tmp_path / "x.npz",
        "--model",
        tmp_path / "m.onnx",
        "--json",
        "--seconds=0.1",
    )
    status = {
        contender["name"]: contender["status"] for contender in json.loads(result.out)["contenders"]
    }
    assert (status["bundle"], status["tensorrt"]) == ("ok", "ok")
