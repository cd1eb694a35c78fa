"""Minimum s-t cuts on SciPy's maximum flow, whose capacities wrap silently at 32 bits."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, maximum_flow

from partitioner.detector.dag import Ints, Mask
from partitioner.errors import InternalError

SOURCE, SINK = 0, 1
UNCUTTABLE = -1

_INFINITY = 2**30 - 1
_FINITE_TOTAL = 2**29  # leaves room for every arc to be rounded up
_BATCH = 4000  # vertices


class Network:
    """Arcs between numbered vertices, of which the first two are the source and the sink."""

    def __init__(self) -> None:
        self._size = 2
        self._arcs: list[tuple[Ints, Ints, Ints]] = []

    def vertices(self, count: int) -> Ints:
        self._size += count
        return np.arange(self._size - count, self._size)

    def connect(self, tail: Ints | int, head: Ints | int, weight: Ints | int) -> None:
        """Charge `weight` for each tail on the source side whose head is on the sink side."""
        tails, heads, weights = np.broadcast_arrays(tail, head, weight)
        # An arc between the terminals costs the same in every cut.
        useful = (tails != heads) & (tails != SINK) & (heads != SOURCE) & (weights != 0)
        useful &= (tails != SOURCE) | (heads != SINK)
        self._arcs.append((tails[useful], heads[useful], weights[useful]))

    def source_side(self) -> Mask:
        """The smallest source side of a minimum cut: unique, however vertices are numbered."""
        tail, head, weight = (np.concatenate(part) for part in zip(*self._arcs, strict=True))
        inner = (tail > SINK) & (head > SINK)
        links = (np.ones(int(inner.sum()), bool), (tail[inner], head[inner]))
        part = connected_components(csr_array(links, shape=(self._size,) * 2), directed=False)[1]
        owner = part[np.maximum(tail, head)]
        # Each independent part is fitted into 30 bits by itself, which keeps its precision.
        finite = np.maximum(weight, 0)
        divisor = (np.bincount(owner, finite) // _FINITE_TOTAL).astype(np.int64) + 1
        capacity = np.where(weight == UNCUTTABLE, _INFINITY, -(-finite // divisor[owner]))

        # Each phase of the flow visits every vertex that it is given, so the parts that need few
        # phases must not wait for those that need many.
        batch = (np.cumsum(np.bincount(part)) // _BATCH)[owner]
        order = np.argsort(batch, kind="stable")
        side = np.zeros(self._size, bool)
        for arcs in np.split(order, np.flatnonzero(np.diff(batch[order])) + 1):
            ends = np.concatenate([[SOURCE, SINK], tail[arcs], head[arcs]])
            vertices, local = np.unique(ends, return_inverse=True)
            tails, heads = np.split(local[2:], 2)
            network = csr_array((capacity[arcs], (tails, heads)), shape=(len(vertices),) * 2)
            side[vertices] = _source_side(network)
        return side


def _source_side(network: csr_array) -> Mask:
    network.data = np.minimum(network.data, _INFINITY)  # parallel arcs have been summed
    capacity = network.astype(np.int32)
    flow = maximum_flow(capacity, SOURCE, SINK).flow
    side = np.zeros(network.shape[0], bool)
    side[breadth_first_order((capacity - flow) > 0, SOURCE, return_predecessors=False)] = True
    arcs = network.tocoo()
    crossing = arcs.data[side[arcs.row] & ~side[arcs.col]]
    sent = flow.data[flow.indptr[SOURCE] : flow.indptr[SOURCE + 1]].sum(dtype=np.int64)
    if side[SINK] or crossing.sum() != sent:
        raise InternalError("the weight of a minimum cut differs from its maximum flow")
    return side
