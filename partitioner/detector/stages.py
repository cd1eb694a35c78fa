"""The fewest engines, by stages.

The stage of a marked node is the most separate marked runs on any path that ends in it. A path
with k runs needs k engines, so the highest stage is a lower bound, and one engine per stage
reaches it. An unmarked node of stage s runs after engine s and before engine s + 1, so the blocks
are acyclic by construction. Stages cost O(V + E).

A node may sit anywhere between its earliest and latest stage. Minimum cuts choose the place that
leaves the fewest bytes crossing. They settle one bit of every node's stage at a time, from the
highest, so k stages cost log k maximum flows over only the nodes that can still move.
"""

from __future__ import annotations

import heapq

import numpy as np

from partitioner.detector.dag import Dag, Grouping, Ints, Mask
from partitioner.detector.flow import SINK, SOURCE, UNCUTTABLE, FlowNetwork
from partitioner.detector.order import topological_order


def lower_bound(dag: Dag, marked: Mask) -> list[int]:
    """Return one marked node for each engine that any plan needs.

    A single path visits them in order, and leaves the marked nodes or meets a cut between each two.
    """
    edges, gap = dag.edges, _gaps(dag, marked)
    stage = _longest_paths(marked.astype(np.int64), edges.source, edges.target, gap)
    tight = stage[edges.source] + gap == stage[edges.target]
    parent = np.full(dag.size, -1)
    parent[edges.target[tight]] = edges.source[tight]
    witnesses: dict[int, int] = {}
    node = int(np.argmax(stage)) if marked.any() else -1
    while node >= 0:
        if marked[node]:
            witnesses[int(stage[node])] = node
        node = int(parent[node])
    return list(witnesses.values())[::-1]


def fewest(dag: Dag, marked: Mask, weight: Ints | None = None) -> Grouping:
    """Offload every marked node in the fewest engines, with the least `weight` leaving blocks.

    The weight of a tensor defaults to its bytes.
    """
    edges, gap = dag.edges, _gaps(dag, marked)
    early = _longest_paths(marked.astype(np.int64), edges.source, edges.target, gap)
    last = int(early.max(initial=0))
    after = _longest_paths(np.zeros_like(early), edges.target[::-1], edges.source[::-1], gap[::-1])
    windows = _StageWindows(dag, gap, early, last - after)
    # A tensor that changes device, or that the model returns, leaves its block in every plan.
    changes_device = marked[edges.source] != marked[edges.target]
    paid = dag.is_output | dag.tensors_with(changes_device | (gap > 0) | edges.cut)
    cost = np.where(paid, 0, np.maximum(dag.nbytes if weight is None else weight, 1))
    for bit in reversed(range(last.bit_length())):
        windows.settle(bit, cost)
    return number_blocks(dag, marked, 2 * windows.early - marked, np.zeros_like(early))


def group_around_engines(dag: Dag, engine: Ints) -> Grouping:
    """Complete a choice of engines with CPU blocks; `engine` labels each node, or is -1."""
    marked, edges = engine >= 0, dag.edges
    label = np.where(marked, engine, -1 - np.arange(dag.size))  # each CPU node stands alone
    labels, unit = np.unique(label, return_inverse=True)
    before: list[list[int]] = [[] for _ in labels]
    sources, targets = unit[edges.source].tolist(), unit[edges.target].tolist()
    for source, target in zip(sources, targets, strict=True):
        if source != target:
            before[target].append(source)
    is_engine = (labels >= 0).tolist()
    depth = [0] * len(labels)
    for vertex in topological_order(before):
        depth[vertex] = max((depth[u] for u in before[vertex]), default=0) + is_engine[vertex]
    return number_blocks(dag, marked, 2 * np.array(depth, np.int64)[unit] - marked, engine)


def split(dag: Dag, grouping: Grouping, isolated: Mask) -> Grouping:
    """Divide the CPU blocks so that no block mixes `isolated` nodes with others."""
    edges = dag.edges
    inside = grouping.block[edges.source] == grouping.block[edges.target]
    source, target = edges.source[inside], edges.target[inside]
    gap = (isolated[source] != isolated[target]).astype(np.int64)
    part = _longest_paths(isolated.astype(np.int64), source, target, gap)
    return number_blocks(dag, grouping.offloaded, grouping.block, part)


def _gaps(dag: Dag, marked: Mask) -> Ints:
    """Return 1 for each edge whose target must be in a later stage than its source, else 0."""
    edges = dag.edges
    return (marked[edges.target] & (~marked[edges.source] | edges.engine_cut)).astype(np.int64)


