"""What `partitioner exec` tells the processes that it launches, through their environment."""

from __future__ import annotations

import json
import os
from typing import Any

import msgspec

LAUNCH_VARIABLE = "PARTITIONER_EXEC"  # cli/startup/sitecustomize.py names it too
# ONNX Runtime's telemetry has a thread, for which a forked process waits for ever as it exits.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
# By default, OpenBLAS's threads spin for a tenth of a second after its import and each product.
NO_BLAS_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "16"}


class Launch(msgspec.Struct):
    options: dict[str, Any]  # keywords of `build`, with absolute paths
    waits: bool  # a process finishes its builds before it ends
    reports: str = ""  # the folder in which each session of each process leaves its status


def current_launch() -> Launch | None:
    text = os.environ.get(LAUNCH_VARIABLE)
    return msgspec.convert(json.loads(text), Launch) if text else None


def launch_text(launch: Launch) -> str:
    """Return the variable's value. Python's `json` can hold a path that is not valid text."""
    return json.dumps(msgspec.structs.asdict(launch))


def environment_for_workers() -> dict[str, str]:
    """Return the environment for a process of ours, whose sessions must be ONNX Runtime's own."""
    return NO_TELEMETRY | {
        name: text for name, text in os.environ.items() if name != LAUNCH_VARIABLE
    }
