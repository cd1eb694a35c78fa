"""TensorRT's runtime on the simulated GPU. The parser and the builder are never simulated.

A real engine file is recognised by its checksum, and its blueprint stands in for its kernels. No
object keeps another alive, so whatever is destroyed too early is noted as a fault.
"""

import _thread
import ctypes
import hashlib
import json
import math
import tempfile
import threading
from collections import deque
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import tensorrt_rtx as real

from partitioner.bundle.reader import Bundle
from partitioner.engines import packages

from .context import CONTEXT_BYTES, IExecutionContext, Rtx
from .engine import Blueprint
from .gpu import Fault, Refusal

CLASSIC_VERSION = "10.16.0"
ENGINE_BYTES = 1 << 12
STREAMABLE_BYTES, STREAMING_SCRATCH = 1 << 20, 1 << 10

_SEVERITY, _CAUSES = real.ILogger.Severity, real.EngineInvalidityDiagnostics
_RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)  # in the order of their bits in a header
RTX_ONLY = """ComputeCapability CudaGraphStrategy DynamicShapesKernelSpecializationStrategy
    EngineInvalidityDiagnostics EngineValidity IRuntimeCache""".split()


class Life:
    """Outlives its object, to tell whether that was destroyed in time, and not before."""

    def __init__(self, library, kind, needs, size):
        self.kind, self.size, self.alive, self.users = kind, size, True, []
        self.queued, self.revision, self.ran = 0, 0, None  # of a context
        self.enqueued = self.started = 0
        self._library, self._needs = library, []
        self.handle = library.gpu.hold(self) if size else None
        for other in needs:
            self.need(other)

    def need(self, other):
        self._needs.append(other)
        other.users.append(self)

    def end(self):
        gpu, self.alive = self._library.gpu, False
        self._library.destroyed.append(self.kind)
        gpu.faults += [f"the {self.kind} was destroyed before its {u.kind}" for u in self.users]
        for other in self._needs:
            other.users.remove(self)
        if self.handle is not None:
            try:
                gpu.get(self.handle)
            except Fault:
                gpu.faults.append(f"the {self.kind} was destroyed outside its CUDA context")
            gpu.forget(self.handle)


