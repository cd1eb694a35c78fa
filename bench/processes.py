"""Times whole commands, and watches their memory."""

import compileall
import contextlib
import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import partitioner
from partitioner import engines, kernels


class Run(NamedTuple):
    seconds: float
    resident: int  # the peak of the process with its children; a file that two map counts twice
    private: int  # the same, without mapped files


def private_bytes(process):
    usage = process.memory_info()
    return usage.rss - usage.shared


def measure(*arguments):
    """Run Python with these arguments."""
    start, resident, private = time.perf_counter(), 0, 0
    command = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for turn in itertools.count():
        if process.poll() is not None:
            break
        if turn % 10 == 0:
            with contextlib.suppress(psutil.Error):
                if turn % 100 == 0:  # looking for children takes time from the build
                    family = process, *process.children()
                resident = max(resident, sum(member.memory_info().rss for member in family))
                private = max(private, sum(map(private_bytes, family)))
        time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(time.perf_counter() - start, resident, private)


def spread(values, form=".2f"):
    """The median, with the quartiles."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:{form}} ({low:{form}} to {high:{form}})"


def compile_packages():
    """As pip does when it installs them."""
    for package in (partitioner, engines, kernels):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
