"""TensorRT's execution context on the simulated GPU."""

import contextlib
import math
import threading

import numpy as np
import tensorrt_rtx as real

from .gpu import LEGACY, POISON, Fault

CONTEXT_BYTES = 1 << 16


class IExecutionContext:
    """Classic TensorRT's. `Rtx` adds what TensorRT-RTX has."""

    error_recorder = None

    def __init__(self, engine, config=None):
        self._library = engine._library
        self._gpu, self._engine = self._library.gpu, engine._blueprint
        self._logger, self.error_recorder = engine._logger, engine.error_recorder
        needs = [engine._life] if config is None else [engine._life, config._life]
        self._life = self._library.born("context", needs, CONTEXT_BYTES)
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._scratch, self._profile = (0, 0), 0
        self._streaming = engine.weight_streaming_scratch_memory_size
        self._known = {}  # the values of the inputs on the host, as it last read them
        self._entered = threading.Lock()

    def __del__(self):
        if self._life.queued and not self._gpu.dead:
            self._gpu.faults.append("a context was destroyed with work queued")
        self._life.end()

    @contextlib.contextmanager
    def _alone(self):
        if not self._entered.acquire(blocking=False):
            raise Fault("two threads are inside one context")
        try:
            self._gpu.get(self._life.handle)
            yield
        finally:
            self._entered.release()

    def _succeeds(self, call, **options):
        return self._library.succeeds(self, call, self._engine, **options)

    def _refuses(self, call):
        return self._library.refuses(self, call, self._engine)

    def _changed(self, call):
        """Such a call works on the host alone, so not even a dead CUDA context fails it."""
        with self._alone():
            self._gpu.counts[call] += 1
            self._life.revision += 1

    def set_optimization_profile_async(self, index, stream):
        self._changed("set_profile")
        self._gpu.get(stream)
        if not 0 <= index < len(self._engine.profiles):
            raise Fault(f"the engine has no profile {index}")
        self._profile, self._shapes = index, {}
        if self._refuses("set_profile"):  # the bindings never return False
            raise RuntimeError("Error in set optimization profile async.")
        return True

    def set_input_shape(self, name, shape):
        self._changed("set_shape")
        _check_range(name, shape, self._engine.profiles[self._profile][0][name])
        if self._refuses("set_shape"):
            return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, address):
        self._changed("set_address")
        if address % 256:
            raise Fault(f"the address of {name} is misaligned")
        if self._refuses("set_address"):
            return False
        self._addresses[name] = address  # null unbinds it
        self._known.pop(name, None)
        return True

    def set_device_memory(self, address, size):
        self._changed("set_address")
        if address % 256:
            raise Fault("the scratch memory is misaligned")
        if not self._refuses("set_memory"):  # it returns nothing, and only reports
            self._scratch = address, size

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def _tensor(self, name):
        if not self._addresses.get(name) or name not in self._shapes:
            raise Fault(f"{name} is unbound")
        dtype, shape = self._engine.types[name], self._shapes[name]
        read = self._gpu.span(
            self._addresses[name], math.prod(shape) * dtype.itemsize, name in self._engine.host
        )
        return lambda: read().view(dtype).reshape(shape)

    def _host_values(self):
        values = {name: self._tensor(name)().copy() for name in self._engine.values}
        for name, array in values.items():
            _check_range(
                name, array.reshape(-1).tolist(), self._engine.profiles[self._profile][1][name]
            )
        return values

    def infer_shapes(self):
        """As TensorRT does, it writes each output on the host to wherever that was last bound."""
        self._gpu.counts["query_shape"] += 1
        engine = self._engine
        if self._refuses("infer_shapes"):
            raise RuntimeError("Could not get tensor names")
        if missing := [name for name in engine.inputs if name not in self._shapes]:
            return missing
        self._known = self._host_values() | self._known  # it reads again only what is bound again
        shapes = {name: self._shapes[name] for name in engine.inputs}
        for name, (shape, value) in self._library.infer(engine, shapes, self._known).items():
            self._shapes[name] = shape
            if name in engine.host and self._addresses.get(name):
                self._tensor(name)()[...] = value
        return []

    def get_tensor_shape(self, name):
        self._gpu.counts["query_shape"] += 1
        return real.Dims((-1,) if name in self._engine.by_data else self._shapes[name])

    def update_device_memory_size_for_shapes(self):
        return 64 + sum(math.prod(self._shapes[name]) for name in self._engine.inputs)

    def execute_async_v3(self, stream):
        gpu, engine = self._gpu, self._engine
        with self._alone():
            if not self._succeeds("enqueue", unsafe_in_capture=bool(engine.by_data)):
                return False
            if stream == LEGACY:
                raise Fault("on the default stream, TensorRT waits for the whole GPU")
            if any(self._addresses[a] != self._addresses[b] for a, b in engine.aliases.items()):
                raise Fault("a cache that is updated in place has two addresses")
            self._library.profiles.append(self._profile)
            if self._scratch[1] < self.update_device_memory_size_for_shapes() + self._streaming:
                raise Fault("the scratch memory is too small")
            values = self._host_values()
            if any((values[name] != self._known[name]).any() for name in values):
                raise Fault("a shape input changed, and the shapes were not inferred again")
            captured = gpu.get(stream).captured is not None
            self._choose_kernels(captured)
            work = self._work(values, captured)
            if not engine.by_data:
                gpu.enqueue(stream, work, "engine")
                return True
            gpu.drain(gpu.get(stream))  # TensorRT itself waits, to learn the sizes
            gpu.counts["ran engine"] += 1
            return all(self._deliver(name, array, stream) for name, array in work().items())

    def _choose_kernels(self, captured):
        """Classic TensorRT chose them when it built the engine, but sets them up on a first run."""
        if captured and self._life.ran != self._life.revision:
            raise Fault("a context was captured without a run since it was changed")
        self._life.ran = self._life.revision

    def _work(self, values, captured):
        """It returns the outputs that are sized by data, and does not keep the context alive."""
        engine, life, revision = self._engine, self._life, self._life.revision
        scratch = self._gpu.span(*self._scratch)
        inputs = {name: self._tensor(name) for name in engine.inputs if name not in values}
        outputs = {n: self._tensor(n) for n in engine.outputs if n not in engine.by_data}
        life.queued += not captured
        life.enqueued = number = life.enqueued + (not captured)

        def work():
            life.queued -= not captured
            life.started += not captured
            if not captured and life.started != number:
                raise Fault("one context runs on two streams, which nothing orders")
            if not life.alive:
                raise Fault("an engine ran after its context had been destroyed")
            if captured and revision != life.revision:
                raise Fault("a graph ran after its context had been changed")
            fresh = [write for name, write in outputs.items() if name not in engine.aliases]
            for write in (scratch, *fresh):  # so that sharing with an input shows
                write().reshape(-1).view(np.uint8)[:] = POISON
            results = engine.run({name: read() for name, read in inputs.items()} | values)
            for name, write in outputs.items():
                if write().shape != results[name].shape:
                    raise Fault(f"{name} has another shape than was inferred")
                write()[...] = results[name]
            return {name: array for name, array in results.items() if name not in outputs}

        return work

    def _deliver(self, name, array, stream):
        if name not in self._allocators:
            raise Fault(f"{name} is sized by data, and has no output allocator")
        allocator = self._allocators[name]
        size = array.nbytes + self._library.spare_bytes
        address = allocator.reallocate_output_async(
            name, self._addresses.get(name), size, 512, stream
        )
        if address % 512:
            raise Fault("the output allocator ignored the alignment")
        if not address:
            return False
        allocator.notify_shape(name, real.Dims(array.shape))
        self._addresses[name], self._shapes[name] = address, array.shape
        self._tensor(name)()[...] = array
        return True


