"""The summary that `plan`, `build` and `inspect` end with."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from partitioner.bundle.format import Block, Fallback, Plan, all_blocks
from partitioner.engines.packages import version_of
from partitioner.engines.targets import PORTABLE
from partitioner.report.text import byte_size, duration, print_table, printable
from partitioner.schema.reasons import Reason
from partitioner.tensors.ranges import range_text

_BLOCKS_SHOWN = 60
_OPS_SHOWN = 4
_EXAMPLES = 3


def print_plan(plan: Plan, *, blocks: bool) -> None:
    if blocks and plan.blocks:
        flat = list(all_blocks(plan.blocks))
        total = sum(block.flops for block in flat) or 1
        rows = [_block_row(plan, block, total) for block in flat[:_BLOCKS_SHOWN]]
        headings = ["Block", "Device", "Nodes", "FLOPs", "In", "Out", "Operators"]
        print_table(headings, rows, range(2, 6))
        if len(flat) > _BLOCKS_SHOWN:
            print(f"and {len(flat) - _BLOCKS_SHOWN} more blocks; --json lists them all")
        print()
    for line in _summary_lines(plan):
        print(printable(line))


def print_origin(plan: Plan) -> None:
    """Print what a bundle was built from, for which shapes, and with what."""
    lines = [f"Source:     {plan.source or 'not recorded; build it again to record that'}"]
    lines.append(f"Built by:   {plan.producer} with {plan.toolchain}, in format {plan.format}")
    lines.append(
        f"Built for:  {plan.toolchain.gpu or plan.toolchain.target}, {plan.toolchain.platform}"
    )
    if (installed := version_of(plan.toolchain.flavour)) != plan.toolchain.version:
        found = f"has {installed}" if installed else "lacks that TensorRT"
        lines.append(f"            This installation {found}, so run `partitioner rebuild` first.")
    for number, ranges in enumerate(plan.profiles or [plan.input_ranges], 1):
        lines.append(f"Profile {number}:" if plan.profiles else "Inputs:")
        lines += [
            f"  {name}: {range_text(bounds) or 'a scalar'}" for name, bounds in ranges.items()
        ]
    print(*map(printable, lines), "", sep="\n")


def _block_row(plan: Plan, block: Block, total: int) -> list[str]:
    sizes = [
        byte_size(sum(plan.tensors[name].bytes for name in side))
        for side in (block.inputs, block.outputs)
    ]
    ops = _count_ops(block.ops)
    bodies = [", ".join(inner.id for inner in branch.blocks) for branch in block.branches]
    if block.loop is not None:
        trips = block.loop.trips
        ops = f"{block.ops[0]}: {trips:g} trip{'' if trips == 1 else 's'} of {bodies[0]}"
    elif bodies:
        ops = f"If: then {bodies[0]}; else {bodies[1]}"
    share = f"{block.flops / total:.1%}"
    return [block.id, block.device, str(len(block.nodes)), share, *sizes, ops]


def _summary_lines(plan: Plan) -> Iterator[str]:
    summary, flat = plan.summary, list(all_blocks(plan.blocks))
    cached = f", {summary.cache_hits} from the cache" if summary.cache_hits else ""
    yield f"Engines:    {summary.engines} (lower bound {summary.engine_lower_bound}){cached}"
    engines = [block for block in flat if block.backend.has_engine]
    yield from _size_lines(plan, flat)
    if plan.toolchain.target != PORTABLE:
        yield f"Target:     {plan.toolchain.target}"
    if plan.profiles:
        yield (
            f"Profiles:   {len(plan.profiles)}; {sum(bool(b.profiles) for b in engines)} of "
            f"{len(engines)} engines need several, and the figures below are for the first"
        )
    yield from _check_lines(engines)
    if kernels := sum(block.backend.runs_single_nodes and block.backend.on_gpu for block in flat):
        yield f"Kernels:    {kernels}"
    share = min(summary.gpu_flop_share, 0.999) if plan.fallbacks else summary.gpu_flop_share
    line = f"On the GPU: {share:.1%} of FLOPs"
    basis = "measured" if summary.cpu_measured else "estimated"
    if (offloaded := summary.offloaded_time_share) is not None:
        line += f", {min(offloaded, 0.999 if plan.fallbacks else 1):.1%} of the {basis} CPU time"
    yield line
    copied = byte_size(summary.transfer_bytes)
    yield f"Crossing:   {copied} in {summary.transfers} copies between host and GPU"
    yield (
        f"Predicted:  {duration(summary.predicted_latency_us)} a call, against "
        f"{duration(summary.predicted_cpu_latency_us)} on the CPU alone"
    )
    if summary.predicted_gains_us:
        gains = (
            f"{flag} would save {duration(gain)} ({gain / summary.predicted_latency_us:.0%})"
            if gain > 0
            else f"{flag} would save nothing"
            for flag, gain in summary.predicted_gains_us.items()
        )
        yield f"Precision:  {'; '.join(gains)}"
    yield f"From:       {plan.settings.device_profile}"
    if sampled := sum(b == "sampled" for block in flat for b in block.range_basis.values()):
        total = sum(len(block.ranges) for block in flat)
        yield f"Ranges:     {sampled} of {total} come from runs; the rest are proven"
    nodes = ((b, node, op) for b in flat for node, op in zip(b.nodes, b.ops, strict=True))
    if kept := [op for block, node, op in nodes if node in block.float32_nodes]:
        yield f"In float32: {_count_ops(kept)}"
    groups: dict[str, list[Fallback]] = defaultdict(list)
    for fallback in plan.fallbacks:
        groups[fallback.reason].append(fallback)
    yield f"CPU nodes:  {len(plan.fallbacks)}"
    for reason, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        yield f"  {reason} ({len(group)}): {_count_ops(fallback.op for fallback in group)}"
        first = {fallback.op: fallback for fallback in reversed(group)}
        examples = 1 if reason == Reason.UNPROFITABLE else _EXAMPLES
        for op, _ in Counter(fallback.op for fallback in group).most_common(examples):
            yield f"    {first[op].node}: {first[op].detail}"
    if plan.advice:
        yield "Advice, by predicted gain:"
        for advice in plan.advice:
            yield f"  {duration(advice.predicted_gain_us):>9}  {advice.text}"
    yield from (f"Note: {note}" for note in plan.notes)


def _size_lines(plan: Plan, blocks: list[Block]) -> Iterator[str]:
    summary = plan.summary
    if summary.weight_bytes is None:
        return
    parts = {
        "engines": summary.engine_bytes or 0,
        "weights for the CPU": summary.weight_bytes,
        "models": summary.model_bytes or 0,
    }
    listed = ", ".join(f"{byte_size(size)} of {what}" for what, size in parts.items() if size)
    yield f"Size:       {byte_size(sum(parts.values()))}: {listed or 'no block'}"
    if plan.borrowed:
        size = byte_size(sum(weight.length for weight in plan.borrowed.values()))
        files = sorted({weight.file for weight in plan.borrowed.values()})
        others = f" and {len(files) - 1} more" if len(files) > 1 else ""
        yield f"  lean:     {size} of weights stay in {files[0]}{others}, which it needs"
    holders = sorted(filter(_block_bytes, blocks), key=_block_bytes, reverse=True)
    if len(holders) > 1:
        yield f"  largest:  {', '.join(map(_describe_block_bytes, holders[:_EXAMPLES]))}"
    if summary.repeated_bytes:
        size = byte_size(summary.repeated_bytes)
        yield f"  repeated: {size} of the engines, since each holds all the weights that it reads"
    if summary.original_bytes:
        size = byte_size(summary.original_bytes)
        yield f"  original: {size} of the weights serve only calls that feed an initializer"


def _block_bytes(block: Block) -> int:
    return (block.engine_bytes or 0) + (block.weight_bytes or 0)


def _describe_block_bytes(block: Block) -> str:
    parts = {"engine": block.engine_bytes, "weights": block.weight_bytes}
    sizes = ", ".join(f"{what} {byte_size(size)}" for what, size in parts.items() if size)
    return f"{block.id} ({sizes})"


def _check_lines(engines: list[Block]) -> Iterator[str]:
    groups: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    for block in engines:
        groups[block.checked, block.check_note].append(block.id)
    for (checked, note), ids in groups.items():
        count = f"{len(ids)} of {len(engines)}"
        if checked == "none":
            yield f"Unchecked:  {count} ({', '.join(ids)}): {note}"
        elif checked == "gpu":
            yield f"Checked:    {count} on the GPU, {note}"
        else:
            yield f"Checked:    {count} by TensorRT's parsed network, on the CPU, {note}"


def _count_ops(ops: Iterable[str]) -> str:
    """List the commonest operators with their counts, as in "3 Conv, Relu"."""
    counts = Counter(ops)
    shown = [op if count == 1 else f"{count} {op}" for op, count in counts.most_common(_OPS_SHOWN)]
    return ", ".join(shown) + (", ..." if len(counts) > _OPS_SHOWN else "")
