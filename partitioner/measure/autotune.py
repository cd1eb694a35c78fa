"""`--time-plans`: builds the few best plans, and keeps the fastest on this GPU."""

from __future__ import annotations

import math
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partitioner.building.build import build_bundle, dry_run, why_not_replace
from partitioner.building.gate import require_few_cpu_nodes
from partitioner.building.lean import make_lean, relative_to, require_file
from partitioner.bundle.format import Plan
from partitioner.bundle.writer import seal, staged
from partitioner.errors import DeviceError, OptionError
from partitioner.kernels.device import open_device
from partitioner.measure.bench import interleaved
from partitioner.model.watch import watched
from partitioner.options import Options
from partitioner.planning.place import place
from partitioner.runtime.session import InferenceSession
from partitioner.shapes.trials import FeedGenerator
from partitioner.system.notes import log
from partitioner.system.paths import PathLike
from partitioner.tensors.signature import Feed

if TYPE_CHECKING:
    from partitioner.model.load import Source

_EDGE_WEIGHTS = 1, 1 / 4, 4, 0, 16  # factors on the profile's costs of copies and launches
_MOST_PLANS = 4
_SECONDS = 0.5  # for each plan


def build_fastest(model: Source, output: PathLike, options: Options, *, shares_gpu: bool) -> Plan:
    """Build each candidate plan, time it, and write the fastest to `output`."""
    try:
        gpu = open_device(0).info.name
    except DeviceError as error:
        message = f"--time-plans needs a GPU, and {error}; or leave the flag out"
        raise DeviceError(message) from error
    model = watched(model)
    lender = require_file(model) if options.lean else None
    with (
        staged(output, partial(why_not_replace, model)) as folder,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        weights, feeds = _candidates(model, options)
        bundles = [Path(scratch, str(number)) for number in range(len(weights))]
        plans = [
            build_bundle(
                model,
                path,
                replace(options, max_cpu_nodes=None, lean=False),
                weight,
                shares_gpu=shares_gpu,
            )
            for path, weight in zip(bundles, weights, strict=True)
        ]
        log.info("Timing %d plans", len(bundles))
        seconds = _time_bundles(bundles, feeds, options)
        best = seconds.index(min(seconds))
        plans[best].notes.append(_timing_note(gpu, seconds, plans))
        require_few_cpu_nodes(plans[best], options)
        seal(bundles[best], plans[best])
        if lender is not None:
            make_lean(bundles[best], plans[best], lender, relative_to(output))
        for path in bundles[best].iterdir():
            shutil.move(path, folder)
        return plans[best]


def _timing_note(gpu: str, seconds: Sequence[float], plans: Sequence[Plan]) -> str:
    """Return the plan's note on how the candidates compared."""
    ranked = sorted(zip(seconds, (plan.summary.engines for plan in plans), strict=True))
    best, *others = (
        f"{f'{1e3 * s:.3g} ms' if s < math.inf else 'a failure'} with {n} engine{'s' * (n != 1)}"
        for s, n in ranked
    )
    comparison = f"the others gave {', '.join(others)}" if others else "no other was worth trying"
    return f"measured on the {gpu}, this plan takes {best}; {comparison}"


def _candidates(model: Source, options: Options) -> tuple[list[float], list[Feed]]:
    """Return the edge weights that give distinct plans, best predicted first, and the feeds."""
    with dry_run(model, options) as planned:
        support, costs, layout = planned.support, planned.costs, planned.layout
        distinct: dict[frozenset[Any], tuple[int, float]] = {}
        for weight in _EDGE_WEIGHTS:
            placed = place(support, costs, options, replace(layout.overrides, edge_weight=weight))
            groups = frozenset((group.backend, *group.nodes) for group in placed.ids)
            distinct.setdefault(groups, (placed.predicted_ns, weight))
        facts, weights = support.facts, [weight for _, weight in sorted(distinct.values())]
        if facts.samples:
            return weights[:_MOST_PLANS], list(facts.samples)
        generated = [
            next(FeedGenerator(profile).attempts({})).feed for profile in facts.each_profile
        ]
        if len(feeds := [feed for feed in generated if feed is not None]) < len(generated):
            raise OptionError("the inputs are too large to generate; give --time-plans a --sample")
        return weights[:_MOST_PLANS], feeds


def _time_bundles(bundles: Sequence[Path], feeds: Sequence[Feed], options: Options) -> list[float]:
    """Time each bundle alone, since they need not fit the GPU together. A failure is infinite."""
    seconds, failures = [], []
    for bundle in bundles:
        try:
            seconds.append(_seconds(bundle, feeds, options))
        except DeviceError as error:
            seconds.append(math.inf)
            failures.append(error)
    if len(failures) == len(bundles):
        raise failures[0]
    return seconds


def _seconds(bundle: Path, feeds: Sequence[Feed], options: Options) -> float:
    """Return the median seconds of a call, averaged over the feeds."""
    names = "custom_op_libraries", "plugin_libraries", "cache_dir", "no_cache"
    with InferenceSession(bundle, "cuda", **{n: getattr(options, n) for n in names}) as session:
        session.warm_up(*feeds)
        times = interleaved({"": lambda: [session.run(None, feed) for feed in feeds]}, _SECONDS)
    return statistics.median(times[""]) / len(feeds)
