"""ONNX Runtime's providers as contenders. None is reported unless it really took some nodes."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from partitioner.engines import ort_providers
from partitioner.engines.onnx_runtime import (
    CPU,
    CUDA,
    TENSORRT,
    OrtConfig,
    OrtError,
    OrtModel,
    available_providers,
)
from partitioner.engines.ort_providers import TENSORRT_RTX, BoundModel
from partitioner.measure.contenders import (
    Alternative,
    Buffers,
    Caller,
    Contest,
    DecodeLoop,
    Loaded,
    Unavailable,
)
from partitioner.measure.decoding import Script, Shapes
from partitioner.measure.precision import Converted
from partitioner.measure.provider_graphs import GraphedModel
from partitioner.measure.results import Contender
from partitioner.model.load import Source
from partitioner.model.reference import reference_model
from partitioner.tensors.signature import Feed
from partitioner.tensors.value_types import is_numeric

_GRAPHS = "enable_cuda_graph"  # an option of the TensorRT-RTX provider
_FIXED_GRAPHS = {CUDA: {"enable_cuda_graph": "1"}, TENSORRT: {"trt_cuda_graph_enable": "True"}}
_FLAVOURS = {TENSORRT: "classic", TENSORRT_RTX: "rtx"}
_TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
_TRIAL_CALLS, _TRIAL_SECONDS = 15, 0.2  # at most, to choose between two ways of calling


@contextlib.contextmanager
def on_cpu(source: Source, contest: Contest, contender: Contender) -> Iterator[Loaded]:
    """Load the model on ONNX Runtime's CPU provider, as a contender."""
    model = reference_model(source, OrtConfig(contest.custom_ops), OrtModel)
    contender.precision, contender.setup = "fp32", "the model as it is"
    run = partial(model.run, contest.feed)
    yield Loaded(lambda: Caller(run, run), partial(_host_stepping, model))


@contextlib.contextmanager
def on_gpu(
    provider: str,
    source: Source,
    convert: Callable[[], Converted],
    contest: Contest,
    contender: Contender,
) -> Iterator[Loaded]:
    """Load the model on a GPU provider, as a contender. `convert` gives the bundle's precision."""
    _make_available(provider, contest)
    started = time.perf_counter()
    precision = contest.plan.settings.precision
    has_option = provider == TENSORRT and precision in ("fp16", "bf16")
    converted = Converted(source, precision) if has_option else convert()
    if provider == TENSORRT and converted.precision == "int8":
        converted = Converted(converted.model, precision)  # its option adds the float16
    spent, contender.precision = time.perf_counter() - started, converted.precision
    try:
        model, options, accepted = _open(provider, converted.model, contest)
    except Unavailable as error:
        if converted.precision != "bf16" or has_option:
            raise
        converted = Converted(source, "fp32", f"in bf16, {error}")  # it has few such kernels
        spent, contender.precision = time.perf_counter() - started, converted.precision
        model, options, accepted = _open(provider, source, contest)
    setup = [converted.problem, _record_providers(provider, model, contender), accepted]
    if _keeps_tf32(provider, contest) and converted.precision == "fp32":
        contender.precision = "tf32"
        setup.append(f"it turns TF32 off only if {_TF32_VARIABLE}=0 is set for `build` and `bench`")

    def describe(message: str) -> None:
        contender.setup = "; ".join(filter(None, [*setup, message]))

    def with_graph() -> Alternative | None:
        stream = {"user_compute_stream": str(buffers.stream)}
        with_option = options | stream | _FIXED_GRAPHS[provider]
        graphed = partial(_session, provider, converted.model, contest, with_option, stream)
        return callers.with_graph(graphed)

    with contextlib.closing(Buffers(contest.gpu)) as buffers:
        callers = _Callers(model, contest, buffers, describe)
        alternative = with_graph if provider in _FIXED_GRAPHS else lambda: None
        yield Loaded(callers.caller, callers.stepping, spent, callers.tune, alternative)


