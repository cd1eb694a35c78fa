"""Opening a model and one call on the CPU, as whole processes: python -m bench.load_time FOLDER

A bundle of each model takes turns with ONNX Runtime on the model's own file. The ratio is the
median over the pairs of turns, with its quartiles.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.costs import build, corpus_case
from bench.processes import compile_packages

CALL = "import sys, numpy, {library}; {library}.{opening}.run(None, dict(numpy.load(sys.argv[2])))"
OURS = CALL.format(library="partitioner", opening="InferenceSession(sys.argv[1], 'cpu')")
THEIRS = CALL.format(
    library="onnxruntime",
    opening="InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])",
)


def seconds(program, model, feed):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program, model, feed], check=True)
    return time.perf_counter() - start


def compare(name, bundle, folder, repeats):
    model, feed = folder / f"{name}.onnx", folder / f"{name}.npz"
    pairs = [(seconds(OURS, bundle, feed), seconds(THEIRS, model, feed)) for _ in range(repeats)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(our_s / their_s for our_s, their_s in pairs)
    print(
        f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ratio:.2f} ({low:.2f} to {high:.2f}) | "
        f"{os.getloadavg()[0]:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["minilm"])
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    compile_packages()
    print("| Model | Bundle | ONNX Runtime | Ratio | Load |\n|---|---|---|---|---|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as temporary:
            folder, scratch = arguments.folder, Path(temporary)
            build(corpus_case(folder, name), scratch, "--strategy=fewest", "--no-check")
            os.sync()  # or writing the bundle out would take time from the first turns
            compare(name, scratch / "bundle", folder, arguments.repeats)


if __name__ == "__main__":
    main()
