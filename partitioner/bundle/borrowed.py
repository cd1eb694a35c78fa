"""Reads the weights that a lean bundle leaves in its source model's files."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partitioner.bundle.format import BorrowedWeight
from partitioner.errors import BundleError


def require_lender(bundle: Path, weight: BorrowedWeight) -> None:
    """Raise BundleError unless the weight's file is in its place, and long enough."""
    path = bundle / weight.file
    try:
        if not path.is_file():
            raise _error(bundle, weight, "is missing")
        is_inside = 0 <= weight.offset <= path.stat().st_size - weight.length
        if not (is_inside and 0 <= weight.padding <= weight.length):
            raise _error(bundle, weight, "has changed")
    except OSError as error:
        raise _error(bundle, weight, f"cannot be read ({error.strerror})") from error


def read_borrowed(bundle: Path, name: str, weight: BorrowedWeight) -> NDArray[np.uint8]:
    """Return the weight's bytes, once they are seen to have the checksum that it is named for."""
    require_lender(bundle, weight)
    try:
        with (bundle / weight.file).open("rb") as file:
            file.seek(weight.offset)
            file.readinto((data := np.zeros(weight.size, np.uint8))[: weight.length].data)
    except OSError as error:
        raise _error(bundle, weight, f"cannot be read ({error.strerror})") from error
    if hashlib.sha256(data.data).hexdigest() != Path(name).name:
        raise _error(bundle, weight, "has changed")
    return data


def _error(bundle: Path, weight: BorrowedWeight, problem: str) -> BundleError:
    file = os.path.normpath(bundle / weight.file)
    return BundleError(
        f"the lean bundle {bundle} takes its weights from {file}, which {problem}; "
        "put the model that it was built from there, or build it again"
    )
