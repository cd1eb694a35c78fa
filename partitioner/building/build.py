"""A build from end to end: the staging folder, the workers, the stages and the checksums.

The cycle collector is paused meanwhile: each collection walks the whole graph, which is quadratic.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from partitioner.building.gate import require_few_cpu_nodes
from partitioner.building.imports import import_onnx_ir
from partitioner.building.lean import make_lean, relative_to, require_file
from partitioner.building.pool import BuildPool, Workers
from partitioner.bundle.format import Plan
from partitioner.bundle.writer import is_write_failure, not_a_bundle, seal, staged
from partitioner.errors import BundleError, internal_errors, system_error
from partitioner.model.watch import WatchedModel, watched
from partitioner.options import Options
from partitioner.system.collector import collector_paused
from partitioner.system.notes import Warner
from partitioner.system.paths import PathLike

if TYPE_CHECKING:
    from partitioner.building.advice import Planned
    from partitioner.model.load import Source


def build_bundle(
    model: Source,
    output: PathLike,
    options: Options,
    edge_weight: float = 1,
    *,
    shares_gpu: bool = False,
    workers: Workers | None = None,
) -> Plan:
    """Plan the model, build its engines, and write the bundle to `output`."""
    model = watched(model)
    lender = require_file(model) if options.lean else None
    with (
        internal_errors(),
        collector_paused(),
        staged(output, partial(why_not_replace, model)) as folder,
        BuildPool(options, folder, shares_gpu=shares_gpu, workers=workers) as pool,
    ):
        plan = _fill(pool, model, options, edge_weight)
        if lender is not None:
            make_lean(folder, plan, lender, relative_to(output))
        return plan


def _fill(pool: BuildPool, model: Source, options: Options, edge_weight: float) -> Plan:
    """Make the pool's folder a sealed bundle: from the cache, or else by the stages."""
    if isinstance(model, WatchedModel) and not pool.shares_gpu:
        with suppress(OSError):  # loading it will say what is wrong
            pool.workers.expect(os.path.getsize(model))
    # The stages are slow to import. By now the workers are starting beside that.
    from partitioner.building.reuse import ReusableBuild

    warner, reusable = Warner(), ReusableBuild(model, options, pool, edge_weight)
    if (plan := reusable.restore(warner)) is not None:
        require_few_cpu_nodes(plan, options)
        return plan

    import_onnx_ir()
    from partitioner.building.pipeline import new_job, plan_with_advice

    job = new_job(model, options, pool, warner, dry=False, edge_weight=edge_weight)
    plan = plan_with_advice(job).plan
    if isinstance(model, WatchedModel):
        model.confirm_weights()
    require_few_cpu_nodes(plan, options)
    seal(pool.folder, plan, pool.checksums)
    repeatable = not (pool.had_transient_failure or pool.ort.was_stopped)
    if plan.fallbacks and repeatable:  # a model that builds whole plans quickly
        reusable.save(warner.subjects)
    return plan


@contextmanager
def dry_run(model: Source, options: Options) -> Iterator[Planned]:
    """Plan the model without building engines. Inside the block, its nodes can be placed again."""
    from partitioner.building.pipeline import new_job, plan_with_advice

    try:
        with (
            internal_errors(),
            collector_paused(),
            tempfile.TemporaryDirectory(prefix="partitioner-") as folder,
            BuildPool(options, Path(folder)) as pool,
        ):
            yield plan_with_advice(new_job(model, options, pool, Warner(), dry=True))
    except OSError as error:
        if not is_write_failure(error, Path(tempfile.gettempdir())):
            raise system_error(error) from error
        raise BundleError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}; free some space, or set "
            "TMPDIR"
        ) from error


def why_not_replace(model: Source, folder: Path) -> str | None:
    """Return why a build of this watched model must not replace the folder, or None."""
    for path in model.files if isinstance(model, WatchedModel) else ():
        if path.is_relative_to(folder):
            return f"it holds {path.relative_to(folder)}, which is an input of this build"
    return not_a_bundle(folder)
