"""What the check of numbers adds to a cold build: python -m bench.check_cost FOLDER [NAME...]

Builds with and without `--no-check` take turns, each with an empty cache. Times are medians, and
memory is the largest resident size of the command with its workers.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from bench.build_time import measure
from bench.corpus_models import SHAPES

TURNS = 3


def cold_build(folder, name, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        return measure(
            *("partitioner", "build", folder / f"{name}.onnx", "--strategy=fewest", *flags),
            *("--shapes", SHAPES / f"{name}.json", "--sample", folder / f"{name}.npz"),
            *("-o", f"{scratch}/bundle", "--cache-dir", f"{scratch}/cache"),
        )


def main(folder, names):
    print("| Model | Unchecked | Checked | Ratio | Added memory, in copies of the weights |")
    for name in names:
        turns = [
            (cold_build(folder, name, "--no-check"), cold_build(folder, name)) for _ in range(TURNS)
        ]
        sides = list(zip(*turns, strict=True))
        seconds = [statistics.median(time for time, _ in side) for side in sides]
        peaks = [max(peak for _, peak in side) for side in sides]
        copies = (peaks[1] - peaks[0]) * 2**30 / (folder / f"{name}.onnx").stat().st_size
        cells = " | ".join(f"{s:.1f} s, {p:.2f} GiB" for s, p in zip(seconds, peaks, strict=True))
        print(f"| {name} | {cells} | {seconds[1] / seconds[0]:.2f} | {copies:.2f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["minilm", "piper"])
