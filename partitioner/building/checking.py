"""Checks the numbers of one engine: on its parsed network, and on a GPU where there is one."""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import onnx

from partitioner.accuracy.evidence import Coverage, coverage_of_differences
from partitioner.building.against_fallback import FallbackRun, Inputs, fallback_is_comparable
from partitioner.building.generated import generated_inputs
from partitioner.building.pool import BuildPool
from partitioner.bundle.format import Checked
from partitioner.bundle.store import code_digest
from partitioner.engines.assemble import NamedRequest, assemble_request
from partitioner.engines.network.graph import Array
from partitioner.engines.request import (
    BuilderConfig,
    Mismatch,
    PackedArray,
    Reply,
    Request,
    output_name,
)
from partitioner.engines.runner import EngineFailure, Loader, ShapeRefused
from partitioner.engines.single import SingleEngine
from partitioner.errors import DeviceError
from partitioner.kernels.device import DeadContext, gpu_identity, open_device
from partitioner.system.dtypes import dtype_named
from partitioner.tensors.ranges import Range, outside

_TRIVIAL = '<ir_version: 8, opset_import: ["": 13]> g(float[1] x) => (float[1] y) { y = Relu(x) }'


class CheckResult(msgspec.Struct, frozen=True):
    checked: Checked = "none"
    note: str = ""  # on which inputs, or why on none
    mismatches: list[Mismatch] = []  # nodes that the network computes wrongly
    wrong: str = ""  # how the engine differs on the GPU, where the network does not
    broken: str = ""  # why the engine does not run on the GPU
    fatal: bool = False  # it crashed the GPU, which this process cannot use again


SKIPPED = CheckResult(note="--no-check was given")


def without_cpu_form(plugins: Sequence[str]) -> CheckResult:
    return CheckResult(
        note=f"ONNX Runtime cannot run {', '.join(plugins)}, so there is nothing to compare it with"
    )


class _Engine(NamedTuple):
    path: Path
    profile: int
    shape_inputs: Sequence[str] = ()