def _longest_paths(start: Ints, source: Ints, target: Ints, gap: Ints) -> Ints:
    """Return each node's longest path. Edges into a node must be listed before those out of it."""
    length = start.tolist()
    for u, v, step in zip(source.tolist(), target.tolist(), gap.tolist(), strict=True):
        if length[u] + step > length[v]:
            length[v] = length[u] + step
    return np.array(length, np.int64)


def number_blocks(dag: Dag, marked: Mask, level: Ints, part: Ints) -> Grouping:
    """Make one block per (level, part), in that order, divided where it would span a cut."""
    edges = dag.edges
    block = _rank(level, part)
    inside = block[edges.source] == block[edges.target]
    if (edges.cut & inside).any():
        gap = edges.cut[inside].astype(np.int64)
        source, target = edges.source[inside], edges.target[inside]
        block = _rank(block, _longest_paths(np.zeros_like(block), source, target, gap))
    is_engine = np.zeros(int(block.max(initial=-1)) + 1, bool)
    is_engine[block] = marked
    return Grouping(block, is_engine)


def _rank(major: Ints, minor: Ints) -> Ints:
    """Return the dense rank of each (major, minor) pair."""
    key = major * (int(minor.max(initial=0)) + 2) + minor + 1
    return np.unique(key, return_inverse=True)[1]


class _StageWindows:
    """The earliest and latest stage still open to each node."""

    def __init__(self, dag: Dag, gap: Ints, early: Ints, late: Ints) -> None:
        self.early, self._late = early, late
        self._dag, self._gap = dag, gap
        edges = dag.edges
        self._forward = _BoundPropagator(dag.size, edges.source, edges.target, gap, 1)
        self._backward = _BoundPropagator(dag.size, edges.target, edges.source, gap, -1)

    def settle(self, bit: int, cost: Ints) -> None:
        """Decide this bit of every stage. The higher bits are decided already."""
        early, late, edges = self.early, self._late, self._dag.edges
        free = early >> bit != late >> bit
        if not free.any():
            return
        network = FlowNetwork()
        vertex = np.where(early >> bit & 1, SINK, SOURCE)
        vertex[free] = network.vertices(int(free.sum()))
        near = early[edges.source] >> (bit + 1) == early[edges.target] >> (bit + 1)
        ordered = near & free[edges.source] & free[edges.target]
        network.connect(vertex[edges.target[ordered]], vertex[edges.source[ordered]], UNCUTTABLE)

        at_stake = self._dag.tensors_with(free[edges.source] | free[edges.target]) & (cost > 0)
        at_stake &= ~self._dag.tensors_with(late[edges.source] < early[edges.target])
        # A tensor is paid for once: it reaches its readers through one vertex of its own.
        hub = np.zeros_like(cost)
        hub[at_stake] = network.vertices(int(at_stake.sum()))
        network.connect(vertex[self._dag.producer[at_stake]], hub[at_stake], cost[at_stake])
        reads = at_stake[edges.tensor]
        tensor = edges.tensor[reads]
        network.connect(hub[tensor], vertex[edges.target[reads]], cost[tensor])

        sooner = network.source_side()[vertex]
        boundary = late >> bit << bit
        late[free & sooner] = boundary[free & sooner] - 1
        early[free & ~sooner] = boundary[free & ~sooner]
        self._forward.propagate(early)
        self._backward.propagate(late)


class _BoundPropagator:
    """Restores `sign * bound[head] >= sign * bound[tail] + gap`, visiting only what changes."""

    def __init__(self, size: int, tail: Ints, head: Ints, gap: Ints, sign: int) -> None:
        order = np.argsort(tail, kind="stable")
        self._tail, self._head, self._gap, self._sign = tail[order], head[order], gap[order], sign
        self._first = np.searchsorted(self._tail, np.arange(size + 1))

    def propagate(self, bound: Ints) -> None:
        sign, first = self._sign, self._first
        violated = sign * bound[self._head] < sign * bound[self._tail] + self._gap
        queue = np.unique(sign * self._tail[violated]).tolist()
        while queue:
            node = sign * heapq.heappop(queue)
            node_bound = sign * bound.item(node)
            for edge in range(first.item(node), first.item(node + 1)):
                head, least = self._head.item(edge), node_bound + self._gap.item(edge)
                if sign * bound.item(head) < least:
                    bound[head] = sign * least
                    heapq.heappush(queue, sign * head)