class Library:
    context_class = IExecutionContext  # for a benchmark to replace what an engine does

    def __init__(self, gpu):
        self.gpu, self.blueprints, self.diagnostics, self.runtime_caches = gpu, {}, 0, []
        self._scratch = []  # folders that blueprints read
        self.destroyed = []  # the kinds of object, in order
        self.profiles = deque(maxlen=16)  # of the last runs: more would look like a leak
        self.spare_bytes = 0  # what it asks of an output allocator beyond the output's size
        self.cuda = packages.installed_cuda()  # that it was built for
        self.streamed = {}  # per blueprint's id: the bytes of weights that its engine can stream
        self.budgets = []  # that engines were given for those
        self._troubles, self._inferred = {}, {}

    def learn(self, bundle):
        """Returns the blueprint of each engine block, by its id."""
        plan = json.loads((Path(bundle) / "plan.json").read_text("utf-8"))
        found, pending, tf32 = {}, plan["blocks"], plan["settings"]["tf32"]
        folder = Path(bundle, "models")
        if plan.get("borrowed"):  # a real engine holds its weights; this one parses them
            self._scratch.append(scratch := tempfile.TemporaryDirectory())
            Bundle(bundle, check_weights=False).copy_weights(Path(scratch.name))
            folder = Path(scratch.name, "models")
        for block in pending:
            pending += [inner for branch in block["branches"] for inner in branch["blocks"]]
            if block["engine"]:
                fallback_model = onnx.load(
                    Path(bundle, block.get("guarded_model") or block["model"]),
                    load_external_data=False,
                )
                values = {name: block["value_ranges"][name] for name in block["shape_inputs"]}
                profiles = [(p["ranges"], p["value_ranges"]) for p in block.get("profiles", ())]
                rounds = tf32 and not block.get("full_precision")
                blueprint = Blueprint(
                    fallback_model, folder, block["ranges"], values, rounds, profiles
                )
                found[block["id"]] = self.add(Path(bundle, block["engine"]).read_bytes(), blueprint)
                if plan["settings"].get("weight_streaming"):
                    self.streamed[id(found[block["id"]])] = STREAMABLE_BYTES
        return found

    def knows(self, engine):
        return hashlib.sha256(engine).digest() in self.blueprints

    def add(self, engine, blueprint):
        return self.blueprints.setdefault(hashlib.sha256(engine).digest(), blueprint)

    def fail(self, blueprint, call, message="Error Code 1: Myelin (no kernel for this layer)"):
        """Make a call of this engine fail with `message`.

        `call` is deserialize, create_context, set_shape, set_address, set_memory, infer_shapes,
        enqueue, compile (in the background), specialise (an eager context's run), set_profile or
        set_budget; or, with None as the blueprint, create_runtime. An empty `message` ends the failure.
        """
        self._troubles[id(blueprint), call] = message

    def module(self, classic=False, builds=False):
        """Return TensorRT-RTX with a simulated runtime. Its parser and builder serve classic."""
        module = ModuleType("tensorrt" if classic else "tensorrt_rtx")
        hidden = RTX_ONLY * classic + ["Builder", "OnnxParser"] * (not builds)
        for name in dir(real):
            if not name.startswith("_") and name not in hidden:
                setattr(module, name, getattr(real, name))
        module.__version__ = CLASSIC_VERSION if classic else real.__version__
        module.Runtime = partial(Runtime if classic else RtxRuntime, self)
        return module

    def born(self, kind, needs=(), size=0):
        return Life(self, kind, needs, size)

    def trouble(self, blueprint, call):
        return self._troubles.get((id(blueprint), call))

    def succeeds(self, caller, call, blueprint, size=0, unsafe_in_capture=True):
        """TensorRT raises nothing: it reports an error, and returns None or False."""
        message = self.trouble(blueprint, call)
        try:
            self.gpu.call(call, unsafe_in_capture)
            if size:
                self.gpu.make_room(size)
        except Refusal as refusal:
            cause = refusal.args[0].name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
            message = f"Error Code 1: Cuda Runtime ({cause})"
        if message:
            _report(caller, message)
        return not message

    def refuses(self, caller, call, blueprint):
        """For a call that works on the host alone."""
        if message := self.trouble(blueprint, call):
            _report(caller, message)
        return bool(message)

    def finish_compile(self, context, blueprint):
        """On a thread that Python did not start, as TensorRT-RTX's are."""
        done, pending = threading.Event(), [context]  # the thread must not outlive the context

        def compile_kernels():
            try:
                pending[0]._logger.log(_SEVERITY.VERBOSE, "Compiled kernels for a new shape")
                if message := self.trouble(blueprint, "compile"):
                    _report(pending[0], message)
            finally:
                pending.clear()
                done.set()

        del context
        self.gpu.counts["compile"] += 1
        _thread.start_new_thread(compile_kernels, ())
        done.wait()

    def infer(self, blueprint, shapes, values):
        """Per output that data does not size: its shape, and its value if it lies on the host."""
        key = id(blueprint), tuple(shapes.values()), tuple(v.tobytes() for v in values.values())
        names = [name for name in blueprint.outputs if name not in blueprint.by_data]
        if key not in self._inferred:
            found = _on_constant_inputs(blueprint, shapes, values) if names else {}
            self._inferred[key] = {
                name: (found[name].shape, found[name] if name in blueprint.host else None)
                for name in names
            }
        return self._inferred[key]


def _on_constant_inputs(blueprint, shapes, values):
    for fill in (0, 1):
        arrays = {n: np.full(shape, fill, blueprint.types[n]) for n, shape in shapes.items()}
        try:
            return blueprint.run(arrays | values)
        except Exception as error:
            message = str(error)
    raise RuntimeError(f"shape inference failed: {message}")


def _report(caller, message):
    if caller.error_recorder is None:
        caller._logger.log(_SEVERITY.ERROR, message)
    else:
        caller.error_recorder.report_error(real.ErrorCodeTRT.UNSPECIFIED_ERROR, message)


class _Mortal:
    def __del__(self):
        self._life.end()


class Runtime(_Mortal):
    error_recorder = None

    def __init__(self, library, logger):
        self._library, self._logger, self._life = library, logger, library.born("runtime")
        if library.refuses(self, "create_runtime", None):
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def deserialize_cuda_engine(self, data):
        library = self._library
        blueprint = library.blueprints.get(hashlib.sha256(data).digest())
        if not library.succeeds(self, "deserialize", blueprint, ENGINE_BYTES):
            return None
        if blueprint is None:
            _report(self, "Error Code 1: Serialization (the simulation has not learnt this engine)")
            return None
        return (RtxEngine if isinstance(self, RtxRuntime) else ICudaEngine)(self, blueprint)


