"""What would make a plan better, found by planning again."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from partitioner.build.job import Job, prepare
from partitioner.bundle.format import Advice
from partitioner.model.graph import bodies
from partitioner.planning.partition import Partition
from partitioner.planning.verdicts import Reason

_GROUPS = 3
_CHOICES = (Reason.UNPROFITABLE, Reason.SMALL_BLOCK, Reason.CONSTANT)
_QUANTISED = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"})
_WORTH_SAYING = 0.02  # of the predicted latency


def advise(job: Job, current: Partition) -> list[Advice]:
    """The largest predicted gain first."""
    found = []
    for words, other in _alternatives(job, current):
        gain = current.predicted_ns - other.predicted_ns
        if gain > _WORTH_SAYING * current.predicted_ns:
            count = (
                f"{current.engines} engine{'s become' if current.engines != 1 else ' becomes'} "
                f"{other.engines}"
            )
            effect = (
                count
                if other.engines != current.engines
                else f"a call is {gain / current.predicted_ns:.0%} shorter"
            )
            if current.engines and not other.engines:
                effect = "the whole model stays on the CPU"
            found.append(Advice(f"{words}, {effect}", other.engines, gain / 1e3))
    return sorted(found, key=lambda advice: -advice.predicted_gain_us)


def _alternatives(job: Job, current: Partition) -> Iterator[tuple[str, Partition]]:
    options, planner = job.options, job.planner
    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node, rejection in current.fallbacks.items():
        if rejection.reason not in _CHOICES and not bodies(node):
            groups[node.op_type].append(node)
    for op, nodes in sorted(groups.items(), key=lambda item: -len(item[1]))[:_GROUPS]:
        subject = f"this {op} node" if len(nodes) == 1 else f"these {len(nodes)} {op} nodes"
        yield f"with {subject} on the GPU", planner(set(nodes))

    def changed(**changes: object) -> Partition:
        return dataclasses.replace(planner, options=dataclasses.replace(options, **changes))()  # type: ignore[arg-type]

    if options.strategy != "auto":
        yield "with --strategy auto", changed(strategy="auto")
    if not options.kernels and any(map(planner.has_kernel, current.fallbacks)):
        yield "with --kernels", changed(kernels=True)
    if not options.dequantize and not _QUANTISED.isdisjoint(groups):
        other = prepare(
            job.source, dataclasses.replace(options, dequantize=True), job.service, quiet=True
        )
        yield "with --dequantize", other.planner()