class EngineChecker:
    """Compares engines with their fallback models, and caches the results. Thread-safe."""

    def __init__(self, pool: BuildPool) -> None:
        self._pool = pool
        self._results: dict[str, CheckResult] = {}
        self._gpu_lock = threading.Lock()
        self._gpu_error: str | None = None  # None until the GPU has been tried

    def check(
        self, named: NamedRequest, engine: Path, samples: Sequence[Inputs], reply: Reply
    ) -> CheckResult:
        """Check each profile of an engine on the samples that lie within it.

        Generated inputs are used too, unless a sample covers the profile fully. `reply` is the
        builder's, which gives the engine's profile for each of the request's.
        """
        pool, key = self._pool, self._key(named.request, samples)
        result = self._results.get(key) or pool.load("check", key, CheckResult)
        if result is None:
            engines = [_Engine(engine, n, reply.shape_inputs) for n in reply.profiles or [0]]
            result, cacheable = self._check(named.request, engines, samples)
            pool.had_transient_failure |= not cacheable
            if cacheable:
                pool.save("check", key, result)
            self._results[key] = result
        return msgspec.structs.replace(result, note=named.restore(result.note))

    def check_ahead(self, named: NamedRequest, samples: Sequence[Inputs]) -> None:
        """Do the part of `check` that needs no engine, so that it can run beside the build."""
        request, key = named.request, self._key(named.request, samples)
        if key not in self._results and self._pool.load("check", key, CheckResult) is None:
            self._check(request, [None] * len(request.each_profile()), samples)

    @cached_property
    def _loader(self) -> Loader | None:
        try:
            return Loader(self._pool.toolchain, open_device(0), self._pool.plugins)
        except DeviceError:
            return None

    def _run(
        self, request: Request, engine: _Engine, inputs: Inputs, *, eager: bool
    ) -> list[Array]:
        assert self._loader is not None
        types = [dtype_named(output.dtype) for output in request.outputs]
        self._loader.errors.take_background()  # those of another engine
        data = engine.path.read_bytes()
        with SingleEngine(self._loader, data, types, eager=eager, profile=engine.profile) as single:
            results = single.run(inputs)
        if single.guard_failed:  # the fallback model has passed the same guards
            raise EngineFailure("one of its guards fails on good inputs")
        return results

    def _gpu_self_test(self) -> str:
        """Return the error of a trivial engine, or "". If that fails, no node is to blame."""
        if self._gpu_error is None:
            trivial, shapes = onnx.parser.parse_model(_TRIVIAL), {"x": Range([1], [1], [1])}
            request = assemble_request(trivial, BuilderConfig(), shapes, {}).request
            engine = _Engine(self._pool.folder / self._pool.build(request).engine, 0)
            self._gpu_error = ""
            try:
                self._run(request, engine, [np.ones(1, np.float32)], eager=False)
            except DeviceError as error:
                self._gpu_error = str(error)
        return self._gpu_error

    def _check(
        self, request: Request, engines: Sequence[_Engine | None], samples: Sequence[Inputs]
    ) -> tuple[CheckResult, bool]:
        """Return the result of the least checked profile, and whether it may be cached."""
        results, cacheable = [], True
        for ranges, engine in zip(request.each_profile(), engines, strict=True):
            feeds = (dict(zip(request.shapes, inputs, strict=True)) for inputs in samples)
            in_range = [list(feed.values()) for feed in feeds if not outside(feed, *ranges)]
            shape_inputs = engine.shape_inputs if engine else ranges[1]
            generated = generated_inputs(request.model, *ranges, shape_inputs)
            result, repeatable = self._check_profile(request, engine, in_range, generated)
            cacheable &= repeatable
            if result.mismatches or result.wrong or result.broken:
                return result, cacheable
            results.append(result)
        least = min(results, key=_strength)
        if any(other.checked != least.checked for other in results):
            return CheckResult(least.checked, f"in one of its profiles, {least.note}"), cacheable
        notes = dict.fromkeys(other.note for other in results)
        return CheckResult(least.checked, " and ".join(notes)), cacheable

    def _check_profile(
        self,
        request: Request,
        engine: _Engine | None,
        samples: Sequence[Inputs],
        drawn: Iterable[Inputs],
    ) -> tuple[CheckResult, bool]:
        """Return a profile's strongest result on these inputs, and whether it may be cached."""
        too_large = "its inputs at the opt shapes are too large to generate; give --sample"
        best = CheckResult(note=too_large)
        cacheable, covered = True, False
        for number, inputs in enumerate(itertools.chain(samples, drawn)):
            generated = number >= len(samples)
            if generated and covered:
                break
            source = "on generated inputs" if generated else "on the samples"
            finding = self._pool.check(request, inputs, generated=generated)
            if finding.mismatches:
                return CheckResult(note=source, mismatches=finding.mismatches), True
            result = CheckResult("network", source)
            if finding.unchecked:
                result = CheckResult("none", finding.unchecked)
            cacheable &= not finding.transient
            if fallback_is_comparable(finding):
                fallback = FallbackRun(self._pool, request, inputs)
                if engine is not None and self._loader is not None:
                    result, repeatable = self._on_gpu(request, engine, fallback, result, source)
                    cacheable &= repeatable
                if result.wrong or result.broken:
                    return result, cacheable
                coverage, why_none = fallback.coverage()
                if coverage is Coverage.NONE:
                    result = CheckResult(note=f"{source}, {why_none}")
                covered |= coverage is Coverage.FULL and not finding.inputs_at_fault
            else:
                covered |= not finding.inputs_at_fault
            if _strength(result) > _strength(best) or best.checked == "none":
                best = result
        return best, cacheable

    def _on_gpu(
        self, request: Request, engine: _Engine, run: FallbackRun, cpu: CheckResult, source: str
    ) -> tuple[CheckResult, bool]:
        """Compare the engine with the fallback `run`. Return the result, and whether to cache it.

        `cpu` is the result on the parsed network, which stands if the GPU shows nothing.
        """
        assert self._loader is not None
        # For varying shapes TensorRT-RTX has general and specialised kernels, so both are run.
        varies = self._loader.rtx and any(r.min != r.max for r in request.shapes.values())
        with self._gpu_lock:
            try:
                if not (problem := self._gpu_self_test()):
                    modes = (False, True) if varies else (False,)
                    outputs = [self._run(request, engine, run.inputs, eager=m) for m in modes]
            except (EngineFailure, DeadContext) as error:
                if fatal := isinstance(error, DeadContext):
                    self._gpu_error = f"another engine crashed it: {error}"
                return CheckResult(note=source, broken=str(error), fatal=fatal), False
            except (DeviceError, ShapeRefused) as error:
                problem = str(error)
        if problem:
            note = f"{cpu.note}; the GPU did not run it: {problem}"
            return CheckResult(cpu.checked, note), False
        differences = [pair for actual in outputs for pair in enumerate(run.differences(actual))]
        for index, difference in differences:
            if not difference.passed:
                wrong = f"on the GPU, '{output_name(index)}' {difference}"
                return CheckResult(note=source, wrong=wrong), True
        if coverage_of_differences([difference for _, difference in differences]) is Coverage.NONE:
            return cpu, True
        unstable = {f"'{output_name(index)}'": None for index, d in differences if d.is_unstable}
        caveat = f", but for {', '.join(unstable)}, which rounding moves too far"
        return CheckResult("gpu", source + caveat if unstable else source), True

    def _key(self, request: Request, samples: Sequence[Inputs]) -> str:
        digest = hashlib.sha256(self._pool.key(request).encode() + code_digest())
        packed = [[PackedArray.of(array) for array in inputs] for inputs in samples]
        gpu = None if self._loader is None else gpu_identity(self._loader.device.info)
        digest.update(msgspec.msgpack.encode([packed, gpu, self._pool.custom_ops]))
        return digest.hexdigest()


def _strength(result: CheckResult) -> int:
    """Rank a result by how thoroughly the engine was checked."""
    return ("none", "network", "gpu").index(result.checked)