class Rtx(IExecutionContext):
    """A lazy context compiles for each new shape in the background, until its next run."""

    def __init__(self, engine, config):
        super().__init__(engine, config)
        self.strategy = strategy = config.dynamic_shapes_kernel_specialization_strategy
        self._swaps_kernels = strategy.name == "LAZY" and any(
            low != high for low, _, high in self._engine.shapes.values()
        )
        self._seen, self._compiling, self._eager = set(), False, strategy.name == "EAGER"
        self._own_graphs = config.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE"

    def _succeeds(self, call, **options):
        if self._eager and self._library.trouble(self._engine, "specialise"):
            call = "specialise"
        return super()._succeeds(call, **options)

    def __del__(self):
        """The bindings hold the GIL here, while TensorRT-RTX waits for the compile to end."""
        fails = self._library.trouble(self._engine, "compile")
        if self._compiling and (
            not isinstance(self._logger, real.Logger) or (fails and self.error_recorder)
        ):
            self._gpu.faults.append("a deadlock: a compile needs the GIL, which a destructor holds")
        super().__del__()

    def is_stream_capturable(self, stream):
        return not self._engine.by_data

    def _choose_kernels(self, captured):
        super()._choose_kernels(captured)
        if captured and self._swaps_kernels:
            raise Fault("a graph holds kernels that TensorRT-RTX will replace")
        if captured and self._own_graphs:
            raise Fault("a graph of ours holds one of TensorRT-RTX's own")
        self._gpu.counts.update(["own_graph"] * self._own_graphs)
        if self._compiling:
            self._library.finish_compile(self, self._engine)
        shapes = tuple(self._shapes[name] for name in self._engine.inputs)
        self._compiling = self._swaps_kernels and shapes not in self._seen
        self._seen.add(shapes)


def _check_range(name, sizes, span):
    low, _, high = span
    if len(sizes) != len(low) or not all(
        a <= n <= b for a, n, b in zip(low, sizes, high, strict=True)
    ):
        raise Fault(f"{name} is {list(sizes)}, outside the profile {low} to {high}")
