"""Makes a bundle's engines again from its twins, for this machine's TensorRT and GPU."""

from __future__ import annotations

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx

from partitioner.build.checking import SKIPPED, EngineChecker, Verdict
from partitioner.build.describe import record
from partitioner.build.engines import Built
from partitioner.build.progress import log
from partitioner.build.service import Outcome, Service
from partitioner.bundle.format import Block, Plan, all_blocks
from partitioner.bundle.reader import MODELS, Bundle
from partitioner.bundle.writer import not_a_bundle, seal, staged
from partitioner.engines.form import Form, engine_form
from partitioner.errors import BundleError, OptionError
from partitioner.model.weights import FOLDER as WEIGHTS
from partitioner.planning.options import Options, PathLike

_REMEDY = "run `partitioner build` on the model, which plans around such nodes"
_KEYWORDS = (
    "tensorrt",
    "plugin_libraries",
    "plugin_library",
    "cache_dir",
    "no_cache",
    "jobs",
    "build_timeout",
    "no_check",
)


def rebuild(bundle: PathLike, **options: Any) -> Plan:
    """Replace the engines of a bundle. Its blocks stay as they are, and the model is not needed."""
    if others := sorted(set(options).difference(_KEYWORDS)):
        raise OptionError(
            f"a rebuild keeps the plan, so it takes no {others[0]!r}; build from the model instead"
        )
    source = Bundle(bundle, check_engines=False)
    plan, settings = source.plan, Options.of(options)
    with (
        staged(source.path, not_a_bundle) as folder,
        Service(settings, folder) as service,
    ):
        outcomes = remake(source, service)
        checker = EngineChecker(service)
        for block in all_blocks(plan.blocks):
            if block.model is not None:
                (folder / block.model).write_bytes(source.model(block))
            if block.id in outcomes:
                outcome, verdict = outcomes[block.id], SKIPPED
                if not settings.no_check:
                    verdict = _checked(
                        checker, block, form_of(source, block), folder / outcome.engine
                    )
                record(block, Built(outcome, verdict))
        plan.toolchain = service.toolchain
        plan.summary.cache_hits = sum(outcome.cached for outcome in outcomes.values())
        plan.notes = [note for note in plan.notes if not note.startswith("the engines' numbers")]
        seal(folder, plan, source.weights)
    return plan


def remake(
    bundle: Bundle, service: Service, *, keep_edge_names: bool = False
) -> dict[str, Outcome]:
    """Build every engine in the service's folder, which gets the bundle's weights."""
    (service.folder / MODELS / WEIGHTS).mkdir(parents=True, exist_ok=True)
    for name in bundle.weights:
        shutil.copyfile(bundle.path / name, service.folder / name)

    def build(block: Block) -> Outcome:
        form = form_of(bundle, block, keep_edge_names=keep_edge_names)
        outcome = service.build(form.request)
        if outcome.reply.error:
            raise BundleError(
                f"{service.toolchain} cannot build block {block.id}: "
                f"{form.restore(outcome.reply.error)}; {_REMEDY}"
            )
        log.info("Built the engine of block %s", block.id)
        return outcome

    blocks = [block for block in all_blocks(bundle.plan.blocks) if block.device == "tensorrt"]
    with ThreadPoolExecutor(service.jobs) as pool:
        try:
            return dict(zip((block.id for block in blocks), pool.map(build, blocks), strict=True))
        except BaseException:
            service.stop()
            raise


def form_of(bundle: Bundle, block: Block, *, keep_edge_names: bool = False) -> Form:
    settings = bundle.plan.settings
    return engine_form(
        onnx.ModelProto.FromString(bundle.model(block)),
        block.ranges,
        block.value_ranges,
        tf32=settings.tf32,
        strict_nans=settings.strict_nans,
        keep_edge_names=keep_edge_names,
    )


def _checked(checker: EngineChecker, block: Block, form: Form, engine: Path) -> Verdict:
    verdict = checker.check(form, engine, samples=[])
    problem = verdict.broken or verdict.wrong
    if verdict.departures:
        first = verdict.departures[0]
        problem = f"at node {form.node_name(first.node)!r}, {first.words}"
    if problem:
        raise BundleError(
            f"the new engine of block {block.id} is not right: {form.restore(problem)}; {_REMEDY}"
        )
    return verdict
