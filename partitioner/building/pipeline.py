"""The stages from a model to a plan, and the loop that repeats them after a failure.

Each stage returns a frozen value. A stage that fails returns what must change, and `run_stages`
tries again with that. Every new attempt moves a node, lowers one differently or turns off
assumptions or constant folding, so the loop ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from partitioner.building.advice import Planned, advise
from partitioner.building.build_engines import EngineBuilder, Engines
from partitioner.building.calibration import calibrate
from partitioner.building.describe import describe, settings_of
from partitioner.building.initializers import with_complete_samples, with_initializer_models
from partitioner.building.plugins import for_plugins, require_plugins_in_engines
from partitioner.building.pool import BuildPool
from partitioner.building.precision_notes import expansion_notes, loss_notes, quantisation_notes
from partitioner.building.range_notes import unexercised_notes
from partitioner.building.repair import nodes_likely_to_fail, nodes_to_lower_again
from partitioner.building.single_engine import build_as_single_engine
from partitioner.building.timing import given_profile, measured_profile, unmeasured_profile
from partitioner.bundle.format import Plan
from partitioner.engines.onnx_runtime import OrtConfig, OrtError
from partitioner.errors import OptionError
from partitioner.graph.model import Model
from partitioner.graph.weights import WeightStore
from partitioner.model.assuming import Assumptions, Extent
from partitioner.model.identity import source_digests
from partitioner.model.int8 import Calibration, quantised_model
from partitioner.model.load import ModelReader, Source
from partitioner.model.normalise import normalise, renormalise
from partitioner.model.reference import NotRunnable, reference_model
from partitioner.ops.emit import HALVES, half_type
from partitioner.options import Options
from partitioner.planning.classify import classify
from partitioner.planning.costs import CostModel
from partitioner.planning.device_profile import DeviceProfile
from partitioner.planning.float16 import float16_safe_nodes
from partitioner.planning.layout import Layout
from partitioner.planning.place import place
from partitioner.planning.support import Overrides, Support
from partitioner.planning.workload import Workload
from partitioner.planning.writer import OnnxWriter
from partitioner.shapes.analyse import analyse
from partitioner.shapes.decided import assumptions_of, has_usable_stretches
from partitioner.shapes.equal_axes import with_equal_axes
from partitioner.shapes.facts import Facts
from partitioner.shapes.size_inputs import check_size_inputs
from partitioner.system.notes import Note, Warner


@dataclass(frozen=True)
class BuildJob:
    """What stays the same through all attempts, so that each weight is read and written once."""

    source: Source
    options: Options
    pool: BuildPool
    warner: Warner
    reader: ModelReader
    store: WeightStore
    dry: bool  # a dry run builds no engine
    edge_weight: float  # scales the prices of copies and launches, for `--time-plans`
    profile: DeviceProfile | None  # None if the CPU may be measured


@dataclass(frozen=True)
class Attempt:
    """What earlier failures have changed about a build."""

    fold: bool = True
    extent: Extent = Extent.GRAPH  # of the assumption that Ifs go as the ranges decide
    alternative_lowerings: frozenset[str] = frozenset()
    earlier_facts: Sequence[Facts] = ()  # their observed shapes spare running the model again
    overrides: Overrides | None = None  # they name the nodes of one `Analysis`


@dataclass(frozen=True)
class Analysis:
    """A normalised model, with all that is needed to place its nodes."""

    options: Options  # with complete samples
    writer: OnnxWriter
    support: Support
    costs: CostModel
    calibration: Calibration
    notes: Sequence[Note]
    engine_builder: EngineBuilder | None  # None in a dry run
    single_engine: Layout | None  # set if the whole model has been built as one engine


Loaded = tuple[Facts, Options, Calibration]  # the options have complete samples


def new_job(
    source: Source,
    options: Options,
    pool: BuildPool,
    warner: Warner,
    *,
    dry: bool,
    edge_weight: float = 1,
) -> BuildJob:
    reader, store = ModelReader(source), WeightStore(pool.models)
    profile = given_profile(options, pool)
    return BuildJob(source, options, pool, warner, reader, store, dry, edge_weight, profile)


def plan_with_advice(job: BuildJob) -> Planned:
    """Run the stages, then add the advice and the models that fed initializers need."""
    hasher = ThreadPoolExecutor(1)
    hashing = hasher.submit(source_digests, job.source)
    hasher.shutdown(wait=False)
    planned = run_stages(job)

    def replan(options: Options) -> Planned:
        quiet_job = replace(job, options=options, warner=Warner(silent=True), dry=True)
        if not planned.costs.times.measured:  # estimates are compared only with estimates
            quiet_job = replace(quiet_job, profile=planned.costs.profile)
        return run_stages(quiet_job, fold=planned.folded)

    has_choice = not planned.support.facts.model.plugins
    advice = advise(planned, job.options, replan) if has_choice else []
    plan = msgspec.structs.replace(
        planned.plan, advice=advice, weight_names=job.reader.weight_names
    )
    plan.source, plan.source_xxh128 = hashing.result() or (None, None)
    if not job.dry:
        model = planned.support.facts.model
        plan = with_initializer_models(plan, model, job.reader, job.store, job.pool)
    return planned._replace(plan=plan)


def run_stages(job: BuildJob, *, fold: bool = True) -> Planned:
    """Analyse the model, place its nodes and build its engines, repairing each failure."""
    attempt = Attempt(fold)
    while True:
        try:
            if attempt.overrides is None:
                loaded = _load_with_facts(job, attempt)
                risky = nodes_likely_to_fail(loaded[0], job.pool.target)
                if risky - attempt.alternative_lowerings:
                    lowerings = attempt.alternative_lowerings | risky
                    facts = loaded[0].each_profile
                    attempt = replace(attempt, alternative_lowerings=lowerings, earlier_facts=facts)
                    continue
                analysis = _analyse(job, loaded)
            layout = _place(job, analysis, attempt.overrides)
            model = analysis.support.facts.model
            if failed := nodes_to_lower_again(model, layout) - attempt.alternative_lowerings:
                names = ", ".join(map(repr, sorted(failed)[:3]))
                job.warner.progress(f"Trying another lowering of {names}")
                facts = analysis.support.facts.each_profile
                lowerings = attempt.alternative_lowerings | failed
                extent = Extent.GRAPH if attempt.fold else Extent.NOTHING  # it may fit after all
                attempt = Attempt(attempt.fold, extent, lowerings, facts)
                continue
            if not _keeps_stretches(layout, model):
                job.warner.progress("The assumed branches do not fit one engine; assuming less")
                extent = Extent(attempt.extent - 1)
                attempt = Attempt(attempt.fold, extent, attempt.alternative_lowerings)
                continue
            check_size_inputs(analysis.support.facts, layout.offloadable)
            require_plugins_in_engines(model, layout)
            builder = analysis.engine_builder
            result = builder.build_engines(layout) if builder else None
            if isinstance(result, Overrides):
                attempt = replace(attempt, overrides=result)
                continue
            plan = _describe(job, analysis, layout, result)
            return Planned(analysis.support, analysis.costs, layout, plan, attempt.fold)
        except NotRunnable:
            # Folding can expose a flaw that no run would meet, as in a branch that is never taken.
            if not (attempt.fold and _loads_on_onnx_runtime(job)):
                raise
            attempt = Attempt(fold=False, extent=Extent.NOTHING)


def _keeps_stretches(layout: Layout, model: Model) -> bool:
    """Whether every stretch lies in one engine, and only its results are used elsewhere."""
    for group in layout.ids if model.stretches else ():
        nodes, outputs = set(group.nodes), set(group.outputs)
        for node in filter(model.stretches.__contains__, group.nodes):
            original, steps, _ = model.stretches[node]
            inner = set(node.outputs).difference(original.outputs)
            if not group.backend.has_engine or inner & outputs or not nodes.issuperset(steps):
                return False
    return not model.stretches.keys() - {node for group in layout.ids for node in group.nodes}


def _analyse(job: BuildJob, loaded: Loaded) -> Analysis:
    """Find each node's support and cost. If the model suits one engine, build that at once."""
    pool, warner, profile = job.pool, job.warner, job.profile
    facts, options, calibration = loaded
    facts = with_equal_axes(facts)

    workload, notes = Workload(facts), list[Note]()
    writer = OnnxWriter(facts, options, job.store)
    support = classify(writer, options, pool.toolchain, pool.target, pool.probe)
    float16_nodes = float16_safe_nodes(facts, support.float32) if half_type(options) else set()
    costs_with = partial(CostModel, workload, float16_nodes=float16_nodes, tf32=options.tf32)
    engine_builder = None if job.dry else EngineBuilder(writer, options, pool)

    def try_single_engine(costs: CostModel) -> Analysis:
        warner.progress(f"Asking {pool.toolchain} about each node")
        layout = None
        if engine_builder:
            overrides = Overrides(edge_weight=job.edge_weight)
            layout = build_as_single_engine(support, costs, options, overrides, engine_builder)
        return Analysis(options, writer, support, costs, calibration, notes, engine_builder, layout)

    if profile is None and facts.model.plugins:  # ONNX Runtime cannot time it
        profile = unmeasured_profile(options, pool)
    if profile is None and engine_builder:  # a build times the CPU only if that can move a node
        untimed = try_single_engine(costs_with(unmeasured_profile(options, pool)))
        if untimed.single_engine or options.strategy != "auto":
            return untimed
    if profile is None:
        profile, notes = measured_profile(workload, options, job.store, pool, warner)
    return try_single_engine(costs_with(profile))


