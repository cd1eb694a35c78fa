"""`plan` and `build`.

The cycle collector is paused: each collection walks the whole graph, which is quadratic in all.
"""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from partitioner.build.advice import advise
from partitioner.build.dequantization import dequantization_note
from partitioner.build.describe import describe
from partitioner.build.engines import EngineBuilder
from partitioner.build.job import Job, with_job
from partitioner.build.memo import Memo
from partitioner.build.progress import log
from partitioner.build.service import Service
from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.reader import MODELS, external_locations
from partitioner.bundle.writer import is_about, not_a_bundle, seal, staged, system_error
from partitioner.collector import collector_paused
from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.errors import BundleError
from partitioner.model.load import Source
from partitioner.model.reference import NotRunnable
from partitioner.planning.blocks import every_block
from partitioner.planning.options import Options, PathLike, libraries
from partitioner.planning.partition import Partition


def plan(model: Source, **options: Any) -> Plan:
    """Decide where each node would run, without building the engines.

    `model` is a path or an `onnx.ModelProto`. The keywords mirror the flags of `partitioner plan`.
    A build can still move a node to the CPU, if TensorRT fails on it among its neighbours.
    """
    settings = Options.of(options)
    try:
        with (
            collector_paused(),
            tempfile.TemporaryDirectory(prefix="partitioner-") as folder,
            Service(settings, Path(folder)) as service,
        ):
            return with_job(model, settings, service, _plan)
    except OSError as error:
        if not is_about(error, Path(tempfile.gettempdir())):
            raise system_error(error) from error
        raise BundleError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}; free some space, or set "
            "TMPDIR"
        ) from error


def build(model: Source, output: PathLike, **options: Any) -> Plan:
    """Partition the model, build its engines, and write the bundle to the folder `output`.

    An earlier bundle there is replaced in one step, and only if the build succeeds.
    """
    settings = Options.of(options)
    with (
        collector_paused(),
        staged(output, not_a_bundle) as folder,
        Service(settings, folder) as service,
    ):
        memo = Memo(model, settings, service)
        return memo.restore() or with_job(model, settings, service, partial(_build, memo))


def _plan(job: Job) -> Plan:
    partition = job.planner()
    result = describe(job, partition, None)
    result.advice = advise(job, partition)
    return result


def _build(memo: Memo, job: Job) -> Plan:
    if job.options.dequantize:
        job.model.notes.append(dequantization_note(job))
    partition, outcomes = EngineBuilder(job).build()
    result = describe(job, partition, outcomes)
    log.info("Writing the bundle")
    weights = _write_models(job, partition, result)
    result.advice = advise(job, partition)
    seal(job.service.folder, result, weights)
    # A model that builds whole is quick to plan again.
    if result.fallbacks and not job.service.had_trouble:
        memo.store(weights, job.planner.selection.unmatched)
    return result


def _write_models(job: Job, partition: Partition, result: Plan) -> set[str]:
    """Each is loaded once, so that no bundle that cannot run is written. Returns their weights."""
    weights: set[str] = set()
    folder = job.service.folder
    settings = Settings(libraries(job.options.custom_op_libraries), optimise=False, threads=1)
    for block, entry in zip(every_block(partition.blocks), all_blocks(result.blocks), strict=True):
        if entry.model is not None:
            twin = job.twin(block)[0]
            (folder / entry.model).write_bytes(twin.SerializeToString())
            weights.update(f"{MODELS}/{location}" for location in external_locations(twin))
            try:
                OrtModel(folder / entry.model, settings)
            except OrtError as error:
                raise NotRunnable(error) from error
    return weights