@contextlib.contextmanager
def matching_tf32(provider: str | None, contest: Contest) -> Iterator[None]:
    """Turn TF32 off for a TensorRT provider that loads meanwhile, if the bundle has it off.

    They have no option for that. The variable cannot stay set, since TensorRT refuses to run an
    engine that was built under another value, as the bundle's were.
    """
    if not _wants_no_tf32(provider, contest) or _keeps_tf32(provider, contest):
        yield
        return
    os.environ[_TF32_VARIABLE] = "0"
    try:
        yield
    finally:
        del os.environ[_TF32_VARIABLE]


def _wants_no_tf32(provider: str | None, contest: Contest) -> bool:
    is_unset = _TF32_VARIABLE not in os.environ
    return provider in _FLAVOURS and not contest.plan.settings.tf32 and is_unset


def _keeps_tf32(provider: str | None, contest: Contest) -> bool:
    """Whether the provider shares the bundle's TensorRT, which has read the variable by now."""
    shares_library = _FLAVOURS.get(provider or "") == contest.plan.toolchain.flavour
    return _wants_no_tf32(provider, contest) and shares_library


def _remedy(provider: str) -> str:
    return f"run `{ort_providers.install(provider)}`"


def _make_available(provider: str, contest: Contest) -> None:
    """Load the provider's libraries, or raise `Unavailable`."""
    if provider == TENSORRT_RTX:
        try:
            gpus = ort_providers.register_rtx()
        except OrtError as error:
            raise Unavailable(f"{provider} does not load ({error}); {_remedy(provider)}") from None
        if not gpus:
            raise Unavailable(f"{provider} does not accept the {contest.gpu.info.name}")
    elif provider not in available_providers():
        raise Unavailable(f"this ONNX Runtime has no {provider}; {_remedy(provider)}")
    elif provider == TENSORRT:
        ort_providers.find_classic_libraries()


def _open(provider: str, source: Source, contest: Contest) -> tuple[OrtModel, dict[str, str], str]:
    """Return a session with the most options that the provider accepts, those, and their label.

    A model that the provider splits may rule some options out.
    """
    ranges = {} if provider == CUDA else _range_options(provider, contest)
    is_steady = contest.script is None or contest.script.is_steady
    graphs = {_GRAPHS: "1"} if provider == TENSORRT_RTX and is_steady else {}
    attempts = {"the bundle's ranges; CUDA graphs": ranges | graphs} if ranges and graphs else {}
    attempts |= {"CUDA graphs": graphs, "the bundle's ranges": ranges}
    for label, options in attempts.items():
        if options:
            with contextlib.suppress(OrtError, Unavailable):
                return _session(provider, source, contest, options), options, label
    try:
        return _session(provider, source, contest, {}), {}, ""
    except OrtError as error:
        lacks_libraries = "install" in str(error).lower() or "load library" in str(error)
        remedy = f"; {_remedy(provider)}" if lacks_libraries else ""
        message = str(error).rstrip(".")
        raise Unavailable(f"{provider} does not load the model: {message}{remedy}") from None


def _session(
    provider: str,
    source: Source,
    contest: Contest,
    extra: dict[str, str],
    for_cuda: dict[str, str] | None = None,
) -> OrtModel:
    settings, index = contest.plan.settings, contest.gpu.info.index
    cuda = {"device_id": index, "use_tf32": int(settings.tf32), **(for_cuda or {})}
    first: dict[str, Any] = (cuda if provider == CUDA else {"device_id": index}) | extra
    if provider == TENSORRT:
        for part in ("fp16", "bf16", "int8"):
            first[f"trt_{part}_enable"] = part in settings.precision.split("+")
    elif provider == TENSORRT_RTX:
        first.setdefault(_GRAPHS, "0")
        if ort_providers.register_rtx() == 1 and index == 0:
            del first["device_id"]  # a plugin need not number its GPUs as CUDA does
    chain = {provider: first}
    if CUDA in available_providers():
        chain.setdefault(CUDA, cuda)
    config = OrtConfig(
        contest.custom_ops,
        (*chain.items(), CPU),
        records_providers=True,
        as_written=settings.precision == "bf16",
    )
    model = reference_model(source, config, OrtModel)
    if model.provider != provider:
        raise Unavailable(
            f"{provider} did not load, and ONNX Runtime fell back to {model.provider}; "
            f"{_remedy(provider)}"
        )
    return model


