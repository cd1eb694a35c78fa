"""What we cost beside plain TensorRT: python -m bench.costs FOLDER [NAME...] [--parts PART...]

FOLDER is filled by bench/corpus. A NAME is a model there, or `large` for a generated one of 2.5 GB.
Every run is a new process with default settings and an empty cache, apart from the warm ones. It
takes turns with its basis, and each figure is the median of the pairs, with its quartiles.

  build    The whole command, against plain TensorRT's; if that refuses the model, against the
           builder's time for our final engines. Peak memory is that of a command and its workers.
           Our workers ask for huge pages and the plain script does not, which favours us.
  lean     The bundle's size with and without --lean.
  switch   From opening `partitioner.ort` to the end of its first call on engines, imports apart.
           Cold is against a build, and warm against loading that engine by hand. With no GPU, both
           sides run on the simulator, whose engines take the CPU's time and the host's memory.
  scaling  Builds of ten times the nodes, and of ten times the weights.
  calls    bench.overhead.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.corpus_models import options_for
from bench.processes import compile_packages, measure, spread
from partitioner.building.pool import BuildPool
from partitioner.building.rebuild import build_engines
from partitioner.bundle.format import all_blocks
from partitioner.bundle.reader import Bundle, read_plan
from partitioner.errors import DeviceError
from partitioner.kernels.device import gpu_info
from partitioner.options import Options
from tests.support.models import model, noise

NAMES = ["minilm", "resnet18", "distilgpt2", "nudenet", "yolo_nms", "kokoro", "large"]
MIB = 1 << 20


class NoSwitch(Exception):
    """A session has not come to run on engines. The message says why."""


class Case(NamedTuple):
    name: str
    model: Path
    feed: Path
    shapes: Path
    dims: dict
    size: int  # with any external weights

    @property
    def flags(self):
        dims = (f"--dim={n}={':'.join(map(str, np.atleast_1d(v)))}" for n, v in self.dims.items())
        return ["--shapes", self.shapes, "--sample", self.feed, *dims]


def corpus_case(folder, name):
    options, path = options_for(folder, name), folder / f"{name}.onnx"
    files = path, folder / f"{name}.npz", options["shapes"]
    return Case(name, *files, options["dims"] or {}, path.stat().st_size)


def generated_case(folder, name, layers, width, *, shared=False):
    """A chain of products and Tanhs, with external weights: one for each layer, or one for all."""
    (folder := folder / name).mkdir()
    count, size = 1 if shared else layers, 4 * width**2
    steps = (f"m{n} = MatMul(v{n}, w{n % count}) v{n + 1} = Tanh(m{n})" for n in range(layers))
    rows = f"float[{max(1, 8192 // width)}, {width}]"
    proto = model(f"({rows} v0) => ({rows} v{layers}) {{ {' '.join(steps)} }}")
    with (folder / "weights.bin").open("wb") as file:
        for n in range(count):
            (noise(width, width, seed=n) / np.float32(width**0.5)).tofile(file)
            tensor = proto.graph.initializer.add(
                name=f"w{n}", data_type=1, dims=[width] * 2, data_location=1
            )
            for key, value in (("location", "weights.bin"), ("offset", n * size), ("length", size)):
                tensor.external_data.add(key=key, value=str(value))
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    np.savez(feed := folder / "feed.npz", v0=noise(max(1, 8192 // width), width))
    (shapes := folder / "shapes.json").write_text("{}")
    return Case(name, path, feed, shapes, {}, count * size)


def on_a_gpu():
    """The start of a command that has a GPU: this machine's, or else the simulated one."""
    try:
        gpu_info(0)
    except DeviceError:
        return ["-m", "tests.simulator"]
    return []


def build(case, scratch, *flags, prefix=()):
    for name in ("bundle", "cache"):
        shutil.rmtree(scratch / name, ignore_errors=True)
    places = "-o", scratch / "bundle", "--cache-dir", scratch / "cache"
    return measure(*prefix, "-m", "partitioner", "build", case.model, *places, *case.flags, *flags)


def plain_build(case, scratch):
    """Return plain TensorRT's run, or None if it refuses the model."""
    shapes = case.shapes
    if case.dims:  # plain TensorRT needs whole shapes, which our build has worked out
        ranges = read_plan(scratch / "bundle").input_ranges
        whole = {name: [span.min, span.opt, span.max] for name, span in ranges.items()}
        (shapes := scratch / "shapes.json").write_text(json.dumps(whole))
    try:
        return measure("-m", "bench.plain_build", case.model, shapes, scratch / "engine")
    except subprocess.CalledProcessError:
        return None
    finally:
        (scratch / "engine").unlink(missing_ok=True)


