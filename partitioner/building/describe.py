"""Writes a layout down as a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

import partitioner
from partitioner.building.build_engines import BuiltEngine, Engines, guarded_model_file, model_file
from partitioner.building.plugins import plugin_names
from partitioner.building.pool import BuildOutcome
from partitioner.bundle import format as plans
from partitioner.engines.flavour import Toolchain
from partitioner.engines.request import BuilderConfig, Profile, builder_fields, input_name, spanning
from partitioner.graph.nodes import name_of, origin
from partitioner.model.int8 import Calibration
from partitioner.options import Options
from partitioner.planning.costs import CostModel
from partitioner.planning.device_profile import DeviceProfile
from partitioner.planning.layout import Group, Layout
from partitioner.planning.precision_gains import precision_gains
from partitioner.planning.support import Support
from partitioner.schema import residency
from partitioner.schema.reasons import CHOICES, OPERATOR_FAULTS
from partitioner.shapes.facts import Facts
from partitioner.system.notes import Note, Topic

_NOTABLE_WEIGHTS, _NOTABLE_GROWTH = 1 << 20, 1.25  # below these, an engine's code may be the cause


def settings_of(
    options: Options, config: BuilderConfig, profile: DeviceProfile, calibration: Calibration
) -> plans.Settings:
    flags = options.strategy, options.precision, options.dequantize
    return plans.Settings(
        *flags, profile.source, options.narrow_float64, dict(calibration), **builder_fields(config)
    )


def describe(
    support: Support,
    costs: CostModel,
    layout: Layout,
    engines: Engines | None,
    settings: plans.Settings,
    toolchain: Toolchain,
    notes: Sequence[Note],
) -> plans.Plan:
    """Return the plan of a layout. Without `engines` it is a dry run's, and names no file."""
    facts, model = support.facts, support.facts.model
    blocks = _BlockDescriber(support, costs, layout, engines).of(layout.groups, 1)
    edges = [value for group in layout.ids for value in (*group.inputs, *group.outputs)]
    for loop in filter(None, (group.loop for group in layout.ids)):
        edges += *loop.constants, *loop.body_inputs
    tensors = {name_of(v): _edge_tensor(v, facts) for v in (*model.graph.inputs, *edges)}
    nodes = [node for group in layout.ids for node in group.original_nodes(group.nodes)]
    notes = [*model.notes, *facts.notes, *notes, *_placement_notes(layout)]
    notes += [*_tf32_notes(blocks, settings), *_cost_notes(costs)]
    notes.sort(key=lambda note: note.topic)
    plan = plans.Plan(
        format=plans.FORMAT,
        producer=f"partitioner {partitioner.__version__}",
        blocks=blocks,
        fallbacks=_fallbacks(layout),
        summary=_summary(blocks, tensors, costs, layout, engines or {}, settings),
        signature=model.callers_signature,
        metadata=model.metadata,
        input_ranges=dict(facts.ranges),
        profiles=[dict(profile.ranges) for profile in facts.profiles],
        tensors=tensors,
        origins={name_of(node): source[0] for node in nodes if (source := origin(node))},
        lower_bound_path=_names(layout.witnesses),
        settings=settings,
        toolchain=toolchain,
        notes=list(dict.fromkeys(note.text for note in notes)),
    )
    if engines is not None:
        record_sizes(plan, [built.outcome for built in engines.values()])
    return plan


def record_engine(block: plans.Block, built: BuiltEngine) -> None:
    """Record in the block its engine, and the result of that engine's check."""
    outcome, check, _ = built
    block.engine, block.capturable = outcome.engine, outcome.reply.capturable
    block.engine_xxh128 = outcome.reply.xxh128
    on_host = outcome.reply.shape_inputs
    block.shape_inputs = [name for i, name in enumerate(block.inputs) if input_name(i) in on_host]
    block.checked, block.check_note = check.checked, check.note
    if block.profiles:
        block.profiles = _built_profiles(block.profiles, outcome.reply.profiles)


def _built_profiles(profiles: Sequence[Profile], served_by: Sequence[int]) -> list[Profile]:
    """Merge profiles as the builder did: those that differ only in values that decide no size."""
    merged = defaultdict(list)
    for profile, number in zip(profiles, served_by, strict=True):
        merged[number].append(profile)
    built = [
        Profile(group[0].ranges, spanning([profile.value_ranges for profile in group]))
        for group in merged.values()
    ]
    return built if len(built) > 1 else []


