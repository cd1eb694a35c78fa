"""Analyses a model, and runs it only if, and as far as, the analysis needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

from partitioner import limits
from partitioner.engines.onnx_runtime import Opener
from partitioner.graph.model import Model
from partitioner.graph.nodes import walk
from partitioner.graph.weights import WeightStore
from partitioner.notes import Note, Topic
from partitioner.options import Options
from partitioner.paths import libraries
from partitioner.shapes.facts import Facts
from partitioner.shapes.inputs import input_ranges
from partitioner.shapes.observe import Observations, Trial, Wanted, observe, sample_error
from partitioner.shapes.propagate import Propagation, size_operands
from partitioner.tensors.feeds import read_feed
from partitioner.tensors.ranges import Range
from partitioner.tensors.signature import Feed
from partitioner.tensors.synthesis import MAX, MIN, OPT, TooLarge, synthesise

_PASSES = 3  # what one pass learns can let the next ask about more


def analyse(model: Model, options: Options, store: WeightStore, ort: Opener) -> Facts:
    """For float16 the whole model runs, and the magnitude of each float tensor is recorded."""
    samples = [read_feed(sample, model.signature) for sample in options.samples]
    ranges, notes = input_ranges(model.signature, options, samples)
    custom_ops, peaks = libraries(options.custom_op_libraries), options.precision == "fp16"
    everything = {value for node in walk(model.graph) for value in node.outputs} if peaks else set()
    sizing, seen = size_operands(model), Observations()
    found = Propagation(model, ranges, sizing, seen)
    asked: set[Hashable] = set()
    for _ in range(_PASSES):
        if found.wanted | everything <= asked:
            break
        asked |= found.wanted | everything
        wanted = Wanted(
            asked, set() if peaks else found.counted, sizing, suspect=found.raised, peaks=peaks
        )
        for trials in _trials(model, ranges, samples):
            seen = observe(model, trials, wanted, store, custom_ops, ort)
            if 0 not in seen.failures:
                break
        _blame_samples(seen, trials, samples)
        found = Propagation(model, ranges, sizing, seen)
    found.blame_faulty_rules()
    guessed = any(found.of(value).sampled for value in found.facts.from_data if value in asked)
    notes += _caveats(
        seen, guessed_sizes=guessed and not samples, guessed_peaks=peaks and not samples
    )
    return dataclasses.replace(found.facts, samples=samples, peaks=seen.peaks, notes=notes)


def _trials(
    model: Model, ranges: Mapping[str, Range], samples: Sequence[Feed]
) -> Iterator[list[Trial]]:
    """The sets of feeds to try, each with the opt shapes first."""
    varies = any(own.min != own.max for own in ranges.values())
    for fill in (1,) if samples else (1, 0):  # 1 is a valid mask; 0 is a valid index
        points = (OPT, MIN, MAX) if varies else (OPT,)
        made = [_feed(model, ranges, samples, at, fill) for at in points]
        feeds = {id(feed): feed for feed in (*made, *samples)}.values()
        yield [Trial(feed, all(feed is not sample for sample in samples)) for feed in feeds]


def _feed(
    model: Model, ranges: Mapping[str, Range], samples: Sequence[Feed], at: int, fill: int
) -> Feed | None:
    try:
        return synthesise(model.signature, ranges, samples, at, fill, limits.GENERATED_FEED_BYTES)
    except TooLarge:
        return None


def _blame_samples(seen: Observations, trials: Sequence[Trial], samples: Sequence[Feed]) -> None:
    for run, words in seen.failures.items():
        for number, sample in enumerate(samples, 1):
            if trials[run].feed is sample:
                raise sample_error(number, words)


def _caveats(seen: Observations, *, guessed_sizes: bool, guessed_peaks: bool) -> Iterator[Note]:
    remedy = "give real ones with --sample"
    if seen.failures:
        yield Note(
            Topic.RANGES,
            f"a run on generated inputs failed ({next(iter(seen.failures.values()))}), so some "
            "ranges may be missing or narrow; check the input ranges, or give real inputs with "
            "--sample",
        )
    elif guessed_sizes:
        words = "some sizes depend on data and were taken from generated inputs"
        yield Note(Topic.RANGES, f"{words}; {remedy}")
    if guessed_peaks:
        words = "what fits in float16 was judged on generated inputs"
        yield Note(Topic.PRECISION, f"{words}; {remedy}")
