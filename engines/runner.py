"""Loads and runs engines. Every call belongs inside `with device:`.

The bindings destroy an object with its last reference, and do not keep alive all that it needs. So
each is held by one attribute, never by a local that a traceback could keep, and `close` lets go in
order: contexts, configurations, cache, engine, runtime.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from partitioner.engines import fit, flavour, streaming
from partitioner.engines.choice import UnsupportedGpu as UnsupportedGpu
from partitioner.engines.context import REMEDY, Context, Shape
from partitioner.engines.context import EngineFailure as EngineFailure
from partitioner.engines.context import ShapeRefused as ShapeRefused
from partitioner.engines.fit import REBUILD
from partitioner.engines.flavour import Toolchain
from partitioner.engines.request import input_name, output_name
from partitioner.errors import DeviceError
from partitioner.kernels.device import (
    Device,
    TransientFailure,
    device_error,
    is_transient,
    sticky_error,
)
from partitioner.system.locks import SafeLock

_REFUSAL = re.compile(
    r"cannot run on this gpu|but got compute|target gpu sm|unsupported (compute capability|sm\b)"
    r"|driver version is insufficient",
    re.IGNORECASE,
)


_MOST_SHAPES = 4096  # for each of which TensorRT-RTX compiles kernels, and never drops them


class Mode(Enum):
    """How a context of TensorRT-RTX meets a new shape. Classic TensorRT has only one way."""

    LAZY = auto()  # it runs general kernels, and swaps in better ones from the background
    OWN_GRAPHS = auto()  # the same, and then it captures and replays a CUDA graph of its own
    GENERAL = auto()  # it keeps to the general kernels
    EAGER = auto()  # it waits for the better kernels, as a CUDA graph of ours needs


class Loader:
    """Loads engines of one toolchain. Creating it raises if they cannot run here."""

    def __init__(self, toolchain: Toolchain, device: Device, plugins: Sequence[str] = ()) -> None:
        self.device, self.rtx = device, toolchain.flavour == "rtx"
        self._flavour = toolchain.flavour
        fit.check_machine(toolchain, device.info)
        self.trt = flavour.load(toolchain.flavour)
        if toolchain.version != self.trt.__version__:
            raise DeviceError(
                f"the engines were built by {toolchain}, and {self.trt.__version__} is installed; "
                f"{REBUILD}"
            )
        self.errors = flavour.Errors()
        self.unbudgeted: list[Engine] = []  # they stream weights, and have had no context yet
        self._lock = SafeLock()
        flavour.load_plugins(self.trt, plugins)
        with device:
            self._runtime = flavour.new_runtime(self.trt, self.errors)

    def load(self, data: bytes | memoryview, runtime_cache: bytes = b"") -> Engine:
        self.errors.take()
        if self.rtx:
            self._check_validity(bytes(data[: self._runtime.engine_header_size]))
        return Engine(self, lambda: self._runtime.deserialize_cuda_engine(data), runtime_cache)

    def set_budgets(self) -> None:
        """Share the free memory among the engines that stream weights, before any has a context."""

        def share() -> None:
            if engines := list(self.unbudgeted):
                weights = [engine.streamable_bytes for engine in engines]
                scratch = max(engine.max_scratch_bytes for engine in engines)
                budgets = streaming.budgets(weights, scratch, self.device.free_memory())
                for engine, budget in zip(engines, budgets, strict=True):
                    engine.set_weight_budget(budget)

        self._lock.run(share)

    def close(self) -> None:
        """Drop the runtime. Close its engines first."""
        self._runtime = None

    def last_error(self) -> str:
        return next(iter(self.errors.take()), "it gave no reason")

    def failure(self, doing: str, remedy: str = REMEDY) -> DeviceError:
        """Return the error for a call that has just failed. Its type says what is at fault."""
        errors = self.errors.take() or self.errors.take_background()
        message = f"TensorRT cannot {doing}: {errors[0] if errors else 'it gave no reason'}"
        if dead := sticky_error(self.device):
            return dead
        if any(map(is_transient, errors)):
            retry = "try again when the GPU has more free memory or less work"
            return TransientFailure(message, remedy=retry)
        if any(map(_REFUSAL.search, errors)):
            return self._unsupported(message)
        return EngineFailure(message, remedy=remedy)

    def _check_validity(self, header: bytes) -> None:
        validity, bits = self._runtime.get_engine_validity(header)
        if validity != self.trt.EngineValidity.INVALID:
            return
        if dead := sticky_error(self.device):
            raise dead
        known = self.trt.EngineInvalidityDiagnostics.__members__
        causes = [name for name, bit in known.items() if int(bits) & int(bit)]
        reason = ", ".join(causes) or self._logged_invalidity(header)
        if causes == ["MALFORMED_ENGINE"]:
            raise EngineFailure(f"TensorRT-RTX cannot load an engine ({reason}); {REBUILD}")
        message = f"TensorRT-RTX cannot run the engines on the {self.device.info.name} ({reason})"
        if causes == ["INSUFFICIENT_GPU_MEMORY"]:
            advice = "free some of its memory, or rebuild with --weight-streaming"
            raise DeviceError(f"{message}; {advice}")
        if is_transient(reason):
            raise TransientFailure(message, remedy="free some of its memory, or use a larger GPU")
        if "VERSION_MISMATCH" in causes:
            raise DeviceError(f"{message}; {REBUILD}")
        raise self._unsupported(message, causes)

    def _logged_invalidity(self, header: bytes) -> str:
        """Return why an engine is invalid. Only a logger is told, so check again with ours."""
        logger = flavour.logger(self.trt)
        logger.take()
        self.trt.Runtime(logger).get_engine_validity(header)
        return next(iter(logger.take()), "it gave no reason")

    def _unsupported(self, message: str, causes: Sequence[str] = ()) -> UnsupportedGpu:
        remedy = fit.remedy_for_refusal(self._flavour, self.device.info, message, causes)
        return UnsupportedGpu(message, remedy=remedy)


class Engine:
    """A loaded engine. May be shared by threads; each needs contexts of its own."""

    def __init__(
        self, loader: Loader, deserialize: Callable[[], Any], runtime_cache: bytes
    ) -> None:
        self.loader, self._lock = loader, SafeLock()
        self.contexts: set[Context] = set()  # the open ones
        self._configs: dict[Mode, Any] = {}
        self._cache: Any = None
        self._specialised: set[tuple[Shape, ...]] = set()
        self._engine = deserialize()
        if self._engine is None:
            raise loader.failure("load an engine", REBUILD)
        try:
            self._read_properties()
            if loader.rtx:
                self._configure(runtime_cache)
        except BaseException:
            self.close()
            raise
        if self.streamable_bytes:
            loader.unbudgeted.append(self)

    def context(self, mode: Mode = Mode.LAZY) -> Context:
        """Create an execution context. TensorRT-RTX compiles the kernels that its cache lacks."""
        managed = self.loader.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.loader.errors.take()
        self.loader.set_budgets()

        def create() -> Any:
            return self._engine.create_execution_context(self._configs.get(mode, managed))

        return self._lock.run(lambda: Context(self, create))

    def set_weight_budget(self, budget: int) -> None:
        """Keep `budget` bytes of weights on the GPU, and stream the rest in each call."""
        with contextlib.suppress(RuntimeError):  # the cause has been reported
            self._engine.weight_streaming_budget_v2 = budget
        if self.loader.errors.pending():
            message = f"TensorRT cannot place an engine's weights: {self.loader.last_error()}"
            remedy = "free some of the GPU's memory, or rebuild with --no-weight-streaming"
            raise sticky_error(self.loader.device) or device_error(message, remedy=remedy)
        self.loader.unbudgeted.remove(self)
        self.streaming_scratch = self._engine.weight_streaming_scratch_memory_size
        self.max_scratch_bytes: int = self._engine.device_memory_size_v2

    def runtime_cache(self) -> bytes:
        """Return the compiled kernels."""
        blob = self._lock.run(lambda: None if self._cache is None else self._cache.serialize())
        return b"" if blob is None else bytes(blob)

    def may_specialise(self, shapes: Sequence[Shape]) -> bool:
        """Whether a context may compile kernels for these shapes. Only so many get their own."""
        if self._cache is not None and len(self._specialised) < _MOST_SHAPES:
            self._specialised.add(tuple(shapes))
        return self._cache is None or tuple(shapes) in self._specialised

    def close(self) -> None:
        """Release the engine and its contexts, which must be idle."""
        for context in list(self.contexts):
            context.close()
        if self in self.loader.unbudgeted:
            self.loader.unbudgeted.remove(self)
        self._configs.clear()
        self._cache = None
        self._engine = None

    def _read_properties(self) -> None:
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
        # An output that is a cache, updated in place, must lie where its input does.
        aliased = map(self._engine.get_aliased_input_tensor, self.outputs)
        self.aliases = {n: self.inputs.index(name) for n, name in enumerate(aliased) if name}
        self.max_scratch_bytes = self._engine.device_memory_size_v2
        self.streamable_bytes: int = self._engine.streamable_weights_size
        self.streaming_scratch = 0  # what the weights in transit add to a call's scratch memory
        self.loader.errors.take()  # an engine that cannot stream may object to the question

    def _configure(self, runtime_cache: bytes) -> None:
        trt, configs = self.loader.trt, self._configs
        for mode in Mode:
            configs[mode] = self._engine.create_runtime_config()
        if None not in configs.values():
            self._cache = configs[Mode.LAZY].create_runtime_cache()
        if self._cache is None:
            raise self.loader.failure("configure an engine")
        if runtime_cache:
            self._cache.deserialize(runtime_cache)  # one made elsewhere is ignored
        managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        for mode in Mode:
            configs[mode].set_execution_context_allocation_strategy(managed)
            configs[mode].set_runtime_cache(self._cache)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        configs[Mode.EAGER].dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        configs[Mode.GENERAL].dynamic_shapes_kernel_specialization_strategy = strategies.NONE
        configs[Mode.OWN_GRAPHS].cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
