"""Finds the node that makes a block fail, so that the failure costs that node and no more."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from partitioner.build.job import Job
from partitioner.build.progress import log
from partitioner.planning.blocks import TENSORRT, Block
from partitioner.planning.shapes.size import origins
from partitioner.planning.verdicts import Reason, Rejection

_NAMED_SUSPECTS = 3


@dataclass(frozen=True)
class Failure:
    reason: Reason
    words: str
    blamed: ir.Node | None = None  # by the parser, which is exact
    named: Sequence[ir.Node] = ()  # in the builder's message, which is only a hint


Attempt = Callable[[Block], Failure | None]


def diagnose(job: Job, block: Block, failure: Failure, attempt: Attempt) -> dict[ir.Node, Rejection]:
    """At least one node of the block, each with its reason. Nothing is changed."""
    analysis = job.subgraphs.analysis
    guilty = failure.blamed
    if failure.reason == Reason.BUILD_FAILED:
        # A size computed from data is cut where it arises, so the nodes behind it can stay.
        sources = [node for node in block.nodes if analysis.sized_by_data(node)]
        if guilty is not None and guilty not in sources:
            felt = _origins(job, [value for value in guilty.inputs if value is not None])
            sources = [node for node in sources if felt & _origins(job, node.outputs)]
        elif guilty is None:
            own = {value for node in block.nodes for value in node.outputs}
            sources = [node for node in sources if not own.isdisjoint(_origins(job, node.outputs))]
        if sources and guilty not in sources:
            words = f"its size is computed from data, and the engine failed with it: {failure.words}"
            return dict.fromkeys(sources, Rejection(Reason.DATA_DEPENDENT, words))
    if guilty is None and len(block.nodes) > 1:
        for node in failure.named[:_NAMED_SUSPECTS]:
            if alone := _fails_alone(job, block, node):
                return alone
        log.info("Narrowing a failure among %d nodes: %s", len(block.nodes), failure.words)
        guilty, failure = _first_failing(job, block, failure, attempt)
        if failure.reason == Reason.BUILD_FAILED and (alone := _fails_alone(job, block, guilty)):
            return alone
    return {guilty or block.nodes[0]: Rejection(failure.reason, failure.words)}


def apply(job: Job, verdicts: dict[ir.Node, Rejection]) -> None:
    """A node that was halved gets another chance in float32 before it goes to the CPU."""
    for node, rejection in verdicts.items():
        if job.is_halved(node) and rejection.reason != Reason.DATA_DEPENDENT:
            job.float32[node] = rejection.detail
        else:
            log.info("Moving %r (%s) to the CPU: %s", node.name, node.op_type, rejection.detail)
            job.planner.marker.reject(node, rejection)


def _origins(job: Job, values: Sequence[ir.Value]) -> frozenset[object]:
    return origins(size for value in values for size in job.subgraphs.analysis.fact(value).shape or ())


def _fails_alone(job: Job, block: Block, node: ir.Node) -> dict[ir.Node, Rejection]:
    """The node and all like it, if it cannot be built even by itself."""
    probe = job.planner.marker.probe
    if not probe(node, build=True):
        return {}
    alike = [other for other in block.nodes if other.op_type == node.op_type and probe.signature(other) == probe.signature(node)]
    return {other: Rejection(Reason.BUILD_FAILED, probe(other, build=True) or "") for other in alike}


def _first_failing(job: Job, block: Block, failure: Failure, attempt: Attempt) -> tuple[ir.Node, Failure]:
    """The last node of a prefix that fails, while the prefix before it does not."""
    failures = {len(block.nodes): failure}

    def fails(count: int) -> bool:
        nodes = block.nodes[:count]
        later = {*block.outputs, *(value for node in block.nodes[count:] for value in job.subgraphs.reads(node))}
        outputs = [value for node in nodes for value in node.outputs if value in later]
        found = attempt(Block(TENSORRT, nodes, inputs=job.subgraphs.inputs(nodes), outputs=outputs))
        if found is not None:
            failures[count] = found
        return found is not None

    count = bisect_left(range(len(block.nodes)), True, lo=1, key=fails)
    return block.nodes[count - 1], failures[count]
