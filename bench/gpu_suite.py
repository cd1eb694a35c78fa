"""The `gpu` tests and a suite of generated models, into one file: python -m bench.gpu_suite OUT.json

It needs no network, and stops within eight minutes: each part runs in a process with a time limit.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import partitioner
from partitioner.measure.generated import Case, Text, detector
from partitioner.measure.harness import benchmark
from partitioner.measure.results import to_json

TEST_SECONDS, TOTAL_SECONDS = 220, 465


def convolutions():
    """Builds whole."""
    text = Text()
    last = text.convolutions("image", [3, 64, 64, 128, 128, 256, 256, 512], [2, 1, 2, 1, 2, 1, 2])
    text.lines.append(f"y = GlobalAveragePool({last})")
    return Case(
        text.model("(float[4, 3, 224, 224] image) => (float[4, 512, 1, 1] y)"),
        {"image": text.random.random((4, 3, 224, 224), np.float32)},
    )


def interrupted():
    """Wide layers, with an operator that TensorRT lacks after every third."""
    text = Text()
    for n in range(9):
        text.lines.append(f"m{n} = MatMul(v{n}, {text.weights(f'w{n}', 1024, 1024, fan_in=2048)})")
        if n % 3 == 2:
            corner = [
                text.constant(f"{end}{n}", np.array([size, size], np.int64))
                for end, size in (("from", 0), ("to", 2))
            ]
            text.lines.append(
                f"s{n} = Slice(m{n}, {', '.join(corner)}) d{n} = Det(s{n}) t{n} = Tanh(d{n}) v{n + 1} = Add(m{n}, t{n})"
            )
        else:
            text.lines.append(f"v{n + 1} = Relu(m{n})")
    return Case(
        text.model("(float[512, 1024] v0) => (float[512, 1024] v9)"),
        {"v0": text.random.random((512, 1024), np.float32)},
    )


SUITE = {
    "convolutions": (convolutions, {}),
    "detector": (detector, {}),
    "detector with kernels": (detector, {"kernels": True}),
    "interrupted": (interrupted, {}),
    "interrupted in fp16": (interrupted, {"precision": "fp16"}),
}


def measure(name):
    make, options = SUITE[name]
    case = make()
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        plan = partitioner.build(
            case.model, bundle, shapes=case.shapes, samples=[case.feed], **options
        )
        results = json.loads(to_json(benchmark(bundle, case.feed, case.model, seconds=1)))
    medians = {
        c["name"]: c["latency_ms"]["median"] for c in results["contenders"] if c["status"] == "ok"
    }
    ratios = (
        {name: median / medians["bundle"] for name, median in medians.items()}
        if "bundle" in medians
        else None
    )
    return {
        "summary": plan.to_dict()["summary"],
        "notes": plan.notes,
        "speed_up_over": ratios,
        **results,
    }


def run(arguments, seconds):
    try:
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=max(seconds, 0.1)
        )
    except subprocess.TimeoutExpired as expired:
        return {
            "status": "timed out",
            "output": (expired.stdout or b"").decode(errors="replace")[-8000:],
        }
    return {
        "status": done.returncode,
        "output": done.stdout[-60_000:],
        "errors": done.stderr[-4000:],
    }


def main(target):
    deadline = time.monotonic() + TOTAL_SECONDS
    results = {"doctor": run(["-m", "partitioner", "doctor"], 40), "models": {}}
    results["tests"] = run(
        ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "tests/test_gpu.py"], TEST_SECONDS
    )
    for name in SUITE:
        code = f"import json; from bench.gpu_suite import measure; print(json.dumps(measure({name!r})))"
        done = run(["-c", code], min(90, deadline - time.monotonic()))
        results["models"][name] = (
            json.loads(done["output"].splitlines()[-1]) if done["status"] == 0 else done
        )
        target.write_text(json.dumps(results, indent=1))
    return results["tests"]["status"] != 0 or any(
        "status" in found for found in results["models"].values()
    )


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