def final_engines(scratch):
    """The builder's own seconds for the bundle's engines, one after another."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        BuildPool(Options(no_cache=True, jobs=1), Path(folder)) as pool,
    ):
        bundle = Bundle(scratch / "bundle")
        outcomes = build_engines(bundle, pool, all_blocks(bundle.plan.blocks)).values()
    return sum({outcome.engine: outcome.reply.seconds for outcome in outcomes}.values())


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def memory(runs):
    resident, private = np.median([(run.resident, run.private) for run in runs], axis=0) / MIB
    return f"{resident:.0f} ({private:.0f} private)"


def time_build(case, scratch, repeats):
    runs, plain_runs, basis = [], [], []
    for _ in range(repeats):
        runs.append(build(case, scratch))
        plain_runs.append(plain := plain_build(case, scratch))
        basis.append(plain.seconds if plain else final_engines(scratch))
    ours, basis = np.array([run.seconds for run in runs]), np.array(basis)
    limit = 1.5 * basis + bool(plain)
    row(
        f"{case.name}, {case.size / MIB:.0f} MiB",
        f"{np.median(ours):.2f} s",
        f"{np.median(basis):.2f} s, {'plain' if plain else 'final engines'}",
        spread(ours / basis),
        spread(ours / limit),
        memory(runs),
        memory(plain_runs) if plain else "",
    )


def size_lean(case, scratch, _):
    sizes = []
    for flags in ([], ["--lean"]):
        places = "-o", scratch / "sized", "--cache-dir", scratch / "cache"
        measure("-m", "partitioner", "build", case.model, *places, *case.flags, *flags)
        files = (scratch / "sized").rglob("*")
        sizes.append(sum(path.stat().st_size for path in files if path.is_file()))
        engines = Bundle(scratch / "sized").plan.summary.engine_bytes
        shutil.rmtree(scratch / "sized")
    row(case.name, f"{engines / MIB:.0f} MiB", *(f"{size / engines:.2f}" for size in sizes))


def opening(*arguments):
    """Run bench.first_call, and return its seconds and its growth in private memory."""
    command = [sys.executable, *on_a_gpu(), "-m", "bench.first_call", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise NoSwitch(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout)


def time_switch(case, scratch, repeats):
    options = {"shapes": str(case.shapes), "dims": case.dims, "cache_dir": str(scratch / "cache")}
    session = "session", case.model, case.feed, json.dumps(options)
    builds, cold, warm, by_hand = [], [], [], []
    for _ in range(repeats):
        builds.append(build(case, scratch, prefix=on_a_gpu()).seconds)
        for name in ("bundle", "cache"):
            shutil.rmtree(scratch / name)
        cold.append(opening(*session))
    for _ in range(max(repeats, 3)):
        warm.append(opening(*session))
        by_hand.append(opening("engine", warm[-1]["bundle"], case.feed))
    cold_s, warm_s, hand_s = (
        np.array([run["seconds"] for run in runs]) for runs in (cold, warm, by_hand)
    )
    grown = [np.median([run["private"] for run in runs]) / MIB for runs in (cold, warm, by_hand)]
    row(
        case.name,
        f"{np.median(cold_s):.1f} s",
        spread(cold_s - builds, "+.1f"),
        f"{np.median(warm_s):.2f} s",
        spread(warm_s / hand_s),
        spread(warm_s - hand_s, "+.2f"),
        *(f"{size:.0f}" for size in grown),
    )


def time_scaling(scratch, repeats):
    pairs = {
        "1,000 to 10,000 nodes": [(500, 256, True), (5000, 256, True)],
        "80 to 800 MiB of weights": [(10, 1448, False), (10, 4579, False)],
    }
    for label, sizes in pairs.items():
        cases = [generated_case(scratch, f"{n}x{w}", n, w, shared=s) for n, w, s in sizes]
        runs = np.array([[build(case, scratch) for case in cases] for _ in range(repeats)])
        seconds, resident, _ = (runs[:, 1] / runs[:, 0]).T
        plain = np.array([[plain_build(case, scratch) for case in cases] for _ in range(repeats)])
        row(
            label,
            "{:.1f} to {:.1f} s".format(*np.median(runs[..., 0], 0)),
            spread(seconds),
            spread(resident),
            spread(plain[:, 1, 0] / plain[:, 0, 0]),
        )


PARTS = {
    "build": (time_build, "Model | Build | Basis | Ratio | Of the limit | Peak MiB | Plain's"),
    "lean": (size_lean, "Model | Engines | Bundle / engines | With --lean"),
    "switch": (
        time_switch,
        "Model | Cold | Less a build, s | Warm | Ratio to by hand | Less by hand, s | "
        "Private MiB: cold | warm | by hand",
    ),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--parts", nargs="+", choices=(every := [*PARTS, "scaling", "calls"]))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    compile_packages()
    with tempfile.TemporaryDirectory() as temporary:
        scratch, parts = Path(temporary), arguments.parts or every
        cases = [
            generated_case(scratch, name, 10, 8192)
            if name == "large"
            else corpus_case(arguments.folder, name)
            for name in (arguments.names if PARTS.keys() & parts else ())
        ]
        for part in filter(PARTS.__contains__, parts):
            work, headings = PARTS[part]
            row(headings)
            for case in cases:
                try:
                    work(case, scratch, arguments.repeats)
                except NoSwitch as why:
                    row(case.name, f"no switch: {why}")
        if "scaling" in parts:
            row("Growth | Build | Ratio of times | Ratio of peak memory | Plain's ratio of times")
            time_scaling(scratch, arguments.repeats)
    if "calls" in parts:
        subprocess.run(
            [sys.executable, "-m", "tests.simulator", "-m", "bench.overhead"], check=True
        )


if __name__ == "__main__":
    main()
