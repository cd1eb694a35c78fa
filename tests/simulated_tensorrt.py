"""TensorRT's runtime on the simulated GPU. The parser and the builder are never simulated.

A real engine file is recognised by its checksum, and its twin stands in for its kernels.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as real

from tests.simulated_engine import Blueprint
from tests.simulated_gpu import POISON, Fault


class Library:
    def __init__(self, gpu):
        self.gpu, self.blueprints, self.diagnostics, self.runtime_caches = gpu, {}, 0, []

    def learn(self, bundle):
        """Returns the blueprint of each engine block, by its id."""
        found, pending = {}, json.loads((Path(bundle) / "plan.json").read_text("utf-8"))["blocks"]
        for block in pending:
            pending += [inner for branch in block["branches"] for inner in branch["blocks"]]
            if block["engine"]:
                twin = onnx.load(Path(bundle, block["model"]), load_external_data=False)
                values = {name: block["value_ranges"][name] for name in block["shape_inputs"]}
                blueprint = Blueprint(twin, Path(bundle, "models"), block["ranges"], values)
                found[block["id"]] = self.add(Path(bundle, block["engine"]).read_bytes(), blueprint)
        return found

    def add(self, engine, blueprint):
        return self.blueprints.setdefault(hashlib.sha256(engine).digest(), blueprint)

    def module(self):
        shared = "ILogger IOutputAllocator TensorIOMode TensorLocation EngineValidity EngineInvalidityDiagnostics ExecutionContextAllocationStrategy DynamicShapesKernelSpecializationStrategy __version__"
        members = {name: getattr(real, name) for name in shared.split()}
        return type("tensorrt_rtx", (), {**members, "Runtime": lambda logger: Runtime(self)})


class Runtime:
    engine_header_size = 64

    def __init__(self, library):
        self._library = library

    def get_engine_validity(self, header):
        bits = self._library.diagnostics
        return real.EngineValidity.INVALID if bits else real.EngineValidity.VALID, bits

    def deserialize_cuda_engine(self, data):
        self._library.gpu.call("deserialize")
        blueprint = self._library.blueprints.get(hashlib.sha256(data).digest())
        return blueprint and ICudaEngine(self._library, blueprint)


class IRuntimeCache:
    def __init__(self, library):
        self._library = library

    def deserialize(self, blob):
        self._library.runtime_caches.append(blob)
        return True

    def serialize(self):
        return memoryview(b"compiled kernels")


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = (
        real.DynamicShapesKernelSpecializationStrategy.LAZY
    )

    def __init__(self, library):
        self._library = library
        self._strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._library)

    def set_runtime_cache(self, cache):
        return True


class ICudaEngine:
    def __init__(self, library, blueprint):
        self._library, self._blueprint = library, blueprint
        self._names = [*blueprint.outputs[::-1], *blueprint.inputs]  # in no helpful order

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def get_tensor_mode(self, name):
        return (
            real.TensorIOMode.INPUT if name in self._blueprint.inputs else real.TensorIOMode.OUTPUT
        )

    def get_tensor_location(self, name):
        return (
            real.TensorLocation.HOST if name in self._blueprint.host else real.TensorLocation.DEVICE
        )

    def create_runtime_config(self):
        return IRuntimeConfig(self._library)

    def create_execution_context(self, config):
        assert config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._library.gpu.call("create_context", unsafe_in_capture=True)
        eager = (
            config.dynamic_shapes_kernel_specialization_strategy
            == real.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        return IExecutionContext(self._library.gpu, self._blueprint, eager)


class IExecutionContext:
    def __init__(self, gpu, blueprint, eager):
        self._gpu, self._engine = gpu, blueprint
        self._swaps_kernels = not eager and any(
            low != high for low, _, high in blueprint.shapes.values()
        )
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._scratch, self._revision, self._stream = (0, 0), 0, None

    def _changed(self, call):
        self._gpu.call(call)
        self._revision += 1

    def set_input_shape(self, name, shape):
        self._changed("set_shape")
        _check_range(name, shape, self._engine.shapes[name])
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, address):
        self._changed("set_address")
        if not address or address % 256:
            raise Fault(f"the address of {name} is null or misaligned")
        self._addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        self._changed("set_address")
        if address % 256:
            raise Fault("the scratch memory is misaligned")
        self._scratch = address, size

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def _tensor(self, name):
        if name not in self._addresses or name not in self._shapes:
            raise Fault(f"{name} is unbound")
        dtype, shape = self._engine.types[name], self._shapes[name]
        with self._gpu.lock:
            read = self._gpu.span(
                self._addresses[name], math.prod(shape) * dtype.itemsize, name in self._engine.host
            )
        return lambda: read().view(dtype).reshape(shape)

    def _host_values(self):
        values = {name: self._tensor(name)().copy() for name in self._engine.values}
        for name, array in values.items():
            _check_range(name, array.reshape(-1).tolist(), self._engine.values[name])
        return values

    def infer_shapes(self):
        self._gpu.call("query_shape")
        engine = self._engine
        if missing := [name for name in engine.inputs if name not in self._shapes]:
            return missing
        self._known = self._host_values()
        self._static = {}
        for fill in (0, 1) if set(engine.outputs) - engine.by_data else ():
            arrays = {
                name: np.full(self._shapes[name], fill, engine.types[name])
                for name in engine.inputs
            }
            try:
                self._static = engine.run(arrays | self._known)
                break
            except Exception as error:
                if fill:
                    raise RuntimeError("shape inference failed") from error
        self._shapes.update(
            (name, self._static[name].shape)
            for name in engine.outputs
            if name not in engine.by_data
        )
        self._static = {name: array for name, array in self._static.items() if name in engine.host}
        return []

    def get_tensor_shape(self, name):
        self._gpu.call("query_shape")
        return real.Dims((-1,) if name in self._engine.by_data else self._shapes[name])

    def update_device_memory_size_for_shapes(self):
        return 64 + sum(math.prod(self._shapes[name]) for name in self._engine.inputs)

    def is_stream_capturable(self, stream):
        return not self._engine.by_data

    def execute_async_v3(self, stream):
        gpu, engine = self._gpu, self._engine
        with gpu.lock:
            gpu.call("enqueue", unsafe_in_capture=bool(engine.by_data))
            if self._stream not in (None, stream):
                raise Fault("one context serves two streams")
            self._stream, revision = stream, self._revision
            if self._scratch[1] < self.update_device_memory_size_for_shapes():
                raise Fault("the scratch memory is too small")
            scratch, values = gpu.span(*self._scratch), self._host_values()
            if any((values[name] != self._known[name]).any() for name in values):
                raise Fault("a shape input changed, and the shapes were not inferred again")
            inputs = {name: self._tensor(name) for name in engine.inputs if name not in values}
            outputs = {
                name: self._tensor(name) for name in engine.outputs if name not in engine.by_data
            }
            captured = gpu.handles[stream].captured is not None
            if captured and self._swaps_kernels:
                raise Fault("a graph holds kernels that TensorRT-RTX will replace")

            def work():
                if captured and revision != self._revision:
                    raise Fault("a graph ran after its context had been changed")
                for write in (scratch, *outputs.values()):  # so that sharing with an input shows
                    write().reshape(-1).view(np.uint8)[:] = POISON
                for name, array in engine.run(
                    {name: read() for name, read in inputs.items()} | values
                ).items():
                    if name in engine.by_data:
                        if not self._grow(name, array, stream):
                            return False
                        outputs[name] = self._tensor(name)
                    if outputs[name]().shape != array.shape:
                        raise Fault(f"{name} has another shape than was inferred")
                    outputs[name]()[...] = array
                return True

            if not engine.by_data:
                gpu.enqueue(stream, work, "engine")
                return True
            gpu.drain(gpu.handles[stream])  # TensorRT itself waits, to learn the sizes
            gpu.counts["ran engine"] += 1
            return work()

    def _grow(self, name, array, stream):
        if name not in self._allocators:
            raise Fault(f"{name} is sized by data, and has no output allocator")
        allocator = self._allocators[name]
        address = allocator.reallocate_output_async(
            name, self._addresses.get(name), array.nbytes, 512, stream
        )
        if address % 512:
            raise Fault("the output allocator ignored the alignment")
        allocator.notify_shape(name, real.Dims(array.shape))
        self._addresses[name], self._shapes[name] = address, array.shape
        return bool(address)


def _check_range(name, sizes, span):
    low, _, high = span
    if len(sizes) != len(low) or not all(
        a <= n <= b for a, n, b in zip(low, sizes, high, strict=True)
    ):
        raise Fault(f"{name} is {list(sizes)}, outside the profile {low} to {high}")


CLASSES = [Runtime, ICudaEngine, IExecutionContext, IRuntimeConfig, IRuntimeCache]
