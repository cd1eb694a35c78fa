"""`InferenceSession`: runs a bundle as ONNX Runtime runs a model."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Final, Self, TypeVar

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import Plan
from partitioner.bundle.reader import Bundle
from partitioner.engines.fit import model_warning
from partitioner.engines.runner import UnsupportedGpu
from partitioner.errors import (
    BUG_TYPES,
    DeviceError,
    FeedError,
    OptionError,
    internal,
    internal_errors,
)
from partitioner.kernels.device import Device, open_device, sticky_error
from partitioner.runtime.arguments import check_choice, check_whole_number
from partitioner.runtime.binding import IOBinding
from partitioner.runtime.bound import NO_DEVICE_ARRAYS, stream_handle
from partitioner.runtime.call import Call
from partitioner.runtime.call_factory import CallFactory
from partitioner.runtime.counts import WHOLE_MODEL, CallCounts, FallbackReason, Fallbacks, Status
from partitioner.runtime.cuda_provider import CudaProvider
from partitioner.runtime.draws import warming_up
from partitioner.runtime.failures import place_name
from partitioner.runtime.gpu_code import GpuCode
from partitioner.runtime.host_models import HostModels
from partitioner.runtime.pairing import resolve_pairs
from partitioner.runtime.record import Placement, Record, Span
from partitioner.runtime.run_context import GpuRunContext, HostRunContext, WarmUpCall
from partitioner.runtime.run_context_pool import RunContextPool
from partitioner.runtime.saved_inputs import preserving_inputs
from partitioner.runtime.state import State
from partitioner.schema.backends import ONNX_RUNTIME
from partitioner.system.locks import SafeLock
from partitioner.system.notes import Warner
from partitioner.system.paths import PathLike, libraries
from partitioner.tensors.metadata import ModelMetadata
from partitioner.tensors.signature import Port
from partitioner.tensors.synthesis import OPT, synthesise

_T = TypeVar("_T")


class InferenceSession:
    """A loaded bundle. It may be called from many threads, and never builds an engine.

    With `device="auto"`, whatever keeps the GPU from being used warns once, and the fallback models
    run on the CPU instead; an engine that fails costs only its own block. With `device="cuda"` both
    raise `DeviceError`. With either, a block whose inputs lie outside its ranges runs its fallback
    model, with one warning. With `fallback_provider="cuda"`, fallback models and CPU blocks run on
    ONNX Runtime's CUDA provider where they can.
    """

    _may_use_cpu = True  # for fallback models

    def __init__(
        self,
        bundle: PathLike,
        device: str = "auto",
        *,
        device_id: int = 0,
        backend: str = "cuda-bindings",
        fallback_provider: str = "cpu",
        max_concurrency: int = 4,
        cuda_graphs: bool | str = "warm_up",
        threads: int = 0,
        custom_op_libraries: Sequence[PathLike] = (),
        plugin_libraries: Sequence[PathLike] = (),
        cache_dir: PathLike | None = None,
        no_cache: bool = False,
    ) -> None:
        check_choice("device", device, ("auto", "cuda", "cpu"))
        check_choice("fallback_provider", fallback_provider, ("cpu", "cuda"))
        if (device, fallback_provider) == ("cpu", "cuda"):
            raise OptionError(
                'fallback_provider is "cuda", and device="cpu" forbids the GPU; leave one out'
            )
        check_whole_number("device_id", device_id, 0)
        check_whole_number("max_concurrency", max_concurrency, 1)
        check_whole_number("threads", threads, 0)
        if isinstance(cuda_graphs, str) and cuda_graphs != "warm_up":
            raise OptionError(f'cuda_graphs is {cuda_graphs!r}; give True, False or "warm_up"')
        opened = Bundle(bundle, check_engines=False, check_weights=False)
        plan = self._plan = opened.plan
        self._strict, self._latest = device == "cuda", threading.local()
        self._warner = self._new_warner()
        self._max_concurrency, self._counts, self._path = max_concurrency, CallCounts(), opened.path
        self._has_gpu_blocks, self._asked_for_cpu = plan.has_gpu_blocks, device == "cpu"
        models = HostModels(opened, libraries(custom_op_libraries), threads, self._may_use_cpu)
        self._stored = models.stored_values()
        shared = plan, models.of, self._warner  # by all run contexts
        self._host = RunContextPool(partial(HostRunContext, *shared), max_concurrency)
        self._gpu: RunContextPool | None = None
        self._code: GpuCode | None = None
        self._host_reason = (
            'device="cpu" was asked for' if device == "cpu" else "the plan has no engine"
        )
        self._fatal_error: tuple[type[DeviceError], str] | None = None  # the GPU is lost
        wants_provider = fallback_provider == "cuda"
        if device == "cuda" or (device == "auto" and (wants_provider or self._has_gpu_blocks)):
            try:
                cache = None if no_cache else Cache(cache_dir, self._warner.warn)
                plugins, gpu = libraries(plugin_libraries), open_device(device_id, backend)
                models.hold_weights(of_cpu_blocks=wants_provider)
                provider = self._open_provider(models, gpu) if wants_provider else None
                code = GpuCode(opened, gpu, plugins, cache, strict=self._strict, provider=provider)
                graphs = bool(cuda_graphs), bool(cuda_graphs) and cuda_graphs != "warm_up"
                make_run_context = partial(GpuRunContext, *shared, code, *graphs)
                if self._strict or provider or self._has_gpu_blocks:
                    self._gpu = _open_pool(RunContextPool(make_run_context, max_concurrency), code)
                    self._code = code
            except DeviceError as error:
                self._host_reason = str(error)
                place = place_name(on_provider=wants_provider and self._strict)
                self._warn_or_raise("gpu", error, f"every block runs on {place}")
        if self._gpu is None:
            self._host.open()
        self._factory = CallFactory(plan, self._stored, self._code, self._warner)
        # At exit too, since the interpreter would destroy TensorRT's objects in no fixed order.
        # It does not wait: a call on a daemon thread must not keep the process alive.
        self._close = weakref.finalize(self, _close, self._host, self._gpu, self._code, wait=False)
        self._closing = SafeLock()
        self._close.atexit = self._gpu is not None
        try:
            if self._code is not None:
                self._code.failures.warn_of_all(self._warner)
                self._warn_of_another_gpu_model(self._code)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def device(self) -> str:
        """`cuda` while any block can still run on a GPU, else `cpu`."""
        code = self._usable_code()
        return "cuda" if code is not None and (self._has_gpu_blocks or code.provider) else "cpu"

    def get_inputs(self) -> list[Port]:
        return list(self._plan.signature.inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._plan.signature.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        """Return the inputs that have a stored value, and so may be left out of a feed."""
        return list(self._plan.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._plan.metadata.copy()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        output_device: str = "cpu",
        state: State | None = None,
    ) -> list[Any]:
        """Run the model, and return the named outputs or all. No later call changes them.

        Inputs may be device arrays. With `output_device="cuda"`, numeric outputs are too.
        A `state` gives its inputs and takes its outputs. `run_options` has no effect.
        """
        factory, wanted = self._factory, None
        names = factory.all_names if state is None else factory.check_state(state)._result_names
        if output_names is not None and (requested := factory.output_names(output_names)):
            names, wanted = requested, set(requested)
        call = factory.from_feed(input_feed, output_device, wanted, state)
        try:  # as `internal_errors` does, which would cost every call a microsecond
            if state is None:
                results = self._dispatch(self._run_in_pool, call)
            else:
                results = state._step(call, self._run_recorded)
        except BUG_TYPES as error:
            raise internal(error) from error
        return [results[name] for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self._plan.signature, self._code)

    def run_with_iobinding(
        self,
        iobinding: IOBinding,
        run_options: object = None,
        *,
        stream: Any = None,
        state: State | None = None,
    ) -> None:
        """Compute the bound outputs from the bound inputs.

        With a CUDA `stream`, the work is queued there, and the call does not wait for it unless
        an output must be copied to the host. Without one, the outputs are finished on return.
        """
        handle = 0 if stream is None else stream_handle(stream)
        call = self._factory.from_binding(iobinding, handle, state)
        try:
            if state is None:
                results = self._dispatch(self._run_in_pool, call)
            else:
                results = state._step(call, self._run_recorded)
            record = self._latest.record
            iobinding._finish(call, results, record.fence)
            record.fence = None  # or its event would outlast `close`
        except BUG_TYPES as error:
            raise internal(error) from error

    def new_state(
        self, pairs: Mapping[str, str], initial: Mapping[str, Any] | None = None
    ) -> State:
        """Make a state. `pairs` maps outputs to their inputs, as in `{"present.*": "past.*"}`."""
        resolved = resolve_pairs(self._plan.signature, pairs)
        return State(self._plan, resolved, self._usable_code(), self._stored, initial)

    def placements(self) -> list[Placement]:
        """Return where each block really ran in this thread's latest call."""
        record: Record | None = getattr(self._latest, "record", None)
        return [] if record is None else list(record.placements(self._plan.blocks))

    def status(self) -> Status:
        """Return what is running, and how many calls of all threads have fallen back, and why."""
        reason, ranges = self._why_no_engine_runs(), dict(self._plan.input_ranges)
        running: Final = "onnxruntime" if reason else "engines"
        return Status(running, reason, bundle=self._path, ranges=ranges, **self._counts.fields())

    def profile(self, input_feed: Mapping[str, Any]) -> list[Span]:
        """Run once, waiting for and timing each block and copy. That is slower than `run`."""
        spans: list[Span] = []
        call = self._factory.from_feed(input_feed, "cpu", None, None)._replace(spans=spans)
        with internal_errors():
            self._dispatch(self._run_in_pool, call)
        return spans

    def warm_up(
        self,
        *feeds: Mapping[str, Any] | IOBinding,
        output_device: str = "cpu",
        concurrency: int | None = None,
        state: State | None = None,
    ) -> None:
        """Compile kernels, size buffers and capture graphs, for these feeds or the opt shapes.

        It prepares for `concurrency` calls at once, by default `max_concurrency`. Meanwhile, no
        other thread may wait for the whole GPU, as `torch.cuda.synchronize()` does.
        """
        count = self._max_concurrency if concurrency is None else concurrency
        check_whole_number("concurrency", count, 1)
        if not feeds and state is not None:
            raise FeedError("a warm-up with a state needs a feed that suits it; give one")
        signature, profiles = self._plan.signature, self._plan.profiles or [self._plan.input_ranges]
        feeds = feeds or tuple(synthesise(signature, ranges, [], OPT) for ranges in profiles)

        def warm_up_call(feed: Mapping[str, Any] | IOBinding) -> Call:
            restore_inputs()
            if isinstance(feed, IOBinding):
                return self._factory.from_binding(feed, 0, state)
            return self._factory.from_feed(feed, output_device, None, state)

        calls: list[WarmUpCall] = [partial(warm_up_call, feed) for feed in feeds]
        bindings = [feed for feed in feeds if isinstance(feed, IOBinding)]
        warm = partial(self._warm_up_pool, count=count)
        with internal_errors(), warming_up(), preserving_inputs(bindings) as restore_inputs:
            if state is None:
                warm(calls)
            else:
                self._factory.check_state(state)._warm_up(calls, warm)
        if self._code is not None and not self._fatal_error:
            self._code.save()

    def close(self) -> None:
        """Wait for the calls in flight, then free everything."""
        self._closing.run(self._close_once)

    def _close_once(self) -> None:
        if self._close.alive and _close(self._host, self._gpu, self._code, wait=True):
            self._close.detach()
            if self._code is not None:
                self._code.warn_of_background_errors(self._warner)

    def _new_warner(self) -> Warner:
        """Make the session's warner. A subclass may override this."""
        return Warner()

    def _open_provider(self, models: HostModels, gpu: Device) -> CudaProvider | None:
        try:
            return CudaProvider(self._plan, models, gpu)
        except DeviceError as error:
            self._warn_or_raise("provider", error, "the fallback blocks run on the CPU")
            return None

    def _why_no_engine_runs(self) -> str:
        """Return why no engine or kernel can run, or "" while any can."""
        if self._fatal_error is not None:
            return self._fatal_error[1]
        if self._code is None or not self._has_gpu_blocks:
            return self._host_reason
        reasons = self._code.failures.reasons.values()
        return f"every engine has failed: {min(reasons)}" if self._code.failures.all_failed else ""

    def _usable_code(self) -> GpuCode | None:
        """Return the loaded engines and kernels, or None if the GPU is out of use."""
        code = self._code
        return None if code is None or code.is_unused or self._fatal_error else code

    def _warn_of_another_gpu_model(self, code: GpuCode) -> None:
        toolchain, level = self._plan.toolchain, self._plan.settings.hardware_compatibility
        if code.engines and (message := model_warning(toolchain, level, code.device.info)):
            self._warner.warn(message)

    def _warn_or_raise(self, subject: str, error: DeviceError, consequence: str) -> None:
        if self._strict:
            raise type(error)(f'{error}; with device "auto", {consequence} instead') from error
        self._warner.warn(subject, f"{consequence}: {error}")

    def _warm_up_pool(self, calls: list[WarmUpCall], count: int) -> None:
        def warm(pool: RunContextPool, call: Call, host_reason: str) -> None:
            run_contexts = count if pool is self._gpu else 1
            new_record = partial(self._new_record, host_reason, is_warm_up=True)
            if error := pool.warm_up(run_contexts, calls, new_record):
                message = f"not all of {run_contexts} concurrent calls could be warmed up: {error}"
                self._warner.warn("cold run contexts", f"{message}; lower max_concurrency")

        self._dispatch(warm, max((call() for call in calls), key=lambda call: call.route))

    def _run_recorded(self, call: Call) -> tuple[dict[str, Any], Record]:
        return self._dispatch(self._run_in_pool, call), self._latest.record

    def _dispatch(self, work: Callable[[RunContextPool, Call, str], _T], call: Call) -> _T:
        """Call `work` with the GPU's pool, or failing that with the host's pool and the reason."""
        gpu, code = self._gpu, self._code
        needs_gpu = call.route.inputs or call.route.outputs
        if gpu is None or code is None:
            if needs_gpu:
                raise DeviceError(NO_DEVICE_ARRAYS)
            return work(self._host, call, self._host_reason)
        if code.failures.reasons and code.is_unused and not needs_gpu:
            code.failures.warn_of_all(self._warner)
            return work(self._host, call, "every engine has failed")
        if self._fatal_error is None:
            try:
                return work(gpu, call, "")
            except DeviceError as error:
                is_unsupported = isinstance(error, UnsupportedGpu)
                if fatal := error if is_unsupported else sticky_error(code.device):
                    self._fatal_error = (type(fatal), str(fatal))  # the error would hold this frame
                elif needs_gpu:
                    raise
                else:
                    self._warn_or_raise("call", error, "a call that the GPU fails runs on the CPU")
                    return work(self._host, call, str(error))
        error_type, reason = self._fatal_error
        if needs_gpu:
            raise error_type(reason)
        self._warn_or_raise("gpu", error_type(reason), "every block runs on the CPU")
        return work(self._host, call, reason)

    def _run_in_pool(self, pool: RunContextPool, call: Call, host_reason: str) -> dict[str, Any]:
        results = pool.run(call, record := self._new_record(host_reason))
        record.fallbacks = self._fallbacks(record)
        self._counts.add(record.fallbacks)
        return results

    def _fallbacks(self, record: Record) -> Fallbacks:
        """Return the blocks that did not run where they were meant to in a call, and why."""
        if not self._has_gpu_blocks:
            return [(WHOLE_MODEL, "no_engine")]
        if record.ran_original:
            return [(WHOLE_MODEL, "unsupported_call")]
        if not (record.host_reason or record.runtime_fallbacks or record.guard_failure):
            return ()
        moved = (place for place in record.placements(self._plan.blocks) if place.reason)
        fallbacks = [(place.block, self._fallback_reason(record, place)) for place in moved]
        if record.host_reason and not fallbacks:  # it took only branches that have no engine
            return [(WHOLE_MODEL, "no_engine")]
        return fallbacks

    def _fallback_reason(self, record: Record, place: Placement) -> FallbackReason:
        if self._code is None:
            return "requested" if self._asked_for_cpu else "no_gpu"
        if record.host_reason or place.block in self._code.failures.reasons:
            return "engine_failed"
        if place.reason == record.guard_failure:
            return "bad_data"
        return "provider_failed" if place.planned == ONNX_RUNTIME.device else "out_of_range"

    def _new_record(self, host_reason: str, *, is_warm_up: bool = False) -> Record:
        record = self._latest.record = Record(host_reason, {}, {}, is_warm_up=is_warm_up)
        if host_reason and self._code is not None:
            record.runtime_fallbacks.update(self._code.failures.reasons)
        return record


def _open_pool(pool: RunContextPool, code: GpuCode) -> RunContextPool:
    """Make the pool's first run context. If the GPU can run nothing, close both and raise."""
    try:
        pool.open()
        if code.is_unused:
            problems = list(code.provider.problems.values()) if code.provider else []
            reason = next(iter(code.failures.reasons.values()))
            raise DeviceError("; also, ".join([reason, *problems[:1]]))
    except BaseException:
        pool.close()
        code.close()
        raise
    return pool


def _close(
    host: RunContextPool, gpu: RunContextPool | None, code: GpuCode | None, *, wait: bool
) -> bool:
    """Close a session's pools and GPU code. Return False if a call is still in flight."""
    if code is not None and code.process != os.getpid():
        # They are from before a fork, and must not be destroyed, even as the interpreter ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((gpu, code)))
        return True
    gpu_is_idle = gpu is None or gpu.close(wait=wait)
    if gpu_is_idle and code is not None:
        code.close()
    return host.close(wait=wait) and gpu_is_idle