def record_sizes(plan: plans.Plan, outcomes: Iterable[BuildOutcome]) -> None:
    """Record the engines' total size in the plan, and a note if profiles have inflated it."""
    files = {outcome.engine: outcome for outcome in outcomes}.values()
    plan.summary.engine_bytes = sum(outcome.size for outcome in files)
    with_several = [outcome for outcome in files if any(outcome.reply.profiles)]
    size = sum(outcome.size for outcome in with_several)
    weights = sum(outcome.source_size for outcome in with_several)
    if weights >= _NOTABLE_WEIGHTS and size >= _NOTABLE_GROWTH * weights:
        note = (
            "each profile holds its own copy of some weights, so the engines with several take "
            f"{size / 2**20:.1f} MiB for {weights / 2**20:.1f} MiB of weights; fewer profiles make "
            "them smaller"
        )
        plan.notes.append(note)
        plan.engine_notes.append(note)


@dataclass(frozen=True)
class _BlockDescriber:
    support: Support
    costs: CostModel
    layout: Layout
    engines: Engines | None

    def of(self, groups: Sequence[Group], trips: float) -> list[plans.Block]:
        """Return a block for each group. `trips` is the total trip count of the loops around."""
        return [self._block(group, trips) for group in groups]

    def _block(self, group: Group, trips: float) -> plans.Block:
        facts, nodes, backend = (
            self.support.facts,
            group.original_nodes(group.owned_nodes),
            group.backend,
        )
        block = plans.Block(
            id=self.layout.ids[group],
            device=backend.device,
            nodes=_names(nodes),
            ops=[node.op_type for node in nodes],
            copied_nodes=_names(node for node in group.nodes if node in group.copied),
            inputs=_names(group.inputs),
            outputs=_names(group.outputs),
            kernel=group.kernel,
        )
        if self.engines is not None and group.has_model:
            block.model = model_file(block.id)
        if backend.has_regions:
            if group.loop is None:
                (block.condition,) = _names(group.control_inputs)
            else:
                block.loop, trips = group.loop.renamed(name_of), trips * max(group.loop.trips, 1)
            block.branches = [
                plans.Branch(self.of(r.groups, trips), _names(r.results)) for r in group.regions
            ]
            return block
        block.flops = int(min(trips * self.costs.workload.total(nodes).flops, 2**62))
        if backend.on_gpu:
            block.ranges = facts.shape_ranges(group.inputs)
            for value in group.inputs:
                is_sampled = facts.of(value).sampled
                block.range_basis[name_of(value)] = "sampled" if is_sampled else "proven"
        if backend.has_engine:
            block.output_shapes = [facts.certain_shape(value) for value in group.outputs]
            block.value_ranges = facts.value_ranges(group.inputs)
            block.profiles = facts.profiles_of(group.inputs)
            block.equal_axes = facts.equal_axes_of(group.inputs)
            for node in nodes:
                if why := self.layout.overrides.float32.get(node) or self.support.float32.get(node):
                    block.float32_nodes[name_of(node)] = why
            block.plugins = plugin_names(facts.model, nodes)
            block.full_precision = group.needs_full_precision
            block.checked, block.check_note = "none", "a dry run builds no engine"
            if self.engines is not None:
                record_engine(block, self.engines[group])
                block.guarded_nodes = _names(self.engines[group].guarded)
                block.guarded_model = guarded_model_file(block.id) if block.guarded_nodes else None
        return block


def _names(items: Iterable[ir.Value | ir.Node]) -> list[str]:
    return [name_of(item) for item in items]


def _edge_tensor(value: ir.Value, facts: Facts) -> plans.EdgeTensor:
    fact = facts.of(value)
    shapes = fact.shape_range
    return plans.EdgeTensor(str(fact.kind), None if shapes is None else shapes.opt, fact.nbytes)


