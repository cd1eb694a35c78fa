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
        shape = (self._size, self._size)
        summed = csr_array((self._scaled(tail, head, weight), (tail, head)), shape=shape)
        summed.data = np.minimum(summed.data, _INFINITY)
        capacity = summed.astype(np.int32)
        flow = maximum_flow(capacity, SOURCE, SINK).flow
        residual = (capacity - flow) > 0
        side = np.zeros(self._size, bool)
        side[breadth_first_order(residual, SOURCE, return_predecessors=False)] = True
        arcs = summed.tocoo()
        crossing = arcs.data[side[arcs.row] & ~side[arcs.col]]
        sent = flow.data[flow.indptr[SOURCE] : flow.indptr[SOURCE + 1]].sum(dtype=np.int64)
        if side[SINK] or crossing.sum() != sent:
            raise InternalError("the weight of a minimum cut differs from its maximum flow")
        return side

    def _scaled(self, tail: Ints, head: Ints, weight: Ints) -> Ints:
        """Fit each independent part of the network into 30 bits by itself, to keep precision."""
        finite = np.maximum(weight, 0)
        if finite.sum(dtype=np.float64) > _FINITE_TOTAL:
            inner = (tail > SINK) & (head > SINK)
            links = (np.ones(int(inner.sum()), bool), (tail[inner], head[inner]))
            graph = csr_array(links, shape=(self._size, self._size))
            part = connected_components(graph, directed=False)[1][np.maximum(tail, head)]
            divisor = np.bincount(part, finite) // _FINITE_TOTAL + 1
            finite = -(-finite // divisor.astype(np.int64)[part])
        return np.where(weight == UNCUTTABLE, _INFINITY, finite)