class RtxRuntime(Runtime):
    engine_header_size = 64

    def get_engine_validity(self, header):
        """It reads a real header: a tag, then at byte 24 the version, and at 32 the targets."""
        gpu, bits = self._library.gpu, self._library.diagnostics
        if len(header) != self.engine_header_size or header[:4] != b"vtrt":
            bits |= int(_CAUSES.MALFORMED_ENGINE)
        elif ".".join(map(str, header[24:28])) != real.__version__:
            bits |= int(_CAUSES.VERSION_MISMATCH)
        elif gpu.driver < 1000 * self._library.cuda:
            # The real check then sets no bit, and bypasses the recorder.
            message = "cudaError 35: CUDA driver version is insufficient for CUDA runtime version"
            self._logger.log(_SEVERITY.INTERNAL_ERROR, message)
            return real.EngineValidity.INVALID, 0
        elif gpu.capability not in _targets(header):
            bits |= int(_CAUSES.UNSUPPORTED_CC)
        return real.EngineValidity.INVALID if bits else real.EngineValidity.VALID, bits


def _targets(header):
    return [capability for bit, capability in enumerate(_RTX_CAPABILITIES) if header[32] >> bit & 1]


class IRuntimeCache(_Mortal):
    def __init__(self, library, engine):
        self._library, self._life = library, library.born("cache", [engine])

    def deserialize(self, blob):
        self._library.runtime_caches.append(blob)
        return True

    def serialize(self):
        return memoryview(b"compiled kernels")


class IRuntimeConfig(_Mortal):
    cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
    dynamic_shapes_kernel_specialization_strategy = (
        real.DynamicShapesKernelSpecializationStrategy.LAZY
    )

    def __init__(self, library, engine):
        self._library, self._engine, self._strategy = library, engine, None
        self._life = library.born("configuration", [engine])

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._library, self._engine)

    def set_runtime_cache(self, cache):
        self._life.need(cache._life)
        return True


class ICudaEngine(_Mortal):
    error_recorder = None

    def __init__(self, runtime, blueprint):
        self._library, self._blueprint = runtime._library, blueprint
        self._logger, self.error_recorder = runtime._logger, runtime.error_recorder
        self._life = self._library.born("engine", [runtime._life], ENGINE_BYTES)
        self._names = [*blueprint.outputs[::-1], *blueprint.inputs]  # in no helpful order
        self._budget = self.streamable_weights_size  # streaming is off until a budget is set

    @property
    def streamable_weights_size(self):
        return self._library.streamed.get(id(self._blueprint), 0)

    def get_weight_streaming_automatic_budget(self):
        """As the real one, it thinks only of this engine, and the bindings cut it to 32 bits."""
        budget = min(self.streamable_weights_size, self._library.gpu.memory_info()[0])
        return ctypes.c_int32(budget).value

    @property
    def weight_streaming_budget_v2(self):
        return self._budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget):
        if not self.streamable_weights_size:
            raise Fault("an engine that cannot stream its weights was given a budget")
        if budget < 0:
            raise Fault("the budget is negative")
        if any(user.kind == "context" for user in self._life.users):
            raise Fault("the budget was changed while the engine had a context")
        if self._library.succeeds(self, "set_budget", self._blueprint, budget):
            self._budget = budget
            self._life.size = ENGINE_BYTES + budget
            self._library.budgets.append(budget)

    @property
    def weight_streaming_scratch_memory_size(self):
        return STREAMING_SCRATCH * (self._budget < self.streamable_weights_size)

    @property
    def num_io_tensors(self):
        return len(self._names)

    @property
    def device_memory_size_v2(self):
        scratch = 64 + sum(math.prod(high) for _, _, high in self._blueprint.shapes.values())
        return scratch + self.weight_streaming_scratch_memory_size

    def get_aliased_input_tensor(self, name):
        return self._blueprint.aliases.get(name)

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

    def create_execution_context(self, strategy):
        return IExecutionContext(self) if self._may_create(strategy) else None

    def _may_create(self, strategy):
        if strategy != real.ExecutionContextAllocationStrategy.USER_MANAGED:
            raise Fault("a context would allocate scratch memory of its own")
        self._library.gpu.get(self._life.handle)
        unplaced = ENGINE_BYTES + self._budget - self._life.size  # with no budget, all its weights
        size = CONTEXT_BYTES + unplaced
        return self._library.succeeds(self, "create_context", self._blueprint, size)


class RtxEngine(ICudaEngine):
    def create_runtime_config(self):
        return IRuntimeConfig(self._library, self._life)

    def create_execution_context(self, config):
        return Rtx(self, config) if self._may_create(config._strategy) else None


# By the name of the real class. Each has all that its classic counterpart has.
CLASSES = {
    "Runtime": RtxRuntime,
    "ICudaEngine": RtxEngine,
    "IExecutionContext": Rtx,
    "IRuntimeConfig": IRuntimeConfig,
    "IRuntimeCache": IRuntimeCache,
}
