"""What the harness measured, as a table, as JSON and as a trace."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from partitioner.report.text import byte_size, duration, print_table, printable


class Latency(msgspec.Struct):
    median: float
    p90: float
    p99: float
    runs: int


class Contender(msgspec.Struct):
    name: str
    status: Literal["ok", "fell back", "unavailable"]
    reason: str = ""
    load_s: float | None = None
    first_call_ms: float | None = None
    latency_ms: Latency | None = None
    calls_per_s: dict[int, float] = {}  # by the number of threads
    host_memory_bytes: int | None = None  # growth over loading and the first call
    gpu_memory_bytes: int | None = None
    max_abs_error: float | None = None  # against ONNX Runtime on the CPU
    max_rel_error: float | None = None
    mismatch: str = ""  # if the outputs differ in more than their numbers


class Part(msgspec.Struct):
    """One step of the bundle, timed with a wait after each."""

    kind: str
    name: str
    median_ms: float


class Results(msgspec.Struct):
    environment: dict[str, str | None]
    contenders: list[Contender]
    parts: list[Part]


def to_json(results: Results) -> str:
    return msgspec.json.format(msgspec.json.encode(results), indent=1).decode()


def to_trace(results: Results) -> dict[str, Any]:
    """Chrome's trace format: each contender's median call, and the bundle's steps end to end."""
    tracks: dict[str, list[tuple[str, float, float]]] = {}
    for contender in results.contenders:
        if contender.latency_ms is not None:
            label = contender.name + (" (fell back)" if contender.status == "fell back" else "")
            tracks[label] = [("median call", 0, contender.latency_ms.median)]
    start = 0.0
    for part in results.parts:
        tracks.setdefault(f"bundle steps: {part.kind}", []).append(
            (part.name, start, part.median_ms)
        )
        start += part.median_ms
    events: list[dict[str, Any]] = []
    for track, (label, slices) in enumerate(tracks.items(), 1):
        events.append(
            {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": label}}
        )
        events += [
            {"ph": "X", "pid": 1, "tid": track, "name": name, "ts": 1e3 * at, "dur": 1e3 * ms}
            for name, at, ms in slices
        ]
    return {"traceEvents": events, "displayTimeUnit": "ms", "metadata": results.environment}


def print_results(results: Results, slowest: int = 12) -> None:
    for name, value in results.environment.items():
        print(printable(f"{name}: {value or 'none, so nothing below is a GPU figure'}"))
    ran = [contender for contender in results.contenders if contender.latency_ms is not None]
    columns = [_column(contender) for contender in ran]
    headings = [
        contender.name + (" (fell back)" if contender.status != "ok" else "") for contender in ran
    ]
    print()
    rows = [
        [label, *(column[label] for column in columns)] for label in (columns[0] if columns else ())
    ]
    print_table(["", *headings], rows, range(1, len(ran) + 1))
    print()
    for contender in results.contenders:
        if contender.status != "ok":
            print(printable(f"{contender.name}: {contender.status}: {contender.reason}"))
    parts = sorted(results.parts, key=lambda part: -part.median_ms)[:slowest]
    print(
        f"\nThe bundle's slowest steps, of {len(results.parts)}, each timed with a wait after it:"
    )
    print_table(
        ["Step", "Name", "Median"],
        [[part.kind, part.name, duration(1e3 * part.median_ms)] for part in parts],
        range(2, 3),
    )


def _column(contender: Contender) -> dict[str, str]:
    latency = contender.latency_ms
    assert latency is not None
    errors = contender.max_abs_error, contender.max_rel_error
    return {
        "load": duration(1e6 * (contender.load_s or 0)),
        "first call": duration(1e3 * (contender.first_call_ms or 0)),
        **{name: duration(1e3 * getattr(latency, name)) for name in ("median", "p90", "p99")},
        "calls timed": str(latency.runs),
        **{
            f"calls/s, {n} thread{'s' * (n > 1)}": f"{rate:.1f}"
            for n, rate in contender.calls_per_s.items()
        },
        "host memory": byte_size(contender.host_memory_bytes or 0),
        "GPU memory": "-"
        if contender.gpu_memory_bytes is None
        else byte_size(contender.gpu_memory_bytes),
        "error, absolute and relative": contender.mismatch
        or ("-" if errors[0] is None else f"{errors[0]:.2g}, {errors[1]:.2g}"),
    }