def _load_with_facts(job: BuildJob, attempt: Attempt) -> Loaded:
    """Load and analyse the model; a second time, if the ranges decide Ifs that change a rank."""

    def load(assumptions: Assumptions | None) -> Loaded:
        model, options, calibration = _load(job, attempt, assumptions)
        job.warner.progress("Deriving shape ranges")
        facts = analyse(model, options, job.store, job.pool.ort.open, attempt.earlier_facts)
        return facts, options, calibration

    general = load(None)
    if assumptions := assumptions_of(general[0], attempt.extent):
        with contextlib.suppress(NotRunnable):
            if has_usable_stretches((specialised := load(assumptions))[0]):
                return specialised
    return general


def _load(
    job: BuildJob, attempt: Attempt, assumptions: Assumptions | None
) -> tuple[Model, Options, Calibration]:
    """Normalise the model and, under int8, quantise it. The options get complete samples."""
    warner, ort = job.warner, job.pool.ort.open
    warner.progress("Loading the model")
    lowering: dict[str, Any] = {
        "fold": attempt.fold,
        "assumptions": assumptions,
        "alternative_lowerings": attempt.alternative_lowerings,
        "target": lambda: job.pool.target,
        "ask": job.pool.probe,
    }
    model = normalise(job.reader, job.options, ort, builds=not job.dry, **lowering)
    for message in model.selection.unmatched:
        warner.warn(message)
    options = for_plugins(model, with_complete_samples(job.options, model, warner), warner)
    if options.precision == "bf16" and not job.pool.target.has("bfloat16"):
        raise OptionError("--precision bf16 needs an Ampere GPU or a later one; use fp16 here")
    if options.float32_nodes and options.precision == "fp32" and not _has_halves(model):
        warner.warn("--float32-node has no effect without --precision")
    calibration: Calibration = {}
    if options.calibrates:
        warner.progress("Calibrating on the samples")
        if calibration := calibrate(model, options, job.store, ort, warner):
            quantised = quantised_model(job.source, model, calibration)
            model = renormalise(model, quantised, options, ort, **lowering)
    return model, options, calibration


