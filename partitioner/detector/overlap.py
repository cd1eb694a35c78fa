"""Divides a CPU block whose unconnected parts could run while an engine does."""

from __future__ import annotations

import numpy as np

from partitioner.detector.dag import Dag, Grouping, Ints, Mask
from partitioner.detector.flow import components
from partitioner.detector.latency import Costs
from partitioner.detector.stages import number_blocks

_LEAST_GAIN_NS = 100_000  # several times what one more CPU block costs


def with_overlap(dag: Dag, grouping: Grouping, costs: Costs) -> Grouping:
    """Give a block of their own to the parts that an adjacent engine is independent of.

    No tensor passes between the parts, so this adds no copy and hinders no fusion.
    """
    block, edges, on_cpu = grouping.block, dag.edges, ~grouping.offloaded
    if not grouping.is_engine.any() or costs.cpu[on_cpu].sum() < _LEAST_GAIN_NS:
        return grouping
    inside = block[edges.source] == block[edges.target]
    count, component = components(edges.source[inside], edges.target[inside], dag.size)
    engine_ns = np.where(grouping.is_engine, np.bincount(block, costs.gpu), 0)

    def independent_of(step: int, own_end: Ints, other_end: Ints) -> Mask:
        """Return the nodes that gain from ignoring the engine `step` blocks away from theirs."""
        touches = np.zeros(count, bool)
        touches[component[own_end[block[other_end] == block[own_end] + step]]] = True
        is_free = on_cpu & ~touches[component]
        neighbour_ns = np.pad(engine_ns, 1)[1 + step :][: len(engine_ns)]
        gain = np.minimum(np.bincount(block, costs.cpu * is_free), neighbour_ns)
        return np.asarray(is_free & (gain >= _LEAST_GAIN_NS)[block])

    early = independent_of(-1, edges.target, edges.source)
    late = independent_of(1, edges.source, edges.target)
    # Within a block, what ignores the engine before it comes first, and the one after it last.
    part = np.select([early & ~late, early, late], [0, 1, 3], default=2)
    return number_blocks(dag, grouping.offloaded, block, part)
