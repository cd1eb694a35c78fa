"""Builds real models and compares them with ONNX Runtime: python -m bench.corpus_models FOLDER

FOLDER is filled by bench/corpus/fetch.py and export.py. Each bundle runs at its min, opt and max
shapes, through its twins and on the simulated GPU.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np

import partitioner
from partitioner.measure.verify import allowed_error
from partitioner.model.compare import compare
from partitioner.model.feeds import read_feed
from partitioner.planning.ranges import InputRange
from partitioner.planning.shapes.synthesis import MAX, MIN, OPT, synthesise
from tests.models import reference
from tests.simulation import simulated

SHAPES = Path(__file__).parent / "corpus" / "shapes"
NAMES = sorted(path.stem for path in SHAPES.glob("*.json"))
UNSTABLE = {"kokoro"}  # ONNX Runtime's own optimiser moves its samples by 0.28, on a peak of 0.7


def options_for(folder, name):
    return {"shapes": SHAPES / f"{name}.json", "samples": folder / f"{name}.npz"}


def feeds_for(plan, sample):
    ranges = {
        name: InputRange(span, [None] * len(span[0])) for name, span in plan.input_ranges.items()
    }
    feeds = [
        synthesise(plan.signature, ranges, [read_feed(sample, plan.signature)], at)
        for at in (MIN, OPT, MAX)
    ]
    return list({id(feed): feed for feed in feeds}.values())


def check(folder, name, bundle, plan):
    """The largest absolute error, and what went wrong."""
    feeds = feeds_for(plan, folder / f"{name}.npz")
    expected = [reference(folder / f"{name}.onnx", feed) for feed in feeds]
    largest, problems = 0.0, []
    with simulated(bundle), warnings.catch_warnings(action="ignore"):
        for device in ("cpu", "cuda"):
            with partitioner.InferenceSession(bundle, device) as session:
                for feed, wanted in zip(feeds, expected, strict=True):
                    outputs = session.run(None, feed)
                    found = compare(outputs, wanted, allowed_error(plan, on_gpu=False))
                    largest = max(largest, found.absolute)
                    if name in UNSTABLE:
                        fine = all(
                            a.shape == b.shape and np.isfinite(a).all()
                            for a, b in zip(outputs, wanted, strict=True)
                        )
                    if not (fine if name in UNSTABLE else found.passed):
                        problems.append(f"on {device}, an output {found}")
                    if device == "cuda":
                        problems += [
                            f"{p.block} ran its twin: {p.reason}"
                            for p in session.placements()
                            if p.reason
                        ]
    return largest, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--strategy", action="append", help="default: fewest and auto")
    parser.add_argument(
        "--options", type=json.loads, default={}, help="further keywords of build, as JSON"
    )
    arguments = parser.parse_args()
    folder, failed = arguments.folder, False
    print(
        "| Model | Strategy | Engines | Lower bound | GPU share of FLOPs | Largest error | Build, "
        "s |\n|---|---|---|---|---|---|---|"
    )
    for name in arguments.names:
        for strategy in arguments.strategy or ("fewest", "auto"):
            bundle, start = folder / f"{name}.{strategy}.bundle", time.perf_counter()
            options = options_for(folder, name) | arguments.options
            plan = partitioner.build(folder / f"{name}.onnx", bundle, strategy=strategy, **options)
            seconds, summary = time.perf_counter() - start, plan.summary
            largest, problems = check(folder, name, bundle, plan)
            failed |= bool(problems)
            figures = (
                f"{summary.engines} | {summary.engine_lower_bound} | {summary.gpu_flop_share:.2%} "
                f"| {largest:.1g} | {seconds:.0f}"
            )
            print(f"| {name} | {strategy} | {figures} |", *problems, sep="\n    ", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
