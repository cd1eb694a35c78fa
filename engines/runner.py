"""Loads and runs engines. Every call belongs inside `with device:`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from partitioner.engines import flavour
from partitioner.engines.flavour import Toolchain
from partitioner.engines.request import input_name, output_name
from partitioner.errors import DeviceError
from partitioner.kernels.device import Device
from partitioner.kernels.memory import Buffer

Shape = tuple[int, ...]

REBUILD = "run `partitioner rebuild` on the bundle"


class ShapeRefused(Exception):
    """The shapes lie within the ranges, but the engine cannot run them together."""


class Loader:
    """Raises if engines of this toolchain cannot run here."""

    def __init__(self, toolchain: Toolchain, device: Device, plugins: Sequence[str] = ()) -> None:
        self.device, self.rtx = device, toolchain.flavour == "rtx"
        self.trt = flavour.load(toolchain.flavour)
        here = f"sm_{device.info.capability}"
        if toolchain.version != self.trt.__version__:
            raise DeviceError(
                f"the engines were built by {toolchain}, and {self.trt.__version__} is installed; "
                f"{REBUILD}"
            )
        if toolchain.platform != flavour.this_platform():
            raise DeviceError(
                f"the engines were built for {toolchain.platform}, and this is "
                f"{flavour.this_platform()}; {REBUILD}"
            )
        if toolchain.target not in (flavour.PORTABLE, here):
            raise DeviceError(
                f"the engines were built for {toolchain.target}, and the {device.info.name} is "
                f"{here}; {REBUILD}"
            )
        self._logger = flavour.logger(self.trt)
        flavour.load_plugins(self.trt, plugins)
        with device:
            self._runtime = self.trt.Runtime(self._logger)

    def load(self, data: bytes, runtime_cache: bytes = b"") -> Engine:
        self.errors()
        if self.rtx:
            self._check_validity(data)
        engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise DeviceError(f"TensorRT cannot load an engine: {self.last_error()}; {REBUILD}")
        return Engine(self, engine, runtime_cache)

    def errors(self) -> list[str]:
        """Those logged on this thread since the last call."""
        return list(self._logger.take())

    def last_error(self) -> str:
        return next(iter(self.errors()), "it gave no reason")

    def _check_validity(self, data: bytes) -> None:
        validity, bits = self._runtime.get_engine_validity(data[: self._runtime.engine_header_size])
        if validity == self.trt.EngineValidity.INVALID:
            known = self.trt.EngineInvalidityDiagnostics.__members__
            causes = [name for name, bit in known.items() if int(bits) & int(bit)]
            remedy = REBUILD
            if "UNSUPPORTED_CC" in causes and self.device.info.capability >= 80:
                remedy = f"install classic TensorRT with `pip install tensorrt`, and {REBUILD}"
            words = ", ".join(causes) or self.last_error()
            raise DeviceError(
                f"TensorRT-RTX cannot run the engines on the {self.device.info.name} ({words}); "
                f"{remedy}"
            )


class Engine:
    """May be shared by threads; each needs contexts of its own."""

    def __init__(self, loader: Loader, engine: Any, runtime_cache: bytes) -> None:
        self.loader, self._engine, self._lock = loader, engine, threading.Lock()
        trt = loader.trt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        count = sum(engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names)
        self.inputs = [input_name(index) for index in range(count)]
        self.outputs = [output_name(index) for index in range(len(names) - count)]
        if sorted(names) != sorted([*self.inputs, *self.outputs]):
            raise DeviceError(f"an engine has unexpected inputs and outputs: {names}; {REBUILD}")
        self.on_host = {
            name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }
        # The cache and the configurations must outlive every context.
        self._cache: Any = None
        self._configs: dict[bool, Any] = {}
        if loader.rtx:
            self._configs = {eager: engine.create_runtime_config() for eager in (False, True)}
            self._cache = self._configs[False].create_runtime_cache()
            if runtime_cache:
                self._cache.deserialize(runtime_cache)  # one made elsewhere is ignored
            for config in self._configs.values():
                config.set_execution_context_allocation_strategy(
                    trt.ExecutionContextAllocationStrategy.USER_MANAGED
                )
                config.set_runtime_cache(self._cache)
            self._configs[
                True
            ].dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )

    def context(self, *, eager: bool = False) -> Context:
        """With TensorRT-RTX, this compiles the kernels that the runtime cache lacks.

        For a new shape it then runs general kernels, and swaps in better ones that it compiles
        in the background. An `eager` context waits for those instead, as a CUDA graph needs.
        """
        how = self._configs.get(
            eager, self.loader.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        with self._lock:
            context = self._engine.create_execution_context(how)
        if context is None:
            raise DeviceError(
                f"TensorRT cannot create an execution context: {self.loader.last_error()}"
            )
        return Context(self, context)

    def runtime_cache(self) -> bytes:
        with self._lock:
            blob = None if self._cache is None else self._cache.serialize()
        return b"" if blob is None else bytes(blob)


class Context:
    """Remembers what it has told TensorRT, and tells it only what has changed."""

    def __init__(self, engine: Engine, context: Any) -> None:
        self._context, self._engine, self._loader = context, engine, engine.loader
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}

    def configure(
        self, shapes: Sequence[Shape], addresses: Sequence[int]
    ) -> tuple[list[Shape | None], int]:
        """Set the inputs. Returns the output shapes (None where data decides) and scratch size.

        The values of inputs on the host must be in place, since shapes are computed from them.
        """
        context, engine = self._context, self._engine
        self._loader.errors()  # those of earlier work
        for name, shape in zip(engine.inputs, shapes, strict=True):
            if self._shapes.get(name) != shape:
                self._shapes.pop(name, None)
                if not context.set_input_shape(name, shape):
                    raise ShapeRefused(self._loader.last_error())
                self._shapes[name] = shape
        for name in engine.on_host:  # binding again is what tells TensorRT of new values
            self._addresses.pop(name, None)
        self._bind(engine.inputs, addresses)
        try:
            if missing := context.infer_shapes():
                raise DeviceError(f"TensorRT lacks the shapes of {missing}")
        except RuntimeError:
            raise ShapeRefused(self._loader.last_error()) from None
        found = [tuple(context.get_tensor_shape(name)) for name in engine.outputs]
        return [
            None if -1 in shape else shape for shape in found
        ], context.update_device_memory_size_for_shapes()

    def place(self, outputs: Sequence[Buffer], by_data: Sequence[bool], scratch: Buffer) -> None:
        """TensorRT will grow the buffers of the outputs that are `by_data` as it runs."""
        names = self._engine.outputs
        self._bind(names, [buffer.address for buffer in outputs])
        for name, buffer, grows in zip(names, outputs, by_data, strict=True):
            if grows and name not in self._allocators:
                self._allocators[name] = _allocator_type(self._loader.trt)(buffer)
                self._context.set_output_allocator(name, self._allocators[name])
        self._context.set_device_memory(scratch.address, scratch.size)
        if errors := self._loader.errors():  # a refusal is only logged, and keeps the old address
            raise DeviceError(f"TensorRT refused its memory: {errors[0]}")

    def enqueue(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            for allocator in self._allocators.values():
                allocator.raise_failure()
            raise DeviceError(f"TensorRT failed to run an engine: {self._loader.last_error()}")

    def reported_shape(self, output: int) -> Shape:
        """Of an output that is sized by data, once `enqueue` has returned."""
        allocator = self._allocators[self._engine.outputs[output]]
        allocator.raise_failure()
        shape: Shape | None = allocator.shape
        if shape is None:
            raise DeviceError("TensorRT did not report the shape of an output")
        allocator.shape = None
        return shape

    def can_capture(self, stream: int) -> bool:
        return not self._allocators and (
            not self._loader.rtx or self._context.is_stream_capturable(stream)
        )

    def _bind(self, names: Sequence[str], addresses: Sequence[int]) -> None:
        for name, address in zip(names, addresses, strict=True):
            if self._addresses.get(name) != address:
                if not self._context.set_tensor_address(name, address):
                    raise DeviceError(
                        f"TensorRT refused the address of {name}: {self._loader.last_error()}"
                    )
                self._addresses[name] = address


@cache
def _allocator_type(trt: Any) -> Callable[[Buffer], Any]:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, buffer: Buffer) -> None:
            trt.IOutputAllocator.__init__(self)
            self._buffer = buffer
            self._failure: DeviceError | None = None
            self.shape: Shape | None = None

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            try:
                self._buffer.reserve(size, max(alignment, 256))
            except DeviceError as error:  # an exception cannot pass through TensorRT
                self._failure = error
                return 0
            return self._buffer.address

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
