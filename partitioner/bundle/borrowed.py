"""Reads the weights that a lean bundle leaves in its source model's files."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partitioner.bundle.format import BorrowedWeight
from partitioner.errors import BundleError
from partitioner.system.holding import held_path, hold_open


class BorrowedWeights:
    """A lean bundle's weights by name. They outlast the deletion of the bundle, or of the model."""

    def __init__(self, bundle: Path, weights: dict[str, BorrowedWeight]) -> None:
        """Raise BundleError unless each weight's file is in its place, and long enough."""
        self._bundle, self._weights = bundle, weights
        for weight in weights.values():
            self._require_file(weight)
        self._descriptors = hold_open(set(map(self._file_of, weights.values())), self)

    def read(self, name: str) -> NDArray[np.uint8]:
        """Return a weight's bytes, once they are seen to have the checksum that it is named for."""
        weight = self._weights[name]
        try:
            with held_path(self._file_of(weight), self._descriptors).open("rb") as file:
                file.seek(weight.offset)
                file.readinto((data := np.zeros(weight.size, np.uint8))[: weight.length].data)
        except OSError as error:
            raise self._error(weight, f"cannot be read ({error.strerror})") from error
        if hashlib.sha256(data.data).hexdigest() != Path(name).name:
            raise self._error(weight, "has changed")
        return data

    def _file_of(self, weight: BorrowedWeight) -> Path:
        return Path(os.path.normpath(self._bundle / weight.file))

    def _require_file(self, weight: BorrowedWeight) -> None:
        path = self._file_of(weight)
        try:
            if not path.is_file():
                raise self._error(weight, "is missing")
            is_inside = 0 <= weight.offset <= path.stat().st_size - weight.length
            if not (is_inside and 0 <= weight.padding <= weight.length):
                raise self._error(weight, "has changed")
        except OSError as error:
            raise self._error(weight, f"cannot be read ({error.strerror})") from error

    def _error(self, weight: BorrowedWeight, problem: str) -> BundleError:
        return BundleError(
            f"the lean bundle {self._bundle} takes its weights from {self._file_of(weight)}, which "
            f"{problem}; put the model that it was built from there, or build it again"
        )
