"""Loads and runs engines. Every call belongs inside `with device:`.

The bindings destroy an object with its last reference, and do not keep alive all that it needs. So
each is held by one attribute, never by a local that a traceback could keep, and `close` lets go in
order: contexts, configurations, cache, engine, runtime.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from partitioner.engines import flavour
from partitioner.engines.flavour import Toolchain
from partitioner.engines.request import input_name, output_name
from partitioner.errors import DeviceError
from partitioner.kernels.device import Device, death_of, may_pass
from partitioner.kernels.memory import Buffer
from partitioner.locks import Guard

Shape = tuple[int, ...]

REBUILD = "run `partitioner rebuild` on the bundle"
_AVOID = "build again on this GPU, or keep the block's nodes off TensorRT with --exclude-node"
_CUDA_NEEDED = 13_000
_REFUSAL = re.compile(
    r"cannot run on this gpu|but got compute|target gpu sm|unsupported (compute capability|sm\b)"
    r"|driver version is insufficient",
    re.IGNORECASE,
)


class EngineFailure(DeviceError):
    """One engine cannot load, get a context or run. The GPU and other engines are not at fault."""


class UnsupportedGpu(DeviceError):
    """This TensorRT runs no engine on this GPU, or with its driver."""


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
        self.errors = flavour.Errors()
        flavour.load_plugins(self.trt, plugins)
        with device:
            self._runtime = flavour.new_runtime(self.trt, self.errors)

    def load(self, data: bytes, runtime_cache: bytes = b"") -> Engine:
        self.errors.take()
        if self.rtx:
            self._check_validity(data[: self._runtime.engine_header_size])
        return Engine(self, lambda: self._runtime.deserialize_cuda_engine(data), runtime_cache)

    def close(self) -> None:
        """Close its engines first."""
        self._runtime = None

    def last_error(self) -> str:
        return next(iter(self.errors.take()), "it gave no reason")

    def failure(self, doing: str, remedy: str = _AVOID) -> DeviceError:
        """The error for a call that has just failed. Its type says what is at fault."""
        errors = self.errors.take() or self.errors.take_background()
        words = f"TensorRT cannot {doing}: {errors[0] if errors else 'it gave no reason'}"
        if dead := death_of(self.device):
            return dead
        if any(map(may_pass, errors)):
            return DeviceError(f"{words}; try again when the GPU has more free memory or less work")
        if any(map(_REFUSAL.search, errors)):
            return UnsupportedGpu(f"{words}; {self._other_toolchain()}")
        return EngineFailure(f"{words}; {remedy}")

    def _check_validity(self, header: bytes) -> None:
        validity, bits = self._runtime.get_engine_validity(header)
        if validity != self.trt.EngineValidity.INVALID:
            return
        if dead := death_of(self.device):
            raise dead
        known = self.trt.EngineInvalidityDiagnostics.__members__
        causes = [name for name, bit in known.items() if int(bits) & int(bit)]
        said = ", ".join(causes) or self._logged_about(header)
        if causes == ["MALFORMED_ENGINE"]:
            raise EngineFailure(f"TensorRT-RTX cannot load an engine ({said}); {REBUILD}")
        words = f"TensorRT-RTX cannot run the engines on the {self.device.info.name} ({said})"
        if causes == ["INSUFFICIENT_GPU_MEMORY"] or may_pass(said):
            raise DeviceError(f"{words}; free some of its memory, or use a larger GPU")
        if "VERSION_MISMATCH" in causes:
            raise DeviceError(f"{words}; {REBUILD}")
        raise UnsupportedGpu(f"{words}; {self._other_toolchain(causes)}")

    def _logged_about(self, header: bytes) -> str:
        """The check of validity tells only a logger, so repeat it on a runtime that has ours."""
        logger = flavour.logger(self.trt)
        logger.take()
        self.trt.Runtime(logger).get_engine_validity(header)
        return next(iter(logger.take()), "it gave no reason")

    def _other_toolchain(self, causes: Sequence[str] = ()) -> str:
        info = self.device.info
        if info.driver < _CUDA_NEEDED or "OLD_CUDA_DRIVER" in causes:
            return (
                f"the driver supports only CUDA {info.cuda}, so install a newer one (580 or later)"
            )
        if "CUDA_ERROR" in causes or "OLD_CUDA_RUNTIME" in causes:
            return "run `partitioner doctor` to examine the installation"
        if not self.rtx:
            return "install a TensorRT that supports this GPU"
        if info.capability < 80:  # only an engine built for such a GPU runs on it
            return REBUILD
        return f"install classic TensorRT with `pip install tensorrt`, and {REBUILD}"


class Engine:
    """May be shared by threads; each needs contexts of its own."""

    def __init__(
        self, loader: Loader, deserialize: Callable[[], Any], runtime_cache: bytes
    ) -> None:
        self.loader, self._guard = loader, Guard()
        self.contexts: set[Context] = set()  # the open ones
        self._configs: dict[bool, Any] = {}  # by whether their contexts are eager
        self._cache: Any = None
        self._engine = deserialize()
        if self._engine is None:
            raise loader.failure("load an engine", REBUILD)
        try:
            self._describe()
            if loader.rtx:
                self._configure(runtime_cache)
        except BaseException:
            self.close()
            raise

    def context(self, *, eager: bool = False) -> Context:
        """With TensorRT-RTX, this compiles the kernels that the runtime cache lacks.

        For a new shape it then runs general kernels, and swaps in better ones that it compiles
        in the background. An `eager` context waits for those instead, as a CUDA graph needs.
        """
        managed = self.loader.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.loader.errors.take()

        def create() -> Any:
            return self._engine.create_execution_context(self._configs.get(eager, managed))

        return self._guard.run(lambda: Context(self, create))

    def runtime_cache(self) -> bytes:
        blob = self._guard.run(lambda: None if self._cache is None else self._cache.serialize())
        return b"" if blob is None else bytes(blob)

    def close(self) -> None:
        """Its contexts must be idle."""
        for context in list(self.contexts):
            context.close()
        self._configs.clear()
        self._cache = None
        self._engine = None

    def _describe(self) -> None:
        trt = self.loader.trt
        names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        count = sum(self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names)
        self.inputs = [input_name(index) for index in range(count)]
        self.outputs = [output_name(index) for index in range(len(names) - count)]
        if sorted(names) != sorted([*self.inputs, *self.outputs]):
            raise EngineFailure(f"an engine has unexpected inputs and outputs: {names}; {REBUILD}")
        host = trt.TensorLocation.HOST
        self.on_host = {name for name in names if self._engine.get_tensor_location(name) == host}
        self.host_outputs = [name for name in self.outputs if name in self.on_host]

    def _configure(self, runtime_cache: bytes) -> None:
        trt, configs = self.loader.trt, self._configs
        for eager in (False, True):
            configs[eager] = self._engine.create_runtime_config()
        if None not in configs.values():
            self._cache = configs[False].create_runtime_cache()
        if self._cache is None:
            raise self.loader.failure("configure an engine")
        if runtime_cache:
            self._cache.deserialize(runtime_cache)  # one made elsewhere is ignored
        managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        for eager in configs:
            configs[eager].set_execution_context_allocation_strategy(managed)
            configs[eager].set_runtime_cache(self._cache)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        configs[True].dynamic_shapes_kernel_specialization_strategy = strategies.EAGER


class Context:
    """Remembers what it has told TensorRT, and tells it only what has changed."""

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
        found, scratch_bytes = self._set_inputs(shapes, [buffer.address for buffer in inputs])
        for buffer, shape, item_size in zip(outputs, found, item_sizes, strict=True):
            buffer.reserve(buffer.size if shape is None else math.prod(shape) * item_size)
        scratch.reserve(scratch_bytes)
        self._set_outputs(outputs, [shape is None for shape in found], scratch)
        return found

    def _set_inputs(
        self, shapes: Sequence[Shape], addresses: Sequence[int]
    ) -> tuple[list[Shape | None], int]:
        engine = self._engine
        self._loader.errors.take()  # those of earlier work
        for name, shape in zip(engine.inputs, shapes, strict=True):
            if self._shapes.get(name) != shape:
                self._shapes.pop(name, None)
                if not self._context.set_input_shape(name, shape):
                    raise ShapeRefused(self._loader.last_error())
                self._shapes[name] = shape
        for name in engine.on_host:  # binding again is what tells TensorRT of new values
            self._addresses.pop(name, None)
        self._set_addresses(engine.inputs, addresses)
        # Inferring shapes writes these outputs, and their buffers may be too small by now, or gone.
        self._set_addresses(engine.host_outputs, [0] * len(engine.host_outputs))
        self._infer_shapes()
        found = [tuple(self._context.get_tensor_shape(name)) for name in engine.outputs]
        scratch = self._context.update_device_memory_size_for_shapes()
        return [None if -1 in shape else shape for shape in found], scratch

    def _set_outputs(self, outputs: Sequence[Buffer], by_data: list[bool], scratch: Buffer) -> None:
        names = self._engine.outputs
        self._set_addresses(names, [buffer.address for buffer in outputs])
        for name, buffer, grows in zip(names, outputs, by_data, strict=True):
            if grows and name not in self._allocators:
                self._allocators[name] = _allocator_type(self._loader.trt)(buffer)
                self._context.set_output_allocator(name, self._allocators[name])
        self._context.set_device_memory(scratch.address, scratch.size)
        if self._loader.errors.pending():  # a refusal is only reported, and keeps the old address
            raise self._loader.failure("use the memory that it was given")
        if self._engine.host_outputs:
            self._infer_shapes()

    def enqueue(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            for allocator in self._allocators.values():
                allocator.raise_failure()
            raise self._loader.failure("run an engine")

    def reported_shape(self, output: int) -> Shape:
        """Of an output that is sized by data, once `enqueue` has returned."""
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

    def close(self) -> None:
        """Its work must have finished. Closing twice is harmless."""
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
            raise EngineFailure(f"TensorRT lacks the shapes of {missing}; {_AVOID}")

    def _set_addresses(self, names: Sequence[str], addresses: Sequence[int]) -> None:
        for name, address in zip(names, addresses, strict=True):
            if self._addresses.get(name) != address:
                if not self._context.set_tensor_address(name, address):
                    raise self._loader.failure(f"use the address of {name}")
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
