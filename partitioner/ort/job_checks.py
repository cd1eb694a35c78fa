"""The checks of a bundle that run in the builder's process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from partitioner.accuracy.evidence import is_varied
from partitioner.accuracy.reach import reach_of
from partitioner.building.pool import Workers
from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.reader import Bundle, read_plan
from partitioner.errors import FeedError
from partitioner.measure.block_checks import BlockChecker
from partitioner.measure.block_runner import BlockRunner
from partitioner.measure.references import Reference
from partitioner.measure.verify import Verifier
from partitioner.model.load import Source, load_structure
from partitioner.options import Options
from partitioner.ort.builder import Evidence, RecheckJob, VerifiedFeed
from partitioner.ort.settings import session_keywords
from partitioner.ort.switch_check import Unverified, mismatch_error
from partitioner.system.dtypes import is_float
from partitioner.tensors.signature import Feed
from partitioner.tensors.synthesis import OPT, TooLarge, feed_of, synthesise


def verify_bundle(
    bundle: Path, model: Source, samples: list[Feed], options: Options, workers: Workers | None
) -> Evidence | None:
    """Verify the bundle here, where an engine that crashes cannot kill the caller."""
    if options.no_check or not read_plan(bundle).has_gpu_blocks:
        return None
    feeds: list[VerifiedFeed] = []
    with Verifier(bundle, model, None, None, session_keywords(options), workers) as verifier:
        plan, reach = verifier.plan, reach_of(load_structure(model))

        def add(feed: Feed, original: Reference) -> None:
            result = verifier.add(feed, f"feed {len(feeds)}", original)
            feeds.append(VerifiedFeed(feed, result.actual, result.expected, original.by_default()))

        for sample in samples:
            add(sample, verifier.reference(sample))
        if not any(is_varied(sample.values()) for sample in samples):
            for feed in _generated_feeds(plan, samples):
                with contextlib.suppress(FeedError):  # each block still gets generated inputs
                    add(feed, verifier.reference(feed, generated=True))
                    break
        verifier.blocks.check_on_generated_inputs()
        if difference := verifier.finish().difference:
            raise mismatch_error(difference)
        return Evidence(feeds, verifier.blocks.runs, verifier.tolerance(plan.settings.tf32), reach)


def _generated_feeds(plan: Plan, samples: list[Feed]) -> Iterator[Feed]:
    """Yield the first sample with its constant float inputs randomised, then a random feed."""
    ranges = (plan.profiles or [plan.input_ranges])[0]
    with contextlib.suppress(TooLarge):
        for sample in samples[:1]:
            shapes = {name: np.shape(sample[name]) for name in ranges if name in sample}
            drawn = feed_of(plan.signature, shapes, [], {})
            zeros = [
                name
                for name in shapes.keys() & drawn.keys()
                if is_float(sample[name].dtype) and not is_varied([sample[name]])
            ]
            if zeros:
                yield sample | {name: drawn[name] for name in zeros}
        yield synthesise(plan.signature, ranges, [], OPT)


def recheck(job: RecheckJob) -> None:
    """Check the session's results as `verify` would, using the engines' networks."""
    bundle = Bundle(job.bundle)
    blocks = {block.id: block for block in all_blocks(bundle.plan.blocks)}
    with BlockRunner(bundle, session_keywords(job.spec.options)) as runner:
        checker = BlockChecker(runner, None, on_gpu=True)
        compared = set()
        for run in job.runs:
            expected = runner.run_fallback(block := blocks[run.block], run.inputs)
            result, _ = checker.against_fallback(block, run.inputs, run.outputs, expected)
            if not result.passed:
                raise mismatch_error(f"block {block.id} {result.message}")
            if result.checked == "gpu":
                compared.add(block.id)
    for block_id in job.unproven:
        if block_id not in compared:
            raise Unverified(block_id)
