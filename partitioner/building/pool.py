"""Answers requests from the cache where it can, and from a TensorRT worker where it must."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import msgspec

from partitioner.bundle.cache import Cache
from partitioner.bundle.reader import ENGINES, MODELS
from partitioner.engines import builder, flavour
from partitioner.engines.driver_faults import AT_FAULT, mentions_cuda, trivial_request
from partitioner.engines.flavour import Toolchain
from partitioner.engines.network.graph import Array, Rounding
from partitioner.engines.pool import WorkerPool
from partitioner.engines.processes import LARGE_MODEL, usable_cores
from partitioner.engines.request import Divergence, NetworkCheck, PackedArray, Reply, Request
from partitioner.engines.targets import BuildTarget
from partitioner.engines.watchdog import Limits
from partitioner.engines.worker import Answer, Build, Check, Evaluate, Job, Setup, Trace
from partitioner.errors import DeviceError
from partitioner.options import Options
from partitioner.system import limits
from partitioner.system.digests import sha256
from partitioner.system.paths import libraries
from partitioner.system.protos import WEIGHTS

if TYPE_CHECKING:
    from partitioner.building.worker_ort import WorkerOrt
    from partitioner.planning.device_profile import NodeTime

_WEIGHT_NAME = re.compile(rf"{WEIGHTS}/[0-9a-f]{{64}}".encode())

T = TypeVar("T")
R = TypeVar("R")


class NotEvaluated(Exception):
    """The network could not be computed on these inputs."""


@dataclass(frozen=True)
class BuildOutcome:
    """The result of building one engine. If that failed, `reply.error` says why."""

    reply: Reply
    engine: str  # its path inside the bundle
    cached: bool
    size: int  # of the engine, in bytes
    source_size: int  # of the fallback model with its weights


class Workers(WorkerPool):
    """The workers for some options, and what their checks have found.

    A caller may start them ahead of a build, and keep them to verify its bundle.
    """

    def __init__(self, options: Options) -> None:
        setup = Setup.of(options, libraries(options.plugin_libraries))
        super().__init__(setup, options.jobs or min(usable_cores(), 8), options.build_timeout)
        self.findings: dict[str, NetworkCheck] = {}  # by the request and the inputs

    def expect(self, model_bytes: int) -> None:
        """Start a second worker now, if the build of so large a model will repay that."""
        if model_bytes >= LARGE_MODEL and self.started == 1:
            self.start_another()


class BuildPool:
    """The workers and cache of one build, whose `folder` is laid out as a bundle. Thread-safe."""

    def __init__(
        self,
        options: Options,
        folder: Path,
        models: Path | None = None,
        *,
        shares_gpu: bool = False,
        workers: Workers | None = None,
    ) -> None:
        """`models` holds the weights that requests name, if they are not in `folder`.

        With `shares_gpu`, live calls disturb classic TensorRT's timings. So those are not stored,
        and the engines that they choose are cached apart from those of other builds.
        """
        self.shares_gpu = shares_gpu
        self.folder, self.plugins = folder, libraries(options.plugin_libraries)
        self.models = models or folder / MODELS
        self.custom_ops = libraries(options.custom_op_libraries)
        self.cache = None if options.no_cache else Cache(options.cache_dir)
        self.checksums: dict[str, str] = {}  # per engine file
        self.times: dict[str, dict[str, NodeTime]] = {}  # of the models timed so far, by key
        self.had_transient_failure = False  # one has shaped the result, and may not happen again
        self._job_sent = threading.Event()
        self._local_timings = b""  # without a cache, they still serve this build's later engines
        self._outcomes: dict[str, BuildOutcome] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        (folder / ENGINES).mkdir(exist_ok=True)
        self.workers, self._owns_workers = workers or Workers(options), workers is None
        self._jobs_given = options.jobs is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_workers:
            self.workers.close()
        if self.cache is not None:
            self.cache.trim()

    @cached_property
    def ort(self) -> WorkerOrt:
        from partitioner.building.worker_ort import WorkerOrt  # the pool starts before that import

        return WorkerOrt(self._send)

    @property
    def toolchain(self) -> Toolchain:
        toolchain = self.workers.greeting.toolchain
        assert toolchain is not None
        return toolchain

    @property
    def target(self) -> BuildTarget:
        return BuildTarget(self.toolchain.flavour, self.workers.greeting.capability)

    @property
    def gpu_name(self) -> str:
        """The name of this machine's GPU, or "" if it has none."""
        return self.workers.greeting.gpu

    @property
    def is_parallel(self) -> bool:
        """Whether builds overlap. Classic TensorRT's only do on request, as they time kernels."""
        return self.workers.jobs > 1 and (self._jobs_given or self.toolchain.flavour == "rtx")

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        with ThreadPoolExecutor(self.workers.jobs if self.is_parallel else 1) as threads:
            try:
                return list(threads.map(work, items))
            except BaseException:
                self.workers.close()  # or the threads would wait for their builds
                raise

    def run_all(self, steps: Sequence[Callable[[], None]]) -> None:
        self.map(lambda step: step(), steps)

    def load(self, kind: str, key: str, record_type: type[T]) -> T | None:
        """Return a record from the cache, or None if it is absent or there is no cache."""
        record = None if self.cache is None else self.cache.get(kind, key)
        return None if record is None else msgspec.msgpack.decode(record, type=record_type)

    def save(self, kind: str, key: str, record: object) -> None:
        if self.cache is not None:
            self.cache.put(kind, key, msgspec.msgpack.encode(record))

    def probe(self, request: Request) -> Reply:
        """Ask whether TensorRT accepts the request, without keeping an engine."""
        key = self.key(request)
        if (reply := self.load("verdict", key, Reply)) is None:
            reply = self._ask_builder(request, None)
            if not reply.transient:
                self.save("verdict", key, reply)
        return reply

    def build(self, request: Request) -> BuildOutcome:
        """Build the request's engine. Equal requests are built once, and share a file."""
        key = self.key(request)
        with self._locks[key]:
            if key not in self._outcomes:
                self._outcomes[key] = self._build(request, key)
            return self._outcomes[key]

    def build_alongside(self, request: Request, work: Callable[[], object]) -> None:
        """Build on the worker that is ready while `work` runs, which must wait for another."""

        def build() -> None:
            try:
                self.build(request)
            finally:
                self._job_sent.set()  # the cache may have answered

        def work_once_sent() -> None:
            self._job_sent.wait()
            work()

        self._job_sent.clear()
        self.run_all([build, work_once_sent])

    def check(self, request: Request, inputs: Sequence[Array], *, generated: bool) -> NetworkCheck:
        """Compare the network that TensorRT parses from the request with its fallback model."""
        from partitioner.ops.registry import SPECS  # the pool must start before that slow import

        inexact = {op: spec.inexact for (domain, op), spec in SPECS.items() if not domain}
        packed = list(map(PackedArray.of, inputs))
        job = Check(request, os.fsencode(self.models), packed, generated, inexact, self.custom_ops)
        identity = msgspec.structs.replace(job, folder=b"")
        key = hashlib.sha256(msgspec.msgpack.encode(identity)).hexdigest()
        finding = self.workers.findings.get(key) or self._check(
            job, limits.generated_run_bytes(inputs)
        )
        if not finding.transient:
            self.workers.findings[key] = finding
        return finding

    def _check(self, job: Check, room: int) -> NetworkCheck:
        generated = job.generated
        answer = self._send(job, job.request.model, Limits(memory=room) if generated else Limits())
        remedy = " on generated inputs; give real ones with --sample" if generated else ""
        return answer.finding or NetworkCheck(unchecked=answer.problem + remedy, transient=True)

    def evaluate(
        self, request: Request, inputs: Sequence[Array], rounding: Rounding
    ) -> list[Array]:
        """Compute the outputs of TensorRT's parsed network on the CPU, with this rounding."""
        packed = list(map(PackedArray.of, inputs))
        answer = self._run(Evaluate(request, os.fsencode(self.models), packed, rounding))
        if answer.outputs is None:
            raise NotEvaluated(answer.problem)
        return [output.array() for output in answer.outputs[: len(request.outputs)]]

    def first_divergence(self, request: Request, inputs: Sequence[Array]) -> Divergence | None:
        packed = list(map(PackedArray.of, inputs))
        return self._run(Trace(request, os.fsencode(self.models), packed)).divergence

    def _build(self, request: Request, key: str) -> BuildOutcome:
        name = f"{ENGINES}/{key[:24]}.engine"
        path = self.folder / name
        path.unlink(missing_ok=True)  # it may be a link, whose other names must keep their bytes
        reply = cached = self._fetch_engine(key, path)
        if reply is None:
            reply = self._ask_builder(request, path)
            if self.cache is not None and not reply.transient:
                if not reply.error:
                    self.cache.put_file("engine", key, path, link=True)
                self.save("reply", key, reply)
        self.checksums[name] = reply.sha256
        size = 0 if reply.error else path.stat().st_size
        return BuildOutcome(reply, name, cached is not None, size, self.size_of(request.model))

    def _fetch_engine(self, key: str, target: Path) -> Reply | None:
        """Return a build's cached reply, or None. If it built, put its engine at `target`."""
        if self.cache is None or (reply := self.load("reply", key, Reply)) is None:
            return None
        if reply.error or self.cache.get_file("engine", key, target, reply.sha256, link=True):
            return reply
        return None

    def _ask_builder(self, request: Request, target: Path | None) -> Reply:
        timings = self._timings() if request.build else None
        folder, engine = os.fsencode(self.models), None if target is None else os.fsencode(target)
        answer = self._run(job := Build(request, folder, engine, timings))
        if answer.reply is not None and mentions_cuda(answer.reply.error):
            self._check_machine()
            answer = self._run(job)  # only a failure that repeats on a sound machine is the nodes'
        elif answer.reply is None and not answer.out_of_time:
            self._check_machine()  # a driver can crash every build
        if answer.timings and answer.timings != timings:
            self._local_timings = answer.timings
            if self.cache is not None and not self.shares_gpu:
                self.cache.put("tactics", self._timings_key, answer.timings)
        reply = answer.reply or Reply(answer.problem, transient=True)
        self.had_transient_failure |= reply.transient
        return reply

    def _check_machine(self) -> None:
        """Raise DeviceError if TensorRT builds nothing here, so that no node takes the blame."""
        answer = self._run(Build(trivial_request(), os.fsencode(self.models), None))
        if problem := answer.problem if answer.reply is None else answer.reply.error:
            raise DeviceError(
                f"{self.toolchain} cannot build even a Relu on this machine: "
                f"{problem.rstrip('.')}; {AT_FAULT}"
            )

    def _timings(self) -> bytes | None:
        """Return classic TensorRT's timing cache, maybe empty. TensorRT-RTX has none."""
        if self.toolchain.flavour == "rtx":
            return None
        if self.shares_gpu and self._local_timings:
            return self._local_timings
        stored = None if self.cache is None else self.cache.get("tactics", self._timings_key)
        return stored or self._local_timings

    @cached_property
    def _timings_key(self) -> str:
        """The cache key of the timings, which hold for one TensorRT release on one kind of GPU."""
        return hashlib.sha256(self._builder_identity).hexdigest()

    def _run(self, job: Build | Evaluate | Trace) -> Answer:
        return self._send(job, job.request.model, Limits())

    def _send(self, job: Job, model: bytes, allowed: Limits) -> Answer:
        size = self.size_of(model)
        self._job_sent.set()
        return self.workers.ask(job, size, allowed)

    def size_of(self, model: bytes) -> int:
        """Return the model's size in bytes, with the weight files that it names."""
        weights = {self.models / name.decode() for name in _WEIGHT_NAME.findall(model)}
        return len(model) + sum(path.stat().st_size for path in weights if path.exists())

    def key(self, request: Request) -> str:
        return hashlib.sha256(self.circumstances + msgspec.msgpack.encode(request)).hexdigest()

    @property
    def circumstances(self) -> bytes:
        """Everything beside the request that decides an answer, for cache keys."""
        return self._builder_identity + (b"beside live calls" if self.shares_gpu else b"")

    @cached_property
    def _builder_identity(self) -> bytes:
        """Identifies TensorRT, the GPU, the plugins, and our builder's settings (by its code)."""
        files = [builder.__file__, flavour.__file__, *self.plugins]
        digests = [sha256(Path(file)) for file in files]
        return msgspec.msgpack.encode([self.workers.greeting, digests])
