"""The functions that make bundles: `plan`, `build` and `rebuild`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from partitioner.building.build import build_bundle, dry_run
from partitioner.building.gate import require_few_cpu_nodes
from partitioner.building.pool import Workers
from partitioner.bundle.format import Plan
from partitioner.errors import OptionError
from partitioner.options import Options
from partitioner.shapes.range_errors import AS_KEYWORDS, spelt_as
from partitioner.system.paths import PathLike

if TYPE_CHECKING:
    from partitioner.model.load import Source


def plan(model: Source, **options: Any) -> Plan:
    """Decide where each node would run, without building the engines.

    `model` is a path or an `onnx.ModelProto`. The keywords mirror the flags of `partitioner plan`.
    A build can still move a node to the CPU, if TensorRT fails on it among its neighbours.
    """
    with spelt_as(AS_KEYWORDS, parsed := Options.of(options)):
        return plan_with(model, parsed)


def plan_with(model: Source, options: Options) -> Plan:
    """Run `plan` with parsed options."""
    if options.time_plans:
        raise OptionError("--time-plans needs engines, and `plan` builds none; use `build`")
    with dry_run(model, options) as planned:
        require_few_cpu_nodes(planned.plan, options)
        return planned.plan


def build(model: Source, output: PathLike, **options: Any) -> Plan:
    """Partition the model, build its engines, and write the bundle to the folder `output`.

    An earlier bundle there is replaced in one step, and only if the build succeeds.
    """
    with spelt_as(AS_KEYWORDS, parsed := Options.of(options)):
        return build_with(model, output, parsed)


def build_with(
    model: Source,
    output: PathLike,
    options: Options,
    *,
    shares_gpu: bool = False,
    workers: Workers | None = None,
) -> Plan:
    """Run `build` with parsed options. `shares_gpu` says that live calls are using the GPU."""
    if not options.time_plans:
        return build_bundle(model, output, options, shares_gpu=shares_gpu, workers=workers)
    from partitioner.measure.autotune import build_fastest  # it imports the runtime

    return build_fastest(model, output, options, shares_gpu=shares_gpu)


def rebuild(bundle: PathLike, **options: Any) -> Plan:
    """Replace the engines of a bundle. Its blocks stay as they are, and the model is not needed.

    The builder's controls, and a target that was named, are kept unless others are given.
    """
    from partitioner.building.rebuild import rebuild_bundle  # slow to import, for a build

    return rebuild_bundle(bundle, options)
