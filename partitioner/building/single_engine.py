"""The fast path for a model that builds as one engine: the build does not wait for the probes.

Our refusals come first, as always. The probes can still reject the layout, since they also compare
the type and shape that the parser gives each node; they only run during the build.
"""

from __future__ import annotations

from dataclasses import replace

from partitioner.building.build_engines import EngineBuilder
from partitioner.options import Options
from partitioner.planning.costs import CostModel
from partitioner.planning.layout import Layout
from partitioner.planning.place import place
from partitioner.planning.support import Overrides, Support

_CLEAR_GAIN = 4  # times as fast as the CPU's estimate, which is that of a fast CPU


def build_as_single_engine(
    support: Support,
    costs: CostModel,
    options: Options,
    overrides: Overrides,
    engine_builder: EngineBuilder,
) -> Layout | None:
    """Try to build the model as one engine. Return the layout if it builds and no probe objects.

    Under `auto`, unless the CPU's times are known, the engine must also be predicted to win by far.
    """
    nodes, presumed = support.facts.model.graph, replace(support, classify=support.presume)
    if any(presumed.rejection(node, overrides) for node in nodes):
        return None
    layout = place(presumed, costs, options, overrides)
    is_settled = costs.times.measured or options.strategy != "auto"
    if not (_is_one_engine(layout) if is_settled else is_clearly_best(layout)):
        return None
    builds = engine_builder.build_ahead(layout, lambda: not any(map(support.classify, nodes)))
    return layout if builds else None


def is_clearly_best(layout: Layout) -> bool:
    """Whether it is one engine, and so much faster than the CPU that an estimate can tell."""
    return _is_one_engine(layout) and _CLEAR_GAIN * layout.predicted_ns <= layout.cpu_ns


def _is_one_engine(layout: Layout) -> bool:
    return len(layout.ids) == len(layout.engines) == 1