def _range_options(provider: str, contest: Contest) -> dict[str, str]:
    """Return provider options for one profile that spans the bundle's, opt at the timed shapes."""
    timed = contest.script.shapes[-1] if contest.script else {}
    points: list[list[str]] = [[], [], []]
    for port in contest.plan.signature.inputs:
        bounds = contest.plan.input_ranges.get(port.name)
        if bounds is None or (port.ranked and all(isinstance(size, int) for size in port.shape)):
            continue
        opt = timed.get(port.name, np.shape(contest.feed[port.name]))
        if not opt or len(opt) != len(bounds.min) or set(port.name) & set(":,"):
            return {}  # the options cannot express it
        sizes = np.minimum(bounds.min, opt), opt, np.maximum(bounds.max, opt)
        for point, shape in zip(points, sizes, strict=True):
            point.append(f"{port.name}:{'x'.join(map(str, shape))}")
    prefix = "trt" if provider == TENSORRT else "nv"
    named = zip(("min", "opt", "max"), points, strict=True)
    return {f"{prefix}_profile_{name}_shapes": ",".join(point) for name, point in named if point}


def _record_providers(provider: str, model: OrtModel, contender: Contender) -> str:
    """Record and describe which providers took the nodes. Raise if `provider` took none."""
    contender.nodes = nodes = ort_providers.nodes_by_provider(model)
    counts = ", ".join(f"{n} node{'s' * (n != 1)} on {name}" for name, n in nodes.items())
    if not nodes.get(provider):
        raise Unavailable(f"{provider} took none of the nodes: ONNX Runtime put {counts or 'none'}")
    if nodes.get(CPU) and CUDA not in ort_providers.loaded_providers(model):
        contender.status = "fell back"
        contender.reason = f"what it leaves runs on the CPU, for want of {CUDA}; {_remedy(CUDA)}"
    return counts