def _has_halves(model: Model) -> bool:
    return any(kind.dtype in HALVES for kind in model.kinds.values())


def _place(job: BuildJob, analysis: Analysis, overrides: Overrides | None) -> Layout:
    if overrides is None and analysis.single_engine:
        return analysis.single_engine
    overrides = overrides or Overrides(edge_weight=job.edge_weight)
    return place(analysis.support, analysis.costs, analysis.options, overrides)


def _describe(job: BuildJob, analysis: Analysis, layout: Layout, engines: Engines | None) -> Plan:
    """Write the layout down as a plan, with the notes of every stage."""
    options, writer, calibration = analysis.options, analysis.writer, analysis.calibration
    notes = [
        *analysis.notes,
        *quantisation_notes(writer.facts.model, layout),
        *expansion_notes(writer.facts.model, layout),
        *unexercised_notes(writer.facts, layout, job.warner),
    ]
    if not job.dry:
        notes += loss_notes(job.source, writer, options, calibration, job.pool.ort.open)
    support, costs = analysis.support, analysis.costs
    settings = settings_of(options, writer.config, costs.profile, calibration)
    return describe(support, costs, layout, engines, settings, job.pool.toolchain, notes)


def _loads_on_onnx_runtime(job: BuildJob) -> bool:
    try:
        reference_model(job.source, OrtConfig(job.pool.custom_ops), job.pool.ort.open)
    except OrtError:
        return False
    return True
