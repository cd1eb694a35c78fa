"""Blocks of nodes, and the values on their edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from partitioner.errors import InternalError
from partitioner.planning.subgraph import Subgraphs

TENSORRT, CUDA, CPU = "tensorrt", "cuda", "cpu"


@dataclass(eq=False)
class Block:
    device: str
    nodes: list[ir.Node]  # in an order in which they can run, copies included
    copied: set[ir.Node] = field(default_factory=set)  # repeated here; their home is elsewhere
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)
    branches: list[list[Block]] = field(default_factory=list)  # of an If that the host decides


def every_block(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        for branch in block.branches:
            yield from every_block(branch)


def repeat_cheap_nodes(
    blocks: Sequence[Block],
    subgraphs: Subgraphs,
    may_repeat: Callable[[ir.Node, Block], bool],
    position: dict[ir.Node, int],
) -> None:
    """Compute constants and shape arithmetic where they are read, instead of passing them across.

    A Shape is repeated only in a block that already has its operand.
    """
    producer = {value: node for node in position for value in node.outputs}
    for block in blocks:
        pending = subgraphs.inputs(block.nodes)
        present, seen = set(pending), set(pending)
        while pending:
            node = producer.get(pending.pop())
            if node is None or node in block.copied or not may_repeat(node, block):
                continue
            reads = [value for value in subgraphs.reads(node) if value.const_value is None]
            if node.op_type in ("Shape", "Size") and not present.issuperset(reads):
                continue
            block.copied.add(node)
            pending += [value for value in reads if value not in seen]
            seen.update(reads)
        block.copied.difference_update(block.nodes)
        if block.copied:
            block.nodes = sorted([*block.nodes, *block.copied], key=position.__getitem__)


def wire(blocks: Sequence[Block], outputs: Sequence[ir.Value], subgraphs: Subgraphs) -> list[Block]:
    """Set each block's edges, and drop the nodes and blocks that copies have made needless."""
    needed = set(outputs)
    for block in reversed(blocks):
        own = [node for node in block.nodes if node not in block.copied]
        block.outputs = [value for node in own for value in node.outputs if value in needed]
        live, kept = set(block.outputs), []
        for node in reversed(block.nodes):
            if not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(subgraphs.reads(node))
        block.nodes = kept[::-1]
        block.copied.intersection_update(kept)
        block.inputs = subgraphs.inputs(block.nodes)
        needed.update(block.inputs)
    homes = {node for block in blocks for node in block.nodes if node not in block.copied}
    for block in blocks:
        homeless = block.copied - homes
        homes |= homeless
        block.copied -= homeless
    return [block for block in blocks if block.nodes]


def audit(
    blocks: Sequence[Block], graph: ir.Graph, outer: Iterable[ir.Value], subgraphs: Subgraphs
) -> None:
    """Step through the finished blocks as a run would, and raise if anything is missing."""
    available, homes = set(outer), []
    for block in blocks:
        if missing := [value.name for value in block.inputs if value not in available]:
            raise InternalError(f"a block runs before {missing} exist")
        local = set(block.inputs)
        for node in block.nodes:
            if any(v not in local and v.const_value is None for v in subgraphs.reads(node)):
                raise InternalError(f"node {node.name!r} reads a value that its block lacks")
            local.update(node.outputs)
        for value in (*block.inputs, *block.outputs) if block.device != CPU else ():
            if subgraphs.analysis.fact(value).shape_range is None:
                raise InternalError(
                    f"{value.name!r} has no range, but is on the edge of a GPU block"
                )
        available.update(value for value in block.outputs if value in local)
        homes += [node for node in block.nodes if node not in block.copied]
    if (
        len(homes) != len(graph)
        or set(homes) != set(graph)
        or not available.issuperset(graph.outputs)
    ):
        raise InternalError("the blocks do not hold each node once, or do not write every output")
