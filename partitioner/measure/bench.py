"""Times a bundle beside its baselines, in short turns, so that drift hits all alike."""

from __future__ import annotations

import contextlib
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import psutil

import partitioner
from partitioner.accuracy.compare import Tolerance, compare
from partitioner.accuracy.policy import BFLOAT16, FLOAT16
from partitioner.bundle.reader import Bundle
from partitioner.engines import onnx_runtime
from partitioner.engines.ort_providers import TENSORRT_RTX
from partitioner.engines.profiling import cpu_name
from partitioner.errors import DeviceError, FeedError, OptionError, PartitionerError
from partitioner.kernels.device import Device, open_device
from partitioner.measure import ort_baselines
from partitioner.measure.contenders import (
    BundleContender,
    Caller,
    Contest,
    DecodeLoop,
    Loaded,
    Unavailable,
)
from partitioner.measure.decoding import Script, first_feed, write_script
from partitioner.measure.layers import time_layers
from partitioner.measure.precision import in_precision
from partitioner.measure.results import Contender, Decoding, Latency, Part, Results, plan_sha256
from partitioner.measure.tensorrt_baseline import plain_engine
from partitioner.model.load import Source, load
from partitioner.runtime.pairing import resolve_pairs
from partitioner.runtime.session import InferenceSession
from partitioner.system.notes import log
from partitioner.system.paths import PathLike, libraries
from partitioner.tensors.feeds import FeedSource, read_feed
from partitioner.tensors.signature import Feed

BUNDLE, REFERENCE = "bundle", "onnxruntime-cpu"

_PROVIDERS = {
    "onnxruntime-cuda": onnx_runtime.CUDA,
    "onnxruntime-tensorrt": onnx_runtime.TENSORRT,
    "onnxruntime-tensorrt-rtx": TENSORRT_RTX,
}
_TURNS = 10
_WARM_UP_RUNS = 5
_PROFILED_RUNS = 7

Opener = Callable[[Contender], contextlib.AbstractContextManager[Loaded]]


@dataclass
class _Entrant:
    """A contender that has loaded, and has answered once."""

    contender: Contender
    idle: list[Caller] = field(default_factory=list)  # one for each thread
    sequences: list[list[float]] = field(default_factory=list)  # with state: each call's seconds

    alone: Caller | None = None  # a faster one, for the thread that has loaded it

    @property
    def fastest(self) -> Caller:
        return self.alone or self.idle[0]

    def caller_of(self, calls: Caller | DecodeLoop, script: Script | None) -> Caller:
        """Return the caller as it is, or one whose call is a whole sequence."""
        if isinstance(calls, Caller):
            return calls
        assert script is not None
        decode = partial(self.decode, calls, script)
        return Caller(decode, decode)

    def release(self) -> None:
        self.idle.clear()
        self.alone = None

    def call_from_any_thread(self) -> None:
        caller = self.idle.pop()
        try:
            caller.call()
        finally:
            self.idle.append(caller)

    def decode(self, stepping: DecodeLoop, script: Script) -> list[Any]:
        """Run and time one sequence, and return its last outputs. The prompt includes the reset."""
        marks = [time.perf_counter()]
        stepping.reset()
        for step, feed in enumerate((script.prompt, *script.steps)):
            try:
                outputs = stepping.step(feed)
            except FeedError as error:
                if step < 2:
                    raise
                problem = f"step {step} fails: {error.problem}"
                raise OptionError(problem, remedy=f"give --steps {step - 1}") from error
            marks.append(time.perf_counter())
        self.sequences.append(np.diff(marks).tolist())
        return outputs


def benchmark(
    bundle: PathLike,
    feed: FeedSource,
    model: Source | None = None,
    seconds: float = 2,
    concurrency: Sequence[int] = (1, 2, 4),
    *,
    on_device: bool = False,
    state: Mapping[str, str] | None = None,
    steps: int = 32,
    layers: bool = False,
    **options: Any,
) -> Results:
    """Time a bundle and, given its model, the baselines.

    `state` is as for `new_state`, and `options` are those of `InferenceSession`.
    """
    if on_device and state:
        raise OptionError(
            "--on-device does not apply with --state, which keeps the state on the GPU and "
            "brings each step's other outputs to the host; give one of the two"
        )
    opened, threads = Bundle(bundle), 1 if state else max(concurrency)
    if model is not None:
        load(model)  # a bad file is an error, not an unavailable contender
    contest = _make_contest(opened, feed, on_device, state, steps, options)
    ours = BundleContender(bundle, contest, {**options, "max_concurrency": threads})
    script = contest.script
    openers: dict[str, Opener] = {BUNDLE: lambda _: ours.load(), **_baselines(model or "", contest)}
    results = Results(environment(contest.device, str(contest.plan.toolchain)), [], [])
    results.mode = "state" if state else "device" if on_device else "host"
    results.plan_sha256 = plan_sha256(contest.plan)
    profiled = contest.feed if script is None else script.first_step
    with contextlib.ExitStack() as stack:
        entrants: dict[str, _Entrant] = {}
        for name, opener in openers.items():
            try:
                if name != BUNDLE and model is None:
                    raise Unavailable("it needs --model")
                if name not in (BUNDLE, REFERENCE) and contest.device is None:
                    raise Unavailable(contest.no_gpu)
                with ort_baselines.matching_tf32(_PROVIDERS.get(name), contest):
                    entrants[name] = _load_contender(name, stack, opener, contest, threads)
                results.contenders.append(entrants[name].contender)
            except PartitionerError as error:
                if name == BUNDLE:
                    raise
                results.contenders.append(Contender(name, "unavailable", str(error)))
        ours.warm_up()
        ours.record_placements(entrants[BUNDLE].contender)
        if REFERENCE in entrants:  # only now, so that it is the timed path that is compared
            reference = entrants[REFERENCE].idle[0].outputs()
            for entrant in entrants.values():
                _record_error(entrant.contender, entrant.fastest.outputs(), reference)
        _time_latency(entrants, seconds)
        if script is None:
            results.notes += _time_throughput(entrants, concurrency, seconds)
        else:
            results.decoding = Decoding(script.prompt_tokens, steps, script.masks, script.positions)
        results.parts = _time_parts(ours.session, profiled)
        placements = ours.session.placements()
    if layers:
        results.layers, notes = time_layers(opened, profiled, placements, options)
        results.notes += notes
    return results


