"""Measures the figures of a device profile on this machine."""

from __future__ import annotations

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from partitioner.building.pipeline import build
from partitioner.engines.onnx_runtime import OrtConfig, OrtModel
from partitioner.errors import DeviceError
from partitioner.kernels.device import open_device
from partitioner.measure.generated import Case, negation, product
from partitioner.measure.harness import environment, interleaved
from partitioner.runtime.session import InferenceSession

_CPU_SIDE, _GPU_SIDE, _ELEMENTS = 768, 2048, 1 << 23
_RUNS = 15
_LEAST_SECONDS = 1e-7


def measure_profile(index: int) -> dict[str, Any]:
    """A figure that cannot be measured here is left out, and so keeps its default."""
    profile: dict[str, Any] = {
        "cpu_gflops": 2 * _CPU_SIDE**3 / _on_cpu(product(_CPU_SIDE)) / 1e9,
        "cpu_gbytes_per_s": 8 * _ELEMENTS / _on_cpu(negation(_ELEMENTS)) / 1e9,
        "cpu_block_us": 1e6 * _on_cpu(negation(1)),
    }
    try:
        machine = environment(open_device(index), "")
        empty, compute, memory = (
            _on_gpu(case, index) for case in (negation(1), product(_GPU_SIDE), negation(_ELEMENTS))
        )
    except DeviceError as error:
        return {
            "source": (
                f"CPU measured on {environment(None, '')['cpu']}; GPU from data sheets, since "
                f"{error}"
            ),
            **profile,
        }

    def beyond(steps: dict[str, float], kind: str) -> float:
        return max(steps[kind] - empty[kind], _LEAST_SECONDS)

    return {
        "source": f"measured on {machine['gpu']} and {machine['cpu']}",
        **profile,
        "gpu_gflops": 2 * _GPU_SIDE**3 / beyond(compute, "tensorrt") / 1e9,
        "gpu_gbytes_per_s": 8 * _ELEMENTS / beyond(memory, "tensorrt") / 1e9,
        "copy_gbytes_per_s": 8
        * _ELEMENTS
        / (beyond(memory, "upload") + beyond(memory, "download"))
        / 1e9,
        "copy_us": 1e6 * (empty["upload"] + empty["download"]) / 2,
        "launch_us": 1e6 * empty["tensorrt"],
        "sync_us": 0,  # each step was timed with its wait
    }


def _on_cpu(case: Case) -> float:
    model = OrtModel(case.model.SerializeToString(), OrtConfig())
    return median(interleaved({"": lambda: model.run(case.feed)}, 0.3)[""])


def _on_gpu(case: Case, index: int) -> dict[str, float]:
    """The seconds of each kind of step."""
    with tempfile.TemporaryDirectory(prefix="partitioner-") as folder:
        plan = build(case.model, Path(folder, "bundle"), strategy="fewest")
        if not plan.summary.engines:
            raise DeviceError(plan.fallbacks[0].detail)
        with InferenceSession(Path(folder, "bundle"), "cuda", device_id=index) as session:
            session.warm_up(case.feed)
            spans = [span for _ in range(_RUNS) for span in session.profile(case.feed)]
    return {
        kind: median(s.end - s.start for s in spans if s.kind == kind)
        for kind in {span.kind for span in spans}
    }
