"""One entry point for the four strategies."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from partitioner.detector.check import check_grouping
from partitioner.detector.dag import Dag, Grouping, Mask
from partitioner.detector.latency import Costs, candidates, predict
from partitioner.detector.mxnet import mxnet
from partitioner.detector.paddle import paddle
from partitioner.detector.stages import around, fewest

_RULES: dict[str, Callable[[Dag, Mask], Grouping]] = {
    "fewest": fewest,
    "paddle": paddle,
    "mxnet": mxnet,
}
_PEERS_UP_TO = 5_000  # nodes; the peers' rules are not linear, so `auto` tries them only this far


def group(dag: Dag, marked: Mask, strategy: str, costs: Costs, min_size: int = 1) -> Grouping:
    """Group the marked nodes into engines of at least `min_size` nodes, and check the result."""
    if strategy == "auto":
        plans = list(candidates(dag, marked, costs))
        if dag.size <= _PEERS_UP_TO:
            plans += [rule(dag, marked) for rule in _RULES.values()]
        sized = (_without_small(dag, plan, min_size) for plan in plans)
        grouping = min(sized, key=lambda plan: predict(dag, plan, costs))
    else:
        grouping = _without_small(dag, _RULES[strategy](dag, marked), min_size)
    check_grouping(dag, marked, grouping)
    return grouping


def _without_small(dag: Dag, grouping: Grouping, min_size: int) -> Grouping:
    small = grouping.is_engine & (np.bincount(grouping.block) < min_size)
    if not small.any():
        return grouping
    return around(dag, np.where((grouping.is_engine & ~small)[grouping.block], grouping.block, -1))
