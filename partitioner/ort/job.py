"""One job, as it runs in the builder's process: ranges, the bundle, and its verification."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

import onnx

from partitioner.api import build_with
from partitioner.building.imports import import_onnx_ir
from partitioner.building.lean import make_lean, require_file
from partitioner.building.pool import Workers
from partitioner.errors import ModelError
from partitioner.model.identity import MODEL_CHANGED, identify, is_unchanged
from partitioner.model.watch import WatchedModel
from partitioner.options import Options
from partitioner.ort.builder import (
    BuilderJob,
    BuildSpec,
    Evidence,
    Job,
    VerifyJob,
)
from partitioner.ort.gpu_share import builds_on_the_gpu, within_free_memory
from partitioner.ort.model_files import private_copy
from partitioner.ort.traffic import TrafficSummary
from partitioner.shapes.range_errors import spelt_as
from partitioner.system.collector import collector_paused


def run_job(job: Job, ask_for_calls: Callable[[], TrafficSummary]) -> Evidence | None:
    """Run a job, and return its evidence if it verified a bundle. Raise if engines are wrong."""
    if isinstance(job, BuilderJob):
        with Workers(job.spec.options) as workers, spelt_as(job.spec.spelling, job.spec.options):
            return _build_and_verify(job, workers, ask_for_calls)
    from partitioner.ort.job_checks import recheck, verify_bundle

    if isinstance(job, VerifyJob):
        model = _private_model(job.spec, job.scratch)
        return verify_bundle(job.bundle, model, [], job.spec.options, None)
    recheck(job)
    return None


def _build_and_verify(
    job: BuilderJob, workers: Workers, ask_for_calls: Callable[[], TrafficSummary]
) -> Evidence | None:
    """Get everything ready first, so that the session sees more calls meanwhile."""
    spec, options = job.spec, job.spec.options
    if shares_gpu := builds_on_the_gpu(options):
        options = within_free_memory(options, spec.size)
    else:
        workers.expect(spec.size)
    model = _private_model(spec, job.output.parent)
    with collector_paused():  # these imports are slow, and the workers are starting beside them
        import_onnx_ir()
        from partitioner.ort.headroom import feasible, with_headroom
        from partitioner.ort.job_checks import verify_bundle

    seen, samples = ask_for_calls()
    options = dataclasses.replace(options, samples=(*options.samples, *samples))
    if spec.learns_ranges:
        ranges = feasible(model, options, with_headroom(spec.ports, seen, job.earlier), seen)
        options = dataclasses.replace(options, shapes=ranges)
    options = Options.of(vars(options))
    plan = build_with(model, job.output, options, shares_gpu=shares_gpu, workers=workers)
    evidence = verify_bundle(job.output, model, samples, spec.options, workers)
    if spec.lender is not None:
        copy = require_file(model)
        if is_unchanged(spec.lender, identify(copy)):  # it may have been deleted or renamed over
            make_lean(job.output, plan, copy, lambda _: str(spec.lender))
    return evidence


def _private_model(spec: BuildSpec, scratch: Path) -> WatchedModel | onnx.ModelProto:
    """Return a copy of the session's model, which nothing can change."""
    copy = private_copy(spec.model, scratch / "model")
    source = copy if isinstance(copy, bytes) else WatchedModel(copy)  # which is hashed only once
    if identify(source).digest != spec.digest:
        raise ModelError(MODEL_CHANGED)
    return onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source
