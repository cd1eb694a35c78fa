"""Predicted against measured time on the CPU: python -m bench.predictions FOLDER [NAME...]

Each model is planned at its opt shapes, which measures it. Those times, as a device profile, then
predict another shape. Both are compared with the median of the uncut model in ONNX Runtime.
With --cost, cold builds are timed instead, with and without the measuring.
"""

import argparse
import json
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import msgspec
import onnx

import partitioner
from bench.corpus_models import NAMES, SHAPES, options_for
from bench.processes import measure
from partitioner.building.build import dry_run
from partitioner.engines.onnx_runtime import OrtConfig, OrtModel, threads_for
from partitioner.measure.calibration import measure_profile
from partitioner.options import Options
from partitioner.shapes.fitting import fit_point
from partitioner.shapes.trials import FeedGenerator
from partitioner.system import limits

REPEATS = 3  # of each cold build
GROWTH = 3  # of each dimension, in the other shape


def seconds_of(path, feed):
    """On one thread if the model has a scatter that ONNX Runtime gets wrong on several."""
    threads = threads_for(onnx.load(path, load_external_data=False))
    session, times = OrtModel(path, OrtConfig(threads=threads, shares_cores=False)), []
    session.run(feed)
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        session.run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def other_point(feeds, facts):
    """Each dimension grows threefold, as far as its range allows; one at its maximum shrinks."""
    point = {
        dim: min(GROWTH * max(dim.opt, 1), dim.high)
        if dim.opt < dim.high
        else max(dim.opt // GROWTH, dim.low, 1)
        for dim in feeds.varying
    }
    relations = [*facts.relations.certain, *facts.relations.in_bodies]
    relations = [relation.usual or relation for relation in relations if relation.dimensions]
    return fit_point(point, relations, {dim: (dim.low, dim.high) for dim in point}) or point


def ratios(folder, name, machine, scratch):
    path, options = folder / f"{name}.onnx", options_for(folder, name)
    with dry_run(path, Options.of(options | {"no_cache": True})) as planned:
        facts, nodes = planned.support.facts, planned.costs.profile.cpu_nodes
    feeds = FeedGenerator(facts)
    typical = next(feeds.attempts({})).feed
    found = [(planned.plan.summary.predicted_cpu_latency_us, 1e6 * seconds_of(path, typical))]
    if feeds.varying:
        profile = scratch / "profile.json"
        profile.write_text(json.dumps(machine | {"cpu_nodes": msgspec.to_builtins(nodes)}))
        feed = next(feeds.attempts(other_point(feeds, facts), limits.SYNTHESISED_BYTES)).feed
        shapes = {name: feed[name].shape for name in facts.ranges}
        plan = partitioner.plan(path, shapes=shapes, samples=[feed], device_profile=profile)
        found.append((plan.summary.predicted_cpu_latency_us, 1e6 * seconds_of(path, feed)))
    return found


def accuracy(folder, names, scratch):
    machine, errors = measure_profile(0), ([], [])
    print("| Model | Predicted, ms | Measured | Ratio | At another shape | Measured | Ratio |")
    for name in names:
        cells = []
        for factors, (predicted, real) in zip(
            errors, ratios(folder, name, machine, scratch), strict=False
        ):
            factors.append(max(predicted / real, real / predicted))
            cells.append(f"{predicted / 1e3:.3g} | {real / 1e3:.3g} | {predicted / real:.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for where, factors in zip(("the profiled shape", "another shape"), errors, strict=True):
        near = sum(error <= 1.5 for error in factors)
        print(
            f"At {where}: {near} of {len(factors)} within 1.5 times; the worst is {max(factors, default=1):.2f}"
        )


def cost(folder, names, scratch):
    (empty := scratch / "empty.json").write_text("{}")
    print("| Model | Cold build with a given profile, s | Measuring, s | Ratio |")
    for name in names:
        dims = options_for(folder, name)["dims"] or {}
        flags = [
            f"--dim={key}={':'.join(map(str, size)) if isinstance(size, list) else size}"
            for key, size in dims.items()
        ]
        flags += "--shapes", SHAPES / f"{name}.json", "--sample", folder / f"{name}.npz"
        command = "partitioner", "build", folder / f"{name}.onnx", "-o", scratch / "b", *flags
        pairs = [
            [
                measure("-m", *command, "--no-cache", "--strategy=fewest", *more)[0]
                for more in (["--device-profile", empty], [])
            ]
            for _ in range(REPEATS)
        ]
        given, measured = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {given:.1f} | {measured:.1f} | {measured / given:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        (cost if arguments.cost else accuracy)(arguments.folder, arguments.names, Path(temporary))
