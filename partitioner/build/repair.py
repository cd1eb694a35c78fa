"""Finds the node that makes a block fail, so that the failure costs that node and no more."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from partitioner.build.job import Job
from partitioner.build.progress import log
from partitioner.planning.blocks import TENSORRT, Block
from partitioner.planning.shapes.size import origins
from partitioner.planning.verdicts import Reason, Rejection

_SUSPECTS = 8
_NEAREST = 12


@dataclass(frozen=True)
class Failure:
    reason: Reason
    words: str
    blamed: ir.Node | None = None  # by the parser, which is exact
    named: Sequence[ir.Node] = ()  # in the builder's message, which is only a hint
    wrong: Mapping[ir.Node, str] = field(default_factory=dict)  # by the check, which is exact


Attempt = Callable[[Block], Failure | None]


def diagnose(
    job: Job, block: Block, failure: Failure, attempt: Attempt
) -> dict[ir.Node, Rejection]:
    """At least one node of the block, each with its reason. Nothing is changed."""
    if failure.wrong:
        return {node: Rejection(failure.reason, words) for node, words in failure.wrong.items()}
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
            words = (
                f"its size is computed from data, and the engine failed with it: {failure.words}"
            )
            return dict.fromkeys(sources, Rejection(Reason.DATA_DEPENDENT, words))
    if guilty is not None or len(block.nodes) == 1:
        node = guilty or block.nodes[0]
        by_data = failure.reason == Reason.BUILD_FAILED and analysis.sized_by_data(node)
        return {
            node: Rejection(Reason.DATA_DEPENDENT if by_data else failure.reason, failure.words)
        }

    # Small trials around likely nodes cost far less than a search over prefixes of the block.
    words = failure.words.lower()
    mentioned = [
        node for node in block.nodes if len(node.op_type) > 3 and node.op_type.lower() in words
    ]
    suspects = [*failure.named[:_SUSPECTS], *(mentioned if len(mentioned) <= _SUSPECTS else ())]
    if found := _confirmed(job, block, suspects, attempt, {}):
        return found
    log.info("Narrowing a failure among %d nodes: %s", len(block.nodes), failure.words)
    guilty, failure = _first_failing(job, block, failure, attempt, suspects)
    alike = [
        node for node in block.nodes if _context(node) == _context(guilty) and node is not guilty
    ]
    return _confirmed(
        job, block, alike, attempt, {guilty: Rejection(failure.reason, failure.words)}
    )


def apply(job: Job, verdicts: dict[ir.Node, Rejection]) -> None:
    """A node that was halved gets another chance in float32 before it goes to the CPU."""
    for node, rejection in verdicts.items():
        if job.is_halved(node) and rejection.reason != Reason.DATA_DEPENDENT:
            job.float32[node] = rejection.detail
        else:
            log.info("Moving %r (%s) to the CPU: %s", node.name, node.op_type, rejection.detail)
            job.planner.marker.reject(node, rejection)


def _origins(job: Job, values: Sequence[ir.Value]) -> frozenset[object]:
    return origins(
        size for value in values for size in job.subgraphs.analysis.fact(value).shape or ()
    )


def _context(node: ir.Node) -> list[str]:
    sources = [
        None if v is None or v.const_value is not None else v.producer() for v in node.inputs
    ]
    return [other.op_type if other else "" for other in (node, *sources)]


def _part(job: Job, block: Block, nodes: list[ir.Node]) -> Block:
    own = set(nodes)
    later = {
        *block.outputs,
        *(v for node in block.nodes if node not in own for v in job.subgraphs.reads(node)),
    }
    outputs = [value for node in nodes for value in node.outputs if value in later]
    return Block(TENSORRT, nodes, inputs=job.subgraphs.inputs(nodes), outputs=outputs)


def _confirmed(
    job: Job,
    block: Block,
    suspects: Sequence[ir.Node],
    attempt: Attempt,
    known: dict[ir.Node, Rejection],
) -> dict[ir.Node, Rejection]:
    """The `known` nodes, and each suspect that makes its nearest ancestors fail."""
    position = {node: index for index, node in enumerate(block.nodes)}
    found = dict(known)
    for tried, suspect in enumerate(dict.fromkeys(suspects)):
        if tried - len(found) >= 2 * _SUSPECTS:
            break
        near: list[ir.Node] = []
        edge = [position[suspect]]
        while edge and len(near) < _NEAREST:  # the latest first, which keeps the set convex
            near.append(node := block.nodes[edge.pop()])
            sources = (value.producer() for value in job.subgraphs.reads(node))
            edge = sorted(
                {*edge, *(position[s] for s in sources if s in position and s not in found)}
            )
        near.reverse()
        failure = attempt(_part(job, block, near))
        if failure is not None and (
            len(near) == 1 or attempt(_part(job, block, near[:-1])) is None
        ):
            found[suspect] = Rejection(failure.reason, failure.words)
    return found


def _first_failing(
    job: Job, block: Block, failure: Failure, attempt: Attempt, suspects: Sequence[ir.Node]
) -> tuple[ir.Node, Failure]:
    """The last node of a prefix that fails, while the prefix before it does not."""
    failures = {len(block.nodes): failure}

    def fails(count: int) -> bool:
        found = attempt(_part(job, block, block.nodes[:count]))
        if found is not None:
            failures[count] = found
        return found is not None

    low, high = 1, len(block.nodes)  # the answer lies between these
    for count in sorted({block.nodes.index(node) + 1 for node in suspects}):
        if count == high or fails(count):
            low, high = (low, count - 1) if count > low and fails(count - 1) else (count, count)
            break
        low = count + 1
    count = bisect_left(range(high), True, lo=low, key=fails)
    return block.nodes[count - 1], failures[count]
