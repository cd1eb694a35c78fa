"""Finds the flags that would make a plan faster, by placing the nodes again with each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from partitioner.building.single_engine import is_clearly_best
from partitioner.bundle.format import Advice, Plan
from partitioner.graph.nodes import Mark, has_mark, written
from partitioner.options import Options
from partitioner.planning.costs import CostModel
from partitioner.planning.layout import Layout
from partitioner.planning.place import place
from partitioner.planning.support import Support
from partitioner.schema.backends import KERNEL, SINGLE_NODE_BACKENDS
from partitioner.schema.reasons import Reason

_MIN_GAIN = 0.02  # of the predicted latency


class Planned(NamedTuple):
    """A plan, and all that is needed to place its nodes again."""

    support: Support
    costs: CostModel
    layout: Layout
    plan: Plan
    folded: bool  # False if constant folding had to be turned off


def advise(
    planned: Planned, options: Options, replan: Callable[[Options], Planned]
) -> list[Advice]:
    """Suggest flags that would speed up the plan, the largest predicted gain first."""
    current, suggestions = planned.layout, []
    for change, alternative in _alternatives(planned, options, replan):
        gain = current.predicted_ns - alternative.predicted_ns
        if gain <= _MIN_GAIN * current.predicted_ns:
            continue
        before, after = len(current.engines), len(alternative.engines)
        effect = f"a call is {gain / current.predicted_ns:.0%} shorter"
        if before and not after:
            effect += ", all on the CPU"
        elif before != after:
            effect += f", with {after} engine{'s' if after > 1 else ''} in place of {before}"
        suggestions.append(Advice(f"{change}, {effect}", after, gain / 1e3))
    return sorted(suggestions, key=lambda advice: -advice.predicted_gain_us)


def _alternatives(
    planned: Planned, options: Options, replan: Callable[[Options], Planned]
) -> Iterator[tuple[str, Layout]]:
    """Yield each change of flags that is worth trying, and the layout that it would give."""
    support, costs, layout = planned.support, planned.costs, planned.layout
    if options.strategy != "auto" and (costs.times.measured or not is_clearly_best(layout)):
        changed = replace(options, strategy="auto")
        basis = "" if costs.times.measured else " and the CPU's estimated times"
        yield f"with --strategy auto{basis}", place(support, costs, changed, layout.overrides)
    originals = {lowered.original for lowered in support.facts.model.lowered.values()}
    for backend in (backend for backend in SINGLE_NODE_BACKENDS if not backend.is_enabled(options)):
        switch: dict[str, Any] = {backend.option: True}
        changed = replace(options, **switch)
        if backend is KERNEL and any(support.settings(backend, n) is not None for n in originals):
            yield f"with {backend.flag}", replan(changed).layout  # then they are not rewritten
        elif any(support.settings(backend, n) is not None for n in layout.fallbacks):
            yield f"with {backend.flag}", place(support, costs, changed, layout.overrides)
    rounds = (has_mark(node, Mark.DYNAMIC_ROUNDING) for node in support.facts.model.graph)
    refused = (node for node, why in layout.fallbacks.items() if why.reason == Reason.TYPE)
    types = {support.facts.of(value).kind.dtype for node in refused for value in written(node)}
    lossy = {}
    if any(rounds) and not options.dequantize and not options.calibrates:
        lossy["--dequantize"] = replace(options, dequantize=True)
    if ir.DataType.DOUBLE in types and not options.narrow_float64:
        lossy["--narrow-float64"] = replace(options, narrow_float64=True)
    for flag, changed in lossy.items():
        # Another model is timed anew, so without engines a gain could be only noise.
        if (alternative := replan(changed).layout).engines:
            yield f"with {flag}", alternative
    if options.min_block_size > 1:
        changed = replace(options, min_block_size=1)
        yield "without --min-block-size", place(support, costs, changed, layout.overrides)