def _fallbacks(layout: Layout) -> list[plans.Fallback]:
    """List the CPU nodes, each with its reason.

    A node restored from its lowering takes a reason from one of the steps: a refusal, if any.
    """
    originals = {new: old for group in layout.ids for new, old in group.originals.items()}
    steps = defaultdict(list)
    for node in layout.fallbacks:
        steps[originals.get(node, node)].append(node)
    fallbacks = []
    for original, lowered in steps.items():
        nodes = [node for node in lowered if not layout.fallbacks[node].is_inherited] or lowered
        refused = [node for node in nodes if layout.fallbacks[node].reason not in CHOICES]
        node = next((step for step in refused if step.name == original.name), (refused or nodes)[0])
        why = layout.fallbacks[node]
        blames_step = node.name != original.name and why.reason in OPERATOR_FAULTS
        cause = f"its rewrite needs {node.op_type}, and " if blames_step else ""
        name, detail = name_of(original), cause + why.detail
        fallbacks.append(plans.Fallback(name, original.op_type, why.reason.value, detail))
    return fallbacks


def _summary(
    blocks: list[plans.Block],
    tensors: dict[str, plans.EdgeTensor],
    costs: CostModel,
    layout: Layout,
    engines: Engines,
    settings: plans.Settings,
) -> plans.Summary:
    facts = costs.workload.facts
    flat, graph = list(plans.all_blocks(blocks)), facts.model.graph
    on_gpu = [block for block in flat if block.backend.on_gpu]
    share = float(0 < len(on_gpu) == len(flat))
    if flops := sum(block.flops for block in flat):
        share = sum(block.flops for block in on_gpu) / flops
    copied = list(residency.copies(blocks, [port.name for port in facts.model.signature.outputs]))
    crossing = {name for block in flat for name in block.inputs}.difference(_names(graph.inputs))
    offloaded = _offloaded_ns(layout.groups, costs) / max(costs.cpu_ns(graph), 1)
    return plans.Summary(
        engines=len(layout.engines),
        engine_lower_bound=len(layout.witnesses),
        gpu_flop_share=share,
        transfer_bytes=round(sum(tensors[name].bytes * times for name, times in copied)),
        cache_hits=sum(built.outcome.cached for built in engines.values()),
        transfers=round(sum(times for _, times in copied)),
        boundary_bytes=sum(tensors[name].bytes for name in crossing),
        predicted_latency_us=layout.predicted_ns / 1e3,
        predicted_cpu_latency_us=layout.cpu_ns / 1e3,
        predicted_gains_us=precision_gains(costs, layout, settings.precision, tf32=settings.tf32),
        offloaded_time_share=min(offloaded, 1),
        cpu_measured=bool(costs.times.measured),
    )


def _offloaded_ns(groups: Sequence[Group], costs: CostModel) -> float:
    """Return the time that the nodes on the GPU would take on the CPU."""
    direct = sum(costs.cpu_ns(group.owned_nodes) for group in groups if group.backend.on_gpu)
    return direct + sum(
        times * _offloaded_ns(region.groups, costs)
        for group in groups
        for region, times in zip(group.regions, group.frequencies, strict=True)
    )


def _cost_notes(costs: CostModel) -> Iterator[Note]:
    yield from costs.workload.notes()
    if costs.profile.cpu_nodes and not costs.times.measured:
        message = "the device profile holds the times of another model, so the CPU's are estimates"
        remedy = "write it again with `bench --model --write-profile`"
        yield Note(Topic.PLACEMENT, f"{message}; {remedy}")


def _tf32_notes(blocks: list[plans.Block], settings: plans.Settings) -> Iterator[Note]:
    for block in plans.all_blocks(blocks):
        if settings.tf32 and block.full_precision:
            yield Note(
                Topic.PLACEMENT,
                f"block {block.id} does without TF32, since it computes an operator such as DFT or "
                "Resize by a product; keep that node off TensorRT with --exclude-op to change that",
            )


def _placement_notes(layout: Layout) -> list[Note]:
    if any(group.backend.on_gpu for group in layout.ids):
        return []
    message = "nothing can be offloaded, so the whole model runs on the CPU"
    if layout.has_unprofitable or any(why.slower_if_split for why in layout.fallbacks.values()):
        message = (
            "nothing is worth offloading: the model is predicted to run fastest on the CPU; "
            "--strategy fewest offloads it anyway"
        )
    return [Note(Topic.PLACEMENT, message)]
