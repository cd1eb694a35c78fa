"""The engine runner by itself: what it says when TensorRT fails, and which calls it spares."""

import contextlib
import gc

import pytest
import tensorrt_rtx as real

from partitioner import DeviceError, OptionError
from partitioner.bundle.reader import Bundle
from partitioner.engines.runner import EngineFailure, Loader, ShapeRefused
from partitioner.kernels.memory import Memory
from partitioner.kernels.on_bindings import open_device
from tests.simulator.context import IExecutionContext
from tests.simulator.machine import as_classic, simulated
from tests.simulator.tensorrt import ICudaEngine, IRuntimeConfig, RtxEngine


class Rig:
    """The first engine of a bundle, with buffers for it."""

    def __init__(self, stack, gpu, path):
        self.gpu, self.bundle, device = gpu, Bundle(path), open_device(0)
        self.block, self._stack = self.bundle.plan.blocks[0], stack
        self.blueprint = gpu.tensorrt.learn(path)[self.block.id]
        stack.enter_context(device)
        self.memory = Memory(device)
        self.memory.open()
        stack.callback(self.memory.close)
        self.loader = Loader(self.bundle.plan.toolchain, device)
        stack.callback(self.loader.close)
        self.x, self.y = self.memory.buffer(), self.memory.buffer()
        self.x.reserve(1024)

    def load(self):
        engine = self.loader.load((self.bundle.path / self.block.engine).read_bytes())
        self._stack.callback(engine.close)
        self._stack.callback(self.memory.come_to_rest)
        return engine

    def bind(self, context, end="opt"):
        shapes = [tuple(getattr(bounds, end)) for bounds in self.block.ranges.values()]
        return context.bind(shapes, [self.x], [self.y], [4], self.memory.scratch)

    def leave_an_error(self):
        self.gpu.tensorrt.fail(self.blueprint, "deserialize", "an earlier error")
        assert self.loader._runtime.deserialize_cuda_engine(b"") is None
        self.gpu.tensorrt.fail(self.blueprint, "deserialize", "")


@pytest.fixture
def rig(chain, gpu):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, gpu, chain)


def test_a_plugin_library_that_does_not_load_is_named(rig):
    with pytest.raises(OptionError, match="absent.so"):
        Loader(rig.bundle.plan.toolchain, open_device(0), ["absent.so"])


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("INSUFFICIENT_GPU_MEMORY", "free some of its memory"),
        ("VERSION_MISMATCH", r"MISMATCH\); run `partitioner rebuild"),
        ("CUDA_ERROR", "partitioner doctor"),
    ],
)
def test_each_cause_of_an_invalid_engine_has_its_remedy(rig, cause, remedy):
    rig.gpu.tensorrt.diagnostics = int(getattr(real.EngineInvalidityDiagnostics, cause))
    with pytest.raises(DeviceError, match=remedy):
        rig.load()


def test_a_dead_context_is_not_blamed_on_the_engine(rig, monkeypatch):
    rig.gpu.tensorrt.diagnostics = int(real.EngineInvalidityDiagnostics.CUDA_ERROR)
    monkeypatch.setattr(
        "partitioner.engines.runner.sticky_error", lambda _: DeviceError("it is dead")
    )
    with pytest.raises(DeviceError, match="it is dead"):
        rig.load()


def test_classic_tensorrt_is_not_offered_as_its_own_remedy(chain, tmp_path):
    with simulated(classic=True) as gpu, contextlib.ExitStack() as stack:
        rig = Rig(stack, gpu, as_classic(chain, tmp_path / "classic"))
        gpu.tensorrt.fail(rig.blueprint, "deserialize", "Unsupported SM: 0x809")
        with pytest.raises(DeviceError, match="install a TensorRT that supports this GPU"):
            rig.load()