def interleaved(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Time the calls in turns, for about `seconds` each. Return the seconds of every call."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        deadline = time.perf_counter() + seconds
        for _ in range(_WARM_UP_RUNS):
            if time.perf_counter() < deadline:
                call()
    for turn in range(_TURNS):
        for name in reversed(calls) if turn % 2 else calls:
            call, durations = calls[name], times[name]
            deadline = (end := time.perf_counter()) + seconds / _TURNS
            while end < deadline:
                start = time.perf_counter()
                call()
                durations.append((end := time.perf_counter()) - start)
    return times


def environment(device: Device | None, tensorrt: str) -> dict[str, str | None]:
    """Describe the GPU, the CPU and the software versions."""
    gpu = None
    if device is not None:
        info = device.info
        gpu = f"{info.name} (sm_{info.capability}, driver for CUDA {info.cuda})"
    return {
        "gpu": gpu,
        "cpu": cpu_name(),
        "versions": (
            f"partitioner {partitioner.__version__}, {tensorrt}, "
            f"ONNX Runtime {onnx_runtime.VERSION}, Python {platform.python_version()}"
        ),
    }


def _make_contest(
    bundle: Bundle,
    source: FeedSource,
    on_device: bool,
    state: Mapping[str, str] | None,
    steps: int,
    options: dict[str, Any],
) -> Contest:
    plan, script = bundle.plan, None
    custom_ops = libraries(options.get("custom_op_libraries", ()))
    plugins = libraries(options.get("plugin_libraries", ()))
    if state:
        pairs = resolve_pairs(plan.signature, state)
        feed = first_feed(source, plan, pairs)
        with InferenceSession(bundle.path, "cpu", custom_op_libraries=custom_ops) as session:
            script = write_script(session, feed, pairs, steps)
    else:
        feed = read_feed(source, plan.signature)
    contest = Contest(plan, feed, None, on_device, custom_ops, plugins, script)
    try:
        return replace(contest, device=open_device(options.get("device_id", 0)))
    except DeviceError as error:
        if on_device:
            raise DeviceError(f"--on-device needs a GPU: {error}") from error
        return replace(contest, no_gpu=str(error))


def _baselines(model: Source, contest: Contest) -> dict[str, Opener]:
    convert = cache(partial(in_precision, model, contest.plan, contest.custom_ops))

    def on_gpu(name: str) -> dict[str, Opener]:
        return {name: partial(ort_baselines.on_gpu, _PROVIDERS[name], model, convert, contest)}

    return {
        REFERENCE: partial(ort_baselines.on_cpu, model, contest),
        **on_gpu("onnxruntime-cuda"),
        **on_gpu("onnxruntime-tensorrt"),
        "tensorrt": partial(plain_engine, convert, contest),
        **on_gpu("onnxruntime-tensorrt-rtx"),
    }


def _load_contender(
    name: str, stack: contextlib.ExitStack, opener: Opener, contest: Contest, threads: int
) -> _Entrant:
    """Load a contender and time its first call. `stack` closes it, unless it fails here."""
    log.info("Loading %s", name)
    contender, device = Contender(name, "ok"), contest.device
    entrant = _Entrant(contender)

    def memory_used() -> tuple[int, int]:
        with device or contextlib.nullcontext():
            return psutil.Process().memory_info().rss, -device.free_memory() if device else 0

    with contextlib.ExitStack() as cleanup:
        before, start = memory_used(), time.perf_counter()
        loaded = cleanup.enter_context(opener(contender))
        cleanup.callback(entrant.release)
        ready = time.perf_counter()
        if contest.script is None:
            entrant.idle.append(loaded.caller())
        else:
            entrant.idle.append(entrant.caller_of(loaded.stepping(contest.script), contest.script))
        entrant.idle[0].outputs()
        contender.first_call_ms = 1e3 * (time.perf_counter() - ready)
        contender.load_s = ready - start - loaded.build_seconds
        host, gpu = (max(now - then, 0) for now, then in zip(memory_used(), before, strict=True))
        contender.host_memory_bytes, contender.gpu_memory_bytes = host, gpu if device else None
        if contest.script is None:
            if loaded.tune():
                entrant.idle.clear()
            entrant.idle += [loaded.caller() for _ in range(threads - len(entrant.idle))]
        _try_alternative(entrant, loaded, contest.script)
        stack.push(cleanup.pop_all())
    return entrant


def _try_alternative(entrant: _Entrant, loaded: Loaded, script: Script | None) -> None:
    """Adopt the contender's other way of calling, if that works, agrees and is no slower."""
    try:
        if (alternative := loaded.alternative()) is None:
            return
        usual, other = entrant.idle[0], entrant.caller_of(alternative.calls, script)
        for _ in range(_WARM_UP_RUNS):  # a graph is captured in one of the first
            other.call()
        # Another session may choose other kernels, so this only shows that the graph computes.
        tolerance = BFLOAT16 if entrant.contender.precision == "bf16" else FLOAT16
        if not compare(other.outputs(), usual.outputs(), tolerance).passed:
            why_not = "its results differ"
        elif ort_baselines.typical_seconds(other.call) > ort_baselines.typical_seconds(usual.call):
            why_not = "it is slower"
        else:
            entrant.alone = other
            alternative.adopt()
            return
    except PartitionerError as error:
        why_not = str(error)
    entrant.contender.setup += f"; no CUDA graph ({why_not})"


def _time_latency(entrants: dict[str, _Entrant], seconds: float) -> None:
    """Fill in each contender's latency and, with state, its prompt time and tokens per second."""
    log.info("Timing %s", ", ".join(entrants))
    calls = {name: entrant.fastest.call for name, entrant in entrants.items()}
    for name, times in interleaved(calls, seconds).items():
        contender = entrants[name].contender
        if sequences := entrants[name].sequences[-len(times) :]:  # earlier ones warmed it up
            contender.prompt_ms = 1e3 * float(np.median([seq[0] for seq in sequences]))
            rates = [(len(seq) - 1) / sum(seq[1:]) for seq in sequences]
            contender.tokens_per_s = float(np.median(rates))
        samples = [step for seq in sequences for step in seq[1:]] or times
        median, p90, p99 = (1e3 * float(np.percentile(samples, rank)) for rank in (50, 90, 99))
        contender.latency_ms = Latency(median, p90, p99, len(samples))


def _time_throughput(
    entrants: dict[str, _Entrant], concurrency: Sequence[int], seconds: float
) -> list[str]:
    """Fill in each contender's calls per second. Return a note for each missing figure."""
    notes = []
    for threads in concurrency:
        log.info("Timing %d at once", threads)
        for name, entrant in entrants.items():
            try:
                call = entrant.fastest.call if threads == 1 else entrant.call_from_any_thread
                rate = _throughput(call, threads, seconds / len(concurrency))
                entrant.contender.calls_per_s[threads] = rate
            except PartitionerError as error:
                if name == BUNDLE:
                    raise
                notes.append(f"{name} fails with --concurrency {threads}: {error}")
    return notes


def _record_error(contender: Contender, outputs: list[Any], reference: list[Any]) -> None:
    """Record how far a contender's outputs are from the reference's."""
    diffs = [compare([a], [b], Tolerance(0, 0)) for a, b in zip(outputs, reference, strict=False)]
    if len(outputs) != len(reference):
        contender.mismatch = "has other outputs"
    elif problems := [diff.problem for diff in diffs if diff.problem]:
        contender.mismatch = f"an output {problems[0]}"
    else:
        contender.max_abs_error = max(diff.absolute for diff in diffs)
        contender.max_rel_error = max(diff.relative for diff in diffs)


def _throughput(call: Callable[[], object], threads: int, seconds: float) -> float:
    """Return the calls per second that so many threads make together."""

    def work(deadline: float) -> int:
        count = 0
        while not count or time.perf_counter() < deadline:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        each: Callable[..., Iterator[int]] = map if threads == 1 else pool.map
        list(each(work, [time.perf_counter() + seconds / 4] * threads))  # to warm each context up
        start = time.perf_counter()
        return sum(each(work, [start + seconds] * threads)) / (time.perf_counter() - start)


def _time_parts(session: InferenceSession, feed: Feed) -> list[Part]:
    """Return the median time of each step. A block's kind is where it really ran."""
    times = defaultdict(list)
    for _ in range(_PROFILED_RUNS):
        spans = session.profile(feed)
        ran_on = {(p.planned, p.block): p.device for p in session.placements()}
        for kind, name, start, end in spans:
            times[ran_on.get((kind, name), kind), name].append(end - start)
    return [Part(kind, name, 1e3 * float(np.median(runs))) for (kind, name), runs in times.items()]
