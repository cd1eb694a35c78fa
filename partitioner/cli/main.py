"""The entry point: one message and exit status 2 for bad input, progress on standard error."""

from __future__ import annotations

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import partitioner
from partitioner.cli import building, running, tools
from partitioner.errors import InternalError, PartitionerError, PartitionerWarning
from partitioner.report.text import printable

_BAD_INPUT, _OUR_FAULT, _INTERRUPTED, _PIPE_CLOSED = 2, 70, 130, 141


@click.group(
    commands=[*building.COMMANDS, *running.COMMANDS, *tools.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(partitioner.__version__, message="partitioner %(version)s")
def cli() -> None:
    """Split an ONNX model into TensorRT engines and ONNX Runtime blocks, and run it as one.

    Start with `partitioner demo`, then `partitioner build MODEL -o BUNDLE`.
    """


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"[{record.relativeCreated / 1e3:5.1f} s] {record.getMessage()}")


def run(arguments: Sequence[str] | None = None) -> int:
    log, progress = logging.getLogger("partitioner"), _Progress()
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PartitionerWarning)
            warnings.showwarning = _show_warning
            status = cli.main(arguments, "partitioner", standalone_mode=False)
        sys.stdout.flush()
    except PartitionerError as error:
        _say(f"error: {error}")
        return _BAD_INPUT
    except InternalError as error:
        for line in f"a fault in the partitioner, not in your input: {error}".splitlines():
            _say(line)
        return _OUR_FAULT
    except click.ClickException as error:
        error.show()
        return _BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        _say("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    finally:
        log.removeHandler(progress)
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _say(words: str) -> None:
    click.echo(printable(words), err=True)
