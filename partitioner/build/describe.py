"""Writes a partition down as a plan."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import onnx_ir as ir

import partitioner
from partitioner.build.engines import Built
from partitioner.build.job import Job
from partitioner.bundle import format as plans
from partitioner.bundle.reader import MODELS
from partitioner.engines.request import input_name
from partitioner.model.graph import branches, name_of, origin
from partitioner.planning.blocks import CPU, CUDA, TENSORRT, Block, every_block
from partitioner.planning.coverage import kernel_settings
from partitioner.planning.partition import Partition


def describe(job: Job, partition: Partition, outcomes: Mapping[Block, Built] | None) -> plans.Plan:
    """Without outcomes the plan is a dry run, and names no file."""
    model, options, fact = job.model, job.options, job.subgraphs.analysis.fact
    ids = dict(
        zip(every_block(partition.blocks), (f"b{n}" for n in itertools.count()), strict=False)
    )
    blocks = [_block(job, block, ids, outcomes) for block in partition.blocks]
    edges = [value for block in ids for value in (*block.inputs, *block.outputs)]
    tensors = {
        name_of(value): plans.Tensor(
            str(fact(value).kind), (span := fact(value).shape_range) and span[1], fact(value).nbytes
        )
        for value in (*model.graph.inputs, *edges)
    }
    flat = list(plans.all_blocks(blocks))
    flops = sum(block.flops for block in flat)
    on_gpu = sum(block.flops for block in flat if block.device != CPU)
    moved = _transfers(blocks, [port.name for port in model.signature.outputs], set(), set())
    crossing = {name for block in flat for name in block.inputs} - {
        port.name for port in model.signature.inputs
    }
    notes = list(dict.fromkeys(model.notes))
    if all(block.device == CPU for block in flat):
        declined = any(
            rejection.reason == "unprofitable" for rejection in partition.fallbacks.values()
        )
        notes.append(
            "nothing is worth offloading: the model is predicted to run fastest on the CPU; "
            "--strategy fewest offloads it anyway"
            if declined
            else "nothing can be offloaded, so the whole model runs on the CPU"
        )
    return plans.Plan(
        format=plans.FORMAT,
        producer=f"partitioner {partitioner.__version__}",
        blocks=blocks,
        fallbacks=[
            plans.Fallback(name_of(node), node.op_type, why.reason.value, why.detail)
            for node, why in partition.fallbacks.items()
        ],
        summary=plans.Summary(
            engines=partition.engines,
            engine_lower_bound=len(partition.witnesses),
            gpu_flop_share=on_gpu / flops
            if flops
            else float(all(block.device != CPU for block in flat) and bool(flat)),
            transfer_bytes=sum(tensors[name].bytes for name in moved),
            cache_hits=sum(built.outcome.cached for built in (outcomes or {}).values()),
            transfers=len(moved),
            boundary_bytes=sum(tensors[name].bytes for name in crossing),
            predicted_latency_us=partition.predicted_ns / 1e3,
            predicted_cpu_latency_us=partition.cpu_ns / 1e3,
        ),
        signature=model.signature,
        input_ranges={name: given.shapes for name, given in job.ranges.items()},
        tensors=tensors,
        origins={
            name_of(node): source[0]
            for block in ids
            for node in block.nodes
            if (source := origin(node))
        },
        lower_bound_path=_names(partition.witnesses),
        settings=plans.Settings(
            strategy=options.strategy,
            precision=options.precision,
            dequantize=options.dequantize,
            tf32=options.tf32,
            device_profile=job.planner.profile.source,
            strict_nans=model.tests_for_nan,
        ),
        toolchain=job.service.toolchain,
        notes=notes,
    )


def _names(items: Iterable[ir.Value | ir.Node]) -> list[str]:
    return [name_of(item) for item in items]


def _block(
    job: Job, block: Block, ids: dict[Block, str], outcomes: Mapping[Block, Built] | None
) -> plans.Block:
    own = [node for node in block.nodes if node not in block.copied]
    entry = plans.Block(
        id=ids[block],
        device=block.device,  # type: ignore[arg-type]
        nodes=_names(own),
        ops=[node.op_type for node in own],
        copied_nodes=_names(node for node in block.nodes if node in block.copied),
        inputs=_names(block.inputs),
        outputs=_names(block.outputs),
    )
    if block.branches:
        (node,) = block.nodes
        assert node.inputs[0] is not None
        entry.condition = node.inputs[0].name
        for blocks, body in zip(block.branches, branches(node), strict=True):
            results = [body.outputs[node.outputs.index(value)] for value in block.outputs]
            entry.branches.append(
                plans.Branch([_block(job, b, ids, outcomes) for b in blocks], _names(results))
            )
        return entry
    entry.flops = min(sum(job.planner.work(node)[0] for node in own), 2**62)
    entry.model = None if outcomes is None else f"{MODELS}/{entry.id}.onnx"
    if block.device != CPU:
        entry.ranges = job.subgraphs.shape_ranges(block.inputs)
        fact = job.subgraphs.analysis.fact
        entry.range_basis = {
            name_of(v): "sampled" if fact(v).sampled else "proven" for v in block.inputs
        }
    if block.device == CUDA:
        entry.kernel = kernel_settings(job.subgraphs, block.nodes[0])
    if block.device == TENSORRT:
        entry.value_ranges = job.subgraphs.value_ranges(block.inputs)
        entry.float32_nodes = {
            name_of(node): job.float32[node] for node in own if node in job.float32
        }
        if outcomes is None:
            entry.check_note = "a dry run builds no engine"
        else:
            record(entry, outcomes[block])
    return entry


def record(block: plans.Block, built: Built) -> None:
    """Note in the plan what the builder made of a block, and what the check found."""
    outcome, verdict = built
    block.checked, block.check_note = verdict.checked, verdict.note
    block.engine, block.capturable = outcome.engine, outcome.reply.capturable
    block.shape_inputs = [
        name
        for index, name in enumerate(block.inputs)
        if input_name(index) in outcome.reply.shape_inputs
    ]


def _transfers(
    blocks: list[plans.Block], outputs: list[str], on_gpu: set[str], away: set[str]
) -> list[str]:
    """The tensors copied in one call. Both branches of an If count. `away` are not on the host."""
    moved: list[str] = []
    on_gpu, away = set(on_gpu), set(away)

    def fetch(names: Iterable[str]) -> None:
        for name in names:
            if name in away:
                away.remove(name)
                moved.append(name)

    for block in blocks:
        if block.branches:
            fetch([block.condition or ""])
            for branch in block.branches:
                moved += _transfers(branch.blocks, branch.outputs, on_gpu, away)
        elif block.device == CPU:
            fetch(block.inputs)
        else:
            fetch(block.shape_inputs)
            moved += [
                name
                for name in block.inputs
                if name not in on_gpu and name not in block.shape_inputs
            ]
            on_gpu.update(set(block.inputs).difference(block.shape_inputs), block.outputs)
            away.update(block.outputs)
    fetch(outputs)
    return moved
