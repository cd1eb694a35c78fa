"""The entry point: one message and exit status 2 for bad input, progress on standard error."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import partitioner
from partitioner.cli import building, launching, running, tools
from partitioner.cli.signals import INTERRUPTED, stop_on_signals
from partitioner.cli.streams import OutputFailure, guard_streams
from partitioner.engines.processes import start_workers_ahead
from partitioner.errors import (
    InternalError,
    PartitionerError,
    PartitionerWarning,
    internal,
    system_error,
)
from partitioner.report.text import printable
from partitioner.system.launch import NO_BLAS_SPINNING

_BAD_INPUT, _OUR_FAULT, _PIPE_CLOSED = 2, 70, 141
_TRACEBACK = "PARTITIONER_TRACEBACK"


@click.group(
    commands=[*building.COMMANDS, *running.COMMANDS, *launching.COMMANDS, *tools.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(partitioner.__version__, message="partitioner %(version)s")
def cli() -> None:
    """Split an ONNX model into TensorRT engines and ONNX Runtime blocks, and run it as one.

    Start with `partitioner exec -- python PROGRAM`, or `partitioner build MODEL -o BUNDLE`.
    """


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_stderr(f"[{record.relativeCreated / 1e3:5.1f} s] {record.getMessage()}")


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, even if its output cannot be written."""
    try:
        try:
            return _run(arguments)
        except OutputFailure as failure:
            if isinstance(failure.error, BrokenPipeError):
                return _PIPE_CLOSED
            _print_stderr(f"error: cannot write to standard output: {failure.error.strerror}")
            return _BAD_INPUT
    except OutputFailure:
        return _PIPE_CLOSED


def _run(arguments: Sequence[str] | None) -> int:
    log, progress = logging.getLogger("partitioner"), _Progress()
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PartitionerWarning)
            warnings.showwarning = _show_warning
            status = cli.main(arguments, "partitioner", standalone_mode=False)
        sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        _print_stderr("interrupted")
        return INTERRUPTED
    except Exception as error:
        if _is_interrupt(error):
            _print_stderr("interrupted")
            return INTERRUPTED
        return _report(error)
    finally:
        log.removeHandler(progress)
    return status if isinstance(status, int) else 0


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C is behind the error. A native module that is loading reports it as its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None


def _report(error: Exception) -> int:
    """Print the error, and return the exit status."""
    if os.environ.get(_TRACEBACK):
        traceback.print_exception(error)
    if isinstance(error, click.ClickException):
        error.show()
    elif isinstance(error, PartitionerError):
        _print_stderr(f"error: {error}")
    elif isinstance(error, OSError):
        _print_stderr(f"error: {system_error(error)}")
    elif isinstance(error, MemoryError):
        _print_stderr("error: the machine ran out of memory; free some, or narrow the ranges")
    elif _is_from_broken_onnx_runtime(error):
        _print_stderr(
            "error: ONNX Runtime is not installed whole; `partitioner doctor` has the fix"
        )
    else:
        fault = error if isinstance(error, InternalError) else internal(error)
        message = str(fault).partition("\n")[0]
        _print_stderr(f"a fault in the partitioner, not in your input: {message}")
        _print_stderr(f"please report it, with the traceback that {_TRACEBACK}=1 prints")
        return _OUR_FAULT
    return _BAD_INPUT


def _is_from_broken_onnx_runtime(error: BaseException | None) -> bool:
    """Whether its files are gone, as they are once one of its two packages has been removed."""
    error = error.__cause__ if isinstance(error, InternalError) else error
    is_incomplete = not hasattr(sys.modules.get("onnxruntime"), "InferenceSession")
    if isinstance(error, ImportError):
        return (error.name or "").startswith("onnxruntime")
    return isinstance(error, AttributeError) and is_incomplete and "onnxruntime" in str(error)


def main() -> NoReturn:
    if sys.argv[1:2] in (["build"], ["plan"]):
        gc.disable()  # they pause it anyway, and it slows their imports
        for name, value in NO_BLAS_SPINNING.items():
            os.environ.setdefault(name, value)
    guard_streams()
    if sys.argv[1:2] == ["build"] and (models := [a for a in sys.argv if a.endswith(".onnx")]):
        with contextlib.suppress(OSError):  # the build will meet that again, and report it
            start_workers_ahead(models[0])
    stop_on_signals()
    status = run()
    gc.freeze()  # or Python walks every object of every library on its way out
    sys.exit(status)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _print_stderr(f"warning: {message}")


def _print_stderr(message: str) -> None:
    click.echo(printable(message), err=True)
