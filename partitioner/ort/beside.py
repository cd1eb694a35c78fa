"""Finds `model.bundle` beside `model.onnx`, and decides whether a session may use it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from partitioner.bundle.format import all_blocks
from partitioner.bundle.reader import read_plan
from partitioner.errors import BundleError
from partitioner.ort.settings import OrtSettings
from partitioner.system.notes import Warner
from partitioner.system.paths import real_path

_NUMERICAL = "precision", "tf32", "dequantize", "narrow_float64"

_warner = Warner()  # once for each bundle, however many sessions meet it


def bundles_beside(model: Path | bytes) -> Iterator[Path]:
    """Yield any bundle beside the model, and any beside its link's target."""
    paths = () if isinstance(model, bytes) else dict.fromkeys((model, real_path(model)))
    return filter(Path.is_dir, (path.with_suffix(".bundle") for path in paths))


def bundle_beside(model: Path | bytes, digest: str, settings: OrtSettings) -> Path | None:
    """Return the first of those that the session may use. Warn of any other."""
    for bundle in bundles_beside(model):
        if not (problem := _problem(bundle, digest, settings)):
            return bundle
        _warner.warn(f"{bundle} {digest} {problem}", f"{bundle} is not used, since {problem}")
    return None


def _problem(bundle: Path, digest: str, settings: OrtSettings) -> str:
    try:
        plan = read_plan(bundle)
    except BundleError as error:
        return f"its plan cannot be read: {error}"
    if plan.source is None:
        return "it does not record its source model, and so may be stale; build it again"
    if plan.source != digest:
        return "it is stale: it was built from another model; build it again"
    for name in settings.given.intersection(_NUMERICAL):
        if (built := getattr(plan.settings, name)) != (asked := getattr(settings.options, name)):
            return f"its {name} is {built}, and the session asks for {asked}; make them agree"
    on_gpu = {op for block in all_blocks(plan.blocks) if block.backend.on_gpu for op in block.ops}
    excluded = {op.strip() for ops in settings.options.exclude_ops for op in ops.split(",")}
    if both := on_gpu & excluded:
        return f"it has {min(both)} on the GPU, which the session excludes; make them agree"
    return ""
