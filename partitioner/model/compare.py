"""Compares two results: tensors, strings, sequences or maps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tolerance:
    """An element passes within `atol + rtol * (|reference| + the reference's typical magnitude)`.

    Rounding error in a sum follows the size of its terms, not of its result, hence the last part.
    """

    rtol: float
    atol: float


def tolerance(precision: str, tf32: bool) -> Tolerance:
    """TF32 keeps the 10 bits of float16 in products, but adds in float32."""
    if precision == "fp16":
        return Tolerance(5e-2, 2e-2)
    return Tolerance(1e-2, 2e-3) if tf32 else Tolerance(2e-4, 1e-5)


@dataclass(frozen=True)
class Difference:
    passed: bool
    absolute: float = 0
    relative: float = 0  # to the reference's largest magnitude
    problem: str = ""  # if they differ in more than their numbers

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        if not self.absolute:
            return "is identical"
        return f"differs by up to {self.absolute:.3g} ({self.relative:.3g} of its largest value)"


def compare(actual: Any, reference: Any, allowed: Tolerance) -> Difference:
    if isinstance(reference, dict):
        if not isinstance(actual, dict) or actual.keys() != reference.keys():
            return _unlike("has other keys")
        return compare(
            np.array([actual[key] for key in reference]),
            np.array(list(reference.values())),
            allowed,
        )
    if isinstance(reference, list):
        if not isinstance(actual, list) or len(actual) != len(reference):
            return _unlike("has another length")
        return worst([compare(a, r, allowed) for a, r in zip(actual, reference, strict=True)])
    if reference is None or actual is None:
        return Difference(True) if actual is reference else _unlike("is absent on one side")
    actual, reference = np.asarray(actual), np.asarray(reference)
    if (actual.dtype, actual.shape) != (reference.dtype, reference.shape):
        return _unlike(
            f"is {actual.dtype}{list(actual.shape)}, and should be "
            f"{reference.dtype}{list(reference.shape)}"
        )
    if reference.dtype.kind not in "fiub":
        return Difference(True) if (actual == reference).all() else _unlike("holds other values")
    if reference.dtype == np.float16 and allowed.rtol < (half := tolerance("fp16", False)).rtol:
        allowed = half
    finite = np.isfinite(reference)
    if (
        not np.array_equal(actual[~finite], reference[~finite], equal_nan=True)
        or not np.isfinite(actual[finite]).all()
    ):
        return _unlike("has NaN or infinity in other places")
    magnitude = np.abs(reference[finite].astype(np.float64))
    if not magnitude.size:
        return Difference(True)
    error = np.abs(actual[finite].astype(np.float64) - reference[finite])
    if reference.dtype.kind == "f":
        # A quantile, since one huge mask value must not excuse errors in all the others.
        typical = min(
            float(np.sqrt(np.mean(np.minimum(magnitude, 1e150) ** 2))),
            float(np.quantile(magnitude, 0.25, method="lower")) + 1,
        )
        passed = (error <= allowed.atol + allowed.rtol * (magnitude + typical)).all()
    else:
        passed = (actual == reference).all()
        error = np.maximum(error, (actual != reference).reshape(-1))
    largest = float(error.max())
    return Difference(bool(passed), largest, largest / (float(magnitude.max()) or 1))


def worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda d: (not d.passed, d.relative), default=Difference(True))


def _unlike(problem: str) -> Difference:
    return Difference(False, math.inf, math.inf, problem)
