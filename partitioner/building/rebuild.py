"""Makes a bundle's engines again from its fallback models, for this machine's TensorRT and GPU."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import onnx

from partitioner.building.build_engines import BuiltEngine
from partitioner.building.checking import SKIPPED, CheckResult, EngineChecker
from partitioner.building.describe import record_engine, record_sizes
from partitioner.building.pool import BuildOutcome, BuildPool
from partitioner.bundle.format import FORMAT, Block, Plan, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.bundle.writer import not_a_bundle, seal, staged
from partitioner.engines.assemble import NamedRequest, assemble_request
from partitioner.engines.request import BuilderConfig, builder_fields
from partitioner.errors import BundleError, OptionError, internal_errors
from partitioner.options import DECLARED, KEYWORDS, Options
from partitioner.system.notes import log
from partitioner.system.paths import PathLike

_REMEDY = "run `partitioner build` on the model, which plans around such nodes"
_CONTROLS = [n for n in BuilderConfig.__struct_fields__ if n in DECLARED and DECLARED[n].in_rebuild]


def rebuild_bundle(bundle: PathLike, options: Mapping[str, Any]) -> Plan:
    """Build and check every engine again, and swap the new bundle in."""
    for keyword in sorted(options):
        if keyword not in KEYWORDS or not DECLARED[KEYWORDS[keyword]].in_rebuild:
            problem = f"a rebuild keeps the plan, so it takes no {keyword!r}"
            raise OptionError(f"{problem}; build from the model instead")
    source = Bundle(bundle, check_engines=False)
    plan = source.plan
    parsed = _with_kept_controls(Options.of(options), plan)
    controls = {name: value for name, value in builder_fields(parsed).items() if name in _CONTROLS}
    plan.settings = msgspec.structs.replace(plan.settings, **controls)
    plan.format = FORMAT
    with (
        internal_errors(),
        staged(source.path, not_a_bundle) as folder,
        BuildPool(parsed, folder) as pool,
    ):
        outcomes = build_engines(source, pool, all_blocks(plan.blocks))
        checker = EngineChecker(pool)
        source.copy_models(folder)
        for block in all_blocks(plan.blocks):
            if outcome := outcomes.get(block.id):
                check = SKIPPED
                if not parsed.no_check:
                    check = _check_or_raise(checker, source, block, outcome, folder)
                record_engine(block, BuiltEngine(outcome, check))
        plan.toolchain = pool.toolchain
        plan.summary.cache_hits = sum(outcome.cached for outcome in outcomes.values())
        plan.notes = [note for note in plan.notes if note not in plan.engine_notes]
        plan.engine_notes = []  # they were about the old engines
        record_sizes(plan, outcomes.values())
        seal(folder, plan, pool.checksums)
    return plan


def _with_kept_controls(options: Options, plan: Plan) -> Options:
    """Fill in the target and the builder's controls from the plan, where none is given."""
    kept = {name: getattr(plan.settings, name) for name in _CONTROLS}
    if plan.toolchain.target_named:
        kept["target"] = plan.toolchain.target
    return replace(options, **{name: kept[name] for name in kept if getattr(options, name) is None})


def build_engines(
    bundle: Bundle, pool: BuildPool, blocks: Iterable[Block], *, keep_edge_names: bool = False
) -> dict[str, BuildOutcome]:
    """Copy the weights to the pool's folder, and build there. Return the outcomes by block id."""
    bundle.copy_weights(pool.folder)

    def build(block: Block) -> tuple[str, BuildOutcome]:
        named = request_of(bundle, block, keep_edge_names=keep_edge_names)
        outcome = pool.build(named.request)
        if problem := named.restore(outcome.reply.error):
            raise BundleError(
                f"{pool.toolchain} cannot build block {block.id}: {problem}; {_REMEDY}"
            )
        log.info("Built the engine of block %s", block.id)
        return block.id, outcome

    return dict(pool.map(build, [block for block in blocks if block.backend.has_engine]))


def request_of(bundle: Bundle, block: Block, *, keep_edge_names: bool = False) -> NamedRequest:
    """Reassemble the TensorRT request for a block's engine from the bundle."""
    source = onnx.ModelProto.FromString(bundle.source(block))
    if keep_edge_names:  # for an export, in which nothing would read the status
        del source.graph.output[len(block.outputs) :]
    return assemble_request(
        source,
        bundle.plan.config_of(block),
        block.ranges,
        block.value_ranges,
        block.output_shapes,
        keep_edge_names=keep_edge_names,
        profiles=block.profiles,
        equal_axes=() if keep_edge_names else block.equal_axes,  # an export has no fallback model
    )


def _check_or_raise(
    checker: EngineChecker, bundle: Bundle, block: Block, outcome: BuildOutcome, folder: Path
) -> CheckResult:
    named = request_of(bundle, block)
    check = checker.check(named, folder / outcome.engine, [], outcome.reply)
    problem = named.restore(check.broken or check.wrong)
    if problem := named.describe(check.mismatches[0]) if check.mismatches else problem:
        raise BundleError(f"the new engine of block {block.id} is not right: {problem}; {_REMEDY}")
    return check
