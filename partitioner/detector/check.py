"""The plan checker. It shares no logic with the strategies: it only reads the raw graph."""

from __future__ import annotations

from partitioner.detector.dag import HOST, Dag, Grouping, Mask
from partitioner.errors import InternalError


def check_grouping(dag: Dag, marked: Mask, grouping: Grouping) -> None:
    """Raise unless the blocks can run in their order, and respect every mark and cut.

    No read runs from a later block to an earlier one, so the blocks are convex and acyclic.
    """
    block, is_engine = grouping.block.tolist(), grouping.is_engine.tolist()
    if len(block) != dag.size or set(block) != set(range(len(is_engine))):
        raise InternalError("a node has no block, or a block has no node")
    for node, supported in enumerate(marked.tolist()):
        if is_engine[block[node]] and not supported:
            raise InternalError(f"node {node} is in an engine but is not supported")
    columns = (dag.producer[dag.tensor], dag.reader, dag.cut, dag.engine_cut)
    for writer, reader, cut, engine_cut in zip(*(c.tolist() for c in columns), strict=True):
        if writer == HOST:
            continue
        if block[writer] > block[reader]:
            raise InternalError(f"node {reader} runs before node {writer}, whose output it reads")
        if block[writer] == block[reader] and (engine_cut if is_engine[block[writer]] else cut):
            raise InternalError(f"one block spans the cut between nodes {writer} and {reader}")
