"""Analyses a model, and runs it only if, and as far as, the analysis needs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from partitioner.errors import FeedError
from partitioner.model.graph import Model, walk
from partitioner.model.signature import Feed
from partitioner.model.weights import WeightStore
from partitioner.planning.ranges import InputRange
from partitioner.planning.shapes.analysis import Analysis, size_operands
from partitioner.planning.shapes.observe import Observations, Observer
from partitioner.planning.shapes.synthesis import MAX, MIN, OPT, synthesise

_PASSES = 3  # what one pass learns can let the next ask about more


def derive(
    model: Model,
    ranges: Mapping[str, InputRange],
    samples: Sequence[Feed],
    store: WeightStore,
    custom_ops: tuple[str, ...],
    *,
    peaks: bool = False,
) -> tuple[Analysis, Observations]:
    """With `peaks`, the whole model runs, and the magnitude of each float tensor is recorded."""
    sizing, seen = size_operands(model), Observations()
    observe = Observer(model, store, custom_ops, sizing, peaks)
    analysis = Analysis(model, ranges, sizing, seen)
    asked: set[Hashable] = set()
    everything = {value for node in walk(model.graph) for value in node.outputs} if peaks else set()
    for _ in range(_PASSES):
        if (wanted := analysis.wanted | everything) <= asked:
            break
        asked |= wanted
        for fill in (1,) if samples else (1, 0):  # 1 is a valid mask; 0 is a valid index
            made = [
                synthesise(model.signature, ranges, samples, at, fill) for at in (OPT, MIN, MAX)
            ]
            if all(given.shapes[MIN] == given.shapes[MAX] for given in ranges.values()):
                del made[1:]
            feeds = list({id(feed): feed for feed in (*made, *samples)}.values())
            seen = observe(feeds, asked, () if peaks else analysis.counted)
            if 0 not in seen.failures:
                break
        for run, words in seen.failures.items():
            for number, sample in enumerate(samples, 1):
                if feeds[run] is sample:
                    raise FeedError(
                        f"the model fails on sample {number}: {words}; correct the sample"
                    )
        analysis = Analysis(model, ranges, sizing, seen)
    if seen.failures:
        words = next(iter(seen.failures.values()))
        model.notes.append(
            f"a run on generated inputs failed ({words}), so some ranges may be missing or narrow; "
            "check the input ranges, or give real inputs with --sample"
        )
    elif not samples and any(analysis.fact(value).sampled for value in analysis.from_data & asked):
        model.notes.append(
            "some sizes depend on data and were taken from generated inputs; give real ones with "
            "--sample"
        )
    return analysis, seen