class _Callers:
    """Makes the callers of a session on the GPU. `describe` is told how each one calls."""

    def __init__(
        self, model: OrtModel, contest: Contest, buffers: Buffers, describe: Callable[[str], None]
    ) -> None:
        self._model, self._contest, self._buffers = model, contest, buffers
        self._describe, self._ports = describe, contest.plan.signature.outputs
        edges = [*contest.plan.signature.inputs, *self._ports]
        self._unbindable = [port for port in edges if not is_numeric(port.type)]
        self._inputs = buffers.upload(contest.feed) if contest.on_device else {}
        self._binds = True
        self._shapes: Shapes = {}  # of the outputs that are bound to memory

    def caller(self) -> Caller:
        if self._contest.on_device:
            self._describe("I/O binding")
            return self._on_device()
        call: Callable[[], list[Any]] = partial(self._model.run, self._contest.feed)
        if self._unbindable:
            self._describe("no I/O binding, which takes only numeric tensors")
        elif self._binds:
            self._describe("I/O binding through pinned memory")
            call = self._through_pinned_memory()
        else:
            self._describe("run, which beat I/O binding")
        return Caller(call, call)

    def tune(self) -> bool:
        """Learn which outputs can be bound to memory. From host arrays, binding may not pay."""
        if self._unbindable:
            return False
        plain = partial(self._model.run, self._contest.feed)
        self._shapes = self._contest.output_shapes(plain())
        if not self._contest.on_device:
            self._binds = typical_seconds(self._through_pinned_memory()) <= typical_seconds(plain)
        return True

    def stepping(self, script: Script) -> DecodeLoop:
        if self._unbindable:
            why = "I/O binding takes only numeric tensors"
            self._describe(f"the state passes through the host, since {why}")
            return _host_stepping(self._model, script)
        self._describe("I/O binding, with the state on the GPU")
        bound, names = self._bound(), [port.name for port in self._ports]
        for name in names:
            bound.bind_output(name, "cuda" if name in script.pairs else "cpu")
        pairs = {n: script.pairs[name] for n, name in enumerate(names) if name in script.pairs}
        others = [n for n in range(len(names)) if n not in pairs]

        def bind(feed: Feed) -> None:
            for name, value in feed.items():
                bound.bind_input(name, value)

        def step(feed: Feed) -> list[Any]:
            bind(feed)
            bound.run()
            bound.feed_back(pairs)
            return bound.host_outputs(others)

        return DecodeLoop(partial(bind, script.start), step)

    def with_graph(self, open_session: Callable[[], OrtModel]) -> Alternative | None:
        """Return calls that replay the provider's CUDA graph, if one graph can serve them all."""
        script = self._contest.script
        if self._unbindable or (script and any(s != script.shapes[0] for s in script.shapes)):
            return None
        feed = self._contest.feed if script is None else script.first_step
        outputs = self._model.run(feed)
        graphed = GraphedModel(open_session(), self._contest, self._buffers, feed, outputs)
        if script is not None:
            how = "I/O binding, with the state on the GPU; a CUDA graph"
            return Alternative(graphed.stepping(script), partial(self._describe, how))
        how = "I/O binding; a CUDA graph, for one thread"
        return Alternative(graphed.caller(), partial(self._describe, how))

    def _bound(self) -> BoundModel:
        return BoundModel(self._model, self._contest.gpu.info.index)

    def _on_device(self) -> Caller:
        if self._unbindable:
            odd = self._unbindable[0]
            raise Unavailable(f"its I/O binding cannot take {odd.name!r}, which is a {odd.type}")
        bound, shapes = self._bound(), self._shapes
        for name, value in self._inputs.items():
            bound.bind_input(name, value)
        for port in self._ports:
            shape = shapes.get(port.name)
            target = "cuda" if shape is None else self._buffers.empty(shape, port.dtype)
            bound.bind_output(port.name, target)

        def outputs() -> list[Any]:
            bound.run()
            return bound.outputs()

        return Caller(bound.run, outputs)

    def _through_pinned_memory(self) -> Callable[[], list[Any]]:
        bound, feed, shapes = self._bound(), self._contest.feed, self._shapes
        staged = {name: self._buffers.pinned(a.shape, a.dtype) for name, a in feed.items()}
        fixed = {
            n: self._buffers.pinned(shapes[port.name], port.dtype)
            for n, port in enumerate(self._ports)
            if port.name in shapes
        }
        for n, port in enumerate(self._ports):
            bound.bind_output(port.name, fixed.get(n, "cpu"))
        free = [n for n in range(len(self._ports)) if n not in fixed]

        def call() -> list[Any]:
            for name, array in staged.items():
                np.copyto(array, feed[name])
                bound.bind_input(name, array)
            bound.run()
            made = iter(bound.host_outputs(free) if free else ())
            return [fixed[n].copy() if n in fixed else next(made) for n in range(len(self._ports))]

        return call


def typical_seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while len(times) < _TRIAL_CALLS and math.fsum(times) < _TRIAL_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _host_stepping(model: OrtModel, script: Script) -> DecodeLoop:
    """Return a decoding loop whose state passes through the host."""
    state: Feed = {}

    def step(feed: Feed) -> list[Any]:
        outputs = dict(zip(model.outputs, model.run(feed | state), strict=True))
        state.update((name, outputs.pop(output)) for output, name in script.pairs.items())
        return list(outputs.values())

    return DecodeLoop(partial(state.update, script.start), step)