@pytest.mark.parametrize(
    ("owner", "name", "fake", "message"),
    [
        (ICudaEngine, "get_tensor_name", lambda *_: "other", "unexpected inputs and outputs"),
        (RtxEngine, "create_runtime_config", lambda _: None, "configure an engine: it gave no"),
        (IRuntimeConfig, "create_runtime_cache", lambda _: None, "configure an engine: it gave no"),
    ],
)
def test_an_engine_that_cannot_be_set_up_is_destroyed_at_once(
    rig, monkeypatch, owner, name, fake, message
):
    monkeypatch.setattr(owner, name, fake)
    rig.leave_an_error()
    with pytest.raises(EngineFailure, match=message) as kept:
        rig.load()
    assert kept.traceback
    assert "engine" in rig.gpu.tensorrt.destroyed


def test_all_kinds_of_context_share_the_runtime_cache(rig):
    engine = rig.load()
    assert [user.kind for user in engine._cache._life.users] == ["configuration"] * 4


def test_an_engine_lists_only_its_open_contexts(rig):
    engine = rig.load()
    engine.context().close()
    rig.leave_an_error()
    rig.gpu.tensorrt.fail(rig.blueprint, "create_context", "no context")
    with pytest.raises(EngineFailure, match="no context"):
        engine.context()
    assert not engine.contexts


def test_binding_the_same_again_tells_tensorrt_only_of_the_scratch_memory(rig):
    context = rig.load().context()
    rig.bind(context)
    rig.gpu.counts.clear()
    rig.leave_an_error()
    rig.bind(context)
    assert [rig.gpu.counts[call] for call in ("set_shape", "set_address")] == [0, 1]
    assert rig.gpu.counts["query_shape"] == 2  # one inference, and one output


def test_an_output_on_the_host_is_written_once_it_has_its_address(rig, monkeypatch):
    engine, addresses, real_infer = rig.load(), [], IExecutionContext.infer_shapes
    engine.host_outputs = ["output_0"]

    def infer(context):
        addresses.append(context._addresses["output_0"])
        return real_infer(context)

    monkeypatch.setattr(IExecutionContext, "infer_shapes", infer)
    rig.bind(engine.context())
    assert addresses == [0, rig.y.address]


def test_after_a_refused_shape_the_earlier_one_is_set_again(rig):
    context = rig.load().context()
    rig.bind(context)
    rig.gpu.tensorrt.fail(rig.blueprint, "set_shape", "no")
    with pytest.raises(ShapeRefused):
        rig.bind(context, "max")
    with pytest.raises(ShapeRefused):
        rig.bind(context)


def test_shapes_that_tensorrt_still_lacks_are_named(rig, monkeypatch):
    monkeypatch.setattr(IExecutionContext, "infer_shapes", lambda _: ["input_7"])
    with pytest.raises(EngineFailure, match="lacks the shapes of.*input_7"):
        rig.bind(rig.load().context())


class TestAnOutputThatDataSizes:
    @pytest.fixture
    def context(self, rig, monkeypatch):
        monkeypatch.setattr(rig.blueprint, "by_data", {"output_0"})
        context = rig.load().context()
        assert rig.bind(context) == [None]
        return context

    def test_each_run_reports_its_shape_once(self, rig, context):
        context.enqueue(rig.memory.stream)
        assert context.reported_shape(0) == tuple(rig.block.output_shapes[0])
        with pytest.raises(EngineFailure, match="report the shape"):
            context.reported_shape(0)

    @pytest.mark.parametrize("admits_it", [True, False])
    def test_a_lack_of_memory_for_it_is_the_error(self, rig, context, monkeypatch, admits_it):
        def full(*_):
            raise DeviceError("the GPU is full")

        def run():
            context.enqueue(rig.memory.stream)
            assert not admits_it
            context.reported_shape(0)

        real_run = IExecutionContext.execute_async_v3
        monkeypatch.setattr(
            IExecutionContext, "execute_async_v3", lambda *args: real_run(*args) or not admits_it
        )
        monkeypatch.setattr(type(rig.y), "reserve", full)
        with pytest.raises(DeviceError, match="the GPU is full"):
            run()
        gc.collect()  # the error's frames hold the simulated context
