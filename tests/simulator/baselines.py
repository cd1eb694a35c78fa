"""What `bench` needs beyond a session, on the simulated GPU: providers, and TensorRT's profiler."""

import dataclasses
import json
import math
import os
import threading
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as real

from partitioner.engines import ort_providers
from partitioner.engines.onnx_runtime import CPU, CUDA, TENSORRT, OrtError, OrtModel
from partitioner.engines.ort_providers import TENSORRT_RTX
from partitioner.kernels.device import open_device
from partitioner.measure import ort_baselines

from .context import IExecutionContext
from .gpu import Fault

GRAPH_OPTIONS = {"enable_cuda_graph", "trt_cuda_graph_enable"}


def install_providers(gpu, monkeypatch):
    """ONNX Runtime on the CPU stands in for each, with its real I/O binding on the GPU's memory.

    Returns the chains that were `asked` for. Providers that are `missing` do not load, those that
    are `idle` take no node, and an option that is `refused` fails the session.
    """
    state = SimpleNamespace(asked=[], missing=set(), idle=set(), refused=set(), cpu_nodes=0)
    state.replays, state.tf32_overrides, state.fails_in_capture = 0, [], False

    class Model(OrtModel):
        def __init__(self, data, config, weights):
            on_cpu = dataclasses.replace(config, providers=(CPU,), as_written=False)
            if config.providers[0] != CPU:  # a GPU's 8-bit products do not saturate
                on_cpu = dataclasses.replace(on_cpu, optimise=False)
            super().__init__(data, on_cpu, weights)
            if chain := dict(entry for entry in config.providers if entry != CPU):
                if state.refused.intersection(*list(chain.values())[:1]):
                    raise OrtError("it refuses an option")
                state.asked.append(chain)
                first = next(iter(chain.values()))
                has_graph = TENSORRT_RTX not in chain and not GRAPH_OPTIONS.isdisjoint(first)
                self.session = _Session(gpu, self.session, [*chain, CPU], state)
                if has_graph:
                    self.session = _GraphSession(self.session, gpu, first, state)
                state.tf32_overrides.append(os.environ.get("NVIDIA_TF32_OVERRIDE"))

    monkeypatch.setattr(ort_baselines, "OrtModel", Model)
    monkeypatch.setattr(ort_baselines, "available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort_providers, "register_rtx", lambda: 1)
    return state


class _Session:
    def __init__(self, gpu, session, chain, state):
        self._gpu, self._session, self._state, self.run = gpu, session, state, session.run
        self._chain = [name for name in chain if name not in state.missing]

    def get_providers(self):
        return self._chain

    def get_provider_graph_assignment_info(self):
        first = next(name for name in self._chain if name not in self._state.idle)
        counts = [(first, 1), *[(CPU, 1)] * self._state.cpu_nodes]
        return [SimpleNamespace(ep_name=name, get_nodes=lambda n=n: [0] * n) for name, n in counts]

    def io_binding(self):
        return _Binding(self._gpu, self._session.io_binding())

    def run_with_iobinding(self, binding):
        for read in binding.spans.values():
            read()  # it fails on memory that has been freed
        self._session.run_with_iobinding(binding.real)


class _GraphSession:
    """A provider's CUDA graph: one thread, one stream, and the GPU addresses of the first run."""

    def __init__(self, session, gpu, options, state):
        self._session, self._gpu, self._state, self._captured = session, gpu, state, None
        self._stream = int(options["user_compute_stream"])
        if options.get("trt_cuda_graph_enable", "True") not in ("True", "true"):
            raise OrtError("The value for the key 'trt_cuda_graph_enable' should be 'True'")

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run(self, *_):
        raise Fault("a plain run would replay the graph, and return stale numbers")

    def run_with_iobinding(self, binding):
        now = threading.get_ident(), dict(binding.places)
        self._captured = self._captured or now
        is_on_gpu = all(device == "cuda" and address for device, address in now[1].values())
        if now != self._captured or not is_on_gpu:
            raise Fault("a CUDA graph needs one thread, and fixed addresses on the GPU")
        self._gpu.push(0)
        try:
            self._gpu.drain(self._gpu.get(self._stream))
        finally:
            self._gpu.pop()
        if self._state.fails_in_capture:  # as the TensorRT provider does, it leaves that open
            with (device := open_device(0)):
                device.begin_capture(self._stream)
            raise OrtError("enqueue failed")
        self._state.replays += 1
        self._session.run_with_iobinding(binding)


class _Binding:
    def __init__(self, gpu, binding):
        self._gpu, self.real, self.spans, self.places = gpu, binding, {}, {}

    def __getattr__(self, name):
        return getattr(self.real, name)

    def bind_input(self, name, *place):
        self.real.bind_input(name, *self._on_host(name, *place))

    def bind_output(self, name, *place):
        self.real.bind_output(name, *self._on_host(name, *place))

    def _on_host(self, name, device, index, dtype=None, shape=None, address=None):
        self.places[name] = device, address
        if address is None:
            return "cpu", 0
        self._gpu.push(index)
        try:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            self.spans[name] = self._gpu.span(address, size, pinned=device == "cpu")
        finally:
            self._gpu.pop()
        return "cpu", 0, dtype, shape, address


def install_profiler(gpu, monkeypatch):
    """Every engine has two layers: one that fuses all its nodes, in 2 ms, and a copy, in 1 ms.

    As in TensorRT, the first one's name says nothing of its nodes, and only its metadata does.
    """
    execute = IExecutionContext.execute_async_v3

    def execute_and_report(context, stream):
        done = execute(context, stream)
        if context.profiler is not None:
            if gpu.get(stream).captured is not None:
                raise Fault("the profiler waits for the stream, which a capture forbids")
            gpu.drain(gpu.get(stream))
            context.profiler.report_layer_time("__myl_Fused", 2.0)
            context.profiler.report_layer_time("Reformatting CopyNode", 1.0)
        return done

    def inspector(context):
        network = context._engine.network.parsed
        parsed = next(part for part in network if isinstance(part, real.INetworkDefinition))
        sources = "\x1f".join(parsed.get_layer(n).metadata for n in range(parsed.num_layers))
        layers = [{"Name": "__myl_Fused", "Metadata": sources}, {"Name": "Reformatting CopyNode"}]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))

    engine = property(lambda self: SimpleNamespace(create_engine_inspector=lambda: inspector(self)))
    monkeypatch.setattr(IExecutionContext, "execute_async_v3", execute_and_report)
    monkeypatch.setattr(IExecutionContext, "profiler", None, raising=False)
    monkeypatch.setattr(IExecutionContext, "engine", engine, raising=False)
