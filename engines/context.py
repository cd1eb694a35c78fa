"""One execution context of an engine. Every call belongs inside `with device:`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from partitioner.errors import DeviceError
from partitioner.kernels.memory import Buffer

if TYPE_CHECKING:
    from partitioner.engines.runner import Engine

Shape = tuple[int, ...]

REMEDY = "build again on this GPU, or keep the block's nodes off TensorRT with --exclude-node"


class EngineFailure(DeviceError):
    """One engine cannot load, get a context or run. The GPU and other engines are not at fault."""


class ShapeRefused(Exception):
    """The shapes lie within the ranges, but the engine cannot run them together."""


class Context:
    """An IExecutionContext that remembers its shapes and addresses, and sets only the changes."""

    def __init__(self, engine: Engine, create: Callable[[], Any]) -> None:
        self._engine, self._loader = engine, engine.loader
        self._context: Any = None
        engine.contexts.add(self)  # first, so that the engine closes it even after an interrupt
        self._context = create()
        if self._context is None:
            self.close()
            raise self._loader.failure("create an execution context")
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}
        self._aliased_bytes: dict[int, int] = {}  # by output
        self._copies: list[tuple[int, int, int]] = []  # into those outputs: target, source, size

    def choose_profile(self, index: int, stream: int) -> None:
        """Select a profile, before any binding. What this queues must run before the engine."""
        with contextlib.suppress(RuntimeError):  # so that nothing keeps the bindings' exception
            if not index or self._context.set_optimization_profile_async(index, stream):
                return
        raise self._loader.failure(f"select the optimisation profile {index}")

    def bind(
        self,
        shapes: Sequence[Shape],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        item_sizes: Sequence[int],
        scratch: Buffer,
    ) -> list[Shape | None]:
        """Set the inputs, and grow `outputs` and `scratch` to fit. Returns the output shapes.

        A shape is None where data decides it; TensorRT grows that buffer as it runs. The values of
        inputs on the host must be in place, since shapes are computed from them.
        """
        out_shapes, scratch_bytes = self._set_inputs(shapes, [buffer.address for buffer in inputs])
        for buffer, shape, item_size in zip(outputs, out_shapes, item_sizes, strict=True):
            buffer.reserve(buffer.size if shape is None else math.prod(shape) * item_size)
        scratch.reserve(scratch_bytes)
        self._aliased_bytes = {
            output: math.prod(shapes[source]) * item_sizes[output]
            for output, source in self._engine.aliases.items()
        }
        self.set_buffer_addresses(inputs, outputs)
        self._set_outputs(outputs, [shape is None for shape in out_shapes], scratch)
        return out_shapes

    def set_buffer_addresses(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """Set the addresses of buffers that may have moved since `bind`. The shapes stay."""
        engine, sources = self._engine, [buffer.address for buffer in inputs]
        if engine.aliases:
            self._copies.clear()
            for output, source in engine.aliases.items():
                target, size = outputs[output].address, self._aliased_bytes[output]
                if size and target != sources[source]:  # the input must keep its value
                    self._copies.append((target, sources[source], size))
                sources[source] = target
        self._set_addresses(engine.inputs, sources)
        self._set_addresses(engine.outputs, [buffer.address for buffer in outputs])

    def _set_inputs(
        self, shapes: Sequence[Shape], addresses: Sequence[int]
    ) -> tuple[list[Shape | None], int]:
        """Return the output shapes and the bytes of scratch memory that these inputs lead to."""
        engine = self._engine
        self._loader.errors.take()  # those of earlier work
        for name, shape in zip(engine.inputs, shapes, strict=True):
            if self._shapes.get(name) != shape:
                self._shapes.pop(name, None)
                if not self._context.set_input_shape(name, shape):
                    raise ShapeRefused(self._loader.last_error())
                self._shapes[name] = shape
        for name, address in zip(engine.inputs, addresses, strict=True) if engine.on_host else ():
            if name in engine.on_host:  # binding again is what tells TensorRT of new values
                self._addresses.pop(name, None)
                self._set_addresses([name], [address])
        # Inferring shapes writes these outputs, and their buffers may be too small by now, or gone.
        self._set_addresses(engine.host_outputs, [0] * len(engine.host_outputs))
        self._infer_shapes()
        out_shapes = [tuple(self._context.get_tensor_shape(name)) for name in engine.outputs]
        scratch = self._context.update_device_memory_size_for_shapes() + engine.streaming_scratch
        return [None if -1 in shape else shape for shape in out_shapes], scratch

    def _set_outputs(self, outputs: Sequence[Buffer], dynamic: list[bool], scratch: Buffer) -> None:
        names = self._engine.outputs
        for name, buffer, grows in zip(names, outputs, dynamic, strict=True):
            if grows and name not in self._allocators:
                self._allocators[name] = _allocator_type(self._loader.trt)(buffer)
                self._context.set_output_allocator(name, self._allocators[name])
            elif grows:
                self._allocators[name].buffer = buffer
        self._context.set_device_memory(scratch.address, scratch.size)
        if self._loader.errors.pending():  # a refusal is only reported, and keeps the old address
            raise self._loader.failure("use the memory that it was given")
        if self._engine.host_outputs:
            self._infer_shapes()

    def enqueue(self, stream: int) -> None:
        for copy in self._copies:
            self._loader.device.copy(*copy, stream)
        if not self._context.execute_async_v3(stream):
            for allocator in self._allocators.values():
                allocator.raise_failure()
            raise self._loader.failure("run an engine")

    def reported_shape(self, output: int) -> Shape:
        """Return the shape of a data-dependent output. Call it after `enqueue`."""
        allocator = self._allocators[self._engine.outputs[output]]
        allocator.raise_failure()
        shape: Shape | None = allocator.shape
        if shape is None:
            raise self._loader.failure("report the shape of an output")
        allocator.shape = None
        return shape

    def can_capture(self, stream: int) -> bool:
        return not self._allocators and (
            not self._loader.rtx or self._context.is_stream_capturable(stream)
        )

    def time_layers(self, report: Callable[[str, float], None]) -> None:
        """Make every later `enqueue` wait, and report each layer's name and milliseconds."""
        self._context.profiler = self._profiler = _profiler_type(self._loader.trt)(report)

    def describe_layers(self) -> str:
        """Return the layers as JSON, for the bound shapes. Only names, unless built `detailed`."""
        inspector = self._context.engine.create_engine_inspector()
        try:
            inspector.execution_context = self._context
            as_json = self._loader.trt.LayerInformationFormat.JSON
            return str(inspector.get_engine_information(as_json))
        finally:
            del inspector  # a traceback must not keep it beyond its engine

    def close(self) -> None:
        """Destroy the context, whose work must have finished. Closing twice is harmless."""
        if self._context is not None:
            self._context.error_recorder = None  # a compile that fails now must not need the GIL
            self._context = None
        self._engine.contexts.discard(self)

    def _infer_shapes(self) -> None:
        try:
            missing = self._context.infer_shapes()
        except RuntimeError:
            missing = None  # raised below, so that nothing keeps the bindings' exception
        if missing is None:
            raise ShapeRefused(self._loader.last_error())
        if missing:
            raise EngineFailure(f"TensorRT lacks the shapes of {missing}", remedy=REMEDY)

    def _set_addresses(self, names: Sequence[str], addresses: Sequence[int]) -> None:
        for name, address in zip(names, addresses, strict=True):
            if self._addresses.get(name) != address:
                if not self._context.set_tensor_address(name, address):
                    raise self._loader.failure(f"use the address of {name}")
                self._addresses[name] = address


@cache
def _profiler_type(trt: Any) -> Callable[[Callable[[str, float], None]], Any]:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def __init__(self, report: Callable[[str, float], None]) -> None:
            trt.IProfiler.__init__(self)
            self._report = report

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            self._report(layer_name, ms)

    return Profiler


@cache
def _allocator_type(trt: Any) -> Callable[[Buffer], Any]:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, buffer: Buffer) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffer = buffer
            self._failure: DeviceError | None = None
            self.shape: Shape | None = None

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            try:
                self.buffer.reserve(size, max(alignment, 256))
            except DeviceError as error:  # an exception cannot pass through TensorRT
                self._failure = error
                return 0
            return self.buffer.address

        def reallocate_output_async(
            self, name: str, memory: Any, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

        def raise_failure(self) -> None:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

    return Allocator
